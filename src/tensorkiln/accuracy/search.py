"""The one search loop: layers move up in some order until a judge is content."""

from __future__ import annotations

import bisect
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from tensorkiln.accuracy.journal import Journal
from tensorkiln.accuracy.judges import MARGIN, Metric, Outcome, Runner, VerdictJudge
from tensorkiln.accuracy.sensitivity import Levels, Move, Table, best_first, layer_errors, prefixes
from tensorkiln.runtime.engine import Engine

#: Each layer's sensitivity is measured on this many of the hardest samples.
_PROBES = 3


class Space(Protocol):
    """The mixes to choose from."""

    @property
    def types(self) -> Sequence[Sequence[str]]:
        """Of each option of each layer."""

    def simulated(self, levels: Levels) -> Runner:
        """Nearly an engine's answers, with no compiling."""

    def times(self, measured: bool) -> Table: ...


class Prefix(NamedTuple):
    """Polygraphy's order: the first or the last layers go to one type."""

    precision: str
    reverse: bool
    linear: bool


@dataclass(frozen=True)
class Strategy:
    """The judge is `check` if there is one, else `metric`, else the verdict. `latency` times each real engine."""

    metric: Metric | None = None
    check: Callable[[Engine], bool] | None = None
    prefix: Prefix | None = None
    measures_time: bool = False
    latency: Callable[[Engine], float] | None = None
    journal: Journal = field(default_factory=Journal)


class Point(NamedTuple):
    """A real engine that was tried."""

    levels: Levels
    outcome: Outcome
    seconds: float | None


class Search:
    """Every third sample is held back, to confirm the result. If that fails, they join the others."""

    def __init__(
        self, space: Space, build: Callable[[Levels], Engine], judge: VerdictJudge, strategy: Strategy
    ) -> None:
        self._build = build
        self._space, self._judge, self._strategy, self._remember = (
            space,
            judge,
            strategy,
            strategy.journal.remember,
        )
        numbers = range(len(judge.samples))
        self.held = [] if strategy.check else list(numbers[2::3])
        self._used = [number for number in numbers if number not in self.held]
        self.points: list[Point] = []
        self.confirmation: Outcome | None = None
        self._moves: list[Move] | None = None
        self._hardest = self._used

    def _after(self, count: int) -> Levels:
        start = dict.fromkeys(range(len(self._space.types)), 0)
        return tuple((start | dict(self.moves[:count] if count else ())).values())

    def _judged(self, levels: Levels, numbers: Sequence[int]) -> Outcome:
        def judged() -> Outcome:
            engine, check = self._build(levels), self._strategy.check
            outcome = self._judge(engine.run, numbers)
            return outcome._replace(strain=0.0 if check(engine) else 2.0) if check else outcome

        return Outcome(*self._remember(judged, "real", levels, numbers))

    def _real(self, levels: Levels) -> Outcome:
        timer = self._strategy.latency
        outcome = self._judged(levels, self._used)
        self._hardest = [n for _, n in sorted(zip(outcome.strains, self._used), reverse=True)][
            : self._judge.trials
        ]
        seconds = self._remember(lambda: timer(self._build(levels)), "latency", levels) if timer else None
        self.points = [
            *(point for point in self.points if point.levels != levels),
            Point(levels, outcome, seconds),
        ]
        return outcome

    def _predicted(self, count: int) -> Outcome:
        if self._strategy.check:
            return self._real(self._after(count))
        levels, numbers = self._after(count), self._hardest
        return Outcome(
            *self._remember(
                lambda: self._judge(self._space.simulated(levels), numbers), "simulated", levels, numbers
            )
        )

    def _errors(self) -> Table:
        probes = self._hardest[:_PROBES]

        def noise(levels: Levels) -> float:
            return float(
                self._remember(
                    lambda: self._judge.noise(self._space.simulated(levels), probes), "noise", levels, probes
                )
            )

        return layer_errors(self._space.types, noise)

    @property
    def moves(self) -> list[Move]:
        if self._moves is None and (prefix := self._strategy.prefix):
            self._moves = prefixes(self._space.types, prefix.precision, prefix.reverse)
        if self._moves is None:
            times = self._remember(lambda: self._space.times(self._strategy.measures_time), "times")
            self._moves = best_first(times, self._errors())
        return self._moves

    def _fewest(self, least: int, goal: float) -> int:
        counts = range(min(least, len(self.moves)), len(self.moves))
        if self._strategy.prefix and self._strategy.prefix.linear:
            return next((count for count in counts if self._predicted(count).strain <= goal), counts.stop)
        return counts.start + bisect.bisect_left(
            counts, True, key=lambda n: self._predicted(n).strain <= goal
        )

    def _optimism(self, count: int, real: Outcome) -> float:
        """The simulator leaves out that other readers share a narrow tensor, so it is held to a nearer goal."""
        usual = statistics.median(sorted(real.strains)[-len(self._hardest) :])
        if self._strategy.check or not 0 < usual < math.inf:
            return 1.0
        return min(max(statistics.median(self._predicted(count).strains) / usual, 0.5), 1.0)

    def _climb(self, taken: int) -> tuple[int, Outcome]:
        outcome, step = self._real(self._after(taken)), 1
        if outcome.strain <= MARGIN or all(len(each) == 1 for each in self._space.types):
            return taken, outcome
        # If not even the best will do, the aim is to come near it.
        best = self._predicted(len(self.moves)).strain
        if best > 1 and self._strategy.check:
            return len(self.moves), self._predicted(len(self.moves))
        aim = MARGIN if best <= 1 else 1.1 * best
        while outcome.strain > aim and taken < len(self.moves):
            taken = self._fewest(taken + step, aim * self._optimism(taken, outcome))
            outcome, step = self._real(self._after(taken)), 2 * step
        return taken, outcome

    def with_the_best(self) -> list[Point]:
        """The points, and one for the engine whose layers are all at their best."""
        top = tuple(len(each) - 1 for each in self._space.types)
        if all(point.levels != top for point in self.points):
            self._real(top)
        return self.points

    def run(self) -> tuple[Levels, Outcome]:
        """The fastest mix that was found to hold, or if none does, to come about as near as any."""
        if self._strategy.check and self._strategy.prefix and self.moves:
            # As in Polygraphy, the longest prefix is tried first. If that fails, no other engine need be built.
            outcome = self._real(last := self._after(len(self.moves)))
            if outcome.strain > 1:
                return last, outcome
        taken, outcome = self._climb(0)
        if self.held and outcome.strain <= 1:
            self.confirmation = self._judged(self._after(taken), self.held)
            if self.confirmation.strain > 1:
                self._used, self.held, self.confirmation = sorted(self._used + self.held), [], None
                taken, outcome = self._climb(taken)
        return self._after(taken), outcome
