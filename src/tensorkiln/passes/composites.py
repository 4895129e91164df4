"""Recognising GELU, layer norm and attention in their spelled-out forms, and writing composites out."""

import math
from collections.abc import Sequence

from tensorkiln.ir import dims, expr
from tensorkiln.ir import primitives as p
from tensorkiln.ir.expr import Expr
from tensorkiln.ir.graph import Value, is_by_channel, nodes_of, unbroadcast
from tensorkiln.ir.types import F32
from tensorkiln.passes.patterns import Pattern, is_rounding, match, rounding_chain, unrounded, widened
from tensorkiln.passes.rewriter import Rewriter, rewrites

#: How many maps may lie between the product of Q and K and the softmax.
LONGEST_SCORE = 8
#: The attention kernels keep a block of whole rows of Q and of the result on chip.
WIDEST_HEAD = 256
#: An image of at most this many pixels counts as one row in a norm.
_LONGEST_RUN = 256

_GATES: list[Pattern] = [
    ("add", ("erf", scaled), 1.0) for scaled in (("div", "x", math.sqrt(2)), ("mul", "x", math.sqrt(0.5)))
]
_GELUS: list[Pattern] = [
    ("mul", ("mul", a, b), c)
    for gate in _GATES
    for a, b, c in (("x", gate, 0.5), ("x", 0.5, gate), (gate, 0.5, "x"))
]


@rewrites("mul")
def recognise_gelu(g: Rewriter, value: Value) -> Value | None:
    """x * 0.5 * (1 + erf(x / sqrt(2))), in any order."""
    found = next(filter(None, (match(pattern, value) for pattern in _GELUS)), None)
    return found["x"].apply("gelu") if found else None


@rewrites("add")
def add_bias_before_rounding(g: Rewriter, value: Value) -> Value | None:
    """A 16-bit MatMul and the Add of its bias round once, as a Gemm does."""
    for x, bias in (value.inputs, value.inputs[::-1]):
        product = _only_for(g, x)
        if product and product is not x and isinstance(product.op, p.MatMul) and is_by_channel(bias):
            return product + bias
    return None


def _only_for(g: Rewriter, value: Value) -> Value | None:
    """What `value` is a rounding of, if nothing else needs either."""
    chain = rounding_chain(value)
    return None if any(map(g.shared, chain)) else chain[-1]


def _averaged(value: Value) -> tuple[Value, tuple[int, ...]] | None:
    """(x, axes) if `value` is the mean of x along those axes."""
    if value.fn != "div" or not isinstance((total := value.inputs[0]).op, p.Reduce) or total.op.kind != "sum":
        return None
    (x,), axes = total.inputs, total.op.axes
    return (x, axes) if value.inputs[1].number == dims.product(x.shape[axis] for axis in axes) else None


@rewrites("div")
def recognise_norm(g: Rewriter, value: Value) -> Value | None:
    """d / sqrt(mean(d * d) + epsilon), where d = x - mean(x)."""
    centred = ("sub", "x", (p.Broadcast, "mean"))
    found = match(("div", centred, (p.Broadcast, ("sqrt", ("add", "variance", "epsilon")))), value)
    if not found or (epsilon := found["epsilon"].number) is None:
        return None
    mean, variance = _averaged(found["mean"]), _averaged(found["variance"])
    if not mean or not variance or mean != (found["x"], variance[1]):
        return None
    if variance[0].fn != "mul" or variance[0].inputs != (value.inputs[0],) * 2:
        return None
    return g.add(p.Norm(mean[1], epsilon), [found["x"]], value.dtype, value.shape)


def _unscaled(g: Rewriter, x: Value) -> tuple[Value, float]:
    """(y, s) with x = y * s, looking through views, and through roundings that are exact for y."""
    if isinstance(x.op, p.View) or is_rounding(x):
        source, scale = _unscaled(g, x.inputs[0])
        is_exact = x.dtype in (F32, *(y.dtype for y in rounding_chain(source)))
        return (g.like(x, source), scale) if is_exact else (x, 1.0)
    if x.fn in ("mul", "div") and (number := x.inputs[1].number) and math.isfinite(number):
        return x.inputs[0], number if x.fn == "mul" else 1 / number
    return x, 1.0


@rewrites(p.MatMul)
def recognise_attention(g: Rewriter, value: Value) -> Value | None:
    """softmax(f(Q K^T)) V, where f is any element-wise function, such as a scale and a mask; or its transpose."""
    a, b = value.inputs
    if value.dtype != F32 or b.rank != value.rank:
        return None
    if (view := _only_for(g, b)) and view.op == p.Transpose((*range(b.rank - 2), b.rank - 1, b.rank - 2)):
        turned = _attention(g, view.inputs[0], g.move_axis(a, -1, -2), value)
        if turned:
            return g.move_axis(turned, -1, -2)
    return _attention(g, a, b, value)


def _attention(g: Rewriter, weights: Value, v: Value, product: Value) -> Value | None:
    # The scores are never formed, so nothing else may need them.
    inner = _only_for(g, weights)
    inner = _only_for(g, inner.inputs[0]) if inner and _regroups(inner) else inner
    if not inner:
        return None
    # Rows that are wholly masked become zeros: by their NaN in PyTorch, and by their mask in ONNX's Attention.
    guarded = match(("select", ("not", ("eq", "w", "w")), 0.0, "w"), inner)
    zeroed = guarded or match(("select", "rows", 0.0, "w"), inner) or {"w": inner}
    softmax, rows = unrounded(zeroed["w"]), zeroed.get("rows")
    if softmax.op != p.Softmax(softmax.rank - 1):
        return None
    if rows and (unbroadcast(rows).shape[-1] != 1 or not _only_for(g, zeroed["w"])):
        return None
    found = _product_behind(g, softmax.inputs[0])
    if not found or (found.inputs[1].rank, found.shape) != (v.rank, weights.shape):
        return None
    (q, q_scale), (k, k_scale) = (_unscaled(g, x) for x in found.inputs)
    if not all(isinstance(size, int) and 0 < size <= WIDEST_HEAD for size in (q.shape[-1], v.shape[-1])):
        return None
    raw = expr.arg(0, F32) if q_scale * k_scale == 1 else expr.arg(0, F32) * (q_scale * k_scale)
    extras: list[Value] = []
    score = _as_expression(g, softmax.inputs[0], found, raw, extras)
    operands = [q, g.move_axis(k, -1, -2), v, *extras]
    op = p.Attention(score, bool(guarded), nodes=nodes_of(found, product))
    y = g.add(op, operands, F32, (*weights.shape[:-1], v.shape[-1]))
    if not rows:
        return y
    rows = g.broadcast(unbroadcast(rows), (*rows.shape[:-1], 1))
    return g.reshape(rows, (*y.shape[:-1], 1)).select(0.0, y)


def _regroups(value: Value) -> bool:
    """Whether it only reshapes the batch of some matrices, as is done to give each window its own mask."""
    return isinstance(value.op, p.Reshape) and value.inputs[0].shape[-2:] == value.shape[-2:]


def _product_behind(g: Rewriter, scores: Value, depth: int = LONGEST_SCORE) -> Value | None:
    """The matrix product that `scores` is computed from, element by element."""
    if not (source := _only_for(g, scores)) or depth == 0:
        return None
    if isinstance(source.op, p.MatMul):
        return source
    sources = source.inputs if source.fn or _regroups(source) else ()
    return next(filter(None, (_product_behind(g, x, depth - 1) for x in sources)), None)


def _as_expression(g: Rewriter, scores: Value, product: Value, raw: Expr, extras: list[Value]) -> Expr:
    """The maps from `product` to `scores` as one expression. Their other operands are added to `extras`.

    Scores are never stored, so they are not rounded to 16 bits.
    """
    source, dtype = unrounded(scores), widened(scores.dtype)
    if source is product:
        return raw
    if scores.number is not None:
        return expr.const(scores.number, dtype)
    if _product_behind(g, scores) is product:
        args = [_as_expression(g, x, product, raw, extras) for x in source.inputs]
        return Expr(source.fn, dtype, args) if source.fn else args[0]
    extras.append(g.reshape(scores.cast(dtype), product.shape))
    return expr.arg(len(extras), dtype)


@rewrites(p.Softmax)
def expand_softmax(g: Rewriter, value: Value) -> Value:
    assert isinstance(value.op, p.Softmax)
    x, axes = value.inputs[0], [value.op.axis]
    exponentials = (x - g.reduce("max", x, axes)).apply("exp")
    return exponentials * (1 / g.reduce("sum", exponentials, axes))


def _image_norm(g: Rewriter, x: Value, pixels: Sequence[int], epsilon: float) -> Value:
    """Of [..., groups, channels of a group], in two passes over whole lines of channels.

    Each row of pixels has its own mean and variance, and those of a group follow from them.
    """
    flat = g.reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))
    is_small = dims.at_most(dims.product(x.shape[axis] for axis in pixels), _LONGEST_RUN)
    along = pixels if is_small else pixels[-1:]
    means = g.mean(flat, along)
    # The two differences from a mean are spelled apart, since one that is used twice would be stored.
    variances = g.mean((means - flat) * (means - flat), along)
    split, across = (*means.shape[:-1], *x.shape[-2:]), [*pixels, x.rank - 1]

    def of_group(y: Value) -> Value:
        totals = g.broadcast(g.reduce("sum", g.reshape(y, split), across), split)
        return g.reshape(totals, y.shape) / g.size(dims.product(split[axis] for axis in across), x.dtype)

    centre = of_group(means)
    variance = of_group(variances + (means - centre) * (means - centre))
    return g.reshape((flat - centre) * (1 / (variance + epsilon).apply("sqrt")), x.shape)


@rewrites(p.Norm)
def expand_norm(g: Rewriter, value: Value) -> Value:
    assert isinstance(value.op, p.Norm)
    (x,), axes, last = value.inputs, value.op.axes, value.rank - 1
    if len(axes) > 1 and last not in axes:
        return g.reshape(_image_norm(g, g.reshape(x, (*x.shape, 1)), axes, value.op.epsilon), x.shape)
    if len(axes) > 1 and last - 1 not in axes:
        return _image_norm(g, x, axes[:-1], value.op.epsilon)
    centred = x - g.mean(x, axes)
    return centred * (1 / (g.mean(centred * centred, axes) + value.op.epsilon).apply("sqrt"))


RECOGNISE = (add_bias_before_rounding, recognise_gelu, recognise_norm, recognise_attention)
EXPAND = (expand_softmax, expand_norm)
