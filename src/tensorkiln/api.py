"""`build` and `load`. The compiler is imported only when something is built."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tensorkiln.config import BuildConfig, Shapes
from tensorkiln.files import PathLike
from tensorkiln.runtime import file
from tensorkiln.runtime.engine import Engine

if TYPE_CHECKING:
    from tensorkiln.frontend.source import ModelSource
    from tensorkiln.tuning.contest import Progress


def build(
    model: ModelSource,
    target: str | None = None,
    precision: str = "fp32",
    shapes: Shapes | Sequence[Shapes] | None = None,
    *,
    progress: Progress | None = None,
) -> Engine:
    """Compiles an ONNX model.

    model: a path, "hf:OWNER/REPO/FILE", bytes or a ModelProto.
    target: "cpu", "cuda", or one kind of them such as "cpu:avx2" or "cuda:sm_87". By default, the GPU if
        there is one.
    precision: "fp32", or "fp16" on CUDA.
    shapes: by input name, a shape or (min, opt, max). A dynamic dimension that is not given takes any size.
        A list of such dicts gives several profiles, each with kernels tuned for it.
    progress: called with the name of a phase, how much of it is done, and how much there is.
    """
    from tensorkiln.compiler import compile_graph
    from tensorkiln.frontend.importer import import_model
    from tensorkiln.frontend.source import read_model
    from tensorkiln.targets.choice import choose_target

    config = BuildConfig.parse(target, precision, shapes)
    chosen = choose_target(config.target)
    graph = import_model(read_model(model), config.profiles)
    return Engine(compile_graph(graph, chosen, config, progress or (lambda phase, done, total: None)))


def load(path: PathLike) -> Engine:
    """Opens an engine file and makes it ready to run. It holds machine code: trust it as you would a program."""
    engine = Engine(file.read(path))
    engine.executor  # noqa: B018
    return engine
