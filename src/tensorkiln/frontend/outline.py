"""The ONNX graph in outline, and as a copy without its weights that an engine can carry."""

import hashlib
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import onnx
import onnx_ir
from google.protobuf.message import Message

from tensorkiln.errors import Error
from tensorkiln.frontend.source import Model
from tensorkiln.ir.graph import Origin
from tensorkiln.ir.outline import Node, Outline
from tensorkiln.ir.types import Array

#: The mark of a tensor whose data lies among the engine's weights.
_ELSEWHERE = "in the engine"
_RANDOM = ("Random", "Bernoulli", "Multinomial")


def outline(source: Model, origins: Mapping[onnx_ir.Node, Origin], weights: Mapping[str, Array]) -> Outline:
    nodes: list[Node] = []
    constants: set[str] = set()
    for node, origin in origins.items():
        inputs, outputs = (
            tuple(t.name or "" if t else "" for t in each) for each in (node.inputs, node.outputs)
        )
        attributes = {name: a.value for name, a in node.attributes.items() if _is_plain(a.value)}
        nodes.append(Node(origin.name, node.op_type, inputs, outputs, attributes))
        constants.update(t.name or "" for t in node.inputs if t and t.const_value is not None)
        has_body = any(a.type == onnx_ir.AttributeType.GRAPH for a in node.attributes.values())
        if (
            constants.issuperset(filter(None, inputs))
            and not has_body
            and not node.op_type.startswith(_RANDOM)
        ):
            constants.update(outputs)
    # Any training changes nearly every element, so a few from each weight tell two models apart.
    samples = {x.flat[:: x.size // 64 + 1].tobytes() for x in weights.values()}
    fingerprint = hashlib.blake2b(b"".join(sorted(samples)), digest_size=8).hexdigest()
    used = {name for node in nodes for name in node.inputs}
    return Outline(tuple(nodes), frozenset(constants), fingerprint, partial(_without_weights, source, used))


def _is_plain(value: Any) -> bool:
    return all(
        isinstance(x, int | float | str) for x in (value if isinstance(value, tuple | list) else [value])
    )


def _copy(source: Any, destination: Any, *but: str) -> None:
    for field in source.DESCRIPTOR.fields:
        if field.name in but:
            continue
        if not field.has_presence:
            getattr(destination, field.name).extend(getattr(source, field.name))
        elif source.HasField(field.name) and isinstance(value := getattr(source, field.name), Message):
            getattr(destination, field.name).CopyFrom(value)
        elif source.HasField(field.name):
            setattr(destination, field.name, value)


def _constants(graph: onnx.GraphProto) -> list[tuple[str, onnx.TensorProto]]:
    held = ((node.output[0], a) for node in graph.node if node.op_type == "Constant" for a in node.attribute)
    return [(name, attribute.t) for name, attribute in held if attribute.name == "value"]


def _without_weights(source: Model, used: Collection[str], stored: Collection[str]) -> bytes:
    def placeholder(tensor: onnx.TensorProto) -> onnx.TensorProto:
        return onnx.TensorProto(
            name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, doc_string=_ELSEWHERE
        )

    copy, graph = onnx.ModelProto(), source.proto.graph
    _copy(source.proto, copy, "graph")
    _copy(graph, copy.graph, "initializer", "value_info", "input")
    outputs = {tensor.name for tensor in graph.output}
    unused = {t.name for t in graph.initializer if t.name not in used and t.name not in outputs}
    copy.graph.input.extend(tensor for tensor in graph.input if tensor.name not in unused)
    copy.graph.initializer.extend(
        placeholder(t) if t.name in stored else t for t in graph.initializer if t.name not in unused
    )
    for name, tensor in _constants(copy.graph):
        if name in stored:
            tensor.CopyFrom(placeholder(tensor))
    try:
        if source.path:
            onnx.load_external_data_for_model(copy, str(source.path.resolve().parent))
        return bytes(copy.SerializeToString())
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise Error(f"cannot copy the graph of {source.label} into the engine: {error}") from error


def restored(label: str, content: bytes, weights: Mapping[str, Array]) -> Model:
    """The model that an engine was built from."""
    proto = onnx.load_model_from_string(content)
    for name, tensor in (*((t.name, t) for t in proto.graph.initializer), *_constants(proto.graph)):
        if tensor.doc_string == _ELSEWHERE:
            array = weights[name].view(onnx_ir.DataType(tensor.data_type).numpy())
            tensor.raw_data, tensor.doc_string = onnx_ir.tensor(array).tobytes(), ""
    return Model(label, proto, None)
