"""Polygraphy's and trtexec's rules for comparing a tensor with its reference."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.accuracy.measure import Judgement, relative_error
from tensorkiln.ir.types import BOOL, F64, Array, is_float

#: Polygraphy's, by the names of its flags.
DEFAULTS: dict[str, Any] = {
    "atol": 1e-5,
    "rtol": 1e-5,
    "check_error_stat": "elemwise",
    "error_quantile": 0.99,
    "index_tolerance": 0,
    "l2": 1e-5,
    "cosine_similarity": 0.997,
    "psnr": 30.0,
    "snr": 20.0,
}


def _cosine(a: Array, b: Array) -> float:
    lengths = np.linalg.norm(a), np.linalg.norm(b)
    return (
        float(not any(lengths)) if 0 in lengths else float(np.clip(np.vdot(a, b) / np.prod(lengths), -1, 1))
    )


def _decibels(signal: float, a: Array, b: Array) -> float:
    noise = np.mean((a - b) ** 2)
    return np.inf if noise == 0 else float(10 * np.log10(signal / noise))


#: Each with whether more is better.
_SCORES: dict[str, tuple[Callable[[Array, Array], float], bool]] = {
    "l2": (lambda a, b: float(np.linalg.norm(a - b)), False),
    "cosine_similarity": (_cosine, True),
    "psnr": (lambda a, b: _decibels(a.max() ** 2 if a.max() > 0 else 1.0, a, b), True),
    "snr": (lambda a, b: _decibels(np.mean(a**2), a, b), True),
}


class _Result(NamedTuple):
    passed: bool
    note: str
    needed_atol: float = np.inf


@dataclass(frozen=True)
class Tolerances:
    """All of the `rules` must hold. A setting is by tensor name, and the empty name serves all the others."""

    rules: tuple[str, ...] = ("simple",)
    settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    infinities_are_equal: bool = False

    def _setting(self, kind: str, name: str) -> Any:
        given = self.settings.get(kind, {})
        return given.get(name, given.get("", DEFAULTS[kind]))

    def judge(self, name: str, found: Array, reference: Array) -> tuple[Judgement, float]:
        """The two have one shape. The number is an absolute tolerance that would be enough: 0 for a pass, and
        infinite if none would help."""
        if not found.size:
            return Judgement(name, 0.0, 0.0, True, "It is empty"), 0.0
        with np.errstate(all="ignore"):
            results = [self._apply(rule, name, found, reference) for rule in self.rules]
        failed = [each for each in results if not each.passed]
        note = "; ".join(each.note for each in failed or results)
        judged = Judgement(name, relative_error(found, reference), 0.0, not failed, note)
        return judged, max((each.needed_atol for each in failed), default=0.0)

    def _apply(self, rule: str, name: str, found: Array, reference: Array) -> _Result:
        if rule == "simple":
            return self._simple(name, found, reference)
        if rule == "indices":
            slack = self._setting("index_tolerance", name)
            passed = _in_order(np.atleast_1d(found), np.atleast_1d(reference), slack)
            return _Result(
                passed,
                f"Indices {'are' if passed else 'are not'} within {slack} places of the reference's",
            )
        (score, is_a_floor), limit = _SCORES[rule], self._setting(rule, name)
        value = score(found.astype(F64).ravel(), reference.astype(F64).ravel())
        passed = value >= limit if is_a_floor else value <= limit
        return _Result(
            passed, f"{rule} is {value:.6g}, and must be at {'least' if is_a_floor else 'most'} {limit:g}"
        )

    def _excess(self, name: str, found: Array, reference: Array) -> tuple[float, float] | None:
        """Of the elements, or the statistic, that are beyond both tolerances, as NaN is: the largest distance
        and the largest ratio."""
        atol, rtol, statistic = (self._setting(kind, name) for kind in ("atol", "rtol", "check_error_stat"))
        a, b = (
            np.atleast_1d(x).astype(
                np.result_type(x.dtype, np.float32) if is_float(x.dtype) else F64, copy=False
            )
            for x in (found, reference)
        )
        distance = np.abs(a - b)
        if self.infinities_are_equal:
            distance[a == b] = 0
        if distance.max() <= atol:
            return None
        ratio = distance / np.where(
            b == 0, np.finfo(float).eps if is_float(reference.dtype) else 0, np.abs(b)
        )
        if statistic != "elemwise":
            extra = [self._setting("error_quantile", name)] if statistic == "quantile" else []
            distance, ratio = (np.atleast_1d(getattr(np, statistic)(x, *extra)) for x in (distance, ratio))
        wrong = ~(distance <= atol) & ~(ratio <= rtol)
        if not wrong.any():
            return None
        return float(np.where(wrong, distance, 0).max()), float(np.where(wrong, ratio, 0).max())

    def _simple(self, name: str, found: Array, reference: Array) -> _Result:
        limits = f"(rel={self._setting('rtol', name)}, abs={self._setting('atol', name)})"
        if not (excess := self._excess(name, found, reference)):
            return _Result(True, f"Difference is within tolerance {limits}")
        if found.dtype == BOOL or not np.isfinite(excess[0]):
            return _Result(False, f"Difference exceeds tolerance {limits}")
        # Two digits that are enough.
        atol, rtol = (float(f"{1.05 * each:.2g}") for each in excess)
        needed = f"--atol {atol:g} or --rtol {rtol:g}"
        return _Result(False, f"Difference exceeds tolerance {limits}; it would need {needed}", atol)


def _in_order(found: Array, reference: Array, slack: int) -> bool:
    """Each index is within `slack` places of where the reference first has it. The last `slack` are excused."""
    length = found.shape[-1]
    for ours, theirs in zip(found.reshape(-1, length).tolist(), reference.reshape(-1, length).tolist()):
        first = {value: place for place, value in reversed(list(enumerate(theirs)))}
        for place, value in enumerate(ours[: max(length - slack, 0)]):
            if value != theirs[place] and abs(first.get(value, np.inf) - place) > slack:
                return False
    return True


def loss(algorithm: str, found: Array, reference: Array, atol: float, rtol: float) -> float:
    """trtexec's. It is NaN if either array has one."""
    a, b = found.astype(F64).ravel(), reference.astype(F64).ravel()
    if not a.size:
        return 0.0
    with np.errstate(all="ignore"):
        distance = np.where(a == b, 0, np.abs(a - b))
        losses: dict[str, Callable[[], Any]] = {
            "l0": lambda: np.mean(
                ~((a == b) | (distance <= atol + rtol * np.abs(b)) & np.isfinite(distance))
            ),
            "l1": distance.mean,
            "l2": lambda: np.mean(distance**2),
            "lInf": distance.max,
            "cos": lambda: 1 - _cosine(a, b),
        }
        return float(losses[algorithm]())
