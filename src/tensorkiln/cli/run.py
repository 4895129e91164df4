"""tensorkiln run"""

import statistics
import time
from argparse import Namespace
from collections.abc import Mapping, Sequence

import numpy as np

from tensorkiln.accuracy.ties import recorder
from tensorkiln.accuracy.tolerances import Tolerances
from tensorkiln.accuracy.verdict import Feeds, generated_samples, given_samples, verify
from tensorkiln.accuracy.witness import Witness
from tensorkiln.cli import output, reporting, unused
from tensorkiln.cli.comparing import Report, Runner, compare, tolerances_from
from tensorkiln.cli.destinations import check_destinations, refuse_folders
from tensorkiln.cli.flags import own
from tensorkiln.cli.flags import polygraphy as pg
from tensorkiln.cli.names import matches
from tensorkiln.cli.subject import Subject
from tensorkiln.cli.timing import time_calls
from tensorkiln.data import polygraphy
from tensorkiln.ir.types import Array, is_any_float

TIMED_SECONDS = 0.5
_ENGINE, _WITNESS = "tensorkiln", "onnxrt"


def execute(args: Namespace) -> int:
    reporting.check_name(args)
    refuse_folders(args.save_engine)
    check_destinations(args, args.report, args.save_engine, args.save_inputs, args.save_outputs)
    subject = Subject(args, may_be_unreadable=set(args.runners) == {_WITNESS})
    with_witness = _WITNESS in args.runners or not (args.runners or args.load_outputs or subject.has_engine)
    with_engine = _ENGINE in args.runners or not args.runners or subject.has_engine
    if args.save_engine and not with_engine:
        args.parser.error("--save-engine needs the engine to run: add --trt")
    tolerances = tolerances_from(args)
    saved = [run for path in args.load_outputs for run in polygraphy.load_runs(path)]
    _note_unused(args, with_engine, with_witness, tolerances)
    if not with_engine:
        args.min_shapes = args.opt_shapes = args.max_shapes = args.tensor_dtypes = ()
        args.optimization_profile = None
    subject.inputs.are_polygraphys |= tolerances is not None and not subject.inputs.data
    if saved and subject.inputs.are_polygraphys and args.iterations is None:
        args.iterations = len(saved[0][1])
    # A file's tensors are tapped without being asked for.
    in_files = dict.fromkeys(name for _, iterations in saved for name in iterations[0])
    taps = subject.selected(args.trt_outputs, args.trt_exclude_outputs, in_files) if with_engine else []

    runners: dict[str, Runner] = {}
    if with_engine:
        subject.require_the_hardware()
        engine = subject.build.tapped(taps) if taps else subject.engine
        runners[_ENGINE] = _without(args.trt_exclude_outputs, engine.run)
        if aside := [name for name, is_formed in engine.taps.items() if not is_formed]:
            output.field("taps", f"{len(engine.taps)}, of which {len(aside)} are computed on the side")
    else:
        output.field("target", f"ONNX Runtime, with {', '.join(args.providers) or 'the CPU'}")
    if with_witness:
        marked = subject.selected(args.onnx_outputs, args.onnx_exclude_outputs, in_files)
        runners[_WITNESS] = _without(
            args.onnx_exclude_outputs, Witness(subject.model, marked, args.providers).run
        )
    if args.runners[:1] == [_WITNESS]:
        runners = dict(reversed(runners.items()))

    report = _time(subject, subject.engine.run_unwatched if with_engine else runners[_WITNESS])
    is_valid = not args.validate or _validate(subject, runners)
    if saved or (len(runners) > 1 and tolerances):
        limit = subject.build.max_error if with_engine else args.max_error
        report = compare(subject, runners, saved, tolerances, limit) | report
    elif len(runners) > 1:
        report = _verdict(subject, _without(args.onnx_exclude_outputs, runners[_ENGINE]), taps) | report
    else:
        report = _uncompared(subject, *runners.values()) | report
    report["passed"] &= is_valid
    _save(subject, runners)
    if with_engine and args.save_engine and report["passed"]:
        (engine if args.trt_outputs else subject.engine).save(args.save_engine, strip=args.strip_plan)
        output.wrote(args.save_engine)
    reporting.write(report | {"data": subject.inputs.source}, subject if with_engine else None, args)
    if report.get("compared", True) or args.validate:
        output.outcome(report["passed"])
    return 0 if report["passed"] else 1


def _without(unwanted: Sequence[str], run: Runner) -> Runner:
    def filtered(feeds: Feeds) -> Mapping[str, Array]:
        return {name: y for name, y in run(feeds).items() if not matches(name, unwanted)}

    return filtered if unwanted else run


def _note_unused(
    args: Namespace, with_engine: bool, with_witness: bool, tolerances: Tolerances | None
) -> None:
    if not with_engine:
        why = "no engine runs without --trt"
        unused.note(args, why, own.BUILDING, pg.BUILDER, but="--max-error --custom-ops")
        unused.note(args, why, "--trt-outputs --trt-exclude-outputs --tensor-dtypes")
        unused.note(args, why, "--trt-min-shapes --trt-opt-shapes --trt-max-shapes --optimization-profile")
    if not with_witness:
        unused.note(args, "there is no --onnxrt", "--providers --onnx-outputs --onnx-exclude-outputs")
    if not args.save_engine:
        unused.note(args, "no engine is saved", "--strip-plan")
    if not args.load_outputs and not (with_engine and with_witness):
        unused.note(args, "nothing is compared", pg.TOLERANCES, "--no-shape-check --fail-fast")
    elif not args.load_outputs and not tolerances:
        unused.note(args, "the engine's outputs have the shapes of the model's", "--no-shape-check")
        if not args.trt_outputs and not args.save_outputs and not args.validate:
            unused.note(args, "only what the engine returns is compared; add --trt-outputs", "--onnx-outputs")
    if "quantile" not in dict(args.check_error_stat).values():
        unused.note(args, "no --check-error-stat is quantile", "--error-quantile")


def _validate(subject: Subject, runners: Mapping[str, Runner]) -> bool:
    faults: dict[str, None] = {}
    for feeds in subject.inputs.to_check():
        for runner, run in runners.items():
            for name, y in run(feeds).items():
                if is_any_float(y.dtype) and not np.isfinite(y).all():
                    faults[f"'{name}' of {runner} has {'NaN' if np.isnan(y).any() else 'infinity'}"] = None
    output.field("validated", output.some(list(faults)) or "no NaN and no infinity")
    return not faults


def _time(subject: Subject, run: Runner) -> Report:
    feeds = subject.inputs.first()
    with subject.inputs.blamed_if_generated():
        for _ in range(subject.args.warm_up - 1):
            run(feeds)
        seconds = time_calls(
            lambda: run(feeds), warm_up=TIMED_SECONDS / 10, duration=TIMED_SECONDS, iterations=5
        )
    median = statistics.median(seconds) * 1e3
    shapes = output.shapes_text((name, array.shape) for name, array in feeds.items())
    output.field("latency", f"{median:.3g} ms (median of {len(seconds)}) at {shapes}")
    return {"latency_ms": median}


def _uncompared(subject: Subject, run: Runner) -> Report:
    for feeds in subject.inputs.given():
        run(feeds)
    output.say("It ran, but nothing was compared: a verdict needs both runners, or --load-outputs.", "yellow")
    return {"passed": True, "compared": False, "outputs": []}


def _verdict(subject: Subject, run: Runner, taps: Sequence[str]) -> Report:
    graph, build, args = subject.graph, subject.build, subject.args
    samples = (
        given_samples(graph, subject.inputs.given(), taps)
        if subject.inputs.are_given
        else generated_samples(graph, taps)
    )
    with subject.inputs.blamed_if_generated():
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
    subject.inputs.show(verdict.shapes)
    output.field("witness", verdict.witness)
    if verdict.notes:
        output.field("note", "\n".join(map(output.printable, verdict.notes)))
    output.judgements(verdict.outputs.values(), graph.outputs)
    if not verdict.outputs:
        output.complain("error: every output is excluded, so nothing was compared")
    elif not all(each.passed for each in verdict.outputs.values()):
        output.say("To find where: tensorkiln debug blame, with the same model and flags.")
    return verdict.report()


def _save(subject: Subject, runners: Mapping[str, Runner]) -> None:
    def timed(run: Runner, feeds: Feeds) -> polygraphy.Timed:
        start = time.perf_counter()
        return polygraphy.Timed(run(feeds), time.perf_counter() - start)

    if path := subject.args.save_inputs:
        polygraphy.save_inputs(subject.inputs.given(), path)
    if path := subject.args.save_outputs:
        runs = [
            (name, [timed(run, feeds) for feeds in subject.inputs.given()]) for name, run in runners.items()
        ]
        polygraphy.save_runs(runs, path)
