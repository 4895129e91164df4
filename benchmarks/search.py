"""`debug precision` beside Polygraphy's prefixes: the time of each search, and the speed and error of its engine.

python benchmarks/search.py bert [--target cuda --seeded --max-error 0.05]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import models
import numpy as np
from precision import inputs, on_the_host

import tensorkiln as tk
from tensorkiln.accuracy.measure import judge
from tensorkiln.accuracy.truth import truths
from tensorkiln.frontend.importer import import_model
from tensorkiln.frontend.source import read_model

ORDERS = {"any subset": [], "first layers": ["--dir", "forward"], "last layers": ["--dir", "reverse"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", choices=models.NAMES)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--seeded", action="store_true")
    parser.add_argument("--max-error", default="0.05")
    parser.add_argument("--orders", type=int, default=len(ORDERS), help="how many of the orders to try")
    parser.add_argument("--folder", type=Path, default=models.FOLDER)
    parser.set_defaults(batch=1)
    args = parser.parse_args()
    path, unseen = args.folder / f"{args.name}.onnx", inputs(args.name, "test", 16, args)
    engines, took = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for number, feeds in enumerate(inputs(args.name, "calibration", 64, args)):
            np.savez(f"{folder}/{number:02}.npz", **feeds)
        for order, flags in list(ORDERS.items())[: args.orders]:
            words = [
                "debug",
                "precision",
                path,
                "--target",
                args.target,
                "--int8",
                "--max-error",
                args.max_error,
            ]
            words += ["-o", f"{folder}/.engine", "--save-precision-plan", f"{folder}/.plan", *flags]
            start = time.perf_counter()
            subprocess.run([sys.executable, "-m", "tensorkiln", *words, "--load-inputs", folder], check=True)
            took[order], engines[order] = time.perf_counter() - start, tk.load(f"{folder}/.engine")

    graph, seconds = import_model(read_model(path)), {order: [] for order in engines}
    for _ in range(12):
        for order, engine in engines.items():
            if args.target == "cuda":
                seconds[order] += engine.context.time(*engine.trace(unseen[0])[0], 50)
            else:
                seconds[order] += on_the_host(lambda engine=engine: engine.run(unseen[0]))[1](4)
    truth = [truths(graph, feeds) for feeds in unseen]
    for order, engine in engines.items():
        found = (engine.run(feeds).items() for feeds in unseen)
        judged = [
            judge(name, y, t[name], float(args.max_error))
            for each, t in zip(found, truth)
            for name, y in each
        ]
        errors, passed = [each.error for each in judged], sum(each.passed for each in judged)
        print(
            f"| {order} | {took[order]:.0f} s | {1e3 * statistics.median(seconds[order]):.3g} ms | "
            f"{np.mean(errors):.2g} ({max(errors):.2g}) | {passed} of {len(judged)} | {engine.precision_plan.summary} |"
        )


if __name__ == "__main__":
    main()
