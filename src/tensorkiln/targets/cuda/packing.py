"""The layout of a product's weights on Hopper, in which one copy can fetch all that a block needs."""

import functools
from dataclasses import dataclass, replace

from tensorkiln.ir import dims, expr
from tensorkiln.ir.dims import Axis, Dim
from tensorkiln.ir.expr import Expr, Substitution
from tensorkiln.ir.stage import Contraction, Loops
from tensorkiln.targets.base import guarded, tabulate
from tensorkiln.targets.cuda.boxes import LONGEST_ROW


@functools.lru_cache(1024)
def _swapped(position: Dim, outer: int, inner: int) -> Dim:
    """In each group, the `outer` by `inner` table of neighbouring pairs is transposed."""
    size = 2 * outer * inner
    group, within = position // size * size, position % size
    return group + within // 2 % inner * 2 * outer + within // (2 * inner) * 2 + within % 2


@dataclass(frozen=True)
class Packing:
    """As [slab, row, line]: a slab has a line of k for each column of the result. Each tap is padded to `depth`s.

    A thread sums two of every eight rows. They are ordered so that so many `pairs` of those are neighbours.
    """

    depth: int
    pairs: int

    def axes(self, stage: Contraction) -> tuple[Axis, Axis, Axis]:
        (batch, _, n), line = stage.axes, min(self.depth, LONGEST_ROW // stage.b.dtype.itemsize)
        slabs = (
            batch.extent * stage.tap.extent * dims.ceildiv(stage.k.extent, self.depth) * self.depth // line
        )
        rows = dims.ceildiv(n.extent, 8 * self.pairs) * 8 * self.pairs
        return Axis("slab", slabs), Axis("row", rows), Axis("line", line)

    def pack(self, stage: Contraction) -> tuple[Loops, Contraction]:
        """The recipe, and the stage that reads its result."""
        (batch, _, n), (slab, row, line) = stage.axes, self.axes(stage)
        piece = Axis("piece", slab.extent // (batch.extent * stage.tap.extent))
        column, k = _swapped(row.dim, self.pairs, 4), piece.dim * line.extent + line.dim
        element = Substitution({n: column, stage.k: k})(stage.b)
        for guard in expr.undecided(
            [n.extent - 1 - column] * (row.extent != n.extent) + [stage.k.extent - 1 - k]
        ):
            element = guarded(element, guard)
        recipe, load = tabulate(stage, element, [batch, stage.tap, piece, row, line])
        places = {piece: stage.k.dim // line.extent, line: stage.k.dim % line.extent}
        return recipe, replace(stage, b=Substitution(places | {row: _swapped(n.dim, 4, self.pairs)})(load))

    def load(self, stage: Contraction) -> Expr:
        """Along its `axes`, for a stage that `pack` has made."""
        axes = self.axes(stage)
        return expr.load(stage.b.data, dims.flatten([x.dim for x in axes], [x.extent for x in axes]))
