"""Comparing one run with another, tensor by tensor: by our measure, or by Polygraphy's tolerances."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from tensorkiln.accuracy.measure import Judgement, Truth, judge, own_limit, relative_error
from tensorkiln.accuracy.truth import truths
from tensorkiln.errors import Error
from tensorkiln.ir import dims
from tensorkiln.ir.graph import Graph
from tensorkiln.ir.types import BOOL, F64, Array, is_float

Tensors = Mapping[str, Array]

_DEFAULT_TOLERANCE = 1e-5
#: How far the approximations of another runtime may take a reference from the oracle.
_FOREIGN_LIMIT = 3e-4


@dataclass(frozen=True)
class Tolerances:
    """By tensor name. The entry under the empty name serves all the others."""

    absolute: Mapping[str, float]
    relative: Mapping[str, float]

    def judge(self, name: str, found: Array, reference: Array) -> Judgement:
        """An element fails if it is beyond both tolerances, or NaN."""
        atol, rtol = (
            each.get(name, each.get("", _DEFAULT_TOLERANCE)) for each in (self.absolute, self.relative)
        )
        if found.shape != reference.shape:
            return _misshapen(name, found, reference)
        with np.errstate(all="ignore"):
            a, b = (
                x.astype(np.result_type(x.dtype, np.float32) if is_float(x.dtype) else F64)
                for x in (found, reference)
            )
            distance = np.abs(a - b)
            ratio = distance / np.where(
                b == 0, np.finfo(float).eps if is_float(reference.dtype) else 0, np.abs(b)
            )
            wrong = ~(distance <= atol) & ~(ratio <= rtol)
        limits, error = f"(rel={rtol}, abs={atol})", relative_error(found, reference)
        if not wrong.any():
            return Judgement(name, error, 0.0, True, f"Difference is within tolerance {limits}")
        needed = f"; it would need --atol {distance[wrong].max():.2g} or --rtol {ratio[wrong].max():.2g}"
        return Judgement(
            name, error, 0.0, False, f"Difference exceeds tolerance {limits}" + needed * (found.dtype != BOOL)
        )


def _misshapen(name: str, found: Array, reference: Array) -> Judgement:
    shapes = (dims.show(x.shape) for x in (found, reference))
    return Judgement(name, np.inf, 0.0, False, "it has shape {} and should have {}".format(*shapes))


def _against(reference: Array, like: Array) -> Truth:
    """Some runtimes narrow their integers and floats."""
    with np.errstate(all="ignore"):
        return Truth(
            reference.astype(F64 if is_float(like.dtype) else like.dtype), reference.astype(like.dtype)
        )


@dataclass
class Comparison:
    """`judged` holds each tensor's worst result. `disowned` are those where the oracle disagrees with the
    reference too."""

    graph: Graph
    max_error: float | None
    tolerances: Tolerances | None = None
    judged: dict[str, Judgement] = field(default_factory=dict)
    skipped: dict[str, None] = field(default_factory=dict)
    disowned: dict[str, None] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return bool(self.judged) and all(each.passed for each in self.judged.values())

    def add(self, feeds: Tensors, found: Tensors, reference: Tensors) -> None:
        self.skipped |= dict.fromkeys(name for name in reference if name not in found)
        latest = {name: self._judge(name, found[name], x) for name, x in reference.items() if name in found}
        if failed := [name for name, each in latest.items() if not each.passed]:
            try:
                truth = truths(self.graph, feeds, taps=failed)
            except Error:
                truth = {}
            latest |= {
                n: self._second_look(latest[n], found[n], reference[n], truth[n])
                for n in failed
                if n in truth
            }
        for name, each in latest.items():
            self.judged[name] = each.or_worse(self.judged.get(name))

    def _judge(self, name: str, found: Array, reference: Array) -> Judgement:
        if self.tolerances:
            return self.tolerances.judge(name, found, reference)
        if found.shape != reference.shape:
            return _misshapen(name, found, reference)
        return judge(name, found, _against(reference, found), self.max_error)

    def _second_look(self, first: Judgement, found: Array, reference: Array, truth: Truth) -> Judgement:
        """The oracle knows how much rounding moves this tensor, and which of the two is off."""
        limit = max(self.max_error or 0, own_limit(truth), _FOREIGN_LIMIT)
        is_sound = (
            reference.shape == truth.own.shape
            and judge("", _against(reference, truth.own).own, truth, limit).passed
        )
        if not is_sound:
            self.disowned[first.name] = None
        if (
            self.tolerances
            or not is_sound
            or not (ours := judge(first.name, found, truth, self.max_error)).passed
        ):
            return first
        return replace(
            first, limit=max(ours.limit, first.error), passed=True, note="both agree with the oracle"
        )
