""".npy and .npz files, with no pickle."""

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.errors import Error
from tensorkiln.files import PathLike, replacing
from tensorkiln.ir.types import Array, for_npy

ADVICE = "Save the inputs by name: numpy.savez('inputs.npz', NAME=array)."


def loaded(source: Path | io.BytesIO, label: PathLike | None = None) -> Any:
    """An array, or a dict of them."""
    try:
        content = np.load(source, "r" if isinstance(source, Path) else None, allow_pickle=False)
        if isinstance(content, np.ndarray):
            return content
        with content:
            return {name: content[name] for name in content.files}
    except OSError as error:
        raise Error(f"cannot read {label or source}: {error.strerror or error}\n{ADVICE}") from error
    except MemoryError as error:
        raise Error(f"{label or source} holds more than fits in memory, or is damaged") from error
    except Exception as error:  # Damage gets all kinds out of zipfile and of NumPy's header parser.
        raise Error(
            f"{label or source} is not an .npz file, or an .npy file, of plain arrays\n{ADVICE}"
        ) from error


def save_npz(arrays: Mapping[str, Array], path: PathLike) -> None:
    """NumPy's own function takes the names as keywords, so it cannot save one called "file"."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, for_npy(array), allow_pickle=False)
