"""What the weights and the structure alone say about the size of each tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln.ir import dims
from tensorkiln.ir import primitives as p
from tensorkiln.ir.evaluate import evaluate_values
from tensorkiln.ir.graph import Value, ancestry, is_parameter, unbroadcast
from tensorkiln.ir.types import F16, is_float, limits
from tensorkiln.precision.layers import Layer

#: A trained network keeps its scale from layer to layer, whatever its weights suggest when taken one at a
#: time. Only a factor beyond this one is believed.
_ORDINARY_GAIN = 32.0


class Range(NamedTuple):
    """`low` and `high` are certain, up to rounding. `scale` is a guess at the size of a typical element."""

    low: float = -math.inf
    high: float = math.inf
    scale: float = 1.0

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)


def _gain(factor: float) -> float:
    return 1.0 if 1 / _ORDINARY_GAIN <= factor <= _ORDINARY_GAIN else factor


def _hull(*parts: Range) -> Range:
    return Range(min(x.low for x in parts), max(x.high for x in parts), max(x.scale for x in parts))


def _times(a: Range, b: Range) -> Range:
    corners = [x * y if x and y else 0.0 for x in a[:2] for y in b[:2]]
    return Range(min(corners), max(corners), a.scale * b.scale)


def _inverse(x: Range) -> Range:
    scale = 1 / x.scale if x.scale else 1.0
    return Range(1 / x.high, 1 / x.low, scale) if x.low > 0 or x.high < 0 else Range(scale=scale)


def _exp(x: float) -> float:
    return math.exp(x) if x < 700 else math.inf


_MAPS: dict[str, Callable[..., Range]] = {
    "add": lambda a, b: Range(a.low + b.low, a.high + b.high, max(a.scale, b.scale)),
    "sub": lambda a, b: Range(a.low - b.high, a.high - b.low, max(a.scale, b.scale)),
    "mul": _times,
    "div": lambda a, b: _times(a, _inverse(b)),
    "neg": lambda x: Range(-x.high, -x.low, x.scale),
    "abs": lambda x: Range(0, x.peak, x.scale),
    "max": lambda a, b: Range(max(a.low, b.low), max(a.high, b.high), max(a.scale, b.low)),
    "min": lambda a, b: Range(min(a.low, b.low), min(a.high, b.high), max(a.scale, -b.high)),
    "select": lambda condition, a, b: _hull(a, b),
    "sqrt": lambda x: Range(math.sqrt(max(x.low, 0)), math.sqrt(max(x.high, 0)), math.sqrt(x.scale)),
    "exp": lambda x: Range(0, _exp(x.high)),
    "sigmoid": lambda x: Range(0, 1),
    "cos": lambda x: Range(-1, 1),
    "gelu": lambda x: Range(-0.2, max(x.high, 0), x.scale),
    **dict.fromkeys(("tanh", "erf", "sin"), lambda x: Range(-1, 1, x.scale)),
    **dict.fromkeys(("round", "floor", "ceil"), lambda x: Range(x.low - 1, x.high + 1, max(x.scale, 1))),
}


class Ranges:
    """Computed when first asked for, since that reads all the weights. Weights that may change are not `trusted`."""

    def __init__(self, layers: Sequence[Layer], trusted: bool = True) -> None:
        self._weighted = {layer.value: layer for layer in layers if layer.has_weights and trusted}
        self._trusted = trusted
        self._known: dict[Value, Range] = {}

    def bounds(self, value: Value) -> tuple[float, float]:
        return self[value][:2]

    def __getitem__(self, value: Value) -> Range:
        if value not in self._known and unbroadcast(value).static:
            self._known[value] = (
                _measured(unbroadcast(value)) if self._trusted or value.number is not None else Range()
            )
        for each in ancestry([value], known=self._known):
            if not each.static:
                low, high, scale = self._of(each)
                low, high = (-math.inf, math.inf) if math.isnan(low) or math.isnan(high) else (low, high)
                self._known[each] = Range(
                    low, high, min(1.0 if math.isnan(scale) else scale, max(-low, high))
                )
        return self._known[value]

    def _of(self, value: Value) -> Range:
        op, inputs = value.op, value.inputs
        if value.number is not None:
            return Range(value.number, value.number, abs(value.number))
        if not is_float(value.dtype):
            return Range(*limits(value.dtype))
        if layer := self._weighted.get(value):
            x, w = self[inputs[0]], layer.weights
            return _times(x, Range(-w.largest_gain, w.largest_gain, _gain(w.typical_gain)))
        xs = [self[x] for x in inputs]
        if value.fn in ("mul", "div"):
            xs = [r._replace(scale=_gain(r.scale)) if is_parameter(x) else r for x, r in zip(inputs, xs)]
        match op:
            case p.Map("cast") if inputs[0].dtype == F16:
                # What the model holds in FP16 fits, or has overflowed by the model's own rules.
                low, high = limits(F16)
                return Range(max(xs[0].low, low), min(xs[0].high, high), xs[0].scale)
            case p.Map(fn) if fn in _MAPS:
                return _MAPS[fn](*xs)
            case p.Map("cast") | p.View() | p.Gather() | p.Pool("max") | p.Reduce("max" | "min"):
                return xs[0]
            case p.Concat():
                return _hull(*xs)
            case p.Pad(_, number):
                return _hull(xs[0], Range(number, number, 0))
            case p.Pool("sum", window):
                return _sum(xs[0], math.prod(window.size))
            case p.Reduce("sum", axes):
                return _sum(xs[0], dims.product(inputs[0].shape[axis] for axis in axes))
            case p.Softmax():
                return Range(0, 1)
            case p.Norm(axes):
                # Where all elements are nearly equal, rounding can stretch the exact bound.
                bound = 2 * math.sqrt(dims.bounds(dims.product(value.shape[axis] for axis in axes))[1])
                return Range(-bound, bound)
            case p.Attention():
                return _hull(xs[2], Range(0, 0, 0))
            case p.MatMul():
                return _sum(_times(*xs), inputs[0].shape[-1])._replace(scale=xs[0].scale * xs[1].scale)
        return Range()


def _sum(x: Range, count: dims.Dim) -> Range:
    return _times(x, Range(0, dims.bounds(count)[1], _gain(count) if isinstance(count, int) else 1.0))


def _measured(constant: Value) -> Range:
    if constant.number is not None:
        return Range(constant.number, constant.number, abs(constant.number))
    array = evaluate_values([constant], {}, {})[0].astype(np.float32, copy=False).ravel()
    if not array.size or np.isnan(high := array.max()):
        return Range()
    with np.errstate(all="ignore"):
        return Range(float(array.min()), float(high), math.sqrt(array @ array / array.size))
