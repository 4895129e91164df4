"""Attention by blocks, with the queries across the lanes.

Scores are held transposed, a row for each key. Then K and V are only ever broadcast, and the softmax needs no
reduction across lanes. A thread copies a head's K and V once, as their rows usually lie far apart.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from llvmlite import ir

from tensorkiln.ir import dims, expr
from tensorkiln.ir.dims import Dim, Sizes
from tensorkiln.ir.narrow import BF16
from tensorkiln.ir.stage import Attention, result
from tensorkiln.ir.types import F32
from tensorkiln.targets import approximations
from tensorkiln.targets.cpu import workspace
from tensorkiln.targets.cpu.dots import Dot
from tensorkiln.targets.cpu.emit import FLOAT, Int, Integer, V, Variable
from tensorkiln.targets.cpu.isa import Isa
from tensorkiln.targets.cpu.microkernel import Tile
from tensorkiln.targets.cpu.spelling import LlvmSpeller

_KEYS_IN_A_BLOCK = 96


def _exp_of_negative(x: expr.Expr, rough: bool = False) -> expr.Expr:
    """Shorter than exp: it need not overflow, and what would be subnormal is zero."""
    return approximations.exp2_of_moderate((x * math.log2(math.e)).apply("max", -127.0), rough)


@dataclass(frozen=True)
class Blocked:
    """A task is `vectors` * `lanes` queries of one head, with register tiles of `rows` keys."""

    rows: int
    vectors: int
    lanes: int
    dot: Dot

    @classmethod
    def candidates(cls, stage: Attention, isa: Isa, sizes: Sizes) -> Iterator[Blocked]:
        queries = dims.resolve(stage.axes[1].extent, sizes)

        def cost(tile: tuple[int, int]) -> float:
            return -(-queries // (tile[1] * isa.lanes)) * (tile[1] + 0.3)

        tiles = [tile for tile in isa.tiles if _KEYS_IN_A_BLOCK % tile[0] == 0 and tile[0] > 1]
        dot: Dot = "bf16" if isa.bf16 and {stage.q.dtype, stage.k.dtype, stage.v.dtype} == {BF16} else "fma"
        yield from (cls(rows, vectors, isa.lanes, dot) for rows, vectors in sorted(tiles, key=cost)[:3])

    def _extents(self, stage: Attention) -> list[Dim]:
        return [stage.axes[0].extent, dims.ceildiv(stage.axes[1].extent, self.vectors * self.lanes)]

    def tasks(self, stage: Attention) -> Dim:
        return dims.product(self._extents(stage))

    def emit(self, stage: Attention, root: LlvmSpeller, task: Int) -> None:
        head, block = root.unflatten(task, self._extents(stage))
        _Task(self, stage, root.at({stage.axes[0]: head}), block * self.vectors).emit(
            workspace.claim(root, head)
        )


class _Task:
    def __init__(self, tactic: Blocked, stage: Attention, scope: LlvmSpeller, first_vector: Int) -> None:
        self.stage, self.scope, self.f, self.first_vector = stage, scope, scope.f, first_vector
        self.rows, self.vectors, self.lanes = tactic.rows, tactic.vectors, tactic.lanes
        self.columns, self.vector = self.vectors * self.lanes, ir.VectorType(FLOAT, self.lanes)
        self.depth, self.width = (dims.resolve(axis.extent) for axis in (stage.depth, stage.axes[2]))
        self.last_query = scope.position(stage.axes[1].extent) - 1
        # A word holds `per_word` steps of a sum: along the depth in Q and K, and along the keys in V and the weights.
        self.dot, self.per_word = tactic.dot, 2 if tactic.dot == "bf16" else 1
        self.lines = -(-self.depth // self.per_word)
        self.key_pitch, self.value_pitch = (words + -words % self.lanes for words in (self.lines, self.width))
        self.key_words = _KEYS_IN_A_BLOCK * self.key_pitch
        # Tiles and transposes may run a little past the last row.
        spare = self.rows + self.lanes
        self.block_words = (
            self.key_words + _KEYS_IN_A_BLOCK // self.per_word * self.value_pitch + 2 * self.lanes
        )
        self.queries, self.scores, self.output = (
            self.f.stack(FLOAT, lines * self.columns)
            for lines in (self.key_pitch, _KEYS_IN_A_BLOCK, self.width + spare)
        )
        self.peaks, self.totals, self.decays = (self.f.stack(FLOAT, self.columns) for _ in range(3))

    def _cell(self, memory: V, row: Integer, vector: Integer) -> V:
        return self.f.address(memory, FLOAT, row * self.columns + vector * self.lanes)

    def _filled(self, number: float) -> V:
        return self.f.splat(FLOAT(number), self.lanes)

    def emit(self, is_new: V) -> None:
        """Unless the head `is_new`, the workspace holds as many of its blocks of K and V as fit."""
        f, keys = self.f, self.scope.position(self.stage.key.extent)
        self._transpose_queries()
        with f.loop(0, self.vectors) as v:
            f.store(self._filled(-math.inf), self._cell(self.peaks, 0, v))
            f.store(self._filled(0), self._cell(self.totals, 0, v))
            with f.loop(0, self.width + self.rows + self.lanes) as row:
                f.store(self._filled(0), self._cell(self.output, row, v))
        with f.loop(0, keys, _KEYS_IN_A_BLOCK) as first:
            count = (keys - first).min(_KEYS_IN_A_BLOCK)
            number, kept = first // _KEYS_IN_A_BLOCK, workspace.CAPACITY // self.block_words
            is_kept, passing = number.compare("<", kept), f.stack(FLOAT, self.block_words)
            block = f.select(
                is_kept, f.address(workspace.start(self.scope), FLOAT, number * self.block_words), passing
            )
            values = f.address(block, FLOAT, self.key_words)
            with f.b.if_then(f.b.or_(is_new, f.b.not_(is_kept))):
                self._copy_keys(first, count, block)
                self._copy_values(first, count, values)
            self._multiply_keys(block, count)
            with f.loop(0, self.vectors) as v:
                self._softmax(first, count, v)
            self._multiply_values(values, count)
        with f.loop(0, self.vectors) as v:
            self._finish(v, keys)

    def _words(self, bits: V) -> V:
        return self.f.b.bitcast(bits, self.vector)

    def _along_depth(self, scope: LlvmSpeller, operand: expr.Expr, part: Int) -> V:
        """A vector of the words of a row of Q or K."""
        f, width = self.f, self.lanes * self.per_word
        point = scope.tail(self.stage.depth, width, part)
        row = f.splat(point(operand.cast(F32)), width)
        if self.per_word == 1:
            return row
        return self._words(f.bf16_bits(f.select(point.mask, row, FLOAT(0)) if point.mask else row))

    def _transpose_queries(self) -> None:
        f, stage = self.f, self.stage
        square = f.stack(self.vector, self.lanes)
        with f.loop(0, self.vectors) as v, f.loop(0, self.key_pitch // self.lanes) as part:
            with f.loop(0, self.lanes) as lane:
                query = ((self.first_vector + v) * self.lanes + lane).min(self.last_query)
                row = self._along_depth(self.scope.at({stage.axes[1]: query}), stage.q, part)
                f.store(row, f.address(square, self.vector, lane))
            rows = [f.load(f.address(square, self.vector, lane), self.vector) for lane in range(self.lanes)]
            for line, column in enumerate(f.transpose(rows)):
                f.store(column, self._cell(self.queries, part * self.lanes + line, v))

    def _copy_keys(self, first: Int, count: Int, keys: V) -> None:
        """The last tile is filled with copies of the last key."""
        f, stage, filled = self.f, self.stage, (count + self.rows - 1) // self.rows * self.rows
        with f.loop(0, filled) as row, f.loop(0, self.key_pitch // self.lanes) as part:
            words = self._along_depth(self.scope.at({stage.key: first + row.min(count - 1)}), stage.k, part)
            f.store(words, f.address(keys, FLOAT, row * self.key_pitch + part * self.lanes))

    def _copy_values(self, first: Int, count: Int, values: V) -> None:
        f, stage = self.f, self.stage
        with f.loop(0, count, self.per_word) as row, f.loop(0, self.value_pitch // self.lanes) as part:
            found = []
            for key in (row + number for number in range(self.per_word)):
                point = self.scope.at({stage.key: first + key.min(count - 1)}).tail(
                    stage.axes[2], self.lanes, part
                )
                value = f.splat(point(stage.v.cast(F32)), self.lanes)
                found.append(f.select(key.compare("<", count), value, self._filled(0)))
            words = found[0] if self.per_word == 1 else self._words(f.bf16_bits(f.interleave(found)))
            f.store(
                words, f.address(values, FLOAT, row // self.per_word * self.value_pitch + part * self.lanes)
            )

    def _tile(self) -> Tile:
        return Tile(self.f, self.rows, self.vectors, self.lanes, self.dot)

    def _multiply_keys(self, keys: V, count: Int) -> None:
        with self.f.loop(0, count, self.rows) as row:
            tile = self._tile()
            rows = [self.f.address(keys, FLOAT, (row + r) * self.key_pitch) for r in range(self.rows)]
            tile.accumulate(rows, 1, self.queries, self.lines)
            tile.store(self._cell(self.scores, row, 0))

    def _apply(self, function: Callable[[expr.Expr], expr.Expr], x: V) -> V:
        return LlvmSpeller(self.f, {}, {}, {result(F32): x})(function(result(F32)))

    def _as_operand(self, weights: Sequence[V]) -> V:
        """The words that hold them. Beside bfloat16 they are rounded to it, with or without an instruction for that."""
        if self.per_word > 1:
            return self._words(self.f.interleave(list(map(self.f.rounded_bf16_bits, weights))))
        return self._apply(lambda x: x.cast(BF16), *weights) if self.stage.v.dtype == BF16 else weights[0]

    def _softmax(self, first: Int, count: Int, v: Int) -> None:
        """Turns one vector of queries' scores into weights relative to the highest score so far."""
        f, stage = self.f, self.stage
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
        decay = self._apply(_exp_of_negative, f.b.fsub(old_peak, shift))
        f.store(decay, self._cell(self.decays, 0, v))
        total = Variable(f, self._filled(0))
        exp = functools.partial(_exp_of_negative, rough=stage.v.dtype == BF16)
        if self.per_word > 1:
            with f.b.if_then((count % 2).compare(">", 0)):
                f.store(self._filled(-math.inf), self._cell(self.scores, count, v))
        with f.loop(0, count, self.per_word) as row:
            scores = (f.load(self._cell(self.scores, row + n, v), self.vector) for n in range(self.per_word))
            weights = [self._apply(exp, f.b.fsub(score, shift)) for score in scores]
            f.store(self._as_operand(weights), self._cell(self.scores, row // self.per_word, v))
            total.set(f.b.fadd(total.get(), functools.reduce(f.b.fadd, weights)))
        earlier = f.load(self._cell(self.totals, 0, v), self.vector)
        f.store(f.intrinsic("fma", earlier, decay, total.get()), self._cell(self.totals, 0, v))

    def _multiply_values(self, values: V, count: Int) -> None:
        f = self.f
        with f.loop(0, self.width, self.rows) as row:
            tile = self._tile()
            decays = [f.load(self._cell(self.decays, 0, v), self.vector) for v in range(self.vectors)]
            tile.add(self._cell(self.output, row, 0), decays)
            rows = [f.address(values, FLOAT, row + r) for r in range(self.rows)]
            tile.accumulate(rows, self.value_pitch, self.scores, (count + self.per_word - 1) // self.per_word)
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
