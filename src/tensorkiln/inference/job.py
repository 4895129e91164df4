"""One engine over one data set: which parts are left, and what any process needs to work on them."""

import importlib.util
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from tensorkiln import api
from tensorkiln.errors import Error
from tensorkiln.files import digest
from tensorkiln.inference.array_files import ArrayFiles
from tensorkiln.inference.dataset import Format, Part, listed
from tensorkiln.inference.ledger import Ledger
from tensorkiln.inference.predictor import Predictor
from tensorkiln.ir import flow
from tensorkiln.runtime import file
from tensorkiln.runtime.blueprint import checksum
from tensorkiln.weight_files import read_weights


@dataclass(frozen=True)
class Model:
    """An engine file, and how to load it. Its paths are absolute, so that they hold on a Ray worker."""

    path: Path
    weights: Path | None = None
    target: str | None = None
    threads: int | None = None
    batch_size: int | None = None

    def read(self) -> tuple[file.Stored, str]:
        """The file, and a digest of it and of the weights."""
        api.refuse_invented_ranges(stored := file.read(self.path))
        given = read_weights(self.weights, stored.blueprint) if self.weights else {}
        return stored, digest(
            stored.identity, sorted((name, checksum(np.asarray(x))) for name, x in given.items())
        )


@dataclass(frozen=True)
class Job:
    model: Model
    identity: str
    target: str
    may_call_python: bool
    inputs: tuple[str, ...]
    folder: Path
    is_parquet: bool
    ledger: Ledger

    def with_threads(self, threads: int) -> Self:
        return replace(self, model=replace(self.model, threads=threads))

    def predictor(self) -> Predictor:
        model = self.model
        stored, identity = model.read()
        if identity != self.identity:
            raise Error(f"{model.path} has changed since the run began, or is another file on this machine")
        engine = api.ready(stored, model.weights, model.target, model.threads)
        return Predictor(engine, batch_size=model.batch_size)

    def format(self) -> Format:
        if not self.is_parquet:
            return ArrayFiles(self.folder, self.inputs)
        if not importlib.util.find_spec("pyarrow"):
            raise Error('Parquet needs the `parquet` extra\nInstall it with pip install ".[parquet]".')
        from tensorkiln.inference.parquet import Parquet

        return Parquet(self.folder, self.inputs)


def _may_call_python(stored: file.Stored) -> bool:
    steps = flow.every_step(stored.compiled[0].body.steps) if stored.compiled else None
    return steps is None or any(isinstance(step, flow.Host) for step in steps)


def _input_names(stored: file.Stored) -> tuple[str, ...]:
    """Without loading the engine, which may be for hardware that only the workers have."""
    if stored.compiled:
        return tuple(spec.name for spec in stored.compiled[0].signature.inputs)
    import onnx

    graph = onnx.load_model_from_string(stored.blueprint.model).graph
    return tuple(x.name for x in graph.input if x.name not in {weight.name for weight in graph.initializer})


def plan(model: Model, inputs: Path, output: Path, part_size: int) -> tuple[Job, list[Part]]:
    """Writes nothing."""
    stored, identity = model.read()
    if stored.is_stripped and not model.weights:
        raise Error(f"{model.path} is stripped of its weights\nPass the ONNX model as --weights.")
    if output == inputs.resolve():
        raise Error(f"{output} holds the inputs\nChoose a new folder for the results.")
    folder, sources = listed(inputs, but=output)
    kinds = {source.name.lower().endswith(".parquet") for source in sources}
    if len(kinds) > 1:
        raise Error(f"{inputs} has both Parquet and NumPy files\nKeep each kind in a folder of its own.")
    conditions: dict[str, str | int] = {
        "another engine, or other weights": identity,
        "other inputs: a file was added, removed or changed": digest(sources),
        "another --part-size": part_size,
    }
    target, ledger = model.target or stored.blueprint.target, Ledger(output, conditions)
    job = Job(
        model, identity, target, _may_call_python(stored), _input_names(stored), folder, kinds.pop(), ledger
    )
    return job, list(job.format().parts(sources, part_size))
