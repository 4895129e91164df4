"""Operators that make constants, read shapes or rearrange elements."""

import math
from collections.abc import Sequence

import numpy as np

from tensorkiln.errors import Error
from tensorkiln.frontend.registry import Context, Ints, moves
from tensorkiln.ir import dims, folding
from tensorkiln.ir.builder import replaced
from tensorkiln.ir.dims import Dim
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import F32, I64, Array, is_float


@moves("Constant")
def constant(
    g: Context,
    *,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Value:
    forms = [(value, None), (value_float, F32), (value_floats, F32), (value_int, I64), (value_ints, I64)]
    (array,) = (np.asarray(given, dtype) for given, dtype in forms if given is not None)
    return g.stored(g.output_names[0], array)


def _extents(g: Context, shape: Ints) -> list[Dim]:
    sizes = g.sizes(shape)
    for size in sizes:
        g.require(size, "a size must not be negative", size)
    return sizes


@moves("ConstantOfShape")
def constant_of_shape(g: Context, shape: Value, *, value: Array | None = None) -> Value:
    scalar = g.stored("", np.zeros((), F32) if value is None else value.reshape(()))
    return g.broadcast(scalar, _extents(g, shape))


@moves("Shape")
def shape_of(g: Context, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return g.literal(x.shape[start:end])


@moves("Size")
def size_of(g: Context, x: Value) -> Value:
    return g.literal(x.size)


@moves("Range")
def range_of(g: Context, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    count: Dim
    if is_float(start.dtype):
        (first,), (last,), (step,) = map(g.floats, (start, limit, delta))
        count = math.ceil((last - first) / step)
    else:
        (span,), (stride,) = g.sizes(limit.cast(I64) - start.cast(I64)), g.ints(delta)
        count = dims.ceildiv(span * (stride // abs(stride)), abs(stride))
    working = F32 if is_float(start.dtype) and start.dtype.itemsize < 4 else start.dtype
    steps = g.iota(dims.maximum(count, 0)).cast(working)
    return (steps * delta.cast(working) + start.cast(working)).cast(start.dtype)


@moves("Reshape")
def reshape(g: Context, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes = [x.shape[i] if size == 0 and not allowzero else size for i, size in enumerate(g.sizes(shape))]
    if sizes.count(-1) == 1:
        inferred = sizes.index(-1)
        sizes[inferred] = dims.floordiv(x.size, -dims.product(sizes))
    for size in sizes:
        g.require(size, "a size must not be negative", size)
    return g.reshape(x, sizes)


@moves("Flatten")
def flatten(g: Context, x: Value, *, axis: int = 1) -> Value:
    return g.reshape(x, (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@moves("Squeeze")
def squeeze(g: Context, x: Value, axes: Ints | None = None) -> Value:
    if axes is None:
        for size in filter(dims.free, x.shape):
            # The rank of the result would depend on whether this is 1.
            g.require(dims.maximum(size - 2, -size), "with no axes given, a dynamic size must not be 1", size)
    dropped = [i for i, size in enumerate(x.shape) if size == 1] if axes is None else g.axes(axes, x.rank)
    for axis in dropped:
        g.require_equal(x.shape[axis], 1, "a squeezed axis must have size 1")
    return g.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@moves("Unsqueeze")
def unsqueeze(g: Context, x: Value, axes: Ints) -> Value:
    shape = list(x.shape)
    for axis in sorted(g.axes(axes, x.rank + len(g.ints(axes)))):
        shape.insert(axis, 1)
    return g.reshape(x, shape)


@moves("Transpose")
def transpose(g: Context, x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return g.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@moves("Expand")
def expand(g: Context, x: Value, shape: Value) -> Value:
    return g.broadcast(x, g.common_shape(x.shape, tuple(_extents(g, shape))))


@moves("Tile")
def tile(g: Context, x: Value, repeats: Value) -> Value:
    pairs = list(zip(_extents(g, repeats), x.shape, strict=True))
    spaced = g.reshape(x, [n for size in x.shape for n in (1, size)])
    return g.reshape(g.broadcast(spaced, [n for pair in pairs for n in pair]), [a * b for a, b in pairs])


@moves("Concat")
def concat(g: Context, *parts: Value, axis: int) -> Value:
    return g.concat(parts, g.axis(axis, parts[0].rank))


@moves("Split")
def split(
    g: Context, x: Value, split: Ints | None = None, *, axis: int = 0, num_outputs: int | None = None
) -> list[Value]:
    axis, count = g.axis(axis, x.rank), num_outputs or len(g.output_names)
    if split is None:
        each = dims.ceildiv(x.shape[axis], count)
        sizes = [dims.clamp(x.shape[axis] - i * each, 0, each) for i in range(count)]
    else:
        sizes = _extents(g, split)
        g.require_equal(sum(sizes), x.shape[axis], "the parts must add up to the size of the axis")
    return [g.narrow(x, axis, sum(sizes[:i]), size) for i, size in enumerate(sizes)]


def _from_end(position: Dim, size: Dim) -> Dim:
    return position + size * folding.less(position, 0)


@moves("Slice")
def slice_of(
    g: Context, x: Value, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Value:
    bounds = list(zip(g.sizes(starts), g.sizes(ends), strict=True))
    chosen = range(len(bounds)) if axes is None else g.axes(axes, x.rank)
    strides = [1] * len(bounds) if steps is None else g.ints(steps)
    first: list[Dim] = [0] * x.rank
    shape, every = list(x.shape), [1] * x.rank
    for axis, (start, end), step in zip(chosen, bounds, strides, strict=True):
        size, back = x.shape[axis], step // abs(step) < 0
        first[axis] = dims.clamp(_from_end(start, size), 0, size - back)
        stop = dims.clamp(_from_end(end, size), -back, size - back)
        every[axis] = max(-dims.MAX_SIZE, min(step, dims.MAX_SIZE))
        span = first[axis] - stop if back else stop - first[axis]
        shape[axis] = dims.maximum(dims.ceildiv(span, abs(every[axis])), 0)
    return g.slice(x, first, shape, every)


@moves("Pad")
def pad(
    g: Context,
    x: Value,
    pads: Ints,
    constant_value: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
    value: float = 0.0,
) -> Value:
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise Error(f"mode='{mode}' is not supported")
    amounts = g.sizes(pads)
    chosen = range(x.rank) if axes is None else g.axes(axes, x.rank)
    before: list[Dim] = [0] * x.rank
    shape = list(x.shape)
    for axis, low, high in zip(chosen, amounts[: len(chosen)], amounts[len(chosen) :], strict=True):
        before[axis], shape[axis] = low, x.shape[axis] + low + high
        g.require(shape[axis], "more is cut from an axis than it has", shape[axis])
    if mode != "constant":
        for axis in chosen:
            x = _repeat_border(g, x, axis, before[axis], shape[axis], mode)
        return x
    filler = g.fill(value, x.dtype) if constant_value is None else g.reshape(constant_value, ())
    if filler.number is not None:
        return g.pad(x, before, shape, filler.number)
    inside = g.pad(g.fill(1, I64, x.shape), before, shape) > 0
    return inside.select(g.pad(x, before, shape), filler)


def _repeat_border(g: Context, x: Value, axis: int, before: Dim, count: Dim, mode: str) -> Value:
    if before == 0 and count == x.shape[axis]:
        return x
    # Negative amounts cut first, and what is left is repeated.
    size = x.shape[axis] + dims.minimum(before, 0) + dims.minimum(count - x.shape[axis] - before, 0)
    x = g.narrow(x, axis, dims.maximum(-before, 0), size)
    g.require(size - dims.minimum(count, 1), "an empty axis has no border to repeat", size)
    position, last = g.iota(count) - g.literal(dims.maximum(before, 0)), g.literal(size - 1)
    if mode == "edge":
        position = position.apply("max", 0).apply("min", last)
    elif mode == "wrap":
        position = position.apply("rem", last + 1)
    else:
        position = last - abs(abs(position).apply("rem", last * 2) - last)
    sources: list[int | Value] = list(range(x.rank))
    sources[axis] = g.reshape(position, replaced([1] * x.rank, axis, count))
    return g.gather(x, sources, replaced(x.shape, axis, count))
