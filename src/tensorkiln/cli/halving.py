"""--fp-to-fp16: an ONNX model's floats become float16, and the command says what that does to its outputs."""

import itertools
from collections.abc import Iterable, Iterator

import onnx_ir

from tensorkiln.accuracy.measure import Judgement, judge
from tensorkiln.accuracy.verdict import Feeds, Sample, generated_samples, given_samples
from tensorkiln.cli import output, unused
from tensorkiln.cli.flags import polygraphy as pg
from tensorkiln.cli.subject import Subject
from tensorkiln.config import BuildConfig
from tensorkiln.errors import Error
from tensorkiln.frontend.importer import import_model
from tensorkiln.frontend.source import Model
from tensorkiln.ir.graph import Graph
from tensorkiln.ir.reference import Evaluation
from tensorkiln.surgeon import halving

#: NumPy evaluates each one three times.
_MOST_SAMPLES = 8


def halve(subject: Subject, model: onnx_ir.Model) -> None:
    """The types were asked for, so an error beyond the limit stops the command only under --max-error."""
    args = subject.args
    unused.spend(args, pg.DATA)
    subject.inputs.check_data()
    before = _graph_or_why_not(model)
    if clamped := halving.halve(model):
        output.warn(f"numbers beyond float16's range were clamped in {output.some(clamped)}")
    try:
        if isinstance(before, Error):
            raise before
        judged = _judged(subject, before, import_model(Model.holding(model)))
    except (Error, MemoryError) as error:
        fault = f"the error in float16 could not be checked: {error}"
    else:
        output.judgements(judged, before.outputs)
        if not (wrong := [f"'{each.name}'" for each in judged if not each.passed]):
            return
        fault = (
            f"in float16, the model is beyond the limit on {output.some(wrong)}\n"
            "`tensorkiln build --fp16` narrows only the products, and holds the error to a budget."
        )
    if args.max_error is not None:
        raise Error(fault)
    for line in f"warning: {fault}".split("\n"):
        output.warn(line)


def _graph_or_why_not(model: onnx_ir.Model) -> Graph | Error:
    try:
        graph = import_model(Model.holding(model))
    except Error as error:
        return error
    return Error("the model draws random numbers") if graph.draws_random_numbers else graph


def _samples(subject: Subject, graph: Graph) -> Iterator[Sample]:
    """The flags describe the inputs of the model that was read, of which `graph` may be a part."""

    def at_the_cut(feeds: Feeds) -> Feeds:
        tensors = feeds if feeds.keys() >= graph.inputs.keys() else subject.tensors(feeds)
        return {name: tensors[name] for name in graph.inputs}

    inputs = subject.inputs
    if not inputs.are_given and not inputs.asked_shapes:
        return generated_samples(graph)
    given: Iterable[Feeds] = inputs.given() if inputs.are_given else [inputs.first()]
    return given_samples(graph, map(at_the_cut, given))


def _judged(subject: Subject, before: Graph, after: Graph) -> list[Judgement]:
    """Each output on its worst sample. The evaluator rounds after every node, as a runtime in float16 does."""
    limit = BuildConfig(max_error=subject.args.max_error).budget(["fp16"])
    worst: dict[str, Judgement] = {}
    shapes = []
    for feeds, truth, _ in itertools.islice(_samples(subject, before), _MOST_SAMPLES):
        shapes.append({name: x.shape for name, x in feeds.items()})
        for name, y in Evaluation(after, feeds).outputs.items():
            worst[name] = judge(name, y, truth[name], limit).or_worse(worst.get(name))
    subject.inputs.show(shapes)
    return list(worst.values())
