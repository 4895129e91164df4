"""What each output of a model should be."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from tensorkiln.accuracy.decisions import ranking, scores_of, staircase
from tensorkiln.accuracy.measure import Truth
from tensorkiln.accuracy.ties import Ties
from tensorkiln.ir import dims
from tensorkiln.ir import primitives as p
from tensorkiln.ir.dims import Sizes
from tensorkiln.ir.evaluate import compute
from tensorkiln.ir.graph import Graph, Value, unmoved
from tensorkiln.ir.reference import Evaluation
from tensorkiln.ir.types import F16, F64, I32, Array, is_float

#: Marks an output that holds the scores which another is decided from.
_SCORES = "\0"


def with_scores(graph: Graph) -> Graph:
    """The scores behind each decided output become outputs too."""
    scores = {_SCORES + name: x for name, y in graph.outputs.items() if (x := scores_of(graph, y))}
    return replace(graph, outputs=graph.outputs | scores) if scores else graph


def truths(
    graph: Graph,
    feeds: Mapping[str, Array],
    taken: set[tuple[str, bool]] | None = None,
    ties: Ties | None = None,
    taps: Collection[str] = (),
) -> dict[str, Truth]:
    """The branches that the oracle takes are added to `taken`. `ties` holds roundings to adopt where they are close."""
    scored, overflowed = with_scores(graph), list[Value]()
    exact = Evaluation(scored, feeds, oracle=True, adjust=ties.adopter() if ties else None, taps=set(taps))
    # The evaluator follows the oracle in ties, so that they do not raise the limit.
    adopt = Ties(ties.roundings, ties.settled).adopter() if ties else None

    def watched(value: Value, x: Array) -> Array:
        if value.fn == "cast" and value.dtype == F16 and not overflowed and np.isinf(x).any():
            overflowed.append(value)
        return adopt(value, x) if adopt else x

    own = Evaluation(scored, feeds, adjust=watched, taps=set(taps))
    if taken is not None:
        taken |= exact.taken
    inner = {
        n: Truth(exact.taps[n], x)
        for n, x in own.taps.items()
        if n in exact.taps and exact.taps[n].shape == x.shape
    }
    found = inner | _truths(graph, exact.outputs, own.outputs, exact.sizes)
    return {name: replace(truth, overflows=bool(overflowed)) for name, truth in found.items()}


def truths_from(graph: Graph, feeds: Mapping[str, Array], found: Mapping[str, Array]) -> dict[str, Truth]:
    """What an engine in the model's own types `found` stands in for the oracle. The scores have entries too."""
    sizes = graph.signature.bind([feeds[name].shape for name in graph.inputs])
    exact = {name: x.astype(F64) if is_float(x.dtype) else x for name, x in found.items()}
    return {name: Truth(exact[name], x) for name, x in found.items()} | _truths(graph, exact, found, sizes)


def _truths(
    graph: Graph, exact: Mapping[str, Array], own: Mapping[str, Array], sizes: Sizes
) -> dict[str, Truth]:
    found = {}
    for name, value in graph.outputs.items():
        parts, ranked, key = None, ranking(graph, value), _SCORES + name
        if isinstance(unmoved(value).op, p.Concat):
            with suppress(KeyError):  # Only the oracle knows the sizes that come from data.
                parts = _parts(value, sizes, itertools.count())
        scores = Truth(exact[key], own[key]) if key in exact else None
        rule = ranked[1] if ranked else staircase(value, sizes)
        found[name] = Truth(exact[name], own[name], parts, scores, rule)
    return found


def _parts(value: Value, sizes: Sizes, numbers: Iterator[int], depth: int = 16) -> Array:
    """A number for each element, the same for those that one input of the last concatenations gave."""
    shape = dims.resolve_shape(value.shape, sizes)
    if not depth or not isinstance(unmoved(value).op, p.Concat):
        return np.full(shape, next(numbers), I32)
    inputs = [_parts(x, sizes, numbers, depth - 1) for x in value.inputs]
    return compute(value.op, inputs, I32, shape, sizes)
