"""Products on Hopper, through the Gluon kernels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensorkiln.ir import dims
from tensorkiln.ir.dims import Axis, Dim, Sizes
from tensorkiln.ir.expr import Expr
from tensorkiln.ir.narrow import BF16
from tensorkiln.ir.stage import Contraction, stride
from tensorkiln.ir.types import F16, I8
from tensorkiln.targets.base import is_static, part_axis
from tensorkiln.targets.cuda.hardware import Hardware
from tensorkiln.targets.cuda.source import Source
from tensorkiln.targets.cuda.tactic import Hooks, power_of_two

_SMALL_TILES = (
    *((16, 64), (32, 64), (64, 16), (64, 32), (64, 48), (64, 64), (64, 96), (64, 128)),
    *((128, 32), (128, 64), (128, 96)),
)
#: In KiB: room for a small tile that lets the next product start beside it, and room that lets a norm do so.
_SMALL_ROOMS = (112, 152)
#: Rows, columns, warps, and how many such blocks share a multiprocessor.
_CROWDED_TILES = (
    *((128, 192, 8, 1), (128, 128, 8, 2), (128, 96, 4, 2), (128, 64, 4, 3), (64, 128, 4, 3), (64, 96, 4, 3)),
    *((64, 64, 4, 4), (128, 48, 4, 3), (128, 32, 4, 4), (128, 16, 4, 4)),
)
_PERSISTENT_TILES = (
    *(
        (128, 256, 8, 1),
        (128, 192, 8, 1),
        (128, 160, 8, 1),
        (256, 128, 8, 1),
        (128, 128, 8, 1),
        (256, 64, 8, 1),
    ),
    *((128, 96, 4, 2), (128, 64, 4, 2), (64, 128, 4, 2), (128, 48, 4, 2), (128, 32, 4, 2)),
)


def _run(operand: Expr, k: Axis) -> int:
    """How many elements can be copied at once, up to 16 bytes; 0 if that is under the 4 that a copy needs."""
    if operand.op != "load" or stride(operand.indices[0], k) != 1 or not isinstance(k.extent, int):
        return 0
    if any(k in dims.free(guard) for guard in operand.indices[1:]):
        return 0
    run = math.gcd(16 // operand.dtype.itemsize, k.extent, *dims.terms(operand.indices[0] - k.dim).values())
    return run if run * operand.dtype.itemsize >= 4 else 0


class _Problem(NamedTuple):
    batch: int
    m: int
    n: int
    taps: int
    k: int
    itemsize: int

    def tiles(self, rows: int, columns: int) -> int:
        return self.batch * -(-self.m // rows) * -(-self.n // columns)

    def steps(self, depth: int) -> int:
        return self.taps * -(-self.k // depth)

    def depth(self, most_bytes: int) -> int:
        """The deepest step that wastes little on padding."""
        depths = [nbytes // self.itemsize for nbytes in (256, 128, 64, 32) if nbytes <= most_bytes]
        finest = depths[-2 if self.k > depths[-1] else -1]
        return next(each for each in depths if self.steps(each) * each <= 1.2 * self.steps(finest) * finest)


@dataclass(frozen=True)
class Streamed:
    """Tiles of m by n that step through k, in `parts`. Each operand has a ring of stages in shared memory.

    With `blocks`, that many take the tiles in turn.
    """

    m: int
    n: int
    k: int
    parts: int
    warps: int
    a_stages: int
    b_stages: int
    blocks: int = 0

    @staticmethod
    def suits(stage: Contraction, gpu: Hardware) -> bool:
        """A recipe's weights may come from the kernel before it, so it could not load them early."""
        has_weights = (
            is_static(stage.b, [stage.axes[0], stage.axes[2], stage.tap, stage.k])
            and not stage.writes[0].static
        )
        is_copied = (
            _run(stage.a, stage.k) and _run(stage.b, stage.k) and stage.tap.extent * stage.k.extent != 0
        )
        return gpu.capability == 90 and stage.a.dtype in (F16, BF16, I8) and has_weights and bool(is_copied)

    @classmethod
    def candidates(cls, stage: Contraction, gpu: Hardware, sizes: Sizes, wide: bool) -> list[Streamed]:
        extents = dims.resolve_shape([axis.extent for axis in (*stage.axes, stage.tap, stage.k)], sizes)
        batch, m, n, taps, k = (max(extent, 1) for extent in extents)
        problem, more = _Problem(batch, m, n, taps, k, stage.a.dtype.itemsize), 3 if wide else 1
        if problem.tiles(64, 64) > 2 * gpu.multiprocessors:
            kinds = (cls._persistent(problem, gpu), cls._crowded(problem, gpu))
            ranked = [sorted(each, key=lambda x: x._cycles_of_many(stage, problem, gpu)) for each in kinds]
            return sorted(
                (x for each in ranked for x in each[: 3 * more]),
                key=lambda x: x._cycles_of_many(stage, problem, gpu),
            )
        best = sorted(
            dict.fromkeys(cls._small(problem, gpu)), key=lambda x: x._cycles_of_few(stage, problem, gpu)
        )
        # Over many steps, warps of their own for the copies make up for the time that they take to start.
        steps = [problem.steps(x.k) // x.parts for x in best[: 2 * more]]
        split = (x._with_copiers(count, problem) for x, count in zip(best, steps) if count >= 6)
        return list(dict.fromkeys([*best[: 4 * more], *split]))

    def _with_copiers(self, steps: int, problem: _Problem) -> Streamed:
        blocks = problem.tiles(self.m, self.n) * self.parts
        if self.b_stages == steps and self.parts == problem.batch == 1:
            return replace(self, blocks=blocks)
        stages = (self.a_stages * self.m + self.b_stages * self.n) * 2 // (self.m + self.n)
        return (
            replace(self, k=self.k // 2, a_stages=stages, b_stages=stages, blocks=blocks)
            if problem.k % self.k == 0 and self.k >= 128
            else self
        )

    @classmethod
    def _small(cls, problem: _Problem, gpu: Hardware) -> Iterator[Streamed]:
        """One tile to a block, with as much of it in flight as there is room for."""
        depth = problem.depth(256)
        line = depth * problem.itemsize
        for (rows, columns), parts, room in itertools.product(
            _SMALL_TILES, (1, 2, 3, 4, 6, 8, 9, 12), _SMALL_ROOMS
        ):
            (steps, rest), lines = divmod(problem.steps(depth), parts), 1024 * room // line
            if (
                rest
                or rows > max(power_of_two(problem.m), 16)
                or columns > max(power_of_two(problem.n), 16 if rows >= 64 else 64)
            ):
                continue
            a_stages = min(steps, max((lines - steps * columns) // rows, -(-32768 // (rows * line)), 3))
            if (b_stages := min(steps, (lines - a_stages * rows) // columns)) >= a_stages:
                yield cls(rows, columns, depth, parts, 4 * -(-rows // 64), a_stages, b_stages)

    @staticmethod
    def _lines(problem: _Problem, together: int, gpu: Hardware) -> int:
        """How many rows of a stage fit. Each block costs a kibibyte, and needs a little for barriers."""
        return ((gpu.shared_bytes + 1024) // together - 1536) // (problem.depth(128) * problem.itemsize)

    @classmethod
    def _crowded(cls, problem: _Problem, gpu: Hardware) -> Iterator[Streamed]:
        """Several blocks to a multiprocessor hide each other's first loads and last stores."""
        steps = problem.steps(depth := problem.depth(128))
        for rows, columns, warps, most in _CROWDED_TILES:
            # Blocks that start early take whatever room is free, so with room to spare they would share it unevenly.
            together = min(most, -(-problem.tiles(rows, columns) // gpu.multiprocessors))
            stages = min(steps, cls._lines(problem, together, gpu) // (rows + columns), 6)
            if stages >= min(steps, 3) and columns <= max(power_of_two(problem.n), 16):
                yield cls(rows, columns, depth, 1, warps, stages, stages)

    @classmethod
    def _persistent(cls, problem: _Problem, gpu: Hardware) -> Iterator[Streamed]:
        steps = problem.steps(depth := problem.depth(128))
        for rows, columns, warps, together in _PERSISTENT_TILES:
            lines, blocks = cls._lines(problem, together, gpu), together * gpu.multiprocessors
            if columns > max(power_of_two(problem.n), 32):
                continue
            spare, across = (lines - steps * columns) // rows, -(-problem.n // columns)
            if spare >= 3 and problem.batch == 1 and blocks % across <= blocks // 16:
                yield cls(rows, columns, depth, 1, warps, min(spare, 8), steps, blocks - blocks % across)
            elif (stages := min(lines // (rows + columns), 6)) >= 3:
                yield cls(rows, columns, depth, 1, warps, stages, stages, blocks)

    def _cycles_of_few(self, stage: Contraction, problem: _Problem, gpu: Hardware) -> float:
        """Fitted to an H100, where the best of its first four was within 4% of the best of thirty."""
        steps, line = problem.steps(self.k) // self.parts, self.k * problem.itemsize
        waves = -(-problem.tiles(self.m, self.n) * self.parts // gpu.multiprocessors)
        time = (
            waves * (steps * line * (self.m / 55 + self.n / 97) + 0.15 * self.m * self.n + 210) + 98 * steps
        )
        if self.parts > 1:
            time += (
                1.2 * self.parts * problem.batch * problem.m * problem.n / gpu.multiprocessors
                + 30 * self.parts
            )
            time += 400 * (not stage.reduces_rows)
        return time + 420 * (self.n != power_of_two(self.n)) + 550 * (self.m < 64)

    def _cycles_of_many(self, stage: Contraction, problem: _Problem, gpu: Hardware) -> float:
        waves = -(-problem.tiles(self.m, self.n) // gpu.multiprocessors)
        copied = self.m + self.n * (not self._keeps_weights(stage))
        step = self.k * problem.itemsize * max(self.m * self.n / 3300, copied / 42)
        # Nothing hides the epilogue of a block that is alone, or that has no registers to load its operands early.
        exposed = (
            1 + (self.m * self.n > 128 * 128) + (not self._loads_early and len(stage.untapped.reads) > 3)
        )
        return waves * (problem.steps(self.k) * step + exposed * self.m * self.n / 24 + 100)

    @property
    def _loads_early(self) -> bool:
        return self.m * self.n <= 2048 * self.warps

    def _counts(self, stage: Contraction) -> list[Dim]:
        sizes = zip((*stage.axes[1:], stage.k), (self.m, self.n, self.k))
        return [dims.ceildiv(axis.extent, size) for axis, size in sizes]

    def _steps(self, stage: Contraction) -> int:
        return dims.resolve(stage.tap.extent * self._counts(stage)[2]) // self.parts

    def _keeps_weights(self, stage: Contraction) -> bool:
        has_one_column = (
            bool(self.blocks)
            and stage.axes[0].extent * self.parts == 1
            and dims.mod(self.blocks, self._counts(stage)[1]) == 0
        )
        return has_one_column and self.b_stages == self._steps(stage)

    def _tiles(self, stage: Contraction) -> Dim:
        return stage.axes[0].extent * self.parts * dims.product(self._counts(stage)[:2])

    def tasks(self, stage: Contraction) -> Dim:
        return dims.minimum(self._tiles(stage), self.blocks) if self.blocks else self._tiles(stage)

    def source(self, stage: Contraction, gpu: Hardware) -> Source:
        (batch, m, n), counts, keeps_weights = stage.axes, self._counts(stage), self._keeps_weights(stage)
        hooks = Hooks(stage, {m: self.m, n: self.n, stage.k: self.k})
        hooks.sizes(*(dims.maximum(count, 1) for count in counts[:2]), self._tiles(stage))
        hooks.copy("COPY_A", [batch, m, stage.tap, stage.k], stage.a)
        hooks.copy("COPY_B", [batch, stage.tap, stage.k, n], stage.b)
        hooks.stores(
            [part_axis(self.parts), batch, m, n], self._loads_early, keeps_weights or not self.blocks
        )
        hooks.prefetches([part_axis(self.parts), batch, m, n])
        hooks.define("operands", stage.a.dtype)
        hooks.define("sums", stage.dtype)
        first = power_of_two(self.n + 1) // 2
        widths = (first, self.n - first)[: 1 + (self.n > first)]
        # A thread stores 16 bytes at once. More would leave gaps between its neighbours' stores.
        widest = max(store.buffer.dtype.itemsize for store in stage.stores if store.role == "result")
        pairs = tuple(max(min(8 // widest, width // 8 if self.m >= 64 else 4), 1) for width in widths)
        # The copying warps hand their registers to the others, so the block's share must be stated.
        together = 2 if self.warps == 4 else 1
        return hooks.source(
            "hopper.persistent" if self.blocks else "hopper.streamed",
            self.warps,
            1,
            2048 // (together * (self.warps + 4)) // 8 * 8 if self.blocks else None,
            **vars(self),
            widths=widths,
            pairs=pairs,
            steps=self._steps(stage),
            k_blocks=counts[2],
            a_run=_run(stage.a, stage.k),
            b_run=_run(stage.b, stage.k),
            loads_early=self._loads_early,
            keeps_weights=keeps_weights,
        )
