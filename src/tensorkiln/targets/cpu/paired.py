"""Float32 products with a third fewer multiplications, for cores whose adders would otherwise be idle.

Winograd's identity for inner products is x0 y0 + x1 y1 = (x0 + y1)(x1 + y0) - x0 x1 - y0 y1, and the last two
terms are summed once for each row and column. Of every three steps along k, two are paired so and one is not,
which gives adders and multipliers the same work.

Adding x to y loses the bits of the smaller, so every row, column and step is first scaled to a mean size of 1.
The error is then relative to the whole row and column. That is too coarse for sparse weights and wrong for
infinities, which the same kernel multiplies plainly.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace

from llvmlite import ir

from tensorkiln.ir import dims, expr
from tensorkiln.ir.dims import Axis, Dim, Sizes
from tensorkiln.ir.expr import Expr, Substitution
from tensorkiln.ir.stage import Contraction, Loops, Stage, result
from tensorkiln.ir.types import F32
from tensorkiln.targets.base import guarded, is_static, tabulate
from tensorkiln.targets.cpu import panels, workspace
from tensorkiln.targets.cpu.emit import FLOAT, I1, I32, Int, Integer, V, Variable
from tensorkiln.targets.cpu.isa import Isa
from tensorkiln.targets.cpu.microkernel import Tile
from tensorkiln.targets.cpu.spelling import LlvmSpeller

#: Below these, scaling the rows costs more than pairing saves.
_FEWEST_ROWS, _FEWEST_COLUMNS, _FEWEST_STEPS = 16, 64, 64
_DEEPEST_SLAB = 768
#: A block of rows should fit this many words of the second-level cache, yet be worth a pass over the weights.
_CACHED_WORDS, _SHORTEST_BLOCK, _TALLEST_BLOCK = 2**17, 64, 256
#: Weights are sparse if their mean square is this many times their squared mean size. Normal ones have 1.6.
_SPARSE = 8.0
#: The least scale that anything is divided by.
_TINY = 2.0**-120


@dataclass(frozen=True, kw_only=True)
class Balanced(Contraction):
    """`a` is to be multiplied by `balance`, `b` is packed, and the stores undo its scale.

    `crossed` is the sum of y0 y1 for each slab and column, or NaN where the weights must not be paired.
    """

    balance: Expr
    crossed: Expr


def _mean_size(x: Expr, axes: Sequence[Axis]) -> Expr:
    size = (abs(x) < math.inf).select(abs(x), 0.0)
    return expr.reduce("sum", axes, size) * (1 / math.prod(dims.resolve(axis.extent) for axis in axes))


def _table(last: Stage, value: Expr, axes: Sequence[Axis], inner: Sequence[Axis]) -> tuple[Loops, Expr]:
    loops, load = tabulate(last, value, axes)
    return replace(loops, inner=tuple(inner)), load


def _divided(x: Expr, scale: Expr) -> Expr:
    return x / scale.apply("eq", 0.0).select(1.0, scale)


@dataclass(frozen=True)
class Paired:
    """A task is `tiles` register tiles of `rows` by `vectors` against one panel. Its thread keeps the scaled rows
    for the next panel. The taps and k are cut into `slabs`, each of so many `triples`."""

    rows: int
    vectors: int
    lanes: int
    tiles: int
    slabs: int
    triples: int

    @classmethod
    def candidates(
        cls, stage: Contraction, isa: Isa, sizes: Sizes, wide: bool, threads: int
    ) -> Iterator[Paired]:
        batch, m, n = stage.axes
        if stage.a.dtype != F32 or not is_static(stage.b, [batch, n, stage.tap, stage.k]):
            return
        height, width, steps = dims.resolve_shape(
            [m.extent, n.extent, stage.tap.extent * stage.k.extent], sizes
        )
        if height < _FEWEST_ROWS or width < _FEWEST_COLUMNS or steps < _FEWEST_STEPS:
            return
        slabs = -(-steps // _DEEPEST_SLAB)
        triples = -(-steps // (3 * slabs))
        costs = panels.ranked(isa.paired_tiles, height, width, isa.lanes)
        for _, (rows, vectors) in costs[: 2 if wide else 1]:
            tactic = cls(rows, vectors, isa.lanes, 1, slabs, triples)
            wanted = min(max(_CACHED_WORDS // tactic.pitch, _SHORTEST_BLOCK), _TALLEST_BLOCK)
            if tallest := min(-(-wanted // rows), (workspace.CAPACITY // tactic.pitch - 1) // rows):
                # With two blocks or more, two threads do not scale the same rows.
                row_tiles = -(-height // rows)
                tallest = min(tallest, max(-(-row_tiles // 2), _SHORTEST_BLOCK // rows))
                across = dims.resolve(batch.extent) * -(-width // tactic.columns)
                yield replace(tactic, tiles=panels.even_share(row_tiles, tallest, across, threads))

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def steps(self) -> int:
        return 3 * self.triples * self.slabs

    @property
    def pitch(self) -> int:
        """The words in a scaled row: its steps, then two for each slab. An odd number of lines spreads the rows
        over the cache's sets."""
        return 16 * (-(-(self.steps + 2 * self.slabs) // 16) | 1)

    def pack(self, stage: Contraction) -> tuple[list[Loops], Balanced]:
        batch, _, n = stage.axes
        tap, k = stage.tap, stage.k
        # Every other pair has one sign flipped, so that the x0 x1 of positive activations cancel as they go.
        sign = 1.0 - 2.0 * expr.index(dims.equal((tap.dim * k.extent + k.dim) % 6, 0)).cast(F32)
        by_step, balance = _table(stage, _mean_size(stage.b, [n]) * sign, [batch, tap, k], [n])
        balanced = _divided(stage.b, balance)
        by_column, scale = _table(by_step, _mean_size(balanced, [tap, k]), [batch, n], [tap, k])

        slab, triple, member = Axis("slab", self.slabs), Axis("triple", self.triples), Axis("member", 3)
        panel, column = Axis("panel", dims.ceildiv(n.extent, self.columns)), Axis("column", self.columns)
        step = (slab.dim * self.triples + triple.dim) * 3 + member.dim
        position = panel.dim * self.columns + column.dim
        moved = Substitution({n: position, tap: step // k.extent, k: step % k.extent})
        inside = dims.minimum(n.extent - 1 - position, tap.extent * k.extent - 1 - step)
        element = guarded(moved(_divided(balanced, scale)), inside)
        packing, b = tabulate(by_column, element, [batch, panel, slab, triple, member, column])

        y = [Substitution({member: number})(b) for number in range(3)]
        size = expr.reduce("sum", [triple], abs(y[0]) + abs(y[1]) + abs(y[2]))
        squares = expr.reduce("sum", [triple], y[0] * y[0] + y[1] * y[1] + y[2] * y[2])
        is_dense = squares * (3 * self.triples / _SPARSE) < size * size
        is_unused = guarded(moved(scale), n.extent - 1 - position).apply("eq", 0.0) & size.apply("eq", 0.0)
        total = (is_dense | is_unused).select(expr.reduce("dot", [triple], y[0], y[1]), math.nan)
        by_slab, crossed = _table(packing, total, [batch, panel, slab, column], [triple])

        stage = stage.substituted(Substitution(nodes={result(F32): result(F32) * scale}), b=b)
        held = {field.name: getattr(stage, field.name) for field in fields(stage)}
        product = Balanced(**held, balance=balance, crossed=crossed)
        return [by_step, by_column, packing, by_slab], product

    def _extents(self, stage: Contraction) -> list[Dim]:
        batch, m, n = (axis.extent for axis in stage.axes)
        return [batch, dims.ceildiv(m, self.rows * self.tiles), dims.ceildiv(n, self.columns)]

    def tasks(self, stage: Contraction) -> Dim:
        return dims.product(self._extents(stage))

    def emit(self, stage: Balanced, root: LlvmSpeller, task: Int) -> None:
        extents = self._extents(stage)
        item, block, panel = root.unflatten(task, extents)
        emitter = _Task(self, stage, root.at({stage.axes[0]: item}), block)
        with root.f.b.if_then(workspace.claim(root, task // root.position(extents[2]))):
            emitter.scale_rows()
        emitter.multiply(panel, item * root.position(extents[2]) + panel)


class _Task:
    def __init__(self, tactic: Paired, stage: Balanced, scope: LlvmSpeller, block: Int) -> None:
        self.tactic, self.stage, self.scope, self.f = tactic, stage, scope, scope.f
        self.vector = ir.VectorType(FLOAT, tactic.lanes)
        self.top = block * (tactic.rows * tactic.tiles)
        self.height = (scope.position(stage.axes[1].extent) - self.top).min(tactic.rows * tactic.tiles)
        self.are_finite = self._cell(tactic.rows * tactic.tiles, 0)

    def _cell(self, row: Integer, step: Integer) -> V:
        return self.f.address(workspace.start(self.scope), FLOAT, row * self.tactic.pitch + step)

    def _notes(self, row: Integer, slab: Int) -> tuple[V, V]:
        """Where the scale of a row's slab is, and its sum of x0 x1."""
        scale, crossed = (self._cell(row, slab * 2 + self.tactic.steps + number) for number in range(2))
        return scale, crossed

    def scale_rows(self) -> None:
        f, tactic = self.f, self.tactic
        f.store(I1(1), self.are_finite)
        # The last tile is filled with copies of the last row, whose sums are never used.
        with f.loop(0, (self.height + tactic.rows - 1) // tactic.rows * tactic.rows, tactic.rows) as first:
            # Each pass is over several rows, so that none waits for the sum of the pass before.
            with f.loop(first, first + tactic.rows) as row:
                self._copy(row)
            with f.loop(0, tactic.slabs) as slab:
                with f.loop(first, first + tactic.rows) as row:
                    self._measure(row, slab)
                with f.loop(first, first + tactic.rows) as row:
                    self._scale(row, slab)

    def _copy(self, row: Int) -> None:
        f, stage, lanes = self.f, self.stage, self.tactic.lanes
        taps, k = dims.resolve_shape([stage.tap.extent, stage.k.extent])
        with f.loop(0, taps) as tap:
            here = self.scope.at({stage.axes[1]: self.top + row.min(self.height - 1), stage.tap: tap})
            for point in here.vectors(stage.k, lanes):
                value = f.splat(point(stage.a * stage.balance), lanes)
                f.store(value, self._cell(row, tap * k + point.block * lanes), point.mask)
        with f.loop(taps * k, self.tactic.steps) as step:
            f.store(FLOAT(0), self._cell(row, step))

    def _vectors(self, row: Int, slab: Int) -> Iterator[tuple[V, V | None]]:
        """The address and the mask of each vector of a row's slab."""
        steps, lanes = 3 * self.tactic.triples, self.tactic.lanes
        for point in self.scope.vectors(Axis("step", steps), lanes):
            yield self._cell(row, slab * steps + point.block * lanes), point.mask

    def _measure(self, row: Int, slab: Int) -> None:
        f, total = self.f, self.scope.accumulator("sum", F32, self.tactic.lanes)
        for cell, mask in self._vectors(row, slab):
            total.set(f.b.fadd(total.get(), f.intrinsic("fabs", f.load(cell, self.vector, mask))))
        mean = f.b.fmul(
            self.scope.across_lanes("sum", F32, total.get()), FLOAT(1 / (3 * self.tactic.triples))
        )
        with f.b.if_then(unbounded := f.b.fcmp_unordered(">=", mean, FLOAT(math.inf)), likely=False):
            f.store(I1(0), self.are_finite)
        f.store(f.select(unbounded, FLOAT(1), mean), self._notes(row, slab)[0])

    def _scale(self, row: Int, slab: Int) -> None:
        f, lanes, (scale, crossed) = self.f, self.tactic.lanes, self._notes(row, slab)
        divisor = self.scope.apply("max", F32, f.load(scale, FLOAT), FLOAT(_TINY))
        factor, total = f.splat(f.b.fdiv(FLOAT(1), divisor), lanes), self.scope.accumulator("sum", F32, lanes)
        # All ones in the lanes where a triple starts.
        starts = Variable(
            f, ir.Constant(ir.VectorType(I32, lanes), [-(lane % 3 == 0) for lane in range(lanes)])
        )
        for cell, mask in self._vectors(row, slab):
            x0, x1 = (
                f.b.fmul(f.load(f.address(cell, FLOAT, n), self.vector, mask), factor) for n in range(2)
            )
            x1 = f.b.bitcast(f.b.and_(f.b.bitcast(x1, starts.kind), starts.get()), self.vector)
            total.set(f.intrinsic("fma", x0, x1, total.get()))
            f.store(x0, cell, mask)
            starts.set(f.shuffle(starts.get(), starts.get(), [(lanes + lane) % 3 for lane in range(lanes)]))
        f.store(self.scope.across_lanes("sum", F32, total.get()), crossed)

    def multiply(self, panel: Int, number: Int) -> None:
        """`number` counts the panels of the whole batch."""
        f, stage, tactic = self.f, self.stage, self.tactic
        columns, lanes, triples = tactic.columns, tactic.lanes, tactic.triples
        sums = f.stack(FLOAT, tactic.tiles * tactic.rows * columns)
        with f.loop(0, tactic.slabs) as slab:
            line = (number * tactic.slabs + slab) * columns
            weights = f.address(self.scope.pointers[stage.b.data], FLOAT, line * (3 * triples))
            crossed = [
                f.load(f.address(self.scope.pointers[stage.crossed.data], FLOAT, line + v), self.vector)
                for v in range(0, columns, lanes)
            ]
            total = self.scope.across_lanes("sum", F32, functools.reduce(f.b.fadd, crossed))
            can_pair = f.b.and_(f.b.fcmp_ordered("==", total, total), f.load(self.are_finite, I1))
            with f.loop(0, self.height, tactic.rows) as top:
                tile = self._tile(top, slab, weights, crossed, can_pair)
                stored = f.address(sums, FLOAT, top * columns)
                with f.b.if_then(slab.compare(">", 0)):
                    tile.add(stored)
                tile.store(stored)
                with (
                    f.b.if_then(slab.compare("==", tactic.slabs - 1)),
                    f.loop(top, (top + tactic.rows).min(self.height)) as row,
                ):
                    point = self.scope.at({stage.axes[1]: self.top + row})
                    panels.finish(
                        stage, point, panel, tactic.vectors, lanes, f.address(sums, FLOAT, row * columns)
                    )

    def _tile(self, top: Int, slab: Int, weights: V, crossed: Sequence[V], can_pair: V) -> Tile:
        f, tactic = self.f, self.tactic
        tile, triples = Tile(f, tactic.rows, tactic.vectors, tactic.lanes), tactic.triples
        rows = [self._cell(top + r, slab * (3 * triples)) for r in range(tactic.rows)]
        notes = [self._notes(top + r, slab) for r in range(tactic.rows)]
        with f.b.if_else(can_pair, likely=True) as (paired, plain):
            with paired:
                tile.update(lambda r, v, _: f.b.fsub(f.b.fneg(crossed[v]), tile.spread(notes[r][1])))
                upcoming = f.address(weights, FLOAT, 3 * triples * tactic.columns)
                also = panels.prefetcher(
                    f, upcoming, 12 * tactic.columns, tactic.tiles, top // tactic.rows * triples
                )
                tile.accumulate_triples(rows, weights, triples, also)
            with plain:
                tile.accumulate(rows, 1, weights, 3 * triples)
        tile.update(lambda r, _, total: f.b.fmul(total, tile.spread(notes[r][0])))
        return tile
