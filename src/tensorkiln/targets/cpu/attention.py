"""Attention by blocks, with the queries across the lanes.

Scores are held transposed, a row for each key. Then K and V are only ever broadcast from where they lie,
so they need no packing, and the softmax needs no reduction across lanes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from llvmlite import ir

from tensorkiln.ir import dims, expr
from tensorkiln.ir.dims import Axis, Dim, Sizes
from tensorkiln.ir.stage import Attention, result, stride
from tensorkiln.ir.types import F32
from tensorkiln.targets.cpu.emit import FLOAT, Int, Integer, V, Variable
from tensorkiln.targets.cpu.isa import Isa
from tensorkiln.targets.cpu.microkernel import Tile
from tensorkiln.targets.cpu.spelling import LlvmSpeller

_KEYS_IN_A_BLOCK = 96


@dataclass(frozen=True)
class Blocked:
    """A task is `vectors` * `lanes` queries of one head, with register tiles of `rows` keys."""

    rows: int
    vectors: int
    lanes: int

    @classmethod
    def candidates(cls, stage: Attention, isa: Isa, sizes: Sizes) -> Iterator[Blocked]:
        queries = dims.resolve(stage.axes[1].extent, sizes)

        def cost(tile: tuple[int, int]) -> float:
            return -(-queries // (tile[1] * isa.lanes)) * (tile[1] + 0.3)

        tiles = [tile for tile in isa.tiles if _KEYS_IN_A_BLOCK % tile[0] == 0 and tile[0] > 1]
        yield from (cls(rows, vectors, isa.lanes) for rows, vectors in sorted(tiles, key=cost)[:3])

    def _extents(self, stage: Attention) -> list[Dim]:
        return [stage.axes[0].extent, dims.ceildiv(stage.axes[1].extent, self.vectors * self.lanes)]

    def tasks(self, stage: Attention) -> Dim:
        return dims.product(self._extents(stage))

    def emit(self, stage: Attention, root: LlvmSpeller, task: Int) -> None:
        head, block = root.unflatten(task, self._extents(stage))
        _Task(self, stage, root.at({stage.axes[0]: head}), block * self.vectors).emit()


class _Task:
    def __init__(self, tactic: Blocked, stage: Attention, scope: LlvmSpeller, first_vector: Int) -> None:
        self.stage, self.scope, self.f, self.first_vector = stage, scope, scope.f, first_vector
        self.rows, self.vectors, self.lanes = tactic.rows, tactic.vectors, tactic.lanes
        self.columns, self.vector = self.vectors * self.lanes, ir.VectorType(FLOAT, self.lanes)
        self.depth, self.width = (dims.resolve(axis.extent) for axis in (stage.depth, stage.axes[2]))
        self.last_query = scope.position(stage.axes[1].extent) - 1
        # Tiles and transposes may run a little past the last row.
        spare = self.rows + self.lanes
        self.queries, self.scores, self.output = (
            self.f.stack(FLOAT, lines * self.columns)
            for lines in (self.depth + spare, _KEYS_IN_A_BLOCK, self.width + spare)
        )
        self.peaks, self.totals, self.decays = (self.f.stack(FLOAT, self.columns) for _ in range(3))

    def _cell(self, memory: V, row: Integer, vector: Integer) -> V:
        return self.f.address(memory, FLOAT, row * self.columns + vector * self.lanes)

    def _filled(self, number: float) -> V:
        return self.f.splat(FLOAT(number), self.lanes)

    def emit(self) -> None:
        f, keys = self.f, self.scope.position(self.stage.key.extent)
        self._transpose_queries()
        with f.loop(0, self.vectors) as v:
            f.store(self._filled(-math.inf), self._cell(self.peaks, 0, v))
            f.store(self._filled(0), self._cell(self.totals, 0, v))
            with f.loop(0, self.width + self.rows + self.lanes) as row:
                f.store(self._filled(0), self._cell(self.output, row, v))
        with f.loop(0, keys, _KEYS_IN_A_BLOCK) as first:
            count = (keys - first).min(_KEYS_IN_A_BLOCK)
            self._multiply_keys(first, count)
            with f.loop(0, self.vectors) as v:
                self._softmax(first, count, v)
            self._multiply_values(first, count)
        with f.loop(0, self.vectors) as v:
            self._finish(v, keys)

    def _transpose_queries(self) -> None:
        f, stage = self.f, self.stage
        square = f.stack(self.vector, self.lanes)
        with f.loop(0, self.vectors) as v, f.loop(0, -(-self.depth // self.lanes)) as part:
            with f.loop(0, self.lanes) as lane:
                query = ((self.first_vector + v) * self.lanes + lane).min(self.last_query)
                row = self.scope.at({stage.axes[1]: query}).tail(stage.depth, self.lanes, part)(stage.q)
                f.store(f.splat(row, self.lanes), f.address(square, self.vector, lane))
            rows = [f.load(f.address(square, self.vector, lane), self.vector) for lane in range(self.lanes)]
            for line, column in enumerate(f.transpose(rows)):
                f.store(column, self._cell(self.queries, part * self.lanes + line, v))

    def _rows_of(
        self, operand: expr.Expr, axis: Axis, row: Int, along: Axis, start: Integer
    ) -> tuple[list[V], Int]:
        """Pointers to a tile's rows of K or V, repeating the last, and the step between their elements."""
        offset, last = operand.indices[0], self.scope.position(axis.extent) - 1
        scopes = (self.scope.at({axis: (row + r).min(last), along: start}) for r in range(self.rows))
        return [scope.pointer(operand.data, offset) for scope in scopes], self.scope.position(
            stride(offset, along) or 0
        )

    def _multiply_keys(self, first: Int, count: Int) -> None:
        stage = self.stage
        with self.f.loop(0, count, self.rows) as row:
            tile = Tile(self.f, self.rows, self.vectors, self.lanes)
            tile.accumulate(
                *self._rows_of(stage.k, stage.key, first + row, stage.depth, 0), self.queries, self.depth
            )
            tile.store(self._cell(self.scores, row, 0))

    def _softmax(self, first: Int, count: Int, v: Int) -> None:
        """Turns one vector of queries' scores into weights relative to the highest score so far."""
        f, stage, apply = self.f, self.stage, self.scope.apply
        # The last task may have vectors with no query in them at all. They repeat the last that has.
        queries = self.scope.tail(
            stage.axes[1], self.lanes, (self.first_vector + v).min(self.last_query // self.lanes)
        )
        peak = Variable(f, old_peak := f.load(self._cell(self.peaks, 0, v), self.vector))
        with f.loop(0, count) as row:
            point = queries.at({stage.key: first + row})
            point.known[result(F32)] = f.load(self._cell(self.scores, row, v), self.vector)
            score = point(stage.score)
            f.store(score, self._cell(self.scores, row, v))
            # A NaN need not reach the peak, as it reaches the total.
            peak.set(f.select(f.b.fcmp_ordered(">", score, peak.get()), score, peak.get()))
        f.store(peak.get(), self._cell(self.peaks, 0, v))
        # While every score is -inf, subtracting the peak would make NaN of weights that are zero.
        shift = f.select(
            f.b.fcmp_ordered("==", peak.get(), self._filled(-math.inf)), self._filled(0), peak.get()
        )
        decay = apply("exp", F32, f.b.fsub(old_peak, shift))
        f.store(decay, self._cell(self.decays, 0, v))
        total = Variable(f, self._filled(0))
        with f.loop(0, count) as row:
            weight = apply("exp", F32, f.b.fsub(f.load(self._cell(self.scores, row, v), self.vector), shift))
            f.store(weight, self._cell(self.scores, row, v))
            total.set(f.b.fadd(total.get(), weight))
        earlier = f.load(self._cell(self.totals, 0, v), self.vector)
        f.store(f.intrinsic("fma", earlier, decay, total.get()), self._cell(self.totals, 0, v))

    def _multiply_values(self, first: Int, count: Int) -> None:
        f, stage = self.f, self.stage
        with f.loop(0, self.width, self.rows) as row:
            tile = Tile(f, self.rows, self.vectors, self.lanes)
            decays = [f.load(self._cell(self.decays, 0, v), self.vector) for v in range(self.vectors)]
            tile.add(self._cell(self.output, row, 0), decays)
            tile.accumulate(*self._rows_of(stage.v, stage.axes[2], row, stage.key, first), self.scores, count)
            tile.store(self._cell(self.output, row, 0))

    def _finish(self, v: Int, keys: Int) -> None:
        f, stage, (_, m, e) = self.f, self.stage, self.stage.axes
        total, top = f.load(self._cell(self.totals, 0, v), self.vector), (self.first_vector + v) * self.lanes
        kept = f.b.fcmp_ordered(">", total, self._filled(0)) if stage.zero_nan else keys.compare(">", 0)
        scale, square = f.b.fdiv(self._filled(1), total), f.stack(self.vector, self.lanes)
        with f.loop(0, -(-self.width // self.lanes)) as part:
            sums = (
                f.load(self._cell(self.output, part * self.lanes + i, v), self.vector)
                for i in range(self.lanes)
            )
            rows = f.transpose([f.select(kept, f.b.fmul(row, scale), self._filled(0)) for row in sums])
            for lane, row in enumerate(rows):
                f.store(row, f.address(square, self.vector, lane))
            with f.loop(top, (top + self.lanes).min(self.last_query + 1)) as query:
                point = self.scope.at({m: query}).tail(e, self.lanes, part)
                point.known[result(F32)] = f.load(f.address(square, self.vector, query - top), self.vector)
                for store in stage.stores:
                    point.store(store)
