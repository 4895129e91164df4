"""Quicker arithmetic for values that are only ever stored in 16 bits, where its error is far below the rounding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from tensorkiln.ir import dims, expr
from tensorkiln.ir.dims import Axis
from tensorkiln.ir.expr import Expr, Substitution
from tensorkiln.ir.narrow import BF16
from tensorkiln.ir.stage import Attention, Stage
from tensorkiln.ir.types import F16, F32
from tensorkiln.targets import approximations

S = TypeVar("S", bound=Stage)

#: These have no steps, at which a small error in an operand would become a large one.
_SMOOTH = {"add", "sub", "mul", "div", "fma", "neg", "abs", "min", "max", "sqrt", "exp", "reduce", "select"}
_SMOOTH |= {"tanh", "erf", "gelu", "sigmoid"}
#: At worst, a variance about an element of a row has float32's error times the row's length.
_LONGEST_ROW = 2048


def _tolerant(stage: Stage) -> set[Expr]:
    """The float32 nodes whose every use leads smoothly to a rounding to 16 bits, or to attention's weights."""
    ends = [store.combined for store in stage.stores if store.role == "result"]
    rounded = [stage.score] if isinstance(stage, Attention) and stage.q.dtype != F32 else []
    strict, nodes = set(ends), list(expr.walk(ends + rounded))
    for node in reversed(nodes):
        is_rounding = node.op == "cast" and node.dtype in (F16, BF16)
        is_smooth = node.op in _SMOOTH or (node.op == "cast" and node.dtype == F32)
        if not is_rounding and (node in strict or not is_smooth):
            strict.update(node.args)
    return {node for node in nodes if node.dtype == F32 and node not in strict}


def _pivot(x: Expr, axes: Sequence[Axis]) -> Expr:
    """The smaller of a row's first two elements, so that it is not an outlier."""
    earlier, extents = {n: n for n in expr.walk([x]) if n.op == "reduce"}, [axis.extent for axis in axes]
    a, b = (Substitution(dict(zip(axes, dims.unflatten(n, extents))), earlier)(x) for n in (0, 1))
    return (abs(a) <= abs(b)).select(a, b)


def _in_one_round(squares: Expr, change: Substitution) -> None:
    """Where `squares` sums (x - mean(x))**2, makes that independent of the mean. A constant row stays exact."""
    (kind, axes), (term, *_) = squares.data, squares.args
    centred = term.args[0] if kind == "sum" and term.op == "mul" and len(set(term.args)) == 1 else None
    count = dims.product(axis.extent for axis in axes)
    if centred and centred.op == "sub" and isinstance(count, int) and 1 < count <= _LONGEST_ROW:
        x, mean = centred.args
        if mean == expr.reduce("sum", axes, x) / count:
            shifted = (x := change(x)) - _pivot(x, axes)
            shift = (total := expr.reduce("sum", axes, shifted)) * (1 / count)
            change.nodes[centred] = shifted - shift
            spread = (-total).apply("fma", shift, expr.reduce("dot", axes, shifted, shifted))
            change.nodes[squares] = spread.apply("max", 0.0)


def _quicker(node: Expr, args: list[Expr]) -> Expr | None:
    if node.op == "gelu":
        return approximations.rough_gelu(args[0])
    if node.op == "sigmoid":
        return expr.const(1.0, F32).apply("rough_div", (-args[0]).apply("exp") + 1.0)
    if node.op != "div":
        return None
    a, b = args
    if b.op == "const" and 1e-30 < abs(b.data) < 1e30:
        return a * (1 / float(b.data))
    return a * b.args[0].apply("rsqrt") if b.op == "sqrt" else a.apply("rough_div", b)


def roughly(stage: S) -> S:
    """Taps have no say in it, and show the values as they are then computed."""
    tolerant, change = _tolerant(stage.untapped), Substitution()
    nodes = [node for node in stage.nodes if node in tolerant]
    for node in (node for node in nodes if node.op == "reduce"):
        if tolerant.issuperset(arg for term in node.args for arg in term.args):
            _in_one_round(node, change)
    for node in (node for node in nodes if node.op in ("div", "gelu", "sigmoid")):
        if node not in change.nodes and (quick := _quicker(node, list(map(change, node.args)))):
            change.nodes[node] = quick
    return stage.substituted(change) if change.nodes else stage
