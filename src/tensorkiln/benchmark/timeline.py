"""Inference after inference on one or more streams, with the time of each phase."""

from __future__ import annotations

import contextlib
import threading
import time
from array import array
from collections.abc import Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from tensorkiln.errors import Error
from tensorkiln.ir import flow, host
from tensorkiln.ir.types import Array
from tensorkiln.runtime.engine import Engine

PHASES = ("Enq", "H2d", "Compute", "D2h")
#: The start and the end of each phase of one inference, in seconds.
Marks = tuple[float, ...]
Lane = Generator[Marks, None, None]


@dataclass(frozen=True)
class Schedule:
    """Times are in seconds. `warm_up`, `duration` and `iterations` are lower bounds, for each stream."""

    warm_up: float = 0.2
    duration: float = 3.0
    iterations: int = 10
    sleep: float = 0.0
    idle: float = 0.0
    streams: int = 1
    transfers: bool = True
    graph: bool = True
    spin: bool = True


@dataclass(frozen=True)
class Timeline:
    """`marks` is [inference, phase, start or end], in the order of their starts and without the warm-up."""

    marks: Array
    streams: Array
    warm_ups: int
    is_on_the_device: bool

    def spent(self, phase: str) -> Array:
        return np.diff(self.marks[:, PHASES.index(phase)])[:, 0]

    @property
    def latencies(self) -> Array:
        total: Array = self.spent("H2d") + self.spent("Compute") + self.spent("D2h")
        return total

    @property
    def wall_time(self) -> float:
        return float(self.marks[:, -1, 1].max() - self.marks[0, 1, 0])


def _host_lane(engine: Engine, feeds: Mapping[str, Array], origin: float) -> Lane:
    """The whole call is the computation."""
    while True:
        start = time.perf_counter() - origin
        engine.run_unwatched(feeds)
        end = time.perf_counter() - origin
        yield start, end, start, start, start, end, end, end


def _is_one_graph(engine: Engine, feeds: Mapping[str, Array]) -> bool:
    steps = flow.every_step(engine.program.plan.body.steps)
    uses_the_host = any(isinstance(s, flow.Host) and s.function not in host.BOOKKEEPING for s in steps)
    return engine.target.startswith("cuda") and not uses_the_host and len(engine.trace(feeds)) == 1


def measure(engine: Engine, feeds: Mapping[str, Array], schedule: Schedule) -> Timeline:
    """Ctrl-C ends a schedule that has no end, and gives what was measured."""
    is_on_the_device, stop, origin = _is_one_graph(engine, feeds), threading.Event(), time.perf_counter()

    def drive() -> tuple[int, Array]:
        if is_on_the_device:
            from tensorkiln.benchmark.device_lane import device_lane

            lane = device_lane(engine, feeds, origin, schedule.transfers, schedule.graph, schedule.spin)
        else:
            lane = _host_lane(engine, feeds, origin)
        stop.wait(schedule.sleep)
        with contextlib.closing(lane):
            # The first inference binds memory, so it is never counted.
            warm, warm_ups, kept, width = next(lane)[-1] + schedule.warm_up, 1, array("d"), 2 * len(PHASES)
            for marks in lane:
                if marks[2] < warm:
                    warm_ups += 1
                else:
                    kept.extend(marks)
                is_enough = len(kept) >= width * max(schedule.iterations, 1)
                if stop.is_set() or (is_enough and marks[-1] - kept[2] >= schedule.duration):
                    break
                if schedule.idle:
                    stop.wait(schedule.idle)
        return warm_ups, np.array(kept).reshape(-1, len(PHASES), 2)

    with ThreadPoolExecutor(schedule.streams) as pool:
        futures = [pool.submit(drive) for _ in range(schedule.streams)]
        try:
            for future in futures:
                future.result()
        except KeyboardInterrupt:
            if schedule.duration < np.inf:
                raise
        finally:
            stop.set()
    warm_ups, lanes = zip(*(future.result() for future in futures))
    marks, streams = np.concatenate(lanes), np.repeat(range(len(lanes)), list(map(len, lanes)))
    if not len(marks):
        raise Error("it was stopped during the warm-up")
    order = np.argsort(marks[:, 1, 0], kind="stable")
    return Timeline(marks[order], streams[order], sum(warm_ups), is_on_the_device)
