"""tensorkiln run"""

import itertools
import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.accuracy.golden import Comparison
from tensorkiln.accuracy.ties import recorder
from tensorkiln.accuracy.tolerances import DEFAULTS, Tolerances
from tensorkiln.accuracy.verdict import Feeds, generated_samples, given_samples, verify
from tensorkiln.accuracy.witness import Witness
from tensorkiln.cli import building, output, reporting
from tensorkiln.cli.subject import Subject
from tensorkiln.cli.timing import time_calls
from tensorkiln.data import polygraphy
from tensorkiln.errors import Error
from tensorkiln.ir.types import Array, is_float

Runner = Callable[[Feeds], Mapping[str, Array]]
Report = dict[str, Any]

_ENGINE, _WITNESS = "tensorkiln", "onnxrt"
_RULE_GROUPS = {"distance_metrics": ("l2", "cosine_similarity"), "quality_metrics": ("psnr", "snr")}
#: The rule that each setting belongs to, where the two differ in name.
_RULE_OF = dict.fromkeys(("atol", "rtol", "check_error_stat", "error_quantile"), "simple") | {
    "index_tolerance": "indices"
}


def execute(args: Namespace) -> int:
    reporting.check_name(args)
    building.check_destinations(args, args.report, args.save_engine, args.save_inputs, args.save_outputs)
    subject, saved = Subject(args), [run for path in args.load_outputs for run in polygraphy.load_runs(path)]
    tolerances = _tolerances(args)
    subject.are_polygraphys |= tolerances is not None and not subject.has_data
    if saved and subject.are_polygraphys and args.iterations is None:
        args.iterations = len(saved[0][1])
    with_witness = _WITNESS in args.runners or not (args.runners or saved or subject.saved)
    with_engine = _ENGINE in args.runners or not args.runners or subject.saved is not None
    # A file's tensors are tapped without being asked for.
    in_files = {name for _, iterations in saved for name in iterations[0]}
    taps = subject.selected(args.trt_outputs, args.trt_exclude_outputs, in_files) if with_engine else []

    runners: dict[str, Runner] = {}
    if with_engine:
        engine = subject.build.tapped(taps) if taps else subject.engine
        runners[_ENGINE] = engine.run
        if aside := [name for name, is_formed in engine.taps.items() if not is_formed]:
            output.field("taps", f"{len(engine.taps)}, of which {len(aside)} are computed on the side")
    else:
        output.field("target", "ONNX Runtime on the CPU")
    if with_witness:
        marked = subject.selected(args.onnx_outputs, args.onnx_exclude_outputs, in_files)
        runners[_WITNESS] = Witness(subject.model, marked, args.providers).run
    if args.runners[:1] == [_WITNESS]:
        runners = dict(reversed(runners.items()))
    if args.save_engine and not with_engine:
        args.parser.error("--save-engine needs the engine to run: add --trt")

    report = _time(subject, subject.engine.run_unwatched if with_engine else runners[_WITNESS])
    is_valid = not args.validate or _validate(subject, runners)
    if saved or (len(runners) > 1 and tolerances):
        report = _compare(subject, runners, saved, tolerances) | report
    elif len(runners) > 1:
        report = _verdict(subject, runners[_ENGINE], taps) | report
    else:
        report = _uncompared(subject, *runners.values()) | report
    report["passed"] &= is_valid
    _save(subject, runners)
    if with_engine and args.save_engine and report["passed"]:
        subject.engine.save(args.save_engine, strip=args.strip_plan)
    reporting.write(report | {"data": subject.source}, subject if with_engine else None, args)
    if report.get("compared", True) or not is_valid:
        output.outcome(report["passed"])
    return 0 if report["passed"] else 1


def _tolerances(args: Namespace) -> Tolerances | None:
    """None if no flag asks for Polygraphy's rules."""
    settings = {name: dict(given) for name in DEFAULTS if (given := getattr(args, name))}
    implied = dict.fromkeys(_RULE_OF.get(name, name) for name in settings)
    named = dict.fromkeys(rule for name in args.compare for rule in _RULE_GROUPS.get(name, [name]))
    for rule in implied.keys() - named if named else ():
        output.warn(f"note: the limits for the rule {rule} have no effect, as --compare leaves it out")
    if not (named or implied or args.postprocess):
        return None
    return Tolerances(tuple(named or implied or ["simple"]), settings, args.infinities_compare_equal)


def _validate(subject: Subject, runners: Mapping[str, Runner]) -> bool:
    faults: dict[str, None] = {}
    for feeds, (runner, run) in ((feeds, each) for feeds in subject.inputs() for each in runners.items()):
        for name, y in run(feeds).items():
            if is_float(y.dtype) and not np.isfinite(y).all():
                faults[f"'{name}' of {runner} has {'NaN' if np.isnan(y).any() else 'infinity'}"] = None
    output.field("validated", output.some(list(faults)) or "no NaN and no infinity")
    return not faults


def _time(subject: Subject, run: Runner) -> Report:
    feeds = subject.timing_inputs()
    with subject.blaming_generated_inputs():
        for _ in range(subject.args.warm_up - 1):
            run(feeds)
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
    graph, build, args = subject.graph, subject.build, subject.args
    samples = (
        given_samples(graph, subject.given(), taps) if subject.is_fed else generated_samples(graph, taps)
    )
    with subject.blaming_generated_inputs():
        verdict = verify(
            run,
            subject.model,
            graph,
            samples,
            build.max_error,
            recorder(graph, build.tapped),
            args.providers,
            args.fail_fast,
        )
    subject.show_data(verdict.shapes)
    output.field("witness", verdict.witness)
    if verdict.notes:
        output.field("note", "\n".join(map(output.printable, verdict.notes)))
    output.judgements(verdict.outputs.values(), graph.outputs)
    if not all(each.passed for each in verdict.outputs.values()):
        output.say("To find where: tensorkiln debug blame, with the same model and flags.")
    return verdict.report()


def _compare(
    subject: Subject,
    runners: Mapping[str, Runner],
    saved: Sequence[polygraphy.Run],
    tolerances: Tolerances | None,
) -> Report:
    """Each run with the next, which is its reference. Those from files come last."""
    args = subject.args
    limit = subject.build.max_error if _ENGINE in runners else args.max_error
    labels = [*runners, *(f"'{name}' in the file" for name, _ in saved)]
    comparisons = [
        Comparison(subject.graph, limit, tolerances, not args.no_shape_check, dict(args.postprocess))
        for _ in labels[1:]
    ]
    shapes, passes = [], [0] * len(comparisons)
    for number, feeds in enumerate(subject.given()):
        if any(number >= len(each) for _, each in saved):
            raise Error(f"the saved outputs have {number} iterations, and there are more inputs than that")
        shapes.append({name: x.shape for name, x in feeds.items()})
        results = [*(run(feeds) for run in runners.values()), *(each[number] for _, each in saved)]
        passes = [
            n + each.add(feeds, *pair)
            for n, each, pair in zip(passes, comparisons, itertools.pairwise(results))
        ]
        if args.fail_fast and not all(comparison.passed for comparison in comparisons):
            break
    subject.show_data(shapes)
    named = {
        name
        for given in (*(tolerances.settings.values() if tolerances else ()), dict(args.postprocess))
        for name in given
    }
    for name in sorted(named.difference([""], *(each.judged for each in comparisons))):
        output.warn(f"a flag names '{name}', which is not among the tensors that were compared")
    for comparison, pair, count in zip(comparisons, itertools.pairwise(labels), passes):
        _show(comparison, *pair, subject)
        rate = (
            f"Passed: {count}/{len(shapes)} iterations | Pass Rate: {100 * count / max(len(shapes), 1):.2f}%"
        )
        output.say(f"Accuracy Summary | {' vs. '.join(pair)} | {rate}")
    judged = [each.report() for comparison in comparisons for each in comparison.judged.values()]
    return {
        "passed": all(comparison.passed for comparison in comparisons),
        "outputs": judged,
        "not_compared": [x for each in comparisons for x in each.skipped],
    }


def _show(comparison: Comparison, runner: str, reference: str, subject: Subject) -> None:
    output.field("compared", f"{len(comparison.judged)} tensors of {runner} with {reference}")
    if skipped := list(comparison.skipped):
        output.field("left out", f"{len(skipped)} that {runner} does not have: {output.some(skipped)}")
    for name, other in comparison.renamed.items():
        output.warn(f"'{name}' is compared with '{other}', as {reference} has no tensor of that name")
    if disowned := list(comparison.disowned):
        output.field(
            "oracle",
            f"disagrees with {reference} too, first on '{output.printable(disowned[0])}'.\n"
            "The inputs or the model probably differ, unless that run is the one at fault.",
        )
    if not comparison.tolerances:
        output.judgements(comparison.judged.values(), subject.graph.outputs)
        return
    shown, summary = output.telling(comparison.judged.values(), subject.graph.outputs)
    for each in shown:
        word, style = ("PASSED", "green") if each.passed else ("FAILED", "red")
        output.say(f"{word} | Output: '{each.name}' | {each.note}", style)
    if summary:
        output.say(summary)


def _save(subject: Subject, runners: Mapping[str, Runner]) -> None:
    def timed(run: Runner, feeds: Feeds) -> polygraphy.Timed:
        start = time.perf_counter()
        return polygraphy.Timed(run(feeds), time.perf_counter() - start)

    if path := subject.args.save_inputs:
        polygraphy.save_inputs(subject.given(), path)
    if path := subject.args.save_outputs:
        runs = [(name, [timed(run, feeds) for feeds in subject.given()]) for name, run in runners.items()]
        polygraphy.save_runs(runs, path)
