"""The normalisations that have a scale and a bias."""

from collections.abc import Sequence

from tensorkiln.frontend.context import Context, element_type
from tensorkiln.frontend.registry import lowers
from tensorkiln.ir import primitives as p
from tensorkiln.ir.graph import Value


def _norm(g: Context, x: Value, axes: Sequence[int], epsilon: float) -> Value:
    return g.add(p.Norm(tuple(axes), epsilon), [x], x.dtype, x.shape)


def _moments(g: Context, x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    mean = g.mean(x, axes)
    return mean, g.mean((x - mean) * (x - mean), axes)


def _per_channel(g: Context, vector: Value, x: Value) -> Value:
    return g.reshape(vector.cast(x.dtype), (x.shape[1], *[1] * (x.rank - 2)))


def _stashed(x: Value, stash_type: int) -> Value:
    """`x` in the type for statistics, or in its own if that is more precise."""
    return x.cast(max(x.dtype, element_type(stash_type), key=lambda dtype: dtype.itemsize))


@lowers("LayerNormalization", rounded=1)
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
    mean, variance = _moments(g, wide, axes)
    return y if bias is None else y + bias, mean, 1 / (variance + epsilon).apply("sqrt")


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
) -> Value | tuple[Value, Value, Value]:
    def spread(vector: Value) -> Value:
        # Before opset 9, spatial=0 gives each element of a sample its own statistics.
        return _per_channel(g, vector, x) if spatial and x.rank > 1 else vector

    if not training_mode:
        return (x - spread(mean)) * (spread(scale) / (spread(variance) + epsilon).apply("sqrt")) + spread(
            bias
        )
    # Inference meets this too: it is how PyTorch exports the standardised weights of NFNet and BiT.
    axes = [axis for axis in range(x.rank) if axis != 1]
    new_mean, new_variance = (
        old * momentum + g.reshape(seen, old.shape).cast(old.dtype) * (1 - momentum)
        for old, seen in zip((mean, variance), _moments(g, x, axes))
    )
    return _norm(g, x, axes, epsilon) * spread(scale) + spread(bias), new_mean, new_variance
