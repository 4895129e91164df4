"""tensorkiln run"""

import fnmatch
import itertools
import statistics
from argparse import Namespace
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from tensorkiln.accuracy.golden import Comparison, Tolerances
from tensorkiln.accuracy.ties import recorder
from tensorkiln.accuracy.verdict import Feeds, generated_samples, given_samples, verify
from tensorkiln.accuracy.witness import Witness
from tensorkiln.cli import building, output, reporting
from tensorkiln.cli.subject import Subject
from tensorkiln.cli.timing import time_calls, timing_inputs
from tensorkiln.data import polygraphy
from tensorkiln.errors import Error
from tensorkiln.ir.types import Array

Runner = Callable[[Feeds], Mapping[str, Array]]
Report = dict[str, Any]

_ENGINE, _WITNESS = "tensorkiln", "onnxrt"


def execute(args: Namespace) -> int:
    reporting.check_name(args)
    building.check_destinations(args, args.report, args.save_engine, args.save_inputs, args.save_outputs)
    subject, saved = Subject(args), [run for path in args.load_outputs for run in polygraphy.load_runs(path)]
    if saved and subject.are_polygraphys and args.iterations is None:
        args.iterations = len(saved[0][1])
    with_witness = args.onnxrt or not (args.engine or saved or subject.saved)
    with_engine = args.engine or not args.onnxrt or subject.saved is not None
    # A file's tensors are tapped without being asked for.
    in_files = {name for _, iterations in saved for name in iterations[0]}
    taps = _selected(subject, args.trt_outputs, args.trt_exclude_outputs, in_files) if with_engine else []

    runners: dict[str, Runner] = {}
    if with_engine:
        engine = subject.build.tapped(taps) if taps else subject.engine
        runners[_ENGINE] = engine.run
        if aside := [name for name, is_formed in engine.taps.items() if not is_formed]:
            output.field("taps", f"{len(engine.taps)}, of which {len(aside)} are computed on the side")
    else:
        output.field("target", "ONNX Runtime on the CPU")
    if with_witness:
        marked = _selected(subject, args.onnx_outputs, args.onnx_exclude_outputs, in_files)
        runners[_WITNESS] = Witness(subject.model, marked).run

    report = _time(subject, subject.engine.run_unwatched if with_engine else runners[_WITNESS])
    if saved or (len(runners) > 1 and (args.atol or args.rtol)):
        report = _compare(subject, runners, saved) | report
    elif len(runners) > 1:
        report = _verdict(subject, runners[_ENGINE], taps) | report
    else:
        report = _uncompared(subject, *runners.values()) | report
    _save(subject, runners)
    if with_engine and args.save_engine and report["passed"]:
        subject.engine.save(args.save_engine, strip=args.strip_plan)
    reporting.write(report | {"data": subject.source}, subject if with_engine else None, args)
    return 0 if report["passed"] else 1


def _selected(
    subject: Subject, wanted: Sequence[str], unwanted: Sequence[str], also: Collection[str]
) -> list[str]:
    """The tensors to return beside the model's outputs."""
    outputs = {spec.name for spec in subject.signature.outputs}
    if not wanted and outputs.issuperset(also):
        return []
    outline = subject.graph.outline
    known = [name for name in also if name in outline.producers]
    names = outline.select(
        [*(["*"] if list(wanted) == ["mark", "all"] else wanted), *known], subject.graph.inputs
    )
    return [
        n
        for n in names
        if n not in outputs and not any(n == x or fnmatch.fnmatchcase(n, x) for x in unwanted)
    ]


def _time(subject: Subject, run: Runner) -> Report:
    given = next(subject.given(), None)
    feeds = timing_inputs(subject.signature, dict(subject.args.shapes)) if given is None else given
    with subject.blaming_generated_inputs():
        seconds = time_calls(lambda: run(feeds), warm_up=0.05, duration=0.5, iterations=5)
    median = statistics.median(seconds) * 1e3
    shapes = output.shapes_text((name, array.shape) for name, array in feeds.items())
    output.field("latency", f"{median:.3g} ms (median of {len(seconds)}) at {shapes}")
    return {"latency_ms": median}


def _uncompared(subject: Subject, run: Runner) -> Report:
    for feeds in subject.given():
        run(feeds)
    output.say("It ran, but nothing was compared: a verdict needs both runners, or --load-outputs.", "yellow")
    return {"passed": True, "compared": False, "outputs": []}


def _verdict(subject: Subject, run: Runner, taps: Sequence[str]) -> Report:
    graph, build = subject.graph, subject.build
    is_given = subject.has_data or subject.are_polygraphys
    samples = given_samples(graph, subject.given(), taps) if is_given else generated_samples(graph, taps)
    with subject.blaming_generated_inputs():
        verdict = verify(run, subject.model, graph, samples, build.max_error, recorder(graph, build.tapped))
    subject.show_data(verdict.shapes)
    output.field("witness", verdict.witness)
    if verdict.notes:
        output.field("note", "\n".join(map(output.printable, verdict.notes)))
    output.judgements(verdict.outputs.values(), graph.outputs)
    if not all(each.passed for each in verdict.outputs.values()):
        output.say("To find where: tensorkiln debug blame, with the same model and flags.")
    output.outcome(verdict.passed)
    return verdict.report()


def _compare(subject: Subject, runners: Mapping[str, Runner], saved: Sequence[polygraphy.Run]) -> Report:
    """Each run with the next, which is its reference. Those from files come last."""
    args = subject.args
    tolerances = Tolerances(dict(args.atol), dict(args.rtol)) if args.atol or args.rtol else None
    limit = subject.build.max_error if _ENGINE in runners else args.max_error
    labels = [*runners, *(f"'{name}' in the file" for name, _ in saved)]
    comparisons = [Comparison(subject.graph, limit, tolerances) for _ in labels[1:]]
    shapes = []
    for number, feeds in enumerate(subject.given()):
        if any(number >= len(each) for _, each in saved):
            raise Error(f"the saved outputs have {number} iterations, and there are more inputs than that")
        shapes.append({name: x.shape for name, x in feeds.items()})
        results = [*(run(feeds) for run in runners.values()), *(each[number] for _, each in saved)]
        for comparison, (found, reference) in zip(comparisons, itertools.pairwise(results)):
            comparison.add(feeds, found, reference)
        if args.fail_fast and not all(comparison.passed for comparison in comparisons):
            break
    subject.show_data(shapes)
    for comparison, pair in zip(comparisons, itertools.pairwise(labels)):
        _show(comparison, *pair, subject)
    output.outcome(passed := all(comparison.passed for comparison in comparisons))
    judged = [each.report() for comparison in comparisons for each in comparison.judged.values()]
    return {
        "passed": passed,
        "outputs": judged,
        "not_compared": [x for each in comparisons for x in each.skipped],
    }


def _show(comparison: Comparison, runner: str, reference: str, subject: Subject) -> None:
    output.field("compared", f"{len(comparison.judged)} tensors of {runner} with {reference}")
    if skipped := list(comparison.skipped):
        output.field("left out", f"{len(skipped)} that {runner} does not have: {output.some(skipped)}")
    if disowned := list(comparison.disowned):
        output.field(
            "oracle",
            f"disagrees with {reference} too, first on '{output.printable(disowned[0])}'.\n"
            "The inputs or the model probably differ, unless that run is the one at fault.",
        )
    output.judgements(comparison.judged.values(), subject.graph.outputs)


def _save(subject: Subject, runners: Mapping[str, Runner]) -> None:
    if path := subject.args.save_inputs:
        polygraphy.save_inputs(subject.given(), path)
    if path := subject.args.save_outputs:
        runs = [(name, [run(feeds) for feeds in subject.given()]) for name, run in runners.items()]
        polygraphy.save_runs(runs, path)
