"""What executors have in common. An executor holds code and weights; each caller has a context of its own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

from tensorkiln.errors import Error
from tensorkiln.ir.dims import Sizes
from tensorkiln.ir.types import Array
from tensorkiln.runtime import gpu
from tensorkiln.runtime.plan import FLAG_SPACING, Plan, Program, Segment, Step

K = TypeVar("K")
B = TypeVar("B")

#: How many sets of sizes are kept bound for each segment.
CACHED_SIZES = 64


def remember(cache: dict[K, B], key: K, value: B) -> B:
    """Adds to a cache, dropping the oldest entry of a full one."""
    if len(cache) >= CACHED_SIZES:
        cache.pop(next(iter(cache)), None)
    return cache.setdefault(key, value)


def flag_bytes(plan: Plan) -> int:
    return FLAG_SPACING * max((len(segment.alarms) for segment in plan.segments), default=0)


class Context(ABC, Generic[B]):
    """Scratch memory, and each segment bound to the sizes that it has had lately. Not thread-safe.

    Each method takes the number of a segment, its inputs, and the values of the symbols.
    """

    def __init__(self, plan: Plan, flags: Array) -> None:
        """`flags` is host memory, of `flag_bytes(plan)`, that kernels can write."""
        self.plan, self.flags = plan, flags
        self._is_needed: Callable[[Step], bool] = lambda step: True
        self._names = [[symbol.name for symbol in segment.symbols] for segment in plan.segments]
        self._bound: list[dict[tuple[int, ...], B]] = [{} for _ in plan.segments]

    def binding(self, number: int, sizes: Sizes) -> B:
        key, cache = tuple([sizes[name] for name in self._names[number]]), self._bound[number]
        if key not in cache:
            for limit in self.plan.segments[number].limits:
                limit.verify(sizes)
            segment = self.plan.segments[number]
            segment = replace(segment, steps=tuple(filter(self._is_needed, segment.steps)))
            remember(cache, key, self.bind(segment, dict(zip(self._names[number], key))))
        return cache[key]

    def flag_addresses(self, segment: Segment) -> dict[int, int]:
        blocks = self.plan.numbers("flag", within=segment)
        return {n: self.flags.ctypes.data + FLAG_SPACING * self.plan.blocks[n].number for n in blocks}

    def raised_flag(self) -> int | None:
        place = self.flags.tobytes().find(1)
        return None if place < 0 else place // FLAG_SPACING

    def restrict(self, is_needed: Callable[[Step], bool]) -> None:
        """From now on, runs only these of the plan's steps."""
        self._is_needed = is_needed
        self.unbind()

    def unbind(self) -> None:
        """For when the memory that the bindings point into is replaced."""
        for cache in self._bound:
            cache.clear()

    def finish(self) -> None:
        """Ends an inference, after which the caller may change the arrays that it was given."""

    @abstractmethod
    def bind(self, segment: Segment, sizes: Sizes) -> B: ...

    @abstractmethod
    def run(self, number: int, inputs: Sequence[Array], sizes: Sizes) -> list[Array]:
        """New arrays with the results of the index checks, then the outputs and the taps."""

    @abstractmethod
    def time(self, number: int, inputs: Sequence[Array], sizes: Sizes, count: int) -> list[float]:
        """Seconds for each of `count` runs, not counting copies to and from a device."""

    @abstractmethod
    def pace(self, number: int, inputs: Sequence[Array], sizes: Sizes) -> float:
        """Seconds for one run among many that follow each other, as a kernel does inside a model."""

    @abstractmethod
    def profile(self, number: int, inputs: Sequence[Array], sizes: Sizes) -> list[float]:
        """Seconds for each step of one run."""


class Executor(ABC):
    @abstractmethod
    def context(self) -> Context[Any]: ...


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
