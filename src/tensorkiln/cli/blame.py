"""tensorkiln debug blame"""

from argparse import Namespace

from tensorkiln import blaming
from tensorkiln.blaming import Blame
from tensorkiln.cli import output, reporting, unused
from tensorkiln.cli.destinations import check_destinations
from tensorkiln.cli.flags import polygraphy as pg
from tensorkiln.cli.subject import Subject
from tensorkiln.data import polygraphy
from tensorkiln.errors import Error
from tensorkiln.frontend.importer import import_model
from tensorkiln.frontend.source import read_model

_MOST_SHOWN = 3


def execute(args: Namespace) -> int:
    reporting.check_name(args)
    check_destinations(args, args.report)
    if args.against and args.load_outputs:
        args.parser.error("give --against or --load-outputs, not both")
    if args.load_outputs[1:]:
        args.parser.error("blame examines one runner, so --load-outputs takes one file")
    subject = Subject(args)
    unused.note(args, "no engine is saved", "--strip-plan")
    if args.load_outputs:
        unused.note(
            args,
            "the saved outputs are examined, and no engine is built",
            pg.BUILDER,
            "--target --refittable --save-precision-plan",
        )
        blame = _of_file(subject)
    else:
        subject.require_the_hardware()
        against = (args.against, import_model(read_model(args.against))) if args.against else None
        build = subject.build
        blame = blaming.blame_engine(build, subject.inputs.to_check(), against)
    shapes = output.shapes_text((name, x.shape) for name, x in blame.feeds.items())
    output.field("data", f"{subject.inputs.source}; sample {blame.sample}, {shapes}")
    _show(blame, subject)
    reporting.write(
        blame.report() | {"data": subject.inputs.source}, None if args.load_outputs else subject, args, blame
    )
    output.outcome(blame.passed)
    return 0 if blame.passed else 1


def _of_file(subject: Subject) -> Blame:
    """The first runner in the files, on the first input that it gets wrong."""
    args, found = subject.args, None
    runner, iterations = polygraphy.load_runs(args.load_outputs[0])[0]
    args.iterations = args.iterations or len(iterations)
    output.field("runner", f"'{runner}', with {len(iterations[0])} saved tensors")
    for number, (feeds, saved) in enumerate(zip(subject.inputs.given(), iterations[: blaming.MOST_SAMPLES])):
        latest = blaming.blame_file(
            subject.graph, number, feeds, saved, args.types, subject.config.budget(args.types)
        )
        if not latest.passed:
            return latest
        found = found or latest
    if found is None:
        raise Error("the sample data holds no samples")
    return found


def _show(blame: Blame, subject: Subject) -> None:
    wrong = [each for each in blame.judged if not each.passed]
    if worst := max(wrong or blame.judged, key=lambda each: each.strain, default=None):
        state = f"WRONG: {worst.note}" if wrong else "ok" + f", {worst.note}" * bool(worst.note)
        output.field(
            "outputs",
            output.printable(f"'{worst.name}' has error {worst.error:.2g}, limit {worst.limit:.2g}: {state}"),
        )
    faults = [each for each in blame.culprits if each.cause != "rounding"]
    compared = f"{len(blame.trace.rows)} tensors"
    if not faults:
        output.say(
            f"No node is at fault: in {compared}, none errs more than its precision's rounding explains.",
            "green" * (not wrong),
        )
        if wrong:
            output.say(
                "The roundings add up, most of all those below. "
                "`tensorkiln debug precision` finds the fastest mix within budget."
            )
    for number, each in enumerate(blame.culprits[:_MOST_SHOWN], 1):
        output.say(
            f"{number}. '{each.node}' ({each.op}): error {each.error:.2g} here, {each.effect:.2g} in the outputs",
            "bold",
        )
        output.say(f"   {each.cause}: {each.detail}" if each.cause else f"   {each.detail}")
        if each.among and each.cause in ("", "scale", "clipping"):
            output.say(f"   or one of those computed with it: {output.some(each.among)}")
        if each.cure:
            output.say(f"   cure: {each.cure}")
    if rest := blame.culprits[_MOST_SHOWN:]:
        output.say(f"And then: {output.some([each.node for each in rest])}")
    if count := len(blame.trace.left_out):
        output.say(
            f"{count} more tensors err beyond rounding, and were not examined. Cure these, and run it again.",
            "yellow",
        )
    if subject.args.load_outputs and blaming.inputs_probably_differ(blame.trace):
        output.say(
            "The very first nodes are far off, so the file was probably made from other inputs.", "yellow"
        )
