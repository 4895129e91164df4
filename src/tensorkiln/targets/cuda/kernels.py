"""The Triton kernels. Each takes one tuple of addresses and sizes, and generated hooks that interpret it.

Hooks receive indices that broadcast to a block, and mask their own loads and stores.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def begin(OVERLAP: tl.constexpr) -> None:
    """With programmatic dependent launch, a kernel starts early and waits here for the one before it."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(start: tl.tensor, BYTES: tl.constexpr) -> None:
    """Starts this block's share of some weights on their way into L2, while the kernel before still runs."""
    share = tl.cdiv(BYTES // 16, tl.num_programs(0)) * 16
    first = tl.program_id(0) * share
    if first < BYTES:
        tl.inline_asm_elementwise(
            "{ .reg .pred one; mov.u32 $0, %tid.x; setp.eq.u32 one, $0, 0;"
            " @one cp.async.bulk.prefetch.L2.global [$1], $2; }",
            "=&r,l,r",
            [start.to(tl.int64) + first, tl.minimum(share, BYTES - first)],
            tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def raise_flag(flag: tl.tensor, where: tl.tensor) -> None:
    if tl.max(tl.ravel(where).to(tl.int32)) > 0:
        tl.store(flag, 1)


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
def floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Triton's own division rounds towards zero."""
    return tl.where(a < 0, a - b + 1, a) // b


@triton.jit
def loops(
    args: tl.tuple, BODY: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    begin(OVERLAP)
    BODY(args, (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, COLUMNS)[None, :])


@triton.jit
def contraction(
    args: tl.tuple,
    SIZES: tl.constexpr,
    LOAD_A: tl.constexpr,
    LOAD_B: tl.constexpr,
    STORE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PARTS: tl.constexpr,
    INTEGERS: tl.constexpr,
    PRECISION: tl.constexpr,
    WEIGHTS: tl.constexpr,
    WEIGHT_BYTES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A matrix product, or a convolution as an implicit one. Each of PARTS blocks sums a slice of k.

    Argument number WEIGHTS has WEIGHT_BYTES that do not depend on earlier kernels and are worth prefetching.
    """
    m_blocks, n_blocks, k_blocks, steps = SIZES(args)
    task = tl.program_id(0)
    n = (task % n_blocks * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    m = (task // n_blocks % m_blocks * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    part = task // (n_blocks * m_blocks) % PARTS
    batch = task // (n_blocks * m_blocks * PARTS)
    if WEIGHT_BYTES > 0:
        prefetch(args[WEIGHTS], WEIGHT_BYTES)
    begin(OVERLAP)

    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.int32 if INTEGERS else tl.float32)
    for step in range(steps):
        tap = (part * steps + step) // k_blocks
        k = (part * steps + step) % k_blocks * BLOCK_K + tl.arange(0, BLOCK_K)
        a = LOAD_A(args, batch, m, tap, k[None, :])
        b = LOAD_B(args, batch, tap, k[:, None], n)
        if a.dtype.is_fp8():
            # Hopper adds FP8 products with few bits, so each block's total is carried over in float32.
            sums = tl.dot(a, b, sums, max_num_imprecise_acc=BLOCK_K)
        else:
            sums = tl.dot(a, b, sums, input_precision=PRECISION, out_dtype=sums.dtype)
    STORE(args, part, batch, m, n, sums)


@triton.jit
def attention(
    args: tl.tuple,
    SIZES: tl.constexpr,
    LOAD_Q: tl.constexpr,
    LOAD_K: tl.constexpr,
    LOAD_V: tl.constexpr,
    SCORE: tl.constexpr,
    STORE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    ZERO_NAN: tl.constexpr,
    PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Flash attention. Scores, their softmax and the sums are float32 whatever the operands are."""
    query_blocks, key_count = SIZES(args)
    head = tl.program_id(0) // query_blocks
    m = (tl.program_id(0) % query_blocks * QUERIES + tl.arange(0, QUERIES))[:, None]
    d, e = tl.arange(0, DEPTH), tl.arange(0, WIDTH)[None, :]
    begin(OVERLAP)

    q = LOAD_Q(args, head, m, d[None, :])
    peak = tl.full((QUERIES,), float("-inf"), tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    sums = tl.zeros((QUERIES, WIDTH), tl.float32)
    for first in range(0, key_count, KEYS):
        key = first + tl.arange(0, KEYS)
        products = tl.dot(q, LOAD_K(args, head, d[:, None], key[None, :]), input_precision=PRECISION)
        scores = SCORE(args, head, m, key[None, :], products)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        # The peak is subtracted before any scaling, so that a mask of the lowest float cannot overflow.
        # While every score is -inf, subtracting it would make NaN of weights that are zero.
        shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
        weights, decay = tl.exp(scores - shift[:, None]), tl.exp(peak - shift)
        total = total * decay + tl.sum(weights, 1)
        v = LOAD_V(args, head, key[:, None], e)
        sums = tl.dot(weights.to(v.dtype), v, sums * decay[:, None], input_precision=PRECISION)
        peak = new_peak
    kept = total > 0 if ZERO_NAN else tl.full((QUERIES,), key_count, tl.int32) > 0
    STORE(args, head, m, e, tl.where(kept[:, None], sums * (1.0 / total)[:, None], 0.0))
