"""The same model, written so that ONNX Runtime gives what ONNX's reference does."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir
from onnx_ir import DataType
from onnx_ir.passes.common import InlinePass

from tensorkiln.surgeon import shapes

#: Where each takes its two operands, and then their zero points.
_PRODUCTS = {
    "MatMulInteger": (0, 1, 2, 3),
    "ConvInteger": (0, 1, 2, 3),
    "QLinearMatMul": (0, 3, 2, 5),
    "QLinearConv": (0, 3, 2, 5),
    "QGemm": (0, 3, 2, 5),
}


class _Before:
    """Adds nodes in front of one."""

    def __init__(self, node: onnx_ir.Node) -> None:
        self._node, self._count = node, 0

    def __call__(self, op_type: str, *inputs: onnx_ir.Value | None, **attributes: Any) -> onnx_ir.Value:
        self._node.prepend(new := onnx_ir.node(op_type, inputs, attributes))
        new.name = new.outputs[0].name = f"{self._node.outputs[0].name}/for the witness/{self._count}"
        self._count += 1
        return new.outputs[0]


def _type_at(node: onnx_ir.Node, *places: int) -> DataType | None:
    """Inference stops at operators that ONNX does not define, but a zero point has its operand's type."""
    return next((x.dtype for n, x in enumerate(node.inputs) if n in places and x and x.dtype), None)


def _unmix(node: onnx_ir.Node) -> bool:
    """Adds 128 to the signed operand and to its zero point, which is 0 if it is left out."""
    (a, b, a_zero, b_zero), add = _PRODUCTS[node.op_type], _Before(node)
    if (_type_at(node, a, a_zero), _type_at(node, b, b_zero)) != (DataType.UINT8, DataType.INT8):
        return False
    node.resize_inputs(max(len(node.inputs), b_zero + 1))
    for place in (b, b_zero):
        shifted = add("Constant", value=onnx_ir.Tensor(np.array(128, np.int32)))
        if signed := node.inputs[place]:
            shifted = add("Add", add("Cast", signed, to=DataType.INT32), shifted)
        node.replace_input_with(place, add("Cast", shifted, to=DataType.UINT8))
    return True


def _interpolate_floats(node: onnx_ir.Node) -> bool:
    """The node becomes the cast that ends this, so that its output keeps its name and its readers."""
    dtype, add = _type_at(node, 0), _Before(node)
    if not dtype or not dtype.is_integer() or node.attributes.get_string("mode", "nearest") == "nearest":
        return False
    x = add(node.op_type, add("Cast", node.inputs[0], to=DataType.FLOAT), *node.inputs[1:], **node.attributes)
    # Round came with opset 11, and a tie may go either way.
    for fn, operand in (("Max", dtype.min), ("Min", dtype.max), ("Add", 0.5)):
        x = add(fn, x, add("Constant", value=onnx_ir.Tensor(np.array([operand], np.float32))))
    node.replace_input_with(0, add("Floor", x))
    node.resize_inputs(1)
    node.attributes.clear()
    node.op_type, node.attributes["to"] = "Cast", onnx_ir.AttrInt64("to", dtype)
    return True


#: By operator, what mends a node and says whether it had to.
Mends = Mapping[str, Callable[[onnx_ir.Node], bool]]

#: It saturates a product of uint8 by int8, on x86 CPUs that lack VNNI.
ON_SOME_CPUS: Mends = dict.fromkeys(_PRODUCTS, _unmix)
#: Everywhere, it also truncates integers that it interpolates.
ALL: Mends = {**ON_SOME_CPUS, "Resize": _interpolate_floats, "Upsample": _interpolate_floats}


def _has_any(nodes: Iterable[onnx.NodeProto], op_types: Collection[str]) -> bool:
    return any(n.op_type in op_types or any(_has_any(a.g.node, op_types) for a in n.attribute) for n in nodes)


def mended(proto: onnx.ModelProto, mends: Mends = ON_SOME_CPUS) -> onnx.ModelProto:
    """It is `proto` itself if that needs no change."""
    if not any(_has_any(part.node, mends) for part in (proto.graph, *proto.functions)):
        return proto
    InlinePass()(model := onnx_ir.from_proto(proto))
    shapes.infer_from_loaded(model)
    changes = [mends[node.op_type](node) for node in list(model.graph.all_nodes()) if node.op_type in mends]
    return onnx_ir.to_proto(model) if any(changes) else proto
