"""The calibration methods: from a histogram of magnitudes to the magnitude that 8 bits should cover.

A bin holds the floats that share their top 16 bits, so the bins are known before any data is seen.
"""

from collections.abc import Callable

import numpy as np

from tensorkiln.ir.types import Array

BINS = 2**15
_PERCENTILE = 99.999
#: The entropy method works on this many even bins.
_EVEN_BINS = 2048


def _occupied(histogram: Array) -> tuple[Array, Array]:
    """The upper edge and the count of each bin that has any. Zeros are exact at any scale, and are left out."""
    (bins,) = np.nonzero(histogram[1:])
    edges = ((bins + 2).astype(np.uint32) << 16).view(np.float32)
    return (edges.astype(float), histogram[bins + 1]) if bins.size else (np.ones(1), np.ones(1))


def _levels(signed: bool) -> int:
    return 127 if signed else 255


def _percentile(histogram: Array, signed: bool) -> float:
    edges, counts = _occupied(histogram)
    return float(edges[np.searchsorted(np.cumsum(counts), counts.sum() * _PERCENTILE / 100)])


def _least_error(histogram: Array, signed: bool) -> float:
    """Each candidate loses squared error by clipping what is above it and by rounding the rest."""
    edges, counts = _occupied(histogram)
    above, first, second = (np.cumsum((counts * edges**power)[::-1])[::-1] for power in range(3))
    clipping = second - 2 * edges * first + edges**2 * above
    rounding = (counts.sum() - above + counts) * (edges / _levels(signed)) ** 2 / 12
    return float(edges[np.argmin(clipping + rounding)])


def _entropy(histogram: Array, signed: bool) -> float:
    """The least Kullback-Leibler divergence of the quantised distribution from the clipped one."""
    edges, counts = _occupied(histogram)
    grid, levels = np.linspace(0, edges[-1], _EVEN_BINS + 1), _levels(signed)
    even = np.diff(np.interp(grid, [0, *edges], [0, *np.cumsum(counts)]))

    def divergence(kept: int) -> float:
        clipped, level = even[:kept].copy(), np.arange(kept) * levels // kept
        quantised = (np.bincount(level, clipped) / np.bincount(level))[level]
        clipped[-1] += even[kept:].sum()
        a, b = (np.maximum(x / max(x.sum(), 1e-12), 1e-12) for x in (clipped, quantised))
        return float(a @ np.log(a / b))

    return float(grid[min(range(_EVEN_BINS, levels, -16), key=divergence)])


METHODS: dict[str, Callable[[Array, bool], float]] = {
    "minmax": lambda histogram, signed: np.inf,
    "percentile": _percentile,
    "entropy": _entropy,
    "mse": _least_error,
}
