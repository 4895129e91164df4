"""Loops that stay in native code, as a recurrent layer must if it is to be fast."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.ir import dims, flow
from tensorkiln.ir.dims import Sizes
from tensorkiln.ir.signature import NO_BAD_INDEX, Requirement
from tensorkiln.ir.types import I64, Array
from tensorkiln.runtime.executor import Context

#: Fewer trips do not repay the tables, and more would make the addresses of each a burden.
_TRIPS = range(8, 2**20)


def _only_run(loop: flow.Loop[int]) -> flow.Run[int] | None:
    """If it is counted, and one straight run makes all that its body gives."""
    *others, run = loop.body.steps or [None]
    if loop.conditional or not isinstance(run, flow.Run) or not set(loop.body.outputs) <= set(run.results):
        return None
    return run if all(isinstance(step, Requirement) for step in others) else None


class Looping(flow.Interpreter):
    """Works out where each trip reads and writes, and leaves the trips to the context."""

    def __init__(self, context: Context[Any], inputs: Sequence[Array], sizes: Sizes) -> None:
        super().__init__(context.checked_run, inputs, sizes)
        self._context = context

    def loop(self, step: flow.Loop[int]) -> list[Any]:
        context, run = self._context, _only_run(step)
        count = 0 if step.trips is None else dims.resolve(step.trips, self.sizes)
        if run is None or context.repeat is None or count not in _TRIPS:
            return super().loop(step)
        self.run(flow.Body(step.body.steps[:-1], ()))
        segment, trips = context.plan.segments[run.segment], np.arange(count, dtype=I64)
        carried, stacked = step.body.outputs[: len(step.carried)], step.body.outputs[len(step.carried) :]

        # What is only carried has two places, which the trips take in turn.
        slots = [*range(-len(segment.checks), 0), *run.results]
        rows = {
            slot: np.empty((count if slot < 0 or slot in stacked else 2, *shape), dtype)
            for slot, (shape, dtype) in zip(slots, segment.results(self.sizes))
        }
        written = {
            slot: x.ctypes.data + trips % len(x) * (math.prod(x.shape[1:]) * x.itemsize)
            for slot, x in rows.items()
        }
        read = {step.counter: trips.ctypes.data + trips * trips.itemsize}
        for slot, first, later in zip(step.carried, step.initial, carried):
            if slot in run.inputs:
                read[slot] = np.concatenate([[self.slots[first].ctypes.data], written[later][:-1]])
        inputs = [read[x] if x in read else np.full(count, self.slots[x].ctypes.data) for x in run.inputs]

        context.flags.fill(0)
        context.repeat(run.segment, inputs, list(written.values()), self.sizes, count)
        for check, found in zip(segment.checks, rows.values()):
            check.verify(found[np.argmax(found != NO_BAD_INDEX)].item(), self.sizes)
        context.raise_alarm(segment)
        return [rows[slot][(count - 1) % len(rows[slot]), ...] for slot in carried] + [
            rows[slot] for slot in stacked
        ]
