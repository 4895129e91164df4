"""The Triton kernels. Each takes a tuple of addresses and sizes, its pacing, and what was generated for it: its
constants, and hooks that interpret the tuple.

Hooks receive indices that broadcast to a block, and mask their own loads and stores.
"""

import math

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1
    )


@triton.jit
def _prefetch_share(start: tl.tensor, nbytes: tl.tensor, share: tl.tensor) -> None:
    """Starts this block's share of some weights on their way into L2."""
    first = tl.program_id(0) * share
    if first < nbytes:
        tl.inline_asm_elementwise(
            "{ .reg .pred one; mov.u32 $0, %tid.x; setp.eq.u32 one, $0, 0;"
            " @one cp.async.bulk.prefetch.L2.global [$1], $2; }",
            "=&r,l,r",
            [start + first, tl.minimum(share, nbytes - first)],
            tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def begin(pacing: tl.tuple, OVERLAP: tl.constexpr) -> None:
    """With programmatic dependent launch, a kernel starts early and waits here for the one before it.

    Until then, it may touch only weights.
    """
    if OVERLAP:
        if pacing[6] > 0:
            gdc_launch_dependents()
        _prefetch_share(pacing[0], pacing[1], pacing[2])
        _prefetch_share(pacing[3], pacing[4], pacing[5])
        gdc_wait()
        gdc_launch_dependents()


@triton.constexpr_function
def _raising(count: int, limit: float, on_nan: bool) -> tuple[str, str]:
    """The instructions and the constraints for so many elements. Each has a result, a value and an address.

    Sizes meet in a tree. If NaN counts, they are compared as integers, among which it is the largest.
    """
    kind = "u32" if on_nan else "f32"
    lines = [f".reg .pred any; .reg .b32 m<{2 * count}>"]
    lines += [f"abs.f32 m{n}, ${n}" for n in range(count, 2 * count)]
    lines += [f"max.{kind} m{n}, m{2 * n}, m{2 * n + 1}" for n in range(count - 1, 0, -1)]
    lines += [
        f"setp.{'gtu' if on_nan else 'gt'}.f32 any, m1, {limit:.17e}",
        f"@any st.global.u8 [${2 * count}], 1",
    ]
    return f"{{ {'; '.join(lines)}; }}", ",".join(["=r"] * count + ["f"] * count + ["l"] * count)


@triton.jit
def raise_flag(
    flag: tl.tensor, values: tl.tensor, LIMIT: tl.constexpr, ON_NAN: tl.constexpr, WARPS: tl.constexpr
) -> None:
    """If any value's size is beyond the limit. Each thread speaks for its own, so that none waits for another."""
    count: tl.constexpr = min(max(values.numel // (32 * WARPS), 1), 32)
    text: tl.constexpr = _raising(count, LIMIT, ON_NAN)
    tl.inline_asm_elementwise(text[0], text[1], [values, flag.to(tl.int64)], tl.int32, False, count)


@triton.jit
def combine_max(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def combine_min(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def combine_prod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def combine_sum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a + b


@triton.jit
def flushed_exp2(x: tl.tensor) -> tl.tensor:
    """A subnormal result is zero, which saves three instructions of four."""
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Triton's own division rounds towards zero."""
    return tl.where(a < 0, a - b + 1, a) // b


@triton.jit
def loops(args: tl.tuple, pacing: tl.tuple, G: tl.constexpr) -> None:
    rows = tl.program_id(0) * G.rows + tl.arange(0, G.rows)
    G.BODY(args, rows[:, None], tl.max_contiguous(tl.arange(0, G.columns), G.run)[None, :], pacing)


@triton.jit
def contraction(args: tl.tuple, pacing: tl.tuple, G: tl.constexpr) -> None:
    """A matrix product, or a convolution as an implicit one. Each of `parts` blocks sums a slice of k."""
    m_blocks, n_blocks, k_blocks, steps = G.SIZES(args)
    task = tl.program_id(0)
    n = (task % n_blocks * G.n + tl.arange(0, G.n))[None, :]
    m = (task // n_blocks % m_blocks * G.m + tl.arange(0, G.m))[:, None]
    part = task // (n_blocks * m_blocks) % G.parts
    batch = task // (n_blocks * m_blocks * G.parts)
    weights = G.LOAD_WEIGHTS(args, part, batch, m, n)
    begin(pacing, G.overlaps)

    tensors = G.LOAD_TENSORS(args, part, batch, m, n)
    sums = tl.zeros((G.m, G.n), G.sums)
    for step in range(steps):
        tap = (part * steps + step) // k_blocks
        k = (part * steps + step) % k_blocks * G.k + tl.arange(0, G.k)
        a = G.LOAD_A(args, batch, m, tap, k[None, :])
        b = G.LOAD_B(args, batch, tap, k[:, None], n)
        if a.dtype.is_fp8():
            # Hopper adds FP8 products with few bits, so each block's total is carried over in float32.
            sums = tl.dot(a, b, sums, max_num_imprecise_acc=G.k)
        else:
            sums = tl.dot(a, b, sums, input_precision=G.precision, out_dtype=sums.dtype)
    G.STORE(args, part, batch, m, n, sums, weights, tensors)


@triton.jit
def shares_of(scores: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """exp(scores - peak). Subtracting comes before any scaling, so that a mask of the lowest float cannot overflow.

    While every score is -inf, subtracting that would make NaN of shares that are zero.
    """
    return flushed_exp2((scores - tl.where(peak == float("-inf"), 0.0, peak)) * _LOG2_E)


@triton.jit
def averaged(sums: tl.tensor, total: tl.tensor, key_count: tl.tensor, ZERO_NAN: tl.constexpr) -> tl.tensor:
    kept = total > 0 if ZERO_NAN else tl.cast(key_count, tl.int32) > 0
    return tl.where(kept, sums * (1.0 / total), 0.0)


@triton.jit
def attention(args: tl.tuple, pacing: tl.tuple, G: tl.constexpr) -> None:
    """Flash attention. Scores, their softmax and the sums are float32 whatever the operands are."""
    query_blocks, key_count = G.SIZES(args)
    head = tl.program_id(0) // query_blocks
    m = (tl.program_id(0) % query_blocks * G.queries + tl.arange(0, G.queries))[:, None]
    d, e = tl.arange(0, G.depth), tl.arange(0, G.width)[None, :]
    weights = G.LOAD_WEIGHTS(args, head, m, e)
    begin(pacing, G.overlaps)

    q = G.LOAD_Q(args, head, m, d[None, :])
    tensors = G.LOAD_TENSORS(args, head, m, e)
    peak = tl.full((G.queries,), float("-inf"), tl.float32)
    total = tl.zeros((G.queries,), tl.float32)
    sums = tl.zeros((G.queries, G.width), tl.float32)
    for first in range(0, key_count, G.keys):
        key = first + tl.arange(0, G.keys)
        # All of the loads come first, so that their waits overlap.
        k, v = G.LOAD_K(args, head, d[:, None], key[None, :]), G.LOAD_V(args, head, key[:, None], e)
        masks = G.LOAD_MASKS(args, head, m, key[None, :])
        scores = G.SCORE(args, head, m, key[None, :], tl.dot(q, k, input_precision=G.precision), masks)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shares, decay = shares_of(scores, new_peak[:, None]), shares_of(peak, new_peak)
        total = total * decay + tl.sum(shares, 1)
        sums = tl.dot(shares.to(v.dtype), v, sums * decay[:, None], input_precision=G.precision)
        peak = new_peak
    G.STORE(args, head, m, e, averaged(sums, total[:, None], key_count, G.zero_nan), weights, tensors)
