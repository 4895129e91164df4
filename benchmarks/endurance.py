"""The cost of a call to a one-node engine, and memory over 100,000 runs, 200 loads and 200 refits.

python benchmarks/endurance.py [cpu|cuda]
"""

import resource
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
import onnx

import tensorkiln as tk

TARGET = sys.argv[1] if len(sys.argv) > 1 else "cpu"


def model(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]> g {text}')


def megabytes():
    """On the host, and on the device."""
    used = [int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()]
    if TARGET == "cuda":
        from cuda.bindings import driver

        from tensorkiln.runtime import device

        with device.current():
            _, free, total = driver.cuMemGetInfo()
        used.append(total - free)
    return np.array(used) / 1e6


def growth(label, action, count):
    for number in range(count // 10):
        action(number)
    before = megabytes()
    for number in range(count):
        action(number)
    print(f"{count:,} {label}: memory grew by {(megabytes() - before).round(1)} MB", flush=True)


def main():
    tiny = tk.build(model("(float[8] x) => (float[8] y) { y = Relu(x) }"), TARGET)
    x = np.ones(8, np.float32)
    print(
        f"one node: {100 * min(timeit.repeat(lambda: tiny.run({'x': x}), number=10_000, repeat=5)):.1f} us a call"
    )

    proto, w = model("(float[N, 512] x) => (y) { y = MatMul(x, w) }"), np.ones((512, 512), np.float32)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    engine = tk.build(proto, TARGET, refittable=True)
    growth("runs", lambda number: engine.run({"x": w[: 1 + number % 20]}), 100_000)
    growth("refits", lambda number: (engine.refit({"w": w}), engine.run({"x": w})), 200)
    with tempfile.TemporaryDirectory() as folder:
        engine.save(path := Path(folder, "engine"))
        growth("loads", lambda number: tk.load(path).run({"x": w}), 200)


if __name__ == "__main__":
    main()
