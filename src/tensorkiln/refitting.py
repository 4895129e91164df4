"""New weights for an engine: all of them take effect, or none."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from tensorkiln.errors import Error, RangeError
from tensorkiln.ir import dims
from tensorkiln.ir.types import Array
from tensorkiln.rebuilding import rebuilt
from tensorkiln.runtime.blueprint import Blueprint, checksum
from tensorkiln.runtime.dlpack import Tensor
from tensorkiln.runtime.engine import Version

if TYPE_CHECKING:
    from tensorkiln.data.samples import Data


def check(blueprint: Blueprint, given: Mapping[str, Tensor]) -> None:
    for name, array in given.items():
        if (spec := blueprint.by_name.get(name)) is None:
            known = list(blueprint.changeable)
            near = ", ".join(f"'{each}'" for each in difflib.get_close_matches(str(name), known, 3, 0.5))
            advice = (
                f"The nearest are {near}." if near else "`tensorkiln inspect model` lists those that it has."
            )
            raise Error(f"the model has no weight named '{name}'\n{advice}")
        if (array.dtype.newbyteorder("="), array.shape) != (spec.dtype, spec.shape):
            have, want = (f"{x.dtype}{dims.show(x.shape)}" for x in (array, spec))
            raise Error(f"the weight '{name}' is {have}, and the model has {want}")


def changed_constants(blueprint: Blueprint, given: Mapping[str, Tensor]) -> dict[str, Array]:
    """Of the weights that the engine does not store, those whose numbers are new."""
    specs = (blueprint.by_name[name] for name in given)
    others = {
        s.name: np.asarray(given[s.name]).astype(s.dtype)
        for s in specs
        if s.role in ("compiled", "structural")
    }
    changed = {name: x for name, x in others.items() if checksum(x) != blueprint.by_name[name].checksum}
    for name in changed:
        if blueprint.by_name[name].role == "structural":
            raise Error(
                f"the model's structure depends on '{name}', so it cannot be changed\nBuild a new engine."
            )
    return changed


def refitted(old: Version, given: Mapping[str, Tensor], data: Data | None, keep_ranges: bool) -> Version:
    program, blueprint = old.program, old.program.blueprint
    assert blueprint is not None
    if not blueprint.refittable:
        raise Error("the engine is not refittable\nBuild it with refittable=True, or with --refittable.")
    check(blueprint, given)
    constants = changed_constants(blueprint, given)
    stored = {name: x for name, x in given.items() if blueprint.by_name[name].role == "stored"}
    plan = blueprint.precision_plan
    if (
        (stored or constants)
        and data is None
        and not keep_ranges
        and any(s.scheme for s in plan.layers.values())
    ):
        raise Error(
            "the ranges of the 8-bit layers were calibrated for the old weights\n"
            "Pass sample inputs (data=, --load-inputs) to find them again, "
            "or keep them (keep_ranges=True, --keep-ranges)."
        )
    if plan.calibration and plan.calibration.model:
        kept = replace(plan, calibration=replace(plan.calibration, model=""), error=None)
        blueprint = replace(blueprint, choices=kept.text().encode())
    try:
        is_narrow = {*plan.permitted, *(s.precision for s in plan.layers.values())} - {"fp32"}
        if constants or (data is not None and is_narrow):
            arrays = {name: np.array(x) for name, x in (dict(program.weights) | stored | constants).items()}
            recalibrating = None if keep_ranges else data
            new = Version(
                rebuilt(blueprint, arrays, program.plan.target, program.plan.tactics, recalibrating),
                old.threads,
            )
            if new.program.plan.signature.outputs != program.plan.signature.outputs:
                raise Error(
                    f"the model's structure depends on {', '.join(map(repr, constants))}\nBuild a new engine."
                )
            return new.prepared()
        own = {name: old.executor.owned(x) for name, x in stored.items()}
        weights = tuple((name, own[name].view(x.dtype) if name in own else x) for name, x in program.weights)
        program = replace(program, weights=weights, blueprint=blueprint)
        return Version(program, old.threads, old.executor.refitted(program, own))
    except RangeError as error:
        raise Error(f"{error}\nThe engine keeps its old weights. Build a new one for these.") from error
    except MemoryError as error:
        raise Error(f"out of memory: {error}\nThe engine keeps its old weights.") from error
