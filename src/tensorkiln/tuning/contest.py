"""Choosing a tactic for each kernel: the fastest on this device that gives the evaluator's answer."""

from __future__ import annotations

import functools
import itertools
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tensorkiln.config import DEFAULT_LEVEL, Tuning
from tensorkiln.errors import Error
from tensorkiln.files import digest
from tensorkiln.ir import dims, sizing
from tensorkiln.ir.dims import Sizes
from tensorkiln.ir.signature import Requirement
from tensorkiln.ir.stage import Stage
from tensorkiln.runtime.plan import Pacing
from tensorkiln.schedule.kernels import Kernel
from tensorkiln.targets.base import Candidate, Target
from tensorkiln.tuning.cache import Cache
from tensorkiln.tuning.code import Compiled, Progress
from tensorkiln.tuning.records import Records
from tensorkiln.tuning.rehearsal import Rehearsal
from tensorkiln.tuning.trial import Trial


class _Effort(NamedTuple):
    """How many of a kernel's candidates are timed, in how many rounds; and how many are rehearsed, how often."""

    entrants: int | None
    rounds: int
    finalists: int
    passes: int


#: By optimization level.
_EFFORTS = (
    _Effort(1, 0, 1, 0),
    _Effort(2, 2, 1, 0),
    _Effort(4, 3, 2, 1),
    _Effort(None, 4, 7, 1),
    _Effort(None, 6, 12, 2),
    _Effort(None, 10, 32, 3),
)
#: A run is rehearsed if it has this many kernels, and they take at most this many seconds.
_REHEARSED, _LONGEST_REHEARSED = range(3, 1000), 5e-3
#: A kernel whose buffers have more elements than this is not timed, which bounds the memory of a build.
_LARGEST_TRIAL = 2**27
#: After each round, candidates this much slower than the best are dropped.
_HOPELESS = 1.25
#: One that is this much slower alone will not win in a rehearsal.
_OUTSIDER = 1.6

_log = logging.getLogger("tensorkiln")


@dataclass(frozen=True, eq=False)
class _Entry:
    """A kernel that is not `timed` takes the first of its candidates that compiles."""

    kernel: Kernel
    sizes: Sizes
    timed: bool
    #: Its candidates, with its taps and without.
    fields: dict[Stage, list[Candidate]]


class Tuner:
    def __init__(
        self,
        target: Target,
        progress: Progress,
        preset: Mapping[str, str] | None = None,
        tuning: Tuning | None = None,
    ) -> None:
        self.tuning = tuning or Tuning()
        self._effort = _EFFORTS[self.tuning.level]
        self._runs: list[tuple[list[Kernel], Sizes]] = []
        self.target, self.progress, self.device = target, progress, target.device
        self.toolchain, cache = target.toolchain, Cache()
        self.code, self._records = Compiled(target, cache, progress), Records(self.tuning, cache, self.device)
        self.driver = self.code.driver
        self._entries: dict[Stage, _Entry] = {}
        #: Digests of the tactics by those of their stages: the latest choices, and those that must be made again.
        self.chosen: dict[str, str] = {}
        self.preset = preset or {}

    def enter(self, kernels: Sequence[Kernel], requirements: Sequence[Requirement]) -> None:
        """Kernels are only ever run at sizes that meet their requirements, which keep their reads in bounds."""
        sizes = [dim for requirement in requirements for dim in (requirement.slack, *requirement.shown)]
        sizes += [
            dim for k in kernels for dim in (*(s.dim for s in k.stage.symbols), *(v.size for v in k.values))
        ]
        preferred = sizing.typical(dims.symbols_in(sizes))
        valid = sizing.valid_sizes(requirements, preferred)
        if valid is not None and self.device and self.target.name.startswith("cuda") and self._effort.passes:
            self._runs.append(([k for k in kernels if not k.aside and not k.stage.writes[0].static], valid))
        for kernel in kernels:
            stage = kernel.stage
            elements = sum(dims.resolve(buffer.size, valid or preferred) for buffer in stage.untapped.buffers)
            can_run = self.device is not None and valid is not None and elements <= _LARGEST_TRIAL
            timed = can_run and not stage.writes[0].static and not stage.scatters and not kernel.aside
            if stage not in self._entries or timed > self._entries[stage].timed:
                self._entries[stage] = _Entry(kernel, valid or preferred, timed, {})

    def choose(self, thorough: bool = True) -> dict[Stage, Candidate]:
        """A candidate for each kernel that was entered, with `code` for its launches.

        Unless it is `thorough`, a kernel that has never been timed takes its likeliest candidate.
        """
        entries, self._entries = self._entries, {}
        fields = {stage: self._field(stage, entry) for stage, entry in entries.items()}
        contested = {}
        for stage, entry in entries.items():
            if known := self._known(entry, fields[stage]):
                fields[stage] = [known]
            elif entry.timed and thorough and self.tuning.level:
                contested[stage] = self._field(stage.untapped, entry)[: self._effort.entrants]

        entrants = (contested.get(stage, field[:1]) for stage, field in fields.items())
        self.code.add(candidate for field in entrants for candidate in field)
        for done, (stage, field) in enumerate(contested.items()):
            self.progress("tuning kernels", done, len(contested))
            entry = entries[stage]
            if (key := self._key(entry)) not in self._records.fresh:
                fitting = list(filter(self.code.covers, field)) or [
                    self._first_that_fits(self._field(stage.untapped, entry), entry.kernel)
                ]
                self._records.put(key, self._contest(entry, fitting))
            fields[stage] = [self._known(entry, fields[stage]) or fields[stage][0]]
        self.code.add(field[0] for field in fields.values())
        chosen = {s: self._first_that_fits(field, entries[s].kernel) for s, field in fields.items()}
        runs, self._runs = self._runs, []
        for kernels, sizes in runs if thorough else ():
            chosen |= self._rehearsed(kernels, sizes, entries, chosen)
        self.chosen = {
            digest(s.untapped): _named(c) for s, c in chosen.items() if entries[s].timed or not self.device
        }
        return chosen

    def _rehearsed(
        self,
        kernels: Sequence[Kernel],
        sizes: Sizes,
        entries: Mapping[Stage, _Entry],
        winners: Mapping[Stage, Candidate],
    ) -> dict[Stage, Candidate]:
        """Changes to the winners of a run's kernels. Taps have no part in that."""
        keys = [self._key(entries[k.stage]) for k in kernels]
        times = {k.stage: (self._records.get(key) or {}).get("times", {}) for k, key in zip(kernels, keys)}
        alone = sum(min(times[k.stage].values(), default=0) for k in kernels)
        if len(kernels) not in _REHEARSED or alone > _LONGEST_REHEARSED:
            return {}
        key = digest("rehearsal", keys)
        if not self._records.get(key) and not self.preset:
            finalists = {s: self._finalists(entries[s], winners[s], times[s]) for s in times}
            roles = self._rehearse(kernels, sizes, {entries[s]: field for s, field in finalists.items()})
            self._records.put(key, {"winner": "", "times": {}, "roles": roles})
        changes, roles = {}, (self._records.get(key) or {}).get("roles", {})
        for stage in times if roles else ():
            name, pacing = roles.get(digest(stage.untapped), ("", ()))
            field = [winners[stage], *([] if self.preset else self._field(stage, entries[stage]))]
            if found := next((each for each in field if _named(each) == name), None):
                paced = itertools.starmap(Pacing, pacing)
                changes[stage] = tuple(
                    x if x.static else replace(x, pacing=next(paced, x.pacing)) for x in found
                )
        self.code.add(changes.values())
        return {stage: candidate for stage, candidate in changes.items() if self.code.covers(candidate)}

    def _rehearse(
        self, kernels: Sequence[Kernel], sizes: Sizes, fields: Mapping[_Entry, Sequence[Candidate]]
    ) -> dict[str, Any]:
        """By the digest of each stage: the name of its best finalist, and the pacing of that one's launches."""
        self.progress("tuning the whole graph", 0, 1)
        self.code.add(candidate for field in fields.values() for candidate in field)
        entries = {entry.kernel.stage.untapped: entry for entry in fields}
        finalists = {stage: fields[entry] for stage, entry in entries.items()}

        @functools.cache
        def is_right(stage: Stage, number: int) -> bool:
            return not number or self._is_right(entries[stage], finalists[stage][number])

        untapped = [replace(kernel, stage=kernel.stage.untapped) for kernel in kernels]
        rehearsal = Rehearsal(untapped, finalists, self.code, self.target.name, sizes)
        return {
            digest(stage): [_named(finalists[stage][number]), list(map(list, pacing))]
            for stage, (number, pacing) in rehearsal.best(self._effort.passes, is_right).items()
        }

    def _finalists(self, entry: _Entry, winner: Candidate, times: Mapping[str, float]) -> list[Candidate]:
        """Without taps. The winner comes first."""
        field = self._field(entry.kernel.stage.untapped, entry)
        first = next(each for each in field if _named(each) == _named(winner))
        limit = _OUTSIDER * min(times.values(), default=0)
        others = [
            each for each in field if each is not first and times.get(_described(each), math.inf) < limit
        ]
        return [first, *sorted(others, key=lambda each: times[_described(each)])][: self._effort.finalists]

    def _is_right(self, entry: _Entry, candidate: Candidate) -> bool:
        trial = Trial(entry.kernel.stage.untapped, entry.sizes)
        context = trial.load(candidate, self.code, self.target.name, self.driver)
        return trial.is_right(context.run(0, trial.inputs, entry.sizes))

    def _field(self, stage: Stage, entry: _Entry) -> list[Candidate]:
        if stage not in entry.fields:
            entry.fields[stage] = self._within_the_cap(stage, entry)
        return entry.fields[stage]

    def _within_the_cap(self, stage: Stage, entry: _Entry) -> list[Candidate]:
        field, cap = (
            self.target.candidates(stage, entry.sizes, self.tuning.level > DEFAULT_LEVEL),
            self.tuning.workspace,
        )
        if cap is None:
            return field
        needs = [_workspace(candidate, entry.sizes) for candidate in field]
        if min(needs) > cap:
            _log.warning(
                "%s needs %d bytes of workspace, which is above the cap", _nodes(entry.kernel), min(needs)
            )
        return [candidate for candidate, need in zip(field, needs) if need <= max(cap, min(needs))]

    def _known(self, entry: _Entry, field: Sequence[Candidate]) -> Candidate | None:
        """The candidate that was preset, or that won an earlier contest."""
        stage = entry.kernel.stage
        if wanted := self.preset and self.preset.get(digest(stage.untapped)):
            for candidate in self.target.candidates(stage, entry.sizes, True):
                if _named(candidate) == wanted:
                    return candidate
        if not entry.timed or not (record := self._records.get(key := self._key(entry))):
            return None
        if _log.isEnabledFor(logging.DEBUG):
            for tactic, seconds in sorted(record["times"].items(), key=lambda pair: pair[1]):
                source = "" if key in self._records.fresh else ", in an earlier build"
                _log.debug(
                    "tactic for %s: %s took %.1f us%s", _nodes(entry.kernel), tactic, 1e6 * seconds, source
                )
        return next((each for each in field if _named(each) == record["winner"]), None)

    def _key(self, entry: _Entry) -> str:
        stage, effort = entry.kernel.stage.untapped, (self.tuning.level, self.tuning.workspace)
        return digest(
            "contest",
            self.toolchain,
            self.device,
            effort,
            stage,
            [entry.sizes[s.name] for s in stage.symbols],
        )

    def _first_that_fits(self, field: Sequence[Candidate], kernel: Kernel) -> Candidate:
        for candidate in field:
            self.code.add([candidate])
            if self.code.covers(candidate):
                return candidate
        raise _failure(kernel, f"fits {self.target.name}")

    def _contest(self, entry: _Entry, field: Sequence[Candidate]) -> dict[str, Any]:
        trial = Trial(entry.kernel.stage.untapped, entry.sizes)
        contexts = [trial.load(candidate, self.code, self.target.name, self.driver) for candidate in field]
        best = [float("inf")] * len(field)
        # Rounds alternate between the candidates, so that a busy moment does not decide.
        for turn in range(self._effort.rounds):
            running = [i for i, seconds in enumerate(best) if seconds <= _HOPELESS * min(best)]
            for i in running if len(running) > 1 or not turn else ():
                best[i] = min(best[i], contexts[i].pace(0, trial.inputs, entry.sizes))
        for i in sorted(range(len(field)), key=best.__getitem__):
            if trial.is_right(contexts[i].run(0, trial.inputs, entry.sizes)):
                return {"winner": _named(field[i]), "times": dict(zip(map(_described, field), best))}
        raise _failure(entry.kernel, "gave the right answer")


def _named(candidate: Candidate) -> str:
    return digest(*((x.stage.untapped, x.tactic) for x in candidate if x.stage.untapped.stores))


def _described(candidate: Candidate) -> str:
    launches = (launch for launch in candidate if not launch.static)
    return " then ".join(
        f"{x.tactic!r} x {len(x.stage.untapped.stores)} stores".removesuffix(" x 1 stores") for x in launches
    )


def _workspace(candidate: Candidate, sizes: Sizes) -> int:
    own = {b for launch in candidate for b in launch.stage.writes if b.slot < 0 and not b.static}
    return sum(dims.resolve(buffer.size, sizes) * buffer.dtype.itemsize for buffer in own)


def _nodes(kernel: Kernel) -> str:
    return ", ".join(f"'{origin.name}' ({origin.op_type})" for origin in kernel.origins[:5]) or "a copy"


def _failure(kernel: Kernel, what: str) -> Error:
    return Error(
        f"no tactic for the kernel of {_nodes(kernel)} {what}\nThis is a fault in tensorkiln: please report it."
    )
