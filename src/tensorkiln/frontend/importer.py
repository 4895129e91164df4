"""Walks an ONNX graph and calls each node's lowering."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
import onnx_ir

from tensorkiln.config import ShapeRange
from tensorkiln.errors import Error
from tensorkiln.frontend import elementwise, indexing, linear, reductions, shapes, windows  # noqa: F401
from tensorkiln.frontend.profiles import Declared, input_shapes
from tensorkiln.frontend.registry import Context, Lowering, element_type, find
from tensorkiln.frontend.source import Model
from tensorkiln.ir.graph import Graph, Origin, Value
from tensorkiln.ir.primitives import Input
from tensorkiln.ir.types import F16, F32, Array

OLDEST_OPSET = 7


def import_model(source: Model, asked: Mapping[str, ShapeRange]) -> Graph:
    """The model as an unoptimised graph of primitives."""
    model = source.parsed()
    origins = _origins(model.graph)
    lowerings = _lowerings(source.label, model, origins)
    g = Context()
    inputs = _inputs(g, model.graph, asked)
    values = dict(inputs)

    def lookup(tensor: onnx_ir.Value) -> Value:
        name = tensor.name or ""
        if name not in values:
            if tensor.const_value is None:
                raise Error(f"nothing in the model produces the tensor '{name}'")
            values[name] = g.stored(name, _array(tensor.const_value))
            values[name].names.add(name)
        return values[name]

    for node in model.graph:
        g.origins = {origins[node]}
        g.output_names = [output.name or "" for output in node.outputs]
        try:
            operands = [lookup(tensor) if tensor and tensor.name else None for tensor in node.inputs]
            results = _lower(g, lowerings[node], node, operands)
        except Error as error:
            raise Error(f"{g.where}: {error}") from error
        except (TypeError, ValueError, IndexError, AttributeError, ZeroDivisionError) as error:
            # Lowerings assume what the operator's schema promises, such as ranks and list lengths.
            raise Error(f"{g.where} does not follow its operator's schema: {error}") from error
        for name, value in zip(g.output_names, results):
            values[name] = value
            value.names.add(name)
    outputs = {tensor.name or "": lookup(tensor) for tensor in model.graph.outputs}
    return Graph(inputs, outputs, g.checks, tuple(g.requirements.values()), g.rankings)


def _origins(graph: onnx_ir.Graph) -> dict[onnx_ir.Node, Origin]:
    """Nodes without a name go by their first output."""
    nodes = enumerate(onnx_ir.traversal.RecursiveGraphIterator(graph))
    return {
        n: Origin(i, n.name or next((o.name for o in n.outputs if o.name), ""), n.op_type) for i, n in nodes
    }


def _lowerings(
    label: str, model: onnx_ir.Model, origins: Mapping[onnx_ir.Node, Origin]
) -> dict[onnx_ir.Node, Lowering]:
    opset = model.opset_imports.get("", model.opset_imports.get("ai.onnx", OLDEST_OPSET))
    if not OLDEST_OPSET <= opset <= (newest := onnx.defs.onnx_opset_version()):
        raise Error(
            f"{label} uses opset {opset}; opsets {OLDEST_OPSET} to {newest} are supported\n"
            "Export it with another opset, or convert it with onnx.version_converter."
        )
    found = {}
    missing: dict[str, list[str]] = defaultdict(list)
    for node, origin in origins.items():
        if lowering := find(node.domain, node.op_type, opset):
            found[node] = lowering
        else:
            missing[f"{node.domain}.{node.op_type}".lstrip(".")].append(f"'{origin.name}'")
    if missing:
        lines = [
            f"  {op}: {', '.join(names[:3])}{f' and {len(names) - 3} more' if len(names) > 3 else ''}"
            for op, names in missing.items()
        ]
        advice = "Export the model without them; docs/operators.md lists what is supported."
        raise Error("\n".join([f"{label} has operators that are not supported:", *lines, advice]))
    return found


def _inputs(g: Context, graph: onnx_ir.Graph, asked: Mapping[str, ShapeRange]) -> dict[str, Value]:
    # Old models list every weight as an input too.
    tensors = {tensor.name or "": tensor for tensor in graph.inputs if tensor.name not in graph.initializers}
    sizes = input_shapes({name: _declared(tensor.shape) for name, tensor in tensors.items()}, asked)
    inputs = {}
    for name, tensor in tensors.items():
        try:
            if not isinstance(tensor.type, onnx_ir.TensorType) or not tensor.dtype:
                raise Error("only tensors with an element type are supported")
            inputs[name] = g.add(Input(name), [], element_type(tensor.dtype), sizes[name])
        except Error as error:
            raise Error(f"input '{name}': {error}") from error
    return inputs


def _declared(shape: onnx_ir.Shape | None) -> Declared | None:
    def size(dim: int | onnx_ir.SymbolicDim) -> int | str | None:
        if isinstance(dim, int):
            return dim if dim >= 0 else None
        # Some exporters write one placeholder for every unknown size.
        return None if dim.value in ("", "?", "-1", "None") else dim.value

    return None if shape is None else [size(dim) for dim in shape]


def _array(tensor: onnx_ir.TensorProtocol) -> Array:
    if isinstance(tensor, onnx_ir.ExternalTensor):
        stored = f"the weight '{tensor.name}' is stored in {tensor.location}"
        if not tensor.base_dir:
            raise Error(f"{stored}\nPass the model by its path, so that this file can be found.")
        if not Path(tensor.path).is_file():
            raise Error(f"{stored}, which is missing\nPut that file in {tensor.base_dir}, beside the model.")
    try:
        return tensor.numpy()
    except (OSError, ValueError, TypeError) as error:
        raise Error(
            f"cannot read the data of '{tensor.name}': {error}\nCopy or export the model again."
        ) from error


def _attribute(attribute: onnx_ir.Attr) -> Any:
    return _array(attribute.value) if attribute.type == onnx_ir.AttributeType.TENSOR else attribute.value


def _lower(g: Context, lowering: Lowering, node: onnx_ir.Node, operands: list[Value | None]) -> list[Value]:
    if unknown := [name for name in node.attributes if name not in lowering.signature.parameters]:
        raise Error(f"the attribute '{unknown[0]}' is not supported")
    while operands and operands[-1] is None:
        operands.pop()
    narrow = lowering.computes and any(x and x.dtype == F16 for x in operands)
    if narrow:
        operands = [x.cast(F32) if x and x.dtype == F16 else x for x in operands]
    returned = lowering.function(g, *operands, **{name: _attribute(a) for name, a in node.attributes.items()})
    results = [returned] if isinstance(returned, Value) else list(returned)
    if extra := [name for name in g.output_names[len(results) :] if name]:
        raise Error(f"its optional output '{extra[0]}' is not supported")
    return [x.cast(F16) if narrow and x.dtype == F32 else x for x in results]
