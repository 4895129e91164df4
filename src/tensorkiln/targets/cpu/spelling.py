"""The LLVM spelling of fused expressions.

One axis may be spread over the lanes of a vector. What depends on it is a vector and the rest stays scalar.
An access is contiguous whenever the index algebra can show it, and a gather or scatter otherwise.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from llvmlite import ir

from tensorkiln.ir import dims, expr
from tensorkiln.ir.dims import Atom, Axis, Call, Dim
from tensorkiln.ir.expr import Buffer, Expr, Lookup, Speller
from tensorkiln.ir.narrow import BF16
from tensorkiln.ir.scalar import COMBINERS
from tensorkiln.ir.stage import Store, stride
from tensorkiln.ir.types import BOOL, F16, F32, F64, DType, identity_of, is_float
from tensorkiln.targets.cpu.emit import (
    FLOAT,
    I8,
    I32,
    I64,
    Function,
    Int,
    Integer,
    V,
    Variable,
    element_type,
    memory_type,
    widened,
    width_of,
)
from tensorkiln.targets.cpu.operations import EXPANSIONS, ORDERS, TABLE

#: A reduction over at most this many points, such as a pooling window, is written out.
LONGEST_UNROLLED = 9
#: A float32 sum that may add more terms than this into one lane is accumulated in float64.
LONGEST_SINGLE_SUM = 4096


@dataclass(frozen=True)
class Lanes:
    """`axis` takes the values block * width + (0 .. width - 1); lanes outside `mask` are past its end."""

    axis: Axis
    width: int
    block: Int
    mask: V | None = None

    @property
    def block_axis(self) -> Axis:
        return Axis("block", dims.ceildiv(self.axis.extent, self.width))

    @property
    def lane_axis(self) -> Axis:
        return Axis("lane", self.width)

    def split(self, dim: Dim) -> Dim:
        return dims.substitute(dim, {self.axis: self.block_axis.dim * self.width + self.lane_axis.dim})


class LlvmSpeller(Speller[V]):
    """A scope: the positions of the axes around it, and the values already computed in it or outside it."""

    table, expansions = TABLE, EXPANSIONS

    def __init__(
        self,
        f: Function,
        pointers: Mapping[Buffer, V],
        points: Mapping[Atom, Int],
        known: Mapping[Expr, V] | None = None,
        lanes: Lanes | None = None,
        vectorise: tuple[Axis, int] | None = None,
    ) -> None:
        """`vectorise` names the axis that a loop opened in this scope spreads over lanes, and their number."""
        super().__init__(known)
        self.f, self.pointers, self.points, self.lanes, self.vectorise = (
            f,
            pointers,
            dict(points),
            lanes,
            vectorise,
        )

    def at(self, points: Mapping[Axis, Integer], lanes: Lanes | None = None) -> LlvmSpeller:
        """A scope inside this one."""
        inner = self.points | {axis: self.f.integer(position) for axis, position in points.items()}
        if lanes:
            ramp = self.f.integer(ir.Constant(ir.VectorType(I64, lanes.width), list(range(lanes.width))))
            inner |= {
                lanes.block_axis: lanes.block,
                lanes.lane_axis: ramp,
                lanes.axis: lanes.block * lanes.width + ramp,
            }
        moved = {*points, *([lanes.axis] if lanes else [])}
        known = {node: value for node, value in self.known.items() if moved.isdisjoint(node.free)}
        return LlvmSpeller(self.f, self.pointers, inner, known, lanes or self.lanes, self.vectorise)

    # Indices

    def position(self, dim: Dim) -> Int:
        total = self.f.integer(0)
        # Scalars are added up before they meet a vector.
        products = [
            functools.reduce(Int.__mul__, map(self._atom, monomial), self.f.integer(coefficient))
            for monomial, coefficient in dims.terms(dim).items()
        ]
        products.sort(key=lambda product: width_of(product.value))
        for term in products:
            total = total + term
        return total

    def _atom(self, atom: Atom) -> Int:
        if isinstance(atom, Lookup):
            return self.f.integer(self(atom.expr))
        if not isinstance(atom, Call):
            return self.points[atom]
        a, b = self.position(atom.a), self.position(atom.b)
        if atom.fn in ("min", "max"):
            return a.min(b) if atom.fn == "min" else a.max(b)
        b = b if dims.at_most(1, atom.b) else b.max(1)
        if dims.at_most(0, atom.a):
            return a // b if atom.fn == "div" else a % b
        # With ~a for a negative a, rounding towards zero becomes rounding down.
        sign = self.f.b.ashr(*self.f.alike(a.value, I64(63)))
        quotient = self.f.integer(self.f.b.xor(a.value, sign)) // b
        quotient = self.f.integer(self.f.b.xor(*self.f.alike(quotient.value, sign)))
        return quotient if atom.fn == "div" else a - quotient * b

    def unflatten(self, position: Int, extents: Sequence[Dim]) -> list[Int]:
        index = []
        for extent in extents[:0:-1]:
            size = self.position(extent)
            index.append(position % size)
            position = position // size
        return [position, *index[::-1]]

    @property
    def block(self) -> Int:
        """Which vector along its axis this scope is."""
        assert self.lanes is not None
        return self.lanes.block

    @property
    def mask(self) -> V | None:
        """Its lanes that are within their axis, unless all are."""
        return self.lanes.mask if self.lanes else None

    def holds(self, guards: Iterable[Dim]) -> V | None:
        split = (self.lanes.split(guard) if self.lanes else guard for guard in guards)
        return self.f.both(*(self.position(guard).compare(">=", 0) for guard in split))

    def pointer(self, buffer: Buffer, offset: Dim) -> V:
        return self.f.address(self.pointers[buffer], memory_type(buffer.dtype), self.position(offset))

    def _access(self, buffer: Buffer, offset: Dim, spread: bool) -> tuple[V, int]:
        """The address of the first lane, or of each; and the number of lanes, 0 if all read one element."""
        if not self.lanes:
            return self.pointer(buffer, offset), 0
        lane, split = self.lanes.lane_axis, self.lanes.split(offset)
        step = None if self.lanes.axis in dims.free(split) else stride(split, lane)
        if step == 1 or (step == 0 and not spread):
            return self.pointer(buffer, split - step * lane.dim), self.lanes.width if step == 1 else 0
        return self.f.splat(self.pointer(buffer, split), self.lanes.width), self.lanes.width

    # Leaves

    def const(self, node: Expr) -> V:
        if node.dtype == F16:
            return self(expr.const(node.data, F32).cast(F16))
        return element_type(node.dtype)(node.data if is_float(node.dtype) else int(node.data))

    def index(self, node: Expr) -> V:
        return self.position(node.indices[0]).value

    def within(self, node: Expr) -> V:
        return self.holds(node.indices)

    def load(self, node: Expr) -> V:
        f, valid, offset = self.f, self.holds(node.indices[1:]), node.indices[0]
        if valid is not None and dims.in_range(offset, node.data.size):
            # It is safe to read anyway, so it needs no mask, and may be read once for a whole loop.
            return f.select(valid, self(expr.load(node.data, offset)), self(expr.const(0, node.dtype)))
        pointer, width = self._access(node.data, offset, spread=valid is not None and width_of(valid) > 0)
        mask = self.mask if width else None
        if valid is not None and not width_of(valid) and not width_of(pointer):
            pointer = f.select(valid, pointer, f.zeros(max(width, 1) * node.dtype.itemsize))
        else:
            mask = f.both(mask, valid)
        value = f.load(pointer, widened(memory_type(node.dtype), width), mask)
        if node.dtype == BF16:
            return f.from_bf16_bits(value)
        return f.b.icmp_unsigned("!=", value, ir.Constant(value.type, None)) if node.dtype == BOOL else value

    def store(self, store: Store) -> None:
        f, value = self.f, self(store.combined)
        if store.role == "flag":
            with f.b.if_then(f.any(f.both(value, self.mask)) if width_of(value) else value, likely=False):
                f.store(I8(1), self.pointers[store.buffer])
            return
        pointer, width = self._access(store.buffer, store.offset, spread=width_of(value) > 0)
        if store.buffer.dtype == BOOL:
            value = f.b.zext(value, widened(I8, width_of(value)))
        if store.buffer.dtype == BF16:
            value = f.bf16_bits(value)
        f.store(f.splat(value, width), pointer, self.mask if width else None)

    # Loops

    def vectors(
        self, axis: Axis, width: int, first: Integer = 0, count: Integer | None = None
    ) -> Iterator[LlvmSpeller]:
        """Scopes for `count` vectors along `axis` from vector `first`, a multiple of that: whole ones, then the tail."""
        f, extent = self.f, self.position(axis.extent)
        whole = extent // width
        if isinstance(count, int) and dims.mod(axis.extent, count * width) == 0:
            # A loop of a known length can be unrolled.
            with f.loop(0, count) as number:
                yield self.at({}, Lanes(axis, width, number + first))
            return
        stop = whole + 1 if count is None else f.integer(first) + count
        if not dims.at_most(axis.extent + 1, width):
            with f.loop(first, stop.min(whole)) as block:
                yield self.at({}, Lanes(axis, width, block))
        if dims.mod(axis.extent, width) != 0:
            with f.b.if_then(f.both(stop.compare(">", whole), (extent % width).compare(">", 0))):
                yield self.tail(axis, width, whole)

    def tail(self, axis: Axis, width: int, block: Int) -> LlvmSpeller:
        """The scope of a vector that may reach past the end of `axis`."""
        if dims.mod(axis.extent, width) == 0:
            return self.at({}, Lanes(axis, width, block))
        left = (self.position(axis.extent) - block * width).min(width).max(0)
        lanes = ir.Constant(ir.VectorType(I32, width), list(range(width)))
        mask = self.f.b.icmp_signed("<", lanes, self.f.splat(self.f.b.trunc(left.value, I32), width))
        return self.at({}, Lanes(axis, width, block, mask))

    def each(self, axes: Sequence[Axis], unroll: bool = False) -> Iterator[LlvmSpeller]:
        """Scopes that together cover every point of `axes`."""
        if not axes:
            yield self
            return
        axis, rest = axes[0], axes[1:]
        if self.vectorise and axis == self.vectorise[0]:
            for scope in self.vectors(*self.vectorise):
                yield from scope.each(rest)
        elif unroll:
            for position in range(dims.resolve(axis.extent)):
                yield from self.at({axis: position}).each(rest, unroll)
        else:
            with self.f.loop(0, self.position(axis.extent)) as counter:
                yield from self.at({axis: counter}).each(rest)

    def accumulator(self, kind: str, dtype: DType, width: int) -> Variable:
        return Variable(self.f, self.f.splat(self(expr.const(identity_of(kind, dtype), dtype)), width))

    def reduce(self, node: Expr) -> V:
        return self.reduce_together([node], self.each)[0]

    def reduce_together(
        self, nodes: Sequence[Expr], each: Callable[[Sequence[Axis], bool], Iterator[LlvmSpeller]]
    ) -> list[V]:
        """Reductions over the same axes, in one loop whose scopes `each` gives."""
        axes = nodes[0].data[1]
        across = self.vectorise is not None and self.vectorise[0] in axes
        fewest, most = dims.bounds(dims.product(axis.extent for axis in axes))
        folds = []
        # Passing on NaN makes a maximum four instructions. A sum of squares is NaN just when a term is, and is one.
        squares: dict[Expr, Variable] = {}
        for node in nodes:
            kind, along = node.data[0], self.lanes is not None and self.lanes.axis in node.free
            width = self.vectorise[1] if self.vectorise and (across or along) else 0
            is_long = most > LONGEST_SINGLE_SUM * (width if across else 1)
            dtype = F64 if node.dtype == F32 and kind in ("sum", "dot") and is_long else node.dtype
            fn, terms = expr.reduction_step(kind, [arg.cast(dtype) for arg in node.args])
            self.hoist(terms, axes)
            folds.append((fn, dtype, terms, self.accumulator(kind, dtype, width)))
            if fn in ORDERS and dtype == F32:
                squares[terms[0]] = self.accumulator("prod", dtype, width)

        for scope in each(axes, not across and fewest == most <= LONGEST_UNROLLED):
            mask = scope.mask if across else None
            for fn, dtype, terms, total in [*folds, *(("fma", F32, [x, x], s) for x, s in squares.items())]:
                args = self.f.alike(*map(scope, terms), before := total.get())
                if fn in ORDERS and dtype == F32:
                    updated = self.f.select(self.f.b.fcmp_ordered(ORDERS[fn], *args), *args)
                else:
                    updated = self.apply(fn, dtype, *args)
                total.set(updated if mask is None else self.f.select(mask, updated, before))

        results = []
        for node, (fn, dtype, terms, total) in zip(nodes, folds):
            value = total.get()
            if fn in ORDERS and dtype == F32:
                seen = squares[terms[0]].get()
                value = self.f.select(self.f.b.fcmp_unordered("!=", seen, seen), seen, value)
            value = self.across_lanes(node.data[0], dtype, value) if across else value
            narrower = widened(FLOAT, width_of(value))
            results.append(value if dtype == node.dtype else self.f.b.fptrunc(value, narrower))
        return results

    def across_lanes(self, kind: str, dtype: DType, value: V) -> V:
        while half := width_of(value) // 2:
            halves = (self.f.shuffle(value, value, range(start, start + half)) for start in (0, half))
            value = self.apply(COMBINERS[kind], dtype, *halves)
        return self.f.b.extract_element(value, I32(0))
