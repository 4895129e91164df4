"""How the time and memory of a build grow with the model: 2,000 nodes against 20,000, with cold caches.

python benchmarks/scaling.py
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from old_exports import Writer


def deep_model(nodes):
    """One long chain of residual blocks, of five nodes each, with weights of their own."""
    w, x = Writer(), "image"
    for _ in range(nodes // 5):
        y = w(
            "Add",
            w("MatMul", x, w.constant(w.rng.normal(0, 0.2, (16, 16)))),
            w.constant(w.rng.normal(0, 1, 16)),
        )
        x = w("Softmax", w("Add", x, w("Tanh", y)))
    return w.model([4, 16], [x], 13, 8)


def measure(nodes):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "m.onnx").write_bytes(deep_model(nodes).SerializeToString())
        command = [sys.executable, "-m", "tensorkiln", "build", "m.onnx", "-o", "e", "--target=cpu"]
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, env=os.environ | {"TENSORKILN_CACHE": folder})
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("the build failed")
        return np.array([time.perf_counter() - start, usage.ru_maxrss / 1e3])


if __name__ == "__main__":
    small, large = measure(2_000), measure(20_000)
    for name, a, b in zip(("seconds", "peak MB"), small, large):
        print(f"{name}: {a:.1f} and {b:.1f}, {b / a:.1f} times as much")
