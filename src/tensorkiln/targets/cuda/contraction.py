"""Matrix products and implicit-GEMM convolutions."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from tensorkiln.ir import dims
from tensorkiln.ir.dims import Dim, Sizes
from tensorkiln.ir.stage import Contraction
from tensorkiln.ir.types import F32
from tensorkiln.targets.base import part_axis
from tensorkiln.targets.cuda.hardware import Hardware
from tensorkiln.targets.cuda.source import Source
from tensorkiln.targets.cuda.tactic import Hooks, power_of_two, precision_of

#: How many of the best-ranked candidates are timed.
_FINALISTS = 10
#: A result with more elements than this fills the device without splitting k.
_LARGEST_SPLIT = 2**20


def _lacks_tensor_cores(stage: Contraction) -> bool:
    return stage.a.dtype == F32 and not stage.tf32


@dataclass(frozen=True)
class Tiles:
    """Blocks of m by n that step through k. With several `parts`, k is shared among as many blocks."""

    m: int
    n: int
    k: int
    parts: int
    warps: int
    stages: int

    @classmethod
    def candidates(cls, stage: Contraction, gpu: Hardware, sizes: Sizes, wide: bool) -> Iterator[Tiles]:
        """The best by a rough model of the time; without a device, its first choice is the one that is used."""
        problem = dims.resolve_shape([axis.extent for axis in (*stage.axes, stage.tap, stage.k)], sizes)
        batch, m, n, taps, k = (max(size, 1) for size in problem)
        is_single, itemsize = _lacks_tensor_cores(stage), stage.a.dtype.itemsize
        depths = [
            depth for depth in (256, 128, 64, 32, 16) if 32 <= depth * itemsize <= (128 if is_single else 256)
        ]
        # Of the depths that waste the least on padding, the two deepest.
        least = min(-(-k // depth) * depth for depth in depths[: None if k <= depths[-1] else -1])
        depths = [depth for depth in depths if -(-k // depth) * depth <= 1.2 * least][:2]
        options = []
        for rows, columns, depth, parts in itertools.product(
            (16, 32, 64, 128), (16, 32, 64, 128, 256), depths, (1, 2, 3, 4, 6, 8, 9)
        ):
            steps = taps * -(-k // depth)
            if rows > max(power_of_two(m), 16) or columns > max(power_of_two(n), 16):
                continue  # Mostly padding.
            if is_single and rows * columns > 64 * 128:
                continue  # Without tensor cores, the operands take too many registers.
            if parts > 1 and (
                not isinstance(stage.k.extent, int) or steps % parts or batch * m * n > _LARGEST_SPLIT
            ):
                continue
            # A small block keeps to half the shared memory, so that the next kernel can start beside it.
            room = gpu.shared_bytes // (1 if rows * columns > 128 * 64 else 2)
            stages = min(
                steps // parts + 1, 3 if is_single else 6, room // ((rows + columns) * depth * itemsize)
            )
            if stages >= min(steps // parts + 1, 3 if gpu.capability >= 80 else 2):
                options.append(
                    cls(rows, columns, depth, parts, 8 if rows * columns > 128 * 64 else 4, stages)
                )
        options.sort(key=lambda tiles: tiles._cycles(stage, problem, gpu))
        crowded = [] if is_single else list(cls._crowded((batch, m, n, taps, k), itemsize, gpu))
        if len(crowded) > 3:
            yield from dict.fromkeys([*crowded, *options[: 3 * _FINALISTS if wide else 2]])
            return
        # The model is least sure about splitting, so both kinds are always timed.
        whole = [tiles for tiles in options if tiles.parts == 1][: _FINALISTS // 2]
        yield from list(dict.fromkeys([*options[: _FINALISTS // 2], *crowded, *whole, *options]))[
            : 3 * _FINALISTS if wide else _FINALISTS // (1 + is_single)
        ]

    @classmethod
    def _crowded(cls, problem: tuple[int, ...], itemsize: int, gpu: Hardware) -> Iterator[Tiles]:
        """Where blocks are plenty, several shallow ones to a multiprocessor hide each other's first loads and
        last stores. On Hopper at batch 32, they beat the largest tiles in all of BERT and most of ResNet-50."""
        batch, m, n, taps, k = problem
        depth = min(128 // itemsize, max(power_of_two(k), 32 // itemsize))
        stages = min(taps * -(-k // depth) + 1, 3 if depth * itemsize == 128 else 4)
        for rows, columns, warps in ((128, 64, 4), (64, 128, 4), (64, 64, 4), (128, 128, 4), (128, 128, 8)):
            blocks = batch * -(-m // rows) * -(-n // columns)
            if blocks >= gpu.multiprocessors and rows <= power_of_two(m) and columns <= power_of_two(n):
                yield cls(rows, columns, depth, 1, warps, stages)

    def _cycles(self, stage: Contraction, problem: tuple[int, ...], gpu: Hardware) -> float:
        batch, m, n, taps, k = problem
        blocks = batch * -(-m // self.m) * -(-n // self.n) * self.parts
        steps, itemsize = taps * -(-k // self.k) / self.parts, stage.a.dtype.itemsize
        # Hopper's fast instruction needs 64 rows.
        rate = (6000 if self.m >= 64 and gpu.capability >= 90 else 1800) / itemsize
        rate = 100 if _lacks_tensor_cores(stage) else rate
        step = max(self.m * self.n * self.k / rate, (self.m + self.n) * self.k * itemsize / 48) + 40
        waves = -(-blocks // gpu.multiprocessors)
        time = waves * (steps * step + self.m * self.n / 12 + 200) + steps * 100
        if self.parts > 1:
            time += 8 * self.parts * batch * m * n / (24 * gpu.multiprocessors) + 2000 * (
                not stage.reduces_rows
            )
        return time

    def _blocks(self, stage: Contraction) -> list[Dim]:
        sizes = zip((*stage.axes[1:], stage.k), (self.m, self.n, self.k))
        return [dims.ceildiv(axis.extent, size) for axis, size in sizes]

    def tasks(self, stage: Contraction) -> Dim:
        return stage.axes[0].extent * self.parts * dims.product(self._blocks(stage)[:2])

    def source(self, stage: Contraction, gpu: Hardware) -> Source:
        batch, m, n = stage.axes
        hooks, blocks = Hooks(stage, {m: self.m, n: self.n, stage.k: self.k}), self._blocks(stage)
        hooks.sizes(*(dims.maximum(count, 1) for count in blocks), stage.tap.extent * blocks[2] // self.parts)
        hooks.operand("LOAD_A", [batch, m, stage.tap, stage.k], stage.a)
        hooks.operand("LOAD_B", [batch, stage.tap, stage.k, n], stage.b)
        hooks.stores([part_axis(self.parts), batch, m, n], loads_early=self.m * self.n <= 1024 * self.warps)
        hooks.define("sums", stage.dtype)
        options = {"overlaps": gpu.overlaps, "precision": precision_of(stage), **vars(self)}
        return hooks.source("kernels.contraction", self.warps, self.stages, None, **options)
