"""Times tensorkiln on the CPU beside each setting of ONNX Runtime and OpenVINO, and checks every engine's error.

    python benchmarks/cpu.py [--precision bf16|auto] [--batch 16] [--length 512] [--threads 1] [--avx2]
    python benchmarks/cpu.py --busy     # how much slower each is beside a process that keeps a core busy
    python benchmarks/cpu.py --memory   # peak resident MB while running, each in a process of its own
    python benchmarks/cpu.py MODEL.onnx # any model, on the inputs in MODEL.npz

Engines take turns in short rounds. A cell has the median in ms, then the error against the oracle: in lower
precision the mean and the worst over 16 inputs that calibration did not see. The ratio is the time of the fastest
peer over ours. With `auto`, a peer whose mean error is beyond the budget does not count.
"""

import argparse
import contextlib
import logging
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import models
import numpy as np

BUDGET = 0.05
PEERS = {
    "fp32": ["onnxruntime:fp32", "openvino:fp32"],
    "bf16": ["openvino:bf16"],
    "auto": ["onnxruntime:int8", "openvino:bf16", "openvino:int8", "openvino:int8+bf16"],
}

# Engines are imported where they are made, so that a process whose memory is measured holds only one.
# Without its telemetry package, OpenVINO falls back to a stub that sends nothing.
sys.modules["openvino_telemetry"] = None
os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def shapes_for(path, feeds):
    shapes = {key: array.shape for key, array in feeds.items()}
    if (second := Path(path).with_suffix(".2.npz")).exists():
        # One engine for both sizes, tuned for the one that is timed.
        others = {key: array.shape for key, array in np.load(second).items()}
        shapes = {
            k: (tuple(map(min, s, others[k])), s, tuple(map(max, s, others[k]))) for k, s in shapes.items()
        }
    return shapes


def built(path, precision, data):
    import tensorkiln as tk

    budget = {"data": data, "max_error": BUDGET} if precision == "auto" else {}
    return tk.build(path, "cpu", precision, shapes_for(path, data[0]), **budget)


def tensorkiln(path, precision, data, threads):
    import tensorkiln as tk

    engine = tk.load(path) if path.suffix == ".engine" else built(path, precision, data)
    return lambda feeds: next(iter(engine.run(feeds).values()))


def onnxruntime(path, precision, data, threads):
    import onnxruntime

    if precision == "int8":
        from precision import onnxruntime_int8

        return onnxruntime_int8(path, data)[0]
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)[0]


def quantised_by_nncf(core, path, model, data):
    """With the settings that its guide gives for each kind of model. It is slow, so the result is kept."""
    import openvino

    if not (kept := path.with_suffix(f".nncf{next(iter(data[0].values())).size}.xml")).exists():
        import nncf

        nncf.set_log_level(logging.ERROR)
        is_transformer = any(
            op.get_type_name() == "MVN" or "Softmax" in op.get_type_name() for op in model.get_ops()
        )
        kind = nncf.ModelType.TRANSFORMER if is_transformer else None
        with contextlib.redirect_stdout(sys.stderr):
            model = nncf.quantize(model, nncf.Dataset(data), subset_size=len(data), model_type=kind)
        openvino.save_model(model, kept, compress_to_fp16=False)
    return core.read_model(kept)


def openvino(path, precision, data, threads):
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({key: list(array.shape) for key, array in data[0].items()})
    if "int8" in precision:
        model = quantised_by_nncf(core, path, model, data)
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "bf16" if "bf16" in precision else "f32",
        "INFERENCE_NUM_THREADS": threads,
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda feeds: request.infer(feeds, share_inputs=True, share_outputs=True)[0]


def made(column, path, data, threads):
    """A function from inputs to the first output."""
    name, precision = column.split(":")
    maker = {each.__name__: each for each in (tensorkiln, onnxruntime, openvino)}[name]
    return maker(path, precision, data, threads)


def peak_memory(column, path, feeds, threads):
    run = made(column, path, [feeds], threads)
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak of loading.
    for _ in range(5):
        run(feeds)
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def memory_row(columns, path, feeds, args):
    with tempfile.TemporaryDirectory() as folder:
        built(path, "fp32", [feeds]).save(saved := Path(folder) / "model.engine")
        calls = [(c, path if number else saved, feeds, args.threads) for number, c in enumerate(columns)]
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            peaks = pool.starmap(peak_memory, calls, chunksize=1)
    return [f"{peak:.0f}" for peak in peaks], min(peaks[1:]) / peaks[0]


def medians(runs, feeds, rounds):
    seconds = [[] for _ in runs]
    for _ in range(rounds):
        for run, times in zip(runs, seconds):
            # The last engine's threads may still be spinning, and this one's caches are cold.
            time.sleep(0.05)
            run(feeds)
            end = time.perf_counter() + 0.1
            while (start := time.perf_counter()) < end:
                run(feeds)
                times.append(time.perf_counter() - start)
    return list(map(statistics.median, seconds))


def errors_of(runs, path, unseen, args):
    """For each engine, on each input. Of a batch, the oracle takes the first row."""
    from tensorkiln.accuracy.measure import judge, relative_error
    from tensorkiln.accuracy.truth import truths
    from tensorkiln.frontend.importer import import_model
    from tensorkiln.frontend.source import read_model

    graph, rows, found = import_model(read_model(path)), slice(1 if args.batch > 1 else None), []
    for feeds in unseen:
        truth = next(iter(truths(graph, {key: x[rows] for key, x in feeds.items()}).values()))
        outputs = [np.array(run(feeds))[rows] for run in runs]
        if args.precision == "fp32" and not (verdict := judge("ours", outputs[0], truth, None)).passed:
            sys.exit(f"{path.stem}: our output is wrong: {verdict}")
        found.append([relative_error(output, truth.oracle) for output in outputs])
    return np.transpose(found)


def time_row(columns, path, data, unseen, args):
    runs = [made(column, path, data, args.threads) for column in columns]
    errors, times = errors_of(runs, path, unseen, args), medians(runs, unseen[0], args.rounds)
    notes = [f"{each.mean():.2g}" + f", {each.max():.2g}" * (len(each) > 1) for each in errors]
    if args.busy:
        neighbour = subprocess.Popen([sys.executable, "-c", "while True: pass"])
        try:
            quiet, times = times, medians(runs, unseen[0], args.rounds)
        finally:
            neighbour.kill()
            neighbour.wait()
        notes = [f"{note}; {busy / alone:.2f} times" for note, busy, alone in zip(notes, times, quiet)]
    counted = [
        t for t, each in zip(times[1:], errors[1:]) if args.precision != "auto" or each.mean() <= BUDGET
    ]
    return [f"{1e3 * t:.3g} ({note})" for t, note in zip(times, notes)], min(counted) / times[0]


def row(name, columns, args):
    from precision import inputs

    if name in models.NAMES:
        path, data = args.folder / f"{name}.onnx", [models.sample_inputs(name, args.batch, args.length)]
        if not path.exists():
            models.export(name, args.folder, False, "torchscript")
    else:
        path, data = Path(name), [dict(np.load(Path(name).with_suffix(".npz")))]
    unseen = data
    if args.precision != "fp32":
        data, unseen = inputs(name, "calibration", 64, args), inputs(name, "test", 16, args)
    cells, ratio = (
        memory_row(columns, path, data[0], args)
        if args.memory
        else time_row(columns, path, data, unseen, args)
    )
    print("|", " | ".join([path.stem, *cells, f"{ratio:.2f}"]), "|", flush=True)
    return ratio


def main():
    from tensorkiln.runtime.host import thread_count

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "names", nargs="*", default=models.NAMES, metavar="NAME", help=", ".join(models.NAMES)
    )
    parser.add_argument("--precision", choices=PEERS, default="fp32")
    parser.add_argument("--folder", type=Path, default=models.FOLDER, help="where the models are kept")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--threads", type=int, default=thread_count())
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--peers", nargs="+", metavar="ENGINE:PRECISION")
    parser.add_argument("--avx2", action="store_true", help="beside OpenVINO, which can be limited to it too")
    parser.add_argument("--busy", action="store_true")
    parser.add_argument("--memory", action="store_true")
    parser.set_defaults(seeded=False)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    os.environ["TENSORKILN_THREADS"] = str(args.threads)
    if args.avx2:
        os.environ |= {"TENSORKILN_MAX_ISA": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    peers = args.peers or [peer for peer in PEERS[args.precision] if not args.avx2 or "openvino" in peer]
    columns = [f"tensorkiln:{args.precision}", *peers]
    print("| |", " | ".join(columns), "| Ratio |")
    mean = statistics.geometric_mean([row(name, columns, args) for name in args.names])
    print("| Geometric mean |", " | " * (len(columns) - 1), f"| {mean:.2f} |")


if __name__ == "__main__":
    main()
