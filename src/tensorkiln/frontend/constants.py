"""A model's initializers and Constant nodes: their names, a copy of the model without them, and the way back."""

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_ir
from google.protobuf.message import Message

from tensorkiln.errors import Error
from tensorkiln.frontend.source import Model, true_inputs
from tensorkiln.ir.types import Array

Setter = Callable[[onnx_ir.TensorProtocol], None]


def _nodes(model: onnx_ir.Model) -> Iterator[onnx_ir.Node]:
    graphs: list[onnx_ir.Graph | onnx_ir.Function] = [model.graph, *model.functions.values()]
    return (node for graph in graphs for node in onnx_ir.traversal.RecursiveGraphIterator(graph))


def _set_attribute(node: onnx_ir.Node, tensor: onnx_ir.TensorProtocol) -> None:
    node.attributes["value"] = onnx_ir.AttrTensor("value", tensor)


def constants_of(model: onnx_ir.Model) -> Iterator[tuple[str, onnx_ir.TensorProtocol, Setter]]:
    """Each one's name, its tensor, and what replaces that. A name that branches share gets a number."""
    found: list[tuple[str | None, onnx_ir.TensorProtocol | None, Setter]] = [
        (value.name, value.const_value, partial(setattr, value, "const_value"))
        for graph in model.graphs()
        for value in graph.initializers.values()
    ]
    for node in _nodes(model):
        if node.op_type == "Constant" and (held := node.attributes.get("value")) and not held.is_ref():
            found.append((node.outputs[0].name, held.value, partial(_set_attribute, node)))
    counts: Counter[str] = Counter()
    for name, tensor, setter in found:
        if name and tensor is not None:
            counts[name] += 1
            yield name if counts[name] == 1 else f"{name}#{counts[name]}", tensor, setter


def structure_of(model: onnx_ir.Model) -> str:
    """A digest of all that a refit must keep: the nodes, how they are joined, and their attributes."""

    def described(node: onnx_ir.Node) -> str:
        attributes = {
            name: a.value.tobytes() if a.type == onnx_ir.AttributeType.TENSOR and not a.is_ref() else a.value
            for name, a in node.attributes.items()
            if a.type != onnx_ir.AttributeType.GRAPH and (node.op_type, name) != ("Constant", "value")
        }
        tensors = [[t.name if t else "" for t in each] for each in (node.inputs, node.outputs)]
        return repr((node.domain, node.op_type, tensors, sorted(attributes.items())))

    ends = [(t.name, t.dtype) for t in true_inputs(model.graph)], [t.name for t in model.graph.outputs]
    text = repr((ends, model.opset_imports.get(""), sorted(map(described, _nodes(model)))))
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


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


def _inner_tensors(nodes: Any) -> Iterator[tuple[str, onnx.TensorProto]]:
    for node in nodes:
        for attribute in node.attribute:
            if node.op_type == "Constant" and attribute.HasField("t"):
                yield node.output[0], attribute.t
            elif attribute.HasField("g"):
                yield from ((tensor.name, tensor) for tensor in attribute.g.initializer)
                yield from _inner_tensors(attribute.g.node)


def without_weights(source: Model, unused: Collection[str], stored: Collection[str]) -> bytes:
    """The `stored` keep only their types and shapes. This works on the protobuf, where it copies no weight."""

    def emptied(tensor: onnx.TensorProto) -> onnx.TensorProto:
        return onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)

    copy, graph = onnx.ModelProto(), source.proto.graph
    _copy(source.proto, copy, "graph")
    _copy(graph, copy.graph, "initializer", "value_info", "input")
    inner = [*_inner_tensors(copy.graph.node), *(x for f in copy.functions for x in _inner_tensors(f.node))]
    counts = Counter([*(name for name, _ in inner), *(tensor.name for tensor in graph.initializer)])
    gone = {
        name
        for name, n in counts.items()
        if name in stored and all(f"{name}#{i + 1}" in stored for i in range(1, n))
    }
    dropped = {
        tensor.name for tensor in graph.initializer if tensor.name in unused and counts[tensor.name] == 1
    }
    copy.graph.input.extend(tensor for tensor in graph.input if tensor.name not in dropped)
    copy.graph.initializer.extend(
        emptied(t) if t.name in gone else t for t in graph.initializer if t.name not in dropped
    )
    for name, tensor in inner:
        if name in gone:
            tensor.CopyFrom(emptied(tensor))
    try:
        if source.folder:
            onnx.load_external_data_for_model(copy, str(source.folder))
        return bytes(copy.SerializeToString())
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise Error(f"cannot copy the graph of {source.label} into the engine: {error}") from error


def restored(content: bytes, weights: Mapping[str, Array]) -> Model:
    """The model that an engine was built from, with these weights. They stay arrays, outside the protobuf."""

    def fill(model: onnx_ir.Model) -> None:
        for name, tensor, replace in constants_of(model):
            if name in weights:
                replace(
                    onnx_ir.Tensor(np.asarray(weights[name]).view(tensor.dtype.numpy()), name=tensor.name)
                )

    return Model("the engine's model", onnx.load_model_from_string(content), None, fill)
