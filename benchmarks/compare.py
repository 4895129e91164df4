"""Times tensorkiln beside its peers on the reference models, in one process, and checks every output.

    python benchmarks/compare.py --target cpu            # ONNX Runtime and OpenVINO, FP32
    python benchmarks/compare.py --target cuda --seeded  # torch.compile in a CUDA graph, FP16
    python benchmarks/compare.py --peers onnxruntime -- MODEL.onnx  # any model, on the inputs in MODEL.npz

Engines take turns in many short rounds, so that a busy moment touches all of them. The ratio is the peer's
median over ours: above 1, we are faster.
"""

import argparse
import itertools
import os
import statistics
import sys
import time
from pathlib import Path

import models
import numpy as np

import tensorkiln as tk
from tensorkiln.accuracy.measure import judge
from tensorkiln.accuracy.truth import truths
from tensorkiln.accuracy.witness import import_onnxruntime
from tensorkiln.frontend.importer import import_model
from tensorkiln.frontend.source import read_model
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


def shapes_for(path, feeds):
    shapes = {key: array.shape for key, array in feeds.items()}
    if (second := Path(path).with_suffix(".2.npz")).exists():
        # One engine for both sizes, tuned for the one that is timed.
        others = {key: array.shape for key, array in np.load(second).items()}
        shapes = {
            k: (tuple(map(min, s, others[k])), s, tuple(map(max, s, others[k]))) for k, s in shapes.items()
        }
    return shapes


def ours(name, path, feeds, args):
    start, shapes = time.perf_counter(), shapes_for(path, feeds)
    engine = tk.build(path, args.target, "fp16" if args.target == "cuda" else "fp32", shapes)
    print(f"{name}: built for {engine.target} in {time.perf_counter() - start:.1f} s", file=sys.stderr)
    output, timer = on_the_host(lambda: next(iter(engine.run(feeds).values())))
    if args.target == "cuda":
        (run,) = engine.trace(feeds)
        return output, lambda count: engine.context.time(*run, count)
    return output, timer


def onnxruntime_session(path):
    runtime = import_onnxruntime()
    options = runtime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = thread_count()
    return runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def onnxruntime(name, path, feeds, args):
    session = onnxruntime_session(path)
    return on_the_host(lambda: session.run(None, feeds)[0])


def openvino(name, path, feeds, args):
    # Without its telemetry package, OpenVINO falls back to a stub that sends nothing.
    sys.modules["openvino_telemetry"] = None
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({key: list(array.shape) for key, array in feeds.items()})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": thread_count(),
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return on_the_host(lambda: request.infer(feeds, share_inputs=True, share_outputs=True)[0])


def torch_compile(name, path, feeds, args):
    import torch

    torch._dynamo.reset()
    torch._inductor.config.freezing = True
    torch.backends.cudnn.benchmark = True
    model = models.torch_model(name, args.seeded).cuda().half().to(memory_format=torch.channels_last)
    inputs = [torch.from_numpy(array).cuda() for array in feeds.values()]
    inputs = [x.half().contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs]
    compiled, graph = torch.compile(model, mode=args.mode, dynamic=False), torch.cuda.CUDAGraph()
    with torch.no_grad():
        for _ in range(3):
            compiled(*inputs)
        with torch.cuda.graph(graph):
            output = compiled(*inputs)

    def timer(count, alive=(compiled, inputs, output)):
        events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
        for event in events:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in itertools.pairwise(events)]

    timer(1)
    return output.float().cpu().numpy(), timer


def compare(name, peers, args):
    if name in models.NAMES:
        path, feeds = args.folder / f"{name}.onnx", models.sample_inputs(name, args.batch, args.length)
        if not path.exists():
            models.export(name, args.folder, args.seeded, "torchscript")
    else:
        path = Path(name)
        name, feeds = path.stem, dict(np.load(path.with_suffix(".npz")))
    truth = next(iter(truths(import_model(read_model(path)), feeds).values()))
    engines = {maker.__name__: maker(name, str(path), feeds, args) for maker in (ours, *peers)}
    verdicts = {
        key: judge(key, output, truth, 0.02 if args.target == "cuda" else None)
        for key, (output, _) in engines.items()
    }
    if not verdicts["ours"].passed:
        sys.exit(f"{name}: our output is wrong: {verdicts['ours']}")
    seconds = {key: [] for key in engines}
    for _ in range(args.rounds):
        for key, (_, timer) in engines.items():
            # The last engine's threads may still be spinning, and this one's caches are cold.
            time.sleep(0.05 * (args.target == "cpu"))
            timer(2)
            seconds[key] += timer(50 if args.target == "cuda" else 4)
    medians = {key: statistics.median(values) for key, values in seconds.items()}
    cells = [f"{1e3 * medians[key]:.3g} ({verdicts[key].error:.0e})" for key in engines]
    ratios = [medians[peer.__name__] / medians["ours"] for peer in peers]
    print("|", " | ".join([name, *cells, *(f"{ratio:.2f}x" for ratio in ratios)]), "|", flush=True)
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "names", nargs="*", default=models.NAMES, metavar="NAME", help=", ".join(models.NAMES)
    )
    parser.add_argument("--target", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seeded", action="store_true", help="seeded weights, which need no download")
    parser.add_argument("--folder", type=Path, help="where the models are kept")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument(
        "--mode", default="default", help="for torch.compile, such as max-autotune-no-cudagraphs"
    )
    parser.add_argument("--peers", nargs="+", default=["onnxruntime", "openvino"], help="on the CPU")
    args = parser.parse_args()
    args.folder = args.folder or models.FOLDER / ("seeded" if args.seeded else "")
    args.folder.mkdir(parents=True, exist_ok=True)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    on_cpu = [peer for peer in (onnxruntime, openvino) if peer.__name__ in args.peers]
    peers = [torch_compile] if args.target == "cuda" else on_cpu
    names = [peer.__name__ for peer in peers]
    print("|", " | ".join(["ms (error)", "tensorkiln", *names, *(f"ratio to {name}" for name in names)]), "|")
    ratios = [compare(name, peers, args) for name in args.names]
    means = (f"{statistics.geometric_mean(column):.2f}x" for column in zip(*ratios))
    print("|", " | ".join(["geometric mean", *[""] * (1 + len(peers)), *means]), "|")


if __name__ == "__main__":
    main()
