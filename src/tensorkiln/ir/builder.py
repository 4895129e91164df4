"""Making graphs: shape inference, sharing of equal values, and folding of small constants."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from tensorkiln.errors import Error
from tensorkiln.ir import dims, folding
from tensorkiln.ir import primitives as p
from tensorkiln.ir.dims import Dim, Shape
from tensorkiln.ir.graph import Origin, Value
from tensorkiln.ir.scalar import operand_type, result_type
from tensorkiln.ir.signature import Requirement
from tensorkiln.ir.types import BOOL, I32, I64, Array, DType, Number, as_number


class Builder:
    """Every value that is made takes the current `origins`. Operands that do not fit raise `Error`."""

    def __init__(self) -> None:
        self.origins: set[Origin] = set()
        self.requirements: MutableMapping[Dim, Requirement] = {}
        self.serials = itertools.count()
        self._made: MutableMapping[tuple[object, ...], Value] = {}

    def add(self, op: p.Op, inputs: Sequence[Value], dtype: DType, shape: Sequence[Dim]) -> Value:
        inputs, shape = tuple(inputs), tuple(shape)
        if isinstance(op, p.Product) and not op.nodes:
            op = replace(op, nodes=tuple(origin.name for origin in sorted(self.origins)))
        value = self._simpler(op, inputs, dtype, shape)
        if value is None:
            # Keyed by repr, because 0.0 == -0.0 and NaN != NaN.
            key = (repr(op), inputs, dtype, shape)
            value = self._made.get(key) or self._made.setdefault(key, Value(self, op, inputs, dtype, shape))
            if inputs:
                value.origins |= self.origins
        return value

    def _simpler(self, op: p.Op, inputs: tuple[Value, ...], dtype: DType, shape: Shape) -> Value | None:
        if isinstance(op, p.View):
            x = inputs[0]
            if x.shape == shape and op in (p.Reshape(), p.Broadcast(), *_identities(len(shape))):
                return x
            if isinstance(x.op, p.Fill):
                return self.add(x.op, [], dtype, shape)
        if isinstance(op, p.Map) and shape and all(isinstance(x.op, p.Fill) for x in inputs):
            scalars = [self.add(x.op, [], x.dtype, ()) for x in inputs]
            return self.broadcast(self.add(op, scalars, dtype, ()), shape)
        folded = folding.fold(op, inputs, dtype, shape)
        return None if folded is None else self.literal(folded, dtype)

    @property
    def where(self) -> str:
        return " and ".join(map(str, sorted(self.origins)))

    def require(self, slack: Dim, message: str, *shown: Dim) -> None:
        """Demands slack >= 0: now if that can be decided, otherwise whenever the model is run."""
        if dims.bounds(slack)[1] < 0:
            raise Error(f"{message} (here {' and '.join(map(str, shown))})" if shown else message)
        if slack not in self.requirements and not dims.at_most(0, slack):
            self._defer(Requirement(slack, f"{self.where}: {message}".removeprefix(": "), shown))

    def _defer(self, requirement: Requirement) -> None:
        self.requirements[requirement.slack] = requirement

    def require_equal(self, a: Dim, b: Dim, message: str) -> None:
        """Fails with this message unless two sizes are equal: now if that can be decided, else at each run."""
        self.require(a - b, message, a, b)
        self.require(b - a, message, a, b)

    def conform(self, x: Value, shape: Sequence[Dim], message: str) -> Value:
        """`x` under another spelling of its shape."""
        if x.rank != len(shape):
            raise Error(f"{message} (here {dims.show(x.shape)} and {dims.show(shape)})")
        for have, want in zip(x.shape, shape):
            self.require_equal(have, want, message)
        return self.slice(x, [0] * x.rank, shape)

    def axis(self, axis: int, rank: int) -> int:
        """The axis counted from the start, or an error if there is no such axis."""
        if not -rank <= axis < rank:
            raise Error(f"axis {axis} is out of range for rank {rank}")
        return axis % rank

    # Sources

    def fill(self, value: Number, dtype: DType, shape: Sequence[Dim] = ()) -> Value:
        """One number in every element."""
        return self.add(p.Fill(as_number(value, dtype)), [], dtype, shape)

    def literal(self, elements: Array | Sequence[Dim] | Dim, dtype: DType = I64) -> Value:
        """A small constant, whose elements may be symbolic sizes."""
        array = elements if isinstance(elements, np.ndarray) else np.asarray(elements, object)
        flat: tuple[Any, ...]
        if any(isinstance(e, dims.Poly) for e in array.flat):
            flat = tuple(e if isinstance(e, dims.Poly) else int(e) for e in array.flat)
        else:
            flat = tuple(array.astype(dtype, copy=False).ravel().tolist())
            if len(set(map(repr, flat))) == 1:
                return self.add(p.Fill(flat[0]), [], dtype, array.shape)
        return self.add(p.Literal(flat), [], dtype, array.shape)

    def size(self, dim: Dim, dtype: DType) -> Value:
        """A size as a scalar tensor."""
        return self.literal(dim).cast(dtype)

    def iota(self, count: Dim) -> Value:
        """The int64 vector 0, 1, ..., count - 1."""
        return self.add(p.Iota(), [], I64, [count])

    # Maps

    def map(self, fn: str, *operands: Value | Number) -> Value:
        dtype = operand_type(fn, operands)
        values = [x if isinstance(x, Value) else self.fill(x, dtype) for x in operands]
        expected = [BOOL if fn == "select" and i == 0 else dtype for i in range(len(values))]
        if [x.dtype for x in values] != expected:
            raise Error(f"its operands have types {' and '.join(str(x.dtype) for x in values)}, which differ")
        shape = self.common_shape(*(x.shape for x in values))
        return self.add(p.Map(fn), [self.broadcast(x, shape) for x in values], result_type(fn, dtype), shape)

    def common_shape(self, *shapes: Shape) -> Shape:
        """The shape that NumPy's broadcasting gives."""
        result: list[Dim] = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis, size in enumerate(shape, len(result) - len(shape)):
                result[axis] = _broadcast_size(result[axis], size)
        return tuple(result)

    # Views

    def reshape(self, x: Value, shape: Sequence[Dim]) -> Value:
        """The same elements in this shape. No size is inferred from a -1."""
        self.require_equal(x.size, dims.product(shape), "a reshape must keep the number of elements")
        return self.add(p.Reshape(), [x], x.dtype, shape)

    def transpose(self, x: Value, perm: Sequence[int]) -> Value:
        """The axes in this order, each counted from the start."""
        if sorted(perm) != list(range(x.rank)):
            raise Error(f"{list(perm)} is not an order for the axes of shape {dims.show(x.shape)}")
        return self.add(p.Transpose(tuple(perm)), [x], x.dtype, [x.shape[axis] for axis in perm])

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        """As NumPy's `moveaxis`."""
        perm = [axis for axis in range(x.rank) if axis != source % x.rank]
        perm.insert(destination % x.rank, source % x.rank)
        return self.transpose(x, perm)

    def broadcast(self, x: Value, shape: Sequence[Dim]) -> Value:
        """As NumPy's `broadcast_to`."""
        message = "sizes must be equal, or 1, to broadcast"
        if x.rank > len(shape):
            raise Error(f"shape {dims.show(x.shape)} cannot broadcast to {dims.show(shape)}")
        x = self.reshape(x, (*[1] * (len(shape) - x.rank), *x.shape))
        x = self.conform(
            x, [want if _is_cut_of(have, want) else have for have, want in zip(x.shape, shape)], message
        )
        for have, want in zip(x.shape, shape):
            if have not in (1, want):
                distances = (dims.maximum(have - other, other - have) for other in (1, want))
                self.require(-dims.minimum(*distances), message, have, want)
        return self.add(p.Broadcast(), [x], x.dtype, shape)

    def slice(
        self, x: Value, starts: Sequence[Dim], shape: Sequence[Dim], steps: Sequence[Dim] = ()
    ) -> Value:
        return self.add(p.Slice(tuple(starts), tuple(steps or [1] * x.rank)), [x], x.dtype, shape)

    def narrow(self, x: Value, axis: int, start: Dim, count: Dim) -> Value:
        """`count` elements along one axis. They must lie inside it."""
        return self.slice(x, replaced([0] * x.rank, axis, start), replaced(x.shape, axis, count))

    def flip(self, x: Value, axis: int) -> Value:
        """As NumPy's `flip`."""
        return self.slice(
            x, replaced([0] * x.rank, axis, x.shape[axis] - 1), x.shape, replaced([1] * x.rank, axis, -1)
        )

    def pad(self, x: Value, before: Sequence[Dim], shape: Sequence[Dim], value: Number = 0) -> Value:
        """`x` inside a tensor of this shape, after so many elements along each axis."""
        if tuple(shape) == x.shape and all(amount == 0 for amount in before):
            return x
        if all(
            dims.at_most(b, 0) and dims.at_most(n - b, size) for b, n, size in zip(before, shape, x.shape)
        ):
            return self.slice(x, [-amount for amount in before], shape)
        return self.add(p.Pad(tuple(before), as_number(value, x.dtype)), [x], x.dtype, shape)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        """As NumPy's `concatenate`."""
        axis = self.axis(axis, parts[0].rank)
        parts = [part for part in parts if part.shape[axis : axis + 1] != (0,)] or parts[:1]
        first, message = parts[0], "the other axes of joined tensors must have equal sizes"
        if any(part.dtype != first.dtype or part.rank != first.rank for part in parts):
            raise Error("joined tensors must have the same type and rank")
        parts = [self.conform(x, replaced(first.shape, axis, x.shape[axis]), message) for x in parts]
        shape = replaced(first.shape, axis, sum(part.shape[axis] for part in parts))
        return first if len(parts) == 1 else self.add(p.Concat(axis), parts, first.dtype, shape)

    def gather(self, x: Value, sources: Sequence[int | Value], shape: Sequence[Dim]) -> Value:
        """Each axis of `x` is indexed by an axis of the result, or by a tensor that broadcasts to it."""
        axes, indices = self._indexing(sources, shape)
        return self.add(p.Gather(axes), [x, *indices], x.dtype, shape)

    def _indexing(
        self, sources: Sequence[int | Value], shape: Sequence[Dim]
    ) -> tuple[tuple[int | None, ...], list[Value]]:
        indices = [self.broadcast(source.cast(I64), shape) for source in sources if isinstance(source, Value)]
        return tuple(source if isinstance(source, int) else None for source in sources), indices

    def take(self, x: Value, axis: int, indices: Value) -> Value:
        """As NumPy's `take`. Indices that come from data must be `checked`."""
        axis = self.axis(axis, x.rank)
        after = x.shape[axis + 1 :]
        shape = (*x.shape[:axis], *indices.shape, *after)
        lookup = self.reshape(indices, (*indices.shape, *[1] * len(after)))
        return self.gather(x, [*range(axis), lookup, *range(axis + indices.rank, len(shape))], shape)

    def take_along(self, x: Value, axis: int, indices: Value) -> Value:
        """As NumPy's `take_along_axis`."""
        axis = self.axis(axis, x.rank)
        return self.gather(x, [*range(axis), indices, *range(axis + 1, x.rank)], indices.shape)

    def scatter(
        self, x: Value, sources: Sequence[int | Value], updates: Value, kind: str | None = None
    ) -> Value:
        """Each axis of `x` is indexed by an axis of the updates, or by a tensor that broadcasts to them."""
        if x.dtype != updates.dtype:
            raise Error(f"its operands have types {x.dtype} and {updates.dtype}, which differ")
        axes, indices = self._indexing(sources, updates.shape)
        return self.add(p.Scatter(axes, kind), [x, updates, *indices], x.dtype, x.shape)

    def along(self, vector: Value, axis: int, rank: int) -> Value:
        """A vector, shaped to broadcast along one axis of a tensor of this rank."""
        return self.reshape(vector, replaced([1] * rank, axis, vector.size))

    def scan(self, kind: str, x: Value, axis: int) -> Value:
        """The running "sum", "prod", "max" or "min"."""
        axis = self.axis(axis, x.rank)
        return x if x.shape[axis] == 1 else self.add(p.Scan(kind, axis), [x], x.dtype, x.shape)

    def compact(self, chosen: Value, count: Dim) -> Value:
        """The positions of the first `count` true elements along the last axis. Spare places hold zero."""
        *rows, size = chosen.shape
        # Every other element goes to one more place, which is then cut off.
        limit = self.size(count, I32)
        places = chosen.select((self.scan("sum", chosen.cast(I32), len(rows)) - 1).apply("min", limit), limit)
        positions = self.broadcast(self.iota(size), chosen.shape)
        packed = self.scatter(self.fill(0, I64, (*rows, count + 1)), [*range(len(rows)), places], positions)
        return self.narrow(packed, len(rows), 0, count)

    # Anchors

    def reduce(self, kind: str, x: Value, axes: Sequence[int]) -> Value:
        """The "sum", "prod", "max" or "min". The axes stay, with size 1."""
        axes = tuple(sorted({self.axis(axis, x.rank) for axis in axes if x.shape[axis] != 1}))
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return self.add(p.Reduce(kind, axes), [x], x.dtype, shape) if axes else x

    def mean(self, x: Value, axes: Sequence[int]) -> Value:
        """The axes stay, with size 1."""
        return self.reduce("sum", x, axes) / self.size(dims.product(x.shape[axis] for axis in axes), x.dtype)

    def matmul(self, a: Value, b: Value) -> Value:
        """Over the last two axes. The others broadcast."""
        if a.dtype != b.dtype:
            raise Error(f"its operands have types {a.dtype} and {b.dtype}, which differ")
        b = self.conform(b, replaced(b.shape, -2, a.shape[-1]), "the inner sizes of a product must be equal")
        if b.rank > 2:
            batch = self.common_shape(a.shape[:-2], b.shape[:-2])
            a, b = (self.broadcast(x, batch + x.shape[-2:]) for x in (a, b))
        return self.add(p.MatMul(), [a, b], a.dtype, (*a.shape[:-1], b.shape[-1]))


def replaced(sizes: Sequence[Dim], axis: int, size: Dim) -> Shape:
    result = list(sizes)
    result[axis] = size
    return tuple(result)


def _identities(rank: int) -> tuple[p.Op, ...]:
    return p.Transpose(tuple(range(rank))), p.Slice((0,) * rank, (1,) * rank)


def _is_cut_of(have: Dim, want: Dim) -> bool:
    """Whether `have` is min(want, n) with n > 1, as when a table is sliced. Then it cannot stretch."""
    call = dims.as_call(have, "min")
    return call is not None and want in (call.a, call.b) and dims.at_most(2, call.a + call.b - want)


def _broadcast_size(a: Dim, b: Dim) -> Dim:
    if a == b or b == 1 or _is_cut_of(b, a):
        return a
    if a == 1 or _is_cut_of(a, b) or isinstance(b, int):
        return b
    # Either of two symbolic sizes may be the 1. The other may be 0, which the maximum alone would miss.
    return a if isinstance(a, int) else dims.minimum(dims.maximum(a, b), a * b)


@contextmanager
def collector_paused() -> Iterator[None]:
    """For building graphs. Python's collector would walk them again and again, and take half of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
