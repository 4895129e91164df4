"""One stream of inferences on the GPU, timed by CUDA events."""

from __future__ import annotations

import itertools
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

import nvtx
from cuda.bindings import driver

from tensorkiln.ir.types import Array
from tensorkiln.runtime.cuda import CudaExecutor
from tensorkiln.runtime.device import Event, call
from tensorkiln.runtime.engine import Engine
from tensorkiln.runtime.plan import Step

_DOMAIN = "tensorkiln"


def _in_ranges(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        with nvtx.annotate(step.label, domain=_DOMAIN):
            yield step


class _Slot:
    """A context with an inference in flight."""

    def __init__(self, executor: CudaExecutor, run: Any, transfers: bool, graph: bool, spin: bool) -> None:
        self.context, (number, inputs, sizes) = executor.context(), run
        self._upload, self._launch, self._download = self.context.phases(
            number, inputs, sizes, None if graph else _in_ranges
        )
        self._transfers, self.events = transfers, [Event(sleeps=not spin and n == 4) for n in range(5)]
        self.enqueued = (0.0, 0.0)

    def start(self, other: _Slot, origin: float) -> None:
        stream, (began, uploaded, launched, computed, ended) = self.context.stream, self.events
        start = time.perf_counter() - origin
        with nvtx.annotate("inference", domain=_DOMAIN):
            began.record(stream)
            if self._transfers:
                self._upload()
            uploaded.record(stream)
            call(driver.cuStreamWaitEvent, stream, other.events[3].handle, 0)
            launched.record(stream)
            self._launch()
            computed.record(stream)
            if self._transfers:
                self._download()
            ended.record(stream)
        self.enqueued = start, time.perf_counter() - origin

    def finish(self, zero: Event, offset: float) -> tuple[float, ...]:
        self.events[-1].wait()
        # Times are float32, so only the first is taken from far away.
        first = offset + self.events[0].since(zero)
        uploaded, launched, computed, ended = (first + e.since(self.events[0]) for e in self.events[1:])
        if not self._transfers:
            return *self.enqueued, launched, launched, launched, computed, computed, computed
        return *self.enqueued, first, uploaded, launched, computed, computed, ended


def device_lane(
    engine: Engine, feeds: Mapping[str, Array], origin: float, transfers: bool, graph: bool, spin: bool
) -> Generator[tuple[float, ...], None, None]:
    """Two contexts take turns, so that the copies of one overlap the kernels of the other."""
    (run,), executor = engine.trace(feeds), engine.version.executor
    assert isinstance(executor, CudaExecutor)
    with executor.device:
        slots, zero = [_Slot(executor, run, transfers, graph, spin) for _ in range(2)], Event()
        zero.record(slots[0].context.stream)
        zero.wait()
        offset = time.perf_counter() - origin
        try:
            slots[0].start(slots[1], origin)
            for running, free in itertools.cycle([slots, slots[::-1]]):
                free.start(running, origin)
                yield running.finish(zero, offset)
        finally:
            call(driver.cuCtxSynchronize)
