"""Finding and reading an ONNX model, with a plain message for each way in which that goes wrong."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir
from google.protobuf.message import DecodeError

from tensorkiln.errors import Error
from tensorkiln.files import PathLike, read_bytes
from tensorkiln.frontend import hub
from tensorkiln.frontend.context import Unsupported
from tensorkiln.ir.types import Array

ModelSource = PathLike | bytes | onnx.ModelProto


@dataclass(frozen=True)
class Model:
    """`fill` gives the parsed model the weights that the protobuf lacks. `folder` holds its external data."""

    label: str
    proto: onnx.ModelProto
    path: Path | None
    fill: Callable[[onnx_ir.Model], None] | None = None
    folder: Path | None = None
    held: onnx_ir.Model | None = None

    @classmethod
    def holding(cls, model: onnx_ir.Model) -> "Model":
        """One that can be imported with no protobuf made of it."""
        return cls("the model", onnx.ModelProto(), None, held=model)

    def whole(self) -> "Model":
        """With all of its weights in the protobuf."""
        return Model(self.label, onnx_ir.to_proto(self.parsed()), None) if self.fill else self

    @property
    def input_names(self) -> list[str]:
        weights = {tensor.name for tensor in self.proto.graph.initializer}
        return [tensor.name for tensor in self.proto.graph.input if tensor.name not in weights]

    @property
    def tensor_names(self) -> list[str]:
        """What the nodes of the outermost graph make."""
        return [name for node in self.proto.graph.node for name in node.output if name]

    @property
    def integer_lists(self) -> dict[str, int]:
        """The length of each input that is a fixed list of integers, and so may hold a shape."""
        kinds = {tensor.name: tensor.type.tensor_type for tensor in self.proto.graph.input}
        return {
            name: kind.shape.dim[0].dim_value
            for name, kind in kinds.items()
            if len(kind.shape.dim) == 1 and kind.elem_type in (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
        }

    def only_inputs(self) -> "Model":
        """A model that returns them as they are."""
        shell = onnx.ModelProto(
            ir_version=self.proto.ir_version, opset_import=[onnx.helper.make_opsetid("", 17)]
        )
        names = set(self.input_names)
        shell.graph.input.extend(tensor for tensor in self.proto.graph.input if tensor.name in names)
        shell.graph.output.extend(shell.graph.input)
        return Model(self.label, shell, None)

    def parsed(self) -> onnx_ir.Model:
        try:
            model = self.held or onnx_ir.from_proto(self.proto)
            model.graph.sort()
        except (onnx_ir.serde.SerdeError, ValueError) as error:
            raise Error(f"{self.label} is not a valid ONNX model: {_root_cause(error)}") from error
        if self.folder:
            onnx_ir.external_data.set_base_dir(model.graph, self.folder)
        if self.fill:
            self.fill(model)
        return model


def true_inputs(graph: onnx_ir.Graph) -> list[onnx_ir.Value]:
    """Old models list every weight as an input too."""
    return [tensor for tensor in graph.inputs if tensor.name not in graph.initializers]


def data_files(proto: onnx.ModelProto) -> set[str]:
    """The names of those that hold its external data."""
    entries = (entry for tensor in proto.graph.initializer for entry in tensor.external_data)
    return {entry.value for entry in entries if entry.key == "location"}


def _root_cause(error: BaseException) -> BaseException:
    while error.__cause__:
        error = error.__cause__
    return error


def read_model(source: ModelSource, data_folder: PathLike | None = None) -> Model:
    folder = Path(data_folder).resolve() if data_folder else None
    if isinstance(source, onnx.ModelProto):
        return Model("the model", source, None, folder=folder)
    if isinstance(source, bytes | bytearray | memoryview):
        return Model("the model", _parse(bytes(source), "the model"), None, folder=folder)
    if not isinstance(source, str | os.PathLike):
        raise Error(
            f"a model is a path, 'hf:OWNER/REPO/FILE', bytes or a ModelProto, not {type(source).__name__}"
        )
    label = os.fspath(source)
    is_remote = label.startswith(hub.PREFIX)
    path = hub.download(label) if is_remote else Path(label)
    proto = _parse(read_bytes(path, "Give the path of an .onnx file."), label)
    if is_remote and (companions := data_files(proto)):
        path = hub.download_with(label, companions)
    return Model(label, proto, path, folder=folder or path.parent.resolve())


def _parse(content: bytes, label: str) -> onnx.ModelProto:
    if not content:
        raise Error(f"{label} is empty\nExport or download the model again.")
    if content.startswith(b"version https://git-lfs"):
        raise Error(
            f"{label} is a Git LFS pointer, not the model\nRun `git lfs pull` to fetch the real file."
        )
    try:
        proto = onnx.load_model_from_string(content)
    except DecodeError:
        proto = onnx.ModelProto()
    if proto.ir_version and proto.graph.output and proto.opset_import:
        return proto
    # Writers put the IR version first: field 1, a small number.
    if content[0] == 0x08 and content[1:2] < b"\x20":
        raise Error(f"{label} is truncated or damaged ({len(content):,} bytes)\nCopy or download it again.")
    raise Error(f"{label} is not an ONNX model\nExport one first, for example with torch.onnx.export.")


def read_tensor(tensor: onnx_ir.TensorProtocol) -> Array:
    """External data is memory-mapped, and must lie in the model's folder."""
    if isinstance(tensor, onnx_ir.ExternalTensor):
        stored = f"the weight '{tensor.name}' is stored in {tensor.location}"
        if not tensor.base_dir:
            raise Unsupported(f"{stored}\nPass the model by its path, so that this file can be found.")
        if not Path(tensor.path).resolve().is_relative_to(tensor.base_dir):
            raise Unsupported(
                f"{stored}, which is outside the model's folder\nKeep the data beside the model."
            )
        if not Path(tensor.path).is_file():
            raise Unsupported(
                f"{stored}, which is missing\nPut that file in {tensor.base_dir}, beside the model."
            )
    try:
        return tensor.numpy()
    except (OSError, ValueError, TypeError) as error:
        raise Unsupported(
            f"cannot read the data of '{tensor.name}': {error}\nCopy or export the model again."
        ) from error
