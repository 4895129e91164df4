"""What happens between straight runs of kernels: branches, loops, sizes read from data, and host operators.

The steps are generic in how they name tensors: by graph values as the frontend writes them, and by numbered
slots once `partition` has cut the graph. The engine and the evaluator share the interpreter.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from tensorkiln.errors import Error
from tensorkiln.ir import dims, host
from tensorkiln.ir.dims import Dim, Shape, Sizes, Symbol
from tensorkiln.ir.signature import Requirement, TensorSpec
from tensorkiln.ir.types import Array, DType

T = TypeVar("T")


@dataclass(frozen=True)
class Run(Generic[T]):
    """A straight run of kernels."""

    segment: int
    inputs: tuple[T, ...]
    results: tuple[T, ...]


@dataclass(frozen=True)
class Read(Generic[T]):
    """Gives each symbol the value of one element of `source`."""

    source: T
    symbols: tuple[Symbol, ...]


@dataclass(frozen=True)
class Let:
    symbol: Symbol
    size: Dim

    @property
    def as_requirements(self) -> tuple[Requirement, ...]:
        return tuple(
            Requirement(sign * (self.symbol.dim - self.size), "", (self.symbol.dim, self.size))
            for sign in (1, -1)
        )


@dataclass(frozen=True)
class Measure(Generic[T]):
    """Gives the `fresh` symbols in `shape` the sizes that `source` has there, and checks the others."""

    source: T
    shape: Shape
    fresh: tuple[Symbol, ...]
    where: str


@dataclass(frozen=True)
class Host(Generic[T]):
    """Calls the function of `ir.host` with this name. `attributes` is JSON."""

    function: str
    attributes: str
    inputs: tuple[T | None, ...]
    input_types: tuple[DType | None, ...]
    results: tuple[T, ...]
    result_types: tuple[DType, ...]
    where: str


@dataclass(frozen=True)
class Body(Generic[T]):
    steps: tuple[Step[T], ...]
    outputs: tuple[T, ...]


@dataclass(frozen=True)
class If(Generic[T]):
    condition: Dim
    then: Body[T]
    otherwise: Body[T]
    results: tuple[T, ...]
    where: str


@dataclass(frozen=True)
class Loop(Generic[T]):
    """Runs `body` at most `trips` times and, if `conditional`, only while the first carried value is true.

    The body sees the trip number as `counter` and the carried values as `carried`. It returns them for the
    next trip, then one row for each of `stacked`. The results are the carried values and the stacked rows.
    """

    trips: Dim | None
    conditional: bool
    initial: tuple[T, ...]
    counter: T
    carried: tuple[T, ...]
    body: Body[T]
    stacked: tuple[TensorSpec, ...]
    results: tuple[T, ...]
    where: str


@dataclass(frozen=True)
class Tap(Generic[T]):
    """Hands tensors to the caller under these names. It is `repeated` inside a loop."""

    names: tuple[str, ...]
    sources: tuple[T, ...]
    repeated: bool


Step = Tap[T] | Run[T] | Read[T] | Measure[T] | Host[T] | If[T] | Loop[T] | Let | Requirement


def bodies(step: Step[T]) -> tuple[Body[T], ...]:
    if isinstance(step, If):
        return step.then, step.otherwise
    return (step.body,) if isinstance(step, Loop) else ()


def every_step(steps: Sequence[Step[T]]) -> Iterator[Step[T]]:
    for step in steps:
        yield step
        for body in bodies(step):
            yield from every_step(body.steps)


def operands(step: Step[T]) -> tuple[T, ...]:
    """What a step needs as arrays, apart from what its bodies do."""
    match step:
        case Read(source) | Measure(source):
            return (source,)
        case Host(inputs=inputs) | Run(inputs=inputs) | Loop(initial=inputs):
            return tuple(x for x in inputs if x is not None)
    return ()


#: Runs the segment with this number on these inputs, at these sizes.
SegmentRunner = Callable[[int, list[Array], Sizes], Sequence[Array]]


class Interpreter:
    """One inference. `taken` collects the branches that ran, as (the node, whether it was `then`)."""

    def __init__(self, run_segment: SegmentRunner, inputs: Sequence[Array], sizes: Sizes) -> None:
        self.run_segment, self.inputs, self.sizes = run_segment, inputs, dict(sizes)
        self.slots: dict[int, Any] = dict(enumerate(inputs))
        self.taken: set[tuple[str, bool]] = set()
        self.tapped: dict[str, Array] = {}
        self.trips: dict[str, list[Array]] = {}

    def every_tap(self) -> dict[str, list[Array]]:
        """With an array for each time that the tensor was made."""
        return {name: [x] for name, x in self.tapped.items()} | self.trips

    def taps(self) -> dict[str, Array]:
        """A tensor in a loop has a first axis for the trips. If its shape changes, it is that of the last."""
        stacked = {
            n: np.stack(xs) if len({x.shape for x in xs}) == 1 else xs[-1] for n, xs in self.trips.items()
        }
        return self.tapped | stacked

    def run(self, body: Body[int]) -> list[Any]:
        slots = self.slots
        for step in body.steps:
            if isinstance(step, Run):
                results = self.run_segment(step.segment, [slots[slot] for slot in step.inputs], self.sizes)
                slots.update(zip(step.results, results))
            elif isinstance(step, Requirement):
                step.verify(self.sizes)
            elif isinstance(step, Read):
                for symbol, number in zip(step.symbols, slots[step.source].flat):
                    self._bind(symbol, int(number))
            elif isinstance(step, Let):
                self._bind(step.symbol, dims.resolve(step.size, self.sizes))
            elif isinstance(step, Tap):
                for name, source in zip(step.names, step.sources):
                    if step.repeated:
                        self.trips.setdefault(name, []).append(slots[source])
                    else:
                        self.tapped[name] = slots[source]
            elif isinstance(step, Measure):
                self._measure(step)
            elif isinstance(step, If):
                holds = dims.resolve(step.condition, self.sizes) != 0
                self.taken.add((step.where, holds))
                slots.update(zip(step.results, self.run(step.then if holds else step.otherwise)))
            else:
                slots.update(
                    zip(step.results, self.loop(step) if isinstance(step, Loop) else self._call(step))
                )
        return [slots[slot] for slot in body.outputs]

    def _bind(self, symbol: Symbol, number: int) -> None:
        # Positions such as the end of a slice may be extreme. Sizes have requirements of their own.
        self.sizes[symbol.name] = min(max(number, symbol.low), symbol.high)

    def _measure(self, step: Measure[int]) -> None:
        shape = self.slots[step.source].shape
        self.sizes |= {s.name: n for dim, n in zip(step.shape, shape) for s in step.fresh if s.dim == dim}
        if len(shape) != len(step.shape) or shape != dims.resolve_shape(step.shape, self.sizes):
            raise Error(
                f"{step.where} gave shape {dims.show(shape)} where {dims.show(step.shape)} was promised"
            )

    def _call(self, step: Host[int]) -> Sequence[Any]:
        given = [None if slot is None else self.slots[slot] for slot in step.inputs]
        try:
            return host.call(step.function, step.attributes, given, step.input_types, step.result_types)
        except Error as error:
            raise Error(f"{step.where}: {error}") from error

    def loop(self, step: Loop[int]) -> list[Any]:
        carried = [self.slots[slot] for slot in step.initial]
        rows: list[list[Array]] = []
        for trip in itertools.count() if step.trips is None else range(dims.resolve(step.trips, self.sizes)):
            if step.conditional and not carried[0].item():
                break
            self.slots[step.counter] = np.array(trip, np.int64)
            self.slots.update(zip(step.carried, carried))
            outputs = self.run(step.body)
            carried = outputs[: len(carried)]
            if step.stacked:
                rows.append(outputs[len(carried) :])
        if not rows:
            return carried + [
                np.empty((0, *dims.resolve_shape(s.shape, self.sizes)), s.dtype) for s in step.stacked
            ]
        if any(x.shape != first.shape for row in rows for x, first in zip(row, rows[0])):
            raise Error(f"{step.where}: a scan output must have the same shape in every trip")
        return carried + [np.stack(column) for column in zip(*rows)]
