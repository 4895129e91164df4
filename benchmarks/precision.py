"""Error and speed of each precision, on inputs that calibration did not see.

    python benchmarks/precision.py                                      # CPU, real weights and inputs
    python benchmarks/precision.py --target cuda --seeded --batch 32 --precisions fp16 int8 all-int8 fp8

Beside the precisions, a column may be all-int8 or all-fp8 (every product forced, with no budget), or ort-int8
(ONNX Runtime's own quantiser), and any of ours may end in :METHOD. Each cell has the mean error against the
oracle, the worst in brackets, the speed over that of the first column, and the share of arithmetic in 8 bits.
"""

import argparse
import logging
import statistics
import sys
import tempfile
import time
from pathlib import Path

import models
import numpy as np
import samples

import tensorkiln as tk
from tensorkiln.accuracy.measure import relative_error
from tensorkiln.accuracy.sessions import import_onnxruntime
from tensorkiln.frontend.importer import import_model
from tensorkiln.frontend.source import read_model
from tensorkiln.ir.reference import evaluate
from tensorkiln.runtime.host import thread_count


def on_the_host(call):
    """(output, timer), where timer(n) gives the seconds of n calls."""

    def timer(count):
        marks = [time.perf_counter()]
        for _ in range(count):
            call()
            marks.append(time.perf_counter())
        return np.diff(marks).tolist()

    return np.array(call()), timer


def onnxruntime_session(path):
    runtime = import_onnxruntime()
    options = runtime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = thread_count()
    return runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def inputs(name, part, count, args):
    """Whole batches. Seeded weights were fitted to generated inputs, so they get those."""
    if args.seeded or name == "mobilenetv2":
        first = 100 if part == "test" else 200
        return [
            models.sample_inputs(name, args.batch, seed=first + n) for n in range(-(-count // args.batch))
        ]
    rows = list(samples.real_inputs(name, part, count + -count % args.batch))
    groups = (rows[start : start + args.batch] for start in range(0, len(rows), args.batch))
    return [{key: np.concatenate([row[key] for row in group]) for key in group[0]} for group in groups]


def ours(column, path, data, args):
    precision, _, method = column.partition(":")
    options = {"calibration_method": method} if method else {}
    if precision.startswith("all-"):
        precision = precision.removeprefix("all-")
        options |= {"layer_precisions": {"*": precision}, "max_error": 1e6}
    shapes, start = {key: x.shape for key, x in data[0].items()}, time.perf_counter()
    engine = tk.build(
        path, args.target, precision, shapes, data=data if "8" in precision else None, **options
    )
    print(f"{path.stem}, {column}: built in {time.perf_counter() - start:.1f} s", file=sys.stderr)
    timer = on_the_host(lambda: engine.run(data[0]))[1]
    if args.target == "cuda":
        (run,) = engine.trace(data[0])
        timer = lambda count: engine.context.time(*run, count)  # noqa: E731
    share = sum(engine.precision_plan.shares.get(name, 0) for name in ("int8", "fp8"))
    return lambda feeds: next(iter(engine.run(feeds).values())), timer, share


def onnxruntime_int8(path, data):
    """As its guide advises: static Q/DQ for convolutional networks, and dynamic for transformers."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = iter(data)

        def get_next(self):
            return next(self.feeds, None)

    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        quantised = Path(folder) / "quantised.onnx"
        if "net" in path.stem:
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(
                path, quantised, Reader(), per_channel=True, activation_type=unsigned
            )
        else:
            quantization.quantize_dynamic(path, quantised, ["MatMul"], per_channel=True)
        session = onnxruntime_session(quantised)
    return lambda feeds: session.run(None, feeds)[0], on_the_host(lambda: session.run(None, data[0]))[1], 0


def measure(name, args):
    path = args.folder / f"{name}.onnx"
    if not path.exists():
        models.export(name, args.folder, args.seeded, "torchscript")
    data, unseen = inputs(name, "calibration", 64, args), inputs(name, "test", 16, args)
    graph = import_model(read_model(path))
    # Of a large batch, the oracle takes the first rows.
    rows = [{key: x[: args.checked] for key, x in feeds.items()} for feeds in unseen]
    truths = [next(iter(evaluate(graph, feeds, oracle=True).values())) for feeds in rows]
    engines = [
        onnxruntime_int8(path, data) if column == "ort-int8" else ours(column, path, data, args)
        for column in args.precisions
    ]
    seconds = [[] for _ in engines]
    for _ in range(args.rounds):
        for (_, timer, _), times in zip(engines, seconds):
            time.sleep(0.05 * (args.target == "cpu"))
            timer(2)
            times += timer(20 if args.target == "cuda" else 4)
    medians, cells = list(map(statistics.median, seconds)), []
    for (run, _, share), median in zip(engines, medians):
        errors = [relative_error(*pair) for x, y in zip(unseen, truths) for pair in zip(run(x), y)]
        speed = f"{medians[0] / median:.2f}x" if cells else f"{1e3 * median:.3g} ms"
        cells.append(f"{np.mean(errors):.2g} ({max(errors):.2g}), {speed}" + f", {share:.0%}" * bool(share))
    print("|", " | ".join([name, *cells]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=models.NAMES, metavar="NAME", help="or t5_encoder")
    parser.add_argument("--target", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--precisions", nargs="+", default=["fp32", "fp16", "bf16", "int8", "all-int8", "ort-int8"]
    )
    parser.add_argument("--seeded", action="store_true", help="seeded weights, which need no download")
    parser.add_argument("--folder", type=Path, help="where the models are kept")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--checked", type=int, default=4, help="rows of each batch whose error is measured")
    parser.add_argument("--rounds", type=int, default=12)
    args = parser.parse_args()
    args.folder = args.folder or models.FOLDER / ("seeded" if args.seeded else "")
    args.folder.mkdir(parents=True, exist_ok=True)
    print("|", " | ".join(["", *args.precisions]), "|")
    for name in args.names:
        measure(name, args)


if __name__ == "__main__":
    main()
