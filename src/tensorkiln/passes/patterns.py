"""Matching a value against a small tree.

A pattern is a name, which matches anything and must match the same value each time; a number, which matches
a fill; or a tuple of a scalar function or a class of primitive, then patterns for the inputs. A 16-bit model
rounds after every node, and a pattern sees through that.
"""

import math
from collections.abc import Iterator
from typing import Any

import ml_dtypes

from tensorkiln.ir.graph import Value
from tensorkiln.ir.narrow import BF16
from tensorkiln.ir.types import F16, F32, DType

Pattern = str | float | tuple[Any, ...]
Found = dict[str, Value]

_COMMUTATIVE = ("add", "mul", "eq")


def widened(dtype: DType) -> DType:
    return F32 if dtype in (F16, BF16) else dtype


def is_rounding(value: Value) -> bool:
    """Whether it casts a float to 16 bits, or back."""
    return value.fn == "cast" and widened(value.dtype) == widened(value.inputs[0].dtype) == F32


def rounding_chain(value: Value) -> list[Value]:
    """`value`, and each one behind it as far as the first that is no rounding."""
    chain = [value]
    while is_rounding(chain[-1]):
        chain += chain[-1].inputs
    return chain


def unrounded(value: Value) -> Value:
    return rounding_chain(value)[-1]


def match(pattern: Pattern, value: Value) -> Found | None:
    return next(_matches(pattern, value, {}, F32), None)


def _matches(pattern: Pattern, value: Value, found: Found, stored: DType) -> Iterator[Found]:
    """An exporter rounds a constant such as sqrt(2) to the type that its node's result is `stored` in."""
    *casts, source = rounding_chain(value)
    if isinstance(pattern, str):
        if unrounded(found.get(pattern, value)) is source:
            yield {pattern: value} | found
    elif not isinstance(pattern, tuple):
        tolerance = max(2e-7, float(ml_dtypes.finfo(stored).eps) / 2)
        if value.number is not None and math.isclose(value.number, pattern, rel_tol=tolerance):
            yield found
    elif source.fn == pattern[0] or type(source.op) is pattern[0]:
        for inputs in (source.inputs, source.inputs[::-1])[: 1 + (source.fn in _COMMUTATIVE)]:
            yield from _all_match(pattern[1:], inputs, found, casts[-1].dtype if casts else F32)


def _all_match(
    patterns: tuple[Pattern, ...], values: tuple[Value, ...], found: Found, stored: DType
) -> Iterator[Found]:
    if not patterns:
        yield found
        return
    for partial in _matches(patterns[0], values[0], found, stored):
        yield from _all_match(patterns[1:], values[1:], partial, stored)
