"""Stages: what one launch computes, as expressions over flat buffers. Targets see nothing else."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Literal, Self

from tensorkiln.ir import dims, expr
from tensorkiln.ir.dims import Axis, Dim, Symbol
from tensorkiln.ir.expr import Buffer, Expr, Lookup, Substitution
from tensorkiln.ir.types import DType


@dataclass(frozen=True)
class Store:
    """With a `combine` function, the value is combined with what is there. Such stores run in order along
    the inner axes of their loops, and at other points must not meet.

    A `flag` is raised, and never lowered, by a value beyond `limit` in size, or with `nan` by a NaN. A `tap`
    has no say in the choice of a tactic.
    """

    buffer: Buffer
    offset: Dim
    value: Expr
    combine: str | None = None
    role: Literal["result", "flag", "tap"] = "result"
    limit: float = 0.0
    nan: bool = False

    @property
    def expressions(self) -> list[Expr]:
        return [*(atom.expr for atom in dims.atoms(self.offset) if isinstance(atom, Lookup)), self.value]

    @property
    def combined(self) -> Expr:
        """What is written."""
        if self.role == "flag":
            return ~(abs(self.value) <= self.limit) if self.nan else abs(self.value) > self.limit
        return (
            self.value.apply(self.combine, expr.load(self.buffer, self.offset))
            if self.combine
            else self.value
        )

    def runs_over(self, axes: Sequence[Axis]) -> bool:
        varying = self.value.free if self.role == "flag" else dims.free(self.offset)
        return bool(axes) and (self.combine is not None or not varying.isdisjoint(axes))


@dataclass(frozen=True)
class Stage:
    """Performs every store at every point of `axes`."""

    axes: tuple[Axis, ...]
    stores: tuple[Store, ...]

    @property
    def expressions(self) -> list[Expr]:
        held = (getattr(self, field.name) for field in fields(self))
        return [
            *(e for e in held if isinstance(e, Expr)),
            *(e for store in self.stores for e in store.expressions),
        ]

    @property
    def untapped(self) -> Self:
        kept = tuple(store for store in self.stores if store.role != "tap")
        return self if len(kept) == len(self.stores) else replace(self, stores=kept)

    @property
    def flags(self) -> tuple[Buffer, ...]:
        return tuple(store.buffer for store in self.stores if store.role == "flag")

    @cached_property
    def nodes(self) -> list[Expr]:
        return list(expr.walk(self.expressions))

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(node.data for node in self.nodes if node.op == "load"))

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(store.buffer for store in self.stores))

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        """The launch's address arguments."""
        return self.reads + self.writes

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """The launch's size arguments."""
        held = (getattr(self, field.name) for field in fields(self))
        found = {atom for node in self.nodes for atom in node.free}
        found.update(self.axes, (axis for axis in held if isinstance(axis, Axis)))
        found.update(*(dims.free(store.offset) for store in self.stores))
        found.update(*(dims.free(atom.extent) for atom in list(found) if isinstance(atom, Axis)))
        return tuple(sorted(atom for atom in found if isinstance(atom, Symbol)))

    @property
    def scatters(self) -> bool:
        """Whether data decides where it writes."""
        return any(store.combine or len(store.expressions) > 1 for store in self.stores)

    def indices(self) -> Iterator[Dim]:
        yield from (index for node in self.nodes for index in node.indices)
        yield from (store.offset for store in self.stores)

    def substituted(self, change: Substitution, **replacements: Any) -> Self:
        held = {field.name: getattr(self, field.name) for field in fields(self)}
        changed: dict[str, Any] = {name: change(e) for name, e in held.items() if isinstance(e, Expr)}
        stores = tuple(replace(s, offset=change.dim(s.offset), value=change(s.value)) for s in self.stores)
        return replace(self, stores=stores, **(changed | replacements))

    def as_loops(self) -> Loops:
        """The same stores with the anchor written out. This is the stage's meaning and its fallback."""
        raise NotImplementedError


@dataclass(frozen=True)
class Loops(Stage):
    """Maps and reductions. Every reduction runs over `inner`, and stores may run over `inner` too.

    `inner` may be among `axes`; those that are not appear only inside reductions.
    """

    inner: tuple[Axis, ...] = ()

    @property
    def outer(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axes if axis not in self.inner)

    @property
    def scans(self) -> list[Expr]:
        return [node for node in self.nodes if node.op == "scan"]

    @property
    def combines(self) -> bool:
        return any(store.combine for store in self.stores)

    def as_loops(self) -> Loops:
        return self


def result(dtype: DType) -> Expr:
    """Stands for the anchor's result in the stores of its stage."""
    return expr.arg(0, dtype)


@dataclass(frozen=True)
class Contraction(Stage):
    """A matrix product or a convolution: the sum over (tap, k) of a * b, for axes (batch, m, n).

    `a` does not depend on n, nor `b` on m. The guards of `a` do not depend on k. Stores may reduce over n.
    For a convolution, `images` are the count and the sides that m runs over. One that `is_3x3` has steps of 1.
    """

    tap: Axis
    k: Axis
    a: Expr
    b: Expr
    dtype: DType
    tf32: bool = False
    images: tuple[Dim, ...] = ()
    is_3x3: bool = False

    @property
    def reduces_rows(self) -> bool:
        return any(node.op == "reduce" for node in self.nodes)

    def epilogue(self, value: Expr) -> Loops:
        """The stores alone, with `value` for the result."""
        stores = self.substituted(Substitution(nodes={result(self.dtype): value})).stores
        return Loops(self.axes, stores, self.axes[2:] if self.reduces_rows else ())

    def as_loops(self) -> Loops:
        inner = (self.tap, self.k)
        loops = self.epilogue(expr.reduce("dot", inner, self.a.cast(self.dtype), self.b.cast(self.dtype)))
        return replace(loops, inner=loops.inner or inner)


@dataclass(frozen=True)
class Attention(Stage):
    """For axes (batch, m, e): the softmax over `key` of `score`, times v.

    `score` is written in terms of `result(dtype)`, which there is the sum over `depth` of q * k.
    """

    key: Axis
    depth: Axis
    q: Expr
    k: Expr
    v: Expr
    score: Expr
    zero_nan: bool
    dtype: DType
    tf32: bool = False

    def as_loops(self) -> Loops:
        q, k, v = (operand.cast(self.dtype) for operand in (self.q, self.k, self.v))
        score = Substitution(nodes={result(self.dtype): expr.reduce("dot", [self.depth], q, k)})(self.score)
        weight = (score - expr.reduce("max", [self.key], score)).apply("exp")
        total = expr.reduce("sum", [self.key], weight)
        value = expr.reduce("dot", [self.key], weight, v) / total
        if self.zero_nan:
            value = total.is_nan().select(0.0, value)
        change = Substitution(nodes={result(self.dtype): value})
        return Loops(self.axes, tuple(replace(s, value=change(s.value)) for s in self.stores), (self.key,))


def merged(name: str, axes: Sequence[Axis]) -> tuple[Axis, dict[Axis, Dim]]:
    """One axis that runs over all of `axes` in row-major order, and each of them in terms of it."""
    extents = [axis.extent for axis in axes]
    whole = Axis(name, dims.product(extents))
    return whole, dict(zip(axes, dims.unflatten(whole.dim, extents)))


def stride(offset: Dim, axis: Axis) -> Dim | None:
    """How far `offset` moves for each step along `axis`, if that is the same for every step."""
    if axis not in dims.free(offset):
        return 0
    step, rest = dims.split(offset, axis.dim)
    is_size = all(isinstance(atom, Symbol) for atom in dims.free(step))
    return step if is_size and axis not in dims.free(rest) else None
