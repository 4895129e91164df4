"""ONNX Runtime as an independent witness. The oracle shares our frontend, so it could share a misreading."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx

from tensorkiln.accuracy.measure import Truth, judge, own_limit, relative_error
from tensorkiln.accuracy.ties import roundings
from tensorkiln.errors import Error
from tensorkiln.frontend.source import Model
from tensorkiln.ir import flow
from tensorkiln.ir.graph import Graph, Scope, ancestry
from tensorkiln.ir.reference import evaluate
from tensorkiln.ir.types import Array, is_float

#: ONNX Runtime's own approximations reach 3e-4, as in Sigmoid near -10.
WITNESS_LIMIT = 1e-3


def import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


class Witness:
    """Runs the model as written, with no graph optimisation. `extra` tensors become outputs too."""

    def __init__(self, model: Model, extra: Sequence[str] = ()) -> None:
        self._model, self._extra, self._session = model, extra, None

    def _open(self) -> Any:
        runtime, model = import_onnxruntime(), self._model
        options = runtime.SessionOptions()
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        source: str | bytes = str(model.path)
        if self._extra or not model.path:
            # Two serialised messages, joined, parse as their merger.
            outputs = onnx.GraphProto(output=[onnx.ValueInfoProto(name=name) for name in self._extra])
            source = model.proto.SerializeToString() + onnx.ModelProto(graph=outputs).SerializeToString()
            if model.path:
                key = "session.model_external_initializers_file_folder_path"
                options.add_session_config_entry(key, str(model.path.parent))
        return runtime.InferenceSession(source, options, providers=["CPUExecutionProvider"])

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        try:
            session = self._session = self._session or self._open()
            return dict(
                zip((output.name for output in session.get_outputs()), session.run(None, dict(feeds)))
            )
        except Exception as error:  # ONNX Runtime's exceptions have no base class of their own.
            raise Error(
                f"ONNX Runtime cannot run the model: {str(error).strip().splitlines()[0][:300]}"
            ) from error


def rounded_tensors(model: Model, graph: Graph) -> list[str]:
    """Those whose ties the witness can be asked about."""
    names = {name for value in roundings(graph) for name in value.names} - set(graph.outputs)
    return [name for node in model.proto.graph.node for name in node.output if name in names]


def disagreement(found: Array, truth: Truth) -> float | None:
    """The error of the witness's output, if that is more than its approximations explain."""
    error = relative_error(found, truth.oracle)
    if is_float(found.dtype):
        # If the model overflows in its own types, the witness does too, and that is no misreading.
        return (
            error
            if min(error, relative_error(found, truth.own)) > max(WITNESS_LIMIT, own_limit(truth))
            else None
        )
    return None if judge("", found, truth, WITNESS_LIMIT).passed else error


def first_disagreement(model: Model, graph: Graph, feeds: Mapping[str, Array]) -> str | None:
    """The first node whose result the witness and the oracle differ on."""
    # What is made inside a branch cannot be asked for outside it.
    bodies = [body for step in graph.steps for body in flow.bodies(step) if isinstance(body, Scope)]
    inner = {value for body in bodies for value in ancestry(body.roots()) if value.serial > body.first_serial}
    named = {name: value for value in graph.values if value not in inner for name in value.names}
    nodes = {name: node for node in model.proto.graph.node for name in node.output if name in named}
    theirs = Witness(model, [name for name in nodes if name not in graph.outputs]).run(feeds)
    ours = evaluate(replace(graph, outputs={name: named[name] for name in nodes}), feeds, oracle=True)
    for name, node in nodes.items():
        if relative_error(theirs[name], ours[name]) > WITNESS_LIMIT:
            return f"node '{node.name or name}' ({node.op_type})"
    return None
