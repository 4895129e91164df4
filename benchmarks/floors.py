"""Where a GPU engine's time goes: each kind of kernel beside its floor in bytes and in arithmetic.

python benchmarks/floors.py --seeded bert [--batch 32] [--each]

A kernel's time is what it adds to the graph of those before it, so the times add up to the whole. The floors are
for an H100 SXM. The bytes are those of a kernel's tensors and weights, once, at the rate of the device's memory;
L2 is faster, so a kernel whose tensors are there can beat that floor.
"""

import math
from collections import defaultdict

import models
import numpy as np

import tensorkiln as tk

BYTES_PER_SECOND, MULTIPLY_ADDS_PER_SECOND = 3.35e12, 989e12 / 2
KINDS = {"Streamed": "products", "Tiles": "products", "Flash": "attention", "Spread": "attention"}


def table(name, engine, each=False):
    plan = engine.program.plan
    steps, totals = plan.steps, defaultdict(lambda: np.zeros(4))
    ends = [np.median(engine.context.time_steps(0, steps[: n + 1], {}, 5)) for n in range(len(steps))]
    for step, seconds in zip(steps, np.diff([0, *ends])):
        kind = KINDS.get(step.tactic.partition("(")[0], "norms, windows and maps")
        nbytes = sum(math.prod(x.shape) * x.dtype.itemsize for x in step.inputs + step.outputs)
        nbytes += 0 if step.weights is None else plan.blocks[step.weights].nbytes
        work = step.work * {"products": 1, "attention": 2}.get(kind, 0)
        key = f"{step.tactic} {' '.join(op for _, op in step.nodes)[:40]}" if each else kind
        totals[key] += [
            1,
            1e6 * seconds,
            1e6 * nbytes / BYTES_PER_SECOND,
            1e6 * work / MULTIPLY_ADDS_PER_SECOND,
        ]
    for key, figures in totals.items():
        print("|", " | ".join([name, key, *(f"{x:.0f}" for x in figures)]), "|", flush=True)


def main():
    parser = models.parser(__doc__)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--each", action="store_true", help="a row for each kernel, and not for each kind")
    args = parser.parse_args()
    print("| | | kernels | us | floor in bytes | floor in arithmetic |")
    for name in args.names:
        feeds = models.sample_inputs(name, args.batch)
        engine = tk.build(models.path(name, args), "cuda", "fp16", {key: x.shape for key, x in feeds.items()})
        engine.run(feeds)
        table(name, engine, args.each)


if __name__ == "__main__":
    main()
