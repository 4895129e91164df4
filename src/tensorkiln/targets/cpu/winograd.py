"""3x3 convolutions by Winograd's minimal filtering: a patch of the result is A (G w G' * B x B') A'.

A patch of 4x4 takes 36 multiplications for each pair of channels instead of 144, and one of 2x2 takes 16 for 36.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from llvmlite import ir
from numpy.polynomial import polynomial

from tensorkiln.ir import dims, expr
from tensorkiln.ir.dims import Axis, Dim, Sizes
from tensorkiln.ir.expr import Expr, Substitution
from tensorkiln.ir.stage import Contraction, Loops, Store
from tensorkiln.ir.types import F32, F64, Array
from tensorkiln.targets.base import is_static, temporary
from tensorkiln.targets.cpu import panels, workspace
from tensorkiln.targets.cpu.emit import FLOAT, POINTER, Int, Integer, V
from tensorkiln.targets.cpu.isa import Isa
from tensorkiln.targets.cpu.microkernel import Tile
from tensorkiln.targets.cpu.spelling import LlvmSpeller

#: By the side of a patch: where the polynomials are evaluated, beside infinity. Points that are nearly each
#: other's reciprocals lose fewer bits than 1 and 2 do.
_POINTS = {4: (0, 0.625, -0.625, 1.5, -1.5), 2: (0, 1, -1)}
#: With fewer patches, the time goes into fetching the larger weights. With fewer channels, into the transforms.
_FEWEST_PATCHES, _FEWEST_CHANNELS = 32, 16
#: A block of patches should fit this many words of the second-level cache, yet be worth a pass over the weights.
_CACHED_WORDS, _SHORTEST_BLOCK = 2**16, 56


def _matrices(side: int) -> tuple[Array, Array, Array]:
    """A, G and B."""
    points = np.array(_POINTS[side], F64)
    others = [np.delete(points, number) for number in range(len(points))]

    def powers(count: int) -> Array:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    gaps = [*(np.prod(point - rest) for point, rest in zip(points, others)), 1]
    basis = [
        *(np.append(polynomial.polyfromroots(rest), 0) for rest in others),
        polynomial.polyfromroots(points),
    ]
    return powers(side).T, powers(3) / np.array(gaps)[:, None], np.array(basis)


def _times(matrix: Array, vector: Sequence[Expr]) -> list[Expr]:
    found = []
    for row in matrix.tolist():
        (factor, total), *rest = sorted(
            (pair for pair in zip(row, vector) if pair[0]), key=lambda p: p[0] != 1
        )
        total = total if factor == 1 else total * factor
        for factor, x in rest:
            total = x.apply("fma", factor, total)
        found.append(total)
    return found


def _channels(stage: Contraction) -> int:
    """A row of the window may have been made one run of k."""
    return dims.resolve(stage.tap.extent * stage.k.extent) // 9


@dataclass(frozen=True)
class Winograd:
    """A task is `tiles` register tiles of `rows` patches by `vectors`, against one panel of transformed weights.
    Its thread keeps the transformed patches for the next panel."""

    side: int
    rows: int
    vectors: int
    lanes: int
    tiles: int

    @classmethod
    def candidates(
        cls, stage: Contraction, isa: Isa, sizes: Sizes, wide: bool, threads: int
    ) -> Iterator[Winograd]:
        batch, _, n = stage.axes
        if not stage.is_3x3 or stage.dtype != F32 or not is_static(stage.b, [batch, n, stage.tap, stage.k]):
            return
        width, channels, found = dims.resolve(n.extent), _channels(stage), []
        for side in _POINTS if min(width, channels) >= _FEWEST_CHANNELS else ():
            patches = dims.resolve(dims.product(cls._grid(stage, side)), sizes)
            rows, vectors = panels.ranked([t for t in isa.tiles if t[0] > 1], patches, width, isa.lanes)[0][1]
            words = (side + 2) ** 2 * (channels + vectors * isa.lanes + 16)
            tallest = (
                min(max(_CACHED_WORDS // words, _SHORTEST_BLOCK), workspace.CAPACITY // words - 1) // rows
            )
            if patches >= _FEWEST_PATCHES and tallest:
                across = dims.resolve(batch.extent) * -(-width // (vectors * isa.lanes))
                tiles = panels.even_share(-(-patches // rows), tallest, across, threads)
                found.append(cls(side, rows, vectors, isa.lanes, tiles))
        yield from found[: 2 if wide else 1]

    @staticmethod
    def _grid(stage: Contraction, side: int) -> list[Dim]:
        count, height, width = stage.images
        return [count, dims.ceildiv(height, side), dims.ceildiv(width, side)]

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    def pack(self, stage: Contraction) -> tuple[list[Loops], Contraction]:
        """`b` becomes [batch, panel, place in the patch, channel, column]."""
        packing, packed = panels.pack(replace(stage, a=stage.a.cast(F32), b=stage.b.cast(F32)), self.columns)
        outer = Axis("panel", stage.axes[0].extent * dims.ceildiv(stage.axes[2].extent, self.columns))
        cell, (_, g, _) = Axis("cell", _channels(stage) * self.columns), _matrices(self.side)

        def offset(place: int, places: int) -> Dim:
            return (outer.dim * places + place) * cell.extent + cell.dim

        w = [expr.load(packed.b.data, offset(tap, 9)).cast(F64) for tap in range(9)]
        half = [_times(g, w[start : start + 3]) for start in (0, 3, 6)]
        by_column = [_times(g, column) for column in zip(*half)]
        values = [value.cast(F32) for row in zip(*by_column) for value in row]
        buffer = temporary(packing, F32, outer.extent * len(values) * cell.extent, static=True)
        stores = tuple(Store(buffer, offset(place, len(values)), x) for place, x in enumerate(values))
        return [packing, Loops((outer, cell), stores)], replace(stage, b=expr.load(buffer, 0))

    def _extents(self, stage: Contraction) -> list[Dim]:
        blocks = dims.ceildiv(dims.product(self._grid(stage, self.side)), self.rows * self.tiles)
        return [stage.axes[0].extent, blocks, dims.ceildiv(stage.axes[2].extent, self.columns)]

    def tasks(self, stage: Contraction) -> Dim:
        return dims.product(self._extents(stage))

    def emit(self, stage: Contraction, root: LlvmSpeller, task: Int) -> None:
        f, extents = root.f, self._extents(stage)
        item, block, panel = root.unflatten(task, extents)
        emitter = _Task(self, stage, root.at({stage.axes[0]: item}), self._grid(stage, self.side), block)
        with (
            f.b.if_then(workspace.claim(root, task // root.position(extents[2]))),
            f.loop(0, emitter.count) as patch,
        ):
            emitter.transform_input(patch)
        emitter.multiply(item * root.position(extents[2]) + panel)
        with f.loop(0, emitter.count) as patch:
            emitter.transform_output(patch, panel)


class _Task:
    def __init__(
        self, tactic: Winograd, stage: Contraction, scope: LlvmSpeller, grid: Sequence[Dim], block: Int
    ) -> None:
        self.tactic, self.stage, self.scope, self.f, self.grid = tactic, stage, scope, scope.f, grid
        self.channels, self.span, self.height = _channels(stage), tactic.side + 2, tactic.rows * tactic.tiles
        self.first, self.vector = block * self.height, ir.VectorType(FLOAT, tactic.lanes)
        self.count = (scope.position(dims.product(grid)) - self.first).min(self.height)
        self.pixel = [Axis(name, extent) for name, extent in zip(("image", "y", "x"), stage.images)]
        self.at_pixel = {stage.axes[1]: dims.flatten([axis.dim for axis in self.pixel], stage.images)}

    def _input(self, place: Integer, patch: Integer, channel: Integer = 0) -> V:
        """Places are a line further apart than they need be, which spreads them over the cache's sets."""
        offset = place * (self.height * self.channels + 16) + patch * self.channels + channel
        return self.f.address(workspace.start(self.scope), FLOAT, offset)

    def _sums(self, place: Integer, patch: Integer, column: Integer = 0) -> V:
        columns = self.tactic.columns
        offset = place * (self.height * columns + 16) + patch * columns + column
        return self.f.address(self._input(self.span**2, 0), FLOAT, offset)

    def _both_ways(
        self, matrix: Array, read: Callable[[Integer], V], write: Callable[[Integer, V], None]
    ) -> None:
        """matrix x matrix', for a square x of vectors. Its elements and the result's are numbered row by row."""
        f, span, size = self.f, self.span, len(matrix)
        args, half = [expr.arg(number, F32) for number in range(span)], f.stack(self.vector, size * span)

        def times(values: Sequence[V]) -> list[V]:
            return list(map(LlvmSpeller(f, {}, {}, dict(zip(args, values))), _times(matrix, args)))

        with f.loop(0, span) as column:
            for row, value in enumerate(times([read(column + row * span) for row in range(span)])):
                f.store(value, f.address(half, self.vector, column + row * span))
        with f.loop(0, size) as line:
            values = [f.load(f.address(half, self.vector, line * span + n), self.vector) for n in range(span)]
            for number, value in enumerate(times(values)):
                write(line * size + number, value)

    def transform_input(self, patch: Int) -> None:
        starts = self._pixels(patch)
        for point in self.scope.vectors(Axis("channel", self.channels), self.tactic.lanes):
            self._transform_vector(patch, starts, point)

    def _transform_vector(self, patch: Int, starts: V, point: LlvmSpeller) -> None:
        f, source = self.f, self.stage.a.data
        load = expr.load(source, Axis("channel", self.channels).dim).cast(F32)

        def read(place: Integer) -> V:
            start = f.load(f.address(starts, POINTER, place), POINTER)
            return LlvmSpeller(f, {source: start}, point.points, lanes=point.lanes)(load)

        def write(place: Integer, value: V) -> None:
            f.store(value, self._input(place, patch, point.block * self.tactic.lanes), point.mask)

        self._both_ways(_matrices(self.tactic.side)[2], read, write)

    def _pixels(self, patch: Int) -> V:
        """A table of where the channels of each pixel under a patch start. Those outside the image are zeros."""
        f, stage, span, side = self.f, self.stage, self.span, self.tactic.side
        window = Axis("down", 3), Axis("across", 3)
        step = (window[0].dim * 3 + window[1].dim) * self.channels
        taps = dict(zip((stage.tap, stage.k), dims.unflatten(step, [stage.tap.extent, stage.k.extent])))
        offset, *guards = Substitution(self.at_pixel | taps)(stage.a).indices
        image, *corner = self.scope.unflatten(self.first + patch, self.grid)
        starts = f.stack(POINTER, span * span)
        with f.loop(0, span) as down, f.loop(0, span) as across:
            # Each is found as a tap of the nearest pixel of the result.
            points, in_reach = {self.pixel[0]: image}, []
            for axis, tap, start, within in zip(self.pixel[1:], window, corner, (down, across)):
                points[axis] = (start * side + within).min(self.scope.position(axis.extent) - 1)
                points[tap] = start * side + within - points[axis]
                in_reach.append(points[tap].compare("<", 3))
            point = self.scope.at(points)
            start = f.select(
                f.both(*in_reach, point.holds(guards)),
                point.pointer(stage.a.data, offset),
                f.zeros(4 * self.channels),
            )
            f.store(start, f.address(starts, POINTER, down * span + across))
        return starts

    def multiply(self, number: Int) -> None:
        """`number` counts the panels of the whole batch."""
        f, tactic, places, words = self.f, self.tactic, self.span**2, self.channels * self.tactic.columns
        with f.loop(0, places) as place, f.loop(0, self.count, tactic.rows) as top:
            weights = f.address(
                self.scope.pointers[self.stage.b.data], FLOAT, (number * places + place) * words
            )
            upcoming, turn = f.address(weights, FLOAT, words), top // tactic.rows * self.channels
            tile = Tile(f, tactic.rows, tactic.vectors, tactic.lanes)
            # Rows past the end repeat the last one, and their sums are never used.
            rows = [self._input(place, (top + r).min(self.count - 1)) for r in range(tactic.rows)]
            also = panels.prefetcher(f, upcoming, 4 * tactic.columns, tactic.tiles, turn)
            tile.accumulate(rows, 1, weights, self.channels, also)
            tile.store(self._sums(place, top))

    def transform_output(self, patch: Int, panel: Int) -> None:
        f, tactic, side = self.f, self.tactic, self.tactic.side
        pixels = f.stack(FLOAT, side * side * tactic.columns)
        with f.loop(0, tactic.columns, tactic.lanes) as column:
            self._both_ways(
                _matrices(side)[0],
                lambda place: f.load(self._sums(place, patch, column), self.vector),
                lambda place, y: f.store(y, f.address(pixels, FLOAT, place * tactic.columns + column)),
            )
        image, *corner = self.scope.unflatten(self.first + patch, self.grid)
        top, left = (start * side for start in corner)
        height, width = (self.scope.position(axis.extent) for axis in self.pixel[1:])
        stage = self.stage.substituted(Substitution(self.at_pixel))
        with f.loop(top, (top + side).min(height)) as y, f.loop(left, (left + side).min(width)) as x:
            sums = f.address(pixels, FLOAT, ((y - top) * side + x - left) * tactic.columns)
            point = self.scope.at(dict(zip(self.pixel, (image, y, x))))
            panels.finish(stage, point, panel, tactic.vectors, tactic.lanes, sums)
