"""From what calibration saw of a layer's input to the ways in which it can be quantised."""

import math

import numpy as np

from tensorkiln.config import Abilities
from tensorkiln.ir import primitives as p
from tensorkiln.ir.types import Array
from tensorkiln.passes.forms import TOPS, Scaled, byte_type
from tensorkiln.precision.layers import Layer
from tensorkiln.precision_plan import Seen

#: Where the tensor's peak is this many times that of a usual row, fixed scales are not worth trying.
_UNEVEN_ROWS = 4.0
#: This many channels are set apart, if the first of them matters this many times as much as the next after them.
_OUTLIERS, _OUTLYING = 16, 3.0
#: Beyond this, rare inputs go badly wrong unless they are, and the samples may hold none of those.
_FAR_OUTLYING = 10.0
#: With this many numbers for each channel, calibration is taken to have seen their tails.
_ENOUGH_ROWS = 1e6
#: FP8 loses nothing by leaving room above the peak.
_FP8_HEADROOM = 2.0


def _floored(sizes: Array) -> Array:
    """A channel that was nearly silent in calibration need not be so on other inputs."""
    return np.maximum(sizes, max(float(np.median(sizes)), float(sizes.max()) / 2**16) or 1.0)


def _headroom(seen: Seen) -> float:
    """Unseen inputs will have higher peaks: the more so if those of the samples differ, or if those were few.

    The largest of n normal numbers grows as sqrt(log n).
    """
    if not seen.sample_peak or not seen.peaks:
        return 1.0
    unseen = math.sqrt(math.log(_ENOUGH_ROWS) / math.log(max(seen.rows, 8)))
    return max(math.pow(seen.peaks[0] / seen.sample_peak, 0.75), unseen, 1.0)


def _outliers(layer: Layer, seen: Seen) -> tuple[list[int], float]:
    """The channels that can add the most to a sum, and how far the first of them stands out from the rest."""
    if not isinstance(layer.value.op, p.MatMul) or len(seen.low) <= 4 * _OUTLIERS:
        return [], 1.0
    reach = np.maximum(seen.high, np.negative(seen.low)) * np.array(seen.weights)
    order = np.argsort(-reach, kind="stable").tolist()
    return order[:_OUTLIERS], reach[order[0]] / max(reach[order[_OUTLIERS]], 1e-30)


def quantisers(layer: Layer, seen: Seen, precision: str, target: Abilities) -> dict[str, Scaled]:
    """By the name of their scheme, fastest first."""
    dtype = byte_type(precision, target.bytes.kind == "u")
    if seen.low:
        low, high = np.clip(seen.low, -seen.clip, 0), np.clip(seen.high, 0, seen.clip)
        # Uneven channels are met half way: their scale is shared out between activations and weights.
        smoothing = np.sqrt(_floored(np.maximum(high, -low)) / _floored(np.array(seen.weights)))
    else:
        low, high, smoothing = np.array([-seen.clip]), np.array([seen.clip]), np.ones(1)
    least, most = _headroom(seen) * (low / smoothing).min(), _headroom(seen) * (high / smoothing).max()
    if precision == "fp8":
        step = (max(most, -least) or 1.0) * _FP8_HEADROOM / TOPS["fp8"]
        return {"fixed": Scaled(dtype, tuple(smoothing * step))}
    step = (most - least) / (254 if least else 255) or 1.0
    found = {"fixed": Scaled(dtype, tuple(smoothing * step), round(-least / step))}
    if isinstance(layer.value.op, p.MatMul):
        found["rows"] = Scaled(dtype, tuple(smoothing), per_row=True)
    outliers, ratio = _outliers(layer, seen)
    if ratio > _OUTLYING:
        smoothing[outliers] = 0
        found["outliers"] = Scaled(dtype, tuple(smoothing), per_row=True)
    return found


def fastest_scheme(layer: Layer, seen: Seen, target: Abilities) -> str:
    """The faster ones before it would save no time, or would lose too much."""
    if _outliers(layer, seen)[1] > _FAR_OUTLYING:
        return "outliers"
    is_uneven = not seen.peaks or seen.peaks[0] > _UNEVEN_ROWS * seen.row_peak
    return "rows" if target.rows_are_cheap or is_uneven else "fixed"
