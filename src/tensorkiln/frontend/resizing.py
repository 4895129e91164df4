"""Resize and Upsample: one axis at a time, each a gather of a few taps with their weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from tensorkiln.errors import Error
from tensorkiln.frontend.context import Context, choice
from tensorkiln.frontend.registry import lowers
from tensorkiln.frontend.sampling import cubic_weight
from tensorkiln.ir import dims
from tensorkiln.ir.dims import Dim
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import F32, I64, is_float


@dataclass(frozen=True)
class _Axis:
    """How one axis changes. `region` is the start and end of a crop, as shares of the axis."""

    number: int
    old: Dim
    new: Dim
    scale: Value
    region: tuple[Value, Value] | None


def _scaled(g: Context, size: Dim, scale: Value, rounding: float = 0.0) -> Dim:
    # A simple ratio keeps the size a formula, and is exact in float32 too.
    if scale.number and not rounding and (ratio := Fraction(scale.number)).denominator <= 16:
        return size * ratio.numerator // ratio.denominator
    return g.extents((g.size(size, F32) * scale + rounding).apply("floor"))[0]


def _coordinates(g: Context, axis: _Axis, mode: str) -> Value:
    """Where each element of the result lies in the input."""
    position, old, new = g.iota(axis.new).cast(F32), g.size(axis.old, F32), g.size(axis.new, F32)
    centred = (position + 0.5) / axis.scale - 0.5
    if mode == "tf_crop_and_resize":
        assert axis.region
        start, end = axis.region
        spread = start * (old - 1) + position * (end - start) * (old - 1) / (new - 1)
        return (new > 1).select(spread, (start + end) * 0.5 * (old - 1))
    options = {
        "half_pixel": lambda: centred,
        "half_pixel_symmetric": lambda: old / 2 * (1 - new / (axis.scale * old)) + centred,
        "pytorch_half_pixel": lambda: (new > 1).select(centred, 0),
        "align_corners": lambda: (new > 1).select(position * (old - 1) / (new - 1), 0),
        "asymmetric": lambda: position / axis.scale,
        "tf_half_pixel_for_nn": lambda: (position + 0.5) / axis.scale,
    }
    return options[choice("coordinate_transformation_mode", mode, options)]()


def _nearest(at: Value, scale: Value, mode: str) -> Value:
    options = {
        "round_prefer_floor": lambda: (at - 0.5).apply("ceil"),
        "round_prefer_ceil": lambda: (at + 0.5).apply("floor"),
        "floor": lambda: at.apply("floor"),
        "ceil": lambda: at.apply("ceil"),
        # What opset 10 and Upsample do.
        "simple": lambda: (scale < 1).select(at.apply("ceil"), at.apply("floor")),
    }
    return options[choice("nearest_mode", mode, options)]()


def _take(g: Context, x: Value, axis: _Axis, at: Value) -> Value:
    return g.take(x, axis.number, at.apply("max", 0).cast(I64))


def _interpolate(
    g: Context, x: Value, axis: _Axis, at: Value, cubic: float | None, antialias: int, exclude_outside: int
) -> Value:
    # Antialiasing stretches the filter when it shrinks the image.
    shrink = axis.scale.apply("min", 1) if antialias else g.fill(1, F32)
    (radius,) = g.extents(((1 if cubic is None else 2) / shrink).apply("ceil"))
    column = g.reshape(at, (axis.new, 1))
    taps = column.apply("floor") + (g.iota(2 * radius) - g.literal(radius - 1)).cast(F32)
    distance = abs(taps - column) * shrink
    weights = (1 - distance).apply("max", 0) if cubic is None else cubic_weight(distance, cubic)
    if exclude_outside:
        weights = ((taps >= 0) & (taps < g.size(axis.old, F32))).select(weights, 0)
    if exclude_outside or antialias:
        weights = weights / g.reduce("sum", weights, [1])
    weights = weights.cast(x.dtype)
    if isinstance(radius, int) and radius <= 2:
        columns = [
            [g.reshape(g.narrow(v, 1, tap, 1), [axis.new]) for v in (taps, weights)]
            for tap in range(2 * radius)
        ]
        first, *others = (
            _take(g, x, axis, tap) * g.along(weight, axis.number, x.rank) for tap, weight in columns
        )
        return sum(others, first)
    weights = g.reshape(weights, (*weights.shape, *[1] * (x.rank - axis.number - 1)))
    total = g.reduce("sum", _take(g, x, axis, taps) * weights, [axis.number + 1])
    return g.reshape(total, total.shape[: axis.number + 1] + total.shape[axis.number + 2 :])


def _elements(g: Context, vector: Value, count: int) -> list[Value]:
    g.require_equal(vector.size, count, "it needs one value for each axis that it resizes")
    known = g.known(vector) if vector.static else None
    vector = vector if known is None else g.literal(known, vector.dtype)
    return [g.scalar(g.narrow(vector, 0, number, 1)).cast(F32) for number in range(count)]


@lowers("Resize", since=11)
def resize(
    g: Context,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    numbers = [g.axis(axis, x.rank) for axis in axes or range(x.rank)]
    old = [x.shape[number] for number in numbers]
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    if sizes is not None and sizes.size != 0:
        new = g.extents(sizes)
        factors = [g.size(b, F32) / g.size(a, F32) for a, b in zip(old, new, strict=True)]
        policies = {"stretch": None, "not_larger": "min", "not_smaller": "max"}
        if extreme := policies[choice("keep_aspect_ratio_policy", keep_aspect_ratio_policy, policies)]:
            stacked = g.concat([g.reshape(factor, [1]) for factor in factors], 0)
            factors = [g.scalar(g.reduce(extreme, stacked, [0]))] * len(old)
            new = [_scaled(g, size, factors[0], rounding=0.5) for size in old]
        unchanged = [a == b and not extreme for a, b in zip(old, new)]
    elif scales is not None:
        factors = _elements(g, scales, len(old))
        new = [_scaled(g, *pair) for pair in zip(old, factors)]
        unchanged = [factor.number == 1 for factor in factors]
    else:
        raise Error("it needs scales or sizes")
    ends = _elements(g, roi, 2 * len(old)) if crops and roi else []
    regions = [(ends[n], ends[n + len(old)]) if ends else None for n in range(len(old))]

    dtype, interpolates = x.dtype, choice("mode", mode, ("nearest", "linear", "cubic")) != "nearest"
    x = x.cast(F32) if interpolates and not is_float(dtype) else x
    inside = g.fill(1, I64) > 0
    for same, *fields in reversed(list(zip(unchanged, numbers, old, new, factors, regions))):
        if same and not crops:
            continue
        axis = _Axis(*fields)
        g.require(axis.old - dims.minimum(axis.new, 1), "an empty axis cannot be stretched", axis.old)
        at = _coordinates(g, axis, coordinate_transformation_mode)
        if interpolates:
            x = _interpolate(
                g, x, axis, at, cubic_coeff_a if mode == "cubic" else None, antialias, exclude_outside
            )
        else:
            x = _take(g, x, axis, _nearest(at, axis.scale, nearest_mode))
        if crops:
            inside &= g.along((at >= 0) & (at <= g.size(axis.old - 1, F32)), axis.number, x.rank)
    x = inside.select(x, extrapolation_value) if crops else x
    return x if x.dtype == dtype else x.apply("round").cast(dtype)


@lowers("Resize", since=10)
@lowers("Upsample")
def upsample(g: Context, x: Value, scales: Value | Sequence[float], *, mode: str = "nearest") -> Value:
    kind = {"bilinear": "linear"}.get(mode, mode)
    return resize(
        g,
        x,
        None,
        g.tensor(scales, F32),
        mode=kind,
        coordinate_transformation_mode="asymmetric",
        nearest_mode="simple",
    )
