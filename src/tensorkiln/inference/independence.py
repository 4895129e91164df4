"""A proof that a graph treats the rows of a batch apart and alike, so that batching cannot change a result.

Shapes do not show this: a softmax over the batch, or attention along a first axis that is a sequence, keeps them.
So the first axis of the inputs is followed through each primitive. What is not understood counts as mixing.
"""

from typing import NamedTuple

from tensorkiln.ir import dims, expr
from tensorkiln.ir import primitives as p
from tensorkiln.ir.dims import Axis, Dim, Shape
from tensorkiln.ir.expr import Expr
from tensorkiln.ir.graph import Graph, Value, ancestry
from tensorkiln.ir.types import I64
from tensorkiln.schedule.elements import Elements


class Unproven(Exception):
    """The message says what stands in the way of batching."""


class _Rows(NamedTuple):
    """Index i along `axis` belongs to row (i // inner) % batch."""

    axis: int
    inner: Dim = 1


def output_axes(graph: Graph) -> dict[str, int]:
    """For each output, the axis that has one entry for each row of the inputs."""
    firsts = {x.shape[0] if x.shape else None for x in graph.inputs.values()}
    if len(firsts) != 1 or (batch := firsts.pop()) is None:
        raise Unproven("the inputs do not share a first axis")
    if graph.steps:
        raise Unproven("the model has branches, loops, host operators or sizes that are read from data")
    proof = _Proof(batch)
    for value in graph.values:
        proof.add(value)
    axes = {}
    for name, y in graph.outputs.items():
        if y in proof.mixed:
            cause = proof.mixed[y]
            origins = next((x.origins for x in (cause, *graph.users[cause]) if x.origins), None)
            where = f"node '{min(origins).name}'" if origins else "the model"
            raise Unproven(f"{where} may mix rows, or tell them apart")
        if (rows := proof.rows.get(y)) is None or y.shape[rows.axis] != batch:
            raise Unproven(f"output '{name}' has no batch axis")
        axes[name] = rows.axis
    return axes


def _need(condition: bool) -> None:
    if not condition:
        raise Unproven


def _repeats(x: Value, axis: int) -> bool:
    """Whether all of its slices along the axis are equal."""
    if isinstance(x.op, p.Broadcast):
        return _repeats(x.inputs[0], axis)
    return x.shape[axis] == 1 or isinstance(x.op, p.Fill)


def _never(condition: Expr) -> bool:
    """Whether it is the guard of a part of a concatenation that is not the one being read."""
    return condition.op == "within" and any(dims.at_most(guard, -1) for guard in condition.indices)


def _formula(value: Value, position: Shape) -> Dim | None:
    """Its element there, if that is a polynomial of the position and of sizes."""
    sources = ancestry([value])
    if not all(isinstance(x.op, p.Iota | p.Fill | p.Literal | p.Map | p.View | p.Concat) for x in sources):
        return None
    found: dict[Expr, Dim] = {}
    for node in expr.walk([root := Elements(()).read(value, position)]):
        if node.op == "select" and _never(node.args[0]) and node.args[2] in found:
            found[node] = found[node.args[2]]
        terms = [found[x] for x in node.args if x in found]
        if node.dtype != I64 or len(terms) < len(node.args):
            continue
        if node.op in ("index", "const"):
            found[node] = node.indices[0] if node.indices else node.data
        elif node.op in ("add", "mul"):
            found[node] = sum(terms) if node.op == "add" else dims.product(terms)
        elif node.op == "cast":
            found[node] = terms[0]
    return found.get(root)


class _Proof:
    """A value has `rows`, or is `mixed` since some value, or else is the same whatever the batch holds."""

    def __init__(self, batch: Dim) -> None:
        self.batch = batch
        self.rows: dict[Value, _Rows] = {}
        self.mixed: dict[Value, Value] = {}

    def add(self, value: Value) -> None:
        if isinstance(value.op, p.Gather) and (axis := self._own_row(value, value.op.sources)) is not None:
            self.rows[value] = _Rows(axis)
        elif causes := [self.mixed[x] for x in value.inputs if x in self.mixed]:
            self.mixed[value] = causes[0]
        else:
            try:
                rows = self._follow(value)
                _need(not any(map(self._grows, p.positions(value.op))))
                _need(all(axis == (rows and rows.axis) for axis in self._growing_axes(value)))
            except Unproven:
                self.mixed[value] = value
                return
            if rows:
                self.rows[value] = rows

    def _grows(self, size: Dim) -> bool:
        return not dims.free(size).isdisjoint(dims.free(self.batch))

    def _growing_axes(self, value: Value) -> list[int]:
        return [axis for axis, size in enumerate(value.shape) if self._grows(size)]

    def _own_row(self, value: Value, sources: tuple[int | None, ...]) -> int | None:
        """The result's batch axis, if computed indices keep each row to itself, as x[arange(batch), ...] does."""
        x, *indices = value.inputs
        if x not in self.rows or sources[self.rows[x].axis] is not None or self.batch not in value.shape:
            return None
        rows, axis = self.rows[x], value.shape.index(self.batch)
        if x.shape[rows.axis] != self.batch * rows.inner or set(self._growing_axes(value)) - {axis}:
            return None
        position = tuple(Axis(f"i{number}", size).dim for number, size in enumerate(value.shape))
        formulas = iter([_formula(index, position) for index in indices])
        for number, source in enumerate(sources):
            if (place := next(formulas) if source is None else position[source]) is None:
                return None
            if number == rows.axis and not dims.in_range(
                place := place - position[axis] * rows.inner, rows.inner
            ):
                return None
            if self._grows(place) or not dims.free(place).isdisjoint(dims.free(position[axis])):
                return None
        return axis

    def _agreed(self, operands: tuple[Value, ...]) -> _Rows:
        """Of operands whose axes line up: those with rows have them in one place, and the others repeat there."""
        found = {self.rows[x] for x in operands if x in self.rows}
        _need(len(found) == 1)
        rows = found.pop()
        _need(all(x in self.rows or _repeats(x, rows.axis) for x in operands))
        return rows

    def _follow(self, value: Value) -> _Rows | None:
        if isinstance(value.op, p.Input):
            return _Rows(0)
        if not any(x in self.rows for x in value.inputs):
            if isinstance(value.op, p.Fill | p.Broadcast) and (grown := self._growing_axes(value)):
                inner, rest = dims.split(value.shape[grown[0]], self.batch)
                _need(rest == 0 and not self._grows(inner) and _repeats(value, grown[0]))
                return _Rows(grown[0], inner)
            return None
        x, last = value.inputs[0], value.rank - 1
        match value.op:
            case p.Map() | p.Watch():
                return self._agreed(value.inputs)
            case p.Concat(axis) | p.Scan(_, axis) | p.Softmax(axis):
                return self._beside(value.inputs, axis)
            case p.Reduce(_, axes) | p.Norm(axes):
                return self._beside(value.inputs, *axes)
            case p.TopK():
                return self._beside(value.inputs, last)
            case p.Conv() | p.Pool():
                _need(not any(other in self.rows for other in value.inputs[1:]))
                return self._beside((x,), *range(1, value.rank))
            case p.MatMul() if value.inputs[1] not in self.rows and value.inputs[1].rank == 2:
                return self._beside((x,), last)
            case p.MatMul():
                _need(x.rank == value.inputs[1].rank)
                return self._beside(value.inputs, last - 1, last)
            case p.Attention():
                return self._beside(value.inputs, last - 1, last)
            case p.Transpose(perm):
                return _Rows(perm.index(self.rows[x].axis), self.rows[x].inner)
            case p.Reshape():
                return self._reshaped(x, value)
            case p.Broadcast() | p.Slice() | p.Pad():
                rows = self.rows[x]
                _need(value.shape[rows.axis] == x.shape[rows.axis])
                if isinstance(value.op, p.Slice):
                    _need((value.op.starts[rows.axis], value.op.steps[rows.axis]) == (0, 1))
                _need(not isinstance(value.op, p.Pad) or value.op.before[rows.axis] == 0)
                return rows
            case p.Gather(sources):
                return self._gathered(value, sources)
        raise Unproven

    def _beside(self, operands: tuple[Value, ...], *axes: int) -> _Rows:
        """For work along `axes`."""
        rows = self._agreed(operands)
        _need(rows.axis not in axes)
        return rows

    def _reshaped(self, x: Value, value: Value) -> _Rows:
        rows = self.rows[x]
        stride = rows.inner * dims.product(x.shape[rows.axis + 1 :])
        for axis, size in enumerate(value.shape):
            after = dims.product(value.shape[axis + 1 :])
            if after != 0 and not self._grows(after):
                inner, rest = dims.split(stride, after)
                if rest == 0 and inner != 0:
                    outer, rest = dims.split(size, inner * self.batch)
                    if rest == 0 and not self._grows(outer):
                        return _Rows(axis, inner)
        raise Unproven

    def _gathered(self, value: Value, sources: tuple[int | None, ...]) -> _Rows:
        x, indices = value.inputs[0], value.inputs[1:]
        if x not in self.rows:
            rows = self._agreed(indices)
            _need(rows.axis not in sources)
            return rows
        axis = sources[self.rows[x].axis]
        if axis is None or sources.count(axis) > 1 or value.shape[axis] != x.shape[self.rows[x].axis]:
            raise Unproven
        rows = _Rows(axis, self.rows[x].inner)
        _need(all(self.rows[i] == rows if i in self.rows else _repeats(i, axis) for i in indices))
        return rows
