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
from tensorkiln.ir.graph import Value, ancestry
from tensorkiln.ir.numeric import FUNCTIONS, NumpySpeller, reduce_array
from tensorkiln.ir.scalar import COMBINERS
from tensorkiln.ir.types import F64, Array, DType, identity_of, is_float

#: Sees each value when it has been computed, and returns what to go on with.
Adjust = Callable[[Value, Array], Array]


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
        case p.Watch():
            return xs[0]
        case p.Reshape():
            return xs[0].reshape(shape)
        case p.Transpose(perm):
            return xs[0].transpose(perm)
        case p.Broadcast():
            return np.broadcast_to(xs[0], shape)
        case p.Slice(starts, steps):
            x = xs[0][
                tuple(
                    slice(s, None, step)
                    for s, step in zip(*(dims.resolve_shape(d, sizes) for d in (starts, steps)))
                )
            ]
            return np.asarray(x)[tuple(map(slice, shape))]
        case p.Pad(before, value):
            return _padded(xs[0], dims.resolve_shape(before, sizes), shape, value)
        case p.Concat(axis):
            return np.concatenate(xs, axis)
        case p.Gather(sources):
            if not xs[0].size:
                return np.zeros(shape, dtype)
            return np.broadcast_to(
                np.asarray(xs[0][_positions(sources, xs[0].shape, xs[1:], shape)], xs[0].dtype), shape
            )
        case p.Scatter(sources, kind):
            result = np.array(xs[0])
            places = tuple(
                np.broadcast_to(i, xs[1].shape) for i in _positions(sources, shape, xs[2:], xs[1].shape)
            )
            if kind and result.size:
                getattr(FUNCTIONS[COMBINERS[kind]], "at")(result, places, xs[1])  # noqa: B009
            elif result.size:
                result[places] = xs[1]
            return result
        case p.Scan(kind, axis):
            return (np.cumsum if kind == "sum" else np.cumprod)(xs[0], axis, dtype)
        case p.TopK(largest):
            order = np.argsort(xs[0][..., ::-1] if largest else xs[0], kind="stable")
            return (order.shape[-1] - 1 - order[..., ::-1] if largest else order)[..., : shape[-1]]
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


def _positions(
    sources: Sequence[int | None], sizes: Sequence[int], indices: Sequence[Array], shape: tuple[int, ...]
) -> tuple[Array, ...]:
    grid, lookups = np.indices(shape, sparse=True), iter(indices)
    return tuple(
        np.clip(next(lookups), -n, n - 1) if axis is None else grid[axis] for axis, n in zip(sources, sizes)
    )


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
    given: Mapping[Value, Array],
    sizes: Sizes,
    dtype_of: Callable[[Value], DType] = lambda value: value.dtype,
    adjust: Adjust | None = None,
) -> list[Array]:
    """Holds each intermediate only until its last use."""
    order = ancestry(roots, known=given)
    uses = Counter(itertools.chain(roots, *(value.inputs for value in order)))
    live = {value: array.astype(dtype_of(value), copy=False) for value, array in given.items()}
    for value in order:
        dtype, shape = dtype_of(value), dims.resolve_shape(value.shape, sizes)
        if value.fn == "bitcast":
            # Bits are those of the model's own types.
            live[value] = live[value.inputs[0]].astype(value.inputs[0].dtype).view(value.dtype).astype(dtype)
        else:
            xs = [
                live[x].astype(F64, copy=False) if dtype == F64 and is_float(x.dtype) else live[x]
                for x in value.inputs
            ]
            live[value] = compute(value.op, xs, dtype, shape, sizes)
        if adjust:
            live[value] = adjust(value, live[value])
        for x in value.inputs:
            uses[x] -= 1
            if not uses[x]:
                del live[x]
    return [live[root] for root in roots]
