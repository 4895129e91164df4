"""Pooling, and what is built from it."""

import itertools
from collections.abc import Sequence

from tensorkiln.frontend.context import Context, Lengths
from tensorkiln.frontend.registry import lowers
from tensorkiln.frontend.windows import slide
from tensorkiln.ir import dims
from tensorkiln.ir import primitives as p
from tensorkiln.ir.dims import Shape
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import I64


def _pool(g: Context, kind: str, x: Value, window: p.Window, counts: Shape) -> Value:
    return g.add(p.Pool(kind, window), [x], x.dtype, (x.shape[0], *counts, x.shape[-1]))


@lowers("MaxPool")
def max_pool(
    g: Context,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Lengths = None,
    pads: Lengths = None,
    storage_order: int = 0,
    strides: Lengths = None,
) -> list[Value]:
    window, counts, _ = slide(g, x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    y = g.move_axis(_pool(g, "max", g.move_axis(x, 1, -1), window, counts), -1, 1)
    return [y, _positions(g, x, y, window, storage_order)] if any(g.output_names[1:]) else [y]


def _positions(g: Context, x: Value, y: Value, window: p.Window, column_major: int) -> Value:
    """Where in all of `x` each maximum first occurs."""
    grid, sizes = [g.along(g.iota(size), axis, y.rank) for axis, size in enumerate(y.shape)], x.shape[2:]
    steps = [dims.product(sizes[:axis] if column_major else sizes[axis + 1 :]) for axis in range(len(sizes))]
    found = g.fill(0, I64)
    for tap in reversed(list(itertools.product(*map(range, window.size)))):
        moves = zip(grid[2:], window.strides, tap, window.dilations, window.before)
        places = [i * stride + g.literal(t * dilation - before) for i, stride, t, dilation, before in moves]
        hit = g.gather(x, [0, 1, *places], y.shape).apply("eq", y)
        for place, size in zip(places, sizes):
            hit &= (place >= 0) & (place < g.literal(size))
        found = hit.select(
            sum((place * g.literal(step) for place, step in zip(places, steps)), g.fill(0, I64)), found
        )
    return found + (grid[0] * g.literal(x.shape[1]) + grid[1]) * g.literal(dims.product(sizes))


@lowers("AveragePool")
def average_pool(
    g: Context,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Lengths = None,
    pads: Lengths = None,
    strides: Lengths = None,
) -> Value:
    window, counts, padded = slide(g, x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    total = _pool(g, "sum", g.move_axis(x, 1, -1), window, counts)
    # The divisor is the same pool over ones. What overhangs the padding in ceil mode never counts.
    if count_include_pad:
        window = p.Window(window.size, window.strides, window.dilations, (0,) * len(counts))
    ones = g.fill(1, x.dtype, (1, *(padded if count_include_pad else x.shape[2:]), 1))
    return g.move_axis(total / _pool(g, "sum", ones, window, counts), -1, 1)


def _root(total: Value, power: int) -> Value:
    return total if power == 1 else total.apply("sqrt") if power == 2 else total.apply("pow", 1 / power)


def _raised(x: Value, power: int) -> Value:
    return abs(x) if power == 1 else x * x if power == 2 else abs(x).apply("pow", power)


@lowers("LpPool")
def lp_pool(
    g: Context,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Lengths = None,
    p: int = 2,
    pads: Lengths = None,
    strides: Lengths = None,
) -> Value:
    window, counts, _ = slide(g, x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return _root(g.move_axis(_pool(g, "sum", g.move_axis(_raised(x, p), 1, -1), window, counts), -1, 1), p)


@lowers("GlobalLpPool")
def global_lp_pool(g: Context, x: Value, *, p: int = 2) -> Value:
    return _root(g.reduce("sum", _raised(x, p), range(2, x.rank)), p)


@lowers("LRN")
def local_response_norm(
    g: Context, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    # The window slides over the channels, which here stand where a pool expects its one spatial axis.
    last = g.move_axis(x, 1, -1)
    squares = g.reshape(last * last, (dims.product(last.shape[:-1]), x.shape[1], 1))
    total = g.reshape(
        _pool(g, "sum", squares, p.Window((size,), (1,), (1,), ((size - 1) // 2,)), x.shape[1:2]), last.shape
    )
    return g.move_axis(last * ((total * (alpha / size) + bias).apply("log") * -beta).apply("exp"), -1, 1)


@lowers("MaxUnpool")
def max_unpool(
    g: Context,
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Lengths = None,
    strides: Lengths = None,
) -> Value:
    rank = len(kernel_shape)
    strides, pads = strides or [1] * rank, pads or [0] * 2 * rank
    spatial = [
        (x.shape[2 + i] - 1) * strides[i] + kernel_shape[i] - pads[i] - pads[i + rank] for i in range(rank)
    ]
    shape = g.extents(output_shape or (*x.shape[:2], *spatial))
    size = dims.product(shape)
    return g.reshape(g.scatter(g.fill(0, x.dtype, [size]), [g.checked(indices, size)], x), shape)
