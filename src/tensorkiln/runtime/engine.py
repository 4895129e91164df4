"""The engine that users hold."""

from __future__ import annotations

import json
import threading
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

from tensorkiln.errors import Error, RangeError
from tensorkiln.files import PathLike
from tensorkiln.ir import flow, host
from tensorkiln.ir.dims import Sizes
from tensorkiln.ir.signature import TensorSpec
from tensorkiln.ir.types import Array
from tensorkiln.precision_plan import PrecisionPlan
from tensorkiln.runtime import file
from tensorkiln.runtime.executor import Context, Executor, executor_for, remember
from tensorkiln.runtime.plan import Program


class Engine:
    """A compiled model. Threads may share one: each gets scratch memory of its own."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._plan, self._signature = program.plan, program.plan.signature
        self._sizes: dict[tuple[tuple[int, ...], ...], Sizes] = {}
        self._output_names = [spec.name for spec in self._signature.outputs]
        self._local, self._lock = threading.local(), threading.Lock()

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return f"<Engine for {self.target}: {inputs} -> {outputs}>"

    @property
    def target(self) -> str:
        return self.program.plan.target

    @property
    def precision(self) -> str:
        return self.program.plan.precision

    @cached_property
    def precision_plan(self) -> PrecisionPlan:
        """What each layer computes in, and the calibration. Pass it as `precision` to build the same again."""
        return PrecisionPlan.parse(json.loads(self.program.plan.precision_plan))

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._signature.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._signature.outputs

    @property
    def taps(self) -> dict[str, bool]:
        """For each tapped tensor: whether the kernels form it. If not, it is computed on the side."""
        return {name: bool(held) for name, held in self._plan.taps}

    @cached_property
    def executor(self) -> Executor:
        """Made on first use, so that an engine for other hardware can still be saved and inspected."""
        for step in flow.every_step(self._plan.body.steps):
            if isinstance(step, flow.Host):
                host.find(step.function)
        return executor_for(self.program)

    @property
    def context(self) -> Context[Any]:
        """The calling thread's."""
        context: Context[Any] | None = getattr(self._local, "context", None)
        if context is None:
            context = self._local.context = self.executor.context()
        return context

    def run(self, inputs: Mapping[str, object]) -> dict[str, Array]:
        """New arrays by output name, in the model's order; then the taps."""
        return self.run_through(inputs, self.run_segment)

    def run_unwatched(self, inputs: Mapping[str, object]) -> dict[str, Array]:
        """For timing: a tensor that leaves its range is no error."""
        return self.run_through(inputs, partial(self.run_segment, watchful=False))

    def interpret(
        self, inputs: Mapping[str, object], run_segment: flow.SegmentRunner
    ) -> tuple[list[Array], flow.Interpreter]:
        arrays = self._signature.arrays(inputs)
        shapes = tuple([array.shape for array in arrays])
        if (sizes := self._sizes.get(shapes)) is None:
            with self._lock:
                sizes = remember(self._sizes, shapes, self._signature.bind(shapes))
        context = self.context
        try:
            interpreter = flow.Interpreter(run_segment, arrays, sizes)
            return interpreter.run(self._plan.body), interpreter
        except MemoryError as error:
            raise Error(f"out of memory: {error}\nUse smaller inputs.") from error
        finally:
            context.finish()

    def run_through(self, inputs: Mapping[str, object], run_segment: flow.SegmentRunner) -> dict[str, Array]:
        """As `run`, with a function in the place of `run_segment`."""
        results, interpreter = self.interpret(inputs, run_segment)
        named = dict(zip(self._output_names, results))
        if self._plan.taps:
            taps = interpreter.taps()
            named |= {name: taps[name] for name, _ in self._plan.taps if name in taps and name not in named}
        # An output may be an input, a piece of one, or another output.
        outputs, seen = {}, set(map(id, interpreter.inputs))
        for name, result in named.items():
            outputs[name] = result.copy() if id(result) in seen or result.base is not None else result
            seen.add(id(result))
        return outputs

    def run_segment(
        self, number: int, inputs: list[Array], sizes: Sizes, watchful: bool = True
    ) -> list[Array]:
        """Its outputs, then its taps. Unless it is `watchful`, a tensor may leave its range."""
        segment, context = self._plan.segments[number], self.context
        if segment.alarms:
            context.flags.fill(0)  # A run that was interrupted or timed may have left one.
        results = context.run(number, inputs, sizes)
        for check in segment.checks:
            check.verify(results.pop(0).item(), sizes)
        if watchful and segment.alarms and (flag := context.raised_flag()) is not None:
            raise RangeError(segment.alarms[flag])
        return results

    def trace(self, inputs: Mapping[str, object]) -> list[tuple[int, list[Array], Sizes]]:
        """Each run of a segment in one inference, as the arguments for the timing methods of `context`."""
        runs: list[tuple[int, list[Array], Sizes]] = []

        def record(number: int, arrays: list[Array], sizes: Sizes) -> list[Array]:
            runs.append((number, arrays, dict(sizes)))
            return self.run_segment(number, arrays, sizes, watchful=False)

        self.run_through(inputs, record)
        return runs

    def save(self, path: PathLike) -> None:
        """Writes the engine file. If that fails, a file already at `path` is left as it was."""
        file.write(self.program, path)
