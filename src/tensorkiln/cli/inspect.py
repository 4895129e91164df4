"""tensorkiln inspect model. It reads an engine's plan and runs none of its code."""

import math
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence

from tensorkiln.cli import output
from tensorkiln.data.generate import typical_sizes
from tensorkiln.ir import dims, flow, host
from tensorkiln.runtime import file
from tensorkiln.runtime.plan import Plan


def execute(args: Namespace) -> int:
    if file.is_engine(args.model):
        _show_engine(file.read(args.model), args.show or ["layers", "weights"])
    else:
        _show_model(args.model)
    return 0


def _show_engine(stored: file.Stored, tables: Sequence[str]) -> None:
    blueprint = stored.blueprint
    kinds = ["refittable"] * blueprint.refittable + ["stripped"] * stored.is_stripped
    output.field("target", ", ".join([blueprint.target, blueprint.precision, *kinds]))
    output.precision(blueprint)
    weights = [spec for spec in blueprint.weights if spec.role in ("stored", "compiled")]
    nbytes = sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in weights)
    output.field("weights", f"{len(weights)} tensors, {nbytes / 1e6:,.2f} MB")
    if stored.compiled:
        _show_plan(stored.compiled[0], "layers" in tables)
    else:
        output.field("note", "Another release compiled it, so it will be rebuilt when it is loaded.")
    if "weights" in tables:
        output.say()
        output.table(
            ["weight", "type", "shape"], ([s.name, s.dtype.name, dims.show(s.shape)] for s in weights)
        )


def _show_plan(plan: Plan, with_steps: bool) -> None:
    signature = plan.signature
    output.field("inputs", "\n".join(output.printable(str(spec)) for spec in signature.inputs))
    output.field("outputs", "\n".join(output.printable(str(spec)) for spec in signature.outputs))
    if signature.symbols:
        ranges = (
            f"{s} {'any' if s.high == dims.MAX_SIZE else f'{s.low}..{s.high}'}" for s in signature.symbols
        )
        tuned = (f"{text}, tuned for {size}" for text, size in zip(ranges, typical_sizes(signature).values()))
        output.field("sizes", "\n".join(map(output.printable, tuned)))
    if with_steps:
        output.say()
        rows = ([str(number), *row] for number, row in enumerate(_rows(plan, plan.body, "")))
        output.table(["step", "precision", "why", "tactic", "ONNX nodes"], rows)


def _rows(plan: Plan, body: flow.Body[int], indent: str) -> Iterator[tuple[str, str, str, str]]:
    for step in body.steps:
        if isinstance(step, flow.Run):
            yield from (
                (each.precision, each.why, indent + each.tactic, output.nodes_text(each))
                for each in plan.segments[step.segment].steps
            )
        elif isinstance(step, flow.Host):
            kind = "bookkeeping" if step.function in host.BOOKKEEPING else "on the host"
            yield "", "", f"{indent}{kind}: {step.function}", step.where
        elif isinstance(step, flow.Read):
            yield "", "", f"{indent}read sizes", ", ".join(map(str, step.symbols))
        elif isinstance(step, flow.If | flow.Loop):
            for label, inner in zip(
                ("if", "else") if isinstance(step, flow.If) else ("loop",), flow.bodies(step)
            ):
                yield "", "", indent + label, step.where
                yield from _rows(plan, inner, indent + "  ")


def _show_model(source: str) -> None:
    from tensorkiln.frontend.source import read_model, true_inputs

    model = read_model(source).parsed()
    graph = model.graph
    output.field("model", f"'{graph.name}', IR version {model.ir_version}")
    output.field(
        "opsets",
        ", ".join(f"{domain or 'ai.onnx'} {version}" for domain, version in model.opset_imports.items()),
    )
    for label, tensors in (("inputs", true_inputs(graph)), ("outputs", list(graph.outputs))):
        lines = (f"'{t.name}' {t.dtype.name.lower() if t.dtype else '?'}{t.shape or ''}" for t in tensors)
        output.field(label, "\n".join(map(output.printable, lines)))
    output.field("weights", f"{len(graph.initializers)} tensors")
    counts = Counter(node.op_type for node in graph).most_common()
    output.field("nodes", f"{len(graph)}: " + ", ".join(f"{count} {op_type}" for op_type, count in counts))
