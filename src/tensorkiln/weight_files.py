"""New weights, by the model's names: from a dict, an .onnx, .safetensors or .npz file, or a folder of .npy."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln.data.numpy_files import loaded
from tensorkiln.errors import Error
from tensorkiln.files import read_bytes
from tensorkiln.ir import types
from tensorkiln.ir.types import Array
from tensorkiln.runtime.blueprint import Blueprint
from tensorkiln.runtime.dlpack import Tensor, borrowed

if TYPE_CHECKING:
    from tensorkiln.frontend.source import Model, ModelSource

    WeightSource = Mapping[str, Any] | ModelSource

_SAFETENSORS = {"BOOL": "bool", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}


def read_weights(source: "WeightSource", blueprint: Blueprint) -> dict[str, Tensor]:
    """An ONNX model must have the structure of the one that the engine was built from."""
    if isinstance(source, Mapping):
        return {name: borrowed(array, f"the weight '{name}'") for name, array in source.items()}
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if path and path.is_dir():
        files = sorted(f for f in path.rglob("*.npy") if not f.name.startswith("."))
        if not files:
            raise Error(f"{path} holds no .npy files")
        # A name with slashes is a path of folders, whether or not it begins with one.
        names = (f.relative_to(path).as_posix().removesuffix(".npy") for f in files)
        known = (n if f"/{n}" not in blueprint.by_name else f"/{n}" for n in names)
        return _typed(dict(zip(known, map(loaded, files))), blueprint)
    if path and path.suffix.lower() == ".npz":
        return _typed(dict(loaded(path)), blueprint)
    if path and path.suffix.lower() == ".safetensors":
        return dict(_safetensors(path))

    from tensorkiln.frontend.source import read_model

    return weights_of(read_model(source), blueprint)


def _typed(arrays: Mapping[str, Array], blueprint: Blueprint) -> dict[str, Tensor]:
    specs = blueprint.by_name
    return {n: types.from_npy(x, specs[n].dtype) if n in specs else x for n, x in arrays.items()}


def weights_of(model: "Model", blueprint: Blueprint) -> dict[str, Tensor]:
    from tensorkiln.frontend.constants import constants_of, structure_of
    from tensorkiln.frontend.source import read_tensor

    parsed = model.parsed()
    if structure_of(parsed) != blueprint.structure:
        raise Error(
            f"{model.label} has another structure than the engine's model: its nodes differ\nBuild a new engine from it."
        )
    specs = blueprint.by_name
    tensors = ((name, tensor) for name, tensor, _ in constants_of(parsed))
    return {
        name: read_tensor(tensor)
        for name, tensor in tensors
        if name in specs and specs[name].role != "unused"
    }


def _safetensors(path: Path) -> dict[str, Array]:
    import safetensors

    try:
        tensors = safetensors.deserialize(read_bytes(path))
    except safetensors.SafetensorError as error:
        raise Error(f"{path} is not a valid .safetensors file: {error}") from error

    def array(name: str, data: Any, shape: list[int], dtype: str) -> Array:
        kind = {"F": "float", "I": "int", "U": "uint"}.get(dtype[0], "") + dtype[1:]
        try:
            return np.frombuffer(data, types.named(_SAFETENSORS.get(dtype, kind))).reshape(shape)
        except (TypeError, ValueError) as error:
            raise Error(f"'{name}' in {path} has the type {dtype}, which is not supported") from error

    return {name: array(name, **fields) for name, fields in sorted(tensors, key=lambda pair: pair[0])}
