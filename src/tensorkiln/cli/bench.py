"""tensorkiln bench, which is trtexec"""

import itertools
import os
import time
from argparse import Namespace
from dataclasses import replace

import numpy as np

from tensorkiln import api
from tensorkiln.accuracy.tolerances import loss
from tensorkiln.benchmark.timeline import Schedule, measure
from tensorkiln.cli import bench_reports, building, output
from tensorkiln.cli.subject import Subject
from tensorkiln.cli.timing import chosen_shapes
from tensorkiln.config import EIGHT_BITS
from tensorkiln.data import raw
from tensorkiln.data.samples import Feeds
from tensorkiln.errors import Error
from tensorkiln.ir import dims
from tensorkiln.runtime import file, gpu

_EXPORTS = ("exportTimes", "exportProfile", "exportLayerInfo", "exportOutput", "exportTrace")


def execute(args: Namespace) -> int:
    subject, start = _subject(args), time.perf_counter()
    if engine := subject.saved:
        output.say(f"Engine deserialized in {time.perf_counter() - start:.6g} sec.")
    else:
        engine = _build(subject)
    if args.saveEngine:
        engine.save(args.saveEngine, strip=args.strip_plan)
    bench_reports.describe(engine, args)
    if args.timeRefit:
        _time_refit(engine)
    if args.timeDeserialize:
        _time_loading(engine)
    if args.skipInference or args.timeDeserialize:
        output.say("Inference was skipped, so accuracy was not checked: `tensorkiln run` does that.")
        return 0

    feeds = _inputs(subject, 0)
    source = (
        "generated"
        if not args.loadInputs
        else "loaded"
        if len(args.loadInputs[0]) >= len(feeds)
        else "partly generated"
    )
    output.field("inputs", f"{source}, {output.shapes_text((name, x.shape) for name, x in feeds.items())}")
    milliseconds = {"warm_up": args.warmUp, "sleep": args.sleepTime, "idle": args.idleTime}
    schedule = Schedule(
        duration=args.duration,
        iterations=args.runs,
        streams=args.infStreams,
        transfers=args.transfers,
        graph=args.graph,
        spin=args.spin,
        **{name: value / 1e3 for name, value in milliseconds.items()},
    )
    timeline = measure(engine, feeds, schedule)
    bench_reports.summarise(engine, feeds, timeline, args)
    bench_reports.tensors(engine, feeds, args)
    if not args.loadRefOutputs:
        output.say("Accuracy was not checked: `tensorkiln run` does that.")
        return 0
    results = [_matches(subject, number) for number, files in enumerate(args.loadRefOutputs) if files]
    return int(not all(results))


def _subject(args: Namespace) -> Subject:
    """Gives trtexec's flags the destinations that the other commands have."""
    if bool(args.onnx) == bool(args.loadEngine):
        args.parser.error("give one of --onnx=FILE and --loadEngine=FILE")
    args.model, args.model_type = args.onnx or args.loadEngine, "onnx" if args.onnx else "engine"
    args.runners, args.runs, args.iterations = ["tensorkiln"], args.iterations, None
    args.load_timing_cache = args.save_timing_cache = args.timingCacheFile
    args.strip_plan, args.refittable = (
        flag or args.stripAllWeights for flag in (args.strip_plan, args.refittable)
    )
    if args.onnx and not args.refittable and (args.timeRefit or args.dumpRefit):
        args.parser.error("--timeRefit and --dumpRefit need --refit")
    if args.loadEngine and (args.inputIOFormats or args.outputIOFormats):
        output.warn("note: the I/O formats have no effect on a saved engine, which has its own")
    raw_files = (path for group in (*args.loadInputs, *args.loadRefOutputs) for _, path in group)
    building.check_destinations(
        args, args.saveEngine, *(getattr(args, name) for name in _EXPORTS), sources=raw_files
    )
    if args.device is not None:
        gpu.choose(args.device)
    return Subject(args)


def _build(subject: Subject) -> api.Engine:
    args, start, model = subject.args, time.perf_counter(), subject.model
    if args.calibration_cache and not os.path.exists(args.calibration_cache):
        raise Error(f"cannot read {args.calibration_cache}: there is no such file")
    outputs = [tensor.name for tensor in model.proto.graph.output]
    for side, names, kinds in (
        ("input", model.input_names, args.inputIOFormats),
        ("output", outputs, args.outputIOFormats),
    ):
        if len(kinds) not in (0, 1, len(names)):
            raise Error(f"--{side}IOFormats has {len(kinds)} entries, and the model has {len(names)} {side}s")
        args.tensor_dtypes = [
            *args.tensor_dtypes,
            *(pair for pair in zip(names, itertools.cycle(kinds)) if pair[1]),
        ]

    config, abilities = subject.config, subject.target.abilities
    config = config if args.noTF32 or config.plan else config.with_tf32(abilities)
    has_ranges = (
        args.calibration_cache
        or (config.plan and config.plan.calibration)
        or subject.graph.outline.is_quantised
    )
    if "auto" in config.permitted and "int8" in abilities.speeds:
        if has_ranges or not args.saveEngine or not config.permitted.isdisjoint(EIGHT_BITS):
            config = replace(config, permitted=config.permitted | {"int8"})
        else:
            output.warn(
                "note: INT8 is left out, as a saved engine needs real ranges. Pass them with --calib."
            )
            others = config.usable_types(subject.target.name, abilities, has_data=False)
            config = replace(config, permitted=others)
    subject.config = config
    if args.optShapesCalib or args.calibProfile is not None:
        asked = building.by_name(args.optShapesCalib, subject.input_names)
        shapes = chosen_shapes(subject.signature, asked, args.calibProfile, lambda symbol: symbol.typical)
        subject.stand_ins = (subject.generated(shapes, seed) for seed in range(100, 109))
    engine = api.Engine(subject.engine.program)
    output.say(f"Engine built in {time.perf_counter() - start:.6g} sec.")
    size = sum(map(len, file.serialised(engine.program, args.strip_plan)))
    output.say(f"Created engine with size: {size / 2**20:.6g} MiB")
    if subject.target.device:
        subject.build.forget_engines()
        subject.saved, start = engine, time.perf_counter()
        engine.version.executor  # noqa: B018
        output.say(f"Engine deserialized in {time.perf_counter() - start:.6g} sec.")
    return engine


def _time_refit(engine: api.Engine) -> None:
    weights = {
        name: np.array(x).view(engine.weights[name].dtype)
        for name, x in engine.program.weights
        if name in engine.weights
    }
    start = time.perf_counter()
    engine.refit(weights, keep_ranges=True)
    output.say(f"Engine refitted in {1e3 * (time.perf_counter() - start):.6g} ms.")


def _time_loading(engine: api.Engine) -> None:
    content, spent = engine.serialize(), []
    for _ in range(5):
        start = time.perf_counter()
        with api.opened(content, None, None):
            spent.append(1e3 * (time.perf_counter() - start))
    output.say(f"First deserialization time = {spent[0]:.6g} milliseconds")
    output.say(f"Average deserialization time = {np.mean(spent[1:]):.6g} milliseconds")


def _inputs(subject: Subject, pair: int) -> Feeds:
    args = subject.args
    # trtexec gives a dimension with no range the size 1.
    shapes = subject.shapes(
        lambda symbol: max(symbol.low, 1) if symbol.high == dims.MAX_SIZE else symbol.typical
    )
    if (
        not pair
        and not args.shapes
        and any(symbol.high == dims.MAX_SIZE for symbol in subject.signature.symbols)
    ):
        output.warn(
            f"The model has dynamic dimensions, so it runs at {output.shapes_text(shapes.items())}. "
            "Choose others with --shapes."
        )
    feeds = subject.generated(shapes)
    files = building.by_name(args.loadInputs[pair], feeds) if args.loadInputs[pair:] else {}
    if args.loadRefOutputs[pair:] and args.loadRefOutputs[pair] and (missing := feeds.keys() - files):
        raise Error(
            f"reference outputs need the inputs that they came from, and --loadInputs lacks '{min(missing)}'"
        )
    return feeds | {
        name: raw.read(path, name, shapes[name], feeds[name].dtype) for name, path in files.items()
    }


def _matches(subject: Subject, pair: int) -> bool:
    args, found = subject.args, subject.engine.run(_inputs(subject, pair))
    results = []
    for name, path in building.by_name(args.loadRefOutputs[pair], found, "output").items():
        reference = raw.read(path, name, found[name].shape, found[name].dtype)
        value = loss(args.accuracyAlgorithm, found[name], reference, args.atol, args.rtol)
        results.append(passed := value <= args.accuracyThreshold)
        state = "is within" if passed else "exceeds"
        output.say(
            f"Accuracy of '{name}' in pair {pair}: {args.accuracyAlgorithm} loss {value:.6g} "
            f"{state} the threshold {args.accuracyThreshold:g}",
            kind="I" if passed else "E",
        )
    return all(results)
