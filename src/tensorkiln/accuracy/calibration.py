"""Calibration: one pass over the sample data with the FP32 engine, whose taps are the operands of each layer."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensorkiln.accuracy.clipping import BINS, METHODS
from tensorkiln.compiler import Compiler
from tensorkiln.ir.dims import Sizes
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import Array
from tensorkiln.precision.layers import Layer
from tensorkiln.precision_plan import Seen
from tensorkiln.runtime.engine import Engine
from tensorkiln.runtime.executor import Context

#: A tensor is read this many elements at a time, which then stay in cache for all that is asked of them.
_BLOCK = 2**17


def _short(numbers: Array) -> tuple[float, ...]:
    """Three digits keep a plan small."""
    return tuple(float(f"{number:.3g}") for number in numbers)


class _Statistics:
    """Of one operand. Only one with `channels` is looked at closely."""

    def __init__(self, channels: int) -> None:
        self.channels, self.count, self.samples = channels, 0, 0
        self.peak = self.squares = self.row_peaks = self.sample_peaks = 0.0
        self.low, self.high, self.sums = (
            np.full(channels, np.inf),
            np.full(channels, -np.inf),
            np.zeros(channels),
        )
        self.weights = np.zeros(channels)
        self.histogram = np.zeros(BINS * bool(channels), np.int64)

    def add(self, x: Array) -> None:
        rows, peaks = x.reshape(-1, self.channels or 1), []
        step = max(_BLOCK // rows.shape[1], 1)
        for block in (rows[start : start + step] for start in range(0, len(rows), step)):
            sizes = np.abs(block)
            self.count += block.size
            self.peak = float(np.maximum(self.peak, sizes.max()))
            self.squares += float(np.einsum("ij,ij->", sizes, sizes))
            if self.channels:
                self.low, self.high = np.minimum(self.low, block.min(0)), np.maximum(self.high, block.max(0))
                self.sums += block.sum(0)
                peaks.append(sizes.max(1))
                self.histogram += np.bincount(sizes.view(np.uint16).ravel()[1::2], minlength=BINS)
        if peaks:
            by_sample = np.concatenate(peaks).reshape(len(x), -1)
            self.row_peaks += float(by_sample.sum())
            self.sample_peaks += float(by_sample.max(1).sum())
            self.samples += len(x)

    @property
    def rms(self) -> float:
        """Squares of extreme sizes overflow or vanish, and then the peak says enough."""
        return math.sqrt(self.squares / self.count) if 0 < self.squares < math.inf else self.peak


class Calibrator:
    """`run` is the FP32 engine's, and adds what it sees on the way to the statistics."""

    def __init__(self, compiler: Compiler, layers: Sequence[Layer]) -> None:
        # Layers that read one tensor share its statistics, and so do the copies of a layer in several profiles.
        self._statistics: dict[str, list[_Statistics]] = {}
        self._tapped: list[dict[Value, list[_Statistics]]] = [{} for _ in compiler.graphs]
        for layer in layers:
            operands = layer.operands[: 1 if layer.has_weights else 3]
            tapped = [self._tapped[layer.piece].setdefault(x, []) for x in operands]
            fitting = [next((s for s in each if s.channels == layer.channels), None) for each in tapped]
            ours = self._statistics.get(layer.keys[0]) or [s or _Statistics(layer.channels) for s in fitting]
            self._statistics |= dict.fromkeys(layer.keys, ours)
            for each, statistics in zip(tapped, ours):
                each += [statistics] * (statistics not in each)
            if layer.has_weights:
                ours[0].weights = np.maximum(ours[0].weights, np.nan_to_num(layer.weights.by_input))
        graphs = [
            replace(graph, taps={str(n): x for n, x in enumerate(tapped)})
            for graph, tapped in zip(compiler.graphs, self._tapped)
        ]
        self._engine = Engine(compiler.program(graphs, thorough=False))

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        return self._engine.run_through(feeds, self._run_segment)

    def _run_segment(
        self, context: Context[Any], number: int, inputs: list[Array], sizes: Sizes
    ) -> list[Array]:
        results = context.checked_run(number, inputs, sizes)
        with np.errstate(all="ignore"):
            for observers in reversed(self._tapped[number].values()):
                array = results.pop()
                for statistics in observers:
                    statistics.add(array)
        return results

    def seen(self, method: str) -> dict[str, Seen]:
        """By key. A layer that never ran, or whose operands were not finite, has no entry."""
        found: dict[tuple[_Statistics, ...], Seen] = {}
        for operands in dict.fromkeys(map(tuple, self._statistics.values())):
            if all(s.count and math.isfinite(s.peak) and np.isfinite(s.sums).all() for s in operands):
                found[operands] = _summary(operands, method)
        return {key: found[tuple(each)] for key, each in self._statistics.items() if tuple(each) in found}


def _summary(operands: Sequence[_Statistics], method: str) -> Seen:
    first = operands[0]
    peaks, rms = (_short(np.array([getattr(s, name) for s in operands])) for name in ("peak", "rms"))
    if not first.channels:
        return Seen(peaks[0], peaks, rms)
    rows = first.count / first.channels
    clip = min(METHODS[method](first.histogram, first.low.min() < 0), first.peak) if first.peak else 0.0
    clip, row_peak, sample_peak = _short(
        np.array([clip, first.row_peaks / rows, first.sample_peaks / first.samples])
    )
    by_channel = (_short(x) for x in (first.low, first.high, first.sums / rows, first.weights))
    return Seen(clip, peaks, rms, row_peak, sample_peak, rows, *by_channel)
