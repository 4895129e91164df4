"""An engine's steps as TensorRT's layers: what they are, and how long each takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.ir import dims
from tensorkiln.ir.signature import TensorSpec
from tensorkiln.ir.types import Array, type_name
from tensorkiln.runtime.engine import Engine
from tensorkiln.runtime.plan import Plan, Step


def step_times(engine: Engine, feeds: Mapping[str, Array], turns: int) -> Array:
    """Seconds as [step, turn]. A step inside a loop has the total of its trips."""
    segments, runs = engine.program.plan.segments, engine.trace(feeds)
    spent = [np.zeros((len(segment.steps), turns)) for segment in segments]
    for turn in range(turns):
        for run in runs:
            spent[run[0]][:, turn] += engine.context.profile(*run)
    return np.concatenate([np.zeros((0, turns)), *spent])


def fixed_sizes(shape: Sequence[dims.Dim]) -> list[int]:
    return [size if isinstance(size, int) else -1 for size in shape]


def _tensor(spec: TensorSpec) -> dict[str, Any]:
    kind = type_name(spec.dtype)
    kind = kind.upper() if kind.startswith(("fp", "bf")) else kind.capitalize()
    return {
        "Name": spec.name,
        "Dimensions": fixed_sizes(spec.shape),
        "Format/Datatype": f"Row major linear {kind}",
    }


def layer(step: Step, detailed: bool) -> Any:
    if not detailed:
        return step.label
    inputs, outputs = ([_tensor(spec) for spec in side] for side in (step.inputs, step.outputs))
    return {
        "Name": step.label,
        "LayerType": step.tactic.partition("(")[0],
        "Inputs": inputs,
        "Outputs": outputs,
        "TacticName": step.tactic,
        "Precision": step.precision,
        "Metadata": "\x1f".join(f"[ONNX Layer: {name}]" for name, _ in step.nodes),
    }


def information(plan: Plan, verbosity: str) -> dict[str, Any]:
    """`verbosity` is "none", "layer_names_only" or "detailed"."""
    return {
        "Layers": [layer(step, verbosity == "detailed") for step in plan.steps if verbosity != "none"],
        "Bindings": [spec.name for spec in plan.signature.inputs + plan.signature.outputs],
    }
