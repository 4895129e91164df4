"""From fused groups to kernels, each a stage in one of three canonical forms."""

from __future__ import annotations

import itertools
import logging
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from tensorkiln.ir import dims, expr
from tensorkiln.ir import primitives as p
from tensorkiln.ir.builder import replaced
from tensorkiln.ir.dims import Axis, Dim, Shape
from tensorkiln.ir.expr import Expr, Substitution
from tensorkiln.ir.graph import Graph, Origin, Value, is_depthwise
from tensorkiln.ir.partition import part as part_of
from tensorkiln.ir.scalar import COMBINERS
from tensorkiln.ir.stage import Attention, Contraction, Loops, Stage, Store, merged, result, stride
from tensorkiln.ir.types import F32, F64, I8, I32, OWN_TYPE, identity_of, type_name
from tensorkiln.schedule.copies import Copy, batches, pieces
from tensorkiln.schedule.elements import Elements
from tensorkiln.schedule.fusion import Fusion, Group, axes_for, is_stored_data

#: From here on, a depthwise convolution gains more from having its channels in line than a copy costs.
_MANY_CHANNELS = 16


@dataclass(frozen=True)
class Kernel:
    """`values` are what the stage's buffers hold, by slot. An `aside` serves only the taps."""

    stage: Stage
    values: tuple[Value, ...]
    origins: tuple[Origin, ...]
    anchor: Value | None = None
    aside: bool = False

    @property
    def precision(self) -> str:
        """The type that it multiplies in, or else computes in; then any narrower that it stores."""
        stage = self.stage.untapped
        stored = [type_name(buffer.dtype) for buffer in stage.writes if buffer not in stage.flags]
        if self.anchor is None or not isinstance(self.anchor.op, p.Product):
            own = next(
                (type_name(t) for t in (F64, F32) if any(node.dtype == t for node in stage.nodes)), stored[0]
            )
        elif self.anchor.dtype == I32:
            narrow = any(buffer.dtype.itemsize == 1 for buffer in stage.reads)
            own = "int8" if narrow else "int32"
        else:
            own = "tf32" if self.anchor.op.tf32 else type_name(self.anchor.inputs[0].dtype)
        return own if set(stored) == {own} else f"{own} -> {', '.join(dict.fromkeys(stored))}"

    @property
    def why(self) -> str:
        if self.anchor is None or not isinstance(self.anchor.op, p.Product):
            return "only products are narrowed"
        return self.anchor.op.why or ("the model's own scales" if self.anchor.dtype == I32 else OWN_TYPE)


def schedule(graph: Graph) -> tuple[Graph, list[Kernel]]:
    """The kernels in an order that can run, and the graph with a value of its own for each result and tap.

    What the taps need from inside a kernel becomes one more store of it. Kernels of their own do the rest.
    """
    graph = _with_distinct_results(graph)
    fusion = Fusion(graph)
    if not graph.taps:
        kernels = _Scheduler(fusion).kernels
        if (log := logging.getLogger("tensorkiln")).isEnabledFor(logging.DEBUG):
            fused = (k for k in kernels if k.origins[1:] and not k.stage.writes[0].static)
            for line in (*(f"fused: {' + '.join(map(str, k.origins))}" for k in fused), *fusion.explain()):
                log.debug("%s", line)
        return graph, kernels
    formed = {value for value in (*fusion.stored, *fusion.group_of) if not value.static}
    side, sources = part_of(graph.taps, formed)
    kernels = _Scheduler(fusion, set(sources.values()) - fusion.stored).kernels
    side, asides = schedule(side)
    asides = [replace(k, values=tuple(sources.get(v, v) for v in k.values), aside=True) for k in asides]
    return replace(graph, taps=side.outputs), _interleaved(kernels, asides)


def _interleaved(kernels: Sequence[Kernel], asides: Sequence[Kernel]) -> list[Kernel]:
    """Each aside runs as early as it can, so that what it reads need not be kept."""
    ready: dict[Value, int] = {}
    places = []
    for number, kernel in enumerate([*kernels, *asides]):
        places.append(max(ready.get(value, -1) for value in kernel.values) if kernel.aside else number)
        ready |= {kernel.values[buffer.slot]: places[-1] for buffer in kernel.stage.writes}
    return [kernel for _, kernel in sorted(zip(places, [*kernels, *asides]), key=lambda pair: pair[0])]


def _with_distinct_results(graph: Graph) -> Graph:
    taken: set[Value] = set()

    def own(value: Value) -> Value:
        if value in taken or value.static or is_stored_data(value):
            value = Value(value.builder, p.Reshape(), (value,), value.dtype, value.shape)
            value.static = False
        taken.add(value)
        return value

    checks = {check: own(value) for check, value in graph.checks.items()}
    return replace(graph, checks=checks, outputs={name: own(value) for name, value in graph.outputs.items()})


def _index(axes: Sequence[Axis]) -> Shape:
    return tuple(axis.dim for axis in axes)


def _only_moves(value: Value) -> bool:
    return isinstance(value.op, p.View) or value.fn == "cast"


class _Scheduler:
    def __init__(self, fusion: Fusion, tapped: Container[Value] = ()) -> None:
        self.fusion, self.stored, self.tapped = fusion, set(fusion.stored), tapped
        self.kernels: list[Kernel] = []
        self._starts: dict[Value, dict[Value, list[Dim]]] = {}
        self.computing = {o for v in fusion.order if not v.static and not _only_moves(v) for o in v.origins}
        # A loose value that is stored runs as soon as the last group that it needs has.
        after: dict[int, list[Copy]] = {position: [] for position in range(-1, len(fusion.groups))}
        for value in fusion.order:
            if fusion.is_assembled(value):
                for part in dict.fromkeys(value.inputs):
                    if part not in fusion.group_of:
                        after[fusion.latest[part]].append(Copy(part, value))
            elif value in self.stored and value not in fusion.group_of and not is_stored_data(value):
                after[fusion.latest[value]].append(Copy(value, value))
        for position, copies in after.items():
            if position >= 0:
                self._add_group(fusion.groups[position])
            for batch in batches(copies, self.stored):
                if batch[0].is_scatter:
                    self._add_scatter(batch[0].value)
                else:
                    self._add_copies(*batch)

    def _places(self, part: Value, whole: Value, index: Shape) -> list[Dim]:
        """Where an element of `part` goes in the concatenation `whole`: once for each time it is joined."""
        assert isinstance(whole.op, p.Concat)
        axis = whole.op.axis
        if whole not in self._starts:
            self._starts[whole] = defaultdict(list)
            for x, start in zip(
                whole.inputs, itertools.accumulate((x.shape[axis] for x in whole.inputs), initial=0)
            ):
                self._starts[whole][x].append(start)
        return [
            dims.flatten(replaced(index, axis, start + index[axis]), whole.shape)
            for start in self._starts[whole][part]
        ]

    def _add(self, stage: Stage, elements: Elements, anchor: Value | None = None) -> None:
        # A node is listed where it computes, and not wherever its result is viewed or widened.
        origins = (v.origins - self.computing if _only_moves(v) else v.origins for v in elements.computed)
        self.kernels.append(
            Kernel(stage, tuple(elements.buffers), tuple(sorted(set().union(*origins))), anchor)
        )

    def _add_copies(self, *copies: Copy) -> None:
        (axes, indices), elements, stores = pieces(copies), Elements(self.stored), list[Store]()
        for copy, index in indices:
            element, (value, destination) = copy.element(elements, index), copy
            is_part = destination is not value and isinstance(destination.op, p.Concat)
            offsets = (
                self._places(value, destination, index) if is_part else [dims.flatten(index, value.shape)]
            )
            stores += [Store(elements.buffer(destination), offset, element) for offset in offsets]
            elements.computed.add(destination)
        self._add(_coalesced(Loops(axes, (*stores, *elements.flags))), elements)
        self.stored.update(copy.destination for copy in copies)

    def _add_scatter(self, value: Value) -> None:
        op, (data, updates, *indices) = value.op, value.inputs
        assert isinstance(op, p.Scatter)
        self._add_copies(Copy(data, value))
        elements, axes = Elements(self.stored), axes_for(updates.shape)
        place, _ = elements.looked_up(value.shape, op.sources, indices, _index(axes))
        update, combine = elements.read(updates, _index(axes)), op.kind and COMBINERS[op.kind]
        store = Store(elements.buffer(value), dims.flatten(place, value.shape), update, combine)
        # Updates can meet only along the axes that do not index the result directly.
        inner = tuple(axis for number, axis in enumerate(axes) if op.kind and number not in op.sources)
        elements.computed.add(value)
        self._add(_coalesced(Loops(axes, (store, *elements.flags), inner)), elements)

    def _direct(self, value: Value, index: Shape, along: Sequence[Axis], guarded: bool = False) -> None:
        """Stores `value` unless an element of it is a plain load with even steps `along` these axes."""
        load = Elements(self.stored).read(value, index)
        steps = [stride(load.indices[0], axis) for axis in along] if load.op == "load" else [None]
        if None in steps or len(load.indices) > 1 or (guarded and steps[0] != (along[0].extent != 1)):
            self._add_copies(Copy(value, value))

    def _add_group(self, group: Group) -> None:
        elements, anchor = Elements(self.stored), group.anchor
        if isinstance(anchor.op, p.Reduce):
            self._add(_coalesced(self._loops(group, elements, None, group.rows)), elements)
        elif isinstance(anchor.op, p.Scan):
            along, term = (group.axes[anchor.op.axis],), elements.read(anchor.inputs[0], _index(group.axes))
            running = Expr("scan", anchor.dtype, [term], (anchor.op.kind, along))
            self._add(_coalesced(self._loops(group, elements, running, along)), elements)
        elif isinstance(anchor.op, p.Pool) or is_depthwise(anchor):
            self._add(_coalesced(self._window_loops(group, elements)), elements, anchor)
        elif isinstance(anchor.op, p.Attention):
            self._add(self._attention(group, elements), elements, anchor)
        elif isinstance(anchor.op, p.Conv):
            self._add(self._conv(group, elements), elements, anchor)
        else:
            self._add(self._matmul(group, elements), elements, anchor)

    def _stores(self, group: Group, elements: Elements, anchor: Expr | None) -> tuple[Store, ...]:
        stores = []
        for value, index in group.members.items():
            elements.computed.add(value)
            if value is group.anchor and anchor is not None:
                element = anchor
            elif isinstance(value.op, p.Reduce):
                source = value.inputs[0]
                body = elements.read(source, group.members.get(source, _index(group.axes)))
                element = expr.reduce(value.op.kind, group.rows, body)
            elif isinstance(value.op, p.View):
                element = elements.read(value.inputs[0], group.members[value.inputs[0]])
            else:
                element = elements.compute(value, index)
            elements.known[value, index, ()] = element
            if value in self.stored:
                stores.append(Store(elements.buffer(value), dims.flatten(index, value.shape), element))
            for whole in filter(self.fusion.is_assembled, self.fusion.graph.users[value]):
                elements.computed.add(whole)
                stores += [
                    Store(elements.buffer(whole), at, element) for at in self._places(value, whole, index)
                ]
        # Taps come last, so that the other buffers have the numbers that they have without them.
        taps = (
            Store(
                elements.buffer(value),
                dims.flatten(index, value.shape),
                elements.known[value, index, ()],
                role="tap",
            )
            for value, index in group.members.items()
            if value in self.tapped
        )
        return (*stores, *elements.flags, *taps)

    def _loops(self, group: Group, elements: Elements, anchor: Expr | None, inner: Sequence[Axis]) -> Loops:
        return Loops(group.axes, self._stores(group, elements, anchor), tuple(inner))

    def _window_loops(self, group: Group, elements: Elements) -> Loops:
        anchor, channel = group.anchor, group.axes[-1].dim
        op = anchor.op
        assert isinstance(op, p.Pool | p.Conv)
        taps, x = axes_for(op.window.size, "t"), anchor.inputs[0]
        pixel = _window_index(op.window, group.axes, taps)
        if isinstance(op, p.Pool):
            body = elements.padded(x, (*pixel, channel), identity_of(op.kind, x.dtype))
            return self._loops(group, elements, expr.reduce(op.kind, taps, body), taps)
        if isinstance(x.op, p.Transpose) and dims.at_most(_MANY_CHANNELS, x.shape[-1]):
            self._direct(x, _index(axes_for(x.shape)), axes_for(x.shape)[-1:], guarded=True)
        # With the channels last in the weights too, both operands are read in vectors.
        w = anchor.inputs[1]
        w = anchor.builder.move_axis(w.inputs[0] if w.fn == "cast" and w.inputs[0].dtype == I8 else w, 0, -1)
        if w not in self.stored:
            self._add_copies(Copy(w, w))
        a = elements.padded(x, (*pixel, channel // (anchor.shape[-1] // op.groups)), 0)
        b = elements.read(w, (*_index(taps), 0, channel))
        return self._loops(
            group, elements, expr.reduce("dot", taps, a.cast(anchor.dtype), b.cast(anchor.dtype)), taps
        )

    def _matmul(self, group: Group, elements: Elements) -> Contraction:
        (x, w), (*batch, m, n) = group.anchor.inputs, group.axes
        k = Axis("k", x.shape[-1])
        self._direct(x, _index([*batch, m, k]), [k])
        a = elements.read(x, _index([*batch, m, k]))
        b = elements.read(w, _index([*batch, k, n][-w.rank :]))
        # Where one matrix serves a whole batch, the batch is only more rows.
        shared = [axis for axis in batch if axis not in b.free]
        batch = [axis for axis in batch if axis in b.free]
        return self._contraction(group, elements, a, b, [batch, [*shared, m], [n], [], [k]])

    def _conv(self, group: Group, elements: Elements) -> Contraction:
        op, (x, w) = group.anchor.op, group.anchor.inputs
        assert isinstance(op, p.Conv)
        part, n, k = Axis("g", op.groups), Axis("o", w.shape[0] // op.groups), Axis("c", w.shape[-1])
        taps, channel = axes_for(op.window.size, "t"), part.dim * n.extent + n.dim
        index = (*_window_index(op.window, group.axes, taps), part.dim * k.extent + k.dim)
        self._direct(x, index, [k], guarded=True)
        a, b = elements.padded(x, index, 0), elements.read(w, (channel, *_index(taps), k.dim))
        # A row of the window that is contiguous and needs no checks is one run of k.
        in_line = len(a.indices) == 1 and stride(a.indices[0], taps[-1]) == k.extent
        split = len(taps) - (in_line and stride(a.indices[0], k) == (k.extent != 1))
        roles = [[part], group.axes[:-1], [n], taps[:split], [*taps[split:], k]]
        stage = self._contraction(group, elements, a, b, roles, channel)
        is_3x3 = op.window.size == (3, 3) and op.window.strides == op.window.dilations == (1, 1)
        return replace(stage, images=group.anchor.shape[:-1], is_3x3=is_3x3)

    def _contraction(
        self,
        group: Group,
        elements: Elements,
        a: Expr,
        b: Expr,
        roles: Sequence[Sequence[Axis]],
        last: Dim | None = None,
    ) -> Contraction:
        (batch, m, n, tap, k), values = _merged_roles(("b", "m", "n", "t", "k"), roles)
        if last is not None:
            values[group.axes[-1]] = dims.substitute(last, dict(values.items()))
        dtype, tf32 = group.anchor.dtype, isinstance(group.anchor.op, p.Product) and group.anchor.op.tf32
        stores = self._stores(group, elements, result(dtype))
        stage = Contraction((batch, m, n), stores, tap, k, a, b, dtype, tf32)
        return stage.substituted(Substitution(values, reductions={group.rows: (n,)}))

    def _attention(self, group: Group, elements: Elements) -> Attention:
        anchor, (*heads, row, column) = group.anchor, group.axes
        assert isinstance(anchor.op, p.Attention)
        key, depth = Axis("j", anchor.inputs[1].shape[-2]), Axis("d", anchor.inputs[1].shape[-1])
        operands = []
        for x, last_two in zip(anchor.inputs, ([row, depth], [key, depth], [key, column])):
            self._direct(x, _index(heads + last_two), last_two)
            operands.append(elements.read(x, _index(heads + last_two)))
        q, k, v = operands
        extras = {
            expr.arg(number, x.dtype): elements.read(x, _index([*heads, row, key]))
            for number, x in enumerate(anchor.inputs[3:], 1)
        }
        score = Substitution(nodes=extras)(anchor.op.score)
        axes, values = _merged_roles(("b", "m", "e"), [heads, [row], [column]])
        stores = self._stores(group, elements, result(anchor.dtype))
        stage = Attention(
            axes, stores, key, depth, q, k, v, score, anchor.op.zero_nan, anchor.dtype, anchor.op.tf32
        )
        return stage.substituted(Substitution(values))


def _window_index(window: p.Window, axes: Sequence[Axis], taps: Sequence[Axis]) -> Shape:
    spatial = zip(axes[1:], taps, window.strides, window.dilations, window.before)
    return (axes[0].dim, *(i.dim * step + t.dim * gap - before for i, t, step, gap, before in spatial))


def _merged_roles(
    names: Sequence[str], roles: Sequence[Sequence[Axis]]
) -> tuple[tuple[Axis, ...], dict[Axis, Dim]]:
    wholes = [merged(name, axes) for name, axes in zip(names, roles)]
    return tuple(axis for axis, _ in wholes), {
        old: new for _, values in wholes for old, new in values.items()
    }


def _coalesced(stage: Loops) -> Loops:
    """Drops axes of extent 1, and joins neighbours that every index treats as one."""
    indices = set(stage.untapped.indices())

    def joins(first: Axis, second: Axis) -> bool:
        steps = [(stride(index, first), stride(index, second)) for index in indices]
        even = all(b is not None and a == b * second.extent for a, b in steps)
        return even and (first in stage.inner) == (second in stage.inner)

    runs: list[list[Axis]] = []
    for axis in stage.axes:
        if runs and axis.extent != 1 and joins(runs[-1][-1], axis):
            runs[-1].append(axis)
        elif axis.extent != 1 or axis in stage.inner:
            runs.append([axis])
    axes, values = _merged_roles([f"a{number}" for number in range(len(runs))], runs)
    inner = tuple(axis for axis, run in zip(axes, runs) if run[0] in stage.inner) or stage.inner
    return stage.substituted(Substitution(values, reductions={stage.inner: inner}), axes=axes, inner=inner)
