"""How far an output is from the truth, and whether that is too far."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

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
#: How much coarser 16-bit rounding is than 32-bit.
_COARSER = 2**13


@dataclass(frozen=True)
class Truth:
    """One output by the float64 oracle and by the evaluator in the model's own types.

    `parts` numbers each element by the input of a final Concat that it came from. `scores` and `axis` are
    what an output of indices ranks. `overflows` says that a tensor on the way did, in the model's own types.
    """

    oracle: Array
    own: Array
    parts: Array | None = None
    scores: Array | None = None
    axis: int = 0
    overflows: bool = False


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
    peak = float(np.abs(x).max(initial=0))
    return peak * float(np.sqrt(np.mean((x / peak) ** 2))) if 0 < peak < np.inf else peak


def _difference(found: Array, oracle: Array) -> tuple[Array, Array]:
    """(found - oracle, oracle). Both are zero where they agree on NaN or infinity; elsewhere that is inf."""
    with np.errstate(all="ignore"):
        rounded = oracle.astype(found.dtype)
        special = (np.isnan(found) & np.isnan(oracle)) | (np.isinf(found) & (found == rounded))
        difference = np.nan_to_num(found.astype(F64) - oracle, nan=np.inf, posinf=np.inf, neginf=np.inf)
    return np.where(special, 0, difference), np.where(np.isfinite(rounded), oracle, 0).astype(F64)


def relative_error(found: Array, oracle: Array) -> float:
    """norm(found - oracle) / norm(oracle); for integers and bools, the share of elements that differ."""
    if found.shape != oracle.shape:
        return np.inf
    if not is_float(found.dtype):
        return float(np.mean(found != oracle)) if found.size else 0.0
    difference, reference = _difference(found, oracle)
    return _rms(difference) / (_rms(reference) or 1.0)


def own_limit(truth: Truth) -> float:
    """The limit for an engine that computes in the model's own types."""
    if not is_float(truth.own.dtype):
        return LEAST_LIMIT
    # Where even the evaluator overflows, the engine is not excused: the model is broken there.
    finite = np.where(np.isfinite(truth.own) == np.isfinite(truth.oracle), truth.own, truth.oracle)
    error = relative_error(finite.astype(truth.own.dtype), truth.oracle)
    if not np.isfinite(error):
        return LEAST_LIMIT
    if truth.overflows:
        return max(min(10 * error, _LOOSE_LIMIT), LEAST_LIMIT)
    # An output of zeros has an error of 1, and must not pass just because the model is noisy.
    return max(min(10 * error, max(2 * error, 0.5)), LEAST_LIMIT)


def judge(name: str, found: Array, truth: Truth, max_error: float | None = None) -> Judgement:
    """`max_error` is the limit in lower precision; None means the model's own types."""
    limit = own_limit(truth) if max_error is None else max_error
    if (found.dtype, found.shape) != (truth.own.dtype, truth.own.shape):
        have, want = (f"{x.dtype}{dims.show(x.shape)}" for x in (found, truth.own))
        return Judgement(name, np.inf, limit, False, f"it is {have} and should be {want}", np.inf)
    error = relative_error(found, truth.oracle)
    if not is_float(found.dtype):
        return _judge_exact(name, found, truth, error, limit)
    strains = list(_strains(found, truth, error, limit, max_error is not None))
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
    return f"element {list(map(int, index))} is {found[index]!s} and should be {oracle.astype(found.dtype)[index]!s}"


def _strains(
    found: Array, truth: Truth, error: float, limit: float, is_coarse: bool
) -> Iterator[tuple[float, str]]:
    """For each rule, the error over its limit and what would be wrong. The rules for parts come last."""
    if not found.size:
        return
    limit = max(limit, 1e-30)
    difference, reference = _difference(found, truth.oracle)
    excess = np.abs(difference) / (np.abs(reference) + (_rms(reference) or 1.0))
    yield float(excess.max()) / (ELEMENT_LIMITS * limit), _element(found, truth.oracle, excess)
    yield error / limit, "the error is above the limit"
    if error == np.inf:
        return

    # A part on a small scale is judged against that scale. But if the evaluator errs much there too, as in
    # a nearly dead channel, the part is ill-conditioned, and its limit rises to match.
    noise, scale = _difference(truth.own, truth.oracle)[0], _rms(reference) or 1.0
    ceiling = ELEMENT_LIMITS * own_limit(truth)
    squares = [(x / scale) ** 2 for x in (difference, np.where(np.isfinite(noise), noise, 0), reference)]
    for label, least, (wrong, noisy, right, nonzero, count) in _parts([*squares, reference != 0], truth):
        small = (nonzero >= least) & (right > 0) & (right < count / 16)
        errors, noises = (np.sqrt(x / np.where(small, right, 1)) * small for x in (wrong, noisy))
        # A few elements can dominate a part's error, so the evaluator may have been lucky there. Up to a
        # point, the part may then share in the noise of the whole.
        shared = np.minimum(10 * np.sqrt(squares[1].mean() * count / np.where(small, right, 1)), ceiling)
        limits = np.maximum(np.maximum(limit, shared), noises * (2 * _COARSER if is_coarse else 10))
        if is_coarse:
            # A part that is as noisy as the rest in absolute terms is the same quantity, small by cancellation.
            is_alike = noisy > _ALIKE**2 * squares[1].mean() * nonzero
            limits = np.maximum(limits, is_alike * limit * np.sqrt(nonzero / np.where(small, right, 1)))
        worst = int(np.argmax(errors / limits))
        yield (
            errors[worst] / limits[worst],
            f"{label.format(worst)} has error {errors[worst]:.2g} on its own, smaller scale",
        )


def _parts(quantities: list[Array], truth: Truth) -> Iterator[tuple[str, int, list[Array]]]:
    """Each way to cut the output: its name, the nonzero elements a part needs, and the sums over each part."""
    shape = truth.oracle.shape
    quantities = [*quantities, np.ones(shape, bool)]
    if truth.parts is not None:
        yield (
            "part {} of its final Concat",
            1,
            [np.bincount(truth.parts.ravel(), x.ravel()) for x in quantities],
        )
    for axis, size in enumerate(shape):
        if 1 < size <= _SHORT_AXIS:
            others = tuple(other for other in range(len(shape)) if other != axis)
            yield f"slice {{}} of axis {axis}", _ENOUGH_ELEMENTS, [x.sum(others) for x in quantities]


def _judge_exact(name: str, found: Array, truth: Truth, error: float, limit: float) -> Judgement:
    wrong = found != truth.oracle
    if wrong.any() and truth.scores is not None:
        scores, axis = truth.scores, truth.axis
        shape = (*scores.shape[:axis], -1, *scores.shape[axis + 1 :])
        valid = (found >= 0) & (found < scores.shape[axis])
        ours, best = (
            np.take_along_axis(scores, (x * valid).reshape(shape).astype(int), axis)
            for x in (found, truth.oracle)
        )
        close = np.abs(ours - best) <= limit * (np.abs(best) + _rms(scores[np.isfinite(scores)]))
        # Exactly equal scores are no near tie: the operator says which of them wins.
        ties = wrong & valid & (close & (ours != best)).reshape(found.shape)
        if (ties == wrong).all():
            return Judgement(name, error, 0.0, True, f"{ties.sum()} of its indices differ by a near tie")
        wrong &= ~ties
    if wrong.any():
        return Judgement(name, error, 0.0, False, _element(found, truth.oracle, wrong), 2 + error)
    return Judgement(name, error, 0.0, True)
