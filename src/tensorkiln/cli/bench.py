"""tensorkiln bench"""

import itertools
import os
import statistics
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensorkiln.cli import building, output
from tensorkiln.cli.timing import time_calls, timing_inputs
from tensorkiln.config import EIGHT_BITS
from tensorkiln.errors import Error
from tensorkiln.ir import dims
from tensorkiln.ir.types import Array
from tensorkiln.runtime.engine import Engine

_PROFILE_RUNS = 10


def execute(args: Namespace) -> int:
    if bool(args.onnx) == bool(args.loadEngine):
        args.parser.error("give one of --onnx=FILE and --loadEngine=FILE")
    building.check_destinations(args, args.saveEngine)
    engine = building.load_engine(args.loadEngine, args) if args.loadEngine else _build(args)
    if args.saveEngine:
        engine.save(args.saveEngine, strip=args.strip_plan)

    signature = engine.program.plan.signature
    feeds = timing_inputs(signature, dict(args.shapes))
    output.field("inputs", "generated, " + output.shapes_text((name, x.shape) for name, x in feeds.items()))
    if not args.shapes and any(symbol.high == dims.MAX_SIZE for symbol in signature.symbols):
        output.field("", "The model has dynamic dimensions: choose their sizes with --shapes.")
    latencies = time_calls(
        lambda: engine.run_unwatched(feeds), args.warmUp / 1e3, args.duration, args.iterations
    )
    runs = engine.trace(feeds)
    output.say("=== Performance summary ===")
    output.say(f"Throughput: {len(latencies) / sum(latencies):.6g} qps")
    output.say(f"Latency: {_summary(latencies, args.percentile)}")
    if engine.target.startswith("cuda"):
        count = max(min(len(latencies), 2000 // max(len(runs), 1)), 1)
        on_device = [sum(parts) for parts in zip(*(engine.context.time(*run, count) for run in runs))]
        output.say(f"GPU Compute Time: {_summary(on_device or [0.0], args.percentile)}")
    if args.dumpProfile:
        _profile(engine, runs)
    output.say("Accuracy was not checked: `tensorkiln run` does that.")
    return 0


def _build(args: Namespace) -> Engine:
    from tensorkiln.frontend.importer import import_model
    from tensorkiln.frontend.source import read_model
    from tensorkiln.targets.choice import choose_target

    config = building.config_from(args, building.asked_shapes(args))
    target = choose_target(config.target, fall_back=False)
    if args.calibration_cache and not os.path.exists(args.calibration_cache):
        raise Error(f"cannot read {args.calibration_cache}: there is no such file")
    graph = import_model(read_model(args.onnx), config.profiles, config.refittable)
    may_invent = not args.saveEngine or bool(config.permitted.intersection(EIGHT_BITS)) or bool(config.pins)
    has_ranges = (
        args.calibration_cache or (config.plan and config.plan.calibration) or graph.outline.is_quantised
    )
    if "auto" in config.permitted and has_ranges and "int8" in target.abilities.speeds:
        config = replace(config, permitted=config.permitted | {"int8"})
    elif "auto" in config.permitted and not may_invent:
        output.field("note", "INT8 is left out: a saved engine needs real ranges. Pass them with --calib.")
    return building.build(graph, target, config, args, may_invent).engine


def percentile(ascending: Sequence[float], percent: float) -> float:
    """As trtexec defines it, with no interpolation."""
    return ascending[max(0, len(ascending) - 1 - int(len(ascending) * (100 - percent) / 100))]


def _summary(seconds: Sequence[float], percents: Sequence[float]) -> str:
    times = sorted(1e3 * value for value in seconds)
    figures = {
        "min": times[0],
        "max": times[-1],
        "mean": statistics.fmean(times),
        "median": statistics.median(times),
    }
    figures |= {f"percentile({percent:g}%)": percentile(times, percent) for percent in percents}
    return ", ".join(f"{name} = {value:.6g} ms" for name, value in figures.items())


def _profile(engine: Engine, runs: Sequence[tuple[int, list[Array], dims.Sizes]]) -> None:
    segments = engine.program.plan.segments
    spent = [np.zeros((len(segment.steps), _PROFILE_RUNS)) for segment in segments]
    for turn, run in itertools.product(range(_PROFILE_RUNS), runs):
        spent[run[0]][:, turn] += engine.context.profile(*run)
    by_step = [(1e3 * times).tolist() for each in spent for times in each]
    totals = [sum(run) for run in zip(*by_step)] or [0.0]

    def row(times: Sequence[float], label: str) -> list[str]:
        figures = (sum(times), statistics.fmean(times), statistics.median(times))
        return [*(f"{value:.4f}" for value in figures), f"{100 * sum(times) / (sum(totals) or 1):.1f}", label]

    output.say(f"=== Profile ({_PROFILE_RUNS} iterations ) ===")
    rows = [row(times, output.nodes_text(step)) for times, step in zip(by_step, engine.program.plan.steps)]
    output.table(["Time(ms)", "Avg.(ms)", "Median(ms)", "Time(%)", "Layer"], [*rows, row(totals, "Total")])
