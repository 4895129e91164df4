"""Polygraphy's saved inputs and outputs, and the inputs that it generates."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.data.array_json import ArrayJson, write
from tensorkiln.data.numpy_files import loaded
from tensorkiln.errors import Error
from tensorkiln.files import PathLike, files_in, reading
from tensorkiln.ir.signature import Signature, TensorSpec
from tensorkiln.ir.types import BOOL, Array

Tensors = Mapping[str, Array]
#: A runner's name, and what it gave in each iteration.
Run = tuple[str, Sequence[Tensors]]


class Timed(dict[str, Array]):
    """One iteration's outputs, with the seconds that it took."""

    def __init__(self, tensors: Tensors, seconds: float | None) -> None:
        super().__init__(tensors)
        self.seconds = seconds


def generated_inputs(
    signature: Signature,
    shapes: Mapping[str, tuple[int, ...]],
    contents: Mapping[str, tuple[int, ...]],
    range_of: Callable[[TensorSpec], tuple[float, float]],
    seed: int,
    iterations: int,
) -> Iterator[dict[str, Array]]:
    """Bit for bit those of Polygraphy. An input with `contents` is not drawn."""
    for iteration in range(iterations):
        rng, feeds = np.random.RandomState(seed + iteration), {}
        for spec in signature.inputs:
            shape, (low, high) = shapes[spec.name], range_of(spec)
            values: Array
            if spec.name in contents:
                values = np.array(contents[spec.name])
            elif spec.dtype.kind in "iub":
                least, most = map(bool if spec.dtype == BOOL else int, (low, high))
                try:
                    values = rng.randint(least, most + 1, shape, spec.dtype.type)
                except ValueError as error:
                    raise Error(
                        f"input '{spec.name}' of type {spec.dtype} cannot take [{low:g},{high:g}]"
                    ) from error
            else:
                values = rng.random_sample(shape) * (high - low) + low
            feeds[spec.name] = np.asarray(values).astype(spec.dtype)
        yield feeds


def _write_each(iterations: Iterable[Any], folder: PathLike) -> None:
    """Polygraphy takes a path with no extension for a folder, with a file for each iteration."""
    try:
        Path(folder).mkdir(exist_ok=True)
    except OSError as error:
        raise Error(f"cannot write {folder}: {error.strerror}") from error
    if any(Path(folder).iterdir()):
        raise Error(
            f"{folder} is not empty, and its files would be read as further iterations\nChoose another name."
        )
    for number, value in enumerate(iterations):
        write(value, Path(folder, f"{number:010}.json"))


def save_inputs(samples: Iterable[Tensors], path: PathLike) -> None:
    if Path(path).suffix:
        write(list(map(dict, samples)), path)
    else:
        _write_each(map(dict, samples), path)


def save_runs(runs: Sequence[Run], path: PathLike) -> None:
    def iteration(runner: str, tensors: Tensors) -> dict[str, Any]:
        outputs = {name: {"values": x, "polygraphy_class": "LazyArray"} for name, x in tensors.items()}
        return {
            "outputs": outputs,
            "runtime": tensors.seconds if isinstance(tensors, Timed) else None,
            "runner_name": runner,
            "polygraphy_class": "IterationResult",
        }

    def results(part: slice) -> dict[str, Any]:
        listed = [[runner, [iteration(runner, tensors) for tensors in each[part]]] for runner, each in runs]
        return {"lst": listed, "polygraphy_class": "RunResults"}

    if Path(path).suffix:
        write(results(slice(None)), path)
    else:
        _write_each((results(slice(n, n + 1)) for n in range(max(len(each) for _, each in runs))), path)


def holds_outputs(path: PathLike) -> bool:
    """As against inputs."""
    first = min(files_in(Path(path), ".json"), default=Path(path)) if Path(path).is_dir() else Path(path)
    if first.suffix.lower() in (".npy", ".npz") or first.is_dir():
        return False
    with reading(first), first.open("rb") as file:
        return bool(re.search(rb'"lst"\s*:\s*\[', file.read(256)))


def _iteration(record: Any, saved: ArrayJson) -> Timed:
    return Timed({name: saved.array(x) for name, x in record["outputs"].items()}, record.get("runtime"))


def joined(files: Iterable[Sequence[Run]]) -> list[Run]:
    """One after another. Polygraphy's runners are named after the time, so they pair by position."""
    return [(parts[0][0], [tensors for _, each in parts for tensors in each]) for parts in zip(*files)]


def load_runs(path: PathLike) -> list[Run]:
    """From Polygraphy's JSON, a folder of those with one iteration each, or an .npz of one iteration."""
    path = Path(path)
    if path.is_dir():
        runs = joined(map(load_runs, files_in(path, ".json", ".npz")))
    elif path.suffix.lower() == ".npz":
        runs = [(path.name, [loaded(path)])]
    else:
        saved = ArrayJson(path)
        try:
            runs = [
                (str(runner), [_iteration(it, saved) for it in each]) for runner, each in saved.content["lst"]
            ]
        except (TypeError, KeyError, ValueError, AttributeError) as error:
            raise Error(
                f"{path} does not hold outputs, as Polygraphy's --save-outputs writes them"
            ) from error
    if not runs or not all(each for _, each in runs):
        raise Error(f"{path} holds no outputs")
    return list(runs)
