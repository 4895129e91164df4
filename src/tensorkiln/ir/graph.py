"""The graph: immutable values in dependency order, each of which remembers where in the model it is from."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from tensorkiln.ir import dims
from tensorkiln.ir.dims import Dim, Shape
from tensorkiln.ir.primitives import Fill, Gather, Input, Map, Op, View, positions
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

    def __init__(
        self, builder: Builder, op: Op, inputs: tuple[Value, ...], dtype: DType, shape: Shape
    ) -> None:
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


def unmoved(value: Value) -> Value:
    """What `value` is a view or a cast of."""
    while isinstance(value.op, View) or value.fn == "cast":
        value = value.inputs[0]
    return value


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
    """`rankings` says of indices, such as an arg max, which scores they rank and along which axis."""

    inputs: dict[str, Value]
    outputs: dict[str, Value]
    checks: dict[IndexCheck, Value]
    requirements: tuple[Requirement, ...]
    rankings: dict[Value, tuple[Value, int]] = field(default_factory=dict)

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
        tables: dict[Value, Dim] = {}
        for value in self.values:
            if isinstance(value.op, Gather):
                sizes = (
                    size for size, source in zip(value.inputs[0].shape, value.op.sources) if source is None
                )
                for size, index in zip(sizes, map(unmoved, value.inputs[1:])):
                    tables[index] = dims.minimum(size, tables.get(index, size))
        inputs = tuple(TensorSpec(name, x.dtype, x.shape, tables.get(x)) for name, x in self.inputs.items())
        outputs = tuple(TensorSpec(name, y.dtype, y.shape) for name, y in self.outputs.items())
        return Signature(inputs, outputs, self.requirements, tuple(self.checks))
