"""Operators that work along axes: reductions, running sums, ranking and softmax."""

from collections.abc import Callable, Sequence

from tensorkiln.frontend.context import Context, Ints, choice
from tensorkiln.frontend.elementwise import in_floats
from tensorkiln.frontend.registry import lowers
from tensorkiln.frontend.shapes import flatten
from tensorkiln.ir import dims
from tensorkiln.ir import primitives as p
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import F64, I64, identity_of, is_float

Reduction = Callable[[Context, Value, Sequence[int]], Value]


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
    "ReduceL2": lambda g, x, axes: in_floats(g.reduce("sum", x * x, axes), "sqrt"),
    "ReduceSumSquare": lambda g, x, axes: g.reduce("sum", x * x, axes),
    "ReduceLogSum": lambda g, x, axes: in_floats(g.reduce("sum", x, axes), "log"),
    "ReduceLogSumExp": lambda g, x, axes: _log_sum_exp(g, x if is_float(x.dtype) else x.cast(F64), axes).cast(
        x.dtype
    ),
}


def _reducing(reduction: Reduction) -> Callable[..., Value]:
    def lower(
        g: Context, x: Value, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        named = g.sizes(axes or []) or ([] if noop_with_empty_axes else range(x.rank))
        flags = g.marked(named, x.rank)
        if dims.symbols_in(flags):
            # With axes known only at run time, each becomes a part that is kept and one that is reduced.
            pairs = [
                (g.named(flag + (1 - flag) * n), g.named(1 - flag + flag * n))
                for flag, n in zip(flags, x.shape)
            ]
            y = reduction(g, g.reshape(x, [size for pair in pairs for size in pair]), range(1, 2 * x.rank, 2))
            y = g.reshape(y, y.shape[::2])
        else:
            y = reduction(g, x, [axis for axis, flag in enumerate(flags) if flag])
        return y if keepdims else g.reshape(y, g.without(y.shape, flags, len(set(named))))

    return lower


def _locating(kind: str) -> Callable[..., Value]:
    def lower(g: Context, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        axis = g.axis(axis, x.rank)
        size = x.shape[axis]
        g.require(size - 1, "an empty axis has no extreme", size)
        found = x.apply("eq", g.reduce(kind, x, [axis])) | x.is_nan()
        positions = g.along(g.iota(size), axis, x.rank)
        pick, missing = ("max", -1) if select_last_index else ("min", dims.MAX_SIZE)
        index = g.reduce(pick, found.select(positions, g.fill(missing, I64)), [axis])
        g.rankings[index] = (x, axis)
        return index if keepdims else g.reshape(index, index.shape[:axis] + index.shape[axis + 1 :])

    return lower


for _op_type, _reduction in _REDUCTIONS.items():
    lowers(_op_type)(_reducing(_reduction))
lowers("ArgMax")(_locating("max"))
lowers("ArgMin")(_locating("min"))


def _scanning(kind: str) -> Callable[..., Value]:
    def lower(g: Context, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
        (flags,), shape = g.chosen(axis, x.rank), x.shape
        if dims.symbols_in(flags):
            # With the axis known only at run time, the tensor is [before it, along it, after it].
            sides = [
                [sum(flags[number + 1 :]), flag, sum(flags[:number])] for number, flag in enumerate(flags)
            ]
            parts = (
                [g.named(1 + side[part] * (size - 1)) for side, size in zip(sides, shape)]
                for part in range(3)
            )
            x, flags = g.reshape(x, [dims.product(sizes) for sizes in parts]), [0, 1, 0]
        along = flags.index(1)
        x = g.flip(x, along) if reverse else x
        y = g.scan(
            kind, g.pad(x, [flag * exclusive for flag in flags], x.shape, identity_of(kind, x.dtype)), along
        )
        return g.reshape(g.flip(y, along) if reverse else y, shape)

    return lower


lowers("CumSum")(_scanning("sum"))
lowers("CumProd")(_scanning("prod"))


def best_positions(g: Context, x: Value, k: dims.Dim, largest: bool = True) -> Value:
    """Along the last axis."""
    g.require(x.shape[-1] - k, "k must not exceed the size of the axis", k, x.shape[-1])
    return g.add(p.TopK(largest), [x], I64, (*x.shape[:-1], k))


@lowers("TopK")
def top_k(
    g: Context, x: Value, k: Value | int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Value]:
    # Sorted is one of the orders that sorted=0 allows.
    axis, (count,) = g.axis(axis, x.rank), g.extents(k if isinstance(k, Value) else [k])
    positions = g.move_axis(best_positions(g, g.move_axis(x, axis, -1), count, bool(largest)), -1, axis)
    g.rankings[positions] = (x, axis)
    return [g.take_along(x, axis, positions), positions]


@lowers("LpNormalization")
def lp_normalize(g: Context, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    length = _REDUCTIONS[f"ReduceL{choice('p', p, (1, 2))}"](g, x, [g.axis(axis, x.rank)])
    return length.apply("eq", 0).select(0, x / length)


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
    # The peak's own 1 is kept out of the sum, where it would round away the log of a near certainty.
    is_peak = shifted.apply("eq", 0)
    others = g.reduce("sum", is_peak.select(0, shifted.apply("exp")), axes) + (
        g.reduce("sum", is_peak.cast(x.dtype), axes) - 1
    )
    return shifted - others.apply("log1p")


def _over_trailing_axes(modern: Callable[..., Value]) -> Callable[..., Value]:
    """Before opset 13, everything from `axis` onward is one row."""

    def lower(g: Context, x: Value, *, axis: int = 1) -> Value:
        rows = x if g.axis(axis, x.rank) == x.rank - 1 else flatten(g, x, axis=axis)
        return g.reshape(modern(g, rows), x.shape)

    return lower


@lowers("Hardmax", since=13)
def hardmax(g: Context, x: Value, *, axis: int = -1) -> Value:
    positions = g.along(g.iota(x.shape[axis]), axis, x.rank)
    return positions.apply("eq", _locating("max")(g, x, axis=axis)).cast(x.dtype)


lowers("Hardmax")(_over_trailing_axes(hardmax))
lowers("Softmax")(_over_trailing_axes(softmax))
lowers("LogSoftmax")(_over_trailing_axes(log_softmax))
