"""Building an engine again from the blueprint that it carries. The compiler is imported only when that is done."""

from __future__ import annotations

import importlib.util
import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from tensorkiln.config import BuildConfig
from tensorkiln.errors import Error
from tensorkiln.ir.types import PRECISIONS, Array
from tensorkiln.precision_plan import PrecisionPlan, Setting
from tensorkiln.runtime.blueprint import Blueprint
from tensorkiln.runtime.plan import Program

if TYPE_CHECKING:
    from tensorkiln.building import Build
    from tensorkiln.data.samples import Data
    from tensorkiln.frontend.source import Model

Tactics = Iterable[tuple[str, str]]


def _moved(plan: PrecisionPlan, types: Mapping[str, float]) -> PrecisionPlan:
    """A type that the target lacks becomes the next that it has, and that has the range."""

    def nearest(name: str) -> str:
        wider = ("fp32",) if name == "bf16" else PRECISIONS[PRECISIONS.index(name) :]
        return name if name in types else next(each for each in wider if each in types and each != "int8")

    layers = {
        key: replace(setting, precision=nearest(setting.precision)) for key, setting in plan.layers.items()
    }
    return replace(plan, permitted=tuple(name for name in plan.permitted if name in types), layers=layers)


def build_again(
    blueprint: Blueprint,
    weights: Mapping[str, Array],
    target: str,
    tactics: Tactics = (),
    data: Data | None = None,
) -> tuple[Model, Build]:
    """With the same choices; or with `data`, with only those that the user made."""
    if missing := [name for name in ("onnx", "onnx_ir") if not importlib.util.find_spec(name)]:
        raise Error(
            f"this needs the compiler, and {missing[0]} is not installed\nInstall tensorkiln with its dependencies."
        )
    from tensorkiln.building import Build
    from tensorkiln.frontend.constants import restored
    from tensorkiln.frontend.importer import import_for
    from tensorkiln.targets.choice import choose_target

    chosen, model = choose_target(target), restored(blueprint.model, weights)
    plan = _moved(blueprint.precision_plan, chosen.abilities.speeds)
    config = BuildConfig.parse(target, plan, json.loads(blueprint.shapes))
    if data is not None:
        pins = {
            key: Setting(s.precision, s.why) for key, s in plan.layers.items() if s.why.startswith("set ")
        }
        method = (
            plan.calibration.method
            if plan.calibration and plan.calibration.samples
            else config.calibration_method
        )
        config = replace(config, plan=replace(plan, layers=pins, calibration=None), calibration_method=method)
    config = replace(
        config, taps=blueprint.taps, refittable=blueprint.refittable, io_types=blueprint.io_types
    )
    graph = import_for(model, config)
    return model, Build(
        graph, chosen, config, data, may_invent=blueprint.invented_ranges, tactics=dict(tactics)
    )


def rebuilt(
    blueprint: Blueprint,
    weights: Mapping[str, Array],
    target: str,
    tactics: Tactics = (),
    data: Data | None = None,
) -> Program:
    program = build_again(blueprint, weights, target, tactics, data)[1].engine.program
    assert program.blueprint is not None
    # The copy in the engine has lost the weights that no node uses, which a refit may still name.
    unused = tuple(spec for spec in blueprint.weights if spec.name not in program.blueprint.by_name)
    kept = replace(
        program.blueprint,
        verbosity=blueprint.verbosity,
        precision=blueprint.precision,
        weights=program.blueprint.weights + unused,
    )
    return replace(program, blueprint=kept)
