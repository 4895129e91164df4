"""Checks that the reference models' outputs keep their bits when every tensor is tapped.

python benchmarks/taps.py [--target cuda --precisions fp16]
"""

import argparse
import sys
from pathlib import Path

import models

import tensorkiln as tk


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=models.NAMES, metavar="NAME")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--precisions", nargs="+", default=["fp32", "bf16", "int8"])
    parser.add_argument("--folder", type=Path, default=models.FOLDER)
    args, all_same = parser.parse_args(), True
    for name in args.names:
        path, feeds = args.folder / f"{name}.onnx", models.sample_inputs(name)
        shapes = {key: x.shape for key, x in feeds.items()}
        for precision in args.precisions:
            data = (
                [models.sample_inputs(name, seed=seed) for seed in range(1, 4)]
                if precision == "int8"
                else None
            )
            plain = tk.build(path, args.target, precision, shapes, data=data, max_error=1.0)
            tapped = tk.build(path, args.target, plain.precision_plan, shapes, taps=["*"])
            found, aside = tapped.run(feeds), sum(not is_formed for is_formed in tapped.taps.values())
            is_same = all(found[key].tobytes() == y.tobytes() for key, y in plain.run(feeds).items())
            print(
                f"{name}, {precision}: {len(found)} tensors, {aside} on the side, same bits: {is_same}",
                flush=True,
            )
            all_same &= is_same
    sys.exit(not all_same)


if __name__ == "__main__":
    main()
