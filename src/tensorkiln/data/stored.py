"""Inputs from files: .npz, .npy, Polygraphy's JSON, a folder of those, or a script that yields them."""

import base64
import io
import re
import runpy
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.errors import Error
from tensorkiln.files import PathLike, read_json, replacing
from tensorkiln.ir import types
from tensorkiln.ir.types import Array

_SUFFIXES = (".npz", ".npy", ".json")
_ADVICE = "Save the inputs by name: numpy.savez('inputs.npz', NAME=array)."


def stored_inputs(path: PathLike, names: Sequence[str]) -> Iterator[tuple[str, Mapping[str, Array]]]:
    """Each sample with a label for it, read when it is asked for. `names` are the model's inputs."""
    path = Path(path)
    if path.is_dir():
        files = sorted(
            f for f in path.iterdir() if f.suffix.lower() in _SUFFIXES and not f.name.startswith(".")
        )
        if not files:
            raise Error(f"{path} holds no samples: it has no .npz, .npy or .json files")
        if len(names) > 1 and {f.name for f in files} == {f"{name}.npy" for name in names}:
            yield str(path), {f.stem: loaded(f, f) for f in files}
            return
        for file in files:
            yield from stored_inputs(file, names)
    elif path.suffix.lower() == ".json":
        samples = read_json(path)
        if isinstance(samples, dict) and isinstance(samples.get("lst"), list):
            raise Error(
                f"{path} holds outputs, and not inputs\n`tensorkiln data merge` makes inputs of them."
            )
        for number, sample in enumerate(samples if isinstance(samples, list) else [samples]):
            if not isinstance(sample, dict):
                raise Error(f"{path} is not a list of inputs by name, as Polygraphy's --save-inputs writes")
            yield (
                f"sample {number} of {path}",
                {name: polygraphy_array(x, path) for name, x in sample.items()},
            )
    elif isinstance(content := loaded(path, path), dict):
        yield str(path), content
    elif len(names) <= 1:
        yield str(path), {names[0] if names else path.stem: content}
    else:
        raise Error(f"{path} holds one array, and the model has {len(names)} inputs\n{_ADVICE}")


def loaded(source: Path | io.BytesIO, label: PathLike) -> Any:
    try:
        content = np.load(source, "r" if isinstance(source, Path) else None, allow_pickle=False)
        if isinstance(content, np.ndarray):
            return content
        with content:
            return {name: content[name] for name in content.files}
    except OSError as error:
        raise Error(f"cannot read {label}: {error.strerror or error}\n{_ADVICE}") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise Error(f"{label} is not an .npz file, or an .npy file, of plain arrays\n{_ADVICE}") from error


def polygraphy_array(record: Any, label: PathLike) -> Array:
    """A whole .npy or .npz file inside JSON: as base64, or from older releases as Latin-1 text."""
    if isinstance(record, dict) and "values" in record:
        return polygraphy_array(record["values"], label)
    if not isinstance(record, dict) or not isinstance(text := record.get("array"), str):
        kind = (
            "PyTorch tensors, which only unpickling could read"
            if "tensor" in str(record)[:20]
            else "no arrays"
        )
        raise Error(f"{label} holds {kind}\nSave NumPy arrays, as Polygraphy's --save-inputs does.")
    try:
        data = text.encode("latin-1") if text.startswith(("\x93NUMPY", "PK\x03")) else base64.b64decode(text)
    except ValueError as error:
        raise Error(f"{label} has a damaged array: {error}") from error
    content = loaded(io.BytesIO(data), label)
    array: Array = next(iter(content.values()), np.zeros(0)) if isinstance(content, dict) else content
    try:
        return array.view(types.named(record["dtype"])) if "dtype" in record else array
    except (TypeError, KeyError, AttributeError, ValueError) as error:
        raise Error(f"{label} has an array of the unknown type {record['dtype']!r}") from error


def save_npz(arrays: Mapping[str, Array], path: PathLike) -> None:
    """NumPy's own function takes the names as keywords, so it cannot save one called "file"."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array, allow_pickle=False)


def scripted(script: str, default: str) -> Any:
    """The function that FILE.py:FUNCTION names, or that of FILE.py with the default name."""
    named = re.fullmatch(r"(.+):(\w+)", script)
    path, function = named.groups() if named else (script, default)
    try:
        defined = runpy.run_path(path)
    except Exception as error:  # It is the user's code.
        raise Error(f"cannot load {path}: {type(error).__name__}: {error}") from error
    if function not in defined:
        raise Error(f"{path} has no function '{function}'\nName another as {path}:FUNCTION.")
    return defined[function]


def scripted_inputs(script: str) -> Iterator[tuple[str, Any]]:
    """The function yields dicts of arrays."""
    function = scripted(script, "load_data")
    try:
        for number, feeds in enumerate(function()):
            yield f"sample {number} of {script}", feeds
    except Exception as error:  # It is the user's code.
        raise Error(f"cannot load data from {script}: {type(error).__name__}: {error}") from error
