"""The fused BERT operators of ONNX Runtime's `com.microsoft` domain, spelled out so that we fuse them our way."""

import functools
from collections.abc import Sequence

from tensorkiln.frontend import elementwise, linear, norms, reductions
from tensorkiln.frontend.context import Context, Unsupported, choice
from tensorkiln.frontend.indexing import gather
from tensorkiln.frontend.registry import lowers
from tensorkiln.frontend.shapes import split
from tensorkiln.ir import dims
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import I32, I64, limits


def _plus(x: Value, *others: Value | None) -> Value:
    return sum((other for other in others if other is not None), x)


@lowers("com.microsoft.Gelu")
@lowers("com.microsoft.BiasGelu")
def bias_gelu(g: Context, x: Value, bias: Value | None = None) -> Value:
    return _plus(x, bias).apply("gelu")


@lowers("com.microsoft.FastGelu")
def fast_gelu(g: Context, x: Value, bias: Value | None = None) -> Value:
    return elementwise.gelu(g, _plus(x, bias), approximate="tanh")


@lowers("com.microsoft.QuickGelu")
def quick_gelu(g: Context, x: Value, *, alpha: float = 1.702) -> Value:
    return x * (x * alpha).apply("sigmoid")


@lowers("com.microsoft.FusedMatMul")
def fused_matmul(
    g: Context,
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, batch_last: int, transposed: int) -> Value:
        x = g.move_axis(x, 0, -2) if batch_last and x.rank > 2 else x
        return g.move_axis(x, -1, -2) if transposed and x.rank > 1 else x

    return linear.matmul(g, arranged(a, transBatchA, transA), arranged(b, transBatchB, transB)) * alpha


@lowers("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    g: Context,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = _plus(x, bias, skip)
    return [*norms.layer_norm(g, total, gamma, beta, epsilon=epsilon), total]


@lowers("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    g: Context,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    choice("mask_index_type", mask_index_type, (0, 1))  # With 0, nothing reads the lengths.
    batch, length = ids.shape
    lookups = [(words, ids), (positions, position_ids or g.iota(length)), (segments, segment_ids)]
    total = functools.reduce(
        Value.__add__, (gather(g, table, index) for table, index in lookups if table and index)
    )
    lengths = (
        g.reshape(g.reduce("sum", mask.apply("eq", 1).cast(I32), [1]), [batch])
        if mask
        else g.fill(0, I32, [batch])
    )
    return [norms.layer_norm(g, total, gamma, beta, epsilon=epsilon)[0], lengths, total]


def _heads(g: Context, x: Value, count: int) -> Value:
    """[batch, length, heads * size] as [batch, heads, length, size]."""
    return x if x.rank == 4 else g.move_axis(g.reshape(x, (*x.shape[:2], count, x.shape[2] // count)), 2, 1)


def _attended(mask: Value, g: Context, batch: dims.Dim, keys: dims.Dim) -> Value:
    """Which keys count, from a raw mask or from where each sequence ends (and perhaps starts)."""
    if mask.rank in (2, 3):
        return g.reshape(mask, (mask.shape[0], 1, *[1] * (3 - mask.rank), *mask.shape[1:])) > 0
    if mask.rank != 1:
        raise Unsupported(f"a mask of rank {mask.rank} is not supported")
    has_starts = mask.size == 2 * batch
    g.require_equal(mask.size, batch * (1 + has_starts), "the mask must give one length for each sequence")
    ends, starts = (g.along(g.narrow(mask, 0, n * batch, batch).cast(I64), 0, 4) for n in (0, has_starts))
    return (g.iota(keys) < ends) & (g.iota(keys) >= starts) if has_starts else g.iota(keys) < ends


def _attend(
    g: Context,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    bias: Value | None,
    scale: float,
    causal: int,
    masked: float,
) -> Value:
    (batch, heads, queries, size), keys = q.shape, k.shape[2]
    scores = _plus(g.matmul(q, g.move_axis(k, -1, -2)) * (scale or g.ints([size])[0] ** -0.5), bias)
    if mask is not None:
        scores = scores + _attended(mask, g, batch, keys).select(g.fill(0, q.dtype), masked)
    if causal:
        future = g.iota(keys) - g.along(g.iota(queries), 0, 2) > g.literal(keys - queries)
        scores = future.select(limits(q.dtype)[0], scores)
    y = g.matmul(reductions.softmax(g, scores), v)
    return g.reshape(g.move_axis(y, 1, 2), (batch, queries, heads * v.shape[3]))


@lowers("com.microsoft.Attention")
def attention(
    g: Context,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
) -> list[Value]:
    choice("do_rotary", do_rotary, [0])
    choice("past_present_share_buffer", past_present_share_buffer, [0])
    projected = split(
        g, _plus(g.matmul(x, weights), bias), qkv_hidden_sizes or [weights.shape[1] // 3] * 3, axis=2
    )
    q, k, v = (_heads(g, part, num_heads) for part in projected)
    if past is not None:
        k, v = (g.concat([gather(g, past, g.literal(n)), new], 2) for n, new in enumerate((k, v)))
    y = _attend(g, q, k, v, mask, attention_bias, scale, unidirectional, mask_filter_value)
    return (
        [y, g.concat([g.reshape(each, (1, *each.shape)) for each in (k, v)], 0)]
        if k.shape == v.shape
        else [y]
    )


@lowers("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    g: Context,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
) -> list[Value]:
    def unpacked(x: Value, count: int) -> list[Value]:
        """From [batch, length, heads, count, size]."""
        return [
            g.reshape(part, (*x.shape[:2], x.shape[2] * x.shape[4]))
            for part in split(g, x, [1] * count, axis=3)
        ]

    parts = unpacked(q, 3) if k is None else [q, *unpacked(k, 2)] if v is None else [q, k, v]
    if bias is not None:
        widths = [parts[0].shape[2]] * 2
        biases = split(g, bias, [*widths, bias.size - sum(widths)])
        parts = [part if part.rank == 4 else part + own for part, own in zip(parts, biases)]
    q, k, v = (_heads(g, part, num_heads) for part in parts)
    if past_k is not None and past_v is not None:
        k, v = g.concat([past_k, k], 2), g.concat([past_v, v], 2)
    return [_attend(g, q, k, v, mask, attention_bias, scale, unidirectional, mask_filter_value), k, v]
