"""The Gluon kernel for attention with few queries, where the time is that of one warp's chain of instructions.

The warps share out the keys as well as the queries, and meet once, at the end.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.language import debug_barrier

from tensorkiln.targets.cuda.hopper import Ring, barriers, in_runs, keep, prefetch_maps
from tensorkiln.targets.cuda.kernels import averaged, begin, shares_of


@gluon.constexpr_function
def _summing(shares: int, queries: int) -> gl.NVMMADistributedLayout:
    """For blocks of [share, query, column]."""
    return gl.NVMMADistributedLayout([2, 0], [shares, queries // 16, 1], [1, 16, 8])


@gluon.constexpr_function
def _meeting(shares: int, width: int, run: int, warps: int) -> gl.BlockedLayout:
    """The same, with all the shares of an element in one thread."""
    rows = in_runs(width, run, warps)
    return gl.BlockedLayout([shares, 1, run], [1, *rows.threads_per_warp], [1, warps, 1], [2, 1, 0])


@gluon.constexpr_function
def _along(axis: int, layout: gl.BlockedLayout) -> gl.SliceLayout:
    first, second = (each for each in range(3) if each != axis)
    return gl.SliceLayout(first, gl.SliceLayout(second, layout))


@gluon.jit
def _block(ROWS: gl.constexpr, COLUMNS: gl.constexpr, G: gl.constexpr) -> Ring:
    layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, COLUMNS], G.operands)
    return gl.allocate_shared_memory(G.operands, [ROWS, COLUMNS], layout)


@gluon.jit
def _attend(args: gl.tuple, memory: gl.tuple, place: gl.tuple, turn: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """For each share of one block of keys: its peak, its total, and its weighted values."""
    q, k, v, arrived = memory
    layout: gl.constexpr = _summing(G.shares, G.queries)
    left: gl.constexpr = gl.DotOperandLayout(0, layout, 2)
    right: gl.constexpr = gl.DotOperandLayout(1, layout, 2)
    share: gl.constexpr = G.keys // G.shares
    m = place[1] + gl.arange(0, G.queries, _along(1, layout))[None, :][:, :, None]
    key = gl.arange(0, G.shares, _along(0, layout))[:, None][:, :, None] * share
    key += turn * G.keys + gl.arange(0, share, _along(2, layout))[None, :][:, None, :]
    masks = G.LOAD_MASKS(args, place[0], m, key)

    mbarrier.wait(arrived.index(0), turn % 2)
    queries = q.load(gl.SliceLayout(0, left))[None, :, :].broadcast_to([G.shares, G.queries, G.depth])
    keys = k.reshape([G.shares, share, G.depth]).permute([0, 2, 1]).load(right)
    products = mma_v2(queries, keys, gl.zeros([G.shares, G.queries, share], gl.float32, layout))
    mbarrier.wait(arrived.index(1), turn % 2)
    values = v.reshape([G.shares, share, G.width]).load(right)
    scores = G.SCORE(args, place[0], m, key, products, masks)
    peak = gl.max(scores, 2)
    shares = shares_of(scores, peak[:, :, None])
    nothing = gl.zeros([G.shares, G.queries, G.width], gl.float32, layout)
    return peak, gl.sum(shares, 2), mma_v2(gl.convert_layout(shares.to(G.operands), left), values, nothing)


@gluon.jit
def _expect(arrived: Ring, QUERY_BYTES: gl.constexpr, G: gl.constexpr) -> None:
    mbarrier.expect(arrived.index(0), QUERY_BYTES + 2 * G.keys * G.depth)
    mbarrier.expect(arrived.index(1), 2 * G.keys * G.width)


@gluon.constexpr_function
def _staggered(rank: int) -> gl.SwizzledSharedLayout:
    """Four rows of sums, which are stored at once, lie in different banks."""
    return gl.SwizzledSharedLayout(8, 1, 4 if rank == 3 else 1, list(reversed(range(rank))))


@gluon.jit
def _room_for(x: gl.tensor) -> Ring:
    return gl.allocate_shared_memory(x.dtype, x.shape, _staggered(len(x.shape)))


@gluon.jit
def attention(maps: gl.tuple, args: gl.tuple, pacing: gl.tuple, G: gl.constexpr) -> None:
    prefetch_maps(G)
    query_blocks, key_count = G.SIZES(args)
    head, first = gl.program_id(0) // query_blocks, gl.program_id(0) % query_blocks * G.queries
    q, k, v = _block(G.queries, G.depth, G), _block(G.keys, G.depth, G), _block(G.keys, G.width, G)
    arrived = barriers(2, 1)
    _expect(arrived, G.query_bytes, G)
    meeting: gl.constexpr = _meeting(G.shares, G.width, G.run, gl.num_warps())
    m = first + gl.arange(0, G.queries, gl.SliceLayout(1, gl.SliceLayout(0, meeting)))[:, None]
    e = gl.arange(0, G.width, gl.SliceLayout(0, gl.SliceLayout(0, meeting)))[None, :]
    weights = G.LOAD_WEIGHTS(args, head, m, e)
    begin(pacing, True)

    G.COPY_Q(args, head, first, 0, maps, arrived.index(0), q)
    G.COPY_K(args, head, 0, 0, maps, arrived.index(0), k)
    G.COPY_V(args, head, 0, 0, maps, arrived.index(1), v)
    tensors = G.LOAD_TENSORS(args, head, m, e)
    peak, total, sums = _attend(args, (q, k, v, arrived), (head, first), 0, G)
    if G.has_more_keys:
        for turn in range(1, gl.cdiv(key_count, G.keys)):
            debug_barrier()
            _expect(arrived, 0, G)
            G.COPY_K(args, head, turn * G.keys, 0, maps, arrived.index(0), k)
            G.COPY_V(args, head, turn * G.keys, 0, maps, arrived.index(1), v)
            other, more, further = _attend(args, (q, k, v, arrived), (head, first), turn, G)
            highest = gl.maximum(peak, other)
            old, new = shares_of(peak, highest), shares_of(other, highest)
            peak, total = highest, total * old + more * new
            sums = sums * old[:, :, None] + further * new[:, :, None]

    peaks, totals, parts = _room_for(peak), _room_for(total), _room_for(sums)
    peaks.store(peak)
    totals.store(total)
    parts.store(sums)
    each = peaks.load(gl.SliceLayout(2, meeting))
    factors = shares_of(each[:, :, None], gl.max(each[:, :, None], 0)[None, :, :])
    whole = gl.sum(totals.load(gl.SliceLayout(2, meeting))[:, :, None] * factors, 0)
    result = averaged(gl.sum(parts.load(meeting) * factors, 0), whole, key_count, G.zero_nan)
    G.STORE(args, head, m, e, result, weights, tensors)
    # With memory of their own, the shares need not wait for the slowest warp's last loads.
    keep((arrived, q, k, v))
