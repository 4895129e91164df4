"""Refits each model with one weight, a random half and all, and compares it with a fresh build of the result.

python benchmarks/refit.py [--target cuda --precisions fp32 fp16 int8]
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import models
import numpy as np
import onnx

import tensorkiln as tk
from tensorkiln.accuracy.measure import relative_error


def milliseconds(action, count=5):
    times = []
    for _ in range(count):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def check(path, target, precision, samples, is_timed):
    proto, rng, (feeds, *data) = onnx.load(path), np.random.default_rng(0), samples
    shapes = {key: x.shape for key, x in feeds.items()}
    options = {"data": data, "max_error": 1.0} if precision == "int8" else {}
    engine = tk.build(path, target, precision, shapes, refittable=True, **options)
    tensors = {t.name: t for t in proto.graph.initializer if t.name in engine.weights and t.dims}
    names, errors, effects = sorted(tensors), [], []
    one = min(names, key=lambda name: ("weight" not in name, np.prod(tensors[name].dims)))
    for subset in ([one], rng.choice(names, len(names) // 2, replace=False).tolist(), names):
        old = {name: onnx.numpy_helper.to_array(tensors[name]) for name in subset}
        new = {name: x * (0.98 + 0.04 * rng.random(x.shape, np.float32)) for name, x in old.items()}
        for name, x in new.items():
            tensors[name].CopyFrom(onnx.numpy_helper.from_array(x, name))
        before = engine.run(feeds)
        engine.refit(new, keep_ranges=True)
        found = engine.run(feeds)
        # A GPU's tactics differ in their order of summing, and only equal kernels are sure of equal tactics.
        with tk.build(proto, target, engine.precision_plan, shapes, refittable=target != "cpu") as fresh:
            expected = fresh.run(feeds)
        errors.append(max(relative_error(found[key], y) for key, y in expected.items()))
        effects.append(max(relative_error(before[key], y) for key, y in expected.items()))
    cells = (f"{error:.1g} (was {effect:.1g})" for error, effect in zip(errors, effects))
    print(f"{path.stem}, {precision}: differs from a fresh build by {', '.join(cells)}", flush=True)
    if is_timed:
        plain = tk.build(proto, target, engine.precision_plan, shapes)
        paces = [milliseconds(lambda each=each: each.run(feeds), 100) for each in (engine, plain)]
        with tempfile.TemporaryDirectory() as folder:
            whole, stripped = Path(folder, "whole"), Path(folder, "stripped")
            engine.save(whole)
            engine.save(stripped, strip=True)
            print(
                f"  all {milliseconds(lambda: engine.refit(new, keep_ranges=True)):.1f} ms,",
                f"one {milliseconds(lambda: engine.refit({one: new[one]}, keep_ranges=True)):.2f} ms,",
                f"load {milliseconds(lambda: tk.load(whole)):.0f} ms,",
                f"stripped {stripped.stat().st_size / 1e6:.2f} MB,",
                f"run {paces[0]:.3f} ms against a plain engine's {paces[1]:.3f}",
                flush=True,
            )
    return max(errors) <= 1e-5


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=models.NAMES, metavar="NAME")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--precisions", nargs="+", default=["fp32", "bf16", "int8"])
    parser.add_argument("--folder", type=Path, default=models.FOLDER)
    parser.add_argument("--time", action="store_true", help="also time refitting, loading and running")
    args, results = parser.parse_args(), []
    for name in args.names:
        path = args.folder / f"{name}.onnx"
        inputs = [each.name for each in onnx.load(path).graph.input]
        samples = [dict(zip(inputs, models.sample_inputs(name, seed=seed).values())) for seed in range(4)]
        results += [check(path, args.target, each, samples, args.time) for each in args.precisions]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
