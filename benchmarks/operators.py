"""Times models of one operator on the CPU beside ONNX Runtime, and checks that the two agree.

    python benchmarks/operators.py [WORD ...]

Words choose the cases whose titles have them. The ratio is the peer's median over ours: above 1, we are faster.
"""

import sys

import cpu
import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import tensorkiln as tk
from tensorkiln.runtime.host import thread_count

RNG, ROUNDS = np.random.default_rng(0), 8


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def boxes(count, side):
    centres, sizes = RNG.uniform(0, side, (1, count, 2)), RNG.uniform(side / 64, side / 5, (1, count, 2))
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], -1, dtype=np.float32)


def case(op, inputs, constants=(), outputs=1, **attributes):
    feeds = {f"x{n}": x for n, x in enumerate(inputs)}
    weights = [numpy_helper.from_array(np.asarray(x), f"w{n}") for n, x in enumerate(constants)]
    results = [f"y{n}" for n in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op, [*feeds, *(w.name for w in weights)], results, **attributes)],
        op,
        [
            helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for k, x in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
        weights,
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    return onnx.shape_inference.infer_shapes(model), feeds


def top_k(rows, length, k):
    return case("TopK", [normal(rows, length)], [[k]], 2)


def suppression(count, classes, most):
    scores = RNG.random((1, classes, count), np.float32) ** classes
    return case("NonMaxSuppression", [boxes(count, 640), scores], [[most], *np.float32([[0.5], [0.25]])])


def regions(samples):
    inputs = [normal(1, 256, 50, 50), boxes(100, 50)[0], np.zeros(100, np.int64)]
    return case("RoiAlign", inputs, output_height=7, output_width=7, sampling_ratio=samples)


def cases():
    yield "TopK, 2 of 64 in 4,096 rows", top_k(4096, 64, 2)
    yield "TopK, 50 of 50,257", top_k(1, 50257, 50)
    yield "TopK, 300 of 672,000", top_k(1, 672000, 300)
    yield "TopK, all of 10,000", top_k(1, 10000, 10000)
    yield "NonMaxSuppression, 1,000 boxes", suppression(1000, 1, 1000)
    yield "NonMaxSuppression, 8,400 boxes of 80 classes", suppression(8400, 80, 100)
    yield "Softmax, one row of 50,257", case("Softmax", [normal(1, 50257)])
    yield "RoiAlign, 2x2 samples", regions(2)
    yield "RoiAlign, samples by each region's size", regions(0)
    yield (
        "Depthwise 7x7, channels first",
        case("Conv", [normal(1, 128, 56, 56)], [normal(128, 1, 7, 7)], group=128, pads=[3] * 4),
    )
    yield "MatMul, 512x512 in float64", case("MatMul", list(RNG.standard_normal((2, 512, 512))))
    yield "GridSample, 512x512", case("GridSample", [normal(1, 3, 512, 512), normal(1, 512, 512, 2) / 2])
    yield (
        "LSTM, 200 steps of 256",
        case("LSTM", [normal(200, 1, 256)], normal(2, 1, 1024, 256) / 16, hidden_size=256),
    )


def compare(title, model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    engine = tk.build(model, "cpu", "fp32")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    runs = (lambda given: engine.run(given).values(), lambda given: session.run(None, given))
    for found, expected in zip(*(run(feeds) for run in runs), strict=True):
        np.testing.assert_allclose(found, expected, 1e-4, 1e-4, err_msg=title)
    ours, theirs = (1e3 * seconds for seconds in cpu.medians(runs, feeds, ROUNDS))
    print(f"| {title} | {ours:.3g} | {theirs:.3g} | {theirs / ours:.2f} |", flush=True)


if __name__ == "__main__":
    print("| ms | tensorkiln | ONNX Runtime | Ratio |")
    for title, (model, feeds) in cases():
        if all(word in title for word in sys.argv[1:]):
            compare(title, model, feeds)
