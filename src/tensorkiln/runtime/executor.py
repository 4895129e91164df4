"""What executors have in common. An executor holds code and weights; each caller has a context of its own."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from tensorkiln.errors import Error, RangeError
from tensorkiln.ir.dims import Sizes
from tensorkiln.ir.types import Array
from tensorkiln.runtime import gpu
from tensorkiln.runtime.dlpack import Tensor
from tensorkiln.runtime.plan import FLAG_SPACING, Program, Segment, Step
from tensorkiln.runtime.recipes import to_replay

K = TypeVar("K")
B = TypeVar("B")

#: How many sets of sizes are kept bound for each segment.
CACHED_SIZES = 64


def remember(cache: dict[K, B], key: K, value: B) -> B:
    """Adds to a cache, dropping the oldest entry of a full one."""
    if len(cache) >= CACHED_SIZES:
        cache.pop(next(iter(cache)), None)
    return cache.setdefault(key, value)


class Placement(NamedTuple):
    """Where a run's results go: `into` given arrays, and the others to new ones, on the device or the host.

    One that `is_standing` always comes with the same inputs.
    """

    into: Sequence[Any]
    on_device: bool
    stream: int | None
    is_standing: bool = False


def _first_raised(flags: Array) -> int | None:
    place = flags.tobytes().find(1)
    return None if place < 0 else place // FLAG_SPACING


class Context(ABC, Generic[B]):
    """Scratch memory, and each segment bound to the sizes that it has had lately. Not thread-safe.

    Each method takes the number of a segment, its inputs, and the values of the symbols.
    """

    #: The handle of its CUDA stream.
    stream: int | None = None
    #: Runs a segment so many times, given the addresses of each input and each result in every trip.
    repeat: Callable[[int, Sequence[Array], Sequence[Array], Sizes, int], None] | None = None

    def __init__(self, executor: Executor) -> None:
        self.executor, self.plan = executor, executor.plan
        count = max((len(segment.alarms) for segment in self.plan.segments), default=0)
        self._flag_memory, self.flags = executor.flags(count)
        #: What `exchange` has worked out for the arrays of recent calls.
        self.calls: dict[Any, Any] = {}
        self._is_needed: Callable[[Step], bool] = lambda step: True
        self._names = [[symbol.name for symbol in segment.symbols] for segment in self.plan.segments]
        self._bound: list[dict[tuple[int, ...], B]] = [{} for _ in self.plan.segments]

    def adopt(self, executor: Executor) -> None:
        """Goes over to other weights for the same plan."""
        self.unbind()
        self.executor = executor

    def checked_run(
        self,
        number: int,
        inputs: list[Array],
        sizes: Sizes,
        watchful: bool = True,
        placement: Placement | None = None,
    ) -> list[Array]:
        """Its outputs, then its taps. Unless it is `watchful`, a tensor may leave its range."""
        segment = self.plan.segments[number]
        if segment.alarms:
            self.flags.fill(0)  # A run that was interrupted or timed may have left one.
        results = self.run(number, inputs, sizes, placement)
        for check in segment.checks:
            check.verify(results.pop(0).item(), sizes)
        if watchful and segment.alarms:
            self.raise_alarm(segment)
        return results

    def run_again(self, placement: Placement) -> bool:
        """A quick way for a standing call whose arrays are all given. Unless that went well, it must still be run."""
        return False

    def raise_alarm(self, segment: Segment) -> None:
        if (flag := _first_raised(self.flags)) is not None:
            raise RangeError(segment.alarms[flag])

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

    def wait(self, stream: int | None) -> None:
        """Until all that is on a CUDA stream is done."""

    @abstractmethod
    def bind(self, segment: Segment, sizes: Sizes) -> B: ...

    @abstractmethod
    def run(
        self, number: int, inputs: Sequence[Array], sizes: Sizes, placement: Placement | None = None
    ) -> list[Array]:
        """Arrays with the results of the index checks, then the outputs and the taps."""

    @abstractmethod
    def time(self, number: int, inputs: Sequence[Array], sizes: Sizes, count: int) -> list[float]:
        """Seconds for each of `count` runs, not counting copies to and from a device."""

    @abstractmethod
    def pace(self, number: int, inputs: Sequence[Array], sizes: Sizes) -> float:
        """Seconds for one run among many that follow each other, as a kernel does inside a model."""

    @abstractmethod
    def profile(self, number: int, inputs: Sequence[Array], sizes: Sizes) -> list[float]:
        """Seconds for each step of one run."""


class Memory(Protocol):
    @property
    def address(self) -> int: ...


class Executor(ABC):
    """Loaded code, and one set of weights. `addresses` are those of the fixed blocks that inference reads."""

    def __init__(self, program: Program) -> None:
        self.plan = plan = program.plan
        fixed = set(plan.numbers("weight", "derived"))
        self._kept = fixed.intersection(block for step in plan.steps for block in step.reads)
        self.addresses: dict[int, int] = {}
        self._owners: dict[int, object] = {}
        self._derive(program, plan.setup, plan.numbers("weight"))

    def refitted(self, program: Program, names: Collection[str]) -> Self:
        """One for a program that differs only in these weights. It shares all that does not depend on them."""
        blocks, weights = self.plan.blocks, list(program.weights)
        changed = {n for n in self.plan.numbers("weight") if weights[blocks[n].number][0] in names}
        new = copy.copy(self)
        new._derive(program, to_replay(self.plan, changed, self._kept), changed)
        return new

    def _derive(self, program: Program, steps: Sequence[Step], changed: Collection[int]) -> None:
        """Places the changed weights, and runs these recipes into new memory."""
        plan, is_first = self.plan, not self.addresses
        touched = {*changed, *(block for step in steps for block in step.reads + step.writes)}
        written = {*changed, *(block for step in steps for block in step.writes)}
        flags = {block for block in touched if plan.blocks[block].kind == "flag"}
        arrays = [array for _, array in program.weights]
        sources = {n: arrays[plan.blocks[n].number] for n in touched if plan.blocks[n].kind == "weight"}
        addresses, owners = dict(self.addresses), dict(self._owners)
        for block, source in sources.items():
            if (address := self.address_of(source)) is not None:
                addresses[block], owners[block] = address, source
        in_place = {block for block in sources if owners.get(block) is sources[block]}
        lasting, passing = (
            sorted((written & self._kept) - in_place),
            sorted(touched - self._kept - flags - in_place),
        )
        # What a refit makes gets memory of its own, so that the next one can free it piece by piece.
        for group in (passing, *([lasting] if is_first else [[block] for block in lasting])):
            offsets, nbytes = plan.layout(group, {})
            memory = self.allocate(nbytes)
            addresses |= {block: memory.address + offset for block, offset in offsets.items()}
            owners |= dict.fromkeys(group, memory)
        _memory, raised = self.flags(len(plan.setup_alarms))
        raised.fill(0)
        addresses |= {block: raised.ctypes.data + FLAG_SPACING * plan.blocks[block].number for block in flags}
        self.run_recipes(
            {block: sources[block] for block in (*lasting, *passing) if block in sources}, steps, addresses
        )
        if (flag := _first_raised(raised)) is not None:
            raise RangeError(plan.setup_alarms[flag])
        self.addresses = {block: addresses[block] for block in self._kept}
        self._owners = {block: owners[block] for block in self._kept}

    @abstractmethod
    def context(self) -> Context[Any]: ...

    @abstractmethod
    def allocate(self, nbytes: int) -> Memory: ...

    @abstractmethod
    def flags(self, count: int) -> tuple[object, Array]:
        """Host memory that kernels can write, and what keeps it alive."""

    @abstractmethod
    def address_of(self, weight: Tensor) -> int | None:
        """If kernels can read it where it is."""

    def owned(self, array: Tensor, on_device: bool = False) -> Tensor:
        """A copy, which stays on the device if it is there and can be used there."""
        return np.array(array, array.dtype.newbyteorder("="), order="C")

    @abstractmethod
    def run_recipes(
        self, uploads: Mapping[int, Tensor], steps: Sequence[Step], addresses: Mapping[int, int]
    ) -> None:
        """Copies weights to their blocks, runs the steps, and waits for them."""


def executor_for(program: Program, threads: int | None = None) -> Executor:
    """Loads the code and runs the weight recipes. Only the libraries of the program's target are imported."""
    try:
        if program.plan.target.startswith("cuda"):
            gpu.require_packages("cuda.bindings")
            from tensorkiln.runtime.cuda import CudaExecutor

            return CudaExecutor(program)
        from tensorkiln.runtime.cpu import CpuExecutor

        return CpuExecutor(program, threads)
    except MemoryError as error:
        raise Error(f"out of memory while loading the engine: {error}") from error
