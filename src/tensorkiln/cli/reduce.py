"""tensorkiln debug reduce"""

import fnmatch
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir

from tensorkiln.accuracy.ties import recorder
from tensorkiln.accuracy.verdict import given_samples, verify
from tensorkiln.building import Build
from tensorkiln.cli import building, output, unused
from tensorkiln.cli.check import Check, check_usage
from tensorkiln.cli.destinations import check_destinations
from tensorkiln.cli.subject import Subject
from tensorkiln.config import EIGHT_BITS
from tensorkiln.data.numpy_files import save_npz
from tensorkiln.errors import Error
from tensorkiln.files import replacing
from tensorkiln.frontend.importer import import_model
from tensorkiln.frontend.source import read_model
from tensorkiln.surgeon.reduction import Reduced, Reduction, name_of
from tensorkiln.surgeon.saving import load_weights

_INPUTS = "_inputs.npz"


def execute(args: Namespace) -> int:
    if not args.output and not args.min_good:
        args.parser.error("give -o, --min-good, or both")
    paths = [Path(path) for path in (args.output, args.min_good) if path]
    check_destinations(args, *map(str, paths), *(str(_inputs_beside(path)) for path in paths))
    check_usage(args)
    # A model that fails a user's check may be one that we cannot read.
    subject = Subject(args, may_be_unreadable=bool(args.check))
    subject.require_a_model()
    if args.check:
        building.note_nothing_is_built(args, "the check does the building")
        unused.note(args, "the check does the building", "--target --max-error")
    kept = "--strip-plan --save-precision-plan --save-timing-cache --calibration-cache --tensor-dtypes"
    unused.note(args, "each part is built from its own nodes and inputs, and then dropped", kept)
    model = subject.model.parsed()
    load_weights(model)
    proto, fails = onnx_ir.to_proto(model), _by_check(subject) if args.check else _by_verdict(subject)
    with output.build_progress() as progress:

        def counted(part: Reduced) -> bool:
            progress("reducing", len(proto.graph.node) - part.size, len(proto.graph.node))
            return fails(part)

        for feeds in subject.inputs.to_check():
            reduction = Reduction(proto, subject.tensors(feeds))
            if smallest := reduction.run(
                counted, not args.no_reduce_outputs, not args.no_reduce_inputs, args.mode == "linear"
            ):
                break
        else:
            raise Error(
                "the model does not fail, so there is nothing to reduce\nCheck the inputs and the flags."
            )
    subject.inputs.show()
    names = [f"{name_of(node)} ({node.op_type})" for node in smallest.proto.graph.node]
    output.field("reduced", f"from {len(reduction.nodes)} nodes to {smallest.size}: {output.some(names)}")
    for path, part in ((args.output, smallest), (args.min_good, reduction.part(reduction.largest_passing))):
        if path and part:
            _write(part, Path(path))
            output.field("wrote", f"{path}, and its inputs to {_inputs_beside(Path(path))}")
        elif path:
            output.field("note", f"no part passed, so {path} was not written")
    output.outcome(True)
    return 0


def _inputs_beside(path: Path) -> Path:
    return path.with_name(path.stem + _INPUTS)


def _write(part: Reduced, path: Path) -> None:
    with replacing(path) as file:
        file.write(part.proto.SerializeToString())
    save_npz(part.feeds, _inputs_beside(path))


def _by_check(subject: Subject) -> Callable[[Reduced], bool]:
    check = Check(subject, "polygraphy_debug.onnx", _INPUTS)
    return lambda part: (
        not check.passes([list(n.output) for n in part.proto.graph.node], lambda: _write(part, check.path))
    )


def _by_verdict(subject: Subject) -> Callable[[Reduced], bool]:
    """A part must fail as the whole did: with a wrong answer, one that is not finite, or with the same error."""
    config, symptoms = subject.config, list[str]()
    planned = [(key, setting.precision) for key, setting in config.plan.layers.items()] if config.plan else []

    def symptom(part: Reduced) -> str | None:
        names = [name_of(node) for node in part.proto.graph.node]
        pins = tuple(
            p
            for p in (*planned, *config.pins)
            if any(n == p[0] or fnmatch.fnmatchcase(n, p[0]) for n in names)
        )
        own = replace(
            config, profiles=(), io_types=(), pins=pins, plan=None, calibration_cache=None, max_error=1e30
        )
        try:
            graph = import_model(model := read_model(part.proto))
            # Data would let the build mend what is being looked for, so only 8-bit layers get any.
            has_bytes = not own.permitted.union(dict(pins).values()).isdisjoint(EIGHT_BITS)
            build = Build(graph, subject.target, own, [part.feeds] if has_bytes else None)
            limit = config.budget(own.permitted.union(dict((*planned, *config.pins)).values()))
            verdict = verify(
                build.engine.run,
                model,
                graph,
                given_samples(graph, [part.feeds]),
                limit,
                recorder(graph, build.tapped),
            )
        except Error as error:
            return str(error)
        is_finite = all(each.error < np.inf for each in verdict.outputs.values())
        return None if verdict.passed else "wrong" if is_finite else "not finite"

    def fails(part: Reduced) -> bool:
        if (found := symptom(part)) and not symptoms:
            symptoms.append(found)
        return found in symptoms

    return fails
