"""Comparing one run with another, tensor by tensor: by our measure, or by Polygraphy's tolerances."""

from __future__ import annotations

from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from tensorkiln.accuracy.measure import Judgement, Truth, judge
from tensorkiln.accuracy.tolerances import Tolerances
from tensorkiln.accuracy.truth import truths
from tensorkiln.errors import Error
from tensorkiln.ir import dims
from tensorkiln.ir.graph import Graph
from tensorkiln.ir.types import F64, Array, DType, is_float

Tensors = Mapping[str, Array]

#: How far the approximations of another runtime may take a reference from the oracle.
_FOREIGN_LIMIT = 3e-4


def _partners(found: Collection[str], reference: Collection[str], loose: Container[str]) -> dict[str, str]:
    """The reference for each tensor: by name; or for the `loose` ones, by part of a name and then by position."""
    pairs = {name: name for name in found if name in reference}
    for place, name in enumerate(found):
        if name in loose and name not in pairs:
            free = [(n, other) for n, other in enumerate(reference) if other not in pairs.values()]
            similar = [
                other for _, other in free if name.lower() in other.lower() or other.lower() in name.lower()
            ]
            if options := similar or [other for n, other in free if n == place]:
                pairs[name] = options[0]
    return pairs


def _in_shape_of(found: Array, reference: Array) -> Array:
    """Transposed if the two have the same sizes in another order, and otherwise reshaped if it can be."""
    if sorted(found.shape) == sorted(reference.shape):
        ours, theirs = (np.argsort(x.shape, kind="stable") for x in (found, reference))
        return reference.transpose(theirs[np.argsort(ours)])
    return reference.reshape(found.shape) if reference.size == found.size else reference


def _top(name: str, x: Array, count: int, axis: int) -> Array:
    if not -x.ndim <= axis < x.ndim:
        raise Error(f"'{name}' has {x.ndim} axes, so it has no top {count} along axis {axis}")
    return np.argsort(-x.astype(F64), axis, kind="stable").take(range(min(count, x.shape[axis])), axis)


def _misshapen(name: str, found: Array, reference: Array) -> Judgement:
    shapes = (dims.show(x.shape) for x in (found, reference))
    return Judgement(name, np.inf, 0.0, False, "it has shape {} and should have {}".format(*shapes))


def _cast(x: Array, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        return x.astype(dtype, copy=False)


def _against(reference: Array, dtype: DType) -> Truth:
    """Some runtimes narrow their integers and floats."""
    return Truth(_cast(reference, F64 if is_float(dtype) else dtype), _cast(reference, dtype))


@dataclass
class Comparison:
    """`judged` holds each tensor's worst result. `disowned` are those where the oracle disagrees with the
    reference too, and `renamed` those whose reference has another name. With no `graph` there is no oracle.

    `top` replaces a tensor by the indices of its largest elements: (how many, the axis), by name or for any.
    """

    graph: Graph | None
    outputs: Container[str]
    max_error: float | None
    tolerances: Tolerances | None = None
    checks_shapes: bool = True
    top: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)
    judged: dict[str, Judgement] = field(default_factory=dict)
    skipped: dict[str, None] = field(default_factory=dict)
    disowned: dict[str, None] = field(default_factory=dict)
    #: The absolute tolerance under which everything so far would have passed.
    needed_atol: float = 0.0

    @property
    def passed(self) -> bool:
        return bool(self.judged) and all(each.passed for each in self.judged.values())

    def add(self, feeds: Tensors, found: Tensors, reference: Tensors) -> bool:
        """Whether these agree."""
        pairs = _partners(found, reference, self.outputs)
        self.renamed |= {name: other for name, other in pairs.items() if name != other}
        theirs = {other: name for name, other in pairs.items()}
        self.skipped |= dict.fromkeys(name for name in reference if name not in theirs)
        reference = {theirs[name]: x for name, x in reference.items() if name in theirs}
        if not self.checks_shapes:
            reference = {name: _in_shape_of(found[name], x) for name, x in reference.items()}
        latest = {name: self._judge(name, found[name], x) for name, x in reference.items()}
        if self.graph and (failed := self._in_doubt(latest)):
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
        return bool(latest) and all(each.passed for each in latest.values())

    def _in_doubt(self, latest: Mapping[str, Judgement]) -> list[str]:
        """The tensors to ask the oracle about. Under tolerances it could only say that the reference is from
        other inputs or another model, and two runs whose outputs agree are not."""
        errors = [each.error for name, each in latest.items() if name in self.outputs]
        if self.tolerances and errors and max(errors) <= max(self.max_error or 0, _FOREIGN_LIMIT):
            return []
        return [name for name, each in latest.items() if not each.passed]

    def _judge(self, name: str, found: Array, reference: Array) -> Judgement:
        if found.shape != reference.shape:
            self.needed_atol = np.inf
            return _misshapen(name, found, reference)
        if top := self.top.get(name, self.top.get("")):
            found, reference = (_top(name, x, *top) for x in (found, reference))
        if not self.tolerances:
            return judge(name, found, _against(reference, found.dtype), self.max_error)
        judged, needed = self.tolerances.judge(name, found, reference)
        self.needed_atol = max(self.needed_atol, needed)
        return judged

    def _second_look(self, first: Judgement, found: Array, reference: Array, truth: Truth) -> Judgement:
        """The oracle knows how much rounding moves this tensor, and which of the two is off."""
        limit = max(self.max_error or 0, truth.own_limit, _FOREIGN_LIMIT)
        is_sound = (
            reference.shape == truth.own.shape
            and judge("", _cast(reference, truth.own.dtype), truth, limit).passed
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
