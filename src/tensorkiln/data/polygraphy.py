"""Polygraphy's saved inputs and outputs, and the inputs that it generates."""

import base64
import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.data.stored import loaded, polygraphy_array
from tensorkiln.errors import Error
from tensorkiln.files import PathLike, read_json, replacing
from tensorkiln.ir import dims
from tensorkiln.ir.signature import Signature
from tensorkiln.ir.types import BOOL, Array

Tensors = Mapping[str, Array]
#: A runner's name, and what it gave in each iteration.
Run = tuple[str, Sequence[Tensors]]


def generated_inputs(
    signature: Signature,
    shapes: Mapping[str, tuple[int, ...]],
    ranges: Mapping[str, tuple[float, float]],
    seed: int,
    iterations: int,
) -> Iterator[dict[str, Array]]:
    """Bit for bit those of Polygraphy. The range under the empty name serves the inputs that have none."""
    smallest = {symbol.name: max(symbol.low, 1) for symbol in signature.symbols}
    for iteration in range(iterations):
        rng, feeds = np.random.RandomState(seed + iteration), {}
        for spec in signature.inputs:
            shape = shapes.get(spec.name, dims.resolve_shape(spec.shape, smallest))
            low, high = ranges.get(spec.name, ranges.get("", (0, 1)))
            values: Array
            if spec.dtype.kind in "iub":
                top = min(int(high) + 1, 2) if spec.dtype == BOOL else int(high) + 1
                try:
                    values = rng.randint(int(low), top, shape, spec.dtype.type)
                except ValueError as error:
                    raise Error(
                        f"input '{spec.name}' of type {spec.dtype} cannot take [{low:g},{high:g}]"
                    ) from error
            else:
                values = rng.random_sample(shape) * (high - low) + low
            feeds[spec.name] = np.asarray(values).astype(spec.dtype)
        yield feeds


def _encoded(array: Array) -> dict[str, str]:
    np.save(content := io.BytesIO(), array, allow_pickle=False)
    return {"array": base64.b64encode(content.getvalue()).decode(), "polygraphy_class": "ndarray"}


def _write(value: Any, path: PathLike) -> None:
    with replacing(path) as file:
        file.writelines(
            piece.encode() for piece in json.JSONEncoder(indent=4, default=_encoded).iterencode(value)
        )


def save_inputs(samples: Iterable[Tensors], path: PathLike) -> None:
    _write([dict(feeds) for feeds in samples], path)


def save_runs(runs: Sequence[Run], path: PathLike) -> None:
    def iteration(runner: str, tensors: Tensors) -> dict[str, Any]:
        outputs = {name: {"values": x, "polygraphy_class": "LazyArray"} for name, x in tensors.items()}
        return {
            "outputs": outputs,
            "runtime": None,
            "runner_name": runner,
            "polygraphy_class": "IterationResult",
        }

    listed = [[runner, [iteration(runner, tensors) for tensors in each]] for runner, each in runs]
    _write({"lst": listed, "polygraphy_class": "RunResults"}, path)


def load_runs(path: PathLike) -> list[Run]:
    """From Polygraphy's JSON, a folder of those with one iteration each, or an .npz of one iteration."""
    path = Path(path)
    if path.is_dir():
        files = sorted(
            f for f in path.iterdir() if f.suffix in (".json", ".npz") and not f.name.startswith(".")
        )
        by_runner = zip(*map(load_runs, files))
        runs = [(parts[0][0], [tensors for _, each in parts for tensors in each]) for parts in by_runner]
    elif path.suffix.lower() == ".npz":
        runs = [(path.name, [loaded(path, path)])]
    else:
        try:
            runs = [
                (
                    str(runner),
                    [{n: polygraphy_array(x, path) for n, x in it["outputs"].items()} for it in each],
                )
                for runner, each in read_json(path)["lst"]
            ]
        except (TypeError, KeyError, ValueError, AttributeError) as error:
            raise Error(
                f"{path} does not hold outputs, as Polygraphy's --save-outputs writes them"
            ) from error
    if not runs or not all(each for _, each in runs):
        raise Error(f"{path} holds no outputs")
    return list(runs)
