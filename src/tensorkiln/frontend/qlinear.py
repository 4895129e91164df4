"""The `com.microsoft` operators that ONNX Runtime's quantiser writes. Each dequantises, computes and quantises."""

from collections.abc import Callable
from typing import Any

from tensorkiln.frontend import elementwise, linear, pooling, reductions
from tensorkiln.frontend.context import Context
from tensorkiln.frontend.quantization import dequantize, quantize
from tensorkiln.frontend.registry import find, moves
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import F32

moves("com.microsoft.QuantizeLinear")(quantize)
moves("com.microsoft.DequantizeLinear")(dequantize)


def _floats(g: Context, *triples: Any) -> list[Value]:
    """Each operand comes with its scale and its zero point."""
    return [dequantize(g, *triples[start : start + 3]) for start in range(0, len(triples), 3)]


def _register(name: str, count: int, compute: Callable[..., Value]) -> None:
    """For an operator of `count` operands, and then the result's scale and zero point."""

    def lower(g: Context, *inputs: Any, channels_last: int = 0, **attributes: Any) -> Value:
        xs, scale, zero = _floats(g, *inputs[: 3 * count]), inputs[3 * count], inputs[3 * count + 1 :]
        y = compute(g, *(g.move_axis(x, -1, 1) if channels_last else x for x in xs), **attributes)
        y = g.move_axis(y, 1, -1) if channels_last else y
        return quantize(g, y, scale, *(zero or [g.fill(0, inputs[0].dtype)]))

    moves(f"com.microsoft.QLinear{name}")(lower)


def _softmax(g: Context, x: Value, *, axis: int = -1, opset: int) -> Value:
    lowering = find("Softmax", opset)
    assert lowering is not None
    result: Value = lowering.function(g, x, axis=axis)
    return result


_register("Add", 2, lambda g, a, b: a + b)
_register("Mul", 2, lambda g, a, b: a * b)
_register("Sigmoid", 1, lambda g, x: x.apply("sigmoid"))
_register("LeakyRelu", 1, elementwise.leaky_relu)
_register("Softmax", 1, _softmax)
_register("AveragePool", 1, pooling.average_pool)
_register("GlobalAveragePool", 1, reductions.global_average_pool)


@moves("com.microsoft.QLinearConcat")
def concat(g: Context, scale: Value, zero: Value, *triples: Value, axis: int) -> Value:
    return quantize(g, g.concat(_floats(g, *triples), axis), scale, zero)


@moves("com.microsoft.QGemm")
def gemm(
    g: Context,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    bias: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    operands = dequantize(g, a, a_scale, a_zero), dequantize(g, b, b_scale, b_zero, axis=1 - transB)
    shift = bias and bias.cast(F32) * (a_scale * b_scale)
    y = linear.gemm(g, *operands, shift, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return y if scale is None else quantize(g, y, scale, zero)
