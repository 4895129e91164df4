"""What a precision search holds its engines to, and the samples that it does so on."""

from __future__ import annotations

import math
import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorkiln.accuracy.measure import Judgement, Truth, judge
from tensorkiln.accuracy.truth import truths
from tensorkiln.errors import Error
from tensorkiln.ir.graph import Graph
from tensorkiln.ir.types import Array, is_float

Feeds = Mapping[str, Array]
Runner = Callable[[Feeds], Mapping[str, Array]]
#: From one sample's outputs, and those in FP32, to an error.
Metric = Callable[[Mapping[str, Array], Mapping[str, Array]], float]

#: The share of the budget that the sample data may use. The rest is left for inputs that it does not show.
MARGIN = 0.85
_MOST_BYTES = 2**28


@dataclass
class Sample:
    """Unless it is `exact`, the truth is the FP32 engine's."""

    feeds: Feeds
    truth: dict[str, Truth]
    exact: bool = False

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.feeds.values()) + sum(
            t.oracle.nbytes + t.own.nbytes for t in self.truth.values()
        )


class Reservoir:
    """An even sample, of bounded size, from a stream of unknown length."""

    def __init__(self, room: int) -> None:
        self.samples: list[Sample] = []
        self.offered, self._room, self._random = 0, room, random.Random(0)

    def offer(self, feeds: Feeds, truth: Callable[[], dict[str, Truth]]) -> None:
        self.offered += 1
        place = len(self.samples) if len(self.samples) < self._room else self._random.randrange(self.offered)
        if place < self._room:
            # The caller may fill the same arrays again for its next sample.
            sample = Sample({name: np.array(x) for name, x in feeds.items()}, truth())
            self.samples[place : place + 1] = [sample]
            self._room = min(self._room, max(_MOST_BYTES // max(sample.nbytes, 1), len(self.samples)))


class Outcome(NamedTuple):
    """`strain` is the error over its limit, so at most 1 for a pass. `strains` has one for each sample."""

    strain: float
    error: float
    strains: Sequence[float] = ()


class VerdictJudge:
    """Holds every sample to the verdict's measure, so its hardest few stand for them all."""

    trials: int | None = 6

    def __init__(self, graph: Graph, samples: Sequence[Sample], max_error: float) -> None:
        self._graph, self.samples, self._max_error = graph, samples, max_error

    def _judged(self, run: Runner, sample: Sample) -> list[Judgement]:
        try:
            found = run(sample.feeds)
        except Error as error:
            return [Judgement("", math.inf, self._max_error, False, str(error), math.inf)]

        def against_truth() -> list[Judgement]:
            return [
                judge(name, found[name], sample.truth[name], self._max_error) for name in self._graph.outputs
            ]

        # Only the oracle can tell a nearly dead part of an output, which is excused, from a small one.
        first = against_truth()
        if sample.exact or not any(
            j.is_about_a_part and j.strain > MARGIN >= j.error / (j.limit or 1) for j in first
        ):
            return first
        sample.truth, sample.exact = sample.truth | truths(self._graph, sample.feeds), True
        return against_truth()

    def __call__(self, run: Runner, numbers: Sequence[int]) -> Outcome:
        judged = [self._judged(run, self.samples[number]) for number in numbers]
        strains = [float(max((j.strain for j in each), default=0)) for each in judged]
        # The error of a decided output is not one that the budget limits, so it is given only for want of another.
        outputs = [j for each in judged for j in each]
        errors = [j.error for j in outputs if j.limit] or [j.error for j in outputs]
        return Outcome(max(strains), max(errors, default=0.0), strains)

    def noise(self, run: Runner, numbers: Sequence[int]) -> float:
        """A smooth measure, to which the errors of different layers roughly add up."""
        total = 0.0
        for sample in (self.samples[number] for number in numbers):
            try:
                found = run(sample.feeds)
            except Error:
                return 1e30
            for name, truth in sample.truth.items():
                result = judge(name, found[name], truth, self._max_error or 1e-6)
                is_smooth = is_float(truth.own.dtype) and found[name].shape == truth.own.shape
                total += min(result.strain, 1e9) ** 2 if is_smooth else min(result.error, 1.0)
        return float(total)


class MetricJudge(VerdictJudge):
    """Holds the mean of the user's metric to the budget."""

    trials = None

    def __init__(self, graph: Graph, samples: Sequence[Sample], max_error: float, metric: Metric) -> None:
        super().__init__(graph, samples, max_error)
        self._metric = metric

    def _error(self, run: Runner, sample: Sample) -> float:
        try:
            found = run(sample.feeds)
        except Error:
            return math.inf
        names = self._graph.outputs
        try:
            error = float(self._metric({n: found[n] for n in names}, {n: sample.truth[n].own for n in names}))
        except Exception as problem:  # It is the user's code.
            raise Error(f"the metric failed: {type(problem).__name__}: {problem}") from problem
        return math.inf if math.isnan(error) else error

    def __call__(self, run: Runner, numbers: Sequence[int]) -> Outcome:
        errors = [self._error(run, self.samples[number]) for number in numbers]
        limit, mean = max(self._max_error, 1e-30), statistics.fmean(errors)
        return Outcome(mean / limit, mean, [error / limit for error in errors])


def top1_disagreement(found: Mapping[str, Array], expected: Mapping[str, Array]) -> float:
    """The share of the first output's rows whose largest element is another one."""
    ours, theirs = next(iter(found.values())), next(iter(expected.values()))
    return float(np.mean((ours.argmax(-1) != theirs.argmax(-1)) | np.isnan(ours).any(-1)))
