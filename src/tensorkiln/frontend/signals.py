"""Fourier transforms and mel filters. The windows come from their ONNX function bodies."""

import functools
import math

from tensorkiln.frontend import scopes
from tensorkiln.frontend.context import Context, element_type
from tensorkiln.frontend.registry import lowers
from tensorkiln.frontend.scopes import Form
from tensorkiln.ir import dims
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import F64


@lowers("DFT", since=20)
def dft(
    g: Context,
    x: Value,
    length: Value | None = None,
    axis: Value | int = -2,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    g.require(
        dims.minimum(x.shape[-1] - 1, 2 - x.shape[-1]), "the last axis must have size 1 or 2", x.shape[-1]
    )
    (number,) = g.sizes(axis if isinstance(axis, Value) else [axis])
    size = sum(flag * n for flag, n in zip(g.chosen([number], x.rank)[0], x.shape))
    to_real = inverse and onesided
    count = g.extents(length)[0] if length else 2 * (size - 1) if to_real else size
    sizes = g.by_axis([number], [count // 2 + 1 if onesided and not inverse else count], x.shape)
    form = Form(x.dtype, (*g.extents(sizes[:-1]), 1 if to_real else 2))
    inputs = [x, g.literal(count), g.literal(number % x.rank)]
    return scopes.call_for_tensors(g, "DFT", inputs, [form], inverse=inverse, onesided=onesided)[0]


lowers("DFT")(functools.partial(dft, axis=1))


@lowers("STFT")
def stft(
    g: Context,
    signal: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    # PyTorch leaves out the last axis of a real signal.
    signal = g.reshape(signal, (*signal.shape, 1)) if signal.rank == 2 else signal
    (hop,), size = g.extents(step), signal.shape[1]
    count = g.extents(length)[0] if length else window.size if window else size
    g.require(
        dims.minimum(hop - 1, size - count),
        "a frame must fit the signal, and its step be positive",
        count,
        size,
    )
    starts = g.along(g.iota((size - count) // hop + 1), 0, 2) * g.literal(hop)
    frames = g.take(signal, 1, starts + g.iota(count))
    return dft(g, frames if window is None else frames * g.along(window, 2, 4), onesided=onesided)


@lowers("MelWeightMatrix", rounded=0)
def mel_weights(
    g: Context,
    bands: Value,
    length: Value,
    rate: Value,
    lowest: Value,
    highest: Value,
    *,
    output_datatype: int = 1,
) -> Value:
    (count,), (size,) = g.extents(bands), g.extents(length)
    low, high = (
        ((g.scalar(hertz).cast(F64) / 700 + 1).apply("log") * (2595 / math.log(10)))
        for hertz in (lowest, highest)
    )
    mels = g.iota(count + 2).cast(F64) * ((high - low) / g.size(count + 2, F64)) + low
    hertz = ((mels * (math.log(10) / 2595)).apply("exp") - 1) * 700
    edges = (g.size(size + 1, F64) * hertz / g.scalar(rate).cast(F64)).apply("floor")
    left, centre, right = (g.narrow(edges, 0, start, count) for start in range(3))
    at = g.along(g.iota(size // 2 + 1).cast(F64), 0, 2)
    rising, falling = (at - left) / (centre - left), (right - at) / (right - centre)
    slopes = (at < centre).select(rising, falling).apply("max", 0)
    weights = at.apply("eq", centre).select(1, ((at > left) & (at < right)).select(slopes, 0))
    return weights.cast(element_type(output_datatype))
