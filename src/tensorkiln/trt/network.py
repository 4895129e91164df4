"""The network: an ONNX model, with a layer for each of its nodes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from tensorkiln.errors import Error
from tensorkiln.trt.basics import Dims, Strict, UnsupportedAttribute
from tensorkiln.trt.enums import (
    DataType,
    LayerType,
    NetworkDefinitionCreationFlag,
    TensorFormat,
    TensorLocation,
)

if TYPE_CHECKING:
    import onnx_ir

    from tensorkiln.frontend.source import Model

T = TypeVar("T")

_FROM_ONNX = "a network cannot be built layer by layer\nWrite the model as ONNX, and read it with OnnxParser."


class ITensor(Strict):
    location = property(lambda self: TensorLocation.DEVICE)

    def __init__(self, network: INetworkDefinition, value: onnx_ir.Value) -> None:
        self._network, self._value = network, value
        self._dtype: DataType | None = None
        self._range: float | None = None

    @property
    def name(self) -> str:
        return self._value.name or ""

    @name.setter
    def name(self, name: str) -> None:
        if name != self.name and any(tensor.name == name for tensor in self._network._every_tensor()):
            raise Error(f"the network has a tensor named '{name}' already")
        self._network._is_edited |= name != self.name
        self._value.name = name

    @property
    def is_network_input(self) -> bool:
        return self in self._network._inputs

    @property
    def is_network_output(self) -> bool:
        return self._value.is_graph_output()

    @property
    def dtype(self) -> DataType:
        if self._dtype is not None:
            return self._dtype
        if self._value.dtype is None:
            self._network._infer()
        return DataType.of(self._value.dtype.numpy()) if self._value.dtype else DataType.FLOAT

    @dtype.setter
    def dtype(self, dtype: DataType) -> None:
        """As in TensorRT, it counts only for an input or an output."""
        self._dtype = DataType(dtype)

    @property
    def shape(self) -> Dims:
        if not self.is_network_input:
            self._network._infer()
        return Dims([size if isinstance(size, int) else -1 for size in self._value.shape or ()])

    @shape.setter
    def shape(self, shape: Sequence[int]) -> None:
        from tensorkiln.surgeon import shapes

        if not self.is_network_input:
            raise Error(f"'{self.name}' is not an input, so its shape follows from the others")
        # A dimension that stays dynamic keeps its name, and so its ties to other inputs.
        names = [getattr(size, "value", None) for size in self._value.shape or ()] + [None] * len(shape)
        shapes.override(
            self._network._model, {self.name: [n if n >= 0 else old for n, old in zip(Dims(shape), names)]}
        )
        self._network._is_edited, self._network._is_inferred = True, False

    @property
    def dynamic_range(self) -> tuple[float, float] | None:
        return None if self._range is None else (-self._range, self._range)

    @dynamic_range.setter
    def dynamic_range(self, limits: Sequence[float]) -> None:
        if not self.set_dynamic_range(*limits):
            raise Error(f"{tuple(limits)} is not a finite range from low to high")

    def set_dynamic_range(self, min: float, max: float) -> bool:
        if is_valid := -float("inf") < min <= max < float("inf") and (min, max) != (0, 0):
            self._range = float(-min if -min > max else max)
        return is_valid

    def reset_dynamic_range(self) -> None:
        self._range = None

    @property
    def allowed_formats(self) -> int:
        return 1 << TensorFormat.LINEAR

    @allowed_formats.setter
    def allowed_formats(self, formats: int) -> None:
        if not formats & self.allowed_formats:
            raise Error("buffers are always TensorFormat.LINEAR")


class ILayer(Strict):
    def __init__(self, network: INetworkDefinition, node: onnx_ir.Node) -> None:
        self._network, self._node = network, node
        self._precision: DataType | None = None
        self._output_types: dict[int, DataType] = {}

    @property
    def name(self) -> str:
        return self._node.name or self._node.outputs[0].name or ""

    @name.setter
    def name(self, name: str) -> None:
        self._node.name, self._network._is_edited = name, True

    @property
    def type(self) -> LayerType:
        return LayerType.of(self._node.op_type)

    @property
    def num_inputs(self) -> int:
        return len(self._node.inputs)

    @property
    def num_outputs(self) -> int:
        return len(self._node.outputs)

    def get_input(self, index: int) -> ITensor | None:
        return self._network._tensor(_at(self._node.inputs, index))

    def get_output(self, index: int) -> ITensor | None:
        return self._network._tensor(_at(self._node.outputs, index))

    @property
    def precision(self) -> DataType:
        return DataType.FLOAT if self._precision is None else self._precision

    @precision.setter
    def precision(self, dtype: DataType) -> None:
        self._precision = DataType(dtype)

    @property
    def precision_is_set(self) -> bool:
        return self._precision is not None

    def reset_precision(self) -> None:
        self._precision = None

    def set_output_type(self, index: int, dtype: DataType) -> None:
        self._output_types[index] = DataType(dtype)

    def get_output_type(self, index: int) -> DataType:
        tensor = self.get_output(index)
        return self._output_types.get(index, tensor.dtype if tensor else DataType.FLOAT)

    def output_type_is_set(self, index: int) -> bool:
        return index in self._output_types

    def reset_output_type(self, index: int) -> None:
        self._output_types.pop(index, None)


def _at(items: Sequence[T], index: int) -> T | None:
    return items[index] if 0 <= index < len(items) else None


class INetworkDefinition(Strict):
    name = "Unnamed Network 0"
    has_implicit_batch_dimension = property(lambda self: False)

    def __init__(self, flags: int) -> None:
        self._flags, self._is_edited, self._is_inferred = flags, False, False
        self._source: Model | None = None
        self._layers: list[ILayer] = []
        self._inputs: list[ITensor] = []
        self._tensors: dict[onnx_ir.Value, ITensor] = {}

    def __getattr__(self, name: str) -> Any:
        raise UnsupportedAttribute(
            _FROM_ONNX if name.startswith("add_") else f"INetworkDefinition.{name} is not supported"
        )

    def _fill(self, source: Model) -> None:
        from tensorkiln.frontend.source import true_inputs

        if self._source:
            raise Error("the network holds a model already\nParse each model into a network of its own.")
        self._source, self._model = source, source.parsed()
        self._layers = [ILayer(self, node) for node in self._model.graph]
        self._inputs = [self._tensors.setdefault(x, ITensor(self, x)) for x in true_inputs(self._model.graph)]

    def _tensor(self, value: onnx_ir.Value | None) -> ITensor | None:
        return self._tensors.setdefault(value, ITensor(self, value)) if value and value.name else None

    def _every_tensor(self) -> Iterator[ITensor]:
        values = (
            *self._model.graph.initializers.values(),
            *(y for node in self._model.graph for y in node.outputs),
        )
        yield from (*self._inputs, *filter(None, map(self._tensor, values)))

    def _infer(self) -> None:
        from tensorkiln.surgeon import shapes

        if not self._is_inferred:
            shapes.infer(self._model)
        self._is_inferred = True

    def _as_model(self) -> Model:
        import onnx_ir

        from tensorkiln.frontend.source import Model
        from tensorkiln.surgeon.saving import load_weights

        if not self._source:
            raise Error(
                "the network is empty\nRead an ONNX model into it with OnnxParser, and check what that returns."
            )
        if not self._is_edited:
            return self._source
        if not self._model.graph.outputs:
            raise Error("the network has no outputs")
        load_weights(self._model)
        return Model(self._source.label, onnx_ir.to_proto(self._model), None)

    @property
    def flags(self) -> int:
        return self._flags

    def get_flag(self, flag: NetworkDefinitionCreationFlag) -> bool:
        return bool(self._flags >> flag & 1)

    @property
    def num_inputs(self) -> int:
        return len(self._inputs)

    @property
    def num_outputs(self) -> int:
        return len(self._model.graph.outputs) if self._source else 0

    @property
    def num_layers(self) -> int:
        return len(self._layers)

    def __len__(self) -> int:
        return len(self._layers)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: int) -> ILayer:
        return self._layers[index]

    def get_input(self, index: int) -> ITensor | None:
        return _at(self._inputs, index)

    def get_output(self, index: int) -> ITensor | None:
        return self._tensor(_at(self._model.graph.outputs, index)) if self._source else None

    def get_layer(self, index: int) -> ILayer | None:
        return _at(self._layers, index)

    def mark_output(self, tensor: ITensor) -> None:
        if not tensor.is_network_output:
            self._model.graph.outputs.append(tensor._value)
            self._is_edited = True

    def unmark_output(self, tensor: ITensor) -> None:
        if tensor.is_network_output:
            self._model.graph.outputs.remove(tensor._value)
            self._is_edited = True
