"""The graph: immutable values in dependency order, each of which remembers where in the model it is from."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from tensorkiln.ir import dims
from tensorkiln.ir.dims import Dim, Shape
from tensorkiln.ir.primitives import Fill, Input, Map, Op, positions
from tensorkiln.ir.scalar import Arithmetic
from tensorkiln.ir.signature import IndexCheck, Requirement, Signature, TensorSpec
from tensorkiln.ir.types import DType, Number

if TYPE_CHECKING:
    from tensorkiln.ir.builder import Builder


@dataclass(frozen=True, order=True)
class Origin:
    """A node of the ONNX model."""

    position: int
    name: str
    op_type: str


class Value(Arithmetic):
    """The result of one primitive.

    `origins` are the ONNX nodes whose work it does, and `names` the ONNX tensors that it equals. A `static`
    value is the same in every inference: it is a weight, or a recipe over weights.
    """

    def __init__(self, builder: Builder, op: Op, inputs: tuple[Value, ...], dtype: DType, shape: Shape) -> None:
        self.builder, self.op, self.inputs, self.dtype, self.shape = builder, op, inputs, dtype, shape
        self.origins: set[Origin] = set()
        self.names: set[str] = set()
        self.static: bool = (
            not isinstance(op, Input)
            and all(x.static for x in inputs)
            and not any(isinstance(dim, dims.Poly) for dim in (*shape, *positions(op)))
        )

    def __repr__(self) -> str:
        return f"{self.op}: {self.dtype}{dims.show(self.shape)}"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def fn(self) -> str | None:
        """The scalar function, if this is a map."""
        return self.op.fn if isinstance(self.op, Map) else None

    @property
    def number(self) -> Number | None:
        """The value of every element, if this is a fill."""
        return self.op.value if isinstance(self.op, Fill) else None

    def call(self, fn: str, *operands: Value | Number) -> Value:
        return self.builder.map(fn, *operands)

    def cast(self, dtype: DType) -> Value:
        return self if dtype == self.dtype else self.builder.add(Map("cast"), [self], dtype, self.shape)


def ancestry(roots: Iterable[Value]) -> list[Value]:
    """The roots and all that they depend on, each after its inputs."""
    order: list[Value] = []
    seen: set[Value] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        value, expanded = stack.pop()
        if expanded:
            order.append(value)
        elif value not in seen:
            seen.add(value)
            stack += [(value, True), *((x, False) for x in reversed(value.inputs))]
    return order


@dataclass(frozen=True)
class Graph:
    inputs: dict[str, Value]
    outputs: dict[str, Value]
    checks: dict[IndexCheck, Value]
    requirements: tuple[Requirement, ...]

    @property
    def roots(self) -> list[Value]:
        return [*self.checks.values(), *self.outputs.values()]

    @cached_property
    def values(self) -> list[Value]:
        return ancestry([*self.inputs.values(), *self.roots])

    @cached_property
    def users(self) -> dict[Value, list[Value]]:
        users: dict[Value, list[Value]] = {value: [] for value in self.values}
        for value in self.values:
            for operand in dict.fromkeys(value.inputs):
                users[operand].append(value)
        return users

    @cached_property
    def signature(self) -> Signature:
        def specs(values: dict[str, Value]) -> tuple[TensorSpec, ...]:
            return tuple(TensorSpec(name, v.dtype, v.shape) for name, v in values.items())

        return Signature(specs(self.inputs), specs(self.outputs), self.requirements, tuple(self.checks))
