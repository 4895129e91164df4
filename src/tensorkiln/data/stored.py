"""Inputs from files: .npz, .npy, Polygraphy's JSON, a folder of those, or a script that yields them."""

import re
import runpy
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorkiln.data.array_json import ArrayJson
from tensorkiln.data.numpy_files import ADVICE, loaded
from tensorkiln.errors import Error
from tensorkiln.files import PathLike, files_in
from tensorkiln.ir.types import Array

_SUFFIXES = (".npz", ".npy", ".json")


def stored_inputs(path: PathLike, names: Sequence[str]) -> Iterator[tuple[str, Mapping[str, Array]]]:
    """Each sample with a label for it, read when it is asked for. `names` are the model's inputs."""
    path = Path(path)
    if path.is_dir():
        if not (files := files_in(path, *_SUFFIXES)):
            raise Error(f"{path} holds no samples: it has no .npz, .npy or .json files")
        if len(names) > 1 and {f.name for f in files} == {f"{name}.npy" for name in names}:
            yield str(path), {f.stem: loaded(f) for f in files}
            return
        for file in files:
            yield from stored_inputs(file, names)
    elif path.suffix.lower() == ".json":
        samples = (saved := ArrayJson(path)).content
        if isinstance(samples, dict) and isinstance(samples.get("lst"), list):
            raise Error(
                f"{path} holds outputs, and not inputs\n`tensorkiln data merge` makes inputs of them."
            )
        for number, sample in enumerate(samples if isinstance(samples, list) else [samples]):
            if not isinstance(sample, dict):
                raise Error(f"{path} is not a list of inputs by name, as Polygraphy's --save-inputs writes")
            yield f"sample {number} of {path}", {name: saved.array(x) for name, x in sample.items()}
    elif isinstance(content := loaded(path), dict):
        yield str(path), content
    elif len(names) <= 1:
        yield str(path), {names[0] if names else path.stem: content}
    else:
        raise Error(f"{path} holds one array, and the model has {len(names)} inputs\n{ADVICE}")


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
