"""The nodes at fault, worst first."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from tensorkiln.accuracy.measure import Truth
from tensorkiln.blame.causes import Finding, Inquiry, pin
from tensorkiln.blame.observed import span
from tensorkiln.blame.trace import Trace
from tensorkiln.ir.graph import Graph
from tensorkiln.ir.outline import Node
from tensorkiln.ir.types import F64, is_float

#: An error that moves no output by this much is no fault of the engine's answer.
_LEAST_EFFECT = 2e-6
#: Terms cancel where a node magnifies the error of its inputs this much.
_CANCELLING = 20
_MOST_LAYERS = 4


@dataclass(frozen=True)
class Culprit:
    """`error` is made at the node, and `effect` is what that alone does to the outputs. `among` are the nodes
    that the runner computes together with it."""

    node: str
    op: str
    tensor: str
    error: float
    effect: float
    cause: str
    detail: str
    cure: str
    among: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, found: Finding, tensor: str, error: float, effect: float, among: tuple[str, ...] = ()
    ) -> Culprit:
        return cls(found.node.name, found.node.op_type, tensor, error, effect, *found[1:], among)


def find_culprits(
    trace: Trace,
    theirs: Graph,
    truth: Mapping[str, Truth],
    passed: bool,
    other: str | None = None,
    effects: Callable[[], Mapping[str, float]] = dict,
) -> list[Culprit]:
    """`effects` gives, by node, what each layer's rounding does to the outputs. It is asked only if the outputs
    fail and no node is at fault."""
    clean, found = {name: each.own for name, each in truth.items()}, []
    for suspect in trace.suspects:
        finding = (inquiry := Inquiry(trace, suspect, theirs, other)).finding()
        is_fault = suspect.excess > 1 or (finding.cause == "clipping" and not passed)
        if is_fault and (effect := trace.effect(suspect, clean)) > _LEAST_EFFECT:
            among = tuple(node.name for node in inquiry.nodes[::-1] if node is not finding.node)
            found.append(Culprit.of(finding, suspect.row.theirs, suspect.row.made, effect, among))
    if (
        any(is_float(t.oracle.dtype) and not (t.oracle < np.inf).all() for t in truth.values())
        and trace.first_nan
    ):
        found.append(Culprit.of(_first_nan(trace, trace.first_nan), trace.first_nan, math.inf, math.inf))
    if found or passed:
        return sorted(found, key=lambda culprit: -culprit.effect)
    return [*_cancellation(trace, theirs), *_rounding(trace, theirs, effects())]


def _first_nan(trace: Trace, name: str) -> Finding:
    outline, detail = trace.graph.outline, "the model itself stops being finite here, in any precision"
    for source in span(outline, name, trace.rows)[1]:
        if source in trace.feeds and not (trace.feeds[source].astype(F64) < np.inf).all():
            detail = f"the input '{source}' already has NaN or infinity"
    return Finding(outline.producers[name], "first NaN", detail)


def _layers_before(trace: Trace, theirs: Graph, name: str) -> list[Node]:
    results = {y for node in trace.observed.narrow_layers(theirs.outline.nodes) for y in node.outputs}
    return [theirs.outline.producers[y] for y in span(theirs.outline, name, results)[1] if y in results]


def _cancellation(trace: Trace, theirs: Graph) -> list[Culprit]:
    """The node that magnifies what it inherits the most."""
    gains = {}
    for name, row in trace.rows.items():
        inherited = [
            trace.rows[x].total for x in span(trace.graph.outline, name, trace.rows)[1] if x in trace.rows
        ]
        gains[name] = row.total / max(*inherited, trace.observed.unit(row.theirs), 0.0)
    final = max((row.total for name, row in trace.rows.items() if name in trace.graph.outputs), default=0.0)
    telling = [
        name for name, gain in gains.items() if gain >= _CANCELLING and trace.rows[name].total > 0.1 * final
    ]
    if not telling:
        return []
    row = trace.rows[name := max(telling, key=gains.__getitem__)]
    node = theirs.outline.producers[row.theirs]
    layers = trace.observed.narrow_layers(span(theirs.outline, row.theirs, trace.observed.held)[0])
    layers = layers or _layers_before(trace, theirs, row.theirs)
    detail = f"it magnifies the rounding error of its inputs {gains[name]:,.0f} times"
    return [
        Culprit.of(
            Finding(node, "cancellation", detail, pin(layers) if layers else ""), row.theirs, row.total, final
        )
    ]


def _rounding(trace: Trace, theirs: Graph, effects: Mapping[str, float]) -> list[Culprit]:
    """The layers that account for most of it."""
    nodes, made = {node.name: node for node in theirs.outline.nodes}, dict[str, float]()
    for row in trace.rows.values():
        made |= {node.name: row.made for node in span(theirs.outline, row.theirs, trace.observed.held)[0]}
    total, found = sum(effect**2 for effect in effects.values()), []
    for name in sorted(effects, key=effects.__getitem__, reverse=True)[:_MOST_LAYERS]:
        if total and (share := effects[name] ** 2 / total) > 0.02:
            finding = Finding(
                nodes[name], "rounding", f"{share:.0%} of what all layers add", pin([nodes[name]])
            )
            found.append(Culprit.of(finding, nodes[name].outputs[0], made.get(name, 0.0), effects[name]))
    return found
