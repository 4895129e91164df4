"""The order of the passes."""

from tensorkiln.ir.graph import Graph
from tensorkiln.ir.types import F16
from tensorkiln.passes import composites, layout, precision, simplify, sorting, storage, weights
from tensorkiln.passes.rewriter import rewrite


def optimise(
    graph: Graph,
    permitted: frozenset[str] = frozenset(),
    channel_alignment: int = 1,
    multiplies_fp16: bool = False,
) -> Graph:
    """An equal graph that is ready to be scheduled: it has only plain types, and no `Softmax`, `Norm` or `TopK`."""
    assert not graph.steps, "the passes take one straight run at a time"
    graph = rewrite(storage.as_plain_types(graph), *simplify.RULES, sorting.expand_top_k)
    graph = rewrite(graph, *simplify.RULES, *composites.RECOGNISE)
    graph = layout.choose_layouts(graph)
    graph = rewrite(graph, *simplify.RULES, *weights.FOLD)
    graph = weights.merge_sibling_products(graph)
    graph = rewrite(graph, *simplify.RULES, *composites.EXPAND, layout.pad_thin_inputs(channel_alignment))
    may_round = "fp16" in permitted
    return precision.narrow(graph, F16, may_round) if may_round or multiplies_fp16 else graph
