"""Operators that compute each element on its own."""

import functools
import math
from collections.abc import Callable

from tensorkiln.errors import Error
from tensorkiln.frontend.registry import Context, element_type, lowers, moves
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import BOOL, F64, is_float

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
    "Erf": "erf",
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
    "Where": "select",
    "Xor": "xor",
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
    return (((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))).select(rest + b, rest)


@lowers("Pow")
def power(g: Context, x: Value, exponent: Value) -> Value:
    if exponent.number in (1, 2, 3, 4):
        x = g.broadcast(x, g.common_shape(x.shape, exponent.shape))
        return functools.reduce(Value.__mul__, [x] * int(exponent.number or 0))
    working = x.dtype if is_float(x.dtype) else F64
    return x.cast(working).apply("pow", exponent.cast(working)).cast(x.dtype)


@moves("Cast")
def cast(g: Context, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    # `saturate` and `round_mode` concern only the 8-bit floats, which `element_type` refuses.
    return x.cast(element_type(to))


@moves("CastLike")
def cast_like(g: Context, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return x.cast(like.dtype)


@moves("Identity")
def identity(g: Context, x: Value) -> Value:
    return x


@moves("Dropout")
def dropout(
    g: Context,
    x: Value,
    ratio: Value | float | None = None,
    training_mode: Value | None = None,
    *,
    seed: int = 0,
) -> tuple[Value, Value]:
    if training_mode and g.ints(training_mode) != [0]:
        raise Error("training mode is not supported")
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


@lowers("Gelu")
def gelu(g: Context, x: Value, *, approximate: str = "none") -> Value:
    if approximate == "none":
        return x.apply("gelu")
    if approximate != "tanh":
        raise Error(f"approximate='{approximate}' is not supported")
    return x * 0.5 * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).apply("tanh") + 1)
