"""TopK, written out in the other primitives, in time that is linear in the row's length and in k.

Each step takes keys along the last axis. Of two equal keys, the earlier is the better.
"""

import math

from tensorkiln.ir import dims
from tensorkiln.ir import primitives as p
from tensorkiln.ir.dims import Dim
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import BOOL, F32, F64, I32, I64, is_float, limits
from tensorkiln.passes.rewriter import Rewriter, rewrites

#: Up to this k, the winners are found one at a time.
_FEW = 8
#: A row up to this long is ordered whole.
_SHORT_ROW = 256
#: Up to so many keys are ordered by comparing every pair, which takes two kernels where digits take dozens.
_MOST_COMPARED = 4096
#: The shortest and the longest block that a row is cut into.
_BLOCKS = (4, 64)


def _ordering(x: Value) -> Value:
    """Signed integers in the order of `x`, with NaN above everything."""
    if not is_float(x.dtype):
        wide = x.cast(I32 if x.dtype.itemsize < 4 or x.dtype == I32 else I64)
        return wide.apply("xor", -(2**63)) if x.dtype.kind == "u" and x.dtype.itemsize == 8 else wide
    integer = I64 if x.dtype == F64 else I32
    bits, highest = abs(x.cast(F64 if x.dtype == F64 else F32)).bitcast(integer), limits(integer)[1]
    return x.is_nan().select(highest, (x < 0).select(-bits, bits))


def _positions(g: Rewriter, keys: Value) -> Value:
    return g.broadcast(g.iota(keys.shape[-1]).cast(I32), keys.shape)


def _count(g: Rewriter, chosen: Value) -> Value:
    return g.reduce("sum", chosen.cast(I32), [chosen.rank - 1])


def _lengthened(g: Rewriter, keys: Value, length: Dim) -> Value:
    """The keys that are added lose to all others, being the lowest and the last."""
    return g.pad(keys, [0] * keys.rank, (*keys.shape[:-1], length), limits(keys.dtype)[0])


def _pairs(g: Rewriter, keys: Value) -> tuple[Value, Value, Value]:
    """Along two last axes: a key, another one, and whether the other is earlier."""
    *rows, count = keys.shape
    earlier = g.iota(count).cast(I32) < g.reshape(g.iota(count).cast(I32), (count, 1))
    return g.reshape(keys, (*rows, count, 1)), g.reshape(keys, (*rows, 1, count)), earlier


def _placed(g: Rewriter, positions: Value, places: Value) -> Value:
    rows, shape = range(positions.rank - 1), positions.shape
    return g.scatter(g.fill(0, I32, shape), [*rows, g.reshape(places, shape)], positions)


def _one_at_a_time(g: Rewriter, keys: Value, positions: Value, k: Dim) -> Value:
    """The `positions` of the best k, best first. They break ties, so the keys may be in any order."""
    last, left = keys.rank - 1, g.fill(True, BOOL, keys.shape)
    places, found = g.iota(k), g.fill(0, I32, (*keys.shape[:-1], k))
    for place in range(dims.bounds(k)[1]):
        best = g.reduce("max", left.select(keys, limits(keys.dtype)[0]), [last])
        level = left & keys.apply("eq", best)
        where = g.reduce("min", level.select(positions, dims.MAX_SIZE), [last])
        left = (keys < best) | (keys.apply("eq", best) & (positions > where))
        found = places.apply("eq", place).select(where, found)
    return found


def _threshold(g: Rewriter, keys: Value, k: Value) -> Value:
    """The k-th highest key of each row, found four bits at a time by counting."""
    columns = g.reshape(keys, (*keys.shape[:-1], 1, keys.shape[-1]))
    threshold = g.fill(limits(keys.dtype)[0], keys.dtype)
    digits = g.reshape(g.iota(15).cast(keys.dtype) + 1, (15, 1))
    for shift in range(8 * keys.dtype.itemsize - 4, -1, -4):
        enough = _count(g, columns >= threshold + digits.apply("shl", shift)) >= k
        threshold = threshold + g.reduce("sum", enough.cast(keys.dtype), [keys.rank - 1]).apply("shl", shift)
    return g.reshape(threshold, (*keys.shape[:-1], 1))


def _selected(g: Rewriter, keys: Value, k: Dim) -> Value:
    """Where the best k are, in the order of the row."""
    wanted = g.size(k, I32)
    threshold = _threshold(g, keys, wanted)
    above, level = keys > threshold, keys.apply("eq", threshold)
    room = wanted - _count(g, above)
    return g.compact(above | (level & (g.scan("sum", level.cast(I32), keys.rank - 1) <= room)), k).cast(I32)


def _in_best_blocks(g: Rewriter, keys: Value, k: Dim, size: int) -> tuple[Value, Value]:
    """The keys and positions of the k blocks with the highest maxima, which hold all of the best k."""
    *rows, length = keys.shape
    count, last = dims.maximum(dims.ceildiv(length, size), k), len(rows)
    keys = _lengthened(g, keys, count * size)
    peaks = g.reshape(g.reduce("max", g.reshape(keys, (*rows, count, size)), [last + 1]), (*rows, count))
    is_few = dims.at_most(k, _FEW)
    blocks = _one_at_a_time(g, peaks, _positions(g, peaks), k) if is_few else _selected(g, peaks, k)
    positions = g.reshape(g.reshape(blocks, (*rows, k, 1)) * size + g.iota(size).cast(I32), (*rows, k * size))
    return g.take_along(keys, last, positions), positions


def _ordered_by_pairs(g: Rewriter, keys: Value, positions: Value) -> Value:
    """A key's place is the number of better ones."""
    mine, other, earlier = _pairs(g, keys)
    return _placed(g, positions, _count(g, (other > mine) | (other.apply("eq", mine) & earlier)))


def _ordered_by_digits(g: Rewriter, keys: Value, positions: Value) -> Value:
    """A radix sort, four bits at a time from the lowest. Each block counts its digits by itself."""
    (*rows, length), size, last = keys.shape, _BLOCKS[1], keys.rank - 1
    count = dims.ceildiv(length, size)
    rising = _lengthened(g, keys, count * size).apply("xor", limits(keys.dtype)[1])
    order, blocks = _positions(g, rising), g.reshape(g.iota(count), (count, 1))
    for shift in range(0, 8 * keys.dtype.itemsize, 4):
        digits = (g.take_along(rising, last, order).apply("shr", shift) & 15).cast(I32)
        every = g.reshape(g.iota(16).cast(I32), (16, 1, 1))
        tally = _count(g, g.reshape(digits, (*rows, 1, count, size)).apply("eq", every))
        tally = g.reshape(tally, (*rows, 16 * count))
        starts = g.reshape(g.scan("sum", tally, last) - tally, (*rows, 16, count))
        digits = g.reshape(digits, (*rows, count, size))
        mine, other, earlier = _pairs(g, digits)
        ahead = g.reshape(_count(g, other.apply("eq", mine) & earlier), digits.shape)
        order = _placed(g, order, g.gather(starts, [*range(last), digits, blocks], digits.shape) + ahead)
    return g.take_along(positions, last, g.narrow(order, last, 0, length))


@rewrites(p.TopK)
def expand_top_k(g: Rewriter, value: Value) -> Value:
    assert isinstance(value.op, p.TopK)
    keys, last, k = _ordering(value.inputs[0]), value.rank - 1, value.shape[-1]
    keys = keys if value.op.largest else ~keys
    positions = _positions(g, keys)
    # With blocks of this size, there are about as many maxima as there are keys in the best blocks.
    size = math.isqrt(dims.bounds(keys.shape[-1])[1] // max(dims.bounds(k)[1], 1))
    if size >= _BLOCKS[0]:
        keys, positions = _in_best_blocks(g, keys, k, min(1 << size.bit_length() - 1, _BLOCKS[1]))
    if dims.at_most(k, _FEW):
        return _one_at_a_time(g, keys, positions, k).cast(I64)
    if k != keys.shape[-1] and not dims.at_most(keys.shape[-1], _SHORT_ROW):
        chosen = _selected(g, keys, k)
        keys, positions = (g.take_along(x, last, chosen) for x in (keys, positions))
    ordered = _ordered_by_pairs if dims.at_most(keys.shape[-1], _MOST_COMPARED) else _ordered_by_digits
    return g.narrow(ordered(g, keys, positions), last, 0, k).cast(I64)
