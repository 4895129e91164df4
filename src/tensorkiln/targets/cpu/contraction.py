"""Matrix products and convolutions: register tiles over packed weights, reading activations in place."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tensorkiln.ir import dims
from tensorkiln.ir.dims import Axis, Dim, Sizes
from tensorkiln.ir.expr import Substitution
from tensorkiln.ir.stage import Contraction, Loops, result, stride
from tensorkiln.targets.base import guarded, tabulate
from tensorkiln.targets.cpu.dots import Dot
from tensorkiln.targets.cpu.emit import FLOAT, Int, V
from tensorkiln.targets.cpu.isa import Isa
from tensorkiln.targets.cpu.microkernel import Tile
from tensorkiln.targets.cpu.panels import (
    FEW_THREADS,
    enough_blocks,
    finish,
    pack,
    per_word,
    prefetcher,
    ranked,
)
from tensorkiln.targets.cpu.spelling import LlvmSpeller

#: The most rows whose sums a task keeps on its stack.
_TALLEST_BLOCK = 256
#: Enough tasks that threads which finish early have something to take.
_ENOUGH_TASKS = 48
#: With fewer rows, it is better that each thread reads only half of the weights.
_FEWEST_HALVED = 96
#: With so few lines of weights, storing the sums for the epilogue is much of the time. It is written out for
#: each of them instead, if the stage has few enough nodes.
_BRIEF, _SHORT_EPILOGUE = 56, 48


def in_whole_words(stage: Contraction) -> tuple[list[Loops], Contraction]:
    """If the rows of `a` are not runs of whole words, a copy in which they are, and the stage that reads it."""
    size, old = per_word(stage), stage.k
    if size == 1 or (dims.mod(old.extent, size) == 0 and stride(stage.a.indices[0], old) == 1):
        return [], stage
    k = Axis(old.name, dims.ceildiv(old.extent, size) * size)
    a, b = (guarded(Substitution({old: k.dim})(x), old.extent - 1 - k.dim) for x in (stage.a, stage.b))
    copy, load = tabulate(stage, a, [*stage.axes[:2], stage.tap, k])
    return [copy], replace(stage, k=k, a=load, b=b, is_3x3=False)


@dataclass(frozen=True)
class Tiled:
    """A task is `tiles` register tiles of `rows` by `vectors`, all against one panel of packed weights.

    It works through the panel in slabs of about `depth` lines, which stay in cache for all of its tiles
    while the next slab is prefetched. Tasks go through a `band` of so many blocks of rows, panel by panel, before
    the next band. A line holds a word for each column, which for narrow types is several steps along k.
    A `brief` product is one slab, and its sums go to the epilogue in their registers.
    """

    rows: int
    vectors: int
    lanes: int
    tiles: int
    depth: int
    band: int
    dot: Dot
    brief: bool = False

    @classmethod
    def candidates(
        cls, stage: Contraction, isa: Isa, dot: Dot, sizes: Sizes, wide: bool, threads: int
    ) -> Iterator[Tiled]:
        batch, m, n, taps, k = (
            max(dims.resolve(axis.extent, sizes), 1) for axis in (*stage.axes, stage.tap, stage.k)
        )
        k = -(-k // per_word(stage))
        # A tile of one row would be very slow if more came than it was tuned for.
        has_few_rows = dims.at_most(stage.axes[1].extent, 2)
        costs = ranked((tile for tile in isa.tiles if tile[0] > 1 or has_few_rows), m, n, isa.lanes)
        lines = stage.tap.extent * stage.k.extent // per_word(stage)
        is_brief = isinstance(lines, int) and lines <= _BRIEF and len(stage.untapped.nodes) <= _SHORT_EPILOGUE
        likely = [pair for pair in costs if pair[0] <= 1.1 * costs[0][0]][:3]
        for _, (rows, vectors) in costs[:5] if wide else likely:
            # One row takes as long as its weights take to arrive, which is least if every thread fetches some.
            while (
                rows == 1 and vectors > 2 and threads > max(batch * n // (vectors * isa.lanes), FEW_THREADS)
            ):
                vectors //= 2
            panels, row_tiles = batch * -(-n // (vectors * isa.lanes)), -(-m // rows)
            # Rows are shared out evenly, in blocks whose activations fit the second-level cache.
            tallest = min(_TALLEST_BLOCK, max(2**17 // k, 128)) // rows
            blocks = max(-(-row_tiles // tallest), min(-(-_ENOUGH_TASKS // panels), row_tiles // 4))
            # In two bands, each of two threads has the rows that it had in the step before.
            halves = 2 if m >= _FEWEST_HALVED else 1
            blocks = enough_blocks(row_tiles, blocks + -blocks % halves, panels, threads, halves)
            bands = [blocks // halves, 1] if taps * n > m else [1, blocks // halves]
            for band in dict.fromkeys([*bands, blocks] if wide else bands[:1]):
                yield cls(rows, vectors, isa.lanes, -(-row_tiles // blocks), 768, band, dot, is_brief)

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    def pack(self, stage: Contraction) -> tuple[list[Loops], Contraction]:
        packing, product = pack(stage, self.columns)
        return [packing], product

    def _extents(self, stage: Contraction) -> list[Dim]:
        batch, m, n = (axis.extent for axis in stage.axes)
        bands = dims.ceildiv(m, self.rows * self.tiles * self.band)
        return [batch, bands, dims.ceildiv(n, self.columns), self.band]

    def tasks(self, stage: Contraction) -> Dim:
        return dims.product(self._extents(stage))

    def _slabs(self, stage: Contraction) -> tuple[int, Dim, int]:
        """A slab is some whole taps or a piece of one: (taps in a slab, pieces in a tap, lines in a piece)."""
        k = stage.k.extent // per_word(stage)
        if not isinstance(k, int):
            return 1, dims.maximum(dims.ceildiv(k, self.depth), 1), self.depth
        pieces = max(-(-k // self.depth), 1)
        return max(self.depth // max(k, 1), 1), pieces, -(-k // pieces)

    def emit(self, stage: Contraction, root: LlvmSpeller, task: Int) -> None:
        f, (batch, m, n) = root.f, stage.axes
        item, band, panel, block = root.unflatten(task, self._extents(stage))
        scope = root.at({batch: item})
        height, taps, k = map(scope.position, (m.extent, stage.tap.extent, stage.k.extent // per_word(stage)))
        top = (band * self.band + block) * (self.rows * self.tiles)
        bottom = (top + self.rows * self.tiles).min(height)
        panel_number = item * scope.position(dims.ceildiv(n.extent, self.columns)) + panel
        weights = f.address(scope.pointers[stage.b.data], FLOAT, panel_number * taps * k * self.columns)
        sums = f.stack(FLOAT, self.tiles * self.rows * self.columns)

        slab_taps, pieces, lines = self._slabs(stage)
        slabs = [dims.ceildiv(stage.tap.extent, slab_taps), pieces]
        last_slab = scope.position(dims.product(slabs) - 1)
        with f.loop(0, last_slab + 1) as slab:
            group, piece = scope.unflatten(slab, slabs)
            first_tap, first_k = group * slab_taps, piece * lines
            tap_count, count = (taps - first_tap).min(slab_taps), (k - first_k).min(lines)
            start = f.address(weights, FLOAT, (first_tap * k + first_k) * self.columns)
            upcoming = f.address(start, FLOAT, tap_count * count * self.columns)

            with f.loop(top, bottom, self.rows) as row:
                stored = f.address(sums, FLOAT, (row - top) * self.columns)
                tile = Tile(f, self.rows, self.vectors, self.lanes, self.dot)
                with f.loop(0, tap_count) as tap:
                    here = scope.at({stage.tap: first_tap + tap, stage.k: first_k * per_word(stage)})
                    # Rows past the end repeat the last one, and their sums are never used.
                    points = [here.at({m: (row + r).min(height - 1)}) for r in range(self.rows)]
                    turn = ((row - top) // self.rows * tap_count + tap) * count
                    with self._rows(stage, points, lines) as rows:
                        tile.accumulate(
                            rows,
                            scope.position(stride(stage.a.indices[0], stage.k) or 0),
                            f.address(start, FLOAT, tap * count * self.columns),
                            count,
                            prefetcher(f, upcoming, 4 * self.columns, self.tiles, turn),
                        )
                if self.brief:
                    self._finish_in_registers(stage, scope, tile, row, panel)
                else:
                    # Each slab is summed from zero, which keeps the rounding error of a long k small.
                    with f.b.if_then(slab.compare(">", 0)):
                        tile.add(stored)
                    tile.store(stored)
                    with (
                        f.b.if_then(slab.compare("==", last_slab)),
                        f.loop(row, (row + self.rows).min(bottom)) as r,
                    ):
                        line = f.address(sums, FLOAT, (r - top) * self.columns)
                        finish(stage, scope.at({m: r}), panel, self.vectors, self.lanes, line)

    def _finish_in_registers(
        self, stage: Contraction, scope: LlvmSpeller, tile: Tile, row: Int, panel: Int
    ) -> None:
        f, (_, m, n) = scope.f, stage.axes
        last = scope.position(m.extent) - 1
        for number in range(self.vectors):
            block = panel * self.vectors + number
            with f.b.if_then((block * self.lanes).compare("<", scope.position(n.extent)), likely=True):
                column = scope.tail(n, self.lanes, block)
                for r, sums in enumerate(tile.sums):
                    point = column.at({m: (row + r).min(last)})
                    point.known[result(stage.dtype)] = sums[number].get()
                    for store in stage.stores:
                        point.store(store)

    @staticmethod
    @contextmanager
    def _rows(stage: Contraction, points: Sequence[LlvmSpeller], lines: int) -> Iterator[list[V]]:
        """Where the rows of `a` start. One in a convolution's padding is zeros; if all are, nothing runs."""
        f, (offset, *guards) = points[0].f, stage.a.indices
        rows = [point.pointer(stage.a.data, offset) for point in points]
        if not guards:
            yield rows
            return
        valid = [point.holds(guards) for point in points]
        with f.b.if_then(functools.reduce(f.b.or_, valid)):
            yield [f.select(inside, row, f.zeros(4 * lines)) for inside, row in zip(valid, rows)]
