"""JSON with arrays in it, as Polygraphy writes it: each is a whole .npy file in base64.

Such a file may be gigabytes of arrays in kilobytes of structure, so the arrays go around the JSON library.
"""

import base64
import binascii
import io
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.data.numpy_files import loaded
from tensorkiln.errors import Error
from tensorkiln.files import PathLike, parse_json, reading, replacing
from tensorkiln.ir import types
from tensorkiln.ir.types import Array

#: The base64 is that of an .npy file's first bytes.
_ARRAY_LINE = re.compile(rb'\s*"array": "(?=k05VTVBZ)')
#: Opens the text that stands in for an array. No array's own text does.
_STAND_IN = "#"


class ArrayJson:
    """`content` is the file's structure, in which `array` reads a record."""

    def __init__(self, path: PathLike) -> None:
        self._path, self._lifted = path, dict[str, Array]()
        with reading(path), Path(path).open("rb", 2**20) as file:
            self.content = parse_json(b"".join(map(self._without_array, file)), path)

    def _without_array(self, line: bytes) -> bytes:
        if not (start := _ARRAY_LINE.match(line)) or (end := line.find(b'"', start.end())) < 0:
            return line
        try:
            data = binascii.a2b_base64(memoryview(line)[start.end() : end], strict_mode=True)
        except binascii.Error:  # It may have JSON's escapes.
            return line
        self._lifted[key := f"{_STAND_IN}{len(self._lifted)}"] = loaded(io.BytesIO(data), self._path)
        return start[0] + key.encode() + line[end:]

    def array(self, record: Any) -> Array:
        if isinstance(record, dict) and "values" in record:
            return self.array(record["values"])
        if not isinstance(record, dict) or not isinstance(text := record.get("array"), str):
            is_torch = "tensor" in str(record)[:20]
            kind = "PyTorch tensors, which only unpickling could read" if is_torch else "no arrays"
            raise Error(f"{self._path} holds {kind}\nSave NumPy arrays, as Polygraphy's --save-inputs does.")
        array = self._lifted[text] if text in self._lifted else self._decoded(text)
        try:
            return array.view(types.named(record["dtype"])) if "dtype" in record else array
        except (TypeError, KeyError, AttributeError, ValueError) as error:
            raise Error(f"{self._path} has an array of the unknown type {record['dtype']!r}") from error

    def _decoded(self, text: str) -> Array:
        """Older releases wrote Latin-1 in place of base64, and .npz in place of .npy."""
        try:
            is_latin = text.startswith(("\x93NUMPY", "PK\x03"))
            data = text.encode("latin-1") if is_latin else base64.b64decode(text)
        except ValueError as error:
            raise Error(f"{self._path} has a damaged array: {error}") from error
        content = loaded(io.BytesIO(data), self._path)
        array: Array = next(iter(content.values()), np.zeros(0)) if isinstance(content, dict) else content
        return array


def write(value: Any, path: PathLike) -> None:
    if Path(path).suffix.lower() in (".npy", ".npz"):
        raise Error(
            f"cannot write {path}: the data is saved as Polygraphy's JSON\nChoose a name that ends in .json."
        )
    arrays: list[Array] = []

    def record(array: Array) -> dict[str, str]:
        arrays.append(saved := types.for_npy(array))
        fields = {"array": _STAND_IN, "polygraphy_class": "ndarray"}
        return fields if saved is array else fields | {"dtype": array.dtype.name}

    first, *rest = re.split(f'(?<= "array": "){_STAND_IN}', json.dumps(value, indent=4, default=record))
    with replacing(path) as file:
        file.write(first.encode())
        for array, text in zip(arrays, rest, strict=True):
            np.save(content := io.BytesIO(), array, allow_pickle=False)
            file.writelines([base64.b64encode(content.getbuffer()), text.encode()])
