"""Products on Hopper, through the Gluon kernels."""

from __future__ import annotations

import functools
import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensorkiln.ir import dims, expr
from tensorkiln.ir.dims import Axis, Dim, Shape, Sizes
from tensorkiln.ir.expr import Expr, Substitution
from tensorkiln.ir.narrow import BF16
from tensorkiln.ir.stage import Contraction, stride
from tensorkiln.ir.types import F16, I8
from tensorkiln.runtime.plan import TensorMap
from tensorkiln.targets.base import is_static, part_axis
from tensorkiln.targets.cuda.boxes import Box, box_of
from tensorkiln.targets.cuda.hardware import Hardware
from tensorkiln.targets.cuda.packing import by_rows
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


@functools.cache
def _patch(sides: tuple[int, ...], rows: int) -> tuple[int, tuple[int, ...]]:
    """The fewest patches of at most so many pixels that cover the images, and their sides; wide ones if it is a tie."""
    if not sides:
        return 1, ()
    options = []
    for width in range(min(sides[-1], rows), 0, -1):
        count, others = _patch(sides[:-1], rows // width)
        options.append((count * -(-sides[-1] // width), (*others, width)))
    return min(options, key=lambda option: option[0])


def _activations(stage: Contraction, patch: tuple[int, ...], depth: int) -> tuple[Axis, Box | None]:
    """The axis of the tiles, and the box for one of them. A `patch` of one side is a run of rows."""
    m = stage.axes[1]
    sides = stage.images if len(patch) > 1 else (m.extent,)
    pixel = [Axis(f"side{number}", side) for number, side in enumerate(sides)]
    load = Substitution({m: dims.flatten([axis.dim for axis in pixel], sides)})(stage.a)
    tile, corner = _tile_corner(sides, patch)
    if not (box := box_of(stage, load, dict(zip(pixel, patch)) | {stage.k: depth})):
        return tile, None
    return tile, box._replace(corner=tuple(dims.substitute(x, dict(zip(pixel, corner))) for x in box.corner))


def _tile_corner(sides: Shape, patch: tuple[int, ...]) -> tuple[Axis, Shape]:
    counts = [dims.ceildiv(side, length) for side, length in zip(sides, patch)]
    tile = Axis("tile", dims.product(counts))
    return tile, tuple(place * length for place, length in zip(dims.unflatten(tile.dim, counts), patch))


class _Problem(NamedTuple):
    """`sides` are those that boxes of activations have, if there can be any."""

    batch: int
    m: int
    n: int
    taps: int
    k: int
    itemsize: int
    sides: tuple[int, ...]

    def tiles(self, rows: int, columns: int) -> int:
        return self.batch * _patch(self.sides or (self.m,), rows)[0] * -(-self.n // columns)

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

    With `blocks`, that many take the tiles in turn. With a `patch`, the copy engine fetches the activations, and
    a tile's rows are a patch of pixels with those sides.
    """

    m: int
    n: int
    k: int
    parts: int
    warps: int
    a_stages: int
    b_stages: int
    blocks: int = 0
    patch: tuple[int, ...] = ()

    @staticmethod
    def suits(stage: Contraction, gpu: Hardware) -> bool:
        """A recipe's weights may come from the kernel before it, so it could not load them early."""
        has_weights = (
            is_static(stage.b, [stage.axes[0], stage.axes[2], stage.tap, stage.k])
            and not stage.writes[0].static
        )
        is_copied = _run(stage.a, stage.k) and stage.tap.extent * stage.k.extent * stage.axes[2].extent != 0
        return gpu.capability == 90 and stage.a.dtype in (F16, BF16, I8) and has_weights and bool(is_copied)

    @classmethod
    def candidates(cls, stage: Contraction, gpu: Hardware, sizes: Sizes, wide: bool) -> list[Streamed]:
        extents = dims.resolve_shape([axis.extent for axis in (*stage.axes, stage.tap, stage.k)], sizes)
        batch, m, n, taps, k = (max(extent, 1) for extent in extents)
        problem = _Problem(batch, m, n, taps, k, stage.a.dtype.itemsize, ())
        for sides in () if os.environ.get("NOBOX") else ((m,), dims.resolve_shape(stage.images, sizes)):
            if all(sides) and sides and _activations(stage, _patch(sides, 16)[1], 16)[1]:
                problem = problem._replace(sides=sides)
                break
        return [each._boxed(stage, problem) for each in cls._tilings(stage, problem, gpu, 3 if wide else 1)]

    def _boxed(self, stage: Contraction, problem: _Problem) -> Streamed:
        # If the rows are many, or may be, a run of them is as long as the tile.
        is_run = len(problem.sides) == 1 and not dims.at_most(stage.axes[1].extent, problem.m)
        patch = (self.m,) if is_run else _patch(problem.sides, self.m)[1]
        return boxed if (boxed := replace(self, patch=patch)).can_copy(stage) else self

    def can_copy(self, stage: Contraction) -> bool:
        return not self.patch or bool(_activations(stage, self.patch, self.k)[1])

    @classmethod
    def _tilings(cls, stage: Contraction, problem: _Problem, gpu: Hardware, more: int) -> list[Streamed]:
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
        across, along = dims.ceildiv(stage.axes[2].extent, self.n), dims.ceildiv(stage.k.extent, self.k)
        return [_tile_corner(*self._patches(stage))[0].extent, across, along]

    def _patches(self, stage: Contraction) -> tuple[Shape, tuple[int, ...]]:
        """The sides that the rows run over, and those of a tile."""
        return stage.images if len(self.patch) > 1 else (stage.axes[1].extent,), self.patch or (self.m,)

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

    @property
    def _widths(self) -> tuple[int, ...]:
        first = power_of_two(self.n + 1) // 2
        return (first, self.n - first)[: 1 + (self.n > first)]

    @staticmethod
    def _stored_at_once(stage: Contraction) -> int:
        """A thread stores 16 bytes at once. More would leave gaps between its neighbours' stores."""
        return 16 // max(store.buffer.dtype.itemsize for store in stage.stores if store.role == "result")

    def pairs(self, stage: Contraction) -> int:
        """For the packing of the weights."""
        return min(self._stored_at_once(stage) // 2, self._widths[-1] // 8) if self.m >= 64 else 1

    def _weights(self, stage: Contraction) -> tuple[Axis, list[Box]]:
        row, load = by_rows(stage, self.pairs(stage))
        lengths = ({row: width if row.extent != 1 else 1, stage.k: self.k} for width in self._widths)
        return row, [box for each in lengths if (box := box_of(stage, load, each))]

    def maps(self, stage: Contraction) -> tuple[TensorMap, ...]:
        boxes = [*self._weights(stage)[1], self.patch and _activations(stage, self.patch, self.k)[1]]
        return tuple(box.map for box in boxes if box)

    def _rows(self, stage: Contraction, hooks: Hooks) -> None:
        """The hook that gives m for each row of a tile. It is past the end for one that has no pixel."""
        (sides, patch), row = self._patches(stage), Axis("row", self.m)
        tile, corner = _tile_corner(sides, patch)
        # The first side is not wrapped, so that rows beyond the patch fall outside it.
        within = (row.dim // math.prod(patch[1:]), *dims.unflatten(row.dim % math.prod(patch[1:]), patch[1:]))
        pixel, scope = [a + b for a, b in zip(corner, within)], hooks.add("ROWS", [tile, row])
        m = scope.position(dims.flatten(pixel, sides))
        limits = [patch[0] - 1 - within[0], *(side - 1 - at for side, at in zip(sides[1:], pixel[1:]))]
        if inside := scope.holds(expr.undecided(limits)):
            m = f"tl.where({' & '.join(inside)}, {m}, {scope.position(stage.axes[1].extent)})"
        scope.hook.write(f"return {m}")

    def source(self, stage: Contraction, gpu: Hardware) -> Source:
        (batch, m, n), counts, keeps_weights = stage.axes, self._counts(stage), self._keeps_weights(stage)
        is_run = self._patches(stage)[1] == (self.m,)
        hooks = Hooks(stage, {m: self.m if is_run else None, n: self.n, stage.k: self.k})
        hooks.sizes(*(dims.maximum(count, 1) for count in counts[:2]), self._tiles(stage))
        self._rows(stage, hooks)
        (row, boxes), line = self._weights(stage), self.k * stage.a.dtype.itemsize
        for panel, (box, width) in enumerate(zip(boxes, self._widths, strict=True)):
            hooks.copy_box(f"COPY_B{panel}", [batch, row, stage.tap, stage.k], box, width, self.k)
        if self.patch:
            tile, found = _activations(stage, self.patch, self.k)
            assert found
            hooks.copy_box("COPY_A", [batch, tile, stage.tap, stage.k], found, self.m, self.k)
        else:
            hooks.copy("COPY_A", [batch, m, stage.tap, stage.k], stage.a)
        hooks.stores(
            [part_axis(self.parts), batch, m, n], self._loads_early, keeps_weights or not self.blocks
        )
        hooks.prefetches([part_axis(self.parts), batch, m, n])
        hooks.define("operands", stage.a.dtype)
        hooks.define("sums", stage.dtype)
        # The copying warps hand their registers to the others, so the block's share must be stated.
        together = 2 if self.warps == 4 else 1
        return hooks.source(
            "hopper.persistent" if self.blocks else "hopper.streamed",
            self.warps,
            1,
            2048 // (together * (self.warps + 4)) // 8 * 8 if self.blocks else None,
            **vars(self),
            boxed=bool(self.patch),
            widths=self._widths,
            pairs=self.pairs(stage),
            run=min(self._stored_at_once(stage), 8),
            steps=self._steps(stage),
            k_blocks=counts[2],
            a_run=_run(stage.a, stage.k),
            a_bytes=math.prod(self.patch) * line if self.patch else 0,
            b_bytes=(self.n if row.extent != 1 else len(boxes)) * line,
            loads_early=self._loads_early,
            keeps_weights=keeps_weights,
        )
