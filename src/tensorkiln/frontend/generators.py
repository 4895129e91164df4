"""Random numbers: a hash of each element's position and of a seed.

With a `seed` attribute every run gives the same numbers. Without one, each run draws a new seed. ONNX does not
define the generator, so the numbers are not those of other runtimes.
"""

import math
from collections.abc import Sequence

import numpy as np

from tensorkiln.frontend import scopes
from tensorkiln.frontend.context import Context, element_type
from tensorkiln.frontend.registry import moves
from tensorkiln.frontend.scopes import Form
from tensorkiln.ir import dims
from tensorkiln.ir.dims import Dim
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import F32, F64, I64, DType

_U64 = np.dtype(np.uint64)


def _hashed(g: Context, shape: Sequence[Dim], seed: float | None) -> Value:
    """The SplitMix64 generator of Steele, Lea and Flood, whose state can be jumped to at any position."""
    if seed is None:
        (start,) = scopes.call_for_tensors(g, "seed", [], [Form(I64, ())])
    else:
        start = g.fill(int(np.float64(seed).view(I64)), I64)
    z = (g.reshape(g.iota(dims.product(shape)), shape) + 1).cast(_U64) * 0x9E3779B97F4A7C15 + start.cast(_U64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        z = z.apply("xor", z.apply("shr", shift)) * factor
    return z


def _unit(bits: Value, shift: int, dtype: DType) -> Value:
    """24 of the bits, as a number from 0 up to 1."""
    return (bits.apply("shr", shift) & (2**24 - 1)).cast(I64).cast(F64 if dtype == F64 else F32) * 2.0**-24


@moves("RandomUniform")
def uniform(
    g: Context,
    *,
    shape: Sequence[Dim],
    dtype: int | DType = 1,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
) -> Value:
    kind = element_type(dtype) if isinstance(dtype, int) else dtype
    return (_unit(_hashed(g, g.extents(shape), seed), 40, kind) * (high - low) + low).cast(kind)


@moves("RandomNormal")
def normal(
    g: Context,
    *,
    shape: Sequence[Dim],
    dtype: int | DType = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    kind, bits = element_type(dtype) if isinstance(dtype, int) else dtype, _hashed(g, g.extents(shape), seed)
    radius = ((1 - _unit(bits, 40, kind)).apply("log") * -2).apply("sqrt")
    return (radius * (_unit(bits, 8, kind) * math.tau).apply("cos") * scale + mean).cast(kind)


@moves("RandomUniformLike")
def uniform_like(
    g: Context, x: Value, *, dtype: int = 0, high: float = 1.0, low: float = 0.0, seed: float | None = None
) -> Value:
    return uniform(g, shape=x.shape, dtype=dtype or x.dtype, high=high, low=low, seed=seed)


@moves("RandomNormalLike")
def normal_like(
    g: Context, x: Value, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Value:
    return normal(g, shape=x.shape, dtype=dtype or x.dtype, mean=mean, scale=scale, seed=seed)


@moves("Multinomial")
def multinomial(
    g: Context, logits: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Value:
    (batch, classes), logits = logits.shape, logits.cast(F32)
    totals = g.reshape(
        g.scan("sum", (logits - g.reduce("max", logits, [1])).apply("exp"), 1), (batch, 1, classes)
    )
    draws = uniform(g, shape=(batch, sample_size, 1), seed=seed) * g.narrow(totals, 2, classes - 1, 1)
    passed = g.reduce("sum", (totals <= draws).cast(I64), [2]).apply("min", g.literal(classes - 1))
    return g.reshape(passed, (batch, sample_size)).cast(element_type(dtype))
