"""Choosing a tactic for each kernel: the fastest on this device that gives the evaluator's answer."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from tensorkiln.config import DEFAULT_LEVEL, Tuning
from tensorkiln.errors import Error
from tensorkiln.ir import dims, sizing
from tensorkiln.ir.dims import Sizes
from tensorkiln.ir.signature import Requirement
from tensorkiln.ir.stage import Stage
from tensorkiln.runtime.plan import Code
from tensorkiln.schedule.kernels import Kernel
from tensorkiln.targets.base import Candidate, Launch, Target, digest
from tensorkiln.tuning.cache import Cache
from tensorkiln.tuning.rehearsal import Rehearsal
from tensorkiln.tuning.trial import Trial

#: Called with the name of a phase of the build, how much of it is done, and how much there is.
Progress = Callable[[str, int, int], None]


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
    _Effort(None, 4, 5, 1),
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


@dataclass(frozen=True)
class _Entry:
    """A kernel that is not `timed` takes the first of its candidates that compiles."""

    kernel: Kernel
    sizes: Sizes
    timed: bool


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
        self.toolchain, self.cache = target.toolchain, Cache()
        self.code: dict[str, Code] = {}
        self.driver = self._cached_code("driver") or self._keep_code("driver", target.driver())
        self._entries: dict[Stage, _Entry] = {}
        #: Digests of the tactics by those of their stages: the latest choices, and those that must be made again.
        self.chosen: dict[str, str] = {}
        self.preset = preset or {}
        #: The keys of the contests that this tuner has run.
        self._held: set[str] = set()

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
                self._entries[stage] = _Entry(kernel, valid or preferred, timed)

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
        self._compile(launch for field in entrants for candidate in field for launch in candidate)
        for done, (stage, field) in enumerate(contested.items()):
            self.progress("tuning kernels", done, len(contested))
            entry = entries[stage]
            if (key := self._key(entry)) not in self._held:
                fitting = list(filter(self._fits, field)) or [
                    self._first_that_fits(self._field(stage.untapped, entry), entry.kernel)
                ]
                self._record(key, self._contest(entry, fitting))
            fields[stage] = [self._known(entry, fields[stage]) or fields[stage][0]]
        self._compile(launch for field in fields.values() for launch in field[0])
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
        contests = self.tuning.timings.contests
        own = {k.stage: contests.get(self._key(entries[k.stage]), {"times": {}}) for k in kernels}
        alone = sum(min(own[k.stage]["times"].values(), default=0) for k in kernels)
        if len(kernels) not in _REHEARSED or alone > _LONGEST_REHEARSED:
            return {}
        key = digest("rehearsal", [self._key(entries[k.stage]) for k in kernels])
        if not self._recalled(key) and not self.preset:
            self.progress("tuning the whole graph", 0, 1)
            plain = {
                stage: self._finalists(entries[stage], winners[stage], own[stage]["times"]) for stage in own
            }
            self._compile(launch for field in plain.values() for candidate in field for launch in candidate)
            finalists = {stage.untapped: field for stage, field in plain.items()}
            by_plain = {stage.untapped: entries[stage] for stage in own}

            @functools.cache
            def is_right(stage: Stage, number: int) -> bool:
                return not number or self._is_right(by_plain[stage], finalists[stage][number])

            untapped = [replace(kernel, stage=kernel.stage.untapped) for kernel in kernels]
            cast = Rehearsal(untapped, finalists, self.code, self.target.name, sizes).best(
                self._effort.passes, is_right
            )
            roles = {
                digest(s): [_named(finalists[s][number]), list(map(int, pacing))]
                for s, (number, pacing) in cast.items()
            }
            self._record(key, {"winner": "", "times": {}, "roles": roles})
        changes = {}
        for stage in own if key in contests else ():
            name, pacing = contests[key].get("roles", {}).get(digest(stage.untapped), ("", ()))
            field = [winners[stage], *([] if self.preset else self._field(stage, entries[stage]))]
            if found := next((each for each in field if _named(each) == name), None):
                paced = iter(pacing)
                changes[stage] = tuple(
                    x if x.static else replace(x, pacing=next(paced, x.pacing)) for x in found
                )
        self._compile(launch for candidate in changes.values() for launch in candidate)
        return {stage: candidate for stage, candidate in changes.items() if self._fits(candidate)}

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

    def _recalled(self, key: str) -> bool:
        contests = self.tuning.timings.contests
        if key not in contests and self.tuning.uses_cache and (kept := self.cache.get(key)):
            contests[key] = kept[0]
        return key in contests

    def _record(self, key: str, result: Mapping[str, Any]) -> None:
        self.tuning.timings.contests[key] = {"device": self.device, **result}
        self.cache.put(key, self.tuning.timings.contests[key])
        self._held.add(key)

    def _field(self, stage: Stage, entry: _Entry) -> list[Candidate]:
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
        stage, contests = entry.kernel.stage, self.tuning.timings.contests
        if wanted := self.preset and self.preset.get(digest(stage.untapped)):
            for candidate in self.target.candidates(stage, entry.sizes, True):
                if _named(candidate) == wanted:
                    return candidate
        if not entry.timed or not self._recalled(key := self._key(entry)):
            return None
        if _log.isEnabledFor(logging.DEBUG):
            for tactic, seconds in sorted(contests[key]["times"].items(), key=lambda pair: pair[1]):
                source = "" if key in self._held else ", in an earlier build"
                _log.debug(
                    "tactic for %s: %s took %.1f us%s", _nodes(entry.kernel), tactic, 1e6 * seconds, source
                )
        return next((each for each in field if _named(each) == contests[key]["winner"]), None)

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

    def _cached_code(self, key: str) -> Code | None:
        entry = self.cache.get(digest("code", self.toolchain, key))
        return Code(**entry[0], binary=entry[1]) if entry else None

    def _keep_code(self, key: str, code: Code | None) -> Code | None:
        if code:
            header = asdict(code)
            self.cache.put(digest("code", self.toolchain, key), header, header.pop("binary"))
        return code

    def _compile(self, launches: Iterable[Launch]) -> None:
        wanted = {launch.digest: launch for launch in launches if launch.digest not in self.code}
        self.code |= {key: code for key in wanted if (code := self._cached_code(key))}
        missing = [launch for key, launch in wanted.items() if key not in self.code]
        for done, (launch, code) in enumerate(zip(missing, self.target.compile(missing))):
            self.progress("compiling kernels", done + 1, len(missing))
            if kept := self._keep_code(launch.digest, code):
                self.code[launch.digest] = kept

    def _fits(self, candidate: Candidate) -> bool:
        return all(launch.digest in self.code for launch in candidate)

    def _first_that_fits(self, field: Sequence[Candidate], kernel: Kernel) -> Candidate:
        for candidate in field:
            self._compile(candidate)
            if self._fits(candidate):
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
