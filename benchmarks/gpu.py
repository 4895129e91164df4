"""Times FP16 engines on the GPU beside torch.compile, and TensorRT if it is installed, and checks every output.

    python benchmarks/gpu.py --seeded [--batch 32 --rounds 6] [--precisions int8 fp8] [NAME ...]

Engines take turns in many short rounds, so that a busy moment touches all of them. The ratio is the peer's
median over ours: above 1, we are faster.
"""

import importlib.util
import itertools
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import floors
import models

import tensorkiln as tk
from tensorkiln.accuracy.measure import judge
from tensorkiln.accuracy.truth import truths
from tensorkiln.frontend.importer import import_model
from tensorkiln.frontend.source import read_model


def ours(name, path, feeds, args, precision="fp16"):
    start, shapes = time.perf_counter(), {key: array.shape for key, array in feeds.items()}
    data = models.calibration(name, precision, args)
    engine = tk.build(path, "cuda", precision, shapes, data=data, optimization_level=args.level)
    took = time.perf_counter() - start
    print(
        f"{name}: built for {engine.target} in {took:.1f} s, {engine.precision_plan.summary}", file=sys.stderr
    )
    output, (run,) = next(iter(engine.run(feeds).values())), engine.trace(feeds)
    if args.kernels and not data:
        floors.table(name, engine)
    return output, lambda count: engine.context.time(*run, count)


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
    return replayed(graph, output, (compiled, inputs))


def tensorrt(name, path, feeds, args):
    """In FP16 and in a CUDA graph. TensorRT 11 has no flag for that, and so needs a model that is FP16 already."""
    import tensorrt as trt
    import torch

    builder = trt.Builder(logger := trt.Logger(trt.Logger.ERROR))
    network, config, profile = (
        builder.create_network(0),
        builder.create_builder_config(),
        builder.create_optimization_profile(),
    )
    if not trt.OnnxParser(network, logger).parse_from_file(path):
        sys.exit(f"{name}: TensorRT cannot parse it")
    config.set_flag(trt.BuilderFlag.FP16)
    for key, array in feeds.items():
        profile.set_shape(key, *[array.shape] * 3)
    config.add_optimization_profile(profile)
    engine = (runtime := trt.Runtime(logger)).deserialize_cuda_engine(
        builder.build_serialized_network(network, config)
    )
    context, graph = engine.create_execution_context(), torch.cuda.CUDAGraph()
    buffers = {key: torch.from_numpy(array).cuda() for key, array in feeds.items()}
    for key, array in feeds.items():
        context.set_input_shape(key, array.shape)
    first = engine.get_tensor_name(len(feeds))
    buffers[first] = torch.empty(tuple(context.get_tensor_shape(first)), device="cuda")
    for key, buffer in buffers.items():
        context.set_tensor_address(key, buffer.data_ptr())
    context.execute_async_v3(torch.cuda.current_stream().cuda_stream)
    with torch.cuda.graph(graph):
        context.execute_async_v3(torch.cuda.current_stream().cuda_stream)
    return replayed(graph, buffers[first], (runtime, engine, context, buffers))


def replayed(graph, output, alive):
    """(output, timer) for one of PyTorch's CUDA graphs."""
    import torch

    def timer(count, alive=(alive, output)):
        events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
        for event in events:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in itertools.pairwise(events)]

    timer(1)
    return output.float().cpu().numpy(), timer


def compare(name, peers, args):
    path, feeds = models.path(name, args), models.sample_inputs(name, args.batch, args.length)
    engines = {"ours": ours(name, str(path), feeds, args)}
    engines |= {each: ours(name, str(path), feeds, args, each) for each in args.precisions}
    own = list(engines)
    # The oracle is slow at a large batch, so it runs while the peers compile.
    with ThreadPoolExecutor(1) as pool:
        oracle = pool.submit(lambda: truths(import_model(read_model(path)), feeds))
        engines |= {maker.__name__: maker(name, str(path), feeds, args) for maker in peers}
    truth = next(iter(oracle.result().values()))
    verdicts = {
        key: judge(key, y, truth, 0.05 if key in args.precisions else 0.02) for key, (y, _) in engines.items()
    }
    for key in (key for key in own if not verdicts[key].passed):
        sys.exit(f"{name}: our output is wrong: {verdicts[key]}")
    seconds = {key: [] for key in engines}
    for _ in range(args.rounds):
        for key, (_, timer) in engines.items():
            timer(2)
            seconds[key] += timer(50)
    medians = {key: statistics.median(values) for key, values in seconds.items()}
    cells = [f"{1e3 * medians[key]:.3g} ({verdicts[key].error:.0e})" for key in engines]
    ratios = [medians[peer.__name__] / medians["ours"] for peer in peers]
    print("|", " | ".join([name, *cells, *(f"{ratio:.2f}x" for ratio in ratios)]), "|", flush=True)
    return ratios


def main():
    parser = models.parser(__doc__)
    parser.add_argument(
        "--precisions", nargs="+", default=[], choices=["int8", "fp8"], help="further engines of ours"
    )
    parser.add_argument("--level", type=int, default=3, help="our optimization level")
    parser.add_argument("--kernels", action="store_true", help="also print the table of floors.py")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument(
        "--mode", default="default", help="for torch.compile, such as max-autotune-no-cudagraphs"
    )
    args = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    peers = [torch_compile, *[tensorrt] * bool(importlib.util.find_spec("tensorrt"))]
    names = [peer.__name__ for peer in peers]
    print(
        "|",
        " | ".join(
            ["ms (error)", "tensorkiln", *args.precisions, *names, *(f"ratio to {name}" for name in names)]
        ),
        "|",
    )
    ratios = [compare(name, peers, args) for name in args.names]
    means = (f"{statistics.geometric_mean(column):.2f}x" for column in zip(*ratios))
    print("|", " | ".join(["geometric mean", *[""] * (1 + len(args.precisions) + len(peers)), *means]), "|")


if __name__ == "__main__":
    main()
