"""The table of lowerings, and the builder that they write to.

A lowering's signature is its operator's schema: inputs in order, attributes by name. A parameter that was
an attribute in one opset and an input in another is written once, and read through `ints`, `sizes` or
`floats`, which take either.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx_ir

from tensorkiln.errors import Error
from tensorkiln.ir import dims, folding, types
from tensorkiln.ir import primitives as p
from tensorkiln.ir.builder import Builder
from tensorkiln.ir.dims import Dim
from tensorkiln.ir.evaluate import evaluate_values
from tensorkiln.ir.graph import Value
from tensorkiln.ir.signature import NO_BAD_INDEX, IndexCheck
from tensorkiln.ir.types import I64, Array, DType

Ints = Value | Sequence[Dim]


class Context(Builder):
    """A builder that also knows the node being lowered."""

    def __init__(self) -> None:
        super().__init__()
        self.checks: dict[IndexCheck, Value] = {}
        self.rankings: dict[Value, tuple[Value, int]] = {}
        self.output_names: Sequence[str] = ()

    def stored(self, name: str, array: Array) -> Value:
        """Data from the model. Float tensors stay weights, so that what is derived from them is a recipe."""
        dtype = supported(array.dtype)
        if array.size <= (1 if types.is_float(dtype) else folding.LARGEST_LITERAL):
            return self.literal(array, dtype)
        return self.add(p.Weight(name, array), [], dtype, array.shape)

    def known(self, value: Value) -> Array:
        """The elements of a value that decides a shape or an attribute. They may be symbolic sizes."""
        if (elements := folding.elements(value)) is not None:
            return elements
        if not value.static:
            name = min(value.names, default="an input")
            raise Error(f"'{name}' must be a constant or come from shapes, but it is computed from data")
        return evaluate_values([value], {}, {})[0]

    def sizes(self, value: Ints) -> list[Dim]:
        elements = self.known(value).flat if isinstance(value, Value) else value
        return [e if isinstance(e, dims.Poly) else int(e) for e in elements]

    def ints(self, value: Ints) -> list[int]:
        sizes = self.sizes(value)
        if any(map(dims.free, sizes)):
            raise Error(f"{dims.show(sizes)} must not depend on dynamic sizes")
        return list(dims.resolve_shape(sizes))

    def floats(self, value: Value | Sequence[float] | float) -> list[float]:
        if isinstance(value, Value):
            return [float(e) for e in self.known(value).flat]
        return list(value) if isinstance(value, Sequence) else [value]

    def axis(self, axis: int, rank: int) -> int:
        if not -rank <= axis < rank:
            raise Error(f"axis {axis} is out of range for rank {rank}")
        return axis % rank

    def axes(self, axes: Ints, rank: int) -> list[int]:
        return [self.axis(axis, rank) for axis in self.ints(axes)]

    def checked(self, indices: Value, extent: Dim) -> Value:
        """`indices` as int64, with a check that each lies in -extent..extent-1."""
        if indices.dtype.kind != "i":
            raise Error(f"indices must be signed integers, not {indices.dtype}")
        indices = indices.cast(I64)
        limit = self.literal(extent)
        bad = ((indices < -limit) | (indices >= limit)).select(
            indices.apply("max", NO_BAD_INDEX + 1), NO_BAD_INDEX
        )
        worst = self.reshape(self.reduce("max", bad, range(bad.rank)), ())
        check = IndexCheck(self.where, extent)
        if worst.static:
            if (index := self.known(worst).item()) != NO_BAD_INDEX:
                raise Error(f"index {index} is out of range for an axis of size {extent}")
        elif earlier := self.checks.get(check):
            self.checks[check] = earlier.apply("max", worst)
        else:
            self.checks[check] = worst
        return indices


def supported(dtype: DType) -> DType:
    if dtype not in types.SUPPORTED:
        raise Error(f"tensors of type {'string' if dtype.kind in 'OSU' else dtype} are not supported")
    return dtype


def element_type(code: int) -> DType:
    return supported(onnx_ir.DataType(code).numpy())


@dataclass(frozen=True)
class Lowering:
    """With `computes`, float16 operands are widened to float32 and the results rounded back once."""

    function: Callable[..., Value | Sequence[Value]]
    signature: inspect.Signature
    computes: bool


_LOWERINGS: dict[str, dict[int, Lowering]] = {}
F = TypeVar("F", bound=Callable[..., Any])


def lowers(op_type: str, since: int = 1, *, computes: bool = True) -> Callable[[F], F]:
    """Registers the meaning of an operator of the default domain, from opset `since` on."""

    def register(function: F) -> F:
        _LOWERINGS.setdefault(op_type, {})[since] = Lowering(function, inspect.signature(function), computes)
        return function

    return register


def moves(op_type: str, since: int = 1) -> Callable[[F], F]:
    """Like `lowers`, for an operator that takes its operands in whatever type they have."""
    return lowers(op_type, since, computes=False)


def find(domain: str, op_type: str, opset: int) -> Lowering | None:
    versions = _LOWERINGS.get(op_type, {}) if domain in ("", "ai.onnx") else {}
    return versions.get(max((since for since in versions if since <= opset), default=0))


def operators() -> list[str]:
    return sorted(_LOWERINGS)
