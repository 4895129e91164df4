"""How many rows an engine may take in one call, and where they are in its outputs."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from tensorkiln import __version__
from tensorkiln.accuracy.journal import Journal
from tensorkiln.api import Engine
from tensorkiln.config import BuildConfig
from tensorkiln.disk_cache import cache_entry
from tensorkiln.errors import Error
from tensorkiln.files import digest
from tensorkiln.ir import dims, sizing
from tensorkiln.ir.signature import Signature

#: For a profile that was tuned for single rows, or that has no upper bound.
DEFAULT_ROWS = 32


@dataclass(frozen=True)
class Batching:
    """`axes` has the batch axis of each output. If it is empty, `obstacle` says why records run one by one."""

    axes: dict[str, int] = field(default_factory=dict)
    obstacle: str = ""


def batching_of(engine: Engine) -> Batching:
    """The proof imports ONNX, which takes longer than many a job, so its result is cached."""
    if all(not spec.shape or spec.shape[0] == 1 for spec in engine.inputs):
        return Batching(obstacle="the engine was built for one row")
    if engine.taps:
        return Batching(obstacle="the engine has taps")
    blueprint, rules = engine.blueprint, Path(__file__).with_name("independence.py").read_bytes()
    # The code covers what the model's custom operators meant.
    key = digest(__version__, rules, blueprint.model, blueprint.shapes, engine.program.code)
    journal = Journal(cache_entry(f"batching-{key}.json"))
    try:
        return Batching(**journal.remember(lambda: asdict(_proven(engine))))
    except Error as error:
        return Batching(obstacle=f"with one batch size for all inputs, {str(error).splitlines()[0]}")


def _proven(engine: Engine) -> Batching:
    """Reads the graph that the engine carries, once for each profile that takes several rows."""
    from tensorkiln.frontend.constants import restored
    from tensorkiln.frontend.importer import import_model
    from tensorkiln.inference.independence import Unproven, output_axes

    blueprint, signature = engine.blueprint, engine.program.plan.signature
    model = restored(blueprint.model, dict(engine.program.weights))
    # Exporters often name the first axis of each input differently, or not at all.
    declared = [tensor.type.tensor_type.shape.dim for tensor in model.proto.graph.input]
    elsewhere = {dim.dim_param for shape in declared for dim in shape[1:] if dim.dim_param}
    for first in (dim for shape in declared for dim in shape[:1]):
        if first.dim_value <= 0 and first.dim_param not in elsewhere:
            first.dim_param = "the batch"
    profiles = BuildConfig.parse(None, "fp32", json.loads(blueprint.shapes)).profiles
    try:
        found = [
            output_axes(import_model(model, [profile], blueprint.refittable))
            for profile, specs in zip(profiles or [{}], signature.every_profile, strict=True)
            if any(spec.shape[:1] != (1,) for spec in specs)
        ]
    except Unproven as obstacle:
        return Batching(obstacle=str(obstacle))
    if not found or any(axes != found[0] for axes in found):
        return Batching(obstacle="the profiles do not agree on a batch axis")
    return Batching(found[0])


def batch_sizes(signature: Signature, shapes: Sequence[tuple[int, ...]], wanted: int | None) -> list[range]:
    """For rows of these shapes, the sizes of batch that each profile should be given, if it covers them."""
    found = []
    for specs in signature.every_profile:
        limits = [[dims.bounds(dim) for dim in spec.shape] for spec in specs]
        if all(
            low <= size <= high
            for shape, bounds in zip(shapes, limits)
            for size, (low, high) in zip(shape, bounds[1:])
        ):
            low, high = max(1, *(each[0][0] for each in limits)), min(each[0][1] for each in limits)
            tuned = sizing.typical_shape(specs[0].shape)[0]
            usual = wanted or (tuned if tuned > 1 else DEFAULT_ROWS)
            found.append(range(low, min(max(usual, low), high) + 1))
    return [sizes for sizes in found if sizes]


def next_batch(choices: Sequence[range], waiting: int) -> int:
    """The largest size that `waiting` rows fill; or else the smallest that there is."""
    filled = [min(sizes[-1], waiting) for sizes in choices if sizes[0] <= waiting]
    return max(filled) if filled else min(sizes[0] for sizes in choices)
