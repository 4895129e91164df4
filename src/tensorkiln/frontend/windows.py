"""Convolution and pooling. ONNX is channels-first and the primitives are channels-last."""

from collections.abc import Sequence

from tensorkiln.errors import Error
from tensorkiln.frontend.registry import Context, lowers
from tensorkiln.ir import dims
from tensorkiln.ir import primitives as p
from tensorkiln.ir.builder import replaced
from tensorkiln.ir.dims import Dim, Shape
from tensorkiln.ir.graph import Value

Lengths = Sequence[int] | None


def _slide(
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
    if auto_pad not in ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise Error(f"auto_pad='{auto_pad}' is not supported")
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
    window, counts, _ = _slide(g, x, size, strides, dilations, pads, auto_pad)
    operands = [g.move_axis(x, 1, -1), g.move_axis(w, 1, -1)]
    y = g.add(p.Conv(window, group), operands, x.dtype, (x.shape[0], *counts, outputs))
    return g.move_axis(y if bias is None else y + g.broadcast(bias, y.shape), -1, 1)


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
) -> Value:
    # `storage_order` concerns only the optional output of indices.
    window, counts, _ = _slide(g, x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return g.move_axis(_pool(g, "max", g.move_axis(x, 1, -1), window, counts), -1, 1)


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
    window, counts, padded = _slide(g, x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    total = _pool(g, "sum", g.move_axis(x, 1, -1), window, counts)
    # The divisor is the same pool over ones. What overhangs the padding in ceil mode never counts.
    if count_include_pad:
        window = p.Window(window.size, window.strides, window.dilations, (0,) * len(counts))
    ones = g.fill(1, x.dtype, (1, *(padded if count_include_pad else x.shape[2:]), 1))
    return g.move_axis(total / _pool(g, "sum", ones, window, counts), -1, 1)
