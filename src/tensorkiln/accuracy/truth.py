"""What each output of a model should be."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from tensorkiln.accuracy.measure import Truth
from tensorkiln.ir import dims
from tensorkiln.ir import primitives as p
from tensorkiln.ir.dims import Sizes
from tensorkiln.ir.evaluate import compute
from tensorkiln.ir.graph import Graph, Value, unmoved
from tensorkiln.ir.reference import Evaluation, evaluate
from tensorkiln.ir.types import I32, Array, is_float


def truths(
    graph: Graph, feeds: Mapping[str, Array], taken: set[tuple[str, bool]] | None = None
) -> dict[str, Truth]:
    """The branches that the oracle takes are added to `taken`."""
    ranked = {name: ranking for name, y in graph.outputs.items() if (ranking := _ranking(graph, y))}
    scores = {f"\0{name}": value for name, (value, _) in ranked.items()}
    own, exact = (
        evaluate(graph, feeds),
        Evaluation(replace(graph, outputs=graph.outputs | scores), feeds, oracle=True),
    )
    if taken is not None:
        taken |= exact.taken
    return {
        name: Truth(
            exact.outputs[name],
            own[name],
            _parts(value, exact.sizes, itertools.count())
            if isinstance(unmoved(value).op, p.Concat)
            else None,
            exact.outputs.get(f"\0{name}"),
            ranked[name][1] if name in ranked else 0,
        )
        for name, value in graph.outputs.items()
    }


def _ranking(graph: Graph, output: Value) -> tuple[Value, int] | None:
    while isinstance(output.op, p.Reshape) or output.fn == "cast":
        output = output.inputs[0]
    ranking = graph.rankings.get(output)
    return ranking if ranking and is_float(ranking[0].dtype) else None


def _parts(value: Value, sizes: Sizes, numbers: Iterator[int], depth: int = 16) -> Array:
    """A number for each element, the same for those that one input of the last concatenations gave."""
    shape = dims.resolve_shape(value.shape, sizes)
    if not depth or not isinstance(unmoved(value).op, p.Concat):
        return np.full(shape, next(numbers), I32)
    inputs = [_parts(x, sizes, numbers, depth - 1) for x in value.inputs]
    return compute(value.op, inputs, I32, shape, sizes)
