"""The same model with no product of uint8 by int8, which ONNX Runtime saturates on x86 CPUs that lack VNNI."""

from collections.abc import Iterable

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


def _has_products(nodes: Iterable[onnx.NodeProto]) -> bool:
    return any(n.op_type in _PRODUCTS or any(_has_products(a.g.node) for a in n.attribute) for n in nodes)


def _type_at(node: onnx_ir.Node, *places: int) -> DataType | None:
    """Inference stops at operators that ONNX does not define, but a zero point has its operand's type."""
    return next((x.dtype for n, x in enumerate(node.inputs) if n in places and x and x.dtype), None)


def _make_unsigned(node: onnx_ir.Node, place: int) -> None:
    """Adds 128 to an input, which is 0 if it is left out."""

    def add(
        op_type: str, *inputs: onnx_ir.Value, **attributes: DataType | onnx_ir.TensorProtocol
    ) -> onnx_ir.Value:
        node.prepend(new := onnx_ir.node(op_type, inputs, attributes))
        new.name = new.outputs[0].name = f"{node.outputs[0].name}/unsigned/{place}/{len(made)}"
        made.append(new)
        return new.outputs[0]

    made: list[onnx_ir.Node] = []
    node.resize_inputs(max(len(node.inputs), place + 1))
    shifted = add("Constant", value=onnx_ir.Tensor(np.array(128, np.int32)))
    if signed := node.inputs[place]:
        shifted = add("Add", add("Cast", signed, to=DataType.INT32), shifted)
    node.replace_input_with(place, add("Cast", shifted, to=DataType.UINT8))


def unmixed(proto: onnx.ModelProto) -> onnx.ModelProto:
    """It is `proto` itself if that has no integer product. An operand and its zero point move together."""
    if not any(_has_products(part.node) for part in (proto.graph, *proto.functions)):
        return proto
    InlinePass()(model := onnx_ir.from_proto(proto))
    shapes.infer_from_loaded(model)
    for node in [node for node in model.graph.all_nodes() if node.op_type in _PRODUCTS]:
        a, b, a_zero, b_zero = _PRODUCTS[node.op_type]
        if (_type_at(node, a, a_zero), _type_at(node, b, b_zero)) == (DataType.UINT8, DataType.INT8):
            _make_unsigned(node, b)
            _make_unsigned(node, b_zero)
    return onnx_ir.to_proto(model)
