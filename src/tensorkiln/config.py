"""The one build configuration, which the Python API and every command fill."""

from __future__ import annotations

import math
import operator
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, NamedTuple

from tensorkiln.errors import Error
from tensorkiln.files import PathLike
from tensorkiln.ir.dims import MAX_SIZE
from tensorkiln.ir.types import PRECISIONS, DType
from tensorkiln.precision_plan import PrecisionPlan
from tensorkiln.timing_cache import TimingCache

EIGHT_BITS = ("fp8", "int8")
CALIBRATION_METHODS = ("minmax", "percentile", "entropy", "mse")
DEFAULT_CALIBRATION = "minmax"
#: Other names for the types, as Polygraphy spells them.
_SYNONYMS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "float8": "fp8"}
DEFAULT_LEVEL = 3


class ShapeRange(NamedTuple):
    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]

    @classmethod
    def parse(cls, name: str, given: Sequence[Any]) -> ShapeRange:
        """From a shape, or from (min, opt, max)."""
        try:
            is_range = len(given) == 3 and all(isinstance(part, Sequence) for part in given)
            shapes = cls(
                *(tuple(map(operator.index, shape)) for shape in (given if is_range else [given] * 3))
            )
        except TypeError as error:
            raise Error(
                f"the shape of '{name}' must be integers, or three such shapes, not {given!r}"
            ) from error
        if len(set(map(len, shapes))) > 1 or not all(
            0 <= a <= b <= c <= MAX_SIZE for a, b, c in zip(*shapes)
        ):
            raise Error(
                f"the shapes of '{name}' need one rank and 0 <= min <= opt <= max < 2**31, not {given!r}"
            )
        return shapes


Profile = Mapping[str, ShapeRange]
Shapes = Mapping[str, Sequence[Any]]


#: The name of a type, several joined by "+", "auto", or a precision plan.
Precision = str | os.PathLike[str] | PrecisionPlan | Mapping[str, Any]


@dataclass(frozen=True)
class Abilities:
    """What a target offers: how fast it multiplies in each type that it has, the types of its attention, the
    bytes that its integer products take as activations, the channels that it likes to load at once, and whether
    it can afford a pass of its own to scale each row of a tensor."""

    speeds: Mapping[str, float]
    attention: frozenset[str]
    bytes: DType
    channel_alignment: int
    rows_are_cheap: bool


def type_named(name: object) -> str:
    if (known := _SYNONYMS.get(str(name).lower(), str(name).lower())) not in PRECISIONS:
        raise Error(f"precision {name!r} is not supported\nChoose from {', '.join(PRECISIONS[::-1])}.")
    return known


def joined_pins(
    precisions: Sequence[tuple[str, str]], output_types: Sequence[tuple[str, str]]
) -> dict[str, str]:
    """TensorRT's two settings for a layer, as one. A result that must be FP32 is computed so too."""
    precisions, output_types = (
        [(pattern, "fp32" if name in ("int32", "int64", "bool") else name) for pattern, name in given]
        for given in (precisions, output_types)
    )
    wide = [pin for pin in output_types if type_named(pin[1]) == "fp32"]
    pins: dict[str, str] = {}
    for pattern, name in (*output_types, *precisions, *wide):
        pins.pop(pattern, None)  # The last entry wins, so order matters.
        pins[pattern] = name
    return pins


@dataclass(frozen=True)
class Tuning:
    """A higher `level` times more tactics. `workspace` caps the bytes that one tactic may take for itself.

    `timings` are used first, and receive every contest of the build. Unless it `uses_cache`, the winners of
    earlier builds on this machine are not consulted.
    """

    level: int = DEFAULT_LEVEL
    workspace: int | None = None
    timings: TimingCache = field(default_factory=TimingCache)
    uses_cache: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.level, int) or not 0 <= self.level <= 5:
            raise Error(f"the optimization level must be a number from 0 to 5, not {self.level!r}")


@dataclass(frozen=True)
class BuildConfig:
    """`permitted` holds the types that layers may take beside the model's own, or "auto". `pins` are pairs of
    a pattern and the type for the nodes that it matches; if the build `obeys`, one that cannot be met fails it.

    `ranges` give tensors the magnitude that 8 bits must cover, over any calibration. `io_types` give inputs and
    outputs other types than the model's.
    """

    target: str | None = None
    permitted: frozenset[str] = frozenset()
    profiles: tuple[Profile, ...] = ()
    plan: PrecisionPlan | None = None
    pins: tuple[tuple[str, str], ...] = ()
    max_error: float | None = None
    calibration_method: str = DEFAULT_CALIBRATION
    calibration_cache: PathLike | None = None
    taps: tuple[str, ...] = ()
    refittable: bool = False
    metric: Callable[..., float] | None = None
    obeys: bool = False
    ranges: tuple[tuple[str, float], ...] = ()
    io_types: tuple[tuple[str, DType], ...] = ()
    tuning: Tuning = field(default_factory=Tuning)

    @classmethod
    def parse(
        cls,
        target: str | None,
        precision: Precision,
        shapes: Shapes | Sequence[Shapes] | None,
        max_error: float | None = None,
        layer_precisions: Mapping[str, str] | None = None,
        calibration_method: str = DEFAULT_CALIBRATION,
        calibration_cache: PathLike | None = None,
    ) -> BuildConfig:
        given = [shapes] if isinstance(shapes, Mapping) else shapes or []
        if not isinstance(given, Sequence) or not all(isinstance(each, Mapping) for each in given):
            raise Error(
                "shapes must be a dict from input name to a shape or to (min, opt, max), or a list of such dicts"
            )
        profiles = tuple(
            {name: ShapeRange.parse(name, shape) for name, shape in each.items()} for each in given
        )
        if max_error is not None and not (isinstance(max_error, Real) and 0 <= max_error < math.inf):
            raise Error(f"max_error must be a number that is not negative, not {max_error!r}")
        if calibration_method not in CALIBRATION_METHODS:
            raise Error(
                f"unknown calibration method {calibration_method!r}\nChoose from {', '.join(CALIBRATION_METHODS)}."
            )
        if not isinstance(layer_precisions or {}, Mapping):
            raise Error("layer_precisions must be a dict from a node's name, or a pattern, to a type")
        pins = tuple((str(pattern), type_named(name)) for pattern, name in (layer_precisions or {}).items())
        permitted, plan = _read_precision(precision)
        return cls(
            target,
            permitted - {"fp32"},
            profiles,
            plan,
            pins,
            max_error,
            calibration_method,
            calibration_cache,
        )

    @property
    def precision(self) -> str:
        asked = self.permitted.union(name for _, name in self.pins)
        return "+".join(name for name in ("auto", *PRECISIONS[:-1]) if name in asked) or "fp32"

    def with_tf32(self, abilities: Abilities) -> BuildConfig:
        """As in TensorRT, where the hardware has it."""
        return replace(self, permitted=self.permitted | {"tf32"}.intersection(abilities.speeds))

    def usable_types(self, target: str, abilities: Abilities, has_data: bool) -> frozenset[str]:
        """What is permitted on this target. Eight bits bring its fastest 16-bit type along, for the other layers."""
        speeds = abilities.speeds
        planned = [setting.precision for setting in self.plan.layers.values()] if self.plan else []
        # FP32 is a faithful TF32, so that permission needs nothing of the hardware.
        for name in sorted(
            self.permitted.union(planned, dict(self.pins).values()) - {"auto", "tf32", *speeds}
        ):
            raise Error(f"{name} is not available on {target}\nIt has {', '.join(speeds)}.")
        types = set(self.permitted.intersection(speeds))
        if "auto" in self.permitted and has_data and "int8" in speeds:
            types.add("int8")
        if "auto" in self.permitted or (
            types.intersection(EIGHT_BITS) and types.isdisjoint(("fp16", "bf16"))
        ):
            types.update([name for name in ("fp16", "bf16") if speeds.get(name, 0) > speeds["fp32"]][:1])
        return frozenset(types.intersection(speeds))

    def budget(self, types: Collection[str]) -> float | None:
        """The limit on error when layers may take these types; None for that of the model's own."""
        planned = self.plan.max_error if self.plan else None
        usual = 0.05 if set(types).intersection(EIGHT_BITS) else 0.02 if set(types) - {"fp32"} else None
        return next((limit for limit in (self.max_error, planned) if limit is not None), usual)


def _read_precision(precision: Precision) -> tuple[frozenset[str], PrecisionPlan | None]:
    if isinstance(precision, Mapping):
        plan = PrecisionPlan.parse(precision)
    elif isinstance(precision, PrecisionPlan):
        plan = precision
    elif isinstance(precision, os.PathLike) or (
        isinstance(precision, str) and not re.fullmatch(r"[\w+]*", precision)
    ):
        plan = PrecisionPlan.load(precision)
    else:
        return frozenset(
            name if name == "auto" else type_named(name) for name in str(precision).split("+")
        ), None
    return frozenset(plan.permitted), plan
