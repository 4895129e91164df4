"""What is wrong with a model, by ONNX's checker and by ONNX Runtime, node by node."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx
import onnx_ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from tensorkiln.accuracy.witness import Witness
from tensorkiln.errors import Error
from tensorkiln.frontend.source import Model, true_inputs
from tensorkiln.ir.types import Array
from tensorkiln.surgeon import saving
from tensorkiln.surgeon.reduction import Reduction, name_of, reads


@dataclass
class Findings:
    """In the form of Polygraphy's report, whose names for the sources are kept."""

    entries: list[dict[str, Any]] = field(default_factory=list)
    passing: list[str] = field(default_factory=list)
    failing: list[str] = field(default_factory=list)

    def add(self, level: str, source: str, message: str, nodes: Sequence[str] = ()) -> None:
        self.entries.append(
            {"level": level, "source": source, "message": message} | ({"nodes": list(nodes)} if nodes else {})
        )
        if level == "exception":
            self.failing += [name for name in nodes if name not in self.failing]

    @property
    def is_valid(self) -> bool:
        return all(entry["level"] != "exception" for entry in self.entries)

    def report(self) -> dict[str, Any]:
        return {"summary": {"passing": self.passing, "failing": self.failing}, "lint_entries": self.entries}


def lint(
    source: Model, feeds: Callable[[], Mapping[str, Array]], providers: Sequence[str], findings: Findings
) -> None:
    nodes = source.proto.graph.node
    for name in (name for name, count in Counter(node.name for node in nodes).items() if name and count > 1):
        findings.add("exception", "onnx_graphsurgeon", f"Duplicate node name '{name}'", [name])
    try:
        model = source.parsed()
        saving.load_weights(model)
    except Error as error:
        findings.add("exception", "onnx_loader", str(error))
        return
    if objection := saving.objection(model):
        findings.add("exception", "onnx_checker", objection)
    whole = onnx_ir.to_proto(model)
    _find_unused(model, findings)
    try:
        given = feeds()
    except Error as error:
        findings.add("exception", "onnxruntime", f"no node was run, for lack of inputs: {error}")
        return
    try:
        Witness(source, providers=providers).run(given)
        findings.passing = [name for name in map(name_of, nodes) if name not in findings.failing]
    except Error as error:
        _run_nodes(whole, given, providers, findings)
        if findings.is_valid:
            findings.add("exception", "onnxruntime", str(error))


def _find_unused(model: onnx_ir.Model, findings: Findings) -> None:
    before = {node: node.name or node.outputs[0].name or "" for node in model.graph if node.outputs}
    RemoveUnusedNodesPass()(model)
    if unused := [name for node, name in before.items() if node.graph is None]:
        findings.add("warning", "onnx_graphsurgeon", "Does not affect outputs, can be removed.", unused)
    for tensor in true_inputs(model.graph):
        if not tensor.uses() and not tensor.is_graph_output():
            findings.add(
                "warning",
                "onnx_graphsurgeon",
                f"Input: '{tensor.name}' does not affect outputs, can be removed.",
            )


def _run_nodes(
    proto: onnx.ModelProto, feeds: Mapping[str, Array], providers: Sequence[str], findings: Findings
) -> None:
    """Each node is a model of its own. One that depends on a failure is not run."""
    values = dict(feeds)
    parts = Reduction(proto, values)
    last_use = {name: number for number, node in enumerate(parts.nodes) for name in reads(node)}
    for number, node in enumerate(parts.nodes):
        if (part := parts.part([number], has_run=False)) is None:
            continue
        try:
            values |= Witness(Model("", part.proto, None), providers=providers).run(part.feeds)
            findings.passing += [name_of(node)] * (name_of(node) not in findings.failing)
        except Error as error:
            findings.add("exception", "onnxruntime", str(error), [name_of(node)])
        for name in reads(node):
            if last_use[name] == number:
                values.pop(name, None)
