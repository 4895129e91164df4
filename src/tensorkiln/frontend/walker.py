"""Walks ONNX nodes, in graphs, subgraphs and functions alike, and calls each one's lowering."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import onnx_ir

from tensorkiln.errors import Error
from tensorkiln.frontend import functions, registry, scopes
from tensorkiln.frontend.constants import constants_of
from tensorkiln.frontend.context import Context, Unsupported
from tensorkiln.frontend.scopes import Held, Operand
from tensorkiln.frontend.source import read_tensor, true_inputs
from tensorkiln.ir.graph import Origin, Value
from tensorkiln.ir.narrow import BF16
from tensorkiln.ir.types import F16, F32, Array, is_float, is_plain

#: Functions may call each other this deeply.
DEEPEST_CALL = 64
#: Functions, loops whose shapes change and branches of different rank all read nodes more than once. A model
#: may cause this many readings for each of its own nodes, beyond an allowance that any model has.
READINGS_PER_NODE = 64
READINGS_ALLOWED = 100_000


class Located(Error):
    """An error that already names its node."""

    def __init__(self, message: str, origin: Origin | None = None) -> None:
        super().__init__(message)
        self.origin = origin


class LocatedUnsupported(Located, Unsupported):
    pass


@dataclass(frozen=True)
class Frame:
    """Inside a function: its `attributes`, and the node of the model that it is the work of."""

    values: ChainMap[onnx_ir.Value, Operand]
    opsets: Mapping[str, int]
    attributes: Mapping[str, onnx_ir.Attr]
    caller: Origin | None = None
    depth: int = 0

    def with_values(self, tensors: Sequence[onnx_ir.Value], operands: Sequence[Operand]) -> Frame:
        padded = [*operands, *[None] * len(tensors)]
        return replace(self, values=self.values.new_child(dict(zip(tensors, padded))))


class Walker:
    def __init__(self, g: Context, model: onnx_ir.Model, origins: Mapping[onnx_ir.Node, Origin]) -> None:
        self.g, self._model, self._origins = g, model, origins
        self._arrays: dict[int, tuple[onnx_ir.TensorProtocol, Array]] = {}
        self._names = {id(tensor): name for name, tensor, _ in constants_of(model)}
        self._readings_left = READINGS_ALLOWED + READINGS_PER_NODE * len(origins)

    def run_model(self, inputs: Mapping[onnx_ir.Value, Operand]) -> list[Operand]:
        frame = Frame(ChainMap(dict(inputs)), functions.opsets_of(self._model), {})
        return self._run(list(self._model.graph), self._model.graph.outputs, frame)

    def _run(
        self, nodes: Sequence[onnx_ir.Node], outputs: Sequence[onnx_ir.Value], frame: Frame
    ) -> list[Operand]:
        g = self.g
        for position, node in enumerate(nodes):
            origin = frame.caller or self._origins[node]
            g.origins, g.output_names = {origin}, [output.name or "" for output in node.outputs]
            for tensor in filter(None, node.inputs):
                if isinstance(value := frame.values.get(tensor), Held) and len(value.options) > 1:
                    return scopes.for_each_option(
                        g, value, partial(self._continue, tensor, nodes[position:], outputs, frame)
                    )
            try:
                results = self._lower(node, frame)
            except Located:
                raise
            except Error as error:
                kind = LocatedUnsupported if isinstance(error, Unsupported) else Located
                raise kind(f"{origin}: {error}", origin) from error
            except (
                TypeError,
                ValueError,
                IndexError,
                AttributeError,
                ZeroDivisionError,
                OverflowError,
            ) as error:
                # Lowerings assume what the operator's schema promises, such as ranks and list lengths.
                raise Located(f"{origin} does not follow its operator's schema: {error}", origin) from error
            for tensor, result in zip(node.outputs, results):
                frame.values[tensor] = result
                if isinstance(result, Held) and min(result.options) >= 0:
                    result = result.handle  # A tensor whose rank depends on a branch.
                if isinstance(result, Value) and tensor.name and not frame.caller:
                    result.names.add(tensor.name)
                    g.tensors[tensor.name] = result
        return [self._operand(tensor, frame) for tensor in outputs]

    def _continue(
        self,
        tensor: onnx_ir.Value,
        nodes: Sequence[onnx_ir.Node],
        outputs: Sequence[onnx_ir.Value],
        frame: Frame,
        now: Operand,
    ) -> list[Operand]:
        return self._run(nodes, outputs, frame.with_values([tensor], [now]))

    def _operand(self, tensor: onnx_ir.Value | None, frame: Frame) -> Operand:
        if tensor is None or not tensor.name:
            return None
        if tensor in frame.values:
            return frame.values[tensor]
        if tensor.const_value is None:
            raise Unsupported(f"nothing in the model produces the tensor '{tensor.name}'")
        value = self.g.stored(tensor.name, self._array(tensor.const_value))
        value.names.add(tensor.name)
        if not frame.caller:
            self.g.tensors[tensor.name] = value
        return value

    def _array(self, tensor: onnx_ir.TensorProtocol) -> Array:
        """Read once, however often its node is."""
        if id(tensor) not in self._arrays:
            self._arrays[id(tensor)] = (tensor, array := read_tensor(tensor))
            if id(tensor) in self._names:
                self.g.weight_names[id(array)] = self._names[id(tensor)]
        return self._arrays[id(tensor)][1]

    def _lower(self, node: onnx_ir.Node, frame: Frame) -> Sequence[Operand]:
        self._readings_left -= 1
        if self._readings_left < 0:
            raise Unsupported("the model's functions and branches expand to too many nodes")
        operands = [self._operand(tensor, frame) for tensor in node.inputs]
        referred = {
            n: frame.attributes.get(a.ref_attr_name or "") if a.is_ref() else a
            for n, a in node.attributes.items()
        }
        attributes = {name: attribute for name, attribute in referred.items() if attribute is not None}
        domain = functions.domain_of(node)
        opset = frame.opsets.get(domain, 1)
        if local := self._model.functions.get(node.op_identifier()):
            defaults = {name: a for name, a in local.attributes.items() if a.value is not None}
            functions.check_attributes(attributes, lambda name: name in local.attributes)
            return self._call(local, node, operands, defaults | attributes, frame)
        if lowering := registry.find(functions.full_name(node), opset):
            return self._apply(lowering, operands, {n: self._plain(a, frame) for n, a in attributes.items()})
        if schema := functions.schema_with_body(domain, node.op_type, opset):
            body, attributes = functions.standard_body(schema, node, opset, operands, attributes)
            return self._call(body, node, operands, attributes, frame)
        raise Unsupported(f"it is defined through {functions.full_name(node)}, which is not supported")

    def _call(
        self,
        function: onnx_ir.Function,
        node: onnx_ir.Node,
        operands: Sequence[Operand],
        attributes: Mapping[str, onnx_ir.Attr],
        frame: Frame,
    ) -> list[Operand]:
        if frame.depth >= DEEPEST_CALL:
            raise Unsupported(f"functions call each other more than {DEEPEST_CALL} deep")
        opsets, caller = (
            {**frame.opsets, **functions.opsets_of(function)},
            frame.caller or self._origins[node],
        )
        inner = Frame(ChainMap(), opsets, attributes, caller, frame.depth + 1).with_values(
            function.inputs, operands
        )
        return self._run(list(function), function.outputs, inner)

    def _plain(self, attribute: onnx_ir.Attr, frame: Frame) -> Any:
        """A subgraph becomes a function from its operands to its results."""
        if attribute.type == onnx_ir.AttributeType.GRAPH:
            graph = attribute.as_graph()
            inputs = true_inputs(graph)
            return lambda *operands: self._run(
                list(graph), graph.outputs, frame.with_values(inputs, operands)
            )
        return (
            self._array(attribute.value)
            if attribute.type == onnx_ir.AttributeType.TENSOR
            else attribute.value
        )

    def _apply(
        self, lowering: registry.Lowering, operands: list[Operand], attributes: Mapping[str, Any]
    ) -> list[Operand]:
        functions.check_attributes(attributes, lowering.takes)
        while operands and operands[-1] is None:
            operands.pop()
        narrow, names = None, self.g.output_names
        if lowering.computes:
            types = [x.dtype for x in operands if isinstance(x, Value)]
            if stored := [dtype for dtype in types if not is_plain(dtype) and dtype != BF16]:
                raise Unsupported(f"it cannot compute in {stored[0]}")
            narrow = next(filter(is_float, types), None)
            operands = [
                x.cast(F32) if isinstance(x, Value) and x.dtype in (F16, BF16) else x for x in operands
            ]
        returned = lowering.function(self.g, *operands, **attributes)
        results = list(returned) if isinstance(returned, list | tuple) else [returned]
        if extra := [name for name in names[len(results) :] if name]:
            raise Unsupported(f"its optional output '{extra[0]}' is not supported")
        if narrow is not None and narrow in (F16, BF16):
            part = slice(lowering.rounded)
            results[part] = [
                y.cast(narrow) if isinstance(y, Value) and y.dtype == F32 else y for y in results[part]
            ]
        return results
