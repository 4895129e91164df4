"""What `tensorkiln bench` prints and exports, in trtexec's words."""

import json
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.benchmark import exports, layers
from tensorkiln.benchmark.timeline import Timeline
from tensorkiln.cli import output
from tensorkiln.data import raw
from tensorkiln.data.generate import bounds_of
from tensorkiln.data.samples import Feeds
from tensorkiln.errors import Error
from tensorkiln.files import replacing
from tensorkiln.ir.types import Array
from tensorkiln.runtime.engine import Engine

_PROFILE_RUNS = 10
#: Without --verbose, the trace has at most this many lines.
_TRACE_LINES = 20
_PHASE_NAMES = {
    "Enq": "Enqueue Time",
    "H2d": "H2D Latency",
    "Compute": "GPU Compute Time",
    "D2h": "D2H Latency",
}


def _export(path: str, content: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(content, default=float).encode())


def _crossed(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def describe(engine: Engine, args: Namespace) -> None:
    """All that needs no inference."""
    plan = engine.program.plan
    if args.dumpRefit:
        if not engine.blueprint.refittable:
            raise Error("the engine is not refittable\nBuild it with --refit.")
        output.say("Refittable weights:")
        for weight in engine.weights.values():
            output.say(f"  {weight}")
    for number, specs in enumerate(plan.signature.every_profile):
        for spec in specs if args.dumpOptimizationProfile else ():
            low, usual, high = map(_crossed, bounds_of(spec))
            output.say(f"Model input {spec.name} (profile {number}): min={low}, opt={usual}, max={high}")
    if args.dumpLayerInfo:
        output.say("Layer Information:")
        for title, entries in layers.information(plan, args.profilingVerbosity).items():
            output.say(f"{title}:")
            for entry in entries:
                output.say(entry if isinstance(entry, str) else json.dumps(entry))
    if args.exportLayerInfo:
        _export(args.exportLayerInfo, layers.information(plan, args.profilingVerbosity))


def percentile(ascending: Sequence[float], percent: float) -> float:
    """As trtexec defines it, with no interpolation."""
    return ascending[max(0, len(ascending) - 1 - int(len(ascending) * (100 - percent) / 100))]


def _statistics(seconds: Array, percents: Sequence[float]) -> str:
    times = np.sort(1e3 * seconds).tolist()
    figures = {"min": times[0], "max": times[-1], "mean": np.mean(times), "median": np.median(times)}
    figures |= {f"percentile({percent:g}%)": percentile(times, percent) for percent in percents}
    return ", ".join(f"{name} = {value:.6g} ms" for name, value in figures.items())


def _trace(timeline: Timeline, args: Namespace) -> None:
    count, width = len(timeline.marks), args.avgRuns
    output.say(f"Warmup completed {timeline.warm_ups} queries over {args.warmUp:g} ms")
    output.say(f"Timing trace has {count} queries over {timeline.wall_time:.6g} s")
    output.say("=== Trace details ===")
    output.say(f"Trace averages of {width} runs:")
    columns = np.array([timeline.spent("Compute"), timeline.latencies, timeline.spent("Enq")])
    windows = 1e3 * columns[:, : count - count % width].reshape(3, -1, width).mean(axis=2).T
    for device, host, enqueue in windows[:: 1 if args.verbose else len(windows) // _TRACE_LINES + 1]:
        output.say(
            f"Average on {width} runs - GPU latency: {device:.6g} ms - "
            f"Host latency: {host:.6g} ms (enqueue {enqueue:.6g} ms)"
        )


def summarise(engine: Engine, feeds: Feeds, timeline: Timeline, args: Namespace) -> None:
    _trace(timeline, args)
    output.say("=== Performance summary ===")
    output.say(f"Throughput: {len(timeline.marks) / timeline.wall_time:.6g} qps")
    output.say(f"Latency: {_statistics(timeline.latencies, args.percentile)}")
    for phase, name in _PHASE_NAMES.items():
        output.say(f"{name}: {_statistics(timeline.spent(phase), args.percentile)}")
    output.say(f"Total Host Walltime: {timeline.wall_time:.6g} s")
    output.say(f"Total GPU Compute Time: {timeline.spent('Compute').sum():.6g} s")
    if not timeline.is_on_the_device:
        reason = (
            "The host takes part in this model" if engine.target.startswith("cuda") else "This ran on the CPU"
        )
        output.say(f"{reason}, so the compute time is that of the whole call.")
    if args.exportTimes:
        _export(args.exportTimes, exports.times(timeline))
    if args.dumpProfile or args.exportProfile or args.exportTrace:
        _profile(engine, feeds, timeline, args)


def _profile(engine: Engine, feeds: Feeds, timeline: Timeline, args: Namespace) -> None:
    spent = layers.step_times(engine, feeds, _PROFILE_RUNS)
    profile = exports.profile([step.label for step in engine.program.plan.steps], spent)
    if args.dumpProfile:
        output.say(f"=== Profile ({_PROFILE_RUNS} iterations ) ===")
        output.say(f"{'Time(ms)':>11}{'Avg.(ms)':>13}{'Median(ms)':>13}{'Time(%)':>10}   Layer")
        for row in (*profile[1:], exports.layer_row("Total", spent.sum(axis=0), spent.sum())):
            output.say(
                "{timeMs:11.4f}{averageMs:13.4f}{medianMs:13.4f}{percentage:10.1f}   {name}".format(**row)
            )
    if args.exportProfile:
        _export(args.exportProfile, profile)
    if args.exportTrace:
        _export(args.exportTrace, exports.trace(timeline, profile[1:]))


def tensors(engine: Engine, feeds: Feeds, args: Namespace) -> None:
    if not (args.dumpOutput or args.exportOutput or args.dumpRawBindingsToFile):
        return
    found = engine.run(feeds)
    if args.dumpOutput:
        output.say("Output Tensors:")
        for entry in exports.outputs(found):
            output.say(f"{entry['name']}: ({entry['dimensions']})")
            output.say(" ".join(str(x) if isinstance(x, int) else f"{x:.6g}" for x in entry["values"]))
    if args.exportOutput:
        _export(args.exportOutput, exports.outputs(found))
    for path in raw.dump({"input": feeds, "output": found}) if args.dumpRawBindingsToFile else ():
        output.wrote(path)
