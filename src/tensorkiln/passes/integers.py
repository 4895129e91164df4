"""Products of quantised tensors become products of their codes, with scales and zero points outside the sum.

The codes are bytes, or FP8 numbers as `storage` holds them in float16.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tensorkiln.ir import dims
from tensorkiln.ir import primitives as p
from tensorkiln.ir.evaluate import evaluate_values
from tensorkiln.ir.graph import Value, groups_of, is_depthwise, unbroadcast
from tensorkiln.ir.types import F16, F32, I8, I32, U8, DType
from tensorkiln.passes.forms import summed_axes
from tensorkiln.passes.rewriter import Rewriter, Rule, rewrites

#: A sum of this many products of differences of bytes always fits 32 bits.
LONGEST_SUM = 2**31 // 255**2


@dataclass(frozen=True)
class _Affine:
    """(codes - zero) * scale. The zero and the scale broadcast against the codes."""

    codes: Value
    zero: Value | None = None
    scale: Value | None = None


def _affine(g: Rewriter, x: Value, depth: int = 12) -> _Affine | None:
    if x.dtype not in (F32, F16, I32) or not depth:
        return None
    if x.fn == "cast" and x.inputs[0].dtype in (I8, U8):
        return _Affine(x.inputs[0])
    if x.fn == "bitcast" and x.dtype == F16:
        return _Affine(x)
    is_operation = isinstance(x.op, p.View) or x.fn in ("sub", "mul", "cast")
    if not is_operation or not (inner := _affine(g, x.inputs[0], depth - 1)):
        return None
    if x.fn == "cast":
        return inner if I32 not in (x.dtype, x.inputs[0].dtype) else None
    if x.fn == "mul":
        if x.dtype != F32:
            return None
        return replace(inner, scale=unbroadcast(x.inputs[1] * inner.scale if inner.scale else x.inputs[1]))
    if x.fn == "sub":
        zero = unbroadcast(x.inputs[1])
        if inner.codes.dtype == F16:
            return inner if _vanishes(zero) else None
        is_whole = x.dtype == I32 or (
            zero.number in range(-128, 256) if zero.number is not None else _is_byte(zero)
        )
        return (
            replace(inner, zero=zero.cast(I32)) if is_whole and not inner.zero and not inner.scale else None
        )

    def viewed(parameter: Value | None) -> Value | None:
        if parameter is None or parameter.size == 1:
            return parameter and g.reshape(parameter, ())
        return unbroadcast(g.like(x, g.broadcast(parameter, inner.codes.shape), dtype=parameter.dtype))

    return _Affine(g.like(x, inner.codes, dtype=inner.codes.dtype), viewed(inner.zero), viewed(inner.scale))


def _vanishes(zero: Value) -> bool:
    return zero.static and not evaluate_values([zero], {}, {})[0].any()


def _is_byte(x: Value) -> bool:
    while isinstance(x.op, p.View):
        x = x.inputs[0]
    return x.fn == "cast" and x.inputs[0].dtype in (I8, U8)


def _compact(g: Rewriter, parameter: Value | None, rank: int) -> Value | None:
    """With the given rank, and with size 1 along the axes where it is only repeated."""
    if parameter is not None and parameter.number is not None:
        return g.fill(parameter.number, parameter.dtype, [1] * rank)
    return parameter and g.reshape(parameter, (*[1] * (rank - parameter.rank), *parameter.shape))


def _operands(g: Rewriter, product: Value) -> tuple[_Affine, _Affine] | None:
    """Both operands, if their zeros and scales are the same for all the terms of each sum."""
    found, groups, (x, w) = [], groups_of(product), product.inputs
    for operand, summed in ((x, [-1] if groups is None else range(1, x.rank)), (w, summed_axes(w, groups))):
        if product.static or not (affine := _affine(g, operand)):
            return None
        zero, scale = (_compact(g, each, operand.rank) for each in (affine.zero, affine.scale))
        if any(each.shape[axis] != 1 for each in (zero, scale) if each for axis in summed):
            return None
        found.append(_Affine(affine.codes, zero, scale))
    return found[0], found[1]


def _by_output(g: Rewriter, parameter: Value, product: Value) -> Value:
    """Something of each output channel of the weights, laid against the result."""
    return parameter if groups_of(product) is None else g.reshape(parameter, parameter.shape[:1])


@rewrites(p.MatMul, p.Conv)
def multiply_before_dequantising(g: Rewriter, product: Value) -> Value | None:
    """(a * s) (b * t) = (a b) * s * t, for codes a and b."""
    w = product.inputs[1]
    terms = dims.product(w.shape[axis] for axis in summed_axes(w, groups_of(product)))
    if product.dtype != F32 or not dims.at_most(terms, LONGEST_SUM) or not (found := _operands(g, product)):
        return None
    a, b = found
    dtype, other = (F32 if x.codes.dtype == F16 else I32 for x in found)
    if dtype != other or (dtype == F32 and not a.scale and not b.scale):
        return None
    centred = [x.codes.cast(dtype) - x.zero if x.zero else x.codes.cast(dtype) for x in found]
    scale = (a.scale or g.fill(1, F32)) * (_by_output(g, b.scale, product) if b.scale else 1)
    return g.like(product, *centred, dtype=dtype).cast(F32) * scale


def _as_type(g: Rewriter, x: _Affine, dtype: DType) -> _Affine:
    """The same numbers as codes of the other signedness if need be, and with no zero if that is zero."""
    codes, zero = x.codes, x.zero
    if codes.dtype != dtype:
        codes = codes.bitcast(U8).apply("xor", 128).bitcast(dtype)
        zero = (zero or g.fill(0, I32, [1] * codes.rank)) + (128 if dtype == U8 else -128)
    return _Affine(codes, zero if zero and not _vanishes(zero) else None)


def _times_ones(g: Rewriter, product: Value, w: Value) -> Value:
    """The product of a tensor of ones with `w`. Near the edge of an image, some of a window is padding."""
    op, x = product.op, product.inputs[0]
    if not isinstance(op, p.Conv):
        return g.reduce("sum", w, [w.rank - 2])
    window = op.window
    spatial = zip(
        x.shape[1:], product.shape[1:], window.size, window.strides, window.dilations, window.before
    )
    if all(
        low == 0 and dims.at_most((n - 1) * step + (k - 1) * gap, size - 1)
        for size, n, k, step, gap, low in spatial
    ):
        return _by_output(g, g.reduce("sum", w, range(1, w.rank)), product)
    ones, taps = g.fill(1, I32, (1, *x.shape[1:-1], 1)), g.reduce("sum", w, [w.rank - 1])
    return g.add(replace(op, groups=1), [ones, taps], I32, (1, *product.shape[1:]))


def _sums_of_terms(g: Rewriter, product: Value, x: Value) -> Value:
    """The product of `x` with weights of ones."""
    op = product.op
    if not isinstance(op, p.Conv):
        return g.reduce("sum", x, [x.rank - 1])
    pixels, each = product.shape[:-1], product.shape[-1] // op.groups
    by_group = g.reduce("sum", g.reshape(x, (*x.shape[:-1], op.groups, x.shape[-1] // op.groups)), [x.rank])
    by_group = g.reshape(by_group, by_group.shape[:-1])
    sums = g.add(p.Pool("sum", op.window), [by_group], I32, (*pixels, op.groups))
    if op.groups == 1:
        return sums
    return g.reshape(g.broadcast(g.reshape(sums, (*sums.shape, 1)), (*sums.shape, each)), product.shape)


def multiply_bytes(activations: DType) -> Rule:
    """For a target that multiplies bytes of this type by signed ones."""

    @rewrites(p.MatMul, p.Conv)
    def take_zeros_out(g: Rewriter, product: Value) -> Value | None:
        """(a - y) (b - z) = a b - y (1 (b - z)) - (a 1) z"""
        if product.dtype != I32 or is_depthwise(product) or not (found := _operands(g, product)):
            return None
        a, b = _as_type(g, found[0], activations), _as_type(g, found[1], I8)
        result, w = g.like(product, a.codes, b.codes), b.codes.cast(I32)
        if a.zero:
            result -= a.zero * _times_ones(g, product, w - b.zero if b.zero else w)
        if b.zero:
            result -= _sums_of_terms(g, product, a.codes.cast(I32)) * _by_output(g, b.zero, product)
        return result

    return take_zeros_out
