"""Operators that read or write at computed positions. Every index is checked against its axis."""

from tensorkiln.frontend import scopes
from tensorkiln.frontend.context import Context, choice
from tensorkiln.frontend.registry import lowers, moves
from tensorkiln.frontend.scopes import Form
from tensorkiln.ir import dims
from tensorkiln.ir.builder import replaced
from tensorkiln.ir.dims import Shape
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import BOOL, I64, is_float


@moves("Gather")
def gather(g: Context, x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = g.axis(axis, x.rank)
    size = x.shape[axis]
    indices = g.checked(indices, size)
    if indices.size != 1 or indices.number is None:
        return g.take(x, axis, indices)
    index = int(indices.number)
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return g.reshape(g.narrow(x, axis, index + size if index < 0 else index, 1), shape)


def _along_axis(g: Context, x: Value, indices: Value, axis: int) -> list[int | Value]:
    axis = g.axis(axis, x.rank)
    for have, want in zip(x.shape, replaced(indices.shape, axis, 0), strict=True):
        g.require(
            have - want, "the indices must not be larger than the data along the other axes", want, have
        )
    return [*range(axis), g.checked(indices, x.shape[axis]), *range(axis + 1, x.rank)]


def _by_tuples(g: Context, x: Value, indices: Value, batch_dims: int = 0) -> tuple[list[int | Value], Shape]:
    """How the last axis of `indices` addresses `x`, and the shape of what it addresses."""
    (depth,) = g.ints([indices.shape[-1]])
    outer, after = indices.shape[:-1], x.shape[batch_dims + depth :]
    for have, want in zip(x.shape[:batch_dims], outer):
        g.require_equal(have, want, "the data and the indices must have the same batch sizes")
    columns = (g.checked(g.narrow(indices, len(outer), i, 1), x.shape[batch_dims + i]) for i in range(depth))
    lookups = [g.reshape(column, (*outer, *[1] * len(after))) for column in columns]
    return [*range(batch_dims), *lookups, *range(len(outer), len(outer + after))], outer + after


@moves("GatherElements")
def gather_elements(g: Context, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return g.gather(x, _along_axis(g, x, indices, axis), indices.shape)


@moves("GatherND")
def gather_nd(g: Context, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return g.gather(x, *_by_tuples(g, x, indices, batch_dims))


def _scatter(g: Context, x: Value, sources: list[int | Value], updates: Value, reduction: str) -> Value:
    kinds = {"none": None, "add": "sum", "mul": "prod", "max": "max", "min": "min", "mean": "sum"}
    kind = kinds[choice("reduction", reduction, kinds)]
    if x.dtype == BOOL and kind:
        kind = {"sum": "max", "prod": "min"}.get(kind, kind)
    y = g.scatter(x, sources, updates, kind)
    if reduction != "mean":
        return y
    count = g.scatter(g.fill(1, x.dtype, x.shape), sources, g.fill(1, x.dtype, updates.shape), "sum")
    return y / count if is_float(x.dtype) else y / count - (y.apply("rem", count) < 0).cast(x.dtype)


@lowers("Scatter")
@lowers("ScatterElements")
def scatter_elements(
    g: Context, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    updates = g.conform(updates, indices.shape, "the indices and the updates must have one shape")
    return _scatter(g, x, _along_axis(g, x, indices, axis), updates, reduction)


@lowers("ScatterND")
def scatter_nd(g: Context, x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    sources, shape = _by_tuples(g, x, indices)
    return _scatter(g, x, sources, g.conform(updates, shape, "the updates must match the indices"), reduction)


@moves("TensorScatter")
def tensor_scatter(
    g: Context,
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    axis = g.axis(axis, cache.rank)
    update = g.conform(
        update, replaced(cache.shape, axis, update.shape[axis]), "the update must match the cache"
    )
    places = g.along(g.iota(update.shape[axis]), axis, cache.rank)
    places = places if starts is None else places + g.along(starts, 0, cache.rank)
    if choice("mode", mode, ("linear", "circular")) == "circular":
        places = places.apply("rem", g.literal(cache.shape[axis]))
    return g.scatter(cache, _along_axis(g, cache, places, axis), update)


@moves("OneHot")
def one_hot(g: Context, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    (count,), axis, indices = g.extents(depth), g.axis(axis, indices.rank + 1), indices.cast(I64)
    indices = (indices < 0).select(indices + g.literal(count), indices)
    spaced = g.reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:]))
    off, on = (gather(g, values, g.literal(number)) for number in range(2))
    return spaced.apply("eq", g.along(g.iota(count), axis, spaced.rank)).select(on, off)


@moves("ReverseSequence")
def reverse_sequence(
    g: Context, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0
) -> Value:
    time, end = g.along(g.iota(x.shape[time_axis]), time_axis, x.rank), g.along(lengths, batch_axis, x.rank)
    places = g.checked((time < end).select(end - 1 - time, time), x.shape[time_axis])
    return g.take_along(x, time_axis, g.broadcast(places, x.shape))


def _true_positions(g: Context, chosen: Value) -> Value:
    """Where a vector is true. The host reads how many there are."""
    (count,) = g.extents(g.reduce("sum", chosen.cast(I64), [0]))
    return g.compact(chosen, g.named(dims.minimum(count, chosen.size)))


@lowers("NonZero")
def non_zero(g: Context, x: Value) -> Value:
    flat = _true_positions(g, g.reshape(x, [x.size]).cast(BOOL))
    shape = x.shape or (1,)
    rows = [
        (flat / g.literal(dims.product(shape[axis + 1 :]))).apply("rem", g.literal(size))
        for axis, size in enumerate(shape)
    ]
    return g.narrow(g.concat([g.along(row, 1, 2) for row in rows], 0), 0, 0, x.rank)


@moves("Compress")
def compress(g: Context, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    x, axis = (g.reshape(x, [x.size]), 0) if axis is None else (x, g.axis(axis, x.rank))
    return g.take(
        x, axis, _true_positions(g, g.narrow(condition, 0, 0, dims.minimum(condition.size, x.shape[axis])))
    )


@moves("Unique")
def unique(g: Context, x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    x, axis = (g.reshape(x, [x.size]), 0) if axis is None else (x, g.axis(axis, x.rank))
    shapes = [(None,), (x.shape[axis],), (None,)]
    forms = [
        Form(x.dtype, (*x.shape[:axis], None, *x.shape[axis + 1 :])),
        *(Form(I64, shape) for shape in shapes),
    ]
    return scopes.call_for_tensors(g, "Unique", [x], forms, axis=axis, sorted=sorted)


@moves("Trilu")
def triangle(g: Context, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    rows, columns = x.shape[-2:]
    diagonal = g.iota(columns) - g.reshape(g.iota(rows), (rows, 1))
    offset = 0 if k is None else g.reshape(k, ())
    return (diagonal >= offset if upper else diagonal <= offset).select(x, 0)
