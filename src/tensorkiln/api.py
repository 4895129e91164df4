"""`build` and `load`. The compiler is imported only when something is built."""

from __future__ import annotations

import os
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from tensorkiln.config import DEFAULT_CALIBRATION, DEFAULT_LEVEL, BuildConfig, Precision, Shapes, Tuning
from tensorkiln.errors import Error
from tensorkiln.files import PathLike
from tensorkiln.loading import load_program
from tensorkiln.precision_plan import PrecisionPlan
from tensorkiln.refitting import refitted
from tensorkiln.runtime import engine as runtime
from tensorkiln.runtime.file import Stored, read
from tensorkiln.runtime.plan import Program
from tensorkiln.timing_cache import TimingCache
from tensorkiln.weight_files import read_weights

if TYPE_CHECKING:
    from tensorkiln.accuracy.judges import Metric
    from tensorkiln.data.samples import Data
    from tensorkiln.frontend.source import ModelSource
    from tensorkiln.tuning.code import Progress
    from tensorkiln.weight_files import WeightSource

__all__ = ["Engine", "PrecisionPlan", "build", "export_quantized", "load"]


class Engine(runtime.Engine):
    """A compiled model, for the hardware that its `target` names. The end of a `with` block closes it.

    Threads may share one, also while it is refitted. The GIL is released while it runs.
    """

    def __init__(self, program: Program, threads: int | None = None) -> None:
        super().__init__(program, threads)
        # By process, since a fork may catch a lock held.
        self._refit_locks: dict[int, threading.Lock] = {}

    def refit(self, weights: WeightSource, *, data: Data | None = None, keep_ranges: bool = False) -> None:
        """Replaces any of the weights, by the model's names. If it raises, nothing has changed.

        weights: a dict of arrays; an .onnx, .safetensors or .npz file; or a folder of .npy files.
        data: sample inputs, on which lower precision is calibrated and checked again.
        keep_ranges: 8-bit layers keep the ranges that were calibrated for the old weights.
        """
        given = read_weights(weights, self.blueprint)
        with self._refit_locks.setdefault(os.getpid(), threading.Lock()):
            new = refitted(self.version, given, data, keep_ranges)
            self._version = self._version and new


def build(
    model: ModelSource,
    target: str | None = None,
    precision: Precision = "fp32",
    shapes: Shapes | Sequence[Shapes] | None = None,
    *,
    data: Data | None = None,
    max_error: float | None = None,
    refittable: bool = False,
    taps: Sequence[str] = (),
    threads: int | None = None,
    metric: Metric | None = None,
    layer_precisions: Mapping[str, str] | None = None,
    calibration_method: str = DEFAULT_CALIBRATION,
    calibration_cache: PathLike | None = None,
    optimization_level: int = DEFAULT_LEVEL,
    timing_cache: PathLike | None = None,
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
    refittable: whether `Engine.refit` may change its weights.
    threads: how many CPU threads it uses.
    taps: names or patterns of ONNX tensors that `run` returns as well. The outputs keep the same bits.
    metric: from one sample's outputs, and those in FP32, to an error. Its mean is then what `max_error` limits.
    layer_precisions: a type for each node's name or pattern. A later entry overrides an earlier one.
    calibration_method: "minmax", "percentile", "entropy" or "mse".
    calibration_cache: a file in TensorRT's format, which is read if it exists and written if not.
    optimization_level: from 0, which times no tactics, to 5, which times the most.
    timing_cache: a file with the winning tactics, which is read if it exists and then written.
    progress: called with the name of a phase, how much of it is done, and how much there is.
    """
    from tensorkiln.building import Build
    from tensorkiln.frontend.importer import import_for
    from tensorkiln.frontend.source import read_model
    from tensorkiln.targets.choice import choose_target

    config = BuildConfig.parse(
        target, precision, shapes, max_error, layer_precisions, calibration_method, calibration_cache
    )
    if isinstance(taps, str) or not isinstance(taps, Collection) or not all(isinstance(x, str) for x in taps):
        raise Error("taps must be a list of tensor names or patterns")
    tuning = Tuning(
        optimization_level, timings=TimingCache.load(timing_cache) if timing_cache else TimingCache()
    )
    config = replace(config, taps=tuple(taps), metric=metric, refittable=bool(refittable), tuning=tuning)
    threads = _checked_threads(threads)
    chosen = choose_target(config.target)
    program = Build(import_for(read_model(model), config), chosen, config, data, progress).engine.program
    if timing_cache:
        config.tuning.timings.save(timing_cache)
    return Engine(program, threads)


def export_quantized(model: ModelSource, plan: Precision, path: PathLike) -> None:
    """Writes the model with the INT8 layers of a precision plan as Q/DQ nodes, which other runtimes can run."""
    from tensorkiln.building import Build
    from tensorkiln.frontend.importer import import_model
    from tensorkiln.frontend.source import read_model
    from tensorkiln.precision.export import quantised
    from tensorkiln.surgeon.saving import save
    from tensorkiln.targets.choice import choose_target

    source = read_model(model)
    build = Build(import_model(source), choose_target("cpu"), BuildConfig.parse(None, plan, None))
    save(quantised(source, build.graph, build.choices())[0], path, source=source)


def load(
    path: PathLike | bytes,
    weights: WeightSource | None = None,
    *,
    target: str | None = None,
    threads: int | None = None,
    data: Data | None = None,
    keep_ranges: bool = False,
) -> Engine:
    """Opens an engine file, or its bytes. It holds machine code: trust it as you would a program.

    An engine for other hardware, or from another release, is rebuilt once from itself.

    weights: those of a stripped engine, usually as the ONNX model. New ones are a refit, for which `data` and
        `keep_ranges` are as in `Engine.refit`.
    target: "cpu" or "cuda", to rebuild an engine that is for the other.
    threads: how many CPU threads it uses.
    """
    refuse_invented_ranges(stored := read(path))
    return ready(stored, weights, target, _checked_threads(threads), data, keep_ranges)


def refuse_invented_ranges(stored: Stored) -> None:
    if stored.blueprint.invented_ranges:
        raise Error(
            f"{stored.label} was calibrated on generated inputs, so it is good for timing only\n"
            "Build it again with sample data, or with a calibration cache."
        )


def opened(path: PathLike | bytes, weights: WeightSource | None, target: str | None) -> Engine:
    """As `load`, but it takes an engine with invented ranges too."""
    return ready(read(path), weights, target)


def ready(
    stored: Stored,
    weights: WeightSource | None,
    target: str | None,
    threads: int | None = None,
    data: Data | None = None,
    keep_ranges: bool = False,
) -> Engine:
    program, new = load_program(stored, weights, target)
    engine = Engine(program, threads)
    if new:
        engine.refit(new, data=data, keep_ranges=keep_ranges)
    engine.version.prepared()
    return engine


def _checked_threads(threads: int | None) -> int | None:
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= 1024):
        raise Error(f"threads must be a number from 1 to 1024, not {threads!r}")
    return threads
