"""The expression for one element of a value: views become index arithmetic and stored values become loads."""

from __future__ import annotations

from collections.abc import Container, Sequence

from tensorkiln.ir import dims, expr
from tensorkiln.ir import primitives as p
from tensorkiln.ir.builder import replaced
from tensorkiln.ir.dims import Dim, Shape
from tensorkiln.ir.expr import Buffer, Expr, Lookup
from tensorkiln.ir.graph import Value
from tensorkiln.ir.stage import Store
from tensorkiln.ir.types import BOOL

Guards = tuple[Dim, ...]


def inside(index: Sequence[Dim], shape: Shape) -> Guards:
    return expr.undecided(guard for i, size in zip(index, shape) for guard in (i, size - 1 - i))


class Elements:
    """Builds the expressions of one kernel, and numbers the buffers that they use."""

    def __init__(self, stored: Container[Value]) -> None:
        self.stored = stored
        self.buffers: dict[Value, Buffer] = {}
        self.computed: set[Value] = set()
        self.known: dict[tuple[Value, Shape, Guards], Expr] = {}
        self.flags: list[Store] = []

    def buffer(self, value: Value) -> Buffer:
        return self.buffers.setdefault(
            value, Buffer(len(self.buffers), value.dtype, value.size, value.static)
        )

    def read(self, value: Value, index: Sequence[Dim], guards: Guards = ()) -> Expr:
        """`index` is valid wherever all `guards` are at least zero; elsewhere no memory is touched."""
        key = (value, tuple(index), guards)
        if key not in self.known:
            if value in self.stored:
                self.known[key] = expr.load(self.buffer(value), dims.flatten(index, value.shape), guards)
            else:
                self.known[key] = self.compute(*key)
        return self.known[key]

    def compute(self, value: Value, index: Shape, guards: Guards = ()) -> Expr:
        self.computed.add(value)
        op, inputs = value.op, value.inputs
        match op:
            case p.Fill(number):
                return expr.const(number, value.dtype)
            case p.Iota():
                return expr.index(index[0])
            case p.Literal(elements):
                position = dims.flatten(index, value.shape)
                sizes = [expr.index(e if isinstance(e, dims.Poly) else int(e)) for e in elements]
                result = sizes[0]
                for number, size in enumerate(sizes[1:], 1):
                    result = expr.within([position - number], size, result)
                return result.cast(value.dtype)
            case p.Map(fn):
                return Expr(fn, value.dtype, [self.read(x, index, guards) for x in inputs])
            case p.Watch(limit, nan):
                x = self.read(inputs[0], index, guards)
                watched = expr.within(guards, x, expr.const(0, x.dtype))
                flag = Value(value.builder, op, (), BOOL, ())
                flag.static = False
                self.flags.append(Store(self.buffer(flag), 0, watched, None, "flag", limit, nan))
                return x
            case p.View():
                return self.read(inputs[0], _source_index(value, index), guards)
            case p.Pad(before, number):
                return self.padded(inputs[0], [i - b for i, b in zip(index, before)], number, guards)
            case p.Concat(axis):
                result, position = expr.const(0, value.dtype), index[axis]
                for part in inputs:
                    here = inside([position], part.shape[axis : axis + 1])
                    element = self.read(part, replaced(index, axis, position), guards + here)
                    result, position = expr.within(here, element, result), position - part.shape[axis]
                return result
            case p.Gather(sources):
                source, not_empty = self.looked_up(inputs[0].shape, sources, inputs[1:], index, guards)
                return self.read(inputs[0], source, guards + not_empty)
        raise AssertionError(f"{op} cannot be computed inside a load")

    def looked_up(
        self,
        shape: Shape,
        sources: Sequence[int | None],
        indices: Sequence[Value],
        index: Shape,
        guards: Guards = (),
    ) -> tuple[list[Dim], Guards]:
        """Where a gather reads, or a scatter writes, in a tensor of `shape`; and that it is not empty."""
        lookups, pairs = (self.read(x, index, guards) for x in indices), list(zip(sources, shape))
        place = [_lookup(next(lookups), size) if axis is None else index[axis] for axis, size in pairs]
        return place, expr.undecided(size - 1 for axis, size in pairs if axis is None)

    def padded(self, value: Value, index: Sequence[Dim], filler: float, guards: Guards = ()) -> Expr:
        here = inside(index, value.shape)
        return expr.within(here, self.read(value, index, guards + here), expr.const(filler, value.dtype))


def _source_index(view: Value, index: Shape) -> Sequence[Dim]:
    source = view.inputs[0]
    match view.op:
        case p.Transpose(perm):
            return [index[perm.index(axis)] for axis in range(len(perm))]
        case p.Slice(starts, steps):
            return [start + i * step for i, start, step in zip(index, starts, steps)]
        case p.Broadcast():
            # A symbolic size may turn out to be 1 or to be the full size. The minimum serves both.
            sizes = zip(index, source.shape, view.shape)
            return [
                i if have == want else 0 if have == 1 else dims.minimum(i, have - 1)
                for i, have, want in sizes
            ]
    return dims.reindex(index, view.shape, source.shape)


def _lookup(index: Expr, extent: Dim) -> Dim:
    wrapped = (index < 0).select(index + expr.index(extent), index)
    return Lookup(wrapped.apply("min", expr.index(extent - 1)).apply("max", 0), extent).dim
