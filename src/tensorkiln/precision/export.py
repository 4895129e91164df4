"""Writing a plan's INT8 layers into the ONNX model, as QuantizeLinear and DequantizeLinear nodes."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir

from tensorkiln.errors import Error
from tensorkiln.frontend.source import Model
from tensorkiln.ir import primitives as p
from tensorkiln.ir.builder import Builder
from tensorkiln.ir.evaluate import evaluate_values
from tensorkiln.ir.graph import Graph
from tensorkiln.ir.types import F32, Array
from tensorkiln.passes.forms import Scaled, quantised_weights
from tensorkiln.passes.precision import Choice
from tensorkiln.surgeon.edits import clean
from tensorkiln.surgeon.saving import load_weights

#: The first with a scale for each channel.
_OLDEST_OPSET = 13


def quantised(source: Model, graph: Graph, choices: Mapping[str, Choice]) -> tuple[onnx_ir.Model, int]:
    """With the number of nodes that were quantised. `choices` are by node name."""
    model = source.parsed()
    load_weights(model)
    if model.opset_imports.get("", _OLDEST_OPSET) < _OLDEST_OPSET:
        try:
            model = onnx_ir.from_proto(
                onnx.version_converter.convert_version(onnx_ir.to_proto(model), _OLDEST_OPSET)
            )
        except RuntimeError as error:
            raise Error(
                f"Q/DQ nodes need opset {_OLDEST_OPSET}, and ONNX cannot convert the model: {error}"
            ) from error
        model.ir_version = max(model.ir_version, 7)
    constants = {name: v for v in graph.values if v.static and v.dtype == F32 for name in v.names}
    count = 0
    for node in list(onnx_ir.traversal.RecursiveGraphIterator(model.graph)):
        choice = choices.get(node.name or node.outputs[0].name or "")
        is_turned = node.attributes.get_int("transA")
        if not choice or node.op_type not in ("Conv", "MatMul", "Gemm") or is_turned:
            continue
        if choice.form.precision == "fp8":
            raise Error("only INT8 layers can be written as ONNX\nLeave out FP8.")
        weights = constants.get(node.inputs[1].name or "") if node.inputs[1] else None
        if isinstance(choice.form, Scaled) and weights is not None and weights.rank > 1:
            _Editor(node, model.opset_imports[""]).quantise(
                evaluate_values([weights], {}, {})[0], choice.form, choice.means
            )
            count += 1
    clean(model)
    if not count:
        raise Error(
            "no Conv, MatMul or Gemm is in INT8, so there is nothing to write\nPermit int8, or raise the budget."
        )
    return model, count


class _Editor:
    def __init__(self, node: onnx_ir.Node, opset: int) -> None:
        assert node.graph is not None
        self._node, self._graph, self._opset = node, node.graph, opset
        self._names = (f"{node.outputs[0].name}/int8_{number}" for number in itertools.count())
        self._new: list[onnx_ir.Node] = []

    def _constant(self, array: Any) -> onnx_ir.Value:
        name = next(self._names)
        value = onnx_ir.val(name, const_value=onnx_ir.tensor(np.asarray(array, order="C"), name=name))
        self._graph.register_initializer(value)
        return value

    def _add(self, op_type: str, *inputs: Any, **attributes: Any) -> onnx_ir.Value:
        operands = [x if isinstance(x, onnx_ir.Value) else self._constant(x) for x in inputs]
        self._new.append(onnx_ir.node(op_type, operands, attributes, name=next(self._names)))
        self._new[-1].outputs[0].name = next(self._names)
        return self._new[-1].outputs[0]

    def _extreme(self, kind: str, rows: onnx_ir.Value) -> onnx_ir.Value:
        inputs: list[Any] = [rows, [1]] if self._opset >= 18 else [rows]
        axes = {} if self._opset >= 18 else {"axes": [1]}
        return self._add(kind, self._add(f"Reduce{kind}", *inputs, keepdims=0, **axes), np.float32(0))

    def quantise(self, w: Array, form: Scaled, means: tuple[float, ...]) -> None:
        node, add, attributes = self._node, self._add, self._node.attributes
        source, is_conv = node.inputs[0], node.op_type == "Conv"
        groups = attributes.get_int("group", 1) if is_conv else None
        is_turned = bool(attributes.get_int("transB", 0))
        g, w = Builder(), np.moveaxis(w, 1, -1) if is_conv else w.T if is_turned else w
        recipes = quantised_weights(
            g, g.add(p.Weight("", w), [], F32, w.shape), groups, form, means or (0.0,)
        )
        codes, scales, shift = evaluate_values(recipes, {}, {})
        codes = np.moveaxis(codes, -1, 1) if is_conv else codes.T if is_turned else codes
        by_channel = (-1, *[1] * (w.ndim - 2))

        step = np.float32(max(form.steps))
        x = (
            add("Mul", source, np.array(form.factors, F32).reshape(by_channel) * step)
            if form.steps[1:]
            else source
        )
        scale, zero, axis = step, np.uint8(form.zero), {}
        parameters: list[Any] = [scale, zero]
        if form.per_row:
            x, axis = add("Reshape", x, [-1, len(w)]), {"axis": 0}
            low = self._extreme("Min", x)
            rows = add(
                "Max",
                add("Div", add("Sub", self._extreme("Max", x), low), np.float32(254)),
                np.float32(1e-30),
            )
            parameters = [
                rows,
                add("Cast", add("Round", add("Div", add("Neg", low), rows)), to=onnx.TensorProto.UINT8),
            ]
        x = add("DequantizeLinear", add("QuantizeLinear", x, *parameters, **axis), *parameters, **axis)
        zeros, output_axis = np.zeros(scales.size, np.int8), int(not is_conv and not is_turned)
        weights = add("DequantizeLinear", codes, scales.ravel() / step, zeros, axis=output_axis)

        y = add(node.op_type, x, weights, *filter(None, node.inputs[2:]))
        self._new[-1].name = node.name
        self._new[-1].attributes.update(attributes)
        if form.per_row and node.op_type == "MatMul":
            y = add(
                "Reshape",
                y,
                add("Concat", add("Slice", add("Shape", source), [0], [-1]), [w.shape[1]], axis=0),
            )
        alpha = np.float32(attributes.get_float("alpha", 1.0))
        if form.outliers:
            y = add(
                "Add",
                y,
                add("MatMul", add("Gather", source, form.outliers, axis=-1), alpha * w[form.outliers]),
            )
        y = add("Add", y, alpha * shift.reshape(by_channel)) if means else y
        onnx_ir.convenience.replace_nodes_and_values(self._graph, node, [node], self._new, node.outputs, [y])
