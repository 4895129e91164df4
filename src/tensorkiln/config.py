"""The one build configuration, which the Python API and every command fill."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorkiln.errors import Error
from tensorkiln.ir.dims import MAX_SIZE

PRECISIONS = ("fp32", "fp16")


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


@dataclass(frozen=True)
class BuildConfig:
    """`permitted` holds the types that kernels may use beside the model's own."""

    target: str | None = None
    permitted: frozenset[str] = frozenset()
    profiles: tuple[Profile, ...] = ()

    @classmethod
    def parse(
        cls, target: str | None, precision: str, shapes: Shapes | Sequence[Shapes] | None
    ) -> BuildConfig:
        if precision not in PRECISIONS:
            raise Error(f"precision {precision!r} is not supported\nChoose from {', '.join(PRECISIONS)}.")
        given = [shapes] if isinstance(shapes, Mapping) else shapes or []
        if not isinstance(given, Sequence) or not all(isinstance(each, Mapping) for each in given):
            raise Error(
                "shapes must be a dict from input name to a shape or to (min, opt, max), or a list of such dicts"
            )
        profiles = tuple(
            {name: ShapeRange.parse(name, shape) for name, shape in each.items()} for each in given
        )
        return cls(target, frozenset([precision]) - {"fp32"}, profiles)

    @property
    def precision(self) -> str:
        return "+".join(sorted(self.permitted)) or "fp32"
