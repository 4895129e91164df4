"""Ties in rounding.

A model that quantises its activations turns a difference in the last bit into one of a whole step, and the
next layer makes thousands of them. So the evaluator adopts each rounding of the runner that is being judged,
wherever the number that it rounds is nearly half way. What remains can then be held to the usual limit.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.ir.evaluate import Adjust
from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.narrow import SMALL_FLOATS
from tensorkiln.ir.types import F32, F64, Array
from tensorkiln.runtime.engine import Engine

#: How near to half way a number must be, in steps. Rounding errors in FP32 stay far below this.
NEAR = 0.02


def roundings(graph: Graph) -> dict[Value, Value]:
    """For each ONNX tensor that is a rounded number, give or take a shift and a clip: the rounding behind it."""
    behind: dict[Value, Value] = {}
    for value in graph.values:
        if (value.fn == "round" or (value.fn == "cast" and value.dtype in SMALL_FLOATS)) and not value.static:
            behind[value] = value
        elif value.fn in ("add", "min", "max", "cast") and (x := value.inputs[0]) in behind and not x.names:
            behind[value] = behind[x]
    return {value: rounding for value, rounding in behind.items() if value.names}


@dataclass
class Ties:
    """`found` has what the runner made of those tensors, each time that it computed them."""

    roundings: Mapping[Value, Value]
    found: Mapping[Value, Sequence[Array]]
    adopted: int = 0

    def adopter(self) -> Adjust:
        """For one evaluation."""
        theirs = {value: iter(arrays) for value, arrays in self.found.items()}
        rounders = defaultdict(set)
        for rounding in self.roundings.values():
            rounders[rounding.inputs[0]].add(rounding)
        # By rounding: what it is about to round, and then what it took away.
        exact: dict[Value, Array] = {}
        lost: dict[Value, Array] = {}
        self.adopted = 0

        @np.errstate(all="ignore")
        def adopt(value: Value, ours: Array) -> Array:
            if value in exact:
                lost[value] = (exact.pop(value) - ours.astype(F64)).astype(F32)
            if (
                value in theirs
                and (other := next(theirs[value], None)) is not None
                and other.shape == ours.shape
            ):
                # No rounding loses more than half a step, so only a neighbour can pass this.
                step = other.astype(F64) - ours.astype(F64)
                ties = np.abs(lost.get(self.roundings[value], np.nan) / step - 0.5) <= NEAR
                self.adopted += int(ties.sum())
                ours = np.where(ties, other.astype(ours.dtype), ours)
            exact.update(dict.fromkeys(rounders.get(value, ()), ours))
            return ours

        return adopt


def recorder(
    graph: Graph, tapped: Callable[[Collection[str]], Engine]
) -> Callable[[Mapping[str, Array]], Ties] | None:
    """What finds an engine's roundings, if the model has any. `tapped` builds that engine with taps."""
    if not (rounded := roundings(graph)):
        return None
    engine = tapped([min(value.names) for value in rounded])

    def record(feeds: Mapping[str, Array]) -> Ties:
        _, run = engine.interpret(feeds)
        found = run.every_tap()
        return Ties(rounded, {value: found.get(min(value.names), []) for value in rounded})

    return record
