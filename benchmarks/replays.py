"""What a fast GPU engine must also do: repeat its bits, keep them under taps, and cost little to call.

python benchmarks/replays.py --seeded [--batch 32 --tap-every 8] [--precision int8] [--only bits] [NAME ...]

Before each replay, the scratch memory is filled with NaN or with large numbers. The host's share is the time of
`engine.run` less that of the graph. The dynamic engine takes 1 to twice the batch, and 1 to 512 tokens.
"""

import statistics
import time

import models
import numpy as np
import onnx

import tensorkiln as tk

REPLAYS = 1000


def on_the_device(engine, feeds):
    (run,) = engine.trace(feeds)
    return statistics.median(engine.context.time(*run, 200))


def seconds_of(call):
    marks = [time.perf_counter()]
    for _ in range(500):
        call()
        marks.append(time.perf_counter())
    return float(np.median(np.diff(marks)))


def prepared(name, args):
    """The engine, its inputs on the host and on the device, and a buffer for its output."""
    import torch

    feeds = models.sample_inputs(name, args.batch, args.length)
    shapes, data = {key: x.shape for key, x in feeds.items()}, models.calibration(name, args.precision, args)
    engine = tk.build(models.path(name, args), "cuda", args.precision, shapes, data=data)
    given, into = (
        {k: torch.from_numpy(x).cuda() for k, x in each.items()} for each in (feeds, engine.run(feeds))
    )
    return engine, feeds, given, into


def bits(name, args):
    import torch

    engine, feeds, given, into = prepared(name, args)
    ((key, output),), same = into.items(), 0
    expected = output.clone().view(torch.int32)
    for turn in range(REPLAYS):
        engine.context.fill(0, {}, (0xFF, 0x7B)[turn % 2])
        same += torch.equal(engine.run(given, {key: output.zero_()})[key].view(torch.int32), expected)
    path, taps = models.path(name, args), ["*"]
    if args.tap_every > 1:
        computing = ("Conv", "MatMul", "Gemm", "Add", "Relu", "Clip", "Softmax", "LayerNormalization")
        taps = [node.output[0] for node in onnx.load(path).graph.node if node.op_type in computing][
            :: args.tap_every
        ]
    shapes = {name: x.shape for name, x in feeds.items()}
    tapped = tk.build(path, "cuda", engine.precision_plan, shapes, taps=taps).run(feeds)
    is_kept = tapped[key].tobytes() == expected.cpu().numpy().tobytes()
    return f"same bits in {same} of {REPLAYS} replays; with {len(tapped) - 1} taps: {is_kept}"


def calls(name, args):
    engine, feeds, given, into = prepared(name, args)
    graph = on_the_device(engine, feeds)
    added = [
        1e6 * (seconds_of(lambda x=x: engine.run(*x)) - graph) for x in ((given, into), (given,), (feeds,))
    ]
    low, high = (models.sample_inputs(name, *size) for size in ((1, 1), (2 * args.batch, 512)))
    shapes = {key: (low[key].shape, x.shape, high[key].shape) for key, x in feeds.items()}
    ratio = (
        on_the_device(tk.build(models.path(name, args), "cuda", engine.precision_plan, shapes), feeds) / graph
    )
    host = "us added: {:.1f} into buffers, {:.1f} into new arrays, {:.0f} with NumPy".format(*added)
    return f"{host}; dynamic over static: {ratio:.2f}"


def main():
    parser = models.parser(__doc__)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--precision", default="fp16", choices=["fp16", "int8", "fp8"])
    parser.add_argument("--tap-every", type=int, default=1, help="at a large batch, all tensors take many GB")
    parser.add_argument("--only", choices=["bits", "calls"])
    args = parser.parse_args()
    for name in args.names:
        for check in (check for check in (bits, calls) if args.only in (None, check.__name__)):
            print(f"{name}: {check(name, args)}", flush=True)


if __name__ == "__main__":
    main()
