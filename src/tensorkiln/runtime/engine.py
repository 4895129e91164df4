"""The engine that users hold."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from functools import cached_property

from tensorkiln.errors import Error
from tensorkiln.files import PathLike
from tensorkiln.ir.signature import TensorSpec
from tensorkiln.ir.types import Array
from tensorkiln.runtime import file
from tensorkiln.runtime.executor import Context, Executor, executor_for
from tensorkiln.runtime.plan import Program


class Engine:
    """A compiled model. Threads may share one: each gets scratch memory of its own."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._signature = program.plan.signature
        self._output_names = [spec.name for spec in self._signature.outputs]
        self._local = threading.local()

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return f"<Engine for {self.target}: {inputs} -> {outputs}>"

    @property
    def target(self) -> str:
        return self.program.plan.target

    @property
    def precision(self) -> str:
        return self.program.plan.precision

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._signature.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._signature.outputs

    @cached_property
    def executor(self) -> Executor:
        """Made on first use, so that an engine for other hardware can still be saved and inspected."""
        return executor_for(self.program)

    @property
    def context(self) -> Context:
        """The calling thread's."""
        context: Context | None = getattr(self._local, "context", None)
        if context is None:
            context = self._local.context = self.executor.context()
        return context

    def run(self, inputs: Mapping[str, object]) -> dict[str, Array]:
        """New arrays by output name, in the model's order."""
        try:
            shapes, results = self.context.run(self._signature.arrays(inputs))
        except MemoryError as error:
            raise Error(f"out of memory: {error}\nUse smaller inputs.") from error
        for check in self._signature.checks:
            check.verify(results.pop(0).item(), shapes.sizes)
        return dict(zip(self._output_names, results))

    def save(self, path: PathLike) -> None:
        """Writes the engine file. If that fails, a file already at `path` is left as it was."""
        file.write(self.program, path)
