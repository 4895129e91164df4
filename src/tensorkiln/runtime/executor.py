"""What executors have in common. An executor holds code and weights; each caller has a context of its own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from tensorkiln.errors import Error
from tensorkiln.ir import dims
from tensorkiln.ir.dims import Sizes
from tensorkiln.ir.types import I64, Array, DType
from tensorkiln.runtime import gpu
from tensorkiln.runtime.plan import Plan, Program


@dataclass(frozen=True)
class Shapes:
    """The symbols' values for one set of input shapes, and the results that they give."""

    sizes: Sizes
    results: tuple[tuple[tuple[int, ...], DType], ...]

    @classmethod
    def of(cls, plan: Plan, sizes: Sizes) -> Shapes:
        outputs = [(dims.resolve_shape(spec.shape, sizes), spec.dtype) for spec in plan.signature.outputs]
        return cls(sizes, (*[((), I64)] * len(plan.signature.checks), *outputs))


class Context(ABC):
    """Scratch memory, and the plan bound to the input shapes that it has seen lately. Not thread-safe."""

    @abstractmethod
    def run(self, inputs: Sequence[Array]) -> tuple[Shapes, list[Array]]:
        """New arrays with the results of the index checks, then the outputs."""

    @abstractmethod
    def time(self, inputs: Sequence[Array], count: int) -> list[float]:
        """Seconds for each of `count` inferences, not counting copies to and from a device."""

    def pace(self, inputs: Sequence[Array]) -> float:
        """Seconds for one inference among many that follow each other, as a kernel does inside a model."""
        (first,) = self.time(inputs, 1)
        return min(first, *self.time(inputs, int(min(max(2e-3 / first, 1), 20))))

    @abstractmethod
    def profile(self, inputs: Sequence[Array]) -> list[float]:
        """Seconds for each step of one inference."""


class Executor(ABC):
    @abstractmethod
    def context(self) -> Context: ...


#: How many sets of input shapes a context keeps bound.
CACHED_SHAPES = 64

K = TypeVar("K")
T = TypeVar("T")


def remember(cache: dict[K, T], key: K, value: T) -> T:
    """Adds to a context's cache, dropping the oldest entry of a full one."""
    if len(cache) >= CACHED_SHAPES:
        del cache[next(iter(cache))]
    return cache.setdefault(key, value)


def executor_for(program: Program) -> Executor:
    """Loads the code and runs the weight recipes. Only the libraries of the program's target are imported."""
    try:
        if program.plan.target.startswith("cuda"):
            gpu.require_packages("cuda.bindings")
            from tensorkiln.runtime.cuda import CudaExecutor

            return CudaExecutor(program)
        from tensorkiln.runtime.cpu import CpuExecutor

        return CpuExecutor(program)
    except MemoryError as error:
        raise Error(f"out of memory while loading the engine: {error}") from error
