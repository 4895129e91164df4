"""Products on Hopper, through the Gluon kernel."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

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

_WIDTHS = (16, 32, 48, 64, 96, 128, 192, 256)
#: Rows, columns, warps, and how many such blocks share a multiprocessor.
_LARGE_TILES = (
    *(
        (128, 256, 8, 1),
        (128, 192, 8, 1),
        (256, 128, 8, 1),
        (256, 96, 8, 1),
        (128, 128, 8, 2),
        (128, 128, 4, 2),
        (128, 96, 4, 2),
    ),
    *(
        (128, 64, 4, 3),
        (64, 128, 4, 3),
        (64, 96, 4, 3),
        (64, 64, 4, 4),
        (128, 48, 4, 3),
        (128, 32, 4, 4),
        (128, 16, 4, 4),
    ),
)


def _depth(k: int, itemsize: int, deepest: int) -> int:
    """The deepest step, up to that many bytes, that wastes little on padding."""
    depths = [nbytes // itemsize for nbytes in (256, 128, 64, 32) if nbytes <= deepest]
    least = -(-k // depths[-2 if k > depths[-1] else -1]) * depths[-2 if k > depths[-1] else -1]
    return next(depth for depth in depths if -(-k // depth) * depth <= 1.2 * least)


def _run(operand: Expr, k: Axis) -> int:
    """How many elements can be copied at once, up to 16 bytes; 0 if that is under the 4 that a copy needs."""
    if operand.op != "load" or stride(operand.indices[0], k) != 1 or not isinstance(k.extent, int):
        return 0
    if any(k in dims.free(guard) for guard in operand.indices[1:]):
        return 0
    run = math.gcd(16 // operand.dtype.itemsize, k.extent, *dims.terms(operand.indices[0] - k.dim).values())
    return run if run * operand.dtype.itemsize >= 4 else 0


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
    together: int = 0

    @staticmethod
    def suits(stage: Contraction, gpu: Hardware) -> bool:
        axes = [stage.axes[0], stage.axes[2], stage.tap, stage.k]
        is_known = (
            gpu.capability == 90 and stage.a.dtype in (F16, BF16, I8) and isinstance(stage.tap.extent, int)
        )
        return (
            is_known
            and not stage.writes[0].static
            and is_static(stage.b, axes)
            and bool(_run(stage.a, stage.k) and _run(stage.b, stage.k))
        )

    @classmethod
    def candidates(cls, stage: Contraction, gpu: Hardware, sizes: Sizes, wide: bool) -> Iterator[Streamed]:
        batch, m, n, taps, k = problem = [
            max(x, 1)
            for x in dims.resolve_shape([a.extent for a in (*stage.axes, stage.tap, stage.k)], sizes)
        ]
        is_large = batch * -(-m // 64) * -(-n // 64) > 2 * gpu.multiprocessors
        options = list(dict.fromkeys((cls._large if is_large else cls._small)(stage, problem, gpu)))
        options.sort(key=lambda each: each._cycles(stage, problem, gpu))
        yield from options[: 30 if wide else 8]

    @classmethod
    def _small(cls, stage: Contraction, problem: Sequence[int], gpu: Hardware) -> Iterator[Streamed]:
        """One tile to a block, with as much of it in flight as there is room for."""
        batch, m, n, taps, k = problem
        size = stage.a.dtype.itemsize
        tiles = [
            (16, 64),
            (32, 64),
            *((64, width) for width in _WIDTHS[:6]),
            (128, 32),
            (128, 48),
            (128, 64),
            (128, 96),
        ]
        depth = _depth(k, size, 256)
        for (rows, columns), parts, room in itertools.product(tiles, (1, 2, 3, 4, 6, 8, 9, 12), (112, 152)):
            steps, rest = divmod(taps * -(-k // depth), parts)
            if (
                rest
                or rows > max(power_of_two(m), 16)
                or columns > max(power_of_two(n), 16 if rows >= 64 else 64)
            ):
                continue
            lines = min(1024 * room, gpu.shared_bytes) // (depth * size)
            a_stages = min(
                steps, max((lines - steps * columns) // rows, -(-32768 // (rows * depth * size)), 3)
            )
            b_stages = min(steps, (lines - a_stages * rows) // columns)
            if b_stages >= a_stages:
                yield cls(rows, columns, depth, parts, 4 * -(-rows // 64), a_stages, b_stages)
                yield cls(rows, columns, depth, parts, 4 * -(-rows // 64), a_stages, b_stages, 0, 3 if rows * columns <= 64 * 32 else 2)

    @classmethod
    def _large(cls, stage: Contraction, problem: Sequence[int], gpu: Hardware) -> Iterator[Streamed]:
        batch, m, n, taps, k = problem
        size = stage.a.dtype.itemsize
        depth = _depth(k, size, 128)
        steps = taps * -(-k // depth)
        for rows, columns, warps, together in _LARGE_TILES:
            fitting = ((gpu.shared_bytes + 1024) // together - 1536) // ((rows + columns) * depth * size)
            stages = min(steps, fitting, 6)
            if stages >= min(steps, 3) and columns <= max(power_of_two(n), 16):
                yield cls(rows, columns, depth, 1, warps, stages, stages)
                few = min(together, 2)
                if rows * columns * few <= (32768 if few == 1 or warps == 4 else 0):
                    deep = min(((gpu.shared_bytes + 1024) // few - 1536) // ((rows + columns) * depth * size), 6)
                    yield cls(rows, columns, depth, 1, warps, deep, deep, few * gpu.multiprocessors, few)
                if batch * -(-m // rows) * -(-n // columns) > (blocks := together * gpu.multiprocessors):
                    yield cls(rows, columns, depth, 1, warps, stages, stages, blocks)

    def _cycles(self, stage: Contraction, problem: Sequence[int], gpu: Hardware) -> float:
        batch, m, n, taps, k = problem
        size, steps = stage.a.dtype.itemsize, taps * -(-k // self.k) // self.parts
        waves = -(-batch * -(-m // self.m) * -(-n // self.n) * self.parts // gpu.multiprocessors)
        line = self.k * size
        multiplying = steps * line * max(self.m * self.n / 4096, (self.m + self.n) / 128)
        loading = line * (steps * self.m + max(steps - self.b_stages * (waves == 1), 0) * self.n) / 48
        time = (
            waves * (max(multiplying, loading) + self.m * self.n / 16)
            + 500 * -(-steps // self.a_stages)
            + 60 * steps
        )
        if self.parts > 1:
            time += 8 * self.parts * batch * m * n / (24 * gpu.multiprocessors) + 2000 * (
                not stage.reduces_rows
            )
        return time

    def _counts(self, stage: Contraction) -> list[Dim]:
        sizes = zip((*stage.axes[1:], stage.k), (self.m, self.n, self.k))
        return [dims.ceildiv(axis.extent, size) for axis, size in sizes]

    def _tiles(self, stage: Contraction) -> Dim:
        return stage.axes[0].extent * self.parts * dims.product(self._counts(stage)[:2])

    def tasks(self, stage: Contraction) -> Dim:
        return dims.minimum(self._tiles(stage), self.blocks) if self.blocks else self._tiles(stage)

    def source(self, stage: Contraction, gpu: Hardware) -> Source:
        (batch, m, n), counts = stage.axes, self._counts(stage)
        hooks, steps = (
            Hooks(stage, {m: self.m, n: self.n, stage.k: self.k}),
            dims.resolve(stage.tap.extent * counts[2]) // self.parts,
        )
        hooks.sizes(*(dims.maximum(count, 1) for count in counts[:2]), self._tiles(stage))
        hooks.copy("COPY_A", [batch, m, stage.tap, stage.k], stage.a)
        hooks.copy("COPY_B", [batch, stage.tap, stage.k, n], stage.b)
        # The epilogue's operands are loaded early if there are registers for them.
        loads_early = self.m * self.n <= 2048 * self.warps
        hooks.stores([part_axis(self.parts), batch, m, n], loads_early, before_the_wait=not self.blocks)
        first = power_of_two(self.n + 1) // 2
        hooks.define("operands", stage.a.dtype)
        hooks.define("sums", stage.dtype)
        # The blocks that take tiles in turn must all be on the device at once.
        registers = (
            min(2048 * gpu.multiprocessors // (self.blocks * self.warps) // 8 * 8, 255)
            if self.blocks
            else None
        )
        if self.together:
            registers = min(2048 // (self.together * (self.warps + 4)) // 8 * 8, 168)
        return hooks.source(
            "hopper.specialised" if self.together else "hopper.streamed",
            self.warps,
            1,
            registers,
            **vars(self),
            steps=steps,
            refills=bool(self.blocks) or self.a_stages < steps,
            copying_registers=72 if (registers or 0) > 100 else 56,
            unrolled=int(os.environ.get("UNROLL", 1)),
            k_blocks=counts[2],
            widths=(first, self.n - first)[: 1 + (self.n > first)],
            a_run=_run(stage.a, stage.k),
            b_run=_run(stage.b, stage.k),
            loads_early=loads_early,
            persists=bool(self.blocks),
        )
