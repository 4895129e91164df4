"""Separating the error that each node makes from the error that it inherits.

The oracle runs the model, but at every tensor that the runner gave, it compares and then goes on from the
runner's values. So each difference is made by the nodes since the last such tensors, and by nothing before.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tensorkiln.accuracy.measure import MASK_SIZE, Truth, judge, relative_error
from tensorkiln.blame.observed import Observed, span
from tensorkiln.blame.pairing import Pairing
from tensorkiln.errors import Error
from tensorkiln.ir import dims
from tensorkiln.ir import primitives as p
from tensorkiln.ir.evaluate import Adjust, evaluate_values
from tensorkiln.ir.graph import Graph, Value, ancestry
from tensorkiln.ir.narrow import BF16
from tensorkiln.ir.reference import Evaluation, oracle_types
from tensorkiln.ir.types import F16, F32, F64, Array, is_float

#: Rounding explains this many units of error.
UNITS_EXPLAINED = 4
#: The most suspects that are kept, with their arrays.
_MOST_SUSPECTS = 8
#: The share of integers that ties may change.
_TIES = 1e-3
_HISTOGRAM_SAMPLE = 8192


def difference(found: Array, expected: Array) -> float:
    """The relative error, without the elements that are not finite by right, and without masks."""
    if found.shape != expected.shape or not expected.size or not is_float(expected.dtype):
        return relative_error(found, expected)
    with np.errstate(all="ignore"):
        # Widened, so that an overflow in the model's own narrow type counts.
        found, sizes = found if found.dtype in (F32, F64) else found.astype(F64), np.abs(expected)
        sample = sizes.flat[:: sizes.size // 256 | 1]
        usual = np.quantile(sample[sample > 0], 0.1) if (sample > 0).any() else 1.0
        if not (peak := sizes.max()) < max(1e4 * usual, MASK_SIZE):
            # A mask of huge numbers that both have would drown the rest.
            counts = np.isfinite(sizes) & (
                (sizes < max(1e4 * usual, MASK_SIZE)) | ~(np.abs(found - expected) < 1e-3 * sizes)
            )
            if (sizes[counts] > 0).any() or not np.isfinite(peak):
                found, expected = found[counts], expected[counts]
        error = np.subtract(found, expected, dtype=F64).ravel()
        ratio = math.sqrt((error @ error) / (float(np.vdot(expected, expected)) or max(error.size, 1)))
    return ratio if math.isfinite(ratio) else relative_error(found, expected)


def _histogram(found: Array, exact: Array) -> dict[str, list[float]]:
    """Of an even sample of the finite elements of each."""
    samples = [x.flat[:: x.size // _HISTOGRAM_SAMPLE | 1].astype(F64) for x in (found, exact)]
    samples = [x[np.abs(x) < 1e30] for x in samples]
    low, high = (pick([pick(x, initial=0) for x in samples]) for pick in (np.min, np.max))
    edges = np.linspace(low, max(high, low + 1e-30), 49)
    found_counts, exact_counts = (np.histogram(x, edges)[0].tolist() for x in samples)
    centres = [float(f"{x:.4g}") for x in (edges[1:] + edges[:-1]) / 2]
    return {"centres": centres, "found": found_counts, "oracle": exact_counts}


@dataclass
class Row:
    """One tensor, under the true model's name and under `theirs`. `total` is its error with all that it inherits."""

    name: str
    theirs: str
    made: float = 0.0
    total: float = 0.0
    explained: float = 0.0
    histogram: Mapping[str, list[float]] | None = None


@dataclass
class Suspect:
    """`given` holds what the runner had for the tensors that this one is made from."""

    row: Row
    value: Value
    trip: int
    found: Array
    expected: Array
    given: dict[Value, Array] | None

    @property
    def excess(self) -> float:
        return self.row.made / self.row.explained


class Trace:
    """`graph` is the truth, unoptimised. `first_nan` is the tensor where the truth itself stops being finite.

    `left_out` names the tensors that err beyond rounding, but less than all the `suspects`.
    """

    def __init__(
        self, graph: Graph, feeds: Mapping[str, Array], observed: Observed, pairing: Pairing
    ) -> None:
        self.graph, self.feeds, self.observed, self.pairing = graph, feeds, observed, pairing
        self.rows: dict[str, Row] = {}
        self.suspects: list[Suspect] = []
        self.left_out: set[str] = set()
        self._firsts: dict[str, str] = {}
        self._names: dict[Value, list[str]] = defaultdict(list)
        for name, value in graph.named:
            # Where there are several pieces, each makes its own views, so those cannot be counted.
            is_repeated = graph.steps and isinstance(value.op, p.View)
            if name in graph.outline.producers and not value.static and not is_repeated:
                self._names[value].append(name)
        self._dtype_of, self._trips = oracle_types(graph), Counter[Value]()
        self._latest = {value: feeds[name] for name, value in graph.inputs.items()}
        self._sizes = graph.signature.bind([feeds[name].shape for name in graph.inputs])
        self._spoilt: set[str] = set()
        Evaluation(graph, feeds, oracle=True, adjust=self._follow)
        self._trips.clear()
        Evaluation(graph, feeds, oracle=True, adjust=self._measure)
        self.first_nan = self._firsts.get("nan") or self._firsts.get("inf")

    def _theirs(self, row: Row, trip: int) -> Array | None:
        arrays = self.observed.tensors[row.theirs]
        return arrays[trip] if trip < len(arrays) else None

    def _measure(self, value: Value, exact: Array) -> Array:
        trip, self._trips[value] = self._trips[value], self._trips[value] + 1
        for name in self._names.get(value, ()):
            if (row := self.rows.get(name)) and (found := self._theirs(row, trip)) is not None:
                row.total = max(row.total, difference(found, exact))
                row.histogram = row.histogram or _histogram(found, exact)
            if is_float(exact.dtype) and exact.size and not (peak := exact.max()) < np.inf:
                self._firsts.setdefault("nan" if np.isnan(peak) else "inf", name)
        return exact

    def _follow(self, value: Value, expected: Array) -> Array:
        trip, self._trips[value] = self._trips[value], self._trips[value] + 1
        self._latest.pop(value, None)
        for name in self._names.get(value, ()):
            if (theirs := self.pairing.find(name, expected)) is None:
                continue
            row = self.rows.setdefault(name, Row(name, theirs))
            if (found := self._theirs(row, trip)) is None:
                continue
            is_spoilt = not self._spoilt.isdisjoint(span(self.graph.outline, name, self.rows)[1])
            if not is_spoilt:
                self._compare(row, value, trip, found, expected)
            if found.shape != expected.shape or (
                is_float(found.dtype) and found.size and not found.max() < np.inf
            ):
                self._spoilt.add(name)
            if found.shape == expected.shape:
                # A node that changes nothing gives the value another name, which goes on from this one too.
                with np.errstate(all="ignore"):
                    self._latest[value], expected = found, found.astype(expected.dtype)
        return expected

    def _compare(self, row: Row, value: Value, trip: int, found: Array, expected: Array) -> None:
        made, unit = difference(found, expected), self.observed.unit(row.theirs)
        explained = UNITS_EXPLAINED * unit if is_float(expected.dtype) else max(UNITS_EXPLAINED * unit, _TIES)
        given = self._sources(value) if made > unit else None
        if given and explained < made < np.inf:
            # Rounding is magnified where terms cancel, or where a function is steep.
            shaken = self._shaken(value, given, unit)
            explained = max(explained, min(UNITS_EXPLAINED * difference(shaken, expected), 1.0))
        if not row.explained or made / explained > row.made / row.explained:
            row.made, row.explained = made, explained
            # Clipping is worth naming even where it stays within what 8 bits could explain.
            if made > min(explained, 0.03):
                kept = (
                    expected.astype(F32)
                    if np.abs(expected).max(initial=0) < 1e38 and expected.dtype == F64
                    else expected
                )
                others = [suspect for suspect in self.suspects if suspect.row is not row]
                ranked = sorted(
                    [*others, Suspect(row, value, trip, found, kept, given)], key=lambda s: -s.excess
                )
                self.suspects = ranked[:_MOST_SUSPECTS]
                self.left_out.discard(row.name)
                self.left_out.update(s.row.name for s in ranked[_MOST_SUSPECTS:] if s.excess > 1)

    def _shaken(self, value: Value, given: Mapping[Value, Array], unit: float) -> Array:
        """With noise in the operands, and wherever the model rounds a constant, which no tap shows."""
        rng = np.random.default_rng(0)

        def noisy(x: Array) -> Array:
            return x * (1 + unit * rng.standard_normal(x.shape, F32)) if is_float(x.dtype) else x

        def rounded(v: Value, x: Array) -> Array:
            return noisy(x) if v.static and v.fn == "cast" and v.dtype in (F16, BF16) else x

        return self.local(value, {v: noisy(x) for v, x in given.items()}, rounded)

    def _sources(self, value: Value) -> dict[Value, Array] | None:
        """None if it cannot be computed by itself, as when it reads what a loop carries."""
        inside = [*ancestry(value.inputs, known=self._latest), value]
        is_open = any(isinstance(x.op, p.Received) for x in inside)
        symbols = {s.name for x in inside for s in dims.symbols_in([*x.shape, *p.positions(x.op)])}
        if is_open or not symbols <= self._sizes.keys():
            return None
        return {x: self._latest[x] for y in inside for x in y.inputs if x in self._latest}

    def local(self, value: Value, given: Mapping[Value, Array], adjust: Adjust | None = None) -> Array:
        """What the oracle makes of these operands."""
        return evaluate_values([value], given, self._sizes, self._dtype_of, adjust)[0]

    def effect(self, suspect: Suspect, clean: Mapping[str, Array]) -> float:
        """The error of the outputs, if this suspect's were the only one. `clean` is what they are without it."""
        if not math.isfinite(suspect.row.made):
            return math.inf
        trips = itertools.count()

        def spoil(value: Value, x: Array) -> Array:
            if value is not suspect.value or next(trips) != suspect.trip or x.shape != suspect.found.shape:
                return x
            with np.errstate(all="ignore"):
                error = np.nan_to_num(suspect.found - suspect.expected) if is_float(x.dtype) else None
                return np.asarray(suspect.found if error is None else x + error).astype(x.dtype)

        try:
            spoilt = Evaluation(self.graph, self.feeds, adjust=spoil).outputs
        except Error:
            return math.inf
        return max(judge(name, y, Truth(clean[name], clean[name]), 1.0).strain for name, y in spoilt.items())
