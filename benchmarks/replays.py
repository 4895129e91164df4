"""What a fast GPU engine must also do: repeat its bits, keep them under taps, and cost little to call.

python benchmarks/replays.py --seeded [--batch 32] [NAME ...]

Before each replay, the scratch memory is filled with NaN or with large numbers. The host's share is the time of
`engine.run` less that of the graph. The dynamic engine takes 1 to twice the batch, and 1 to 512 tokens.
"""

import statistics
import time

import models
import numpy as np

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


def main():
    import torch

    parser = models.parser(__doc__)
    parser.add_argument("--batch", type=int, default=1)
    args = parser.parse_args()
    print("| | same bits | under taps | host, us: into buffers | new arrays | NumPy | dynamic / static |")
    for name in args.names:
        path, feeds = models.path(name, args), models.sample_inputs(name, args.batch)
        shapes = {key: x.shape for key, x in feeds.items()}
        engine = tk.build(path, "cuda", "fp16", shapes)
        ((key, expected),), graph = engine.run(feeds).items(), on_the_device(engine, feeds)
        given = {name: torch.from_numpy(x).cuda() for name, x in feeds.items()}
        bits = torch.from_numpy(expected).cuda().view(torch.int32)
        into, same = {key: torch.empty_like(bits, dtype=torch.float32)}, 0
        for turn in range(REPLAYS):
            engine.context.fill(0, {}, (0xFF, 0x7B)[turn % 2])
            same += torch.equal(engine.run(given, {key: into[key].zero_()})[key].view(torch.int32), bits)
        calls = [(given, into), (given,), (feeds,)]
        host = [f"{1e6 * (seconds_of(lambda x=x, run=engine.run: run(*x)) - graph):.0f}" for x in calls]
        is_kept = (
            tk.build(path, "cuda", "fp16", shapes, taps=["*"]).run(feeds)[key].tobytes() == expected.tobytes()
        )
        low, high = (
            {k: x.shape for k, x in models.sample_inputs(name, *size).items()}
            for size in ((1, 1), (2 * args.batch, 512))
        )
        dynamic = tk.build(path, "cuda", "fp16", {k: (low[k], shapes[k], high[k]) for k in shapes})
        cells = [
            name,
            f"{same} of {REPLAYS}",
            str(is_kept),
            *host,
            f"{on_the_device(dynamic, feeds) / graph:.2f}",
        ]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
