"""Choosing layouts by sinking transposes towards the outputs until they meet and cancel.

Convolutions and pools arrive wrapped in transposes, so a region between two of them ends up channels-last.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from tensorkiln.ir import dims
from tensorkiln.ir import primitives as p
from tensorkiln.ir.builder import replaced
from tensorkiln.ir.dims import Dim
from tensorkiln.ir.graph import Graph, Value, ancestry, unbroadcast
from tensorkiln.passes import simplify
from tensorkiln.passes.rewriter import Rewriter, Rule, rewrites

T = TypeVar("T")


def _unpermuted(items: Sequence[T], perm: Sequence[int]) -> tuple[T, ...]:
    return tuple(items[perm.index(axis)] for axis in range(len(perm)))


def _before_transpose(op: p.Op, perm: tuple[int, ...]) -> p.Op:
    """The primitive that does the same to a tensor which has not been transposed yet."""
    match op:
        case p.Reduce(_, axes) | p.Norm(axes):
            return replace(op, axes=tuple(sorted(perm[axis] for axis in axes)))
        case p.Concat(axis) | p.Softmax(axis) | p.Scan(_, axis):
            return replace(op, axis=perm[axis])
        case p.Slice(starts, steps):
            return p.Slice(_unpermuted(starts, perm), _unpermuted(steps, perm))
        case p.Pad(before):
            return replace(op, before=_unpermuted(before, perm))
    return op


def _has_no_layout(x: Value) -> bool:
    return x.static or isinstance(x.op, p.Fill | p.Broadcast)


@rewrites(p.Map, p.Reduce, p.Norm, p.Softmax, p.Scan, p.Concat, p.Slice, p.Pad)
def sink_transpose(g: Rewriter, value: Value) -> Value | None:
    """f(transpose(x), y) = transpose(f(x, y')), where y' is y transposed the other way."""
    orders = {
        x.op.perm if isinstance(x.op, p.Transpose) else () for x in value.inputs if not _has_no_layout(x)
    }
    if len(orders) != 1 or not (perm := orders.pop()):
        return None
    operands = [g.transpose(x, _unpermuted(range(value.rank), perm)) for x in value.inputs]
    inner = g.add(_before_transpose(value.op, perm), operands, value.dtype, _unpermuted(value.shape, perm))
    return g.transpose(inner, perm)


@rewrites(p.Gather)
def sink_transpose_through_gather(g: Rewriter, value: Value) -> Value | None:
    """A gather that keeps its axes in place, as in a resize, keeps the layout of its data too."""
    assert isinstance(value.op, p.Gather)
    data, *indices = value.inputs
    in_place = all(source in (None, axis) for axis, source in enumerate(value.op.sources))
    if not isinstance(data.op, p.Transpose) or data.rank != value.rank or not in_place:
        return None
    # With no convolution ahead, the layout has to change somewhere, and before an upsampling is cheapest.
    if not isinstance(g, _Sinker) or not g.leads_to_window:
        return None
    perm, lookups = data.op.perm, iter(indices)
    back = _unpermuted(range(value.rank), perm)
    sources = [g.transpose(next(lookups), back) if s is None else perm[s] for s in value.op.sources]
    return g.transpose(
        g.gather(data.inputs[0], _unpermuted(sources, perm), _unpermuted(value.shape, perm)), perm
    )


@rewrites(p.Reshape)
def sink_transpose_through_reshape(g: Rewriter, view: Value) -> Value | None:
    """A reshape that only joins or splits axes which the transpose kept together can come first."""
    turned = view.inputs[0]
    if not isinstance(turned.op, p.Transpose):
        return None
    source, runs = turned.inputs[0], dims.matching_runs(turned.shape, view.shape)
    real = [axis for axis, size in enumerate(source.shape) if size != 1]
    blocks, position = [], -1
    for old, new in runs:
        places = [real.index(axis) for axis in turned.op.perm[old] if axis in real]
        if places != list(range(min(places, default=0), max(places, default=-1) + 1)):
            return None
        position = places[0] if places else position
        blocks.append((position, range(view.rank)[new]))
    order = [axis for _, axes in sorted(blocks, key=lambda block: block[0]) for axis in axes]
    inner = g.add(p.Reshape(), [source], view.dtype, [view.shape[axis] for axis in order])
    return g.transpose(inner, [order.index(axis) for axis in range(view.rank)])


def _grouped(view: Value) -> Value | None:
    """The channels-last tensor that this is a view of, as [N, groups of channels, the rest]."""
    if view.rank != 3 or not isinstance(view.op, p.Reshape):
        return None
    turned, groups = view.inputs[0], view.shape[1]
    if turned.op != p.Transpose((0, turned.rank - 1, *range(1, turned.rank - 1))):
        return None
    batch, channels = turned.shape[:2]
    divides = (
        isinstance(groups, int)
        and isinstance(channels, int)
        and 0 < groups < channels
        and not channels % groups
    )
    return turned.inputs[0] if divides and batch == view.shape[0] else None


@rewrites(p.Norm, p.Map)
def sink_transpose_through_groups(g: Rewriter, value: Value) -> Value | None:
    """A group norm is exported as a norm and a few maps on [N, groups, the rest]. They stay channels-last."""
    view, *others = value.inputs
    if not (x := _grouped(view)):
        return None
    groups, channels, last = view.shape[1], x.shape[-1], x.rank - 1

    def by_channel(z: Value) -> Value:
        if z.number is not None:
            return g.like(z, shape=x.shape)
        group = g.iota(channels) / dims.resolve(channels // groups)
        return g.broadcast(g.take(g.reshape(unbroadcast(z), [groups]), 0, group), x.shape)

    if isinstance(value.op, p.Norm) and value.op.axes == (2,):
        split = g.reshape(x, (*x.shape[:-1], groups, channels // groups))
        y = g.add(replace(value.op, axes=(*range(1, last), last + 1)), [split], x.dtype, split.shape)
    elif value.fn and all(z.number is not None or unbroadcast(z).shape == (1, groups, 1) for z in others):
        y = g.like(value, x, *map(by_channel, others), shape=x.shape)
    else:
        return None
    return g.reshape(g.move_axis(g.reshape(y, x.shape), -1, 1), value.shape)


@rewrites(p.Conv)
def fold_pad_into_conv(g: Rewriter, conv: Value) -> Value | None:
    """A convolution reads zeros outside its input anyway."""
    assert isinstance(conv.op, p.Conv)
    (padded, w), window = conv.inputs, conv.op.window
    if not isinstance(padded.op, p.Pad) or padded.op.value != 0:
        return None
    x, before = padded.inputs[0], padded.op.before
    after = [total - size - amount for total, size, amount in zip(padded.shape, x.shape, before)]
    amounts = [*before, *after]
    if any(ends[i] != 0 for ends in (before, after) for i in (0, -1)) or not all(
        dims.at_most(0, n) for n in amounts
    ):
        return None
    window = replace(window, before=tuple(a + b for a, b in zip(window.before, before[1:])))
    return g.add(replace(conv.op, window=window), [x, w], conv.dtype, conv.shape)


@rewrites(p.Concat)
def roll_as_a_view(g: Rewriter, value: Value) -> Value | None:
    """A tensor's end joined to its start is a slice of that tensor twice over, which its readers need not store.

    Along the last axis, they could not then read it in vectors.
    """
    assert isinstance(value.op, p.Concat)
    axis, shape, end = value.op.axis, value.shape, value.inputs[0]
    if len(value.inputs) != 2 or not isinstance(end.op, p.Slice) or axis == value.rank - 1:
        return None
    x, length, shift = end.inputs[0], shape[axis], value.inputs[1].shape[axis]
    if x.shape != shape or not isinstance(length, int):
        return None
    if value.inputs != (g.narrow(x, axis, shift, length - shift), g.narrow(x, axis, 0, shift)):
        return None
    once, twice = ((*shape[:axis], count, *shape[axis:]) for count in (1, 2))
    doubled = g.reshape(g.broadcast(g.reshape(x, once), twice), replaced(shape, axis, 2 * length))
    return g.narrow(doubled, axis, shift, length)


@rewrites(p.Pool)
def pool_axis_by_axis(g: Rewriter, pool: Value) -> Value | None:
    """The sum or the maximum of a large window is that of its rows'."""
    assert isinstance(pool.op, p.Pool)
    x, window = pool.inputs[0], pool.op.window
    is_global = any(dims.at_most(size, 2) for size in pool.shape[1:-1])
    if is_global or math.prod(window.size) < 3 * sum(window.size) * math.prod(window.strides):
        return None
    for axis in reversed(range(len(window.size))):
        parts = zip((1, 1, 1, 0), (window.size, window.strides, window.dilations, window.before))
        along: Any = (replaced([neutral] * len(part), axis, part[axis]) for neutral, part in parts)
        x = g.add(
            p.Pool(pool.op.kind, p.Window(*along)),
            [x],
            x.dtype,
            replaced(x.shape, axis + 1, pool.shape[axis + 1]),
        )
    return x


class _Sinker(Rewriter):
    def __init__(self, graph: Graph) -> None:
        sinking = (
            sink_transpose,
            sink_transpose_through_gather,
            sink_transpose_through_reshape,
            sink_transpose_through_groups,
        )
        super().__init__([*simplify.RULES, *sinking, fold_pad_into_conv])
        self._before_windows = set(ancestry(v for v in graph.values if isinstance(v.op, p.Conv | p.Pool)))
        self.leads_to_window = False

    def rebuild(self, old: Value, inputs: list[Value]) -> Value:
        self.leads_to_window = old in self._before_windows
        return super().rebuild(old, inputs)


def choose_layouts(graph: Graph) -> Graph:
    return _Sinker(graph).run(graph)


def pad_thin_inputs(alignment: int) -> Rule:
    """`alignment` is the number of channels that the target likes to load at once. Narrow types fill a word."""

    @rewrites(p.Conv)
    def pad_thin_input(g: Rewriter, conv: Value) -> Value | None:
        """An image has too few channels for a loop over them. Once it is padded and channels-last, a whole
        row of the window is contiguous and needs no bounds checks."""
        assert isinstance(conv.op, p.Conv)
        (x, w), window = conv.inputs, conv.op.window
        channels = x.shape[-1]
        if not isinstance(channels, int) or channels >= 8 or conv.op.groups > 1 or isinstance(x.op, p.Pad):
            return None
        if x.number is not None or math.prod(window.size) == 1:
            return None
        channels += -channels % max(alignment, 4 // x.dtype.itemsize)
        spatial = zip(conv.shape[1:-1], window.size, window.strides, window.dilations)
        needed: list[Dim] = [(n - 1) * stride + (k - 1) * dilation + 1 for n, k, stride, dilation in spatial]
        # A row of pixels starts on a multiple of 16 bytes if its length is even.
        needed[-1] += needed[-1] % 2
        x = g.add(p.Pad((0, *window.before, 0), 0), [x], x.dtype, (x.shape[0], *needed, channels))
        w = g.pad(w, [0] * w.rank, (*w.shape[:-1], channels))
        op = replace(conv.op, window=replace(window, before=(0,) * len(needed)))
        return g.add(op, [x, w], conv.dtype, conv.shape)

    return pad_thin_input
