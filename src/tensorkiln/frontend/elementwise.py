"""Operators that compute each element on its own."""

import functools
import math
from collections.abc import Callable

import ml_dtypes

from tensorkiln.errors import Error
from tensorkiln.frontend.context import Context, choice, element_type
from tensorkiln.frontend.registry import lowers, moves
from tensorkiln.frontend.scopes import Operand
from tensorkiln.ir.graph import Value
from tensorkiln.ir.narrow import SMALL_FLOATS, SMALL_INTEGERS
from tensorkiln.ir.scalar import LIBRARY
from tensorkiln.ir.types import BOOL, F32, F64, I32, U8, DType, is_float, is_signed, limits

_SCALAR_FUNCTIONS = {
    "Abs": "abs",
    "Add": "add",
    "And": "and",
    "BitwiseAnd": "and",
    "BitwiseNot": "not",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
    "Ceil": "ceil",
    "Cos": "cos",
    "Div": "div",
    "Equal": "eq",
    "Exp": "exp",
    "Floor": "floor",
    "Less": "lt",
    "LessOrEqual": "le",
    "Log": "log",
    "Mul": "mul",
    "Neg": "neg",
    "Not": "not",
    "Or": "or",
    "Round": "round",
    "Sigmoid": "sigmoid",
    "Sin": "sin",
    "Sqrt": "sqrt",
    "Sub": "sub",
    "Tanh": "tanh",
    "Xor": "xor",
    **{name.capitalize(): name for name in LIBRARY},
}
_FOLDS = {"Sum": "add", "Max": "max", "Min": "min"}


def _mapping(fn: str) -> Callable[..., Value]:
    return lambda g, *operands: g.map(fn, *operands)


def _folding(fn: str) -> Callable[..., Value]:
    return lambda g, *operands: functools.reduce(functools.partial(g.map, fn), operands)


for _op_type, _fn in _SCALAR_FUNCTIONS.items():
    lowers(_op_type)(_mapping(_fn))
for _op_type, _fn in _FOLDS.items():
    lowers(_op_type)(_folding(_fn))


def in_floats(x: Value, fn: str) -> Value:
    """For the operators that ONNX lets take integers too."""
    return x.apply(fn) if is_float(x.dtype) else x.cast(F64).apply(fn).cast(x.dtype)


@lowers("Erf")
def erf(g: Context, x: Value) -> Value:
    return in_floats(x, "erf")


@lowers("Mean")
def mean(g: Context, first: Value, *others: Value) -> Value:
    return sum(others, first) / (len(others) + 1)


@lowers("Greater")
def greater(g: Context, a: Value, b: Value) -> Value:
    return a > b


@lowers("GreaterOrEqual")
def greater_or_equal(g: Context, a: Value, b: Value) -> Value:
    return a >= b


@lowers("IsNaN")
def is_nan(g: Context, x: Value) -> Value:
    return x.is_nan()


@lowers("IsInf")
def is_inf(g: Context, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    return (x.apply("eq", math.inf) & bool(detect_positive)) | (
        x.apply("eq", -math.inf) & bool(detect_negative)
    )


@lowers("Reciprocal")
def reciprocal(g: Context, x: Value) -> Value:
    return 1 / x


@lowers("Sign")
def sign(g: Context, x: Value) -> Value:
    one = g.fill(1, x.dtype)
    return (x > 0).select(one, (x < 0).select(-one, x))


@lowers("Mod")
def modulo(g: Context, a: Value, b: Value, *, fmod: int = 0) -> Value:
    rest = a.apply("rem", b)
    if fmod:
        return rest
    # The result takes the sign of the divisor.
    rest = (
        rest.apply("eq", 0).select((b < 0).select(-abs(rest), abs(rest)), rest) if is_float(a.dtype) else rest
    )
    return (((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))).select(rest + b, rest)


def _integer_power(g: Context, x: Value, exponent: Value) -> Value:
    """By squaring, since a float cannot hold every result. Beyond 63, only 0, 1 and -1 do not overflow."""
    result, base = g.fill(1, x.dtype), x
    for bit in range(6):
        result, base = ((exponent & 1 << bit) > 0).select(result * base, result), base * base
    return ((exponent < 0) & (abs(x) > 1)).select(0, (x.apply("eq", 0) & (exponent > 0)).select(0, result))


@lowers("Pow")
def power(g: Context, x: Value, exponent: Value) -> Value:
    if exponent.number in (1, 2, 3, 4):
        x = g.broadcast(x, g.common_shape(x.shape, exponent.shape))
        return functools.reduce(Value.__mul__, [x] * int(exponent.number or 0))
    if not is_float(x.dtype) and not is_float(exponent.dtype):
        return _integer_power(g, x, exponent)
    working = x.dtype if is_float(x.dtype) else F64
    return x.cast(working).apply("pow", exponent.cast(working)).cast(x.dtype)


def converted(g: Context, x: Value, dtype: DType, saturate: int = 1, round_mode: str = "up") -> Value:
    """A cast, with ONNX's rules for what the small floats cannot hold."""
    if dtype in SMALL_INTEGERS and is_float(x.dtype):
        # ONNX leaves a float that is out of range undefined. Its own tests expect zero.
        x, (low, high) = x.cast(F32), limits(dtype)
        x = ((x > low - 1) & (x < high + 1)).select(x, 0)
    if dtype not in SMALL_FLOATS or dtype == x.dtype:
        return x.cast(dtype)
    x, (low, high), info = x.cast(F32), limits(dtype), ml_dtypes.finfo(dtype)
    if info.nmant == 0:
        # Only powers of two: the exponent field is rounded as an integer.
        nudges = {"up": 2**23 - 1, "down": 0, "nearest": 2**22}
        bits = abs(x).apply("min", high if saturate else math.inf).bitcast(I32)
        rounded = ((bits + nudges[choice("round_mode", round_mode, nudges)]) & -(2**23)).bitcast(F32)
        x = x.is_nan().select(
            x,
            (abs(x) <= low).select(
                (abs(x) < low).select(g.fill(low if saturate else math.nan, F32), low), rounded
            ),
        )
    elif saturate or info.bits < 8:
        x = clip(g, x, low, high)
    return x.cast(dtype)


@moves("Cast")
def cast(g: Context, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return converted(g, x, element_type(to), saturate, round_mode)


@moves("CastLike")
def cast_like(g: Context, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return converted(g, x, like.dtype, saturate, round_mode)


@moves("BitCast")
def bit_cast(g: Context, x: Value, *, to: int) -> Value:
    dtype = element_type(to)
    if dtype.itemsize != x.dtype.itemsize:
        raise Error(f"{x.dtype} and {dtype} differ in width")
    return (
        x.bitcast(U8).cast(BOOL) if dtype == BOOL else (x.cast(U8) if x.dtype == BOOL else x).bitcast(dtype)
    )


@lowers("BitShift")
def bit_shift(g: Context, x: Value, amount: Value, *, direction: str) -> Value:
    last = 8 * x.dtype.itemsize - 1
    valid = (amount >= 0) & (amount <= last)
    shifted = x.apply(
        "shl" if choice("direction", direction, ("LEFT", "RIGHT")) == "LEFT" else "shr",
        valid.select(amount, last),
    )
    # Shifting everything out leaves only the sign.
    return shifted if direction == "RIGHT" and is_signed(x.dtype) else valid.select(shifted, 0)


@moves("Where")
def where(g: Context, condition: Value, a: Value, b: Value) -> Value:
    return condition.select(a, b)


@moves("Identity")
def identity(g: Context, x: Operand = None) -> list[Operand]:
    return [x]


@moves("Dropout")
def dropout(
    g: Context,
    x: Value,
    ratio: Value | float | None = None,
    training_mode: Value | None = None,
    *,
    seed: int = 0,
) -> tuple[Value, Value]:
    if training_mode is not None:
        drops = g.scalar(training_mode) & (
            g.scalar(g.tensor(0.5 if ratio is None else ratio, F32)).cast(F32) > 0
        )
        g.require(-g.sizes(drops)[0], "training mode is not supported")
    return x, g.fill(True, BOOL, x.shape)


@lowers("Relu")
def relu(g: Context, x: Value) -> Value:
    return x.apply("max", 0)


@lowers("Clip")
def clip(g: Context, x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    x = x if min is None else x.apply("max", min)
    return x if max is None else x.apply("min", max)


@lowers("LeakyRelu")
def leaky_relu(g: Context, x: Value, *, alpha: float = 0.01) -> Value:
    return (x < 0).select(x * alpha, x)


@lowers("PRelu")
def parametric_relu(g: Context, x: Value, slope: Value) -> Value:
    return (x < 0).select(x * slope, x)


@lowers("HardSigmoid")
def hard_sigmoid(g: Context, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return clip(g, x * alpha + beta, 0.0, 1.0)


@lowers("HardSwish")
def hard_swish(g: Context, x: Value) -> Value:
    return x * hard_sigmoid(g, x, alpha=1 / 6)


@lowers("Softplus")
def softplus(g: Context, x: Value) -> Value:
    # ONNX's own definition, log(exp(x) + 1), overflows.
    return x.apply("max", 0) + (-abs(x)).apply("exp").apply("log1p")


@lowers("Elu")
def elu(g: Context, x: Value, *, alpha: float = 1.0) -> Value:
    return (x < 0).select((x.apply("exp") - 1) * alpha, x)


@lowers("Gelu")
def gelu(g: Context, x: Value, *, approximate: str = "none") -> Value:
    if choice("approximate", approximate, ("none", "tanh")) == "none":
        return x.apply("gelu")
    return x * 0.5 * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).apply("tanh") + 1)
