"""Quantising, dequantising, and the integer products, with the meaning that ONNX gives them."""

from typing import Any

from tensorkiln.frontend import elementwise, linear, windows
from tensorkiln.frontend.context import Context, element_type
from tensorkiln.frontend.registry import moves
from tensorkiln.ir.graph import Value
from tensorkiln.ir.narrow import SMALL_FLOATS
from tensorkiln.ir.types import F32, F64, I32, U8, DType, is_float, is_plain, limits


def _spread(g: Context, parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or zero point for the whole tensor, for each position along an axis, or for each block of it."""
    if block_size:
        axis = g.axis(axis, x.rank)
        return g.take(parameter, axis, g.checked(g.iota(x.shape[axis]) / block_size, parameter.shape[axis]))
    return g.scalar(parameter) if parameter.size == 1 else g.along(parameter, g.axis(axis, x.rank), x.rank)


def _rounded(g: Context, x: Value, zero: Value | None, dtype: DType, saturate: int = 1) -> Value:
    if dtype in SMALL_FLOATS:
        return elementwise.converted(g, x if zero is None else x + zero.cast(F32), dtype, saturate)
    x = x.cast(F64 if dtype.itemsize > 2 else F32).apply("round")
    x = x if zero is None else x + zero.cast(x.dtype)
    # A cast to a plain integer saturates by itself.
    return (x if is_plain(dtype) else elementwise.clip(g, x, *limits(dtype))).cast(dtype)


@moves("QuantizeLinear")
def quantize(
    g: Context,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = zero.dtype if zero else element_type(output_dtype) if output_dtype else U8
    dividing = element_type(precision) if precision else scale.dtype if is_float(scale.dtype) else F32
    working = F64 if dividing == F64 else F32
    a, b = (value.cast(dividing).cast(working) for value in (x, _spread(g, scale, x, axis, block_size)))
    return _rounded(
        g,
        (a / b).cast(dividing).cast(working),
        zero and _spread(g, zero, x, axis, block_size),
        dtype,
        saturate,
    )


@moves("DequantizeLinear")
def dequantize(
    g: Context,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = element_type(output_dtype) if output_dtype else scale.dtype if is_float(scale.dtype) else F32
    y = x.cast(F32) if zero is None else x.cast(F32) - _spread(g, zero, x, axis, block_size).cast(F32)
    return (y * _spread(g, scale, x, axis, block_size).cast(F32)).cast(dtype)


def _centred(g: Context, x: Value, zero: Value | None, axis: int) -> Value:
    """`x` less its zero point, in the type that products accumulate in."""
    dtype = F32 if x.dtype in SMALL_FLOATS else I32
    return x.cast(dtype) if zero is None else x.cast(dtype) - _along(g, zero, x, axis).cast(dtype)


def _along(g: Context, parameter: Value, x: Value, axis: int) -> Value:
    return parameter if parameter.rank > 1 else _spread(g, parameter, x, axis)


@moves("MatMulInteger")
def matmul_integer(
    g: Context, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return linear.matmul(g, _centred(g, a, a_zero, -2), _centred(g, b, b_zero, -1))


@moves("ConvInteger")
def conv_integer(
    g: Context, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, **options: Any
) -> Value:
    return windows.conv(g, _centred(g, x, x_zero, 1), _centred(g, w, w_zero, 0), **options)


@moves("QLinearMatMul")
def matmul_linear(
    g: Context,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    sums = matmul_integer(g, a, b, a_zero, b_zero)
    factor = _along(g, a_scale, sums, -2).cast(F32) * _along(g, b_scale, sums, -1).cast(F32) / scale.cast(F32)
    return _rounded(g, sums.cast(F32) * factor, zero, zero.dtype)


@moves("QLinearConv")
def conv_linear(
    g: Context,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    **options: Any,
) -> Value:
    sums = conv_integer(g, x, w, x_zero, w_zero, **options)
    sums = sums if bias is None else sums + _spread(g, bias, sums, 1)
    return _rounded(g, sums.cast(F32) * (x_scale * _spread(g, w_scale, sums, 1) / scale), zero, zero.dtype)
