"""The scalar vocabulary that graphs and fused expressions share.

Operands of one function have one type, except for the condition of `select`. `div` and `rem` of integers
truncate, and give zero for a zero divisor. `min` and `max` pass NaN on. `and`, `or`, `xor` and `not` are
logical on bools and bitwise on integers. `shr` extends the sign, and a shift is
by less than the width. `fma` rounds once, and nothing else is ever contracted. A cast from
float to integer truncates and saturates, and turns NaN into zero.
"""

import math
from collections.abc import Callable
from typing import Any, Self, TypeVar

from tensorkiln.ir.types import BOOL, F32, I32, DType, Number

COMPARISONS = ("lt", "le", "eq")

#: Functions that the C library and CUDA's libdevice both have under these names.
LIBRARY = ("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "log1p", "expm1")

#: The function that each reduction folds with.
COMBINERS = {"sum": "add", "dot": "add", "prod": "mul", "max": "max", "min": "min"}


class Arithmetic:
    """Python's operators for anything that can apply a scalar function. `==` stays Python's own."""

    __slots__ = ()

    dtype: DType

    def call(self, fn: str, *operands: Self | Number) -> Self:
        """fn(*operands), where numbers take the type of the other operands."""
        raise NotImplementedError

    def cast(self, dtype: DType) -> Self:
        raise NotImplementedError

    def bitcast(self, dtype: DType) -> Self:
        raise NotImplementedError

    def apply(self, fn: str, *others: Self | Number) -> Self:
        return self.call(fn, self, *others)

    def select(self, if_true: Self | Number, if_false: Self | Number) -> Self:
        return self.call("select", self, if_true, if_false)

    def is_nan(self) -> Self:
        return ~self.apply("eq", self)

    def __add__(self, other: Self | Number) -> Self:
        return self.call("add", self, other)

    def __radd__(self, other: Number) -> Self:
        return self.call("add", self, other)

    def __sub__(self, other: Self | Number) -> Self:
        return self.call("sub", self, other)

    def __rsub__(self, other: Number) -> Self:
        return self.call("sub", other, self)

    def __mul__(self, other: Self | Number) -> Self:
        return self.call("mul", self, other)

    def __rmul__(self, other: Number) -> Self:
        return self.call("mul", self, other)

    def __truediv__(self, other: Self | Number) -> Self:
        return self.call("div", self, other)

    def __rtruediv__(self, other: Number) -> Self:
        return self.call("div", other, self)

    def __neg__(self) -> Self:
        return self.call("neg", self)

    def __abs__(self) -> Self:
        return self.call("abs", self)

    def __lt__(self, other: Self | Number) -> Self:
        return self.call("lt", self, other)

    def __le__(self, other: Self | Number) -> Self:
        return self.call("le", self, other)

    def __gt__(self, other: Self | Number) -> Self:
        return self.call("lt", other, self)

    def __ge__(self, other: Self | Number) -> Self:
        return self.call("le", other, self)

    def __and__(self, other: Self | Number) -> Self:
        return self.call("and", self, other)

    def __or__(self, other: Self | Number) -> Self:
        return self.call("or", self, other)

    def __invert__(self) -> Self:
        return self.call("not", self)


A = TypeVar("A", bound=Arithmetic)


def operand_type(fn: str, operands: tuple[Arithmetic | Number, ...]) -> DType:
    typed = [x for x in operands[fn == "select" :] if isinstance(x, Arithmetic)]
    return typed[0].dtype


def result_type(fn: str, operands: DType) -> DType:
    return BOOL if fn in COMPARISONS else operands


def rounded_to_bits(x: A, kept: int) -> A:
    """A float32 rounded to `kept` bits after the point, with ties to even: 7 for bfloat16, 10 for TF32."""
    bits, unit = x.bitcast(I32), 2 ** (23 - kept)
    rounded = (bits + (unit // 2 - 1) + (bits.apply("shr", 23 - kept) & 1)) & -unit
    return x.is_nan().select(math.nan, rounded.bitcast(F32))


#: The meaning of the functions that a spelling need not have.
DEFINITIONS: dict[str, Callable[..., Any]] = {
    "sigmoid": lambda x: 1.0 / ((-x).apply("exp") + 1.0),
    "gelu": lambda x: x * 0.5 * ((x * math.sqrt(0.5)).apply("erf") + 1.0),
}
