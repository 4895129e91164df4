"""The builder that lowerings write to. It knows the node being lowered, and turns tensors into sizes."""

from __future__ import annotations

from collections.abc import Collection, MutableMapping, Sequence
from typing import TypeVar

import numpy as np
import onnx_ir

from tensorkiln.errors import Error
from tensorkiln.frontend import vocabulary
from tensorkiln.ir import dims, flow, folding, sizing, types
from tensorkiln.ir import primitives as p
from tensorkiln.ir.builder import Builder
from tensorkiln.ir.dims import MAX_SIZE, Dim, Symbol
from tensorkiln.ir.evaluate import compute, evaluate_values
from tensorkiln.ir.graph import Value, ancestry
from tensorkiln.ir.narrow import NARROW
from tensorkiln.ir.signature import NO_BAD_INDEX, IndexCheck, Requirement
from tensorkiln.ir.types import BOOL, I32, I64, Array, DType

Ints = Value | Sequence[Dim]
#: An attribute with a number for each axis, which may be left out.
Lengths = Sequence[int] | None
T = TypeVar("T")

#: Kernels are tuned for this value of a size that comes from data.
TYPICAL_COUNT = 64
#: The most elements that are computed while a model is read, to learn a shape or check constant indices.
LARGEST_EVALUATED = 2**22


class Unsupported(Error):
    """What a valid model may hold but we do not. Unlike a mismatch of shapes, no branch excuses it."""


def choice(attribute: str, value: T, options: Collection[T]) -> T:
    if value not in options:
        raise Unsupported(f"{attribute}={value!r} is not supported")
    return value


def supported(dtype: DType) -> DType:
    if not types.is_plain(dtype) and dtype not in NARROW:
        raise Unsupported(f"tensors of type {'string' if dtype.kind in 'OSU' else dtype} are not supported")
    # NumPy prints '<f4' and float32 differently, and kernels are known by their text.
    return np.dtype(dtype.type)


def element_type(code: int) -> DType:
    if code not in list(onnx_ir.DataType):
        raise Unsupported(f"element type {code} is unknown to the installed onnx-ir")
    return supported(onnx_ir.DataType(code).numpy())


def may_be_negative(size: Dim) -> bool:
    """Whether it comes from a tensor's elements, and so can be anything, unlike sums of sizes."""
    return any(symbol.low < 0 for symbol in dims.symbols_in([size])) and not dims.at_most(0, size)


class Context(Builder):
    """`steps`, `checks` and `tensors` are those of the branch or body being built; `visible` holds its symbols."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[flow.Step[Value]] = []
        self.checks: dict[IndexCheck, Value] = {}
        self.tensors: dict[str, Value] = {}
        self.visible: set[Symbol] = set()
        self.input_symbols: set[Symbol] = set()
        self.on_inputs: list[Requirement] = []
        self.rankings: dict[Value, tuple[Value, int]] = {}
        self.output_names: Sequence[str] = ()
        self.depth = 0
        self._read: MutableMapping[Value | Dim, list[Dim]] = {}
        #: The model's constants that were read; those of them that are weights; and those that decide shapes.
        self.read: dict[str, Array] = {}
        self.weights: dict[str, Array] = {}
        self.structural: set[str] = set()
        #: Their names by the identity of their arrays, and the small ones that must stay weights.
        self.weight_names: dict[int, str] = {}
        self.parameters: Collection[str] = ()

    def add(self, op: p.Op, inputs: Sequence[Value], dtype: DType, shape: Sequence[Dim]) -> Value:
        vocabulary.check(op, inputs)
        return super().add(op, inputs, dtype, shape)

    def _defer(self, requirement: Requirement) -> None:
        super()._defer(requirement)
        early = not self.depth and self.input_symbols.issuperset(
            dims.symbols_in([requirement.slack, *requirement.shown])
        )
        (self.on_inputs if early else self.steps).append(requirement)

    def stored(self, name: str, array: Array) -> Value:
        """Data from the model. Float tensors stay weights, so that what is derived from them is a recipe."""
        dtype = supported(array.dtype)
        # What a function's body holds is not the model's, and one name may stand for several such tensors.
        name = self.weight_names.setdefault(id(array), f"{name}#{len(self.weight_names)}#")
        self.read[name] = array
        if (
            array.size <= (folding.LARGEST_LITERAL if dtype.kind in "iub" else 1)
            and name not in self.parameters
        ):
            if dtype in (I64, BOOL):
                self.structural.add(name)
            return self.literal(array, dtype)
        self.weights[name] = array
        return self.add(p.Weight(name, array), [], dtype, array.shape)

    def tensor(self, given: Value | Sequence[float] | float, dtype: DType) -> Value:
        return given if isinstance(given, Value) else self.literal(np.asarray(given), dtype)

    def scalar(self, value: Value) -> Value:
        return self.reshape(value, ())

    def known(self, value: Value) -> Array | None:
        """The elements of a constant, unless that would take long to compute. They may be symbolic sizes."""
        if (elements := folding.elements(value)) is not None:
            return elements
        if not value.static or any(dims.resolve(v.size) > LARGEST_EVALUATED for v in ancestry([value])):
            return None
        self.structural.update(v.op.name for v in ancestry([value]) if isinstance(v.op, p.Weight))
        return evaluate_values([value], {}, {})[0]

    # Sizes

    def symbol(self, low: int = 0, high: int = MAX_SIZE, typical: int = TYPICAL_COUNT) -> Symbol:
        name = f"{min(self.origins).name if self.origins else 'size'}#{next(self.serials)}"
        symbol = Symbol(name, low, max(high, low + 1), min(max(typical, low), high))
        self.visible.add(symbol)
        return symbol

    def sizes(self, value: Ints) -> list[Dim]:
        """The elements as symbolic integers. Any that depend on data are read by the host when it is run."""
        elements = self._symbolic(value.cast(I64)).flat if isinstance(value, Value) else value
        return [e if isinstance(e, dims.Poly) else int(e) for e in elements]

    def _symbolic(self, value: Value, depth: int = 8) -> Array:
        if (elements := self.known(value)) is not None:
            return elements.astype(object)
        if not folding.is_small(value.shape):
            raise Unsupported(f"a tensor of shape {dims.show(value.shape)} cannot be used as a list of sizes")
        shape = dims.resolve_shape(value.shape)
        # Looking through what only rearranges keeps the constant part of a shape constant.
        moves = isinstance(value.op, p.View | p.Concat) or (
            value.fn == "cast" and value.inputs[0].dtype == I32
        )
        is_fixed = all(folding.is_small(x.shape) for x in value.inputs) and not dims.symbols_in(
            p.positions(value.op)
        )
        if depth and moves and is_fixed:
            parts = [self._symbolic(x, depth - 1) for x in value.inputs]
            return parts[0] if value.fn else compute(value.op, parts, value.dtype, shape, {})
        if value not in self._read:
            symbols = tuple(self.symbol(-MAX_SIZE, typical=int(n)) for n in self._typical(value).flat)
            self.steps.append(flow.Read(value, symbols))
            self._read[value] = [symbol.dim for symbol in symbols]
        return np.array(self._read[value], object).reshape(shape)

    def _typical(self, value: Value) -> Array:
        """What comes only from sizes can be computed for the sizes that kernels are tuned for."""
        sizes, order = sizing.typical(self.visible), ancestry([value])
        if all(folding.is_small(v.shape) and not isinstance(v.op, p.Input | p.Received) for v in order):
            return evaluate_values([value], {}, sizes)[0]
        return np.full(dims.resolve_shape(value.shape), TYPICAL_COUNT)

    def settle(self, size: Dim, low: int = -MAX_SIZE) -> Dim:
        """A symbol for a formula over data, so that the formulas built on it stay small. `low` is assumed."""
        return self.named(size, low) if any(symbol.low < 0 for symbol in dims.symbols_in([size])) else size

    def named(self, size: Dim, low: int = 0) -> Dim:
        if isinstance(size, int):
            return size
        low = max(low, dims.bounds(size)[0])
        if (earlier := self._read.get(size)) is None or dims.bounds(earlier[0])[0] < low:
            typical = dims.resolve(size, sizing.typical(dims.symbols_in([size])))
            symbol = self.symbol(low, min(dims.bounds(size)[1], MAX_SIZE), typical)
            self.steps.append(flow.Let(symbol, size))
            self._read[size] = [symbol.dim]
        return self._read[size][0]

    def extents(self, value: Ints) -> list[Dim]:
        """`sizes` that must be fit for the axes of a tensor."""
        sizes = self.sizes(value)
        for size in sizes:
            self.require(size, "a size must not be negative", size)
            if dims.bounds(size)[0] > MAX_SIZE or may_be_negative(size):
                self.require(MAX_SIZE - 1 - size, f"a size must be below {MAX_SIZE:,}", size)
        return [self.settle(size, 0) if may_be_negative(size) else size for size in sizes]

    def ints(self, value: Ints) -> list[int]:
        """`sizes` that must be constant."""
        sizes = self.sizes(value)
        if dims.symbols_in(sizes):
            raise Unsupported(f"{dims.show(sizes)} must be constant here")
        return list(dims.resolve_shape(sizes))

    # Axes

    def chosen(self, axes: Ints, rank: int) -> list[list[Dim]]:
        """For each entry of `axes`, a 1 at the axis that it names and 0 at the others.

        The flags are symbolic where axes are known only at run time, so one formula serves both cases.
        """
        flags = []
        for axis in self.sizes(axes):
            self.require(
                dims.minimum(rank - 1 - axis, rank + axis), f"an axis is out of range for rank {rank}", axis
            )
            flags.append([self.settle(dims.equal(axis % rank, number), 0) for number in range(rank)])
        return flags

    def marked(self, axes: Ints, rank: int) -> list[Dim]:
        """For each axis, whether it is among `axes`."""
        flags = self.chosen(axes, rank)
        return [self.named(dims.minimum(sum(row[axis] for row in flags), 1)) for axis in range(rank)]

    def by_axis(self, axes: Ints, values: Sequence[Dim], defaults: Sequence[Dim]) -> list[Dim]:
        """`defaults`, with each of `values` at the matching one of `axes`."""
        result = list(defaults)
        for flags, value in zip(self.chosen(axes, len(defaults)), values, strict=True):
            result = [old + flag * (value - old) for old, flag in zip(result, flags)]
        return [
            (self.named if dims.symbols_in(self.sizes(axes)) else self.settle)(size, -MAX_SIZE)
            for size in result
        ]

    def without(self, sizes: Sequence[Dim], dropped: Sequence[Dim], count: int) -> list[Dim]:
        """`sizes` without the `count` of them that are flagged."""
        self.require_equal(sum(dropped), count, "an axis must not be named twice")
        places = [axis - sum(dropped[:axis]) for axis in range(len(sizes))]
        kept = [
            sum(
                (1 - flag) * dims.equal(place, axis) * size
                for size, flag, place in zip(sizes, dropped, places)
            )
            for axis in range(len(sizes) - count)
        ]
        return list(map(self.named, kept)) if dims.symbols_in(dropped) else kept

    def checked(self, indices: Value, extent: Dim) -> Value:
        """`indices` as int64, with a check that each lies in -extent..extent-1."""
        if indices.dtype.kind != "i":
            raise Error(f"indices must be signed integers, not {indices.dtype}")
        indices, limit = indices.cast(I64), self.literal(extent)
        if indices.static and (known := self.known(indices)) is not None:
            for index in map(int, (known.min(), known.max()) if known.size else ()):
                self.require(
                    extent - max(index + 1, -index),
                    f"index {index} is out of range for the size of its axis",
                    extent,
                )
            return indices
        outside = (indices < -limit) | (indices >= limit)
        bad = outside.select(indices.apply("max", NO_BAD_INDEX + 1), NO_BAD_INDEX)
        worst = self.reshape(self.reduce("max", bad, range(bad.rank)), ())
        check = IndexCheck(self.where, extent)
        self.checks[check] = worst.apply("max", self.checks[check]) if check in self.checks else worst
        return indices
