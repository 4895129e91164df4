"""Bfloat16 and the 8-, 6-, 4- and 2-bit types become unsigned integers that hold their bits.

Values of these types are only moved, cast and multiplied in FP32, so writing the casts out is all that it takes, and
no target needs to know them.
"""

from collections.abc import Callable

import ml_dtypes
import numpy as np

from tensorkiln.ir import dims
from tensorkiln.ir import primitives as p
from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.narrow import BF16, FP8, FP8_WIDE, SMALL_INTEGERS
from tensorkiln.ir.types import F16, F32, I32, Array, DType, Number
from tensorkiln.passes.rewriter import Rewriter, rewrite, rewrites
from tensorkiln.passes.simplify import RULES


def _holder(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def _bits(numbers: object, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(numbers, I32 if dtype in SMALL_INTEGERS else F32).astype(dtype).view(_holder(dtype))


def _in_float16(bits: Value, dtype: DType) -> Value:
    """An FP8 number's fields in a type that every GPU multiplies quickly.

    With four bits of exponent it comes out 256 times smaller, since the biases differ.
    """
    wide = bits.cast(I32)
    magnitude = (wide & 127).apply("shl", 10 - ml_dtypes.finfo(dtype).nmant)
    if dtype == FP8:
        magnitude = (wide & 127).apply("eq", 127).select(0x7E00, magnitude)
    return (magnitude | (wide & 128).apply("shl", 8)).cast(_holder(F16)).bitcast(F16)


def _decoded(g: Rewriter, bits: Value, dtype: DType) -> Value:
    if dtype == BF16:
        return bits.cast(I32).apply("shl", 16).bitcast(F32)
    if dtype in SMALL_INTEGERS:
        spare, sign = 32 - ml_dtypes.iinfo(dtype).bits, ml_dtypes.iinfo(dtype).min < 0
        return (
            bits.cast(I32).apply("shl", spare).apply("shr", spare)
            if sign
            else bits.cast(I32) & (2 ** (32 - spare) - 1)
        )
    if dtype in (FP8, FP8_WIDE):
        return _in_float16(bits, dtype).cast(F32) * (256.0 if dtype == FP8 else 1.0)
    return g.take(g.literal(np.arange(256, dtype=np.uint8).view(dtype).astype(F32), F32), 0, bits)


def _encoded(x: Value, dtype: DType) -> Value:
    """Rounds to the nearest, ties to even. Overflow and NaN become whatever ml_dtypes makes of them."""
    if dtype in SMALL_INTEGERS:
        return x.cast(I32) & int(2 ** ml_dtypes.iinfo(dtype).bits - 1)
    info, x = ml_dtypes.finfo(dtype), x.cast(F32)

    def code(number: Number) -> int:
        return int(_bits(number, dtype))

    dropped, bias = 23 - info.nmant, code(1.0) >> info.nmant
    magnitude = abs(x).bitcast(I32)
    rounded = (magnitude + (2 ** (dropped - 1) - 1) + (magnitude.apply("shr", dropped) & 1)).apply(
        "shr", dropped
    )
    result = rounded - ((127 - bias) << info.nmant)
    if bias < 127:
        subnormal = (abs(x) / float(info.smallest_subnormal)).apply("round").cast(I32)
        result = (abs(x) < float(info.smallest_normal)).select(subnormal, result)
    result = (result > code(float(info.max))).select(code(np.inf), result)
    if info.min < 0:
        # Some types have no negative zero.
        negative = (x.bitcast(I32) < 0) & ((result > 0) | bool(code(-0.0)))
        result = negative.select(result | (code(-1.0) - code(1.0)), result)
    return x.is_nan().select(code(np.nan), result)


@rewrites("cast")
def widen_before_viewing(g: Rewriter, value: Value) -> Value | None:
    """The kernel that makes a bfloat16 tensor can then store it as a product wants it, and not as bits."""
    view = value.inputs[0]
    if view.dtype != BF16 or not isinstance(view.op, p.View):
        return None
    return g.like(view, view.inputs[0].cast(value.dtype), dtype=value.dtype)


class _Unwrapper(Rewriter):
    def __init__(self, is_known: Callable[[DType], bool]) -> None:
        super().__init__(RULES)
        self._is_known = is_known

    def rebuild(self, old: Value, inputs: list[Value]) -> Value:
        op, dtype = old.op, old.dtype
        holder = dtype if self._is_known(dtype) else _holder(dtype)
        if old.fn == "cast" or isinstance(op, p.Product):
            types = (x.dtype for x in old.inputs)
            inputs = [x if self._is_known(t) else _decoded(self, x, t) for x, t in zip(inputs, types)]
        if old.fn == "cast":
            return (inputs[0] if holder == dtype else _encoded(inputs[0], dtype)).cast(holder)
        if old.fn == "bitcast":
            return inputs[0].bitcast(holder)
        if holder != dtype:
            match op:
                case p.Weight(name, array):
                    op = p.Weight(name, array.view(holder))
                case p.Literal(elements):
                    return self.literal(_bits(elements, dtype).reshape(dims.resolve_shape(old.shape)), holder)
                case p.Fill(number):
                    op = p.Fill(int(_bits(number, dtype)))
                case p.Pad(before, number):
                    op = p.Pad(before, int(_bits(number, dtype)))
        return self.add(op, inputs, holder, old.shape)


def in_known_types(graph: Graph, is_known: Callable[[DType], bool]) -> Graph:
    is_done = all(is_known(value.dtype) for value in (*graph.values, *graph.asides))
    return graph if is_done else _Unwrapper(is_known).run(rewrite(graph, widen_before_viewing))
