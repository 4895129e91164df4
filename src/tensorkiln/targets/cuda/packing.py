"""The layout of a product's weights: a row for each column of the result, in runs that start on 16 bytes."""

from dataclasses import replace

from tensorkiln.ir import dims, expr
from tensorkiln.ir.dims import Axis, Dim
from tensorkiln.ir.expr import Expr, Substitution
from tensorkiln.ir.stage import Contraction, Loops
from tensorkiln.targets.base import guarded, tabulate


def _extents(stage: Contraction, pairs: int) -> list[Dim]:
    """The batch, the rows, the taps, and a run."""
    (batch, _, n), group, word = stage.axes, 8 * pairs if pairs > 1 else 1, 16 // stage.b.dtype.itemsize
    rows, run = dims.ceildiv(n.extent, group) * group, dims.ceildiv(stage.k.extent, word) * word
    return [batch.extent, rows, stage.tap.extent, run]


def _swapped(position: Dim, outer: int, inner: int) -> Dim:
    """In each group, the `outer` by `inner` table of neighbouring pairs is transposed."""
    size = 2 * outer * inner
    group, within = position // size * size, position % size
    return group + within // 2 % inner * 2 * outer + within // (2 * inner) * 2 + within % 2


def packed(stage: Contraction, pairs: int) -> tuple[Loops, Contraction]:
    """The recipe, and the stage that reads its result.

    On Hopper a thread sums two of every eight rows. They are ordered so that so many `pairs` of those belong to
    neighbouring columns.
    """
    (batch, _, n), (_, rows, _, run) = stage.axes, _extents(stage, pairs)
    row, k = Axis("row", rows), Axis("run", run)
    column, back = (_swapped(row.dim, pairs, 4), _swapped(n.dim, 4, pairs)) if pairs > 1 else (row.dim, n.dim)
    element = Substitution({n: column, stage.k: k.dim})(stage.b)
    for guard in expr.undecided([n.extent - 1 - column] * (rows != n.extent) + [stage.k.extent - 1 - k.dim]):
        element = guarded(element, guard)
    recipe, load = tabulate(stage, element, [batch, row, stage.tap, k])
    return recipe, replace(stage, b=Substitution({row: back, k: stage.k.dim})(load))


def by_rows(stage: Contraction, pairs: int) -> tuple[Axis, Expr]:
    """For a stage whose weights are `packed`: the axis of their rows, and their load along it."""
    extents = _extents(stage, pairs)
    row = Axis("row", extents[1])
    index = [axis.dim for axis in (stage.axes[0], row, stage.tap, stage.k)]
    return row, expr.load(stage.b.data, dims.flatten(index, extents))
