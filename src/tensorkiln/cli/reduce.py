"""tensorkiln debug reduce"""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import onnx_ir

from tensorkiln.cli import building, output, unused
from tensorkiln.cli.check import Check, check_usage
from tensorkiln.cli.destinations import check_destinations
from tensorkiln.cli.subject import Subject
from tensorkiln.data.numpy_files import save_npz
from tensorkiln.errors import Error
from tensorkiln.files import replacing
from tensorkiln.reducing import SameFailure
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
    else:
        subject.require_the_hardware()
    kept = "--strip-plan --save-precision-plan --save-timing-cache --calibration-cache --tensor-dtypes"
    unused.note(args, "each part is built from its own nodes and inputs, and then dropped", kept)
    model = subject.model.parsed()
    load_weights(model)
    proto = onnx_ir.to_proto(model)
    fails = _by_check(subject) if args.check else SameFailure(subject.config, subject.target)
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
    if isinstance(fails, SameFailure):
        output.field("failure", fails.first.splitlines()[0])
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
