"""Inputs from files."""

import zipfile
import zlib

import numpy as np

from tensorkiln.errors import Error
from tensorkiln.files import PathLike
from tensorkiln.ir.types import Array


def load_inputs(path: PathLike) -> dict[str, Array]:
    advice = "Save the inputs by name: numpy.savez('inputs.npz', NAME=array)."
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return {name: archive[name] for name in archive.files}
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}\n{advice}") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise Error(f"{path} is not an .npz file of plain arrays ({error})\n{advice}") from error
