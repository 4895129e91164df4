"""For a suspect: the node at fault among those that made it, the cause where it can be known, and the cure."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln.blame.observed import UNITS, span
from tensorkiln.blame.trace import Suspect, Trace, difference
from tensorkiln.ir import dims
from tensorkiln.ir.evaluate import evaluate_values
from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.outline import Node
from tensorkiln.ir.types import F64, LARGEST_FP16, SMALLEST_FP16, Array, is_float

#: Among nodes that explain an error equally well, those that do the most work come first.
_LIKELIEST = (
    "Conv",
    "MatMul",
    "Gemm",
    "Einsum",
    "Attention",
    "Softmax",
    "Norm",
    "Pool",
    "Reduce",
    "QuantizeLinear",
)
#: A guess must have this correlation with the error.
_CONVINCING = 0.9
_NUDGE = 0.03


class Finding(NamedTuple):
    node: Node
    cause: str
    detail: str
    cure: str = ""


def pin(nodes: Sequence[Node]) -> str:
    return "--layer-precisions " + " ".join(shlex.quote(f"{node.name}:float32") for node in nodes)


def _likelihood(node: Node) -> int:
    return next((-rank for rank, word in enumerate(_LIKELIEST) if word in node.op_type), -len(_LIKELIEST))


def _peak(x: Array) -> float:
    return float(np.abs(x[np.isfinite(x)].astype(F64)).max(initial=0))


class Inquiry:
    """`theirs` is the graph that the runner ran, and `other` the label of the true model, if that is another."""

    def __init__(self, trace: Trace, suspect: Suspect, theirs: Graph, other: str | None) -> None:
        self._trace, self._suspect, self._graph, self._other = trace, suspect, theirs, other
        self._observed, row = trace.observed, suspect.row
        self.nodes, self._sources = span(theirs.outline, row.theirs, trace.pairing.taken)
        self._true_nodes = span(trace.graph.outline, row.name, trace.rows)[0]
        self._likeliest = max(self.nodes, key=_likelihood)
        self._found, self._expected = suspect.found, suspect.expected
        self._operands = [x for x in (suspect.given or {}).values() if is_float(x.dtype)]

    def finding(self) -> Finding:
        checks: list[Callable[[], Finding | None]] = [self._other_settings, self._other_nodes]
        if self._found.shape != self._expected.shape:
            checks.append(self._shape)
        elif is_float(self._expected.dtype):
            checks.insert(1, self._overflow)
            checks += [self._underflow, self._clipping, self._guess, self._edges]
        found = next(filter(None, (check() for check in checks)), None)
        return found or Finding(self._likeliest, "", "its result is not what its inputs give")

    def _guess(self) -> Finding | None:
        """Each tensor and constant on the way is nudged, to see which of them moves the result as the error does."""
        suspect, values, guesses = self._suspect, dict(self._trace.graph.named), []
        if self._other or (given := suspect.given) is None:
            return None
        clean = self._trace.local(suspect.value, given)
        error = np.nan_to_num(self._found - clean).clip(-1e30, 1e30).ravel()

        def fit(value: Value, nudge: Callable[[Array], Array]) -> tuple[float, float]:
            """The correlation with the error, and how many such nudges that is."""
            moved = self._trace.local(suspect.value, given, lambda v, x: nudge(x) if v is value else x)
            change = np.nan_to_num(moved - clean).clip(-1e30, 1e30).ravel()
            size, overlap = float(np.linalg.norm(change)) or 1.0, float(change @ error)
            return abs(overlap) / size / (float(np.linalg.norm(error)) or 1.0), overlap / size**2

        for node in self.nodes:
            constants = [x for x in node.inputs if x in self._graph.outline.constants]
            for name in (x for x in (*constants, *node.outputs) if x in values and is_float(values[x].dtype)):
                what = f"'{name}'" if name in constants else "its result"
                match, count = fit(values[name], lambda x: x * (1 + _NUDGE))
                guesses.append(
                    (
                        match,
                        Finding(
                            node, "scale", f"it is as if {what} were {1 + count * _NUDGE:.3g} times as large"
                        ),
                    )
                )
                if node.op_type == "Add" and name not in constants:
                    match, _ = fit(values[name], lambda x: x + _NUDGE * np.abs(x).mean())
                    guesses.append((match, Finding(node, "offset", "it is as if it added another number")))
        best = max((match for match, _ in guesses), default=0.0)
        near = [
            found
            for match, found in guesses
            if best >= _CONVINCING and match >= best - 0.1 * (1 - best) - 1e-4
        ]
        return max(near, key=lambda found: _likelihood(found.node), default=None)

    def _widen(self, node: Node) -> str:
        """The flag that keeps this tensor, or the work on it, in FP32."""
        if self._observed.plan is None:
            return f"--precision-constraints obey {pin([node])}"
        outline, names = self._graph.outline, [self._suspect.row.theirs]
        layers = self._observed.narrow_layers(span(outline, names[0], self._observed.held)[0])
        readers: list[Node] = []
        # A tensor is narrow for the sake of the products that read it, perhaps through views and pools.
        for _ in range(4 * (self._observed.held.get(names[0]) != "fp32")):
            following = [reader for name in names for reader in outline.consumers[name]]
            readers += self._observed.narrow_layers(following)
            names = [name for reader in following if reader not in readers for name in reader.outputs] * (
                not readers
            )
        is_own_type = self._found.dtype.itemsize < 4 or not (layers or readers)
        return "make this node compute in float32, in the model" if is_own_type else pin([*layers, *readers])

    def _shape(self) -> Finding:
        shapes = (dims.show(x.shape) for x in (self._found, self._expected))
        return Finding(self._likeliest, "shape", "its result has shape {} and should have {}".format(*shapes))

    def _overflow(self) -> Finding | None:
        wrong = ~np.isfinite(self._found) & np.isfinite(self._expected)
        result, operand = _peak(self._expected), max(map(_peak, self._operands), default=0.0)
        inner = ((n, self._observed.tensors.get(n.outputs[0], ())) for n in self.nodes[:0:-1])
        spoilt = next((n for n, arrays in inner if any(not (x < np.inf).all() for x in arrays)), None)
        # Some runtimes saturate in place of overflowing.
        if not (wrong.any() or spoilt or result > LARGEST_FP16 >= _peak(self._found) > 0.99 * LARGEST_FP16):
            return None
        node = spoilt or self._likeliest
        if (peak := max(result, operand)) > LARGEST_FP16:
            what = "its result reaches" if result > LARGEST_FP16 else "its operands reach"
            detail = f"{what} {peak if result <= LARGEST_FP16 else result:.3g}"
            detail += f", and FP16 ends at {LARGEST_FP16:,.0f}" * (peak < 3e38)
            return Finding(node, "overflow", detail, self._widen(node))
        cause = "first NaN" if wrong.any() and np.isnan(self._found[wrong]).all() else "overflow"
        return Finding(node, cause, "it gives numbers that are not finite, and should be", self._widen(node))

    def _underflow(self) -> Finding | None:
        if self._observed.unit(self._suspect.row.theirs) != UNITS["fp16"]:
            return None
        sizes = [peak for peak in map(_peak, [self._expected, *self._operands]) if peak]
        if not sizes or min(sizes) > SMALLEST_FP16:
            return None
        detail = f"it works on numbers below {min(sizes):.2g}, and FP16 loses bits below {SMALLEST_FP16:.2g}"
        return Finding(self._likeliest, "underflow", detail, self._widen(self._likeliest))

    def _clipping(self) -> Finding | None:
        plan, cure = self._observed.plan, "calibrate on inputs like these"
        for node in self._observed.narrow_layers(self.nodes):
            seen = plan.calibration.layers.get(node.name) if plan and plan.calibration else None
            reach = max(map(_peak, self._operands[:1]), default=0.0)
            if plan and seen and plan.layers[node.name].scheme == "fixed" and reach > 1.5 * seen.clip:
                detail = f"its input reaches {reach:.3g}, and calibration covers {seen.clip:.3g}"
                return Finding(node, "clipping", detail, f"{cure}, or {pin([node])}")
        # Clipping leaves the error in a few large elements, and pulls all of those towards zero.
        found, expected = (
            np.nan_to_num(x.astype(F64)).clip(-1e30, 1e30) for x in (self._found, self._expected)
        )
        squares, sizes = (found - expected) ** 2, np.abs(expected)
        is_far = squares > 0.25 * squares.mean()
        pulled = is_far & (np.abs(found) < sizes) & (found * expected > 0) & (sizes > sizes.mean())
        if is_far.mean() > 0.3 or squares[pulled].sum() < 0.85 * squares.sum():
            return None
        losses = np.sqrt(squares) / np.maximum(sizes, 1e-30)
        if not pulled.any() or np.median(losses) > 0.05 * np.median(losses[pulled]):
            return None
        node = self._likeliest
        peaks = _peak(found[pulled]), _peak(expected[pulled])
        detail = f"its peaks are cut short: they reach {peaks[0]:.3g} and should reach {peaks[1]:.3g}"
        is_calibrated = self._observed.unit(self._suspect.row.theirs) >= UNITS["int8"]
        return Finding(node, "clipping", detail, f"{cure}, or {self._widen(node)}" * is_calibrated)

    def _edges(self) -> Finding | None:
        if (
            not any("Conv" in n.op_type or "Pool" in n.op_type for n in self.nodes)
            or min(self._found.shape[2:], default=0) < 3
        ):
            return None
        squares = (self._found.astype(F64) - self._expected) ** 2
        inside = squares[(..., *[slice(1, -1)] * (squares.ndim - 2))]
        if not inside.mean() < 0.01 * squares.mean():
            return None
        return Finding(self._likeliest, "padding", "its result is wrong only at the edges")

    def _other_nodes(self) -> Finding | None:
        ours, true = (Counter(node.op_type for node in nodes) for nodes in (self.nodes, self._true_nodes))
        if not self._other:
            return None
        if added := [node for node in self.nodes if (ours - true)[node.op_type]]:
            node, lost = max(added[::-1], key=_likelihood), ", ".join(true - ours)
            if node.op_type == "QuantizeLinear":
                return Finding(node, "quantisation", f"{self._other} does not quantise here")
            return Finding(
                node, "edit", f"{self._other} has " + (f"{lost} here" if lost else "no such node here")
            )
        if lost := ", ".join(true - ours):
            return Finding(self.nodes[0], "edit", f"{self._other} also has {lost} before or in it")
        return None

    def _other_settings(self) -> Finding | None:
        if not self._other or sorted(n.op_type for n in self.nodes) != sorted(
            n.op_type for n in self._true_nodes
        ):
            return None
        for node, original in zip(
            *(sorted(each, key=lambda n: n.op_type) for each in (self.nodes, self._true_nodes))
        ):
            if detail := self._changed(node, original):
                return Finding(node, "edit", detail)
        return None

    def _changed(self, node: Node, original: Node) -> str:
        details = [
            f"{name} is {_shown(ours)}, and {_shown(true)} in {self._other}"
            for name in {**original.attributes, **node.attributes}
            if (ours := node.attributes.get(name)) != (true := original.attributes.get(name))
        ]
        graphs = dict(self._graph.named), dict(self._trace.graph.named)
        for names in zip(node.inputs, original.inputs):
            values = [
                graph[name] for graph, name in zip(graphs, names) if name in graph and graph[name].static
            ]
            a, b = evaluate_values(values, {}, {}) if len(values) == 2 else (np.zeros(0),) * 2
            if a.size == b.size == 1 and a.item() != b.item():
                details.insert(
                    0, f"'{names[0]}' is {_shown(a.item())}, and {_shown(b.item())} in {self._other}"
                )
            elif a.shape == b.shape and (error := difference(a, b)):
                details.insert(0, f"'{names[0]}' differs by {error:.2g} from that in {self._other}")
        return "; ".join(details[:2])


def _shown(value: object) -> str:
    return "not set" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)
