"""Float32 exp, log, erf, tanh, sin, atan and GELU as branch-free expressions, so that they vectorise and fuse.

The polynomials are minimax fits, lowest power first. The bounds in the docstrings are held by tests.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from tensorkiln.ir.expr import Expr, const
from tensorkiln.ir.types import F32, F64, I32

#: Adding this rounds to an integer n, and leaves n + 127 in the low bits: the exponent field of 2**n.
_ROUNDER = 1.5 * 2**23 + 127
_LN2_HIGH = 0.693359375
_HALF_PI_LOW = 6.123233995736766e-17
LARGEST_ANGLE = 2.0**17
_ROOT_HALF_BITS = 0x3F3504F3

_EXP = (1.0, 1.0, 0.5, 0.16666521, 0.041666377, 0.008368679, 0.001394288)
_EXP2 = (1.0, 0.6931472, 0.2402265, 0.055503592, 0.009618065, 0.0013391152, 0.00015461662)
_ROUGH_EXP2 = (0.99992807, 0.69326099, 0.24261112, 0.05517167)
_ERF_OVER_X = (0.12837917, -0.3761263, 0.11283618, -0.026855126, 0.005190734, -0.00080307614, 7.920368e-05)
_LOG_ERFC = (-0.00073345756, -1.1254599, -0.64091504, -0.10064356, 0.020631295, -0.0026391023, 0.00015424096)
_LOG1P = (
    -0.49999988,
    0.33333322,
    -0.2500155,
    0.20002447,
    -0.16610658,
    0.14171283,
    -0.13217238,
    0.12968257,
    -0.07768452,
)
_TANH = (-0.33333284, 0.13331486, -0.053743172, 0.020649709, -0.005716203)
_SIN = (-0.16666654, 0.008332103, -0.00019507276)
_COS = (0.041666646, -0.0013887237, 2.4424007e-05)
_ATAN = (
    -0.33333153,
    0.19993773,
    -0.14211056,
    0.10666004,
    -0.07552212,
    0.043211825,
    -0.016367905,
    0.002920686,
)
_LOG2_NORMAL_TAIL = (
    *(-0.99999964, -1.1511226, -0.45907304, -0.05288604, 0.007598392),
    *(-0.00052258983, -3.7116002e-05, 1.0283828e-05, -5.9017435e-07),
)
_ROUGH_LOG2_NORMAL_TAIL = (-1.0000269, -1.1502693, -0.46296564, -0.047177933, 0.004456235)

#: The normal tail is also fitted in pieces of this length, around its multiples. The last piece is zero.
_PIECE, PIECES = 0.375, 16


def _polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    total = const(coefficients[-1], F32)
    for coefficient in coefficients[-2::-1]:
        total = total.apply("fma", x, coefficient)
    return total


def _power_of_two(rounded: Expr) -> Expr:
    return rounded.bitcast(I32).apply("shl", 23).bitcast(F32)


def exp(x: Expr) -> Expr:
    """Within 1.5 ULP, down to the subnormals and up to infinity."""
    # Masked scores end here. They skip the arithmetic, where an underflow is very slow on some CPUs.
    vanishes = x < -104.0
    x = vanishes.select(0.0, x.apply("min", 89.0))
    rounded = x.apply("fma", math.log2(math.e), _ROUNDER)
    n = rounded - _ROUNDER
    rest = n.apply("fma", _LN2_HIGH - math.log(2), n.apply("fma", -_LN2_HIGH, x))
    # 2**n itself may not be a float, so it is applied in two halves.
    half = n.apply("fma", 0.5, _ROUNDER)
    scaled = _polynomial(_EXP, rest) * _power_of_two(half) * _power_of_two(rounded - (half - _ROUNDER))
    return vanishes.select(0.0, scaled)


def exp2_of_moderate(x: Expr, rough: bool = False) -> Expr:
    """2**x for |x| < 126. If it is `rough`, to 1e-4, which is a twentieth of the rounding to bfloat16."""
    rounded = x + _ROUNDER
    return _polynomial(_ROUGH_EXP2 if rough else _EXP2, x - (rounded - _ROUNDER)) * _power_of_two(rounded)


def log(x: Expr) -> Expr:
    """Within 1.5 ULP."""
    tiny = x < 2.0**-126
    # x = m * 2**n, with m between sqrt(1/2) and sqrt(2).
    bits = tiny.select(x * 2.0**24, x).bitcast(I32) - _ROOT_HALF_BITS
    n = bits.apply("shr", 23).cast(F32) - tiny.select(const(24.0, F32), 0.0)
    f = ((bits & 0x7FFFFF) + _ROOT_HALF_BITS).bitcast(F32) - 1.0
    small = (f * f).apply("fma", _polynomial(_LOG1P, f), n * (math.log(2) - _LN2_HIGH))
    special = x.apply("eq", 0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(n.apply("fma", _LN2_HIGH, f + small), special)


def log1p(x: Expr) -> Expr:
    """Within 2.5 ULP. The quotient restores what was lost in rounding 1 + x."""
    u = x + 1.0
    return log(u) + ((u > 0.0) & (u < 2.0**24)).select((x - (u - 1.0)) / u, 0.0)


def _with_sign_of(x: Expr, magnitude: Expr) -> Expr:
    return (x < 0.0).select(-magnitude, magnitude)


def erf(x: Expr) -> Expr:
    """Within 2 ULP."""
    a = abs(x).apply("min", 4.0)
    near_zero = x.apply("fma", _polynomial(_ERF_OVER_X, a * a), x)
    far = 1.0 - exp2_of_moderate(_polynomial(_LOG_ERFC, a) * math.log2(math.e))
    return (a < 1.0).select(near_zero, _with_sign_of(x, far))


def tanh(x: Expr) -> Expr:
    """Within 2 ULP."""
    a = abs(x).apply("min", 10.0)
    near_zero = x.apply("fma", a * a * _polynomial(_TANH, a * a), x)
    far = 1.0 - 2.0 / (exp2_of_moderate(a * (2 * math.log2(math.e))) + 1.0)
    return (a < 0.625).select(near_zero, _with_sign_of(x, far))


def sine(x: Expr, quarters: int = 0) -> Expr:
    """sin(x + quarters * pi / 2) within 2 ULP, for |x| <= LARGEST_ANGLE. The turns are taken off in float64."""
    rounded = x.apply("fma", 2 / math.pi, 1.5 * 2**23)
    turns, quarter = (rounded - 1.5 * 2**23).cast(F64), rounded.bitcast(I32) + quarters
    r = turns.apply("fma", -_HALF_PI_LOW, turns.apply("fma", -math.pi / 2, x.cast(F64))).cast(F32)
    square = r * r
    odd = (r * square).apply("fma", _polynomial(_SIN, square), r)
    even = (square * square).apply("fma", _polynomial(_COS, square), square.apply("fma", -0.5, 1.0))
    y = (quarter & 1).apply("eq", 0).select(odd, even)
    return (y.bitcast(I32).apply("xor", (quarter & 2).apply("shl", 30))).bitcast(F32)


def atan(x: Expr) -> Expr:
    """Within 3 ULP."""
    a = abs(x)
    t = (a > 1.0).select(-1.0 / a, a)
    y = (t * t * t).apply("fma", _polynomial(_ATAN, t * t), t)
    return _with_sign_of(x, (a > 1.0).select(y + math.pi / 2, y))


def gelu(x: Expr, exp2: Callable[[Expr], Expr] = exp2_of_moderate) -> Expr:
    """max(x, 0) - |x| P(Z > |x|), which needs no erf. Off by at most 3e-7 * |x|."""
    a = abs(x)
    beyond = a > 6.0
    a = beyond.select(0.0, a)
    return (-a).apply("fma", exp2(_polynomial(_LOG2_NORMAL_TAIL, a)), x.apply("max", 0.0))


def rough_gelu(x: Expr) -> Expr:
    """Off by at most 1e-5 * |x|, a fiftieth of the rounding to float16. It needs an instruction for exp2."""
    a = abs(x).apply("min", 6.0)
    return (-a).apply("fma", _polynomial(_ROUGH_LOG2_NORMAL_TAIL, a).apply("exp2"), x.apply("max", 0.0))


@cache
def _tail_pieces() -> list[tuple[float, ...]]:
    """For each power of the distance from a piece's middle, highest first, its coefficient in each piece."""
    tail = np.vectorize(lambda distance, n: math.erfc((n * _PIECE + distance) * math.sqrt(0.5)) / 2)
    spans = (([-_PIECE / 2 * (n > 0), _PIECE / 2], [n]) for n in range(PIECES - 1))
    fits = [Chebyshev.interpolate(tail, 4, *span).convert(kind=Polynomial).coef for span in spans]
    return [(*column, 0.0) for column in np.array(fits, F32).T[::-1].tolist()]


def gelu_by_pieces(x: Expr) -> Expr:
    """As accurate as `gelu` in half the time, where one instruction `pick`s a number by an index's low bits."""
    a = abs(x).apply("min", (PIECES - 1) * _PIECE)
    rounded = a.apply("fma", 1 / _PIECE, 2.0**23)
    piece, distance = rounded.bitcast(I32), (rounded - 2.0**23).apply("fma", -_PIECE, a)
    tail, *others = (Expr("pick", F32, [piece], column) for column in _tail_pieces())
    for coefficient in others:
        tail = tail.apply("fma", distance, coefficient)
    return (-a).apply("fma", tail, x.apply("max", 0.0))
