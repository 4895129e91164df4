"""Outputs that rounding can change by a whole step: indices of a ranking, masks, and images of bytes.

What is held to the limit is then the floats that they were decided from, their scores.
"""

from collections.abc import Callable

from tensorkiln.ir import dims
from tensorkiln.ir import primitives as p
from tensorkiln.ir.dims import Sizes
from tensorkiln.ir.evaluate import evaluate_values
from tensorkiln.ir.graph import Graph, Value, ancestry, is_parameter
from tensorkiln.ir.types import F64, Array, is_float

_STEPS = ("round", "floor", "ceil", "lt", "le")
#: With constants for its other operands, each of these only rises or only falls.
_MONOTONE = (*_STEPS, "cast", "not", "min", "max", "add", "sub", "mul", "div", "sigmoid", "tanh")


def ranking(graph: Graph, output: Value) -> tuple[Value, int] | None:
    """The scores that an output of indices ranks, and along which axis."""
    while isinstance(output.op, p.Reshape) or output.fn == "cast":
        output = output.inputs[0]
    found = graph.rankings.get(output)
    return found if found and is_float(found[0].dtype) else None


def _stepped_from(output: Value) -> Value | None:
    """The earliest floats of which the output is a staircase, element by element."""
    value, scores, has_step = output, None, False
    while isinstance(value.op, p.View) or value.fn in _MONOTONE:
        if len(varying := [x for x in value.inputs if not is_parameter(x)]) != 1:
            break
        if is_float(varying[0].dtype):
            has_step |= value.fn in _STEPS or not is_float(value.dtype)
            scores = varying[0] if has_step else None
        value = varying[0]
    return scores


def scores_of(graph: Graph, output: Value) -> Value | None:
    return ranked[0] if (ranked := ranking(graph, output)) else _stepped_from(output)


def staircase(output: Value, sizes: Sizes) -> Callable[[Array], Array] | None:
    """What gives the output for other scores. There is none if it needs a size that is not known."""
    if not (scores := _stepped_from(output)):
        return None
    needed = (dim for x in ancestry([output], known=[scores]) for dim in (*x.shape, *p.positions(x.op)))
    if any(symbol.name not in sizes for symbol in dims.symbols_in(needed)):
        return None
    return lambda x: evaluate_values(
        [output], {scores: x}, sizes, lambda v: F64 if is_float(v.dtype) else v.dtype
    )[0]
