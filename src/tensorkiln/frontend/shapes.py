"""Operators that make constants, read shapes or rearrange elements."""

from collections.abc import Sequence

import numpy as np

from tensorkiln.frontend import scopes
from tensorkiln.frontend.context import Context, Ints, Unsupported, choice, element_type, may_be_negative
from tensorkiln.frontend.registry import moves
from tensorkiln.frontend.scopes import Operand
from tensorkiln.ir import dims
from tensorkiln.ir.dims import Dim
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import F32, F64, I64, Array, is_float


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


@moves("ConstantOfShape")
def constant_of_shape(g: Context, shape: Value, *, value: Array | None = None) -> Value:
    scalar = g.stored("", np.zeros((), F32) if value is None else value.reshape(()))
    return g.broadcast(scalar, g.extents(shape))


@moves("Shape")
def shape_of(g: Context, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return g.literal(x.shape[start:end])


@moves("Size")
def size_of(g: Context, x: Value) -> Value:
    return g.literal(x.size)


@moves("Range")
def range_of(g: Context, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    working = F32 if is_float(start.dtype) and start.dtype.itemsize < 4 else start.dtype
    first, last, step = (g.scalar(x).cast(working) for x in (start, limit, delta))
    if step.number and not is_float(working):
        stride = abs(int(step.number))
        span = (last.cast(I64) - first.cast(I64)) * (1 if step.number > 0 else -1)
        # The host clamps what it reads to the largest size, so a span from data is divided first.
        if g.known(span) is None:
            (count,) = g.sizes((span + (stride - 1)) / stride)
        else:
            count = dims.ceildiv(g.sizes(span)[0], stride)
    else:
        (count,) = g.sizes(((last.cast(F64) - first.cast(F64)) / step.cast(F64)).apply("ceil"))
    (count,) = g.extents([dims.maximum(count, 0)])
    return (g.iota(count).cast(working) * step + first).cast(start.dtype)


@moves("Reshape")
def reshape(g: Context, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    def is_(size: Dim, special: int) -> Dim:
        """Only a number, or a size from data, is taken to be one of the special values."""
        return g.settle(dims.equal(size, special), 0) if isinstance(size, int) or may_be_negative(size) else 0

    sizes = g.sizes(shape)
    inferred = [is_(size, -1) for size in sizes]
    g.require(1 - sum(inferred), "only one size may be -1", sum(inferred))
    copied = [
        0 if allowzero else is_(size, 0) * old for size, old in zip(sizes, (*x.shape, *[0] * len(sizes)))
    ]
    sizes = g.extents([size + 2 * flag + old for size, flag, old in zip(sizes, inferred, copied)])
    rest = dims.floordiv(x.size, dims.product(sizes))
    return g.reshape(
        x,
        [
            g.named(size + flag * (rest - 1)) if dims.free(flag) else size + flag * (rest - 1)
            for size, flag in zip(sizes, inferred)
        ],
    )


@moves("Flatten")
def flatten(g: Context, x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.rank else g.axis(axis, x.rank)
    return g.reshape(x, (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@moves("Squeeze")
def squeeze_or_branch(g: Context, x: Value, axes: Value | Sequence[int] | None = None) -> Operand:
    """With no axes given, the rank depends on whether each dynamic size is 1."""

    def decide(axis: int, ones: list[int]) -> list[Operand]:
        if axis == x.rank:
            return [squeeze(g, x, ones)]
        is_one = dims.equal(x.shape[axis], 1)
        return scopes.choose(
            g, is_one, lambda: decide(axis + 1, [*ones, axis]), lambda: decide(axis + 1, ones)
        )

    if axes is None and sum(map(bool, map(dims.free, x.shape))) > 4:
        raise Unsupported("with no axes given, at most four sizes may be dynamic")
    return decide(0, [])[0] if axes is None else squeeze(g, x, axes)


def squeeze(g: Context, x: Value, axes: Ints) -> Value:
    dropped = g.marked(axes, x.rank)
    for flag, size in zip(dropped, x.shape):
        g.require_equal(1 + flag * (size - 1), 1, "a squeezed axis must have size 1")
    return g.reshape(x, g.without(x.shape, dropped, len(g.sizes(axes))))


@moves("Unsqueeze")
def unsqueeze(g: Context, x: Value, axes: Ints) -> Value:
    count = len(g.sizes(axes))
    added = g.marked(axes, x.rank + count)
    g.require_equal(sum(added), count, "an axis must not be named twice")
    shape = []
    for axis, flag in enumerate(added):
        source = g.named(axis - sum(added[:axis]), -1)
        kept = sum(g.named(dims.equal(source, old)) * size for old, size in enumerate(x.shape))
        shape.append(flag + (1 - flag) * kept)
    return g.reshape(x, list(map(g.named, shape)) if dims.symbols_in(added) else shape)


@moves("Transpose")
def transpose(g: Context, x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return g.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@moves("Expand")
def expand(g: Context, x: Value, shape: Value) -> Value:
    return g.broadcast(x, g.common_shape(x.shape, tuple(g.extents(shape))))


@moves("Tile")
def tile(g: Context, x: Value, repeats: Value) -> Value:
    pairs = list(zip(g.extents(repeats), x.shape, strict=True))
    spaced = g.reshape(x, [n for size in x.shape for n in (1, size)])
    return g.reshape(g.broadcast(spaced, [n for pair in pairs for n in pair]), [a * b for a, b in pairs])


@moves("Concat")
def concat(g: Context, *parts: Value, axis: int) -> Value:
    return g.concat(parts, axis)


@moves("Split")
def split(
    g: Context, x: Value, split: Ints | None = None, *, axis: int = 0, num_outputs: int | None = None
) -> list[Value]:
    axis, count = g.axis(axis, x.rank), num_outputs or len(g.output_names)
    if split is None:
        each = dims.ceildiv(x.shape[axis], count)
        sizes = [dims.clamp(x.shape[axis] - i * each, 0, each) for i in range(count)]
    else:
        sizes = g.extents(split)
        g.require_equal(sum(sizes), x.shape[axis], "the parts must add up to the size of the axis")
    return [g.narrow(x, axis, sum(sizes[:i]), size) for i, size in enumerate(sizes)]


@moves("Slice")
def slice_of(
    g: Context, x: Value, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Value:
    def by_axis(given: Ints, default: int) -> list[Dim]:
        values = [
            dims.clamp(n, -dims.MAX_SIZE, dims.MAX_SIZE) if isinstance(n, int) else n for n in g.sizes(given)
        ]
        return g.by_axis(range(len(values)) if axes is None else axes, values, [default] * x.rank)

    strides = [1] * x.rank if steps is None else by_axis(steps, 1)
    first, shape = [], []
    for size, start, end, step in zip(x.shape, by_axis(starts, 0), by_axis(ends, dims.MAX_SIZE), strides):
        back, length = g.settle(dims.less(step, 0), 0), g.settle(dims.maximum(step, -step))
        g.require(length - 1, "a step must not be zero", step)
        start = g.settle(dims.clamp(start + size * dims.less(start, 0), 0, size - back))
        if end == dims.MAX_SIZE and back == 0:
            stop = size
        else:
            stop = g.settle(dims.clamp(end + size * dims.less(end, 0), -back, size - back))
        whole = start == 0 and stop == size and step == 1
        first.append(start)
        shape.append(
            size
            if whole
            else g.settle(dims.maximum(dims.ceildiv((stop - start) * (1 - 2 * back), length), 0))
        )
    return g.slice(x, first, shape, strides)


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
    amounts = g.sizes(pads)
    half = len(amounts) // 2
    before, after = (
        g.by_axis(range(x.rank) if axes is None else axes, side, [0] * x.rank)
        for side in (amounts[:half], amounts[half:])
    )
    shape = g.extents([size + low + high for size, low, high in zip(x.shape, before, after)])
    if choice("mode", mode, ("constant", "edge", "reflect", "wrap")) != "constant":
        for axis in range(x.rank):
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
    return g.take(x, axis, position)


@moves("EyeLike")
def eye_like(g: Context, x: Value, *, dtype: int = 0, k: int = 0) -> Value:
    rows, columns = x.shape
    return (
        (g.iota(columns) - g.along(g.iota(rows), 0, 2))
        .apply("eq", k)
        .cast(element_type(dtype) if dtype else x.dtype)
    )


def _block_order(mode: str) -> tuple[int, ...]:
    """The order of [batch, channel, row, row in block, column, column in block] when blocks lie in depth."""
    return (0, 3, 5, 1, 2, 4) if choice("mode", mode, ("DCR", "CRD")) == "DCR" else (0, 1, 3, 5, 2, 4)


@moves("DepthToSpace")
def depth_to_space(g: Context, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (batch, depth, rows, columns), order = x.shape, _block_order(mode)
    spread = (batch, depth // blocksize**2, rows, blocksize, columns, blocksize)
    y = g.transpose(g.reshape(x, [spread[axis] for axis in order]), [order.index(axis) for axis in range(6)])
    return g.reshape(y, (*spread[:2], rows * blocksize, columns * blocksize))


@moves("SpaceToDepth")
def space_to_depth(g: Context, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, depth, rows, columns = x.shape
    y = g.reshape(x, (batch, depth, rows // blocksize, blocksize, columns // blocksize, blocksize))
    return g.reshape(g.transpose(y, _block_order(mode)), (batch, depth * blocksize**2, *y.shape[2::2]))
