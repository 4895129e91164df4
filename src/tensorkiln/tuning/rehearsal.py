"""The last stage of tuning on a GPU: a whole run of kernels is timed, with one of them changed at a time.

Alone, a kernel finds its weights in cache and the device to itself. In the run, its weights are cold, and it
starts while its neighbour still holds shared memory.
"""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tensorkiln.ir.dims import Sizes
from tensorkiln.ir.flow import Body
from tensorkiln.ir.signature import Signature
from tensorkiln.ir.stage import Stage
from tensorkiln.runtime.executor import executor_for
from tensorkiln.runtime.plan import Code, Pacing, Step
from tensorkiln.schedule.kernels import Kernel
from tensorkiln.targets.base import Candidate
from tensorkiln.targets.linking import Linker, Placed

#: Which of a stage's finalists runs, and the pacing of each of its launches.
Role = tuple[int, tuple[Pacing, ...]]
Cast = dict[Stage, Role]

#: A run is timed this often, or less if it is long.
_REPLAYS, _LONG = 9, 5e-4
#: A change must gain this much, in seconds and as a share of the run, which is about what timing can tell.
_LEAST_GAIN, _LEAST_SHARE = 1e-7, 5e-4
#: What is tried for every launch at once.
_REACHES = (0, 1, 2, 4, 7)
#: For each pass that is asked for, further ones are begun until so many launches have been timed.
_PATIENCE = 35_000


class Rehearsal:
    """Every finalist of every kernel is in one plan, whose memory is all zeros. No weights are needed."""

    def __init__(
        self,
        kernels: Sequence[Kernel],
        finalists: Mapping[Stage, Sequence[Candidate]],
        code: Mapping[str, Code],
        target: str,
        sizes: Sizes,
    ) -> None:
        self._stages, self._finalists, self._sizes = [kernel.stage for kernel in kernels], finalists, sizes
        linker = Linker(code, {})
        linker.add_segment([Placed(c, k.values) for k in kernels for c in finalists[k.stage]], [], [], (), [])
        program = linker.program(target, Signature((), (), ()), Body((), ()), None)
        plan, (segment,) = program.plan, program.plan.segments
        steps = iter(segment.steps)
        self._steps = [
            [[next(steps) for x in c if not x.static] for c in finalists[stage]] for stage in self._stages
        ]
        read = {
            block for step in segment.steps for block in step.reads if plan.blocks[block].kind == "derived"
        }
        blocks = tuple(replace(b, kind="scratch") if n in read else b for n, b in enumerate(plan.blocks))
        segments = (replace(segment, blocks=(*segment.blocks, *sorted(read))),)
        plan = replace(plan, blocks=blocks, setup=(), setup_alarms=(), segments=segments)
        context: Any = executor_for(replace(program, plan=plan)).context()
        context.restrict(lambda step: False)
        context.fill(0, sizes, 0)
        self._replays, self._launched = _REPLAYS, 0
        self._time_steps: Callable[..., list[float]] = context.time_steps

    def steps(self, cast: Cast) -> list[Step]:
        return [
            step if step.pacing == pacing else replace(step, pacing=pacing)
            for stage, options in zip(self._stages, self._steps)
            for step, pacing in zip(options[cast[stage][0]], cast[stage][1])
        ]

    def time(self, cast: Cast) -> float:
        self._launched += len(steps := self.steps(cast))
        return statistics.median(self._time_steps(0, steps, self._sizes, self._replays))

    def role(self, stage: Stage, number: int, paced_like: Sequence[Pacing] = ()) -> Role:
        usual = [launch.pacing for launch in self._finalists[stage][number] if not launch.static]
        return number, (*paced_like, *usual[len(paced_like) :])[: len(usual)]

    def _changes(self, cast: Cast) -> Iterator[Cast]:
        """Each is made from the `cast` as it is by then."""
        for stage in cast:
            for number in range(len(self._finalists[stage])):
                if number != cast[stage][0]:
                    yield {stage: self.role(stage, number, cast[stage][1])}
        for reach in _REACHES:
            yield {s: (n, tuple(p._replace(reach=reach) for p in pacing)) for s, (n, pacing) in cast.items()}
        # Long kernels hide each other's starts however they are paced.
        for stage, kind in itertools.product(cast if self._replays == _REPLAYS else (), range(3)):
            for place in range(len(cast[stage][1])):
                (number, pacing), (reach, is_eager) = cast[stage], cast[stage][1][place]
                other = [Pacing(reach, not is_eager), Pacing(reach + 2, is_eager), Pacing(0, is_eager)][kind]
                yield {stage: (number, (*pacing[:place], other, *pacing[place + 1 :]))}

    def _improve(self, cast: Cast, is_right: Callable[[Stage, int], bool]) -> None:
        seconds = self.time(cast)
        for change in (change for change in self._changes(cast) if cast | change != cast):
            margin = max(_LEAST_GAIN, _LEAST_SHARE * seconds)
            if self.time(cast | change) > seconds - margin:
                continue
            # The clock drifts, and the best of many trials is lucky, so both are timed again.
            seconds, again = self.time(cast), self.time(cast | change)
            if again < seconds - margin and all(is_right(stage, role[0]) for stage, role in change.items()):
                cast |= change
                seconds = again

    def best(self, passes: int, is_right: Callable[[Stage, int], bool]) -> Cast:
        """One change can make another worth while, so a run that is quick to time gets more passes."""
        cast: Cast = {stage: self.role(stage, 0) for stage in self._stages}
        self._replays = _REPLAYS if self.time(cast) < _LONG else 3
        before, patience = None, passes * _PATIENCE * (self._replays == _REPLAYS)
        while cast != before and (passes > 0 or self._launched < patience):
            before, passes = dict(cast), passes - 1
            self._improve(cast, is_right)
        return cast
