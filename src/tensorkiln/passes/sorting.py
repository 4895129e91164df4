"""TopK, written out in the other primitives."""

from tensorkiln.ir import dims
from tensorkiln.ir import primitives as p
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import F32, F64, I32, I64, is_float, limits
from tensorkiln.passes.rewriter import Rewriter, rewrites

#: A row up to this long is ordered whole.
_SHORT_ROW = 256


def _ordering(x: Value) -> Value:
    """Signed integers in the order of `x`, with NaN above everything."""
    if not is_float(x.dtype):
        wide = x.cast(I32 if x.dtype.itemsize < 4 or x.dtype == I32 else I64)
        return wide.apply("xor", -(2**63)) if x.dtype.kind == "u" and x.dtype.itemsize == 8 else wide
    integer = I64 if x.dtype == F64 else I32
    bits, highest = abs(x.cast(F64 if x.dtype == F64 else F32)).bitcast(integer), limits(integer)[1]
    return x.is_nan().select(highest, (x < 0).select(-bits, bits))


def _threshold(g: Rewriter, keys: Value, k: Value) -> Value:
    """The k-th highest key of each row, found four bits at a time by counting."""
    last = keys.rank
    columns, threshold = (
        g.reshape(keys, (*keys.shape[:-1], 1, keys.shape[-1])),
        g.fill(limits(keys.dtype)[0], keys.dtype),
    )
    digits = g.reshape(g.iota(15).cast(keys.dtype) + 1, (15, 1))
    for shift in range(8 * keys.dtype.itemsize - 4, -1, -4):
        counts = g.reduce("sum", (columns >= threshold + digits.apply("shl", shift)).cast(I32), [last])
        threshold = threshold + g.reduce("sum", (counts >= k).cast(keys.dtype), [last - 1]).apply(
            "shl", shift
        )
    return g.reshape(threshold, (*keys.shape[:-1], 1))


@rewrites(p.TopK)
def expand_top_k(g: Rewriter, value: Value) -> Value:
    """Selects the best k in linear time, then orders them by counting how many are better than each."""
    assert isinstance(value.op, p.TopK)
    keys, last, k = _ordering(value.inputs[0]), value.rank - 1, value.shape[-1]
    keys = keys if value.op.largest else ~keys
    positions = g.broadcast(g.iota(keys.shape[-1]), keys.shape)
    if k != keys.shape[-1] and not dims.at_most(keys.shape[-1], _SHORT_ROW):
        wanted = g.size(k, I32)
        threshold = _threshold(g, keys, wanted)
        above, level = keys > threshold, keys.apply("eq", threshold)
        room = wanted - g.reduce("sum", above.cast(I32), [last])
        positions = g.compact(above | (level & (g.scan("sum", level.cast(I32), last) <= room)), k)
        keys = g.take_along(keys, last, positions)
    *rows, count = keys.shape
    mine, other = g.reshape(keys, (*rows, count, 1)), g.reshape(keys, (*rows, 1, count))
    earlier = g.iota(count).cast(I32) < g.reshape(g.iota(count).cast(I32), (count, 1))
    ranks = g.reduce("sum", ((other > mine) | (other.apply("eq", mine) & earlier)).cast(I32), [last + 1])
    ordered = g.scatter(g.fill(0, I64, keys.shape), [*range(last), g.reshape(ranks, keys.shape)], positions)
    return g.narrow(ordered, last, 0, k)
