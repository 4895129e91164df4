"""Operators that read an image between its pixels: GridSample, RoiAlign, MaxRoiPool and DeformConv."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from tensorkiln.frontend.context import Context, Lengths, choice
from tensorkiln.frontend.registry import lowers
from tensorkiln.frontend.windows import slide
from tensorkiln.ir import dims
from tensorkiln.ir.dims import Dim
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import F32, I64, is_float

#: Along one axis: whole positions, as floats, each with its weight.
Taps = list[tuple[Value, Value]]


def cubic_weight(distance: Value, a: float) -> Value:
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = ((distance * a - 5 * a) * distance + 8 * a) * distance - 4 * a
    return (distance <= 1).select(near, (distance < 2).select(far, 0))


def _linear_taps(at: Value) -> Taps:
    low = at.apply("floor")
    return [(low, 1 - (at - low)), (low + 1, at - low)]


def _corners(
    g: Context,
    x: Value,
    place: Callable[[list[Value]], list[int | Value]],
    shape: Sequence[Dim],
    taps: Sequence[Taps],
    sizes: Sequence[Dim],
) -> Iterator[Value]:
    """Each weighted neighbour, zero outside the image. `place` completes the spatial indices into `x`."""
    for corner in itertools.product(*taps):
        insides = ((at >= 0) & (at < g.size(size, at.dtype)) for (at, _), size in zip(corner, sizes))
        value = g.gather(x, place([at.apply("max", 0) for at, _ in corner]), shape)
        weight = functools.reduce(Value.__mul__, (weight for _, weight in corner))
        yield functools.reduce(Value.__and__, insides).select(value * weight.cast(x.dtype), 0)


def _total(terms: Iterator[Value]) -> Value:
    return functools.reduce(Value.__add__, terms)


@lowers("GridSample")
def grid_sample(
    g: Context,
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    mode = choice("mode", mode, ("nearest", "linear", "cubic", "bilinear", "bicubic")).removeprefix("bi")
    choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    batch, channels, *sizes = x.shape
    grid = g.conform(
        grid, (batch, *grid.shape[1:-1], len(sizes)), "the grid must match the input's batch and axes"
    )

    def taps_along(axis: int) -> Taps:
        size = g.size(sizes[axis], grid.dtype)
        # The grid's coordinates run from the last axis to the first.
        unit = g.narrow(grid, grid.rank - 1, len(sizes) - 1 - axis, 1)
        at = (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2

        def padded(position: Value) -> Value:
            if padding_mode == "reflection":
                low, span = (0.0, size - 1) if align_corners else (-0.5, size)
                position = (span > 0).select(
                    span - abs(abs(position - low).apply("rem", span * 2) - span) + low, 0
                )
            return position if padding_mode == "zeros" else position.apply("max", 0).apply("min", size - 1)

        if mode == "cubic":
            around = (at.apply("floor") + step for step in range(-1, 3))
            return [(padded(tap), cubic_weight(abs(tap - at), -0.75)) for tap in around]
        return (
            _linear_taps(padded(at))
            if mode == "linear"
            else [(padded(at).apply("round"), g.fill(1, at.dtype))]
        )

    shape, image = (*grid.shape[:-1], channels), g.move_axis(x if is_float(x.dtype) else x.cast(F32), 1, -1)
    taps = [taps_along(axis) for axis in range(len(sizes))]
    y = _total(_corners(g, image, lambda at: [0, *at, len(shape) - 1], shape, taps, sizes))
    return g.move_axis(y, -1, 1).cast(x.dtype)


@lowers("AffineGrid")
def affine_grid(g: Context, theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    batch, _, *sizes = g.extents(size)
    rank = len(sizes)
    theta = g.conform(theta, (batch, rank, rank + 1), "theta must match the size")
    *factors, y = (g.reshape(g.narrow(theta, 2, n, 1), (batch, *[1] * rank, rank)) for n in range(rank + 1))
    for axis, (count, factor) in enumerate(zip(sizes, reversed(factors)), 1):
        position, n = g.along(g.iota(count).cast(theta.dtype), axis, rank + 2), g.size(count, theta.dtype)
        y = y + factor * (
            (n > 1).select(position * 2 / (n - 1), 0) - 1 if align_corners else (position * 2 + 1) / n - 1
        )
    return y


def _column(g: Context, rois: Value, number: int) -> Value:
    """One number for each region, shaped for [region, row, sample, column, sample, channel]."""
    return g.along(g.narrow(rois, 1, number, 1), 0, 6)


def _most(g: Context, counts: Value) -> Dim:
    return g.extents(g.reduce("max", counts, range(counts.rank)).apply("max", 0))[0]


def _pooled(g: Context, kind: str, samples: Value) -> Value:
    regions, rows, _, columns, _, channels = samples.shape
    return g.move_axis(g.reshape(g.reduce(kind, samples, [2, 4]), (regions, rows, columns, channels)), -1, 1)


@lowers("RoiAlign", since=16)
def roi_align(
    g: Context,
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    choice(
        "coordinate_transformation_mode", coordinate_transformation_mode, ("half_pixel", "output_half_pixel")
    )
    centred = coordinate_transformation_mode == "half_pixel"
    shape: list[Dim] = [rois.shape[0]]
    taps, used, counts = [], [], []
    for number, bins, size in ((1, output_height, x.shape[2]), (0, output_width, x.shape[3])):
        start, end = (_column(g, rois, n) * spatial_scale - 0.5 * centred for n in (number, number + 2))
        step = (end - start if centred else (end - start).apply("max", 1)) / bins
        # Each region may want its own number of samples. All get the most, and the spare ones are masked.
        count = g.fill(sampling_ratio, x.dtype) if sampling_ratio > 0 else step.apply("ceil")
        shape += [bins, _most(g, count)]
        which, sample = (
            g.along(g.iota(shape[axis]).cast(x.dtype), axis, 6) for axis in (len(shape) - 2, len(shape) - 1)
        )
        at, last = start + which * step + (sample + 0.5) * step / count, g.size(size - 1, x.dtype)
        near = (at >= -1) & (at <= last + 1)
        pairs = _linear_taps(at.apply("max", 0).apply("min", last))
        taps.append([(tap.apply("min", last), near.select(weight, 0)) for tap, weight in pairs])
        used.append(sample < count)
        counts.append(count)
    which_image = g.along(g.checked(batch_indices, x.shape[0]), 0, 6)
    corners = _corners(
        g, g.move_axis(x, 1, -1), lambda at: [which_image, *at, 5], (*shape, x.shape[1]), taps, x.shape[2:]
    )
    real = used[0] & used[1]
    if choice("mode", mode, ("avg", "max")) == "avg":
        return _pooled(g, "sum", real.select(_total(corners) / (counts[0] * counts[1]), 0))
    best = _pooled(
        g, "max", real.select(functools.reduce(lambda a, b: a.apply("max", b), corners), -math.inf)
    )
    return best.apply("eq", -math.inf).select(0, best)


lowers("RoiAlign")(functools.partial(roi_align, coordinate_transformation_mode="output_half_pixel"))


@lowers("MaxRoiPool")
def max_roi_pool(
    g: Context, x: Value, rois: Value, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Value:
    shape: list[Dim] = [rois.shape[0]]
    places, used = [], []
    for number, bins, size in ((2, pooled_shape[0], x.shape[2]), (1, pooled_shape[1], x.shape[3])):
        scaled = (_column(g, rois, n) * spatial_scale for n in (number, number + 2))
        start, end = ((v < 0).select((v - 0.5).apply("ceil"), (v + 0.5).apply("floor")) for v in scaled)
        step, which = (
            (end - start + 1).apply("max", 1) / bins,
            g.along(g.iota(bins).cast(x.dtype), len(shape), 6),
        )
        edges = ((which * step).apply("floor"), ((which + 1) * step).apply("ceil"))
        first, stop = ((edge + start).apply("max", 0).apply("min", g.size(size, x.dtype)) for edge in edges)
        shape += [bins, _most(g, stop - first)]
        places.append(first + g.along(g.iota(shape[-1]).cast(x.dtype), len(shape) - 1, 6))
        used.append(places[-1] < stop)
    which_image = g.checked(_column(g, rois, 0).cast(I64), x.shape[0])
    values = g.gather(g.move_axis(x, 1, -1), [which_image, *places, 5], (*shape, x.shape[1]))
    best = _pooled(g, "max", (used[0] & used[1]).select(values, -math.inf))
    return best.apply("eq", -math.inf).select(0, best)


@lowers("DeformConv")
def deform_conv(
    g: Context,
    x: Value,
    w: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Lengths = None,
    group: int = 1,
    kernel_shape: Lengths = None,
    offset_group: int = 1,
    pads: Lengths = None,
    strides: Lengths = None,
) -> Value:
    (batch, channels, *sizes), (outputs, _, *kernel) = x.shape, g.ints(w.shape)
    window, counts, _ = slide(g, x, kernel_shape or kernel, strides, dilations, pads, "NOTSET")
    rank, pixels = len(sizes), dims.product(counts)
    # The sampled patches are laid out as [batch, offset group, channel, *window, *pixel].
    shape = (batch, offset_group, channels // offset_group, *kernel, *counts)
    shared = (batch, offset_group, 1, *kernel, *counts)
    offsets = g.reshape(offset, (batch, offset_group * math.prod(kernel), rank, pixels))
    taps = []
    for axis in range(rank):
        tap, pixel = (g.along(g.iota(shape[n]), n, len(shape)) for n in (3 + axis, 3 + rank + axis))
        regular = pixel * window.strides[axis] + tap * window.dilations[axis] - g.literal(window.before[axis])
        taps.append(_linear_taps(regular.cast(x.dtype) + g.reshape(g.narrow(offsets, 2, axis, 1), shared)))
    patches = _total(
        _corners(g, g.reshape(x, (*shape[:3], *sizes)), lambda at: [0, 1, 2, *at], shape, taps, sizes)
    )
    patches = patches if mask is None else patches * g.reshape(mask, shared)
    depth = channels // group * math.prod(kernel)
    y = g.matmul(
        g.reshape(w, (group, outputs // group, depth)), g.reshape(patches, (batch, group, depth, pixels))
    )
    y = g.reshape(y, (batch, outputs, *counts))
    return y if bias is None else y + g.along(bias, 1, y.rank)
