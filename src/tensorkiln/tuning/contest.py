"""Choosing a tactic for each kernel: the fastest on this device that gives the evaluator's answer."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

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
from tensorkiln.tuning.trial import Trial

#: Called with the name of a phase of the build, how much of it is done, and how much there is.
Progress = Callable[[str, int, int], None]

#: By optimization level: how many of a kernel's candidates are timed, and in how many rounds.
_EFFORT = ((1, 0), (2, 2), (4, 3), (None, 4), (None, 6), (None, 10))
#: A kernel whose buffers have more elements than this is not timed, which bounds the memory of a build.
_LARGEST_TRIAL = 2**27
#: After each round, candidates this much slower than the best are dropped.
_HOPELESS = 1.25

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
                contested[stage] = self._field(stage.untapped, entry)[: _EFFORT[self.tuning.level][0]]

        entrants = (contested.get(stage, field[:1]) for stage, field in fields.items())
        self._compile(launch for field in entrants for candidate in field for launch in candidate)
        for done, (stage, field) in enumerate(contested.items()):
            self.progress("tuning kernels", done, len(contested))
            entry = entries[stage]
            if (key := self._key(entry)) not in self._held:
                fitting = list(filter(self._fits, field)) or [
                    self._first_that_fits(self._field(stage.untapped, entry), entry.kernel)
                ]
                self.tuning.timings.contests[key] = contest = self._contest(entry, fitting)
                self.cache.put(key, contest)
                self._held.add(key)
            fields[stage] = [self._known(entry, fields[stage]) or fields[stage][0]]
        self._compile(launch for field in fields.values() for launch in field[0])
        chosen = {s: self._first_that_fits(field, entries[s].kernel) for s, field in fields.items()}
        self.chosen = {
            digest(s.untapped): _named(c) for s, c in chosen.items() if entries[s].timed or not self.device
        }
        return chosen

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
        if not entry.timed:
            return None
        if (
            (key := self._key(entry)) not in contests
            and self.tuning.uses_cache
            and (kept := self.cache.get(key))
        ):
            contests[key] = kept[0]
        if key not in contests:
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
        for turn in range(_EFFORT[self.tuning.level][1]):
            running = [i for i, seconds in enumerate(best) if seconds <= _HOPELESS * min(best)]
            for i in running if len(running) > 1 or not turn else ():
                best[i] = min(best[i], contexts[i].pace(0, trial.inputs, entry.sizes))
        for i in sorted(range(len(field)), key=best.__getitem__):
            if trial.is_right(contexts[i].run(0, trial.inputs, entry.sizes)):
                times = {
                    " then ".join(repr(x.tactic) for x in each if not x.static): t
                    for each, t in zip(field, best)
                }
                return {"device": self.device, "winner": _named(field[i]), "times": times}
        raise _failure(entry.kernel, "gave the right answer")


def _named(candidate: Candidate) -> str:
    return digest(*((launch.stage.untapped, launch.tactic) for launch in candidate))


def _workspace(candidate: Candidate, sizes: Sizes) -> int:
    own = {b for launch in candidate for b in launch.stage.writes if b.slot < 0 and not b.static}
    return sum(dims.resolve(buffer.size, sizes) * buffer.dtype.itemsize for buffer in own)


def _nodes(kernel: Kernel) -> str:
    return ", ".join(f"'{origin.name}' ({origin.op_type})" for origin in kernel.origins[:5]) or "a copy"


def _failure(kernel: Kernel, what: str) -> Error:
    return Error(
        f"no tactic for the kernel of {_nodes(kernel)} {what}\nThis is a fault in tensorkiln: please report it."
    )
