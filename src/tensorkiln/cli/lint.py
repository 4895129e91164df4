"""tensorkiln check lint, and tensorkiln inspect capability"""

import json
from argparse import Namespace
from pathlib import Path

from tensorkiln.accuracy.lint import Findings, lint
from tensorkiln.cli import output
from tensorkiln.cli.destinations import check_destinations
from tensorkiln.cli.subject import Subject
from tensorkiln.errors import Error
from tensorkiln.files import replacing
from tensorkiln.frontend.importer import import_for, unknown_operators
from tensorkiln.frontend.walker import Located


def execute(args: Namespace) -> int:
    check_destinations(args, args.output)
    subject, findings = Subject(args, may_be_unreadable=True), Findings()
    subject.require_a_model()
    try:
        model = subject.model
    except Error as error:
        findings.add("exception", "onnx_loader", str(error))
    else:
        lint(model, subject.inputs.first, args.providers, findings)
    for entry in findings.entries:
        nodes = f" [{output.some(entry['nodes'])}]" if "nodes" in entry else ""
        output.field(
            "error" if entry["level"] == "exception" else "warning",
            f"{entry['source']}{nodes}: {entry['message']}",
        )
    output.field("nodes", f"{len(findings.passing)} pass, {len(findings.failing)} fail")
    if args.output:
        with replacing(args.output) as file:
            file.write(json.dumps(findings.report(), indent=4).encode())
    output.outcome(findings.is_valid)
    return int(not findings.is_valid)


def capability(args: Namespace) -> int:
    subject = Subject(args)
    subject.require_a_model()
    model = subject.model
    unknown = unknown_operators(model.label, model.parsed())
    rows = [
        (op, "there is no such operator here", [each.name for each in nodes]) for op, nodes in unknown.items()
    ]
    try:
        if not rows:
            import_for(model, subject.config)
    except Located as error:
        assert error.origin is not None
        rows = [
            (
                error.origin.op_type,
                str(error).removeprefix(f"{error.origin}: ").replace("\n", ". "),
                [error.origin.name],
            )
        ]
    cells = [[op, str(len(nodes)), why, output.some(nodes)] for op, why, nodes in rows]
    summary = (
        "These nodes cannot be built. There may be more after them."
        if rows
        else "Graph is fully supported by tensorkiln."
    )
    if rows:
        output.table(["operator", "count", "reason", "nodes"], cells)
    output.say(summary)
    if args.output:
        try:
            Path(args.output).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise Error(f"cannot write {args.output}: {error.strerror}") from error
        with replacing(Path(args.output, "results.txt")) as file:
            file.write(
                "".join(f"{output.printable(line)}\n" for line in (*map(" | ".join, cells), summary)).encode()
            )
    return int(bool(rows))
