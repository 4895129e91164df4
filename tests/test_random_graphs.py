"""Seeded random graphs: the engine, the evaluator and ONNX Runtime must agree."""

import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import assert_close, graph_of, random_feeds, witness

import tensorkiln as tk
from tensorkiln.ir.reference import evaluate


class Grower:
    """Adds one random node at a time. `tensors` holds what ONNX Runtime gives for each name."""

    def __init__(self, seed):
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.weights, self.inputs, self.tensors = [], [], [], {}
        self.sizes = {}
        for number, dtype in enumerate([np.float32, self.rng.choice([np.float32, np.int32, np.int64])]):
            shape = [
                self.rng.choice([1, 2, 3, 4, 6, 16, 17]) for _ in range(self.rng.choice([1, 2, 3, 4, 4]))
            ]
            declared = [
                f"d{number}_{axis}" if self.rng.random() < 0.3 else size for axis, size in enumerate(shape)
            ]
            self.sizes |= {name: size for name, size in zip(declared, shape) if isinstance(name, str)}
            self.inputs.append(
                helper.make_tensor_value_info(
                    f"x{number}", helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), declared
                )
            )
        self.feeds = random_feeds(self.model([]), seed, **self.sizes)
        self.tensors = dict(self.feeds)

    def model(self, outputs):
        graph = helper.make_graph(
            self.nodes, "random", self.inputs, [onnx.ValueInfoProto(name=n) for n in outputs], self.weights
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)

    def constant(self, values, dtype=np.int64):
        self.weights.append(numpy_helper.from_array(np.asarray(values, dtype), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def weight(self, shape, dtype, scale=1.0):
        return self.constant(
            self.numbers.standard_normal(shape) * (scale if dtype == np.float32 else 3), dtype
        )

    def grow(self):
        rng = self.rng
        name = rng.choice(list(self.tensors)[-3:] if rng.random() < 0.7 else list(self.tensors))
        x = self.tensors[name]
        op_type, others, attributes = rng.choice(self.options(x, rng.randrange(x.ndim)))()
        result = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, [name, *others], [result], **attributes))
        y = witness(self.model([result]), self.feeds)[result]
        if y.ndim == 0 or not 0 < y.size < 30000 or np.abs(y).max() > 1e3:
            self.nodes.pop()
        else:
            self.tensors[result] = y

    def options(self, x, axis):
        rng, size, const = self.rng, x.shape[axis], self.constant

        def partner():
            fitting = [
                n
                for n, y in self.tensors.items()
                if y.dtype == x.dtype
                and all(a == b or 1 in (a, b) for a, b in zip(x.shape[::-1], y.shape[::-1]))
            ]
            return (
                rng.choice(fitting)
                if rng.random() < 0.7
                else self.weight([rng.choice([1, n]) for n in x.shape], x.dtype)
            )

        def sibling():
            rest = [n for n, y in self.tensors.items() if y.dtype == x.dtype and y.ndim == x.ndim]
            return rng.choice(
                [
                    n
                    for n in rest
                    if np.array_equal(np.delete(self.tensors[n].shape, axis), np.delete(x.shape, axis))
                ]
            )

        def window():
            kernel = [rng.randint(1, min(n, 3)) for n in x.shape[2:]]
            return {
                "kernel_shape": kernel,
                "strides": [rng.randint(1, 2) for _ in kernel],
                "pads": [rng.randrange(k) for k in kernel * 2],
            }

        def convolution():
            settings, group = window(), rng.choice([1, x.shape[1]])
            shape = [
                group * rng.choice([1, 2]) if group > 1 else rng.choice([3, 16]),
                x.shape[1] // group,
                *settings["kernel_shape"],
            ]
            return "Conv", [self.weight(shape, x.dtype, 0.3)], settings | {"group": group}

        divisor = rng.choice([n for n in range(1, size + 1) if size % n == 0])
        options = [
            *[lambda: (rng.choice(["Add", "Sub", "Mul", "Max", "Min"]), [partner()], {})] * 3,
            lambda: (rng.choice(["Neg", "Abs"]), [], {}),
            lambda: ("Transpose", [], {"perm": rng.sample(range(x.ndim), x.ndim)}),
            lambda: ("Flatten", [], {"axis": axis}),
            lambda: (
                "Reshape",
                [
                    const(
                        [*[0] * axis, divisor, -1, *x.shape[axis + 1 :]][: 5 if x.ndim < 5 else axis]
                        + [-1] * (x.ndim >= 5)
                    )
                ],
                {},
            ),
            lambda: (
                "Slice",
                [const([n]) for n in rng.choice([(1, 99, axis, 2), (0, -1, axis, 1), (-1, -99, axis, -1)])],
                {},
            ),
            lambda: ("Pad", [const([rng.randint(0, 2) for _ in range(2 * x.ndim)])], {}),
            lambda: ("Concat", [sibling()], {"axis": axis}),
            lambda: (
                "Gather",
                [const(self.numbers.integers(-size, size, rng.randint(1, 5)))],
                {"axis": axis},
            ),
            lambda: (
                rng.choice(["ReduceSum", "ReduceMax"]),
                [const(rng.sample(range(x.ndim), rng.randint(1, min(2, x.ndim))))],
                {"keepdims": rng.randint(0, 1)},
            ),
            lambda: ("CumSum", [const(axis)], {"reverse": rng.randint(0, 1)}),
            lambda: ("MatMul", [self.weight([x.shape[-1], rng.choice([1, 5, 32])], x.dtype, 0.3)], {}),
            lambda: ("Cast", [], {"to": onnx.TensorProto.FLOAT}),
        ]
        if x.dtype == np.float32:
            options += [
                lambda: (rng.choice(["Relu", "Tanh", "Sigmoid", "Erf"]), [], {}),
                lambda: ("Softmax", [], {"axis": axis}),
                lambda: (
                    "LayerNormalization",
                    [self.weight(x.shape[axis:], x.dtype)],
                    {"axis": axis, "epsilon": 0.1},
                ),
            ]
        if x.dtype == np.float32 and x.ndim in (3, 4):
            options += [convolution] * 3 + [lambda: (rng.choice(["MaxPool", "AveragePool"]), [], window())]
        return options


def check(seed, build):
    grower = Grower(seed)
    for _ in range(14):
        grower.grow()
    made = [name for name in grower.tensors if name not in grower.feeds]
    proto = grower.model(sorted({made[-1], *grower.rng.sample(made, 2)}))
    expected = witness(proto, grower.feeds)
    assert_close(evaluate(graph_of(proto), grower.feeds), expected, 1e-4)
    assert_close(build(proto).run(grower.feeds), expected, 1e-4)


@pytest.mark.parametrize(
    "seed", [*range(40), *(pytest.param(n, marks=pytest.mark.slow) for n in range(40, 400))]
)
def test_cpu(seed):
    check(seed, lambda proto: tk.build(proto, "cpu"))


@pytest.mark.device
@pytest.mark.parametrize("seed", range(60))
def test_cuda(seed):
    check(seed, lambda proto: tk.build(proto, "cuda"))
