"""The order of the passes. Precision is lowered between `optimise` and `specialise`."""

from collections.abc import Callable, Hashable

from tensorkiln.config import Abilities
from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.narrow import BF16, FP8
from tensorkiln.ir.types import is_plain
from tensorkiln.passes import composites, demand, integers, layout, simplify, sorting, storage, weights
from tensorkiln.passes.rewriter import rewrite


def optimise(graph: Graph, kind_of: Callable[[Value], Hashable] = lambda product: None) -> Graph:
    """An equal graph, the same for every target, with only plain types. Products of two kinds are not merged."""
    assert not graph.steps, "the passes take one straight run at a time"
    # The rules see through roundings, so those to bfloat16 are written out last.
    graph = storage.in_known_types(graph, lambda dtype: is_plain(dtype) or dtype == BF16)
    graph = rewrite(graph, *simplify.RULES, sorting.expand_top_k)
    graph = rewrite(graph, *simplify.RULES, *composites.RECOGNISE)
    graph = layout.choose_layouts(graph)
    graph = rewrite(graph, *simplify.RULES, *weights.FOLD, integers.multiply_before_dequantising)
    graph = weights.merge_sibling_products(demand.compute_what_is_used(graph), kind_of)
    return storage.in_known_types(graph, is_plain)


def specialise(graph: Graph, target: Abilities) -> Graph:
    """An equal graph that is ready to be scheduled: it has no `Softmax` or `Norm`."""
    graph = storage.in_known_types(graph, lambda dtype: dtype != FP8 or "fp8" in target.speeds)
    rules = (integers.multiply_bytes(target.bytes), layout.pad_thin_inputs(target.channel_alignment))
    return rewrite(
        graph, *simplify.RULES, *composites.EXPAND, *rules, layout.pool_axis_by_axis, layout.roll_as_a_view
    )
