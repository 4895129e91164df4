"""Convolutions. ONNX is channels-first and the primitives are channels-last."""

import math
from collections.abc import Sequence

from tensorkiln.errors import Error
from tensorkiln.frontend.context import Context, Lengths, choice
from tensorkiln.frontend.registry import lowers
from tensorkiln.ir import dims
from tensorkiln.ir import primitives as p
from tensorkiln.ir.builder import replaced
from tensorkiln.ir.dims import Dim, Shape
from tensorkiln.ir.graph import Value

_AUTO_PADS = ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")


def slide(
    g: Context,
    x: Value,
    size: Sequence[int],
    strides: Lengths,
    dilations: Lengths,
    pads: Lengths,
    auto_pad: str,
    ceil_mode: int = 0,
) -> tuple[p.Window, Shape, Shape]:
    """The window, the spatial shape of the result, and that of the padded input."""
    rank = x.rank - 2
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    choice("auto_pad", auto_pad, _AUTO_PADS)
    if min(*size, *strides, *dilations) < 1:
        raise Error("kernel sizes, strides and dilations must be positive")
    before: list[Dim] = []
    counts: list[Dim] = []
    padded: list[Dim] = []
    for n, k, stride, dilation, *given in zip(
        x.shape[2:], size, strides, dilations, pads[:rank], pads[rank:], strict=True
    ):
        reach = (k - 1) * dilation + 1
        low: Dim
        if auto_pad.startswith("SAME"):
            count = dims.ceildiv(n, stride)
            total = dims.maximum((count - 1) * stride + reach - n, 0)
            low = (total + (auto_pad == "SAME_LOWER")) // 2
        else:
            low, total = (0, 0) if auto_pad == "VALID" else (given[0], sum(given))
            count = (n + total - reach) // stride + 1
            if ceil_mode and auto_pad != "VALID":
                # A window that would start in the padding after the input is dropped.
                count = dims.minimum(
                    dims.ceildiv(n + total - reach, stride) + 1, dims.ceildiv(n + low, stride)
                )
            g.require(count - 1, "the padded input is smaller than the window", n + total, reach)
        before.append(low)
        counts.append(count)
        padded.append(n + total)
    return (
        p.Window(tuple(size), tuple(strides), tuple(dilations), tuple(before)),
        tuple(counts),
        tuple(padded),
    )


@lowers("Conv")
def conv(
    g: Context,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Lengths = None,
    group: int = 1,
    kernel_shape: Lengths = None,
    pads: Lengths = None,
    strides: Lengths = None,
) -> Value:
    outputs, inputs, *size = g.ints(w.shape)
    if list(kernel_shape or size) != size or outputs % group or x.dtype != w.dtype:
        raise Error(f"weights {w.dtype}{dims.show(w.shape)} do not fit the input, kernel_shape or group")
    x = g.conform(
        x, replaced(x.shape, 1, inputs * group), "the input must have the channels that the weights take"
    )
    window, counts, _ = slide(g, x, size, strides, dilations, pads, auto_pad)
    operands = [g.move_axis(x, 1, -1), g.move_axis(w, 1, -1)]
    y = g.add(p.Conv(window, group), operands, x.dtype, (x.shape[0], *counts, outputs))
    return g.move_axis(y if bias is None else y + g.broadcast(bias, y.shape), -1, 1)


def _dilated(g: Context, w: Value, axis: int, dilation: int) -> Value:
    """With zeros between its elements along one axis."""
    shape = w.shape[: axis + 1], w.shape[axis + 1 :]
    spaced = g.pad(
        g.reshape(w, (*shape[0], 1, *shape[1])), [0] * (w.rank + 1), (*shape[0], dilation, *shape[1])
    )
    return g.narrow(
        g.reshape(spaced, replaced(w.shape, axis, w.shape[axis] * dilation)),
        axis,
        0,
        (w.shape[axis] - 1) * dilation + 1,
    )


@lowers("ConvTranspose")
def conv_transpose(
    g: Context,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Lengths = None,
    group: int = 1,
    kernel_shape: Lengths = None,
    output_padding: Lengths = None,
    output_shape: Lengths = None,
    pads: Lengths = None,
    strides: Lengths = None,
) -> Value:
    """One ordinary convolution computes every phase of the stride as more channels, and a view interleaves them."""
    rank = x.rank - 2
    strides, pads = strides or [1] * rank, pads or [0] * 2 * rank
    if list(kernel_shape or w.shape[2:]) != list(w.shape[2:]):
        raise Error(f"weights {dims.show(w.shape)} do not fit kernel_shape")
    for axis, dilation in enumerate(dilations or (), 2):
        w = _dilated(g, w, axis, dilation)
    inputs, outputs, *reach = g.ints(w.shape)
    taps = [-(-k // stride) for k, stride in zip(reach, strides, strict=True)]
    pairs = [n for pair in zip(taps, strides) for n in pair]
    w = g.pad(w, [0] * w.rank, (inputs, outputs, *(t * s for t, s in zip(taps, strides))))
    w = g.reshape(w, (group, inputs // group, outputs, *pairs))
    tap_axes = range(3, w.rank, 2)
    for axis in tap_axes:
        w = g.flip(w, axis)
    w = g.transpose(w, (0, *(axis + 1 for axis in tap_axes), 2, 1, *tap_axes))
    w = g.reshape(w, (group * math.prod(strides) * outputs, inputs // group, *taps))
    y = g.move_axis(conv(g, x, w, group=group, pads=[t - 1 for t in taps] * 2), 1, -1)
    batch, *counts, _ = y.shape
    y = g.reshape(y, (batch, *counts, group, *strides, outputs))
    y = g.transpose(
        y, (0, *(n for axis in range(1, rank + 1) for n in (axis, axis + rank + 1)), rank + 1, y.rank - 1)
    )
    y = g.reshape(y, (batch, *(n * stride for n, stride in zip(counts, strides)), group * outputs))

    before: list[Dim] = []
    sizes: list[Dim] = []
    for axis, (n, k, stride, extra) in enumerate(
        zip(x.shape[2:], reach, strides, output_padding or [0] * rank)
    ):
        full = (n - 1) * stride + k + extra
        if output_shape or choice("auto_pad", auto_pad, _AUTO_PADS).startswith("SAME"):
            sizes.append(output_shape[axis - rank] if output_shape else n * stride)
            before.append(-((dims.maximum(full - sizes[-1], 0) + (auto_pad != "SAME_UPPER")) // 2))
        else:
            sizes.append(full - pads[axis] - pads[axis + rank])
            before.append(-pads[axis])
    y = g.pad(y, (0, *before, 0), (batch, *g.extents(sizes), group * outputs))
    return g.move_axis(y if bias is None else y + bias, -1, 1)


@lowers("Col2Im")
def columns_to_image(
    g: Context,
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Lengths = None,
    pads: Lengths = None,
    strides: Lengths = None,
) -> Value:
    sizes, block = g.extents(image_shape), g.extents(block_shape)
    rank = len(sizes)
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    padded = [size + pads[axis] + pads[axis + rank] for axis, size in enumerate(sizes)]
    counts = g.extents(
        [(n - (k - 1) * d - 1) // s + 1 for n, k, d, s in zip(padded, block, dilations, strides)]
    )
    outer = (x.shape[0], x.shape[1] // dims.product(block))
    updates = g.reshape(x, (*outer, *block, *counts))
    positions = [g.along(g.iota(size), axis, updates.rank) for axis, size in enumerate(updates.shape)]
    places = [
        positions[2 + axis] * dilations[axis] + positions[2 + rank + axis] * strides[axis]
        for axis in range(rank)
    ]
    image = g.scatter(g.fill(0, x.dtype, (*outer, *padded)), [0, 1, *places], updates, "sum")
    return g.slice(image, (0, 0, *pads[:rank]), (*outer, *sizes))
