"""Checking an edited model, and writing it whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir
from onnx_ir.passes.common import CheckerPass

from tensorkiln.errors import Error
from tensorkiln.files import PathLike, replacing
from tensorkiln.frontend.constants import constants_of
from tensorkiln.frontend.source import Model, data_files, read_tensor

#: Protobuf holds 2 GB, and the nodes need some of that.
_LARGEST_INLINE = 2**31 - 2**27


def load_weights(model: onnx_ir.Model) -> None:
    """External data becomes arrays, which stay mapped from their file."""
    for _, tensor, replace in constants_of(model):
        if isinstance(tensor, onnx_ir.ExternalTensor):
            replace(onnx_ir.Tensor(read_tensor(tensor), tensor.dtype, name=tensor.name))


def objection(model: onnx_ir.Model, with_shapes: bool = False) -> str | None:
    """What ONNX's checker has against it. Its full check also follows the types and shapes."""
    load_weights(model)
    try:
        CheckerPass(full_check=with_shapes)(model)
    except (
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
        onnx_ir.passes.PassError,
        onnx_ir.serde.SerdeError,
    ) as error:
        return " ".join(str(error.__cause__ or error).split())[:400]
    return None


def _field_start(number: int, length: int) -> bytes:
    """What comes before the content of a protobuf field that has a length."""
    start = bytearray([number << 3 | 2])
    while length > 127:
        start.append(length & 127 | 128)
        length >>= 7
    return bytes([*start, length])


def _pieces(model: onnx_ir.Model) -> Iterator[bytes]:
    """The model's protobuf, a weight at a time. Serialising it whole takes several copies of all the weights."""
    weights = {
        value: tensor
        for value in model.graph.initializers.values()
        if (tensor := value.const_value) is not None and tensor.dtype != onnx_ir.DataType.STRING
    }
    try:
        for value, tensor in weights.items():
            value.const_value = onnx_ir.LazyTensor(
                _no_numbers, tensor.dtype, onnx_ir.Shape(tensor.shape.numpy())
            )
        proto = onnx_ir.to_proto(model)
    finally:
        for value, tensor in weights.items():
            value.const_value = tensor
    by_name, entries = {value.name: tensor for value, tensor in weights.items()}, []
    for stub in proto.graph.initializer:
        stub.ClearField("raw_data")
        head, size = stub.SerializeToString(), 0
        if (held := by_name.get(stub.name)) is not None:
            size = held.nbytes
            head += _field_start(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, size)
        entries.append(
            (_field_start(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(head) + size) + head, held)
        )
    proto.graph.ClearField("initializer")
    graph = proto.graph.SerializeToString()
    proto.ClearField("graph")
    length = len(graph) + sum(len(head) + (held.nbytes if held is not None else 0) for head, held in entries)
    yield proto.SerializeToString() + _field_start(onnx.ModelProto.GRAPH_FIELD_NUMBER, length) + graph
    for head, held in entries:
        yield head
        if held is not None:
            yield held.tobytes()


def _no_numbers() -> onnx_ir.TensorProtocol:
    return onnx_ir.tensor([], onnx_ir.DataType.FLOAT)


def save(
    model: onnx_ir.Model,
    path: PathLike,
    data_name: str | None = None,
    threshold: int = 1024,
    source: Model | None = None,
) -> None:
    """With a `data_name`, even an empty one, weights of `threshold` bytes and more go to a file beside the model.

    The external data of the `source` is replaced only along with that model.
    """
    load_weights(model)
    final = Path(path)
    if data_name is None and sum(tensor.nbytes for _, tensor, _ in constants_of(model)) < _LARGEST_INLINE:
        with replacing(final) as file:
            file.writelines(_pieces(model))
        return
    data = Path(data_name or f"{final.name}.data")
    if data.name != str(data) or data.name == final.name:
        raise Error(f"the external data needs a plain name of its own, beside the model, and not {data}")
    if source and source.folder and not (source.path and source.path.resolve() == final.resolve()):
        taken = [source.path, *(source.folder / name for name in data_files(source.proto))]
        if (final.parent / data).resolve() in {each.resolve() for each in taken if each}:
            raise Error(f"cannot write {data}: it belongs to {source.label}\nChoose another name.")
    try:
        with tempfile.TemporaryDirectory(dir=final.parent, prefix=".partial") as folder:
            onnx_ir.save(
                model,
                Path(folder, final.name),
                "protobuf",
                external_data=data,
                size_threshold_bytes=threshold,
            )
            for name in (name for name in (data, final.name) if Path(folder, name).exists()):
                os.replace(Path(folder, name), final.parent / name)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from error
