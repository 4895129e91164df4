"""Reductions, softmax and the normalisations."""

from collections.abc import Callable, Sequence

from tensorkiln.errors import Error
from tensorkiln.frontend.registry import Context, Ints, element_type, lowers
from tensorkiln.frontend.shapes import flatten
from tensorkiln.ir import dims
from tensorkiln.ir import primitives as p
from tensorkiln.ir.builder import replaced
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import F64, I64, is_float

Reduction = Callable[[Context, Value, Sequence[int]], Value]


def _in_floats(x: Value, fn: str) -> Value:
    return x.apply(fn) if is_float(x.dtype) else x.cast(F64).apply(fn).cast(x.dtype)


def _log_sum_exp(g: Context, x: Value, axes: Sequence[int]) -> Value:
    peak = g.reduce("max", x, axes)
    shift = (abs(peak) < float("inf")).select(peak, 0)
    return g.reduce("sum", (x - shift).apply("exp"), axes).apply("log") + shift


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": lambda g, x, axes: g.reduce("sum", x, axes),
    "ReduceProd": lambda g, x, axes: g.reduce("prod", x, axes),
    "ReduceMax": lambda g, x, axes: g.reduce("max", x, axes),
    "ReduceMin": lambda g, x, axes: g.reduce("min", x, axes),
    "ReduceMean": lambda g, x, axes: g.mean(x, axes),
    "ReduceL1": lambda g, x, axes: g.reduce("sum", abs(x), axes),
    "ReduceL2": lambda g, x, axes: _in_floats(g.reduce("sum", x * x, axes), "sqrt"),
    "ReduceSumSquare": lambda g, x, axes: g.reduce("sum", x * x, axes),
    "ReduceLogSum": lambda g, x, axes: _in_floats(g.reduce("sum", x, axes), "log"),
    "ReduceLogSumExp": lambda g, x, axes: _log_sum_exp(g, x if is_float(x.dtype) else x.cast(F64), axes).cast(
        x.dtype
    ),
}


def _without(g: Context, x: Value, axes: Sequence[int]) -> Value:
    return g.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def _reducing(reduction: Reduction) -> Callable[..., Value]:
    def lower(
        g: Context, x: Value, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        chosen = g.axes(axes or [], x.rank) or ([] if noop_with_empty_axes else list(range(x.rank)))
        return _without(g, reduction(g, x, chosen), [] if keepdims else chosen)

    return lower


def _locating(kind: str) -> Callable[..., Value]:
    def lower(g: Context, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        axis = g.axis(axis, x.rank)
        size = x.shape[axis]
        g.require(size - 1, "an empty axis has no extreme", size)
        found = x.apply("eq", g.reduce(kind, x, [axis])) | x.is_nan()
        positions = g.reshape(g.iota(size), replaced([1] * x.rank, axis, size))
        pick, missing = ("max", -1) if select_last_index else ("min", dims.MAX_SIZE)
        index = g.reduce(pick, found.select(positions, g.fill(missing, I64)), [axis])
        g.rankings[index] = (x, axis)
        return _without(g, index, [] if keepdims else [axis])

    return lower


for _op_type, _reduction in _REDUCTIONS.items():
    lowers(_op_type)(_reducing(_reduction))
lowers("ArgMax")(_locating("max"))
lowers("ArgMin")(_locating("min"))


@lowers("GlobalAveragePool")
def global_average_pool(g: Context, x: Value) -> Value:
    return g.mean(x, range(2, x.rank))


@lowers("GlobalMaxPool")
def global_max_pool(g: Context, x: Value) -> Value:
    return g.reduce("max", x, range(2, x.rank))


@lowers("Softmax", since=13)
def softmax(g: Context, x: Value, *, axis: int = -1) -> Value:
    return g.add(p.Softmax(g.axis(axis, x.rank)), [x], x.dtype, x.shape)


@lowers("LogSoftmax", since=13)
def log_softmax(g: Context, x: Value, *, axis: int = -1) -> Value:
    axes = [g.axis(axis, x.rank)]
    shifted = x - g.reduce("max", x, axes)
    return shifted - g.reduce("sum", shifted.apply("exp"), axes).apply("log")


def _over_trailing_axes(modern: Callable[..., Value]) -> Callable[..., Value]:
    """Before opset 13, everything from `axis` onward is one row."""

    def lower(g: Context, x: Value, *, axis: int = 1) -> Value:
        rows = x if g.axis(axis, x.rank) == x.rank - 1 else flatten(g, x, axis=axis)
        return g.reshape(modern(g, rows), x.shape)

    return lower


lowers("Softmax")(_over_trailing_axes(softmax))
lowers("LogSoftmax")(_over_trailing_axes(log_softmax))


def _norm(g: Context, x: Value, axes: Sequence[int], epsilon: float) -> Value:
    return g.add(p.Norm(tuple(axes), epsilon), [x], x.dtype, x.shape)


def _per_channel(g: Context, vector: Value, x: Value) -> Value:
    return g.reshape(vector.cast(x.dtype), (x.shape[1], *[1] * (x.rank - 2)))


def _stashed(x: Value, stash_type: int) -> Value:
    """`x` in the type for statistics, or in its own if that is more precise."""
    return x.cast(max(x.dtype, element_type(stash_type), key=lambda dtype: dtype.itemsize))


@lowers("LayerNormalization")
def layer_norm(
    g: Context,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Value, Value, Value]:
    axes, wide = range(g.axis(axis, x.rank), x.rank), _stashed(x, stash_type)
    y = _norm(g, wide, axes, epsilon).cast(x.dtype) * scale
    mean = g.mean(wide, axes)
    inverse_deviation = 1 / (g.mean((wide - mean) * (wide - mean), axes) + epsilon).apply("sqrt")
    return y if bias is None else y + bias, mean, inverse_deviation


@lowers("RMSNormalization")
def rms_norm(
    g: Context, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    wide = _stashed(x, stash_type)
    mean_square = g.mean(wide * wide, range(g.axis(axis, x.rank), x.rank))
    return (wide / (mean_square + epsilon).apply("sqrt")).cast(scale.dtype) * scale


@lowers("InstanceNormalization")
def instance_norm(g: Context, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return _norm(g, x, range(2, x.rank), epsilon) * _per_channel(g, scale, x) + _per_channel(g, bias, x)


@lowers("BatchNormalization")
def batch_norm(
    g: Context,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Value:
    if training_mode:
        raise Error("training mode is not supported")
    # Before opset 9, spatial=0 gives each element of a sample its own statistics.
    scale, bias, mean, variance = (
        _per_channel(g, v, x) if spatial and x.rank > 1 else v for v in (scale, bias, mean, variance)
    )
    return (x - mean) * (scale / (variance + epsilon).apply("sqrt")) + bias
