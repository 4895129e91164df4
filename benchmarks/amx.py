"""Times single layers on cpu:amx beside cpu:avx512bf16, with the tactic that won and how far their results differ.

    python benchmarks/amx.py [--every-tactic]

Weights stay in the cache here, as they do not in a large model.
"""

import argparse
import logging
import statistics
import timeit

import numpy as np
import onnx

import tensorkiln as tk

#: The shapes of the input, which is channels-last, and of the weights.
LAYERS = [
    ((128, 768), (768, 3072)),
    ((197, 3072), (3072, 768)),
    ((1, 56, 56, 64), (64, 64, 3, 3)),
    ((1, 14, 14, 256), (256, 256, 3, 3)),
]


def layer(x, w):
    kind, suffix = ("uint8", "Integer") if x.dtype == np.uint8 else ("float", "")
    nodes = f"y = MatMul{suffix}(x, w)"
    if x.ndim == 4:
        nodes = f"""t = Transpose <perm = [0, 3, 1, 2]> (x) c = Conv{suffix} <pads = [1, 1, 1, 1]> (t, w)
            y = Transpose <perm = [0, 2, 3, 1]> (c)"""
    header = '<ir_version: 10, opset_import: ["" : 18]>'
    proto = onnx.parser.parse_model(f"{header} layer ({kind}{list(x.shape)} x) => (y) {{ {nodes} }}")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    return proto


def measured(x, w, target):
    engine = tk.build(layer(x, w), target, "fp32" if x.dtype == np.uint8 else "bf16")
    seconds = statistics.median(timeit.repeat(lambda: engine.run({"x": x}), number=1, repeat=200))
    print(f"  {target:15} {1e6 * seconds:7.1f} us  {engine.program.plan.steps[-1].tactic}", flush=True)
    return engine.run({"x": x})["y"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--every-tactic", action="store_true", help="print the times of each contest")
    if parser.parse_args().every_tactic:
        logging.basicConfig(format="    %(message)s")
        logging.getLogger("tensorkiln").setLevel(logging.DEBUG)
    rng = np.random.default_rng(0)
    for name, x_type, w_type in (("bf16", np.float32, np.float32), ("int8", np.uint8, np.int8)):
        for x_shape, w_shape in LAYERS:
            print(name, x_shape, w_shape, flush=True)
            x, w = rng.integers(0, 9, x_shape).astype(x_type), rng.integers(-8, 9, w_shape).astype(w_type)
            ours, other = (measured(x, w, target) for target in ("cpu:amx", "cpu:avx512bf16"))
            print(f"  they differ by {np.abs(ours - other).max() / np.abs(other).max():.2g}")


if __name__ == "__main__":
    main()
