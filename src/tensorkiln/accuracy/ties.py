"""Ties in rounding, and in the other steps of a model: floors, casts to integers, and comparisons.

A model that quantises its activations turns a difference in the last bit into one of a whole step, and the
next layer makes thousands of them. So the evaluator adopts each rounding of the runner that is being judged,
wherever the number that it rounds is nearly half way. What remains can then be held to the usual limit.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tensorkiln.accuracy.measure import ELEMENT_LIMITS, LEAST_LIMIT, NOTHING, usual_size
from tensorkiln.ir.evaluate import Adjust, compute
from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.narrow import BF16, SMALL_FLOATS
from tensorkiln.ir.reference import oracle_types
from tensorkiln.ir.types import F16, F32, F64, Array
from tensorkiln.runtime.engine import Engine

#: How near to half way a number must be, in steps. Rounding errors in FP32 stay far below the first, and those
#: of a model that computes in float16 mostly below the second.
_NEAR, _NEAR_IN_16_BITS = 0.02, 0.2
#: What may lie between a number and its rounding, or between that and a tensor: a shift, a clip and casts.
_INCIDENTAL = ("add", "min", "max", "cast")
#: How near to any other step, as a share of its size. So far may one element of an output be off in FP32.
_CLOSE = ELEMENT_LIMITS * LEAST_LIMIT


def _is_to_the_nearest(value: Value) -> bool:
    return value.fn == "round" or (value.fn == "cast" and value.dtype in SMALL_FLOATS)


def _is_a_step(value: Value) -> bool:
    return value.fn in ("floor", "ceil", "lt", "le") or (value.fn == "cast" and value.dtype.kind in "iu")


def roundings(graph: Graph) -> dict[Value, Value]:
    """For each ONNX tensor that is a rounded number, give or take a shift and a clip: the rounding behind it."""
    behind: dict[Value, Value] = {}
    in_the_oracle, outputs = oracle_types(graph), set(graph.outputs.values())
    for value in (value for value in graph.values if not value.static):
        if value.fn in _INCIDENTAL and (x := value.inputs[0]) in behind and not x.names:
            behind[value] = behind[x]
        elif _is_to_the_nearest(value) or (
            _is_a_step(value) and value not in outputs and any(in_the_oracle(x) == F64 for x in value.inputs)
        ):
            behind[value] = value
    return {value: rounding for value, rounding in behind.items() if value.names}


def _near(rounding: Value) -> float:
    x = rounding.inputs[0]
    while x.fn in _INCIDENTAL and x.dtype not in (F16, BF16):
        x = x.inputs[0]
    return _NEAR_IN_16_BITS if x.dtype in (F16, BF16) else _NEAR


def _leaning(rounding: Value, operands: Sequence[Array], result: Array) -> Array:
    """What a tie would add to each element of the result."""
    x, *others = (each.astype(F64, copy=False) for each in operands)
    if _is_to_the_nearest(rounding):
        # No rounding loses more than half a step, so only a neighbour can be about twice as far.
        return np.asarray(2 * (x - result.astype(F64)), F32)
    sizes = np.maximum(np.abs(x), usual_size(x))

    def reach(share: float) -> Array:
        ends = (
            compute(rounding.op, [x + way * sizes, *others], result.dtype, x.shape, {})
            for way in (-share, share)
        )
        return np.asarray(sum(end.astype(F64) - result for end in ends), F32)

    if operands[0].dtype != F64:
        return reach(_CLOSE)
    # Where the oracle's number is right on the step, the operator says which side it is on.
    return np.where(reach(NOTHING) != 0, 0, reach(_CLOSE))


@dataclass
class Ties:
    """`found` has what the runner made of those tensors, each time that it computed them.

    `settled` has the same of the latest evaluation, with what that adopted.
    """

    roundings: Mapping[Value, Value]
    found: Mapping[Value, Sequence[Array]]
    adopted: int = 0
    settled: dict[Value, list[Array]] = field(default_factory=dict)

    def adopter(self) -> Adjust:
        """For one evaluation."""
        theirs = {value: iter(arrays) for value, arrays in self.found.items()}
        rounders = defaultdict(set)
        for rounding in self.roundings.values():
            for x in rounding.inputs:
                rounders[x].add(rounding)
        # By rounding: what it is about to take, and then which way it leant.
        operands: dict[Value, dict[Value, Array]] = defaultdict(dict)
        leanings: dict[Value, Array] = {}
        self.adopted, self.settled = 0, {value: [] for value in theirs}

        @np.errstate(all="ignore")
        def adopt(value: Value, ours: Array) -> Array:
            if (taken := operands.pop(value, {})) and all(x in taken for x in value.inputs):
                leanings[value] = _leaning(value, [taken[x] for x in value.inputs], ours)
            if (
                value in theirs
                and (other := next(theirs[value], None)) is not None
                and other.shape == ours.shape
            ):
                step = other.astype(F64) - ours.astype(F64)
                rounding = self.roundings[value]
                ties = np.abs(leanings.get(rounding, np.nan) / step - 1) <= 2 * _near(rounding)
                self.adopted += int(ties.sum())
                ours = np.where(ties, other.astype(ours.dtype), ours)
            if value in theirs:
                self.settled[value].append(ours.astype(value.dtype, copy=False))
            for rounding in rounders.get(value, ()):
                operands[rounding][value] = ours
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
