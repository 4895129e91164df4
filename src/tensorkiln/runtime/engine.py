"""Running a program: from a caller's arrays to its results, on as many threads as call it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, Self

from tensorkiln.errors import Error
from tensorkiln.files import PathLike
from tensorkiln.ir import flow, host
from tensorkiln.ir.dims import Sizes
from tensorkiln.ir.signature import TensorSpec
from tensorkiln.ir.types import Array
from tensorkiln.precision_plan import PrecisionPlan
from tensorkiln.runtime import exchange, file
from tensorkiln.runtime.blueprint import Blueprint, WeightSpec
from tensorkiln.runtime.executor import CACHED_SIZES, Context, Executor, executor_for
from tensorkiln.runtime.looping import Looping
from tensorkiln.runtime.plan import Program

SegmentRunner = Callable[[Context[Any], int, list[Array], Sizes], list[Array]]


def unwatched(context: Context[Any], number: int, inputs: list[Array], sizes: Sizes) -> list[Array]:
    return context.checked_run(number, inputs, sizes, watchful=False)


class Version:
    """A program with one set of weights. It never changes, so an inference that holds one sees no mix."""

    def __init__(self, program: Program, threads: int | None, executor: Executor | None = None) -> None:
        self.program, self.threads = program, threads
        if executor:
            self.executor = executor

    def prepared(self) -> Self:
        """With its code loaded and its recipes run, so that whatever fails there fails now."""
        _ = self.executor
        return self

    @cached_property
    def executor(self) -> Executor:
        """Made on first use, so that an engine for other hardware can still be saved and inspected."""
        for step in flow.every_step(self.program.plan.body.steps):
            if isinstance(step, flow.Host):
                host.find(step.function)
        executor = executor_for(self.program, self.threads)
        if isinstance(self.program.weights, file.LeftInFile):
            self.program.weights.forget()
        return executor


class Engine:
    """A compiled model. Threads may share one: each gets scratch memory of its own."""

    def __init__(self, program: Program, threads: int | None = None) -> None:
        self._version: Version | None = Version(program, threads)
        self._signature, self._taps, self.target = (
            program.plan.signature,
            program.plan.taps,
            program.plan.target,
        )
        self._sizes: dict[tuple[tuple[int, ...], ...], Sizes] = {}
        self.output_names = [spec.name for spec in self._signature.outputs]
        self._local = threading.local()

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return f"<Engine for {self.target}: {inputs} -> {outputs}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the code, the weights and every thread's scratch memory. Calls that are under way finish."""
        self._version, self._local = None, threading.local()

    @property
    def version(self) -> Version:
        if (version := self._version) is None:
            raise Error("the engine has been closed")
        return version

    @property
    def program(self) -> Program:
        return self.version.program

    @property
    def blueprint(self) -> Blueprint:
        blueprint = self.program.blueprint
        assert blueprint is not None
        return blueprint

    @property
    def precision(self) -> str:
        """The types that its layers were permitted."""
        return self.blueprint.precision

    @property
    def precision_plan(self) -> PrecisionPlan:
        """What each layer computes in, and the calibration. Pass it as `precision` to build the same again."""
        return self.blueprint.precision_plan

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """Each has a `name`, a `dtype` and a `shape`, in which a dynamic size is symbolic."""
        return self._signature.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """As `inputs`, in the model's order."""
        return self._signature.outputs

    @property
    def weights(self) -> dict[str, WeightSpec]:
        """Those that a refit can change, by the model's own names."""
        return self.blueprint.changeable

    @property
    def taps(self) -> dict[str, bool]:
        """For each tapped tensor: whether the kernels form it. If not, it is computed on the side."""
        return {name: bool(held) for name, held in self._taps}

    @property
    def context(self) -> Context[Any]:
        """The calling thread's, on the latest weights."""
        executor, local = self.version.executor, self._local
        context: Context[Any] | None = getattr(local, "context", None)
        if context is None or context.plan is not executor.plan:
            context = local.context = executor.context()
        elif context.executor is not executor:
            context.adopt(executor)
        return context

    def run(
        self, inputs: Mapping[str, Any], outputs: Mapping[str, Any] | None = None, stream: Any = None
    ) -> dict[str, Any]:
        """New arrays by output name, in the model's order; then the taps.

        Arrays are NumPy's, or anything with DLPack. If an input is on the GPU, the results are too. Those
        named in `outputs` are written into the given arrays. The work is ordered on the CUDA `stream`, if one
        is given, and is complete when the call returns.
        """
        if outputs is None and stream is None and exchange.are_plain(inputs):
            return self.run_through(inputs)
        try:
            return exchange.run(self, inputs, outputs or {}, stream)
        except MemoryError as error:
            raise Error(f"out of memory: {error}\nUse smaller inputs.") from error

    def run_unwatched(self, inputs: Mapping[str, object]) -> dict[str, Array]:
        """For timing: a tensor that leaves its range is no error."""
        return self.run_through(inputs, unwatched)

    def sizes_for(self, shapes: tuple[tuple[int, ...], ...]) -> Sizes:
        if (sizes := self._sizes.get(shapes)) is None:
            if len(self._sizes) >= 16 * CACHED_SIZES:
                self._sizes.clear()
            sizes = self._sizes[shapes] = self._signature.bind(shapes)
        return sizes

    def interpret(
        self, inputs: Mapping[str, object], run_segment: SegmentRunner | None = None
    ) -> tuple[list[Array], flow.Interpreter]:
        try:
            arrays = self._signature.arrays(inputs)
            sizes, context = self.sizes_for(tuple([x.shape for x in arrays])), self.context
            interpreter = (
                flow.Interpreter(partial(run_segment, context), arrays, sizes)
                if run_segment
                else Looping(context, arrays, sizes)
            )
            try:
                return interpreter.run(context.plan.body), interpreter
            finally:
                context.finish()
        except MemoryError as error:
            raise Error(f"out of memory: {error}\nUse smaller inputs.") from error

    def run_through(
        self, inputs: Mapping[str, object], run_segment: SegmentRunner | None = None
    ) -> dict[str, Array]:
        """As `run`, with a function that runs each segment."""
        results, interpreter = self.interpret(inputs, run_segment)
        named = dict(zip(self.output_names, results))
        if self._taps:
            taps = interpreter.taps()
            named |= {name: taps[name] for name, _ in self._taps if name in taps and name not in named}
        # An output may be an input, a piece of one, or another output.
        outputs, seen = {}, set(map(id, interpreter.inputs))
        for name, result in named.items():
            outputs[name] = result.copy() if id(result) in seen or result.base is not None else result
            seen.add(id(result))
        return outputs

    def trace(self, inputs: Mapping[str, object]) -> list[tuple[int, list[Array], Sizes]]:
        """Each run of a segment in one inference, as the arguments for the timing methods of `context`."""
        runs: list[tuple[int, list[Array], Sizes]] = []

        def record(context: Context[Any], number: int, arrays: list[Array], sizes: Sizes) -> list[Array]:
            runs.append((number, arrays, dict(sizes)))
            return unwatched(context, number, arrays, sizes)

        self.run_through(inputs, record)
        return runs

    def serialize(self, *, strip: bool = False) -> bytes:
        """What `save` would write. `load` takes it."""
        return b"".join(file.serialised(self.program, strip))

    def save(self, path: PathLike, *, strip: bool = False) -> None:
        """Writes the engine file. If that fails, a file already at `path` is left as it was.

        With `strip`, the model's weights are left out, and `load` takes them from the model.
        """
        file.write(self.program, path, strip)
