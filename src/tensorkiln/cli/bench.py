"""tensorkiln bench, which is trtexec"""

import time
from argparse import Namespace

from tensorkiln.benchmark.timeline import Schedule, measure
from tensorkiln.cli import bench_data, bench_engine, bench_reports, output, unused
from tensorkiln.cli.destinations import check_destinations, refuse_folders
from tensorkiln.cli.flags import trtexec
from tensorkiln.cli.subject import Subject
from tensorkiln.runtime import gpu

_EXPORTS = ("exportTimes", "exportProfile", "exportLayerInfo", "exportOutput", "exportTrace")


def execute(args: Namespace) -> int:
    subject, start = _subject(args), time.perf_counter()
    if engine := subject.saved:
        bench_engine.say_loaded(start)
    else:
        engine = bench_engine.build(subject)
    if not engine.target.startswith("cuda"):
        unused.note(args, "the engine is for the CPU", "--device", trtexec.ON_A_GPU)
    if args.saveEngine:
        engine.save(args.saveEngine, strip=args.strip_plan)
    bench_reports.describe(engine, args)
    if args.timeRefit:
        bench_engine.time_refit(engine)
    if args.timeDeserialize:
        bench_engine.time_loading(engine)
    if args.skipInference or args.timeDeserialize:
        output.say("Inference was skipped, so accuracy was not checked: `tensorkiln run` does that.")
        return 0

    feeds = bench_data.timed_inputs(subject)
    timeline = measure(engine, feeds, _schedule(args))
    if not timeline.is_on_the_device:
        unused.note(args, "the host takes part in this model, so whole calls are timed", trtexec.ON_A_GPU)
    bench_reports.summarise(engine, feeds, timeline, args)
    bench_reports.tensors(engine, feeds, args)
    if not args.loadRefOutputs:
        output.say("Accuracy was not checked: `tensorkiln run` does that.")
        return 0
    return int(not bench_data.matches_references(subject))


def _schedule(args: Namespace) -> Schedule:
    return Schedule(
        warm_up=args.warmUp / 1e3,
        duration=args.duration,
        iterations=args.runs,
        sleep=args.sleepTime / 1e3,
        idle=args.idleTime / 1e3,
        streams=args.infStreams,
        transfers=args.transfers,
        graph=args.graph,
        spin=args.spin,
    )


def _subject(args: Namespace) -> Subject:
    """Gives trtexec's flags the destinations that the other commands have."""
    if bool(args.onnx) == bool(args.loadEngine):
        args.parser.error("give one of --onnx=FILE and --loadEngine=FILE")
    args.model, args.model_type = args.onnx or args.loadEngine, "onnx" if args.onnx else "engine"
    args.runners = ["tensorkiln"]
    args.load_timing_cache = args.save_timing_cache = args.timingCacheFile
    args.strip_plan |= args.stripAllWeights
    args.refittable |= args.stripAllWeights
    if args.onnx and not args.refittable and (args.timeRefit or args.dumpRefit):
        args.parser.error("--timeRefit and --dumpRefit need --refit")
    raw_files = (path for group in (*args.loadInputs, *args.loadRefOutputs) for _, path in group)
    written = [args.saveEngine, *(getattr(args, name) for name in _EXPORTS)]
    check_destinations(args, *written, sources=raw_files)
    refuse_folders(*written)
    if args.device is not None:
        gpu.choose(args.device)
    subject = Subject(args)
    _note_unused(args)
    return subject


def _note_unused(args: Namespace) -> None:
    if args.skipInference or args.timeDeserialize:
        reports = (
            "--dumpProfile --exportProfile --dumpOutput --exportOutput --dumpRawBindingsToFile "
            "--exportTimes --exportTrace --useProfile"
        )
        unused.note(args, "inference is skipped", trtexec.TIMING, trtexec.ACCURACY, reports)
    if not args.loadRefOutputs:
        unused.note(args, "there is no --loadRefOutputs", trtexec.ACCURACY)
    if args.accuracyAlgorithm != "l0":
        unused.note(args, "only the loss l0 has tolerances", "--atol --rtol")
    if not (args.dumpLayerInfo or args.exportLayerInfo):
        unused.note(args, "there is no --dumpLayerInfo or --exportLayerInfo", "--profilingVerbosity")
    if args.loadEngine:
        unused.note(args, "the engine is built already", "--max-error")
    if not args.saveEngine:
        unused.note(args, "no engine is saved", "--strip-plan")
