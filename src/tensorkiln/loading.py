"""From an engine file to a program that this machine can run."""

from __future__ import annotations

import logging
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from tensorkiln import refitting
from tensorkiln.disk_cache import cache_entry
from tensorkiln.errors import Error
from tensorkiln.ir.types import Array
from tensorkiln.rebuilding import rebuilt
from tensorkiln.runtime import file, gpu, host
from tensorkiln.runtime.blueprint import checksum
from tensorkiln.runtime.file import Stored
from tensorkiln.runtime.plan import Program
from tensorkiln.weight_files import read_weights

if TYPE_CHECKING:
    from tensorkiln.weight_files import WeightSource


def _local_target(built_for: str, wanted: str | None) -> str:
    """The engine's own if this machine can run it, and otherwise the nearest that it can."""
    family = (wanted or built_for).partition(":")[0]
    if wanted and ":" in wanted:
        return wanted
    if family == "cuda":
        if not gpu.is_present():
            raise Error(
                f"the engine is for {built_for}, and no NVIDIA GPU was found\n"
                "To rebuild it for the CPU, load it with the target cpu."
            )
        gpu.require_packages("cuda.bindings")
        from tensorkiln.runtime import device

        return f"cuda:sm_{device.current().capability}"
    if family != "cpu":
        raise Error(f"unknown target {wanted!r}\nChoose cpu or cuda.")
    is_runnable = built_for.startswith("cpu:") and not host.missing_features(built_for.removeprefix("cpu:"))
    return built_for if is_runnable else f"cpu:{host.best_isa()}"


def _filled(stored: Stored, source: WeightSource | None) -> tuple[Stored, dict[str, Array]]:
    """A stripped engine with its weights; and those among them that it was not built with."""
    blueprint, path = stored.blueprint, stored.label
    if source is None:
        raise Error(f"{path} is stripped of its weights\nPass the ONNX model as weights=, or as --weights.")
    given = {name: np.array(x) for name, x in read_weights(source, blueprint).items()}
    refitting.check(blueprint, given)
    if missing := [name for name, array in stored.weights if array is None and name not in given]:
        raise Error(
            f"{path} is stripped, and {len(missing)} of its weights were not given, such as '{missing[0]}'"
        )
    specs = blueprint.by_name
    new = {
        name: x
        for name, x in given.items()
        if specs[name].role != "unused" and checksum(x) != specs[name].checksum
    }
    if new and not blueprint.refittable:
        raise Error(
            f"'{next(iter(new))}' is not what {path} was built with, and the engine is not refittable"
        )
    weights = tuple((name, given[name] if array is None else array) for name, array in stored.weights)
    return replace(stored, weights=weights), new


def load_program(
    stored: Stored, weights: WeightSource | None, target: str | None
) -> tuple[Program, dict[str, Array]]:
    """The program, and any of the `weights` that it has yet to be refitted with."""
    is_stripped, blueprint = stored.is_stripped, stored.blueprint
    if is_stripped:
        stored, new = _filled(stored, weights)
    else:
        new = (
            {name: np.asarray(x) for name, x in read_weights(weights, blueprint).items()}
            if weights is not None
            else {}
        )
    local = _local_target(blueprint.target, target)
    if stored.compiled and local == blueprint.target:
        return stored.program(), new

    arrays = {name: array for name, array in stored.weights if array is not None}
    earlier = cache_entry(f"rebuilt-{stored.identity}-{local.replace(':', '-')}")
    with suppress(Error):
        if (again := file.read(earlier)).compiled and not (is_stripped and new):
            return replace(
                again, weights=tuple((n, arrays[n] if x is None else x) for n, x in again.weights)
            ).program(), new
    reason = f"is for {blueprint.target}" if local != blueprint.target else "is from another release"
    logging.getLogger("tensorkiln").warning("%s %s: rebuilding it once for %s", stored.label, reason, local)
    program = rebuilt(blueprint, arrays, local)
    if not (is_stripped and new):
        with suppress(Error):
            file.write(program, earlier, strip=True)
    return program, new
