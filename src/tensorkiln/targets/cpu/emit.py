"""Structured control flow and vector plumbing on top of llvmlite's IR builder."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from tensorkiln.ir.narrow import BF16
from tensorkiln.ir.types import BOOL, DType, is_float
from tensorkiln.targets.cpu.isa import Isa

#: A value of llvmlite, which has no type annotations.
V = Any

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
POINTER, VOID, FLOAT = ir.PointerType(), ir.VoidType(), ir.FloatType()


class _BFloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


def element_type(dtype: DType) -> V:
    """In registers, where a bfloat16 is the float32 of the same value."""
    if dtype == BF16:
        return FLOAT
    if is_float(dtype):
        return {2: ir.HalfType(), 4: FLOAT, 8: ir.DoubleType()}[dtype.itemsize]
    return I1 if dtype == BOOL else ir.IntType(8 * dtype.itemsize)


def memory_type(dtype: DType) -> V:
    return I8 if dtype == BOOL else I16 if dtype == BF16 else element_type(dtype)


def width_of(value: V) -> int:
    """The number of lanes; 0 for a scalar."""
    return value.type.count if isinstance(value.type, ir.VectorType) else 0


def widened(element: V, width: int) -> V:
    return ir.VectorType(element, width) if width else element


def suffix(kind: V) -> str:
    """How LLVM names a type in an overloaded intrinsic."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{suffix(kind.element)}"
    return "p0" if kind == POINTER else str(kind.intrinsic_name)


class Int:
    """A 64-bit integer, or a vector of them, with Python's operators. Divisors are positive."""

    def __init__(self, f: Function, value: V) -> None:
        self.f, self.value = f, ir.Constant(I64, value) if isinstance(value, int) else value

    def _binary(self, name: str, other: Integer, **options: Any) -> Int:
        return Int(
            self.f, getattr(self.f.b, name)(*self.f.alike(self.value, self.f.integer(other).value), **options)
        )

    def __add__(self, other: Integer) -> Int:
        return self if other == 0 else self._binary("add", other, flags=["nsw"])

    def __mul__(self, other: Integer) -> Int:
        return self if other == 1 else self._binary("mul", other, flags=["nsw"])

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Integer) -> Int:
        return self._binary("sub", other, flags=["nsw"])

    def __floordiv__(self, other: Integer) -> Int:
        """For a numerator that is not negative."""
        return self if other == 1 else self._binary("udiv", other)

    def __mod__(self, other: Integer) -> Int:
        return self._binary("urem", other)

    def compare(self, relation: str, other: Integer) -> V:
        return self.f.b.icmp_signed(relation, *self.f.alike(self.value, self.f.integer(other).value))

    def min(self, other: Integer) -> Int:
        return Int(self.f, self.f.select(self.compare("<", other), self.value, self.f.integer(other).value))

    def max(self, other: Integer) -> Int:
        return Int(self.f, self.f.select(self.compare(">", other), self.value, self.f.integer(other).value))


Integer = Int | int


class Variable:
    """A mutable local, which LLVM keeps in a register."""

    def __init__(self, f: Function, initial: V) -> None:
        self.f, self.kind, self.slot = f, initial.type, f.stack(initial.type)
        self.set(initial)

    def get(self) -> V:
        return self.f.b.load(self.slot, typ=self.kind)

    def set(self, value: V) -> None:
        self.f.b.store(value, self.slot)


class Module(ir.Module):  # type: ignore[misc]
    def __init__(self, isa: Isa, triple: str) -> None:
        super().__init__()
        self.isa, self.triple = isa, triple


class Function:
    def __init__(self, module: Module, name: str, parameters: Sequence[V], returns: V = VOID) -> None:
        self.module, self.isa = module, module.isa
        self.function = ir.Function(module, ir.FunctionType(returns, parameters), name)
        self.function.attributes.add("nounwind")
        self.args = self.function.args
        self._zeros: dict[int, V] = {}
        self._entry = ir.IRBuilder(self.function.append_basic_block())
        self.b = ir.IRBuilder(self.function.append_basic_block())
        self._entry.position_before(self._entry.branch(self.b.block))

    def integer(self, value: Integer | V) -> Int:
        return value if isinstance(value, Int) else Int(self, value)

    def stack(self, kind: V, count: int = 1) -> V:
        slot = self._entry.alloca(kind, count)
        slot.type, slot.align = POINTER, 64
        return slot

    def zeros(self, nbytes: int) -> V:
        """The address of a constant run of zeros."""
        if nbytes not in self._zeros:
            zeros = ir.GlobalVariable(self.module, ir.ArrayType(I8, nbytes), f"zeros{nbytes}")
            zeros.initializer, zeros.linkage = ir.Constant(zeros.value_type, None), "private"
            zeros.global_constant, zeros.align, zeros.type = True, 64, POINTER
            # If LLVM knew what is there, it would turn each choice of an address into a branch.
            self._zeros[nbytes] = self._entry.asm(
                ir.FunctionType(POINTER, [POINTER]), "", "=r,0", [zeros], False
            )
        return self._zeros[nbytes]

    def call(self, name: str, returns: V, *args: V) -> V:
        """Calls an intrinsic or a function of the C library, declaring it on first use."""
        kind = ir.FunctionType(returns, [arg.type for arg in args])
        return self.b.call(self.module.globals.get(name) or ir.Function(self.module, kind, name), args)

    def intrinsic(self, name: str, *args: V) -> V:
        return self.call(f"llvm.{name}.{suffix(args[0].type)}", args[0].type, *args)

    @contextmanager
    def loop(self, start: Integer, stop: Integer, step: int = 1) -> Iterator[Int]:
        before, test, body, after = self.b.block, *(self.function.append_basic_block() for _ in range(3))
        self.b.branch(test)
        self.b.position_at_end(test)
        counter = self.b.phi(I64)
        counter.add_incoming(self.integer(start).value, before)
        self.b.cbranch(self.integer(counter).compare("<", stop), body, after)
        self.b.position_at_end(body)
        yield self.integer(counter)
        counter.add_incoming((self.integer(counter) + step).value, self.b.block)
        self.b.branch(test)
        self.b.position_at_end(after)

    @contextmanager
    def forever(self) -> Iterator[Callable[[V], None]]:
        """A loop; yields the function that leaves it when a condition holds."""
        top, after = (self.function.append_basic_block() for _ in range(2))

        def leave_if(condition: V) -> None:
            rest = self.function.append_basic_block()
            self.b.cbranch(condition, after, rest)
            self.b.position_at_end(rest)

        self.b.branch(top)
        self.b.position_at_end(top)
        yield leave_if
        self.b.branch(top)
        self.b.position_at_end(after)

    def shuffle(self, a: V, b: V, lanes: Sequence[int]) -> V:
        return self.b.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))

    def splat(self, value: V, width: int) -> V:
        if width_of(value) == width:
            return value
        single = self.b.insert_element(ir.Constant(ir.VectorType(value.type, 1), None), value, I32(0))
        return self.b.shuffle_vector(single, single, ir.Constant(ir.VectorType(I32, width), None))

    def alike(self, *values: V) -> list[V]:
        """The values, with scalars spread over the lanes if any of them is a vector."""
        width = max(map(width_of, values))
        return [self.splat(value, width) for value in values]

    def select(self, condition: V, a: V, b: V) -> V:
        return (
            self.b.select(*self.alike(condition, a, b))
            if width_of(condition)
            else self.b.select(condition, *self.alike(a, b))
        )

    def both(self, *conditions: V | None) -> V | None:
        """The conjunction of the conditions that are not None."""
        given = [condition for condition in conditions if condition is not None]
        return functools.reduce(lambda a, b: self.b.and_(*self.alike(a, b)), given) if given else None

    def any(self, condition: V) -> V:
        """Whether it holds in some lane."""
        name = f"llvm.vector.reduce.or.{suffix(condition.type)}"
        return self.call(name, I1, condition) if width_of(condition) else condition

    def address(self, base: V, kind: V, offset: Integer) -> V:
        """The address of an element, or a vector of addresses for a vector of offsets."""
        index = self.integer(offset).value
        pointer = self.b.gep(base, [index], source_etype=kind)
        pointer.type = widened(POINTER, width_of(index))
        return pointer

    def load(self, pointer: V, kind: V, mask: V | None = None) -> V:
        """Lanes outside `mask` are zero. A vector of addresses gathers."""
        if mask is None and not width_of(pointer):
            return self.b.load(pointer, typ=kind, align=1)
        name = (
            f"llvm.masked.{'gather' if width_of(pointer) else 'load'}.{suffix(kind)}.{suffix(pointer.type)}"
        )
        return self.call(name, kind, pointer, I32(1), self._mask(mask, kind.count), ir.Constant(kind, None))

    def store(self, value: V, pointer: V, mask: V | None = None) -> None:
        if mask is None and not width_of(pointer):
            self.b.store(value, pointer, align=1)
            return
        name = f"llvm.masked.{'scatter' if width_of(pointer) else 'store'}.{suffix(value.type)}.{suffix(pointer.type)}"
        self.call(name, VOID, value, pointer, I32(1), self._mask(mask, width_of(value)))

    def _mask(self, mask: V | None, width: int) -> V:
        return self.splat(I1(1) if mask is None else mask, width)

    def prefetch(self, pointer: V, to_write: bool = False) -> None:
        """For reading, it goes only as far as the second-level cache."""
        self.call("llvm.prefetch.p0", VOID, pointer, I32(int(to_write)), I32(2), I32(1))

    def interleave(self, vectors: Sequence[V]) -> V:
        """One long vector: the first lane of each, then the second of each, and so on."""
        width = width_of(vectors[0])
        return self._picked(vectors, [n * width + i for i in range(width) for n in range(len(vectors))])

    def _picked(self, vectors: Sequence[V], lanes: Sequence[int]) -> V:
        """The lanes are numbered through all of the vectors."""
        while len(vectors) > 1:
            pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]])
            vectors = [self.shuffle(a, b, range(2 * width_of(a))) for a, b in pairs]
        return self.shuffle(vectors[0], vectors[0], lanes)

    def by_register(self, operation: Callable[..., V], *operands: V) -> V:
        """An instruction that takes single registers, on vectors of several."""
        width, lanes = width_of(operands[0]), self.isa.lanes
        parts = ([self.shuffle(x, x, range(n, n + lanes)) for x in operands] for n in range(0, width, lanes))
        return self._picked([operation(*part) for part in parts], range(width))

    def bf16_bits(self, x: V) -> V:
        """Of float32 that are bfloat16 already."""
        bits = self.b.lshr(*self.alike(self.b.bitcast(x, widened(I32, width_of(x))), I32(16)))
        return self.b.trunc(bits, widened(I16, width_of(x)))

    def from_bf16_bits(self, bits: V) -> V:
        width = width_of(bits)
        return self.b.bitcast(
            self.b.shl(*self.alike(self.b.zext(bits, widened(I32, width)), I32(16))), widened(FLOAT, width)
        )

    def rounded_bf16_bits(self, x: V) -> V:
        """By the instruction for it, which takes subnormal numbers for zero as the dot products do."""
        return self.b.bitcast(self.b.fptrunc(x, widened(_BFloat(), width_of(x))), widened(I16, width_of(x)))

    def transpose(self, rows: Sequence[V]) -> list[V]:
        """A square of vectors. Interleaving rows i and i + n/2, log2(n) times, transposes it."""
        n, rows = len(rows), list(rows)
        halves = [[lane // 2 + start + n * (lane % 2) for lane in range(n)] for start in (0, n // 2)]
        for _ in range(n.bit_length() - 1):
            rows = [self.shuffle(rows[i], rows[i + n // 2], half) for i in range(n // 2) for half in halves]
        return rows

    def transpose_in_place(self, square: V, vector: V) -> None:
        lines = [self.address(square, vector, line) for line in range(vector.count)]
        for turned, line in zip(self.transpose([self.load(line, vector) for line in lines]), lines):
            self.store(turned, line)
