"""Reductions over a few long rows, such as global pools and group norms, shared out among many blocks."""

from __future__ import annotations

from dataclasses import replace

from tensorkiln.ir import dims, expr
from tensorkiln.ir.dims import Axis, Sizes
from tensorkiln.ir.expr import Buffer, Expr, Substitution
from tensorkiln.ir.stage import Loops, Store, merged
from tensorkiln.ir.types import identity_of
from tensorkiln.targets.base import guarded, temporary
from tensorkiln.targets.cuda.hardware import Hardware
from tensorkiln.targets.cuda.loops import Rows
from tensorkiln.targets.cuda.tactic import power_of_two

#: A block that takes fewer trips than this along its rows is done before another launch could begin.
_FEWEST_TRIPS = 4


def parts_for(stage: Loops, gpu: Hardware, sizes: Sizes) -> int:
    """Into how many pieces to cut each row; 1 if the rows fill the device as they are."""
    if not stage.inner or stage.inner[0] not in stage.axes or stage.scans or stage.scatters:
        return 1
    usual, length = (
        next(Rows.candidates(stage, gpu, sizes)),
        dims.resolve(dims.product(a.extent for a in stage.inner), sizes),
    )
    blocks, trips = max(dims.resolve(usual.tasks(stage), sizes), 1), length // usual.columns
    return (
        min(power_of_two(trips), power_of_two(4 * gpu.multiprocessors // blocks), 256)
        if trips >= _FEWEST_TRIPS
        else 1
    )


def in_parts(stage: Loops, parts: int) -> list[Loops]:
    """Stages that do the same together. Each round of reductions stores partial results, which join in order."""
    (column, inner), part = merged("whole", stage.inner), Axis("part", parts)
    piece = Axis("piece", dims.ceildiv(column.extent, parts))
    position, rows = part.dim * piece.extent + piece.dim, [axis.extent for axis in stage.outer]
    to_pieces = Substitution(
        {axis: dims.substitute(index, {column: position}) for axis, index in inner.items()}
    )
    row, count = dims.flatten([axis.dim for axis in stage.outer], rows), dims.product(rows)
    stages: list[Loops] = []
    slot = temporary(stage, stage.writes[0].dtype, 1, False).slot + 1

    def scratch(like: Expr, size: dims.Dim) -> Buffer:
        nonlocal slot
        return Buffer(slot := slot - 1, like.dtype, size, stage.writes[0].static)

    def partial(node: Expr) -> Expr:
        kind, inside = node.data[0], column.extent - 1 - position
        nothing = expr.const(identity_of(kind, node.dtype), node.dtype)
        terms = (expr.within([inside], guarded(to_pieces(term), inside), nothing) for term in node.args)
        return expr.reduce(kind, [piece], *terms)

    while ready := [
        n for n in stage.nodes if n.op == "reduce" and all(x.op != "reduce" for x in expr.walk(n.args))
    ]:
        buffers, place = {node: scratch(node, parts * count) for node in ready}, part.dim * count + row
        stores = tuple(Store(buffer, place, partial(node)) for node, buffer in buffers.items())
        stages.append(Loops((part, *stage.outer, piece), stores, (piece,)))
        totals = {
            node: expr.reduce(
                "sum" if node.data[0] == "dot" else node.data[0], [part], expr.load(buffer, place)
            )
            for node, buffer in buffers.items()
        }
        is_last = len(ready) == sum(node.op == "reduce" for node in stage.nodes)
        if is_last and len(stages) == 1 and not any(store.runs_over(stage.inner) for store in stage.stores):
            return [
                *stages,
                stage.substituted(Substitution(nodes=totals), axes=(*stage.outer, part), inner=(part,)),
            ]
        kept = {node: scratch(node, count) for node in ready}
        stages.append(
            Loops((*stage.outer, part), tuple(Store(kept[n], row, totals[n]) for n in ready), (part,))
        )
        stage = stage.substituted(Substitution(nodes={node: expr.load(kept[node], row) for node in ready}))
    # What is stored once for each row cannot share a stage with what is stored along it, now that none is inner.
    along = tuple(store for store in stage.stores if store.runs_over(stage.inner))
    once = tuple(store for store in stage.stores if store not in along)
    last = (Loops(stage.outer, once), replace(stage, stores=along, inner=()))
    return [*stages, *(each for each in last if each.stores)]
