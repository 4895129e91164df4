"""Running a plan on the CPU: one native call for each inference, with the GIL released."""

from __future__ import annotations

import copy
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.errors import Error
from tensorkiln.ir import dims
from tensorkiln.ir.dims import Sizes
from tensorkiln.ir.types import Array, DType
from tensorkiln.runtime import host
from tensorkiln.runtime.dlpack import Tensor
from tensorkiln.runtime.executor import Context, Executor, Placement
from tensorkiln.runtime.plan import ALIGNMENT, FLAG_SPACING, Program, Segment, Step
from tensorkiln.runtime.pool import COUNTER_WORDS, WORKSPACE_BYTES, Library, StepField, shared_pool

#: Handing a chunk to another thread costs about as much as this much work.
_SMALLEST_CHUNK = 100_000
_CHUNKS_PER_THREAD = 32
#: A loop comes back to Python after so many trips or so much work, so that it can be interrupted.
_MOST_TRIPS, _MOST_WORK = 256, 2**30


class _Memory:
    def __init__(self, nbytes: int) -> None:
        self.nbytes, self._array = nbytes, np.empty(nbytes + ALIGNMENT, np.uint8)
        self.address = self._array.ctypes.data + -self._array.ctypes.data % ALIGNMENT

    def place(self, offsets: Mapping[int, int]) -> dict[int, int]:
        return {block: self.address + offset for block, offset in offsets.items()}


class _Job:
    """Steps as the tables that the pool walks. Only the addresses of inputs and results change later."""

    def __init__(
        self,
        owner: CpuExecutor,
        steps: Sequence[Step],
        addresses: Mapping[int, int],
        sizes: Sizes,
        workspaces: _Memory,
    ) -> None:
        self._workspaces = workspaces
        self.pool, blocks = owner.pool, owner.plan.blocks
        words: list[int] = []
        rows, holes, self.work = [], [], 0
        for step in steps:
            tasks = max(dims.resolve(step.tasks, sizes), 0)
            work = dims.resolve(step.work, sizes)
            self.work += work
            chunks = work // _SMALLEST_CHUNK + 1
            # Three chunks would leave one of two threads waiting for a third of the time, and most of 16 for all of it.
            chunks += -chunks % self.pool.threads * (chunks > 2)
            chunks = min(tasks, chunks, _CHUNKS_PER_THREAD * self.pool.threads)
            rows.append((owner.functions[step.code], 8 * len(words), tasks, chunks, work // max(chunks, 1)))
            for block in step.reads + step.writes:
                if blocks[block].kind in ("input", "result"):
                    holes.append((len(words), blocks[block].kind == "result", blocks[block].number))
                words.append(addresses.get(block) or owner.addresses.get(block, 0))
            words += [sizes[name] for name in step.symbols]
        self._holes = holes
        self._lay_out(np.array(words, np.int64), np.array(rows, np.int64).reshape(-1, len(StepField)))

    def _lay_out(self, arguments: Array, steps: Array) -> None:
        """The `steps` have the offsets of their `arguments`."""
        steps[:, StepField.ARGUMENTS] += arguments.ctypes.data
        self._arguments, self._steps = arguments, steps
        self._threads = self.pool.threads if (steps[:, StepField.CHUNKS] > 1).any() else 1
        self._counters = _Memory(8 * COUNTER_WORDS * (self._threads + 1) * len(steps))
        self._table = np.array(
            [len(steps), self._threads, steps.ctypes.data, self._counters.address, self._workspaces.address],
            np.int64,
        )
        self._address = self._table.ctypes.data

    def repeated(self, trips: range, *inputs_and_results: Sequence[Array]) -> _Job:
        """These steps for each of the trips, for which each input and result has an address."""
        job, count = copy.copy(self), len(trips)
        arguments, steps = np.tile(self._arguments, (count, 1)), np.tile(self._steps, (count, 1, 1))
        for word, is_result, number in self._holes:
            arguments[:, word] = inputs_and_results[is_result][number][trips.start : trips.stop]
        starts = np.arange(count) * self._arguments.nbytes - self._arguments.ctypes.data
        steps[..., StepField.ARGUMENTS] += starts[:, None]
        job._lay_out(arguments, steps.reshape(-1, len(StepField)))
        return job

    def point_at(self, *inputs_and_results: Sequence[Array]) -> None:
        for word, is_result, number in self._holes:
            self._arguments[word] = inputs_and_results[is_result][number].ctypes.data

    def run(self) -> None:
        if self._threads > 1 and not self.pool.started:
            self.pool.start()
        self.pool.run(self.pool.address, self._address)

    def timed(self) -> float:
        start = time.perf_counter()
        self.run()
        return time.perf_counter() - start


class CpuExecutor(Executor):
    def __init__(self, program: Program, threads: int | None) -> None:
        target = program.plan.target
        if missing := host.missing_features(target.removeprefix("cpu:")):
            raise Error(
                f"the engine is for {target}, and this CPU lacks {', '.join(missing)}\n"
                "Save it and load it, which rebuilds it for this machine."
            )
        assert program.driver is not None
        self.pool = shared_pool(program.driver, threads or host.thread_count())
        self._library = Library(program.code)
        self.functions = [self._library.address(code.name) for code in program.code]
        super().__init__(program)

    def allocate(self, nbytes: int) -> _Memory:
        return _Memory(nbytes)

    def workspaces(self) -> _Memory:
        return _Memory(WORKSPACE_BYTES * self.pool.threads)

    def flags(self, count: int) -> tuple[object, Array]:
        return None, np.zeros(FLAG_SPACING * count, np.uint8)

    def address_of(self, weight: Tensor) -> int:
        assert isinstance(weight, np.ndarray)
        return int(weight.ctypes.data)

    def run_recipes(
        self, uploads: Mapping[int, Tensor], steps: Sequence[Step], addresses: Mapping[int, int]
    ) -> None:
        _Job(self, steps, addresses, {}, self.workspaces()).run()

    def context(self) -> _CpuContext:
        return _CpuContext(self)


@dataclass(frozen=True)
class _Binding:
    addresses: dict[int, int]
    results: list[tuple[tuple[int, ...], DType]]
    job: _Job

    def new_results(self) -> list[Array]:
        return [np.empty(shape, dtype) for shape, dtype in self.results]


class _CpuContext(Context[_Binding]):
    executor: CpuExecutor

    def __init__(self, executor: CpuExecutor) -> None:
        super().__init__(executor)
        self._scratch, self._workspaces = _Memory(0), executor.workspaces()

    def bind(self, segment: Segment, sizes: Sizes) -> _Binding:
        offsets, nbytes = self.plan.layout(self.plan.numbers("scratch", within=segment), sizes)
        if nbytes > self._scratch.nbytes:
            self.unbind()
            # Pages that are never touched cost nothing, and a growing size is not bound anew at each step.
            self._scratch = _Memory(nbytes + nbytes // 2)
        addresses = self._scratch.place(offsets) | self.flag_addresses(segment)
        return _Binding(
            addresses,
            segment.results(sizes),
            _Job(self.executor, segment.steps, addresses, sizes, self._workspaces),
        )

    def run(
        self, number: int, inputs: Sequence[Array], sizes: Sizes, placement: Placement | None = None
    ) -> list[Array]:
        bound = self.binding(number, sizes)
        if placement:
            results = [np.empty(*form) if y is None else y for y, form in zip(placement.into, bound.results)]
        else:
            results = bound.new_results()
        bound.job.point_at(inputs, results)
        bound.job.run()
        return results

    def repeat(
        self, number: int, inputs: Sequence[Array], results: Sequence[Array], sizes: Sizes, count: int
    ) -> None:
        job = self.binding(number, sizes).job
        at_once = min(_MOST_WORK // max(job.work, 1) + 1, _MOST_TRIPS)
        for first in range(0, count, at_once):
            job.repeated(range(count)[first : first + at_once], inputs, results).run()

    def time(self, number: int, inputs: Sequence[Array], sizes: Sizes, count: int) -> list[float]:
        bound = self.binding(number, sizes)
        results = bound.new_results()
        bound.job.point_at(inputs, results)
        return [bound.job.timed() for _ in range(count)]

    def pace(self, number: int, inputs: Sequence[Array], sizes: Sizes) -> float:
        (first,) = self.time(number, inputs, sizes, 1)
        return min(first, *self.time(number, inputs, sizes, int(min(max(2e-3 / first, 1), 20))))

    def profile(self, number: int, inputs: Sequence[Array], sizes: Sizes) -> list[float]:
        bound = self.binding(number, sizes)
        results = bound.new_results()
        jobs = [
            _Job(self.executor, [step], bound.addresses, sizes, self._workspaces)
            for step in self.plan.segments[number].steps
        ]
        for job in jobs:
            job.point_at(inputs, results)
        return [job.timed() for job in jobs]
