"""Ties in rounding.

A model that quantises its activations turns a difference in the last bit into one of a whole step, and the
next layer makes thousands of them. So the evaluator adopts each rounding of the runner that is being judged,
wherever the number that it rounds is nearly half way. What remains can then be held to the usual limit.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.ir.dims import Sizes
from tensorkiln.ir.evaluate import Adjust
from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.partition import Piece
from tensorkiln.ir.types import F64, Array
from tensorkiln.runtime.engine import Engine

#: How near to half way a number must be, in steps. Rounding errors in FP32 stay far below this.
NEAR = 0.02


def roundings(graph: Graph) -> dict[Value, Value]:
    """For each ONNX tensor that is a rounded number, give or take a shift and a clip: the rounding behind it."""
    behind: dict[Value, Value] = {}
    for value in graph.values:
        if value.fn == "round" and not value.static:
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
        sources = {rounding.inputs[0] for rounding in self.roundings.values()}
        near: dict[Value, Array] = {}
        self.adopted = 0

        def adopt(value: Value, ours: Array) -> Array:
            if (
                value in theirs
                and (other := next(theirs[value], None)) is not None
                and other.shape == ours.shape
            ):
                ties = near.get(self.roundings[value].inputs[0], False) & (
                    np.abs(other.astype(F64) - ours.astype(F64)) == 1
                )
                self.adopted += int(ties.sum())
                ours = np.where(ties, other.astype(ours.dtype), ours)
            if value in sources:
                near[value] = np.abs(ours - np.floor(ours) - 0.5) <= NEAR
            return ours

        return adopt


def recorder(
    graph: Graph, tapped: Callable[[Callable[[Piece], Mapping[str, Value]]], Engine]
) -> Callable[[Mapping[str, Array]], Ties] | None:
    """What finds an engine's roundings, if the model has any. `tapped` builds that engine with taps."""
    if not (rounded := roundings(graph)):
        return None
    by_segment: list[list[Value]] = []

    def taps(piece: Piece) -> dict[str, Value]:
        by_segment.append([value for value in piece.values if value in rounded])
        return {str(number): value for number, value in enumerate(by_segment[-1])}

    engine = tapped(taps)

    def record(feeds: Mapping[str, Array]) -> Ties:
        found: dict[Value, list[Array]] = defaultdict(list)

        def run_segment(number: int, inputs: list[Array], sizes: Sizes) -> list[Array]:
            results = engine.run_segment(number, inputs, sizes)
            for value in reversed(by_segment[number]):
                found[value].append(results.pop())
            return results

        engine.run_through(feeds, run_segment)
        return Ties(rounded, found)

    return record
