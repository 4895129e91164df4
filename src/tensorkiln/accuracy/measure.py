"""How far an output is from the truth, and whether that is too far."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np

from tensorkiln.ir import dims
from tensorkiln.ir.types import F64, Array, is_float

#: In the model's own types, an engine may err ten times as much as the evaluator, and at least this much.
LEAST_LIMIT = 1e-5
#: No element may be off by more than this many limits of its own size plus the output's RMS.
ELEMENT_LIMITS = 20

#: A limit above this is worth a note, since it would let real faults through.
_LOOSE_LIMIT = 0.05
#: An axis up to this long may hold different quantities, such as boxes and scores.
_SHORT_AXIS = 256
#: A slice with fewer nonzero elements than this says nothing reliable about its own scale.
_ENOUGH_ELEMENTS = 16
#: A part with this much of the noise of the whole, element for element, is on the same scale.
_ALIKE = 0.25
#: Models mask with -10,000, or with larger numbers.
MASK_SIZE = 9e3
#: A share of a number that only float64 can tell from none.
NOTHING = 1e-12
#: How much coarser 16-bit rounding is than 32-bit.
_COARSER = 2**13


@dataclass(frozen=True)
class Truth:
    """One output by the float64 oracle and by the evaluator in the model's own types.

    `parts` numbers each element by the input of a final Concat that it came from. `scores` are what it was decided
    from, by a `rule`: the axis along which it ranks them, or the function that gives it. `overflows` says that a
    tensor on the way did, in the model's own types.
    """

    oracle: Array
    own: Array
    parts: Array | None = None
    scores: Truth | None = None
    rule: int | Callable[[Array], Array] | None = None
    overflows: bool = False

    def limit(self, max_error: float | None) -> float:
        return self.own_limit if max_error is None else max_error

    @cached_property
    def own_limit(self) -> float:
        """The limit for an engine that computes in the model's own types."""
        if not is_float(self.own.dtype) or self.own.shape != self.oracle.shape:
            return LEAST_LIMIT
        if (error := relative_error(self.own, self.oracle)) == np.inf:
            # Where even the evaluator overflows, the engine is not excused: the model is broken there.
            finite = np.where(np.isfinite(self.own) == np.isfinite(self.oracle), self.own, self.oracle)
            error = relative_error(finite.astype(self.own.dtype), self.oracle)
        if not np.isfinite(error):
            return LEAST_LIMIT
        if self.overflows:
            return max(min(10 * error, _LOOSE_LIMIT), LEAST_LIMIT)
        # An output of zeros has an error of 1, and must not pass just because the model is noisy.
        return max(min(10 * error, max(2 * error, 0.5)), LEAST_LIMIT)


@dataclass(frozen=True)
class Judgement:
    """`note` says what is wrong, or for a pass, what the user may still want to know.

    `strain` is the largest ratio of an error to its limit under any of the rules, so at most 1 for a pass.
    """

    name: str
    error: float
    limit: float
    passed: bool
    note: str = ""
    strain: float = 0.0
    is_about_a_part: bool = False

    def or_worse(self, earlier: Judgement | None) -> Judgement:
        return max(earlier or self, self, key=lambda each: (not each.passed, each.error))

    def report(self) -> dict[str, object]:
        return {key: getattr(self, key) for key in ("name", "error", "limit", "passed", "note")}


def _rms(x: Array) -> float:
    flat = x.astype(F64, copy=False).ravel("K")
    if 1e-200 < (squares := float(np.einsum("i,i", flat, flat))) < np.inf:
        return math.sqrt(squares / x.size)
    # Scaled, its squares neither vanish nor overflow.
    peak = float(np.abs(flat).max(initial=0))
    return peak * _rms(flat / peak) if 0 < peak < np.inf else peak


def usual_size(x: Array) -> float:
    """The RMS without masks, beside which any two numbers would be nearly equal."""
    return _rms(x[np.abs(x) < MASK_SIZE])


class _Deviation:
    """Of floats from the oracle. `difference` and `reference` are zero where the two agree on NaN or infinity;
    elsewhere those make the difference infinite. `scale` is the reference's RMS, or 1 if that is zero."""

    def __init__(self, found: Array, oracle: Array) -> None:
        with np.errstate(all="ignore"):
            difference, reference = np.subtract(found, oracle, dtype=F64), oracle.astype(F64, copy=False)
            distance, scale = _rms(difference), _rms(reference)
            # No element is larger than the norm.
            if not (distance < np.inf and np.isfinite(found.dtype.type(scale * math.sqrt(found.size)))):
                rounded = oracle.astype(found.dtype)
                agree = (np.isnan(found) & np.isnan(oracle)) | (np.isinf(found) & (found == rounded))
                difference = np.where(agree, 0, np.where(np.isfinite(difference), difference, np.inf))
                reference = np.where(np.isfinite(rounded), reference, 0)
                distance, scale = _rms(difference), _rms(reference)
        self.difference, self.reference, self.scale = difference, reference, scale or 1.0
        self.error = distance / self.scale


def _unequal(found: Array, oracle: Array) -> Array:
    """The small floats are held to their exact values too, and they have NaN."""
    return np.asarray((found != oracle) & ((found == found) | (oracle == oracle)))


def relative_error(found: Array, oracle: Array) -> float:
    """norm(found - oracle) / norm(oracle); for integers and bools, the share of elements that differ."""
    if found.shape != oracle.shape:
        return np.inf
    if not is_float(found.dtype):
        return float(np.mean(_unequal(found, oracle))) if found.size else 0.0
    return _Deviation(found, oracle).error


def judge(name: str, found: Array, truth: Truth, max_error: float | None = None) -> Judgement:
    """`max_error` is the limit in lower precision; None means the model's own types."""
    # Where a shape comes from data, rounding can give the oracle and the evaluator different ones.
    shape = truth.own.shape if found.shape == truth.oracle.shape else truth.oracle.shape
    if (found.dtype, found.shape) != (truth.own.dtype, shape):
        have, want = f"{found.dtype}{dims.show(found.shape)}", f"{truth.own.dtype}{dims.show(shape)}"
        return Judgement(
            name, np.inf, truth.limit(max_error), False, f"it is {have} and should be {want}", np.inf
        )
    by_its_rules = _judge_floats if is_float(found.dtype) else _judge_exact
    plain = by_its_rules(name, found, truth, max_error)
    if plain.passed or not (settled := _with_near_ties(found, truth, max_error)):
        return plain
    if not (rest := by_its_rules(name, found, settled, max_error)).passed:
        return replace(plain, note=rest.note)
    ties = _unequal(settled.oracle.astype(found.dtype), truth.oracle.astype(found.dtype)).sum()
    return Judgement(name, plain.error, 0.0, True, f"{ties:,} of its elements differ by a near tie")


def _judge_exact(name: str, found: Array, truth: Truth, max_error: float | None) -> Judgement:
    if not (error := relative_error(found, truth.oracle)):
        return Judgement(name, 0.0, 0.0, True)
    wrong = _unequal(found, truth.oracle)
    return Judgement(name, error, 0.0, False, _element(found, truth.oracle, wrong), 2 + error)


def _judge_floats(name: str, found: Array, truth: Truth, max_error: float | None) -> Judgement:
    limit = truth.limit(max_error)
    error = (deviation := _Deviation(found, truth.oracle)).error
    strains = list(_strains(found, truth, deviation, limit, max_error is not None))
    strain = max((each for each, _ in strains), default=0.0)
    is_part = strain > max((each for each, _ in strains[:2]), default=0.0)
    if strain > 1:
        return Judgement(
            name, error, limit, False, next(fault for each, fault in strains if each > 1), strain, is_part
        )
    if found.size and not np.isfinite(truth.oracle).any():
        return Judgement(name, error, limit, True, "the model gives no finite value here")
    is_loose = max_error is None and limit > _LOOSE_LIMIT
    note = "rounding alone moves it so far that this says little" * is_loose
    return Judgement(name, error, limit, True, note, strain, is_part)


def _element(found: Array, oracle: Array, badness: Array) -> str:
    index = np.unravel_index(np.argmax(badness), found.shape)
    with np.errstate(over="ignore"):
        wanted = oracle[index].astype(found.dtype)
    return f"element {list(map(int, index))} is {found[index]!s} and should be {wanted!s}"


def _strains(
    found: Array, truth: Truth, deviation: _Deviation, limit: float, is_coarse: bool
) -> Iterator[tuple[float, str]]:
    """For each rule, the error over its limit and what would be wrong. The rules for parts come last."""
    if not found.size:
        return
    limit, reference, scale = max(limit, 1e-30), deviation.reference, deviation.scale
    excess = np.abs(deviation.difference) / (np.abs(reference) + scale)
    yield float(excess.max()) / (ELEMENT_LIMITS * limit), _element(found, truth.oracle, excess)
    yield deviation.error / limit, "the error is above the limit"
    if deviation.error == np.inf:
        return

    @cache
    def squares() -> list[Array]:
        """Of the error, and of the evaluator's."""
        noise = _Deviation(truth.own, truth.oracle).difference
        return [(x / scale) ** 2 for x in (deviation.difference, np.where(np.isfinite(noise), noise, 0))]

    # A part on a small scale is judged against that scale. But if the evaluator errs much there too, as in
    # a nearly dead channel, the part is ill-conditioned, and its limit rises to match.
    sizes = (reference / scale) ** 2
    for label, least, count, summed in _parts(truth):
        right = summed(sizes)
        if not (small := (right > 0) & (right < count / 16)).any():
            continue
        (wrong, noisy), nonzero = map(summed, squares()), summed(reference != 0)
        small &= nonzero >= least
        mean_noise, ceiling = noisy.sum() / found.size, ELEMENT_LIMITS * truth.own_limit
        errors, noises = (np.sqrt(x / np.where(small, right, 1)) * small for x in (wrong, noisy))
        # A few elements can dominate a part's error, so the evaluator may have been lucky there. Up to a
        # point, the part may then share in the noise of the whole.
        shared = np.minimum(10 * np.sqrt(mean_noise * count / np.where(small, right, 1)), ceiling)
        limits = np.maximum(np.maximum(limit, shared), noises * (2 * _COARSER if is_coarse else 10))
        if is_coarse:
            # A part that is as noisy as the rest in absolute terms is the same quantity, small by cancellation.
            is_alike = noisy > _ALIKE**2 * mean_noise * nonzero
            limits = np.maximum(limits, is_alike * limit * np.sqrt(nonzero / np.where(small, right, 1)))
        worst = int(np.argmax(errors / limits))
        yield (
            errors[worst] / limits[worst],
            f"{label.format(worst)} has error {errors[worst]:.2g} on its own, smaller scale",
        )


def _parts(truth: Truth) -> Iterator[tuple[str, int, Array | int, Callable[[Array], Array]]]:
    """Each way to cut the output: its name, the nonzero elements that a part needs, the size of each part, and
    what sums over each."""
    shape = truth.oracle.shape
    if truth.parts is not None:
        numbers = truth.parts.ravel()
        yield (
            "part {} of its final Concat",
            1,
            np.bincount(numbers),
            lambda x: np.bincount(numbers, x.ravel()),
        )
    for axis, size in enumerate(shape):
        if 1 < size <= _SHORT_AXIS:
            summed = partial(np.sum, axis=tuple(other for other in range(len(shape)) if other != axis))
            yield f"slice {{}} of axis {axis}", _ENOUGH_ELEMENTS, truth.oracle.size // size, summed


def _with_near_ties(found: Array, truth: Truth, max_error: float | None) -> Truth | None:
    """The truth, moved to what was found wherever scores within their limit would give that."""
    if truth.scores is None or truth.rule is None:
        return None
    scores, limit = truth.scores.oracle, truth.scores.limit(max_error)
    scale = usual_size(scores)
    with np.errstate(all="ignore"):
        if isinstance(truth.rule, int):
            ties, nearest = _ranked_alike(found, truth.oracle, scores, truth.rule, limit, scale), found
        else:
            sizes = np.maximum(np.nan_to_num(np.abs(scores), posinf=0), scale)
            ties, nearest = _a_step_away(found, scores, truth.rule, limit * sizes)
            if max_error is None:
                # A score that is right on a step is no near tie: the operator says which side it is on.
                ties &= ~_a_step_away(found, scores, truth.rule, NOTHING * sizes)[0]
        oracle, own = (np.where(ties, nearest.astype(x.dtype), x) for x in (truth.oracle, truth.own))
    return replace(truth, oracle=oracle, own=own)


def _ranked_alike(found: Array, best: Array, scores: Array, axis: int, limit: float, scale: float) -> Array:
    shape = (*scores.shape[:axis], -1, *scores.shape[axis + 1 :])
    valid = (found >= 0) & (found < scores.shape[axis])
    a, b = (np.take_along_axis(scores, (x * valid).reshape(shape).astype(int), axis) for x in (found, best))
    # Exactly equal scores are no near tie: the operator says which of them wins.
    return np.asarray(
        valid & ((np.abs(a - b) <= limit * (np.abs(b) + scale)) & (a != b)).reshape(found.shape)
    )


def _a_step_away(
    found: Array, scores: Array, rule: Callable[[Array], Array], leeway: Array
) -> tuple[Array, Array]:
    """Where the leeway reaches a step, and the result within it that is nearest to what was found."""
    a, b = rule(scores - leeway), rule(scores + leeway)
    low, high, found = np.minimum(a, b), np.maximum(a, b), found.astype(a.dtype)
    return (low < high) & (found == found), np.minimum(np.maximum(found, low), high)
