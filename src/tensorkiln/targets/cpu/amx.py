"""Products and convolutions of bfloat16 or bytes on AMX, with the sums in two by two tiles.

A tile is loaded from evenly spaced rows, and a step takes 16 words of each. Activations that lie so are read in
place. Others are gathered into the thread's workspace, with the taps end to end and zeros up to a whole step.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from llvmlite import ir

from tensorkiln.ir import dims
from tensorkiln.ir.dims import Axis, Dim, Sizes
from tensorkiln.ir.expr import Substitution
from tensorkiln.ir.stage import Contraction, Loops, stride
from tensorkiln.targets.base import guarded
from tensorkiln.targets.cpu import panels, tiles, workspace
from tensorkiln.targets.cpu.dots import Dot
from tensorkiln.targets.cpu.emit import FLOAT, I8, I32, Int, Integer, V
from tensorkiln.targets.cpu.isa import Isa
from tensorkiln.targets.cpu.spelling import LlvmSpeller
from tensorkiln.targets.cpu.tiles import SIDE

#: The rows of a strip and the columns of a panel.
_SPAN = 2 * SIDE
#: Tiles 0 to 3 hold the sums. These are the first of two for the activations, and of two for the weights.
_A, _B = 4, 6
#: With fewer rows, vectors keep up with the weights as they arrive.
_FEWEST_ROWS = 4
#: A band should fit this many words of the second-level cache.
_CACHED_WORDS = 2**17
#: The workspace starts with a byte for each strip of a band, which says whether it has been gathered.
_TALLEST_BAND = 64
_ROOM = workspace.CAPACITY - _TALLEST_BAND // 4


def _words(stage: Contraction) -> Dim:
    """In all the taps of a row."""
    return stage.tap.extent * (stage.k.extent // panels.per_word(stage))


def _steps(stage: Contraction) -> Dim:
    return dims.ceildiv(_words(stage), SIDE)


def _pitch(stage: Contraction) -> int:
    """The words in a gathered row. An odd number of lines spreads the rows over the cache's sets."""
    return SIDE * (dims.bounds(_steps(stage))[1] | 1)


def _lies_in_tiles(stage: Contraction) -> bool:
    offset, *guards = stage.a.indices
    is_one_run = stage.tap.extent == 1 or stride(offset, stage.tap) == stage.k.extent
    is_even = stride(offset, stage.axes[1]) is not None
    return is_one_run and is_even and not guards and dims.mod(_words(stage), SIDE) == 0


@dataclass(frozen=True)
class Amx:
    """A task is a strip of 32 rows against `width` panels of 32 columns, so its sums stay in the first-level
    cache. Tasks go down a `band` of so many strips before they take the next columns."""

    band: int
    width: int
    in_place: bool
    dot: Dot

    @classmethod
    def candidates(
        cls, stage: Contraction, isa: Isa, dot: Dot, sizes: Sizes, wide: bool, threads: int
    ) -> Iterator[Amx]:
        batch, m, n = (max(dims.resolve(axis.extent, sizes), 1) for axis in stage.axes)
        strip_words, strips = _SPAN * _pitch(stage), -(-m // _SPAN)
        if not isa.amx or dot not in tiles.PRODUCTS or m < _FEWEST_ROWS or strip_words > _ROOM:
            return
        tallest = min(max(_CACHED_WORDS // strip_words, 2), _ROOM // strip_words, _TALLEST_BAND)
        # A thread fetches least if its share of the result is square. In one band, no weight is fetched twice.
        square = min(round(math.sqrt(threads * m / (batch * n))), threads)
        counts = (max(count, -(-strips // tallest)) for count in (square, 1, strips))
        bands = list(dict.fromkeys(-(-strips // count) for count in counts))
        # Two panels of bytes fill a cache line of the result, which two threads would otherwise share.
        is_ample = batch * strips * (n // (2 * _SPAN)) >= 3 * threads
        widths = [1] if n <= _SPAN else [2, 1] if is_ample else [1, 2]
        in_place = _lies_in_tiles(stage)
        for width in widths:
            for band in bands if wide or width == widths[0] else bands[:1]:
                yield cls(band, width, in_place, dot)
        if in_place and wide:
            yield cls(bands[0], widths[0], False, dot)

    def pack(self, stage: Contraction) -> tuple[list[Loops], Contraction]:
        """Each panel is filled with zeros up to a whole step."""
        if dims.mod(_words(stage), SIDE) == 0:
            packing, product = panels.pack(stage, _SPAN)
            return [packing], product
        tap, k, run = stage.tap, stage.k, Axis("run", _steps(stage) * SIDE * panels.per_word(stage))
        apart = Substitution(dict(zip((tap, k), dims.unflatten(run.dim, [tap.extent, k.extent]))))
        b = guarded(apart(stage.b), tap.extent * k.extent - 1 - run.dim)
        packing, product = panels.pack(replace(stage, tap=Axis(tap.name, 1), k=run, b=b), _SPAN)
        return [packing], replace(stage, b=Substitution({run: tap.dim * k.extent + k.dim})(product.b))

    def _extents(self, stage: Contraction) -> list[Dim]:
        batch, m, n = (axis.extent for axis in stage.axes)
        return [batch, dims.ceildiv(m, _SPAN * self.band), dims.ceildiv(n, _SPAN * self.width), self.band]

    def tasks(self, stage: Contraction) -> Dim:
        return dims.product(self._extents(stage))

    def emit(self, stage: Contraction, root: LlvmSpeller, task: Int) -> None:
        extents = self._extents(stage)
        item, band, group, strip = root.unflatten(task, extents)
        emitter = _Task(self, stage, root.at({stage.axes[0]: item}), band, strip)
        with root.f.b.if_then(emitter.count.compare(">", 0), likely=True):
            rows = emitter.rows(item * root.position(extents[1]) + band)
            emitter.multiply(rows, item, group)
            emitter.finish(group)


@dataclass(frozen=True)
class _Rows:
    """Where a strip's first row is, and the bytes to the next. Its two tiles start at the rows `firsts`."""

    start: V
    pitch: Integer
    firsts: list[Integer]


class _Task:
    def __init__(self, tactic: Amx, stage: Contraction, scope: LlvmSpeller, band: Int, strip: Int) -> None:
        self.tactic, self.stage, self.scope, self.f, self.strip = tactic, stage, scope, scope.f, strip
        self.top, self.height = (band * tactic.band + strip) * _SPAN, scope.position(stage.axes[1].extent)
        self.count, self.steps = (self.height - self.top).min(_SPAN), scope.position(_steps(stage))
        self.columns = tactic.width * _SPAN
        # A tile that is moved back may start before the strip does.
        self._stack = self.f.stack(FLOAT, (SIDE + _SPAN) * self.columns)

    def _sums(self, row: Integer, column: Integer = 0) -> V:
        return self.f.address(self._stack, FLOAT, (row + SIDE) * self.columns + column)

    def rows(self, number: Int) -> _Rows:
        """`number` counts the bands of the whole batch."""
        f, stage, m = self.f, self.stage, self.stage.axes[1]
        gathered = f.address(
            workspace.start(self.scope), FLOAT, self.strip * (_SPAN * _pitch(stage)) + _TALLEST_BAND // 4
        )
        if not self.tactic.in_place:
            self._gather_once(number, gathered)
            return _Rows(gathered, 4 * _pitch(stage), [0, SIDE])
        offset = stage.a.indices[0]
        start = self.scope.at({m: self.top, stage.tap: 0, stage.k: 0}).pointer(stage.a.data, offset)
        pitch = self.scope.position((stride(offset, m) or 0) * stage.a.dtype.itemsize)
        if not dims.at_most(SIDE, m.extent):
            with f.b.if_then(is_short := self.height.compare("<", SIDE)):
                self._gather_once(number, gathered)
            start = f.select(is_short, gathered, start)
            pitch = f.integer(f.select(is_short, f.integer(4 * _pitch(stage)).value, pitch.value))
        # A tile that would reach past the last row is moved back to end there, and repeats some sums.
        last = self.height.max(SIDE) - SIDE - self.top
        return _Rows(start, pitch, [last.min(0), last.min(SIDE)])

    def _gather_once(self, number: Int, gathered: V) -> None:
        """Strip by strip, so that a thread which takes one task from another does not gather a whole band."""
        f, marks = self.f, workspace.start(self.scope)
        with f.b.if_then(workspace.claim(self.scope, number)):
            f.store(ir.Constant(ir.VectorType(I8, _TALLEST_BAND), None), marks)
        mark = f.address(marks, I8, self.strip)
        with f.b.if_then(f.b.icmp_unsigned("==", f.load(mark, I8), I8(0))):
            f.store(I8(1), mark)
            # Rows past the end are left as they are. They reach only their own sums, which are never used.
            with f.loop(0, self.count) as row:
                self._gather(self.top + row, f.address(gathered, FLOAT, row * _pitch(self.stage)))

    def _gather(self, row: Int, line: V) -> None:
        f, stage, vector = self.f, self.stage, ir.VectorType(I32, SIDE)
        (offset, *guards), word = stage.a.indices, Axis("word", stage.k.extent // panels.per_word(stage))
        if dims.mod(_words(stage), SIDE) != 0:
            # What is left there might be a NaN, which a weight of zero would not cancel.
            f.store(ir.Constant(vector, None), f.address(line, vector, (self.steps - 1).max(0)))
        with f.loop(0, self.scope.position(stage.tap.extent)) as tap:
            here = self.scope.at({stage.axes[1]: row, stage.tap: tap, stage.k: 0})
            source, is_inside = here.pointer(stage.a.data, offset), here.holds(guards)
            run = f.address(line, FLOAT, tap * here.position(word.extent))
            for point in here.vectors(word, SIDE):
                address = f.address(source, vector, point.block)
                address = f.select(is_inside, address, f.zeros(4 * SIDE)) if guards else address
                f.store(f.load(address, vector, point.mask), f.address(run, vector, point.block), point.mask)

    def multiply(self, rows: _Rows, item: Int, group: Int) -> None:
        f, width = self.f, self.tactic.width
        count = self.scope.position(dims.ceildiv(self.stage.axes[2].extent, _SPAN))
        with f.loop(0, (count - group * width).min(width)) as panel:
            start = (item * count + group * width + panel) * self.steps * (SIDE * _SPAN)
            weights = f.address(self.scope.pointers[self.stage.b.data], FLOAT, start)
            with f.b.if_else(self.count.compare(">", SIDE), likely=True) as (whole, half):
                with whole:
                    self._sum(rows, weights, panel * _SPAN)
                with half:
                    self._sum(replace(rows, firsts=rows.firsts[:1]), weights, panel * _SPAN)

    def _sum(self, rows: _Rows, weights: V, column: Int) -> None:
        f, tactic = self.f, self.tactic
        cells = [(r, c) for r in range(len(rows.firsts)) for c in range(2)]
        starts = [f.address(rows.start, I8, first * rows.pitch) for first in rows.firsts]
        # The next task has the same weights if it goes down a band, and otherwise the same rows.
        goes_down = tactic.band > 1
        # The strips of a band share out the lines of the next task's weights. A lone one leaves them to the hardware.
        fetches = -(-2 * SIDE // tactic.band)
        upcoming = f.address(weights, FLOAT, self.steps * (SIDE * self.columns))
        prefetch = panels.prefetcher(
            f, upcoming, -(-4 * SIDE * _SPAN // fetches), tactic.band, self.strip * self.steps * fetches
        )
        for r, c in cells:
            tiles.zero(f, 2 * r + c)
        with f.loop(0, self.steps) as step:
            # Tiles are not renamed, so each is loaded as late as it can be, after its last reader has started.
            for r, c in cells:
                if c == 0:
                    tiles.load(f, _A + r, f.address(starts[r], FLOAT, step * SIDE), rows.pitch, goes_down)
                if r == 0:
                    lines = f.address(weights, FLOAT, step * (SIDE * _SPAN) + c * SIDE)
                    tiles.load(f, _B + c, lines, 4 * _SPAN, not goes_down)
                tiles.multiply_add(f, tactic.dot, 2 * r + c, _A + r, _B + c)
            for number in range(fetches if goes_down else 0):
                prefetch(step * fetches + number)
        for r, c in cells:
            tiles.store(f, 2 * r + c, self._sums(rows.firsts[r], column + c * SIDE), 4 * self.columns)

    def finish(self, group: Int) -> None:
        with self.f.loop(0, self.count) as row:
            point = self.scope.at({self.stage.axes[1]: self.top + row})
            panels.finish(self.stage, point, group, self.columns // SIDE, SIDE, self._sums(row))
