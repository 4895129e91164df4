"""Fused scalar expressions: immutable, typed DAGs, and the one walker that spells them."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from tensorkiln.ir import dims
from tensorkiln.ir.dims import Atom, Axis, Dim
from tensorkiln.ir.scalar import COMBINERS, DEFINITIONS, Arithmetic, operand_type, result_type
from tensorkiln.ir.types import BOOL, I64, DType, Number, as_number, is_float

FOLDS = ("reduce", "scan")


@dataclass(frozen=True)
class Buffer:
    """Flat memory, numbered within its kernel. A `static` one is the same in every inference."""

    slot: int
    dtype: DType
    size: Dim
    static: bool = False


class Expr(Arithmetic):
    """A scalar function of `args`, or one of these:

    const    the number `data`
    arg      the caller's value number `data`
    index    indices[0], as an int64
    within   whether every one of `indices` is at least zero
    load     element indices[0] of the buffer `data`, or zero unless the other indices are at least zero
    reduce   `data` is (kind, axes): folds args[0] over the axes; the kind "dot" sums args[0] * args[1]
    scan     the same over one axis, but only up to and including the current position on it
    """

    def __init__(
        self, op: str, dtype: DType, args: Sequence[Expr] = (), data: Any = None, indices: Sequence[Dim] = ()
    ) -> None:
        self.op, self.dtype, self.data, self.indices = op, dtype, data, tuple(indices)
        lookups = {atom for index in indices for atom in dims.atoms(index) if isinstance(atom, Lookup)}
        self.args = tuple(args) or tuple(lookup.expr for lookup in sorted(lookups))
        identity = (op, dtype.str, data, self.indices, [arg.digest for arg in self.args])
        self.digest: str = hashlib.blake2b(repr(identity).encode(), digest_size=16).hexdigest()
        self.free: frozenset[Atom] = frozenset().union(*map(dims.free, indices), *(a.free for a in self.args))
        if op == "scan":
            self.free = self.free.union(data[1])
        if op == "reduce":
            self.free = self.free.difference(data[1]).union(*(dims.free(axis.extent) for axis in data[1]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"{self.op}#{self.digest}"

    def call(self, fn: str, *operands: Expr | Number) -> Expr:
        dtype = operand_type(fn, operands)
        args = [x if isinstance(x, Expr) else const(x, dtype) for x in operands]
        return Expr(fn, result_type(fn, dtype), args)

    def cast(self, dtype: DType) -> Expr:
        return self if dtype == self.dtype else Expr("cast", dtype, [self])

    def bitcast(self, dtype: DType) -> Expr:
        return Expr("bitcast", dtype, [self])


class Lookup(Atom):
    """An index that comes from data. `expr` has already been clamped to 0 <= index < extent."""

    def __init__(self, expr: Expr, extent: Dim) -> None:
        self.expr, self.extent = expr, extent
        self.low, self.high = 0, max(dims.bounds(extent)[1] - 1, 0)
        self.text, self.free = f"@{expr.digest}", expr.free


def const(value: Number, dtype: DType) -> Expr:
    return Expr("const", dtype, data=as_number(value, dtype))


def arg(number: int, dtype: DType) -> Expr:
    return Expr("arg", dtype, data=number)


def index(dim: Dim) -> Expr:
    return const(dim, I64) if isinstance(dim, int) else Expr("index", I64, indices=[dim])


def undecided(guards: Iterable[Dim]) -> tuple[Dim, ...]:
    """The guards that are not certain to be at least zero."""
    return tuple(guard for guard in dict.fromkeys(guards) if not dims.at_most(0, guard))


def within(guards: Iterable[Dim], inside: Expr, outside: Expr) -> Expr:
    """`inside` where every guard is at least zero, otherwise `outside`."""
    open_guards, source = undecided(guards), inside.args[0] if inside.op == "cast" else inside
    loads_zero = source.op == "load" and set(open_guards) <= set(source.indices[1:])
    if not open_guards or (loads_zero and outside == const(0, inside.dtype)):
        return inside
    return Expr("within", BOOL, indices=open_guards).select(inside, outside)


def load(buffer: Buffer, offset: Dim, guards: Iterable[Dim] = ()) -> Expr:
    return Expr("load", buffer.dtype, data=buffer, indices=[offset, *undecided(guards)])


def reduce(kind: str, axes: Sequence[Axis], *args: Expr) -> Expr:
    return Expr("reduce", args[0].dtype, args, data=(kind, tuple(axes)))


def reduction_step(kind: str, args: Sequence[Expr]) -> tuple[str, Sequence[Expr]]:
    """(fn, terms): at each point, a reduction's total becomes fn(*terms, total)."""
    if kind != "dot":
        return COMBINERS[kind], args
    return ("fma", args) if is_float(args[0].dtype) else ("add", [args[0] * args[1]])


def walk(roots: Iterable[Expr], done: Container[Expr] = (), into_reductions: bool = True) -> Iterator[Expr]:
    """Each node once, after its arguments, without recursion."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        elif node not in seen and node not in done:
            seen.add(node)
            stack.append((node, True))
            if into_reductions or node.op not in FOLDS:
                stack += [(child, False) for child in reversed(node.args)]


class Substitution:
    """Replaces axes and whole nodes. `reductions` says what each tuple of reduced axes becomes."""

    def __init__(
        self,
        axes: Mapping[Axis, Dim] | None = None,
        nodes: Mapping[Expr, Expr] | None = None,
        reductions: Mapping[tuple[Axis, ...], tuple[Axis, ...]] | None = None,
    ) -> None:
        self.atoms: dict[Atom, Dim] = dict((axes or {}).items())
        self.nodes = dict(nodes or {})
        self.reductions = reductions or {}

    def dim(self, dim: Dim) -> Dim:
        for atom in dims.atoms(dim):
            if isinstance(atom, Lookup):
                self.atoms[atom] = Lookup(self(atom.expr), atom.extent).dim
        return dims.substitute(dim, self.atoms)

    def __call__(self, root: Expr) -> Expr:
        for node in walk([root], self.nodes):
            indices = [self.dim(i) for i in node.indices]
            args = [self.nodes[a] for a in node.args]
            if node.op == "load":
                new = load(node.data, indices[0], indices[1:])
            elif node.op in FOLDS:
                new = Expr(
                    node.op, node.dtype, args, (node.data[0], self.reductions.get(node.data[1], node.data[1]))
                )
            else:
                new = Expr(node.op, node.dtype, () if indices else args, node.data, indices)
            self.nodes[node] = new
        return self.nodes[root]


T = TypeVar("T")


class Speller(Generic[T]):
    """Turns an expression into values of one back end, each shared node once.

    `table` spells scalar functions, and is called with the speller, the node and its spelled arguments.
    `expansions` replaces a function, for operands of one type, by an expression in simpler ones.
    """

    table: ClassVar[Mapping[str, Callable[..., Any]]]
    expansions: ClassVar[Mapping[tuple[str, DType], Callable[..., Expr]]] = {}

    def __init__(self, known: Mapping[Expr, T] | None = None) -> None:
        self.known: dict[Expr, T] = dict(known or {})

    def __call__(self, root: Expr) -> T:
        for node in walk([root], self.known, into_reductions=False):
            if node not in self.known:
                self.known[node] = self._spell(node)
        return self.known[root]

    def hoist(self, roots: Iterable[Expr], axes: Sequence[Axis]) -> None:
        """Spells now whatever the roots need that does not change along `axes`."""
        for node in walk(roots, self.known, into_reductions=False):
            if node.free.isdisjoint(axes):
                self(node)

    def apply(self, fn: str, dtype: DType, *values: T) -> T:
        """A scalar function of values of type `dtype` that are already spelled."""
        args = [arg(number, dtype) for number in range(len(values))]
        aside = copy.copy(self)
        aside.known = dict(zip(args, values))
        return aside(Expr(fn, dtype, args))

    def _spell(self, node: Expr) -> T:
        if node.op in ("const", "index", "within", "load", *FOLDS):
            result: T = getattr(self, node.op)(node)
        elif expand := self.expansions.get((node.op, node.dtype)):
            result = self(expand(*node.args))
        elif node.op in self.table:
            result = self.table[node.op](self, node, *(self.known[a] for a in node.args))
        else:
            result = self(DEFINITIONS[node.op](*node.args))
        return result
