"""What an engine was built from. With its weights, that is enough to build it again."""

import json
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from tensorkiln.ir import dims
from tensorkiln.ir.types import Array, DType
from tensorkiln.precision_plan import PrecisionPlan

#: stored: kernels or recipes read it. compiled: its numbers are in the code. structural: shapes follow from it.
Role = Literal["stored", "compiled", "structural", "unused"]


def checksum(array: Array) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


@dataclass(frozen=True)
class WeightSpec:
    """An initializer or a Constant of the model. `checksum` is of its elements, where the file lacks those."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    role: Role
    checksum: int | None = None

    def __str__(self) -> str:
        return f"'{self.name}' {self.dtype}{dims.show(self.shape)}"


@dataclass(frozen=True)
class Blueprint:
    """`model` is the ONNX model without the data of the stored weights, and `structure` a digest of its nodes.

    `precision` names the types that were permitted, `choices` is the precision plan, and `shapes` the profiles,
    as JSON. With `invented_ranges`, 8-bit layers were calibrated on generated inputs. `io_types` are
    those of the inputs and outputs that differ from the model's, and `verbosity` is how much TensorRT's inspector says.
    """

    model: bytes
    structure: str
    weights: tuple[WeightSpec, ...]
    target: str
    precision: str
    choices: bytes
    shapes: str
    taps: tuple[str, ...]
    refittable: bool
    invented_ranges: bool
    io_types: tuple[tuple[str, DType], ...] = ()
    verbosity: str = "layer_names_only"

    @cached_property
    def by_name(self) -> dict[str, WeightSpec]:
        return {spec.name: spec for spec in self.weights}

    @property
    def changeable(self) -> dict[str, WeightSpec]:
        return {spec.name: spec for spec in self.weights if spec.role in ("stored", "compiled")}

    @cached_property
    def precision_plan(self) -> PrecisionPlan:
        return PrecisionPlan.parse(json.loads(self.choices))
