"""The inputs of `tensorkiln bench`, and its check against raw reference outputs."""

from tensorkiln.accuracy.tolerances import loss
from tensorkiln.cli import output
from tensorkiln.cli.names import by_name
from tensorkiln.cli.subject import Subject
from tensorkiln.data import raw
from tensorkiln.data.samples import Feeds
from tensorkiln.errors import Error
from tensorkiln.ir import dims


def _size(symbol: dims.Symbol) -> int:
    """trtexec gives a dimension with no range the size 1."""
    return max(symbol.low, 1) if symbol.high == dims.MAX_SIZE else symbol.typical


def _loaded(subject: Subject, pair: int) -> Feeds:
    """The inputs of this --refPair that are in files."""
    given, shapes = subject.args.loadInputs, subject.inputs.shapes(_size)
    files = by_name(given[pair], shapes) if pair < len(given) else {}
    specs = (spec for spec in subject.signature.inputs if spec.name in files)
    return {spec.name: raw.read(files[spec.name], spec.name, shapes[spec.name], spec.dtype) for spec in specs}


def timed_inputs(subject: Subject) -> Feeds:
    shapes = subject.inputs.shapes(_size)
    text = output.shapes_text(shapes.items())
    if not subject.args.shapes and any(symbol.high == dims.MAX_SIZE for symbol in subject.signature.symbols):
        output.warn(f"The model has dynamic dimensions, so it runs at {text}. Choose others with --shapes.")
    loaded = _loaded(subject, 0)
    source = "generated" if not loaded else "loaded" if len(loaded) == len(shapes) else "partly generated"
    output.field("inputs", f"{source}, {text}")
    return subject.inputs.generated(shapes) | loaded


def matches_references(subject: Subject) -> bool:
    args, results = subject.args, []
    for pair, files in enumerate(args.loadRefOutputs):
        if not files:
            continue
        feeds = _loaded(subject, pair)
        if missing := [name for name in subject.input_names if name not in feeds]:
            raise Error(
                f"reference outputs need the inputs that they came from, and --loadInputs lacks '{missing[0]}'"
            )
        found = subject.engine.run(feeds)
        for name, path in by_name(files, found, "output").items():
            reference = raw.read(path, name, found[name].shape, found[name].dtype)
            value = loss(args.accuracyAlgorithm, found[name], reference, args.atol, args.rtol)
            results.append(passed := value <= args.accuracyThreshold)
            output.say(
                f"Accuracy of '{name}' in pair {pair}: {args.accuracyAlgorithm} loss {value:.6g} "
                f"{'is within' if passed else 'exceeds'} the threshold {args.accuracyThreshold:g}",
                kind="I" if passed else "E",
            )
    return all(results)
