"""Choosing a tactic for each kernel: the fastest on this device that gives the evaluator's answer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict

from tensorkiln.errors import Error
from tensorkiln.ir.dims import Sizes
from tensorkiln.ir.stage import Stage
from tensorkiln.runtime.executor import Context, executor_for
from tensorkiln.runtime.plan import Code
from tensorkiln.schedule.kernels import Kernel
from tensorkiln.targets.base import Candidate, Launch, Target, digest
from tensorkiln.targets.linking import Placed, link
from tensorkiln.tuning.cache import Cache
from tensorkiln.tuning.trial import Trial

#: Called with the name of a phase of the build, how much of it is done, and how much there is.
Progress = Callable[[str, int, int], None]

_ROUNDS = 4
#: After each round, candidates this much slower than the best are dropped.
_HOPELESS = 1.25


class Tuner:
    """With `timed` off, or with no device, the target's first candidate that compiles is taken."""

    def __init__(self, target: Target, sizes: Sizes, progress: Progress, timed: bool = True) -> None:
        self.target, self.sizes, self.progress = target, sizes, progress
        self.device = target.device if timed else None
        self.toolchain, self.cache = target.toolchain, Cache()
        self.code: dict[str, Code] = {}
        self.driver = self._cached_code("driver") or self._keep_code("driver", target.driver())

    def choose(self, kernels: Sequence[Kernel]) -> dict[Stage, Candidate]:
        """Also fills `code` for every launch of the winners."""
        distinct = {kernel.stage: kernel for kernel in kernels}
        fields = {stage: self.target.candidates(stage, self.sizes) for stage in distinct}
        contested = [stage for stage in fields if self.device and not stage.writes[0].static]
        for stage in list(contested):
            if (winner := self.cache.get(self._key(stage))) is not None:
                fields[stage] = [fields[stage][winner[0]]]
                contested.remove(stage)

        timed = set(contested)
        self._compile(
            launch
            for s, field in fields.items()
            for c in (field if s in timed else field[:1])
            for launch in c
        )
        chosen = {}
        for stage, field in fields.items():
            if stage not in timed:
                chosen[stage] = self._first_that_fits(field, distinct[stage])
        for done, stage in enumerate(contested):
            self.progress("tuning kernels", done, len(contested))
            chosen[stage] = self._contest(distinct[stage], [c for c in fields[stage] if self._fits(c)])
            self.cache.put(self._key(stage), fields[stage].index(chosen[stage]))
        return chosen

    def _key(self, stage: Stage) -> str:
        return digest(
            "winner", self.toolchain, self.device, stage, [self.sizes[s.name] for s in stage.symbols]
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

    def _contest(self, kernel: Kernel, field: Sequence[Candidate]) -> Candidate:
        trial = Trial(kernel.stage, self.sizes)

        def load(candidate: Candidate) -> Context:
            program = link(
                [Placed(candidate, trial.tensors)], trial.boundary, self.code, self.target, self.driver
            )
            return executor_for(program).context()

        contexts = [load(candidate) for candidate in field]
        best = [float("inf")] * len(field)
        # Rounds alternate between the candidates, so that a busy moment does not decide.
        for _ in range(_ROUNDS):
            running = [i for i, seconds in enumerate(best) if seconds <= _HOPELESS * min(best)]
            for i in running if len(running) > 1 else ():
                best[i] = min(best[i], contexts[i].pace(trial.inputs))
        for i in sorted(range(len(field)), key=best.__getitem__):
            if trial.is_right(contexts[i].run(trial.inputs)[1]):
                return field[i]
        raise _failure(kernel, "gave the right answer")


def _failure(kernel: Kernel, what: str) -> Error:
    nodes = ", ".join(f"'{origin.name}' ({origin.op_type})" for origin in kernel.origins[:5])
    return Error(
        f"no tactic for the kernel of {nodes} {what}\nThis is a fault in tensorkiln: please report it."
    )
