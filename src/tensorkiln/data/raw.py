"""trtexec's raw files: an array's bytes with no header."""

import math
import re
from collections.abc import Iterable, Mapping

import numpy as np

from tensorkiln.errors import Error
from tensorkiln.files import PathLike, read_bytes, replacing
from tensorkiln.ir import dims
from tensorkiln.ir.types import BOOL, Array, DType, conversion_advice, is_any_float

_TYPE_NAMES = {
    "float32": "Float",
    "float16": "Half",
    "float64": "Double",
    "bfloat16": "BFloat16",
    "uint8": "UInt8",
}


def read(path: PathLike, name: str, shape: tuple[int, ...], dtype: DType) -> Array:
    content, count = read_bytes(path), math.prod(shape)
    if len(content) == count * dtype.itemsize:
        return (
            np.frombuffer(content, np.uint8) != 0 if dtype == BOOL else np.frombuffer(content, dtype)
        ).reshape(shape)
    if content.startswith(b"\x93NUMPY"):
        advice = "It is an .npy file, which has a header. Write the array with its tofile method."
    elif count and len(content) in (count, 2 * count, 4 * count, 8 * count):
        kind = "float" if is_any_float(dtype) else "int"
        advice = f"It looks like {kind}{8 * len(content) // count}. {conversion_advice(dtype)}"
    else:
        advice = "Check the shape, and write the array with its tofile method."
    needed = f"{dtype}{dims.show(shape)} takes {count * dtype.itemsize:,}"
    raise Error(f"{path} has {len(content):,} bytes, and '{name}' as {needed}\n{advice}")


def dump(sides: Mapping[str, Mapping[str, Array]]) -> Iterable[str]:
    """Writes the tensors of each side, such as "input", into the current folder. Gives the files' names."""
    taken: list[str] = []
    for side, tensors in sides.items():
        for name, x in tensors.items():
            stem = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:150]
            rest = [side, *map(str, x.shape), _TYPE_NAMES.get(x.dtype.name, x.dtype.name.capitalize()), "raw"]
            path = ".".join([stem, *rest])
            taken.append(".".join([stem, str(len(taken)), *rest]) if path in taken else path)
            with replacing(taken[-1]) as file:
                file.write(x.tobytes())
    return taken
