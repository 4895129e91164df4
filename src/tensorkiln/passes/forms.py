"""The forms in which a product can hold its operands, and the arithmetic that goes with each."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensorkiln.ir import dims
from tensorkiln.ir import primitives as p
from tensorkiln.ir.builder import Builder
from tensorkiln.ir.graph import Value, is_by_channel
from tensorkiln.ir.narrow import BF16, FP8
from tensorkiln.ir.scalar import rounded_to_bits
from tensorkiln.ir.types import F16, F32, I8, I32, LARGEST_FP16, SMALLEST_FP16, U8, Array, DType

#: The largest magnitude that a weight is scaled to in each type.
TOPS = {"int8": 127.0, "fp8": 448.0, "fp16": 1.0}
#: Adding this to a float rounds it to an integer, which it leaves in the low bits.
_ROUNDER = 1.5 * 2**23
#: Keeps the scale of a row or channel of zeros, and its reciprocal, finite.
_TINY = 1e-30


def table(g: Builder, numbers: Array | Sequence[float] | float, dtype: DType = F32) -> Value:
    """Numbers that kernels load, so that layers which differ only in them share their code."""
    array = np.array(numbers, dtype, ndmin=1)
    name = (
        f"{p.CALIBRATED}{hashlib.blake2b(array.tobytes() + dtype.str.encode(), digest_size=12).hexdigest()}"
    )
    return g.add(p.Weight(name, array), [], dtype, array.shape)


def _is_max_pool(value: Value) -> bool:
    return isinstance(value.op, p.Pool) and value.op.kind == "max"


@dataclass(frozen=True)
class Rounded:
    """FP16, BF16, TF32, or FP32 itself."""

    precision: str

    def encode(self, g: Builder, x: Value) -> Value:
        if self.precision == "tf32":
            return rounded_to_bits(x, 10)
        return x.cast({"fp16": F16, "bf16": BF16, "fp32": F32}[self.precision])

    def decode(self, g: Builder, x: Value) -> Value:
        return x.cast(F32)

    def through(self, value: Value) -> list[Rounded] | None:
        """The forms for its inputs, if encoding those is the same as encoding `value`."""
        pads_zeros = isinstance(value.op, p.Pad) and value.op.value == 0
        moves = _is_max_pool(value) or isinstance(value.op, p.View | p.Concat) or pads_zeros
        return [self] * len(value.inputs) if moves else None


@dataclass(frozen=True)
class Scaled:
    """INT8 or FP8: an element is (code - zero) * step, with a step for each position on the last axis.

    Where it is `per_row`, each row is scaled again to its own range, and has a zero of its own. `zero` is
    that of an unsigned byte, whichever the `dtype` is. Channels with a step of zero are outliers, which
    are left out and multiplied in FP32.
    """

    dtype: DType
    steps: tuple[float, ...]
    zero: int = 0
    per_row: bool = False

    @property
    def precision(self) -> str:
        return "fp8" if self.dtype == FP8 else "int8"

    @property
    def _offset(self) -> int:
        return 128 * (self.dtype == I8)

    @property
    def factors(self) -> list[float]:
        return [1 / step if step else 0.0 for step in self.steps]

    @property
    def outliers(self) -> list[int]:
        return [channel for channel, step in enumerate(self.steps) if not step]

    def _byte(self, x: Value) -> Value:
        """From a float between 0 and 255. The instructions that round and convert are slow on a GPU."""
        return (x + (_ROUNDER - self._offset)).bitcast(I32).cast(self.dtype)

    def encode(self, g: Builder, x: Value) -> Value:
        factors = table(g, self.factors)
        if self.dtype == FP8:
            return (x * factors).apply("max", -TOPS["fp8"]).apply("min", TOPS["fp8"]).cast(FP8)
        # A ReLU or a clip shares the two comparisons, and the product before it shares the multiplication.
        ends = {"min": 255.0, "max": 0.0}
        limits: dict[str, Value | float] = dict(ends)
        for fn, end in ends.items():
            if x.fn == fn and (number := x.inputs[1].number) is not None and not math.isnan(number):
                codes = np.clip(np.multiply(number, self.factors) + self.zero, 0, 255)
                x, limits[fn] = x.inputs[0], end if (codes == end).all() else table(g, codes)
        if x.fn == "fma" and all(map(is_by_channel, x.inputs[1:])):
            scale, shift = (y * factors for y in x.inputs[1:])
            scaled = x.inputs[0].apply("fma", scale, shift + table(g, self.zero) if self.zero else shift)
        else:
            scaled = x.apply("fma", factors, table(g, self.zero)) if self.zero else x * factors
        # Unlike `min` and `max`, these do not look for NaN in the limits.
        scaled = (scaled < limits["max"]).select(limits["max"], scaled)
        return self._byte((scaled > limits["min"]).select(limits["min"], scaled))

    def encode_rows(self, g: Builder, x: Value) -> tuple[Value, Value]:
        """The codes less their zeros, and the scale of each row."""
        x, last = x * table(g, self.factors), [x.rank - 1]
        low, high = g.reduce("min", x, last).apply("min", 0.0), g.reduce("max", x, last).apply("max", 0.0)
        # One code is left spare, since the zero is rounded too.
        scale = ((high - low) * (1 / 254)).apply("max", _TINY)
        zero = (-low / scale).apply("round")
        codes = self._byte(x.apply("fma", 1 / scale, zero))
        return codes.cast(I32) - (zero - self._offset).cast(I32), scale

    def centred(self, g: Builder, codes: Value) -> Value:
        """What a product takes: the codes less their zero."""
        wide, zero = codes if self.dtype == FP8 else codes.cast(I32), self.zero - self._offset
        return wide - table(g, zero, I32) if zero else wide

    def decode(self, g: Builder, codes: Value) -> Value:
        wide = codes.cast(F32)
        return (wide - table(g, zero) if (zero := self.zero - self._offset) else wide) * table(g, self.steps)

    def through(self, value: Value) -> list[Scaled] | None:
        op, last = value.op, value.rank - 1
        if isinstance(op, p.Concat) and op.axis == last and len(self.steps) > 1:
            ends = itertools.accumulate((dims.resolve(x.shape[-1]) for x in value.inputs), initial=0)
            return [replace(self, steps=self.steps[a:b]) for a, b in itertools.pairwise(ends)]
        keeps_channels = (
            isinstance(op, p.Concat)
            or (_is_max_pool(value) and self.dtype != FP8)
            or (isinstance(op, p.Transpose) and op.perm[-1] == last)
            or (isinstance(op, p.Reshape | p.Broadcast) and value.inputs[0].shape[-1:] == value.shape[-1:])
        )
        return [self] * len(value.inputs) if keeps_channels else None


Form = Rounded | Scaled


def _along_inputs(g: Builder, vector: Value, w: Value, groups: int | None) -> Value:
    """A number for each input channel, laid against a product's weights. A matrix has no `groups`."""
    if groups is None or vector.size == 1:
        return g.along(vector, 0, w.rank)
    spread = g.broadcast(
        g.reshape(vector, (groups, 1, w.shape[-1])), (groups, w.shape[0] // groups, w.shape[-1])
    )
    return g.reshape(spread, (w.shape[0], *[1] * (w.rank - 2), w.shape[-1]))


def summed_axes(w: Value, groups: int | None) -> list[int]:
    """Those of a product's weights that it sums over."""
    return [w.rank - 2] if groups is None else list(range(1, w.rank))


def scaled_weights(
    g: Builder, w: Value, groups: int | None, precision: str, guarded: str = ""
) -> tuple[Value, Value]:
    """(codes, scales), with a scale for each output channel. Changeable weights are `guarded`, in a node's name."""
    scales = (g.reduce("max", abs(w), summed_axes(w, groups)) / TOPS[precision]).apply("max", _TINY)
    if guarded:
        limit, problem = (
            LARGEST_FP16 if precision == "fp16" else 1e36,
            f"the weights of node '{guarded}' do not fit {precision}",
        )
        scales = g.add(
            p.Watch(limit, True, f"{problem}: they are too large, or not finite"), [scales], F32, scales.shape
        )
    if guarded and precision == "fp16":
        peak = g.reduce("max", scales, range(scales.rank))
        shortfall = (peak > _TINY).select(SMALLEST_FP16 / peak, 0.0)
        # It is never positive, so it changes no scale, but it is computed with them.
        scales = scales.apply(
            "max", -g.add(p.Watch(1.0, False, f"{problem}: they are too small"), [shortfall], F32, peak.shape)
        )
    if precision == "int8":
        return (w / scales).apply("round").cast(I8), scales
    return (w / scales).cast(FP8 if precision == "fp8" else F16), scales


def quantised_weights(
    g: Builder, w: Value, groups: int | None, form: Scaled, means: Sequence[float], guarded: str = ""
) -> tuple[Value, Value, Value]:
    """(codes, scales, shift) for inputs in this form. For inputs at their `means`, the shift restores what
    rounding takes from the sums."""

    def by_input(numbers: Sequence[float] | Array) -> Value:
        return _along_inputs(g, table(g, numbers), w, groups)

    codes, scales = scaled_weights(g, w * by_input(form.steps), groups, form.precision, guarded)
    lost = w - codes.cast(F32) * scales * by_input(form.factors)
    return (
        codes,
        scales,
        g.reduce("sum", lost * by_input(np.sign(form.steps) * means), summed_axes(w, groups)),
    )


def byte_type(precision: str, unsigned: bool) -> DType:
    return FP8 if precision == "fp8" else U8 if unsigned else I8
