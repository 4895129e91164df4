"""`build` and `load`. The compiler is imported only when something is built."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from tensorkiln.config import DEFAULT_CALIBRATION, BuildConfig, Precision, Shapes
from tensorkiln.errors import Error
from tensorkiln.files import PathLike
from tensorkiln.runtime import file
from tensorkiln.runtime.engine import Engine

if TYPE_CHECKING:
    from tensorkiln.accuracy.judges import Metric
    from tensorkiln.data.samples import Data
    from tensorkiln.frontend.source import ModelSource
    from tensorkiln.tuning.contest import Progress


def build(
    model: ModelSource,
    target: str | None = None,
    precision: Precision = "fp32",
    shapes: Shapes | Sequence[Shapes] | None = None,
    *,
    data: Data | None = None,
    max_error: float | None = None,
    taps: Sequence[str] = (),
    metric: Metric | None = None,
    layer_precisions: Mapping[str, str] | None = None,
    calibration_method: str = DEFAULT_CALIBRATION,
    calibration_cache: PathLike | None = None,
    progress: Progress | None = None,
) -> Engine:
    """Compiles an ONNX model.

    model: a path, "hf:OWNER/REPO/FILE", bytes or a ModelProto.
    target: "cpu", "cuda", or one kind of them such as "cpu:avx2" or "cuda:sm_87". By default, the GPU if
        there is one.
    precision: "fp32", "tf32", "fp16", "bf16", "int8" or "fp8"; several joined by "+"; "auto"; or a precision
        plan, as a path or an object.
    shapes: by input name, a shape or (min, opt, max). A dynamic dimension that is not given takes any size.
        A list of such dicts gives several profiles, each with kernels tuned for it.
    data: sample inputs, as dicts of arrays or as paths. They calibrate the engine and check its error.
    max_error: the budget for relative error. By default 0.02, or 0.05 with 8 bits.
    taps: names or patterns of ONNX tensors that `run` returns as well. The outputs keep the same bits.
    metric: from one sample's outputs, and those in FP32, to an error. Its mean is then what `max_error` limits.
    layer_precisions: a type for each node's name or pattern. A later entry overrides an earlier one.
    calibration_method: "minmax", "percentile", "entropy" or "mse".
    calibration_cache: a file in TensorRT's format, which is read if it exists and written if not.
    progress: called with the name of a phase, how much of it is done, and how much there is.
    """
    from tensorkiln.building import Build
    from tensorkiln.frontend.importer import import_model
    from tensorkiln.frontend.source import read_model
    from tensorkiln.targets.choice import choose_target

    config = BuildConfig.parse(
        target, precision, shapes, max_error, layer_precisions, calibration_method, calibration_cache
    )
    if isinstance(taps, str) or not isinstance(taps, Collection) or not all(isinstance(x, str) for x in taps):
        raise Error("taps must be a list of tensor names or patterns")
    config = replace(config, taps=tuple(taps), metric=metric)
    chosen = choose_target(config.target)
    graph = import_model(read_model(model), config.profiles)
    return Build(graph, chosen, config, data, progress).engine


def export_quantized(model: ModelSource, plan: Precision, path: PathLike) -> None:
    """Writes the model with the INT8 layers of a precision plan as Q/DQ nodes, which other runtimes can run."""
    from tensorkiln.building import Build
    from tensorkiln.frontend.importer import import_model
    from tensorkiln.frontend.source import read_model
    from tensorkiln.precision.export import write_quantised
    from tensorkiln.targets.choice import choose_target

    source = read_model(model)
    build = Build(import_model(source), choose_target("cpu"), BuildConfig.parse(None, plan, None))
    write_quantised(source, build.graph, build.choices(), path)


def load(path: PathLike) -> Engine:
    """Opens an engine file and makes it ready to run. It holds machine code: trust it as you would a program."""
    engine = Engine(file.read(path))
    if engine.program.plan.invented_ranges:
        raise Error(
            f"{path} was calibrated on generated inputs, so it is good for timing only\n"
            "Build it again with sample data, or with a calibration cache."
        )
    engine.executor  # noqa: B018
    return engine
