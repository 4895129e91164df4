"""Loose values that are stored, and which of them share a kernel."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from tensorkiln.ir import expr
from tensorkiln.ir import primitives as p
from tensorkiln.ir.builder import replaced
from tensorkiln.ir.dims import Axis, Shape
from tensorkiln.ir.expr import Expr
from tensorkiln.ir.graph import Value
from tensorkiln.ir.stage import stride
from tensorkiln.schedule.elements import Elements
from tensorkiln.schedule.fusion import axes_for

#: How many elements a shared kernel may work out at each of its points.
_MOST_PIECES = 9


class Copy(NamedTuple):
    """`destination` is the value itself, a concatenation that it is a part of, or a scatter that starts from it."""

    value: Value
    destination: Value

    @property
    def is_scatter(self) -> bool:
        return self.value is self.destination and isinstance(self.value.op, p.Scatter)

    def element(self, elements: Elements, index: Shape) -> Expr:
        return (elements.compute if self.value is self.destination else elements.read)(self.value, index)


def _indices(shape: Shape, axes: Sequence[Axis]) -> list[Shape]:
    """Those that cover `shape` from the points of `axes`. Along one axis but the last, it may be a multiple."""
    index, extents = tuple(axis.dim for axis in axes), tuple(axis.extent for axis in axes)
    if shape == extents:
        return [index]
    for number, count in itertools.product(range(len(axes) - 1), range(2, _MOST_PIECES)):
        if shape == replaced(extents, number, count * (step := extents[number])):
            return [replaced(index, number, index[number] + piece * step) for piece in range(count)]
    return []


def pieces(copies: Sequence[Copy]) -> tuple[tuple[Axis, ...], list[tuple[Copy, Shape]]]:
    """The axes of a kernel for all of them, and what it stores at each point; nothing if there can be none."""
    for axes in (axes_for(copy.value.shape) for copy in copies):
        indices = [_indices(copy.value.shape, axes) for copy in copies]
        if all(indices) and sum(map(len, indices)) <= _MOST_PIECES:
            return axes, [(copy, index) for copy, each in zip(copies, indices) for index in each]
    return (), []


def _sources(copy: Copy, stored: Container[Value]) -> set[Value]:
    """The tensors that it reads; none if it must stay alone, as for a tactic that changes the layout."""
    if copy.is_scatter or copy.value.static or not copy.value.shape:
        return set()
    elements, axes = Elements(stored), axes_for(copy.value.shape)
    element = copy.element(elements, tuple(axis.dim for axis in axes))
    loads = [node for node in expr.walk([element]) if node.op == "load"]
    in_order = all(stride(load.indices[0], axes[-1]) in (0, 1) for load in loads)
    return {value for value in elements.buffers if in_order and not value.static}


def batches(copies: Sequence[Copy], stored: Container[Value]) -> Iterator[list[Copy]]:
    """In order. Neighbours share a kernel if they read the same tensor, and neither reads the other."""
    batch, read = list[Copy](), set[Value]()
    for copy in copies:
        sources = _sources(copy, stored) if len(copies) > 1 else set()
        is_free = sources.isdisjoint(earlier.destination for earlier in batch)
        if batch and not (read & sources and is_free and pieces([*batch, copy])[1]):
            yield batch
            batch, read = [], set()
        batch.append(copy)
        read |= sources
    if batch:
        yield batch
