"""An ONNX model's floats as float16."""

import numpy as np
import onnx
import onnx_ir

from tensorkiln.frontend.constants import constants_of
from tensorkiln.frontend.source import read_tensor
from tensorkiln.ir.types import F16, LARGEST_FP16
from tensorkiln.surgeon import shapes
from tensorkiln.surgeon.edits import clean

_SINGLE, _HALF = onnx_ir.DataType.FLOAT, onnx_ir.DataType.FLOAT16
#: Sizes and sums of integers are too large for float16 to hold exactly, and quantisation scales too small.
_EXACT = ("Shape", "Size", "MatMulInteger", "ConvInteger", "DynamicQuantizeLinear")


def _exact_nodes(graph: onnx_ir.Graph) -> set[onnx_ir.Node]:
    """Those that work only on such numbers and on constants. The graph is in order."""
    found: set[onnx_ir.Node] = set()
    for node in graph:
        makers = [x.producer() for x in node.inputs if x and not x.is_initializer()]
        if node.op_type in _EXACT or (makers and found.issuperset(makers)):
            found.add(node)
    return found


def _parameters(node: onnx_ir.Node, opset: int) -> tuple[list[bool], list[bool]]:
    """For each input and output, whether it can be float16 when the node's other floats are."""
    never = [False] * len(node.inputs), [False] * len(node.outputs)
    has_body = any(
        a.type in (onnx_ir.AttributeType.GRAPH, onnx_ir.AttributeType.TENSOR)
        for a in node.attributes.values()
    )
    if (
        node.domain
        or has_body
        or node.attributes.get_string("reduction", "none") != "none"  # It would add up in float16.
        or not onnx.defs.has(node.op_type, opset)
        or any(x.dtype is None for x in (*node.inputs, *node.outputs) if x and x.name)
    ):
        return never
    schema = onnx.defs.get_schema(node.op_type, opset)

    def kinds(
        values: list[onnx_ir.Value | None], formal: list[onnx.defs.OpSchema.FormalParameter]
    ) -> list[str | None]:
        paired = ((x, formal[min(place, len(formal) - 1)]) for place, x in enumerate(values))
        return [
            p.type_str
            if x and x.type == onnx_ir.TensorType(_SINGLE) and "tensor(float16)" in p.types
            else None
            for x, p in paired
        ]

    inputs, outputs = (
        kinds(list(node.inputs), list(schema.inputs)),
        kinds(list(node.outputs), list(schema.outputs)),
    )
    # The floats in a sequence stay, and so must those that are tied to them.
    if any(
        x and isinstance(x.type, onnx_ir.SequenceType | onnx_ir.OptionalType)
        for x in (*node.inputs, *node.outputs)
    ):
        return never
    # An output whose type comes from an attribute does not follow its inputs.
    if any(kind and kind not in inputs for kind in outputs) and node.op_type != "Cast":
        return never
    return [kind is not None for kind in inputs], [kind is not None and kind in inputs for kind in outputs]


def halve(model: onnx_ir.Model) -> list[str]:
    """Changes the model, and names the constants that it had to clamp. Inputs, outputs, the insides of branches
    and loops, and operators that have no float16 keep float32, behind casts."""
    onnx_ir.passes.common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    clean(model)
    shapes.infer(model)
    graph, clamped = model.graph, []
    tensors = {name: tensor for name, tensor, _ in constants_of(model)}
    exact, opset = _exact_nodes(graph), model.opset_imports.get("", 1)
    plans = [(node, *_parameters(node, opset)) for node in graph if node not in exact]
    halves: dict[onnx_ir.Value, onnx_ir.Value] = {}

    def half_of(value: onnx_ir.Value) -> onnx_ir.Value:
        if value not in halves:
            new = halves[value] = onnx_ir.val(f"{value.name}/fp16", _HALF, value.shape)
            if value.is_initializer():
                array = read_tensor(tensors[value.name or ""])
                too_large = np.isfinite(array) & (np.abs(array) > LARGEST_FP16)
                clamped.extend([value.name or ""] * bool(too_large.any()))
                new.const_value = onnx_ir.tensor(
                    np.where(too_large, np.sign(array) * LARGEST_FP16, array).astype(F16)
                )
                graph.register_initializer(new)
            else:
                graph.append(onnx_ir.node("Cast", [value], {"to": int(_HALF)}, outputs=[new]))
        return halves[value]

    for node, inputs, outputs in plans:
        if not any(inputs):
            continue
        operands = [half_of(x) if x and is_half else x for x, is_half in zip(node.inputs, inputs)]
        for place, operand in enumerate(operands):
            node.replace_input_with(place, operand)
        for result in (y for y, is_half in zip(node.outputs, outputs) if is_half):
            single = onnx_ir.val(result.name or "", _SINGLE, result.shape)
            result.replace_all_uses_with(single, replace_graph_outputs=True)
            result.name, result.type, halves[single] = (
                f"{single.name}/fp16",
                onnx_ir.TensorType(_HALF),
                result,
            )
            graph.append(onnx_ir.node("Cast", [result], {"to": int(_SINGLE)}, outputs=[single]))
    graph.sort()
    clean(model)
    # What is now only float16 takes the name that it had.
    for single, half in halves.items():
        if not single.uses() and not single.is_graph_output() and not single.is_graph_input() and half.graph:
            half.name = single.name
    return clamped
