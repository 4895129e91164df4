"""Operators that read at computed positions. Every index is checked against its axis."""

from tensorkiln.frontend.registry import Context, moves
from tensorkiln.ir.builder import replaced
from tensorkiln.ir.graph import Value


@moves("Gather")
def gather(g: Context, x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = g.axis(axis, x.rank)
    size, after = x.shape[axis], x.shape[axis + 1 :]
    shape = (*x.shape[:axis], *indices.shape, *after)
    if indices.size == 1 and indices.number is not None:
        index = int(indices.number)
        g.require(
            size - max(index + 1, -index), f"index {index} is out of range for the size of its axis", size
        )
        return g.reshape(g.narrow(x, axis, index + size if index < 0 else index, 1), shape)
    lookup = g.reshape(g.checked(indices, size), (*indices.shape, *[1] * len(after)))
    return g.gather(x, [*range(axis), lookup, *range(axis + indices.rank, len(shape))], shape)


@moves("GatherElements")
def gather_elements(g: Context, x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = g.axis(axis, x.rank)
    for have, want in zip(x.shape, replaced(indices.shape, axis, 0), strict=True):
        g.require(
            have - want, "the indices must not be larger than the data along the other axes", want, have
        )
    lookup = g.checked(indices, x.shape[axis])
    return g.gather(x, [*range(axis), lookup, *range(axis + 1, x.rank)], indices.shape)


@moves("GatherND")
def gather_nd(g: Context, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    (depth,) = g.ints([indices.shape[-1]])
    outer, after = indices.shape[:-1], x.shape[batch_dims + depth :]
    for have, want in zip(x.shape[:batch_dims], outer):
        g.require_equal(have, want, "the data and the indices must have the same batch sizes")
    lookups = [
        g.reshape(
            g.checked(g.narrow(indices, len(outer), i, 1), x.shape[batch_dims + i]),
            (*outer, *[1] * len(after)),
        )
        for i in range(depth)
    ]
    return g.gather(x, [*range(batch_dims), *lookups, *range(len(outer), len(outer + after))], outer + after)


@moves("Trilu")
def triangle(g: Context, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    rows, columns = x.shape[-2:]
    diagonal = g.iota(columns) - g.reshape(g.iota(rows), (rows, 1))
    offset = 0 if k is None else g.reshape(k, ())
    return (diagonal >= offset if upper else diagonal <= offset).select(x, 0)
