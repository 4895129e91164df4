"""The meaning of every primitive, in NumPy. It folds constants, is the oracle, and checks rewrites."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.ir import dims, expr
from tensorkiln.ir import primitives as p
from tensorkiln.ir.dims import Sizes
from tensorkiln.ir.graph import Graph, Value, ancestry
from tensorkiln.ir.numeric import FUNCTIONS, NumpySpeller, reduce_array
from tensorkiln.ir.scalar import COMBINERS
from tensorkiln.ir.types import F64, Array, DType, identity_of, is_float


def compute(op: p.Op, xs: Sequence[Array], dtype: DType, shape: tuple[int, ...], sizes: Sizes) -> Array:
    """One primitive. Views, `Concat` and `Gather` also accept arrays of symbolic sizes."""
    with np.errstate(all="ignore"):
        return np.asarray(_compute(op, xs, dtype, shape, sizes))


def _compute(op: p.Op, xs: Sequence[Array], dtype: DType, shape: tuple[int, ...], sizes: Sizes) -> Any:
    match op:
        case p.Weight(_, array):
            return array.astype(dtype, copy=False)
        case p.Literal(elements):
            numbers = [dims.resolve(e, sizes) if isinstance(e, dims.Poly) else e for e in elements]
            return np.array(numbers, dtype).reshape(shape)
        case p.Fill(value):
            return np.broadcast_to(np.array(value, dtype), shape)
        case p.Iota():
            return np.arange(shape[0], dtype=dtype)
        case p.Map(fn):
            args = [expr.arg(i, x.dtype) for i, x in enumerate(xs)]
            return NumpySpeller(dict(zip(args, xs)))(expr.Expr(fn, dtype, args)).astype(dtype, copy=False)
        case p.Reshape():
            return xs[0].reshape(shape)
        case p.Transpose(perm):
            return xs[0].transpose(perm)
        case p.Broadcast():
            return np.broadcast_to(xs[0], shape)
        case p.Slice(starts, steps):
            x = xs[0][
                tuple(slice(s, None, step) for s, step in zip(dims.resolve_shape(starts, sizes), steps))
            ]
            return np.asarray(x)[tuple(map(slice, shape))]
        case p.Pad(before, value):
            return _padded(xs[0], dims.resolve_shape(before, sizes), shape, value)
        case p.Concat(axis):
            return np.concatenate(xs, axis)
        case p.Gather(sources):
            return _gather(sources, xs[0], iter(xs[1:]), shape)
        case p.Reduce(kind, axes):
            return reduce_array(kind, xs[0], axes)
        case p.MatMul():
            return xs[0].astype(dtype, copy=False) @ xs[1].astype(dtype, copy=False)
        case p.Conv(window, groups):
            return _conv(window, groups, *(x.astype(dtype, copy=False) for x in xs), shape=shape, sizes=sizes)
        case p.Pool(kind, window):
            result = np.full(shape, identity_of(kind, dtype), dtype)
            for _, part in _taps(xs[0], window, shape, identity_of(kind, dtype), sizes):
                result = FUNCTIONS[COMBINERS[kind]](result, part)
            return result
        case p.Softmax(axis):
            return _softmax(xs[0], axis)
        case p.Norm(axes, epsilon):
            count = dims.product(shape[axis] for axis in axes)
            centred = xs[0] - reduce_array("sum", xs[0], axes) / count
            return centred / np.sqrt(reduce_array("sum", centred * centred, axes) / count + epsilon)
        case p.Attention(score, zero_nan):
            q, k, v = (x.astype(dtype, copy=False) for x in xs[:3])
            operands = [q @ k.swapaxes(-1, -2), *xs[3:]]
            known = {node: operands[node.data] for node in expr.walk([score]) if node.op == "arg"}
            scores = NumpySpeller(known, lambda t: dtype if is_float(t) else t)(score)
            weights = _softmax(scores, scores.ndim - 1)
            return (np.where(np.isnan(weights), 0, weights) if zero_nan else weights) @ v
    raise AssertionError(op)


def _padded(x: Array, before: Sequence[int], shape: Sequence[int], value: Any) -> Array:
    """`x` placed at `before` in an array of `shape`. What does not fit is cut off."""
    result = np.full(shape, value, x.dtype)
    spans = [(max(b, 0), max(min(b + n, size), b, 0), b) for b, n, size in zip(before, x.shape, shape)]
    source = x[tuple(slice(start - b, stop - b) for start, stop, b in spans)]
    if source.size:
        result[tuple(slice(start, stop) for start, stop, _ in spans)] = source
    return result


def _gather(sources: Sequence[int | None], x: Array, indices: Iterator[Array], shape: tuple[int, ...]) -> Any:
    if not x.size:
        return np.zeros(shape, x.dtype)
    grid = np.indices(shape, sparse=True)
    positions = [
        np.clip(next(indices), -size, size - 1) if source is None else grid[source]
        for source, size in zip(sources, x.shape)
    ]
    return np.broadcast_to(np.asarray(x[tuple(positions)], x.dtype), shape)


def _taps(
    x: Array, window: p.Window, shape: tuple[int, ...], fill: Any, sizes: Sizes
) -> Iterator[tuple[tuple[int, ...], Array]]:
    """For each position in the window, the input element that it covers at every output position."""
    spatial = list(zip(shape[1:-1], window.size, window.strides, window.dilations))
    needed = [max((n - 1) * stride + (k - 1) * dilation + 1, 0) for n, k, stride, dilation in spatial]
    before = (0, *dims.resolve_shape(window.before, sizes), 0)
    x = _padded(x, before, (x.shape[0], *needed, x.shape[-1]), fill)
    for tap in itertools.product(*map(range, window.size)):
        cuts = (slice(t * d, t * d + n * s, s) for t, (n, _, s, d) in zip(tap, spatial))
        yield tap, x[(slice(None), *cuts)]


def _conv(
    window: p.Window, groups: int, x: Array, w: Array, *, shape: tuple[int, ...], sizes: Sizes
) -> Array:
    pixels, inputs, outputs = int(np.prod(shape[:-1])), w.shape[-1], w.shape[0] // groups
    result = np.zeros((pixels, groups, outputs), x.dtype)
    for tap, part in _taps(x, window, shape, 0, sizes):
        rows = part.reshape(pixels, groups, inputs)
        weights = np.ascontiguousarray(np.moveaxis(w, 0, -2)[tap]).reshape(groups, outputs, inputs)
        if inputs == 1:
            result += rows * weights[..., 0]
        else:
            result += (rows.swapaxes(0, 1) @ weights.swapaxes(1, 2)).swapaxes(0, 1)
    return result.reshape(shape)


def _softmax(x: Array, axis: int) -> Any:
    exponentials = np.exp(x - reduce_array("max", x, (axis,)))
    return exponentials / reduce_array("sum", exponentials, (axis,))


def evaluate_values(
    roots: Sequence[Value],
    feeds: Mapping[str, Array],
    sizes: Sizes,
    dtype_of: Callable[[Value], DType] = lambda value: value.dtype,
) -> list[Array]:
    """Holds each intermediate only until its last use."""
    order = ancestry(roots)
    uses = Counter(itertools.chain(roots, *(value.inputs for value in order)))
    live: dict[Value, Array] = {}
    for value in order:
        dtype = dtype_of(value)
        if isinstance(value.op, p.Input):
            live[value] = feeds[value.op.name].astype(dtype, copy=False)
        else:
            widen = dtype == F64
            xs = [
                live[x].astype(F64, copy=False) if widen and is_float(x.dtype) else live[x]
                for x in value.inputs
            ]
            live[value] = compute(value.op, xs, dtype, dims.resolve_shape(value.shape, sizes), sizes)
        for x in value.inputs:
            uses[x] -= 1
            if not uses[x]:
                del live[x]
    return [live[root] for root in roots]


def oracle_types(graph: Graph) -> Callable[[Value], DType]:
    """Float64 for every float, except those that turn only shapes and integers into a decision.

    A model may truncate a logarithm to choose a bucket; the bucket that it means is the one its own type
    gives.
    """
    from_data: set[Value] = set()
    for value in graph.values:
        is_data = isinstance(value.op, p.Input | p.Weight) and is_float(value.dtype)
        if is_data or not from_data.isdisjoint(value.inputs):
            from_data.add(value)
    deciders = set(ancestry(v for v in graph.values if not is_float(v.dtype) and v not in from_data))
    return lambda value: F64 if is_float(value.dtype) and value not in deciders else value.dtype


def evaluate(graph: Graph, feeds: Mapping[str, object], *, oracle: bool = False) -> dict[str, Array]:
    """The graph's outputs, in its own types or as the float64 oracle."""
    arrays = graph.signature.arrays(feeds)
    sizes = graph.signature.bind([array.shape for array in arrays])
    dtype_of = oracle_types(graph) if oracle else lambda value: value.dtype
    results = evaluate_values(graph.roots, dict(zip(graph.inputs, arrays)), sizes, dtype_of)
    for check, bad in zip(graph.checks, results):
        check.verify(bad.item(), sizes)
    return dict(zip(graph.outputs, results[len(graph.checks) :]))
