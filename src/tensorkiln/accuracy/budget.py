"""Holding a build to its error budget, by moving the most sensitive layers to higher precision."""

from __future__ import annotations

import bisect
import math
import random
import statistics
from collections import defaultdict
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
#: For each layer, which of its options it takes. The first is the fastest.
Levels = tuple[int, ...]

#: The share of the budget that the sample data may use. The rest is left for inputs that it does not show.
MARGIN = 0.85
_MOST_SAMPLES = 16
_MOST_BYTES = 2**28
#: Each layer's sensitivity is measured on this many samples, and each mix is tried on this many.
_PROBES, _TRIALS = 3, 6


@dataclass
class Sample:
    """Unless it is `exact`, the truth is the FP32 engine's."""

    feeds: Feeds
    truth: dict[str, Truth]
    exact: bool = False


class Reservoir:
    """An even sample, of bounded size, from a stream of unknown length."""

    def __init__(self) -> None:
        self.samples: list[Sample] = []
        self.offered, self._random = 0, random.Random(0)

    def offer(self, feeds: Feeds, truth: dict[str, Truth]) -> None:
        self.offered += 1
        nbytes = sum(x.nbytes for x in feeds.values()) + sum(
            t.oracle.nbytes + t.own.nbytes for t in truth.values()
        )
        room = min(max(_MOST_BYTES // max(nbytes, 1), 1), _MOST_SAMPLES)
        place = len(self.samples) if len(self.samples) < room else self._random.randrange(self.offered)
        if place < room:
            # The caller may fill the same arrays again for its next sample.
            self.samples[place : place + 1] = [
                Sample({name: np.array(x) for name, x in feeds.items()}, truth)
            ]


class Outcome(NamedTuple):
    """`strain` is at most 1 if the verdict passes. `error` is that of the worst float output. `usual` is the
    median strain of the samples that mixes are tried on."""

    strain: float
    error: float
    usual: float


class Judge:
    """The verdict's measure, on the samples that were kept."""

    def __init__(self, graph: Graph, samples: list[Sample], max_error: float) -> None:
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

    def __call__(self, run: Runner, count: int | None = None) -> Outcome:
        """After all the samples have been judged, the hardest come first."""
        judged = [self._judged(run, sample) for sample in self.samples[:count]]
        strains = [max((j.strain for j in each), default=0.0) for each in judged]
        if count is None:
            self.samples = [self.samples[n] for n in np.argsort(strains, kind="stable")[::-1]]
        error = max((j.error for each in judged for j in each if j.limit), default=0.0)
        return Outcome(max(strains), error, statistics.median(sorted(strains)[-_TRIALS:]))

    def noise(self, run: Runner) -> float:
        """A smooth measure, to which the errors of different layers roughly add up."""
        total = 0.0
        for sample in self.samples[:_PROBES]:
            try:
                found = run(sample.feeds)
            except Error:
                return math.inf
            for name, truth in sample.truth.items():
                result = judge(name, found[name], truth, self._max_error)
                is_smooth = is_float(truth.own.dtype) and result.error < math.inf
                total += min(result.strain, 1e6) ** 2 if is_smooth else min(result.error, 1.0)
        return total


class Option(NamedTuple):
    """Options of one `kind` are not measured layer by layer, since their errors are small and alike."""

    time: float
    kind: str | None


def _errors(options: Sequence[Sequence[Option]], noise: Callable[[Levels], float]) -> list[list[float]]:
    """What each option of each layer adds to the noise, when all the other layers are at their best."""
    top = tuple(len(each) - 1 for each in options)
    floor, errors = noise(top), [[0.0] * len(each) for each in options]
    alike: dict[str, dict[int, int]] = defaultdict(dict)
    for layer, each in enumerate(options):
        for level, option in enumerate(each[:-1]):
            if option.kind and level:
                alike[option.kind][layer] = level
            else:
                errors[layer][level] = min(
                    max(noise((*top[:layer], level, *top[layer + 1 :])) - floor, 0.0), 1e30
                )
    # A layer is taken to be as sensitive there as one level down, so one measurement serves them all.
    for levels in alike.values():
        together = min(
            max(noise(tuple(levels.get(layer, last) for layer, last in enumerate(top))) - floor, 0), 1e30
        )
        below = sum(errors[layer][level - 1] for layer, level in levels.items()) or 1.0
        for layer, level in levels.items():
            errors[layer][level] = errors[layer][level - 1] * together / below
    return errors


def ranked_moves(
    options: Sequence[Sequence[Option]], errors: Sequence[Sequence[float]]
) -> list[tuple[int, int]]:
    """(layer, level): first the steps up that remove the most error for their time."""
    moves = []
    for layer, (each, error) in enumerate(zip(options, errors)):
        level, worth = 0, math.inf
        while level < len(each) - 1:
            now = each[level].time
            steps = (
                ((error[level] - error[to]) / max(each[to].time - now, 1e-3 * now, 1e-30), -to)
                for to in range(level + 1, len(each))
            )
            best, lower = max(steps)
            level, worth = -lower, min(worth, best)
            moves.append((-worth, level, layer))
    return [(layer, level) for _, level, layer in sorted(moves)]


def hold_budget(
    options: Sequence[Sequence[Option]],
    build: Callable[[Levels], Runner],
    simulator: Callable[[], Callable[[Levels], Runner]],
    judge: Judge,
) -> tuple[Levels, Outcome]:
    """The fastest mix that was found to hold, or if none does, to come about as near as any.

    `build` makes the real engine. The `simulator` is cheap to switch, and is made only if the first try fails.
    """
    fastest = (0,) * len(options)
    outcome = judge(build(fastest))
    if outcome.strain <= MARGIN or all(len(each) == 1 for each in options):
        return fastest, outcome
    simulate = simulator()
    moves = ranked_moves(options, _errors(options, lambda levels: judge.noise(simulate(levels))))

    def after(count: int) -> Levels:
        return tuple((dict.fromkeys(range(len(options)), 0) | dict(moves[:count])).values())

    def predicted(count: int) -> Outcome:
        return judge(simulate(after(count)), _TRIALS)

    def fewest(goal: float, least: int) -> int:
        counts = range(min(least, len(moves)), len(moves))
        return counts.start + bisect.bisect_left(
            counts, True, key=lambda count: predicted(count).strain <= goal
        )

    best = predicted(len(moves)).strain
    aim, taken, step = MARGIN if best <= 1 else 1.1 * best, 0, 1
    while outcome.strain > aim and taken < len(moves):
        # The simulator leaves out that other readers share a narrow tensor, so it is held to a nearer goal.
        optimism = predicted(taken).usual / outcome.usual if 0 < outcome.usual < math.inf else 1.0
        taken = fewest(aim * min(max(optimism, 0.5), 1.0), taken + step)
        outcome, step = judge(build(after(taken))), 2 * step
    return after(taken), outcome
