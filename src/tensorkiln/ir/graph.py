"""The graph: immutable values in dependency order, each of which remembers where in the model it is from."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from tensorkiln.ir import dims, flow
from tensorkiln.ir.dims import Dim, Shape
from tensorkiln.ir.outline import Outline
from tensorkiln.ir.primitives import (
    Broadcast,
    Conv,
    Fill,
    Gather,
    Input,
    Map,
    Op,
    Product,
    Received,
    Scatter,
    View,
    positions,
)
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

    def __str__(self) -> str:
        return f"node '{self.name}' ({self.op_type})"


class Value(Arithmetic):
    """The result of one primitive.

    `origins` are the ONNX nodes whose work it does, and `names` the ONNX tensors that it equals. A `static`
    value is the same in every inference: it is a weight, or a recipe over weights.
    """

    __slots__ = ("builder", "dtype", "inputs", "names", "op", "origins", "serial", "shape", "static")

    def __init__(
        self, builder: Builder, op: Op, inputs: tuple[Value, ...], dtype: DType, shape: Shape
    ) -> None:
        self.builder, self.op, self.inputs, self.dtype, self.shape = builder, op, inputs, dtype, shape
        self.serial = next(builder.serials)
        self.origins: set[Origin] = set()
        self.names: set[str] = set()
        self.static: bool = (
            not isinstance(op, Input | Received)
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

    def bitcast(self, dtype: DType) -> Value:
        return self if dtype == self.dtype else self.builder.add(Map("bitcast"), [self], dtype, self.shape)


def unmoved(value: Value) -> Value:
    """What `value` is a view or a cast of."""
    while isinstance(value.op, View) or value.fn == "cast":
        value = value.inputs[0]
    return value


def unbroadcast(value: Value) -> Value:
    return value.inputs[0] if isinstance(value.op, Broadcast) else value


def is_parameter(value: Value) -> bool:
    """Whether `value` is known before the model runs, apart from how often it is repeated."""
    return value.number is not None or unbroadcast(value).static


def is_by_channel(x: Value) -> bool:
    """Whether it is a parameter that varies only along the last axis."""
    return is_parameter(x) and all(size == 1 for size in unbroadcast(x).shape[:-1])


def is_depthwise(value: Value) -> bool:
    return isinstance(value.op, Conv) and value.op.groups > 1 and value.inputs[1].shape[-1] == 1


def groups_of(product: Value) -> int | None:
    """None unless it is a convolution."""
    return product.op.groups if isinstance(product.op, Conv) else None


def nodes_of(*products: Value) -> tuple[str, ...]:
    return tuple(dict.fromkeys(n for y in products if isinstance(y.op, Product) for n in y.op.nodes))


def ancestry(roots: Iterable[Value], known: Container[Value] = ()) -> list[Value]:
    """The roots and all that they depend on, each after its inputs, stopping short of what is `known`."""
    order: list[Value] = []
    seen: set[Value] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        value, expanded = stack.pop()
        if expanded:
            order.append(value)
        elif value not in seen and value not in known:
            seen.add(value)
            stack += [(value, True), *((x, False) for x in reversed(value.inputs))]
    return order


@dataclass(frozen=True)
class Scope(flow.Body[Value]):
    """A branch or a loop's body. Values with a `serial` below `first_serial` were made outside it."""

    checks: dict[IndexCheck, Value]
    first_serial: int
    tensors: dict[str, Value] = field(default_factory=dict)

    def roots(self) -> list[Value]:
        """Every value that it, or a body inside it, needs."""
        steps = list(flow.every_step(self.steps))
        scopes = [self, *(body for step in steps for body in flow.bodies(step) if isinstance(body, Scope))]
        ends = (value for scope in scopes for value in (*scope.checks.values(), *scope.outputs))
        return [*(value for step in steps for value in flow.operands(step)), *ends]


@dataclass(frozen=True)
class Graph:
    """`steps` are its branches, loops and the like, in order. The passes see only graphs that have none.

    `rankings` says of indices, such as an arg max, which scores they rank and along which axis. `taps` are
    further results that no pass may take into account, so that they change nothing about the others.
    `tensors` holds what each ONNX tensor outside the bodies stands for, whether or not an output needs it.
    """

    inputs: dict[str, Value]
    outputs: dict[str, Value]
    checks: dict[IndexCheck, Value]
    requirements: tuple[Requirement, ...]
    rankings: dict[Value, tuple[Value, int]] = field(default_factory=dict)
    steps: tuple[flow.Step[Value], ...] = ()
    profiles: tuple[tuple[TensorSpec, ...], ...] = ()
    taps: dict[str, Value] = field(default_factory=dict)
    tensors: dict[str, Value] = field(default_factory=dict)
    outline: Outline = field(default_factory=Outline)

    @property
    def scope(self) -> Scope:
        return Scope(self.steps, tuple(self.outputs.values()), self.checks, 0, self.tensors)

    @cached_property
    def named(self) -> list[tuple[str, Value]]:
        """The ONNX tensors, in the bodies too. One name may stand in several."""
        bodies = (body for step in flow.every_step(self.steps) for body in flow.bodies(step))
        return [
            pair
            for scope in (self.scope, *bodies)
            if isinstance(scope, Scope)
            for pair in scope.tensors.items()
        ]

    @property
    def draws_random_numbers(self) -> bool:
        return any(
            isinstance(step, flow.Host) and step.function == "seed" for step in flow.every_step(self.steps)
        )

    @property
    def roots(self) -> list[Value]:
        return [*self.checks.values(), *self.outputs.values()]

    @cached_property
    def values(self) -> list[Value]:
        return ancestry([*self.inputs.values(), *self.scope.roots()])

    @cached_property
    def asides(self) -> list[Value]:
        """What only the taps need."""
        return ancestry(self.taps.values(), known=self.users)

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
        steps = flow.every_step(self.steps)
        passed = {
            s.results[0]: flow.operands(s)[0]
            for s in steps
            if isinstance(s, flow.Host) and s.function == "pass"
        }
        known = set(dims.symbols_in(dim for x in self.inputs.values() for dim in x.shape))
        for value in self.values:
            if isinstance(value.op, Gather | Scatter):
                sizes = (
                    size for size, source in zip(value.inputs[0].shape, value.op.sources) if source is None
                )
                for size, index in zip(
                    sizes, map(unmoved, value.inputs[1 + isinstance(value.op, Scatter) :])
                ):
                    if set(dims.symbols_in([size])) <= known:
                        table = passed.get(index, index)
                        tables[table] = dims.minimum(size, tables.get(table, size))
        inputs = tuple(TensorSpec(name, x.dtype, x.shape, tables.get(x)) for name, x in self.inputs.items())
        outputs = tuple(
            TensorSpec(name, y.dtype, y.shape, ranked=getattr(y.op, "ranked", True))
            for name, y in self.outputs.items()
        )
        return Signature(inputs, outputs, self.requirements, self.profiles)
