"""Other spellings of stages that are too thin to fill the lanes of a register tile."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tensorkiln.ir import dims, expr
from tensorkiln.ir.dims import Axis, Sizes
from tensorkiln.ir.expr import Substitution
from tensorkiln.ir.stage import Attention, Contraction, Loops, result, stride
from tensorkiln.ir.types import F32
from tensorkiln.targets.base import is_static, tabulate

_MOST_COLUMNS, _MOST_QUERIES = 4, 2


def _over(loops: Loops, inner: Sequence[Axis]) -> Loops:
    """With `inner` among its axes, so that it can go in the lanes."""
    return replace(loops, axes=(*(x for x in loops.axes if x not in inner), *inner), inner=tuple(inner))


def with_lanes_along_k(stage: Contraction, lanes: int, sizes: Sizes) -> list[Loops]:
    """For a product with very few columns: their sums side by side, in one pass over each row."""
    batch, m, n = stage.axes
    is_long = dims.resolve(stage.k.extent, sizes) >= lanes and stride(stage.a.indices[0], stage.k) == 1
    if n.extent not in range(1, _MOST_COLUMNS + 1) or stage.dtype != F32 or stage.reduces_rows or not is_long:
        return []
    packing, b = tabulate(stage, stage.b.cast(F32), [batch, n, stage.tap, stage.k])
    whole = replace(stage, b=b).as_loops()
    columns = (whole.substituted(Substitution({n: column})) for column in range(dims.resolve(n.extent)))
    stores = tuple(store for column in columns for store in column.stores)
    return [packing, _over(Loops((batch, m), stores), whole.inner)]


def in_wider_groups(stage: Contraction, lanes: int) -> Contraction | None:
    """Neighbouring groups of a convolution as one, whose weights are zero between them."""
    (group, m, n), k, offset = stage.axes, stage.k, stage.a.indices[0]
    if not is_static(stage.b, [group, n, stage.tap, k]) or stage.reduces_rows:
        return None
    groups, width, depth = dims.resolve_shape([group.extent, n.extent, k.extent])
    joined = math.gcd(groups, lanes // math.gcd(lanes, width))
    if joined == 1 or width >= lanes or (stride(offset, group), stride(offset, k)) != (depth, 1):
        return None
    wide = Axis("b", groups // joined), Axis("n", width * joined), Axis("k", depth * joined)
    by_k, by_n = (
        Substitution(
            {group: wide[0].dim * joined + axis.dim // size, n: wide[1].dim % width, k: wide[2].dim % depth}
        )
        for axis, size in ((wide[2], depth), (wide[1], width))
    )
    apart = wide[1].dim // width - wide[2].dim // depth
    b = expr.within([apart, -apart], by_n(stage.b), expr.const(0, stage.b.dtype))
    return stage.substituted(by_n, axes=(wide[0], m, wide[1]), k=wide[2], a=by_k(stage.a), b=b)


def query_by_query(stage: Attention) -> list[Loops]:
    """For a step of decoding: the scores, their softmax and the sum of the values, each as plain loops."""
    (head, query, _), key = stage.axes, stage.key
    if not dims.at_most(query.extent, _MOST_QUERIES):
        return []
    q, k, v = (operand.cast(F32) for operand in (stage.q, stage.k, stage.v))
    product = Substitution(nodes={result(F32): expr.reduce("dot", [stage.depth], q, k)})
    scoring, score = tabulate(stage, product(stage.score), [head, query, key])
    raised = (score - expr.reduce("max", [key], score)).apply("exp")
    raising, weight = tabulate(scoring, raised, [head, query, key])
    summing, total = tabulate(raising, expr.reduce("sum", [key], raised), [head, query])
    softmax = replace(raising, stores=raising.stores + summing.stores)
    is_void = ~(total > 0.0) if stage.zero_nan else total.apply("eq", 0.0)
    value = is_void.select(0.0, expr.reduce("dot", [key], weight, v) / total)
    stores = stage.substituted(Substitution(nodes={result(F32): value})).stores
    return [_over(scoring, [stage.depth]), _over(softmax, [key]), Loops(stage.axes, stores, (key,))]
