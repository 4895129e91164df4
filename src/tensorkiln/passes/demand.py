"""Computing only the rows that are used, as when a classifier reads one token of a transformer's last layer."""

from __future__ import annotations

from tensorkiln.ir import dims
from tensorkiln.ir import primitives as p
from tensorkiln.ir.dims import Dim, Shape
from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.types import BOOL
from tensorkiln.passes.rewriter import Rewriter
from tensorkiln.passes.simplify import RULES

#: A start and a count, for the axes that are not needed whole.
Box = dict[int, tuple[Dim, Dim]]


def _without(box: Box, *axes: int) -> Box:
    return {axis: span for axis, span in box.items() if axis not in axes}


def _through_reshape(view: Value) -> dict[int, int]:
    """The source's axis for each axis that is neither split nor joined."""
    source, found = view.inputs[0], {}
    for ours, theirs in dims.matching_runs(view.shape, source.shape):
        new, old = (
            [axis for axis in range(x.rank)[run] if x.shape[axis] != 1]
            for x, run in ((view, ours), (source, theirs))
        )
        if len(new) == len(old) == 1:
            found[new[0]] = old[0]
    return found


def _boxes(value: Value, box: Box) -> tuple[Box, list[Box]]:
    """The least that can be computed of `value` and holds `box`, and what that takes of each input."""
    last, count = value.rank - 1, len(value.inputs)
    match value.op:
        case p.Map():
            return box, [box] * count
        case p.Norm(axes) | p.Reduce(_, axes):
            return (box := _without(box, *axes)), [box]
        case p.Softmax(axis):
            return (box := _without(box, axis)), [box]
        case p.MatMul():
            box = _without(box, last)
            return box, [box, _without(box, last - 1) if value.inputs[1].rank > 2 else {}]
        case p.Attention():
            box = _without(box, last)
            return box, [box, *[_without(box, last - 1)] * 2, *[box] * (count - 3)]
        case p.Transpose(perm):
            return box, [{perm[axis]: span for axis, span in box.items()}]
        case p.Reshape():
            moved = _through_reshape(value)
            box = {axis: span for axis, span in box.items() if axis in moved}
            return box, [{moved[axis]: span for axis, span in box.items()}]
        case p.Broadcast():
            sizes = value.inputs[0].shape
            box = {axis: span for axis, span in box.items() if sizes[axis] in (1, value.shape[axis])}
            return box, [{axis: span for axis, span in box.items() if sizes[axis] != 1}]
        case p.Slice(starts, steps) if set(steps) == {1}:
            spans = zip(starts, value.shape, value.inputs[0].shape)
            # Saving a few rows is not worth parting products that could be merged.
            few = {
                a: (start, n)
                for a, (start, n, size) in enumerate(spans)
                if n == 1 != size or (n != 0 and dims.at_most(2 * n, size))
            }
            return {}, [few]
    return {}, [{}] * count


def _shape(value: Value, box: Box) -> Shape:
    return tuple(box[axis][1] if axis in box else size for axis, size in enumerate(value.shape))


def _starts(box: Box, rank: int) -> list[Dim]:
    return [box[axis][0] if axis in box else 0 for axis in range(rank)]


class _Cutter(Rewriter):
    """A value that is cut is still rebuilt whole, for the taps, with the engine's part in its place."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(RULES)
        wanted: dict[Value, Box] = {root: {} for root in graph.roots}
        self.boxes: dict[Value, tuple[Box, list[Box]]] = {}
        for value in reversed(graph.values):
            self.boxes[value] = _boxes(value, {} if value.static else wanted.get(value, {}))
            for x, box in zip(value.inputs, self.boxes[value][1]):
                wanted[x] = {axis: span for axis, span in wanted.get(x, box).items() if box.get(axis) == span}
        self._parts: dict[Value, Value] = {}

    def _taken(self, old: Value, whole: Value, starts: list[Dim], shape: Shape) -> Value:
        if old not in self._parts:
            return self.slice(whole, starts, shape)
        offsets = _starts(self.boxes[old][0], old.rank)
        return self.slice(self._parts[old], [a - b for a, b in zip(starts, offsets)], shape)

    def rebuild(self, old: Value, inputs: list[Value]) -> Value:
        box, needs = self.boxes.get(old, ({}, []))
        follows_a_cut = old in self.boxes and any(x in self._parts for x in old.inputs)
        if follows_a_cut and isinstance(old.op, p.Slice):
            return self._taken(old.inputs[0], inputs[0], list(old.op.starts), old.shape)
        whole = self.like(old, *inputs)
        # A map is better off whole in the epilogue of a product that is.
        if not box or not (follows_a_cut or isinstance(old.op, p.Product)):
            return whole
        operands = [
            self._taken(x, new, _starts(need, x.rank), _shape(x, need))
            for x, new, need in zip(old.inputs, inputs, needs)
        ]
        part = self._parts[old] = self.like(old, *operands, shape=_shape(old, box))
        starts, inside = _starts(box, old.rank), self.fill(True, BOOL, part.shape)
        return self.pad(inside, starts, old.shape).select(self.pad(part, starts, old.shape), whole)


def compute_what_is_used(graph: Graph) -> Graph:
    cutter = _Cutter(graph)
    saves = any(box and isinstance(value.op, p.Product) for value, (box, _) in cutter.boxes.items())
    return cutter.run(graph) if saves else graph
