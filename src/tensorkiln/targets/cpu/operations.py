"""Each scalar function in LLVM, on scalars and on vectors alike."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from llvmlite import ir

from tensorkiln.ir.expr import Expr
from tensorkiln.ir.narrow import BF16
from tensorkiln.ir.scalar import DEFINITIONS, LIBRARY, rounded_to_bits
from tensorkiln.ir.types import BOOL, F16, F32, is_float, is_signed, limits
from tensorkiln.targets import approximations
from tensorkiln.targets.cpu.dots import multiply_add
from tensorkiln.targets.cpu.emit import (
    FLOAT,
    I32,
    V,
    Variable,
    element_type,
    suffix,
    widened,
    width_of,
)

if TYPE_CHECKING:
    from tensorkiln.targets.cpu.spelling import LlvmSpeller

ORDERS = {"min": "<", "max": ">"}


def _arithmetic(for_floats: str, for_integers: str) -> Callable[..., V]:
    def spell(s: LlvmSpeller, node: Expr, *args: V) -> V:
        return getattr(s.f.b, for_floats if is_float(node.dtype) else for_integers)(*s.f.alike(*args))

    return spell


def _intrinsic(name: str) -> Callable[..., V]:
    return lambda s, node, *args: s.f.intrinsic(name, *s.f.alike(*args))


def _library(name: str) -> Callable[..., V]:
    """A function of the C library, called for each lane."""

    def spell(s: LlvmSpeller, node: Expr, x: V) -> V:
        if not width_of(x):
            return s.f.call(name + "f" * (node.dtype == F32), x.type, x)
        for lane in map(I32, range(width_of(x))):
            x = s.f.b.insert_element(x, spell(s, node, s.f.b.extract_element(x, lane)), lane)
        return x

    return spell


def _comparison(relation: str) -> Callable[..., V]:
    def spell(s: LlvmSpeller, node: Expr, a: V, b: V) -> V:
        dtype, builder = node.args[0].dtype, s.f.b
        kind = (
            builder.fcmp_ordered
            if is_float(dtype)
            else builder.icmp_signed
            if is_signed(dtype)
            else builder.icmp_unsigned
        )
        return kind(relation, *s.f.alike(a, b))

    return spell


def _extreme(relation: str) -> Callable[..., V]:
    def spell(s: LlvmSpeller, node: Expr, a: V, b: V) -> V:
        # In this form it is one instruction, which passes on a NaN in `a`.
        chosen = s.f.select(_comparison(relation)(s, node, b, a), b, a)
        if is_float(node.dtype):
            return s.f.select(s.f.b.fcmp_unordered("!=", b, b), b, chosen)
        return chosen

    return spell


def _division(name: str) -> Callable[..., V]:
    def spell(s: LlvmSpeller, node: Expr, a: V, b: V) -> V:
        builder, (a, b) = s.f.b, s.f.alike(a, b)
        if is_float(node.dtype):
            return getattr(builder, f"f{name}")(a, b)
        # Dividing by zero, or the lowest integer by -1, would trap.
        zero, one, minus_one = (s.f.splat(element_type(node.dtype)(n), width_of(b)) for n in (0, 1, -1))
        by_zero = builder.icmp_signed("==", b, zero)
        if is_signed(node.dtype):
            negates = builder.icmp_signed("==", b, minus_one)
            a, b = builder.select(negates, builder.neg(a), a), builder.select(negates, one, b)
        operation = getattr(builder, ("s" if is_signed(node.dtype) else "u") + name)
        return builder.select(by_zero, zero, operation(a, builder.select(by_zero, one, b)))

    return spell


def _absolute(s: LlvmSpeller, node: Expr, x: V) -> V:
    return (
        s.f.intrinsic("fabs", x)
        if is_float(node.dtype)
        else s((node.args[0] < 0).select(-node.args[0], node.args[0]))
    )


def _cast(s: LlvmSpeller, node: Expr, x: V) -> V:
    source, old, new, builder = node.args[0], node.args[0].dtype, node.dtype, s.f.b
    kind = widened(element_type(new), width_of(x))
    if not {F16, BF16}.isdisjoint((old, new)) and F32 not in (old, new):
        return s(source.cast(F32).cast(new))  # The hardware converts these only to and from float32.
    if new == BF16 and s.f.isa.bf16:
        return s.f.from_bf16_bits(s.f.rounded_bf16_bits(x))
    if BF16 in (old, new):
        return x if old == BF16 else s(rounded_to_bits(source, 7))
    if new == BOOL:
        return s(~source.apply("eq", 0))
    if is_float(old) and is_float(new):
        return builder.fpext(x, kind) if new.itemsize > old.itemsize else builder.fptrunc(x, kind)
    if is_float(old) and new.itemsize < 4:
        # LLVM saturates to a narrow integer one lane at a time.
        low, high = limits(new)
        inside = s(source.is_nan().select(0.0, source.apply("max", low).apply("min", high)))
        return builder.trunc(builder.fptosi(inside, widened(I32, width_of(x))), kind)
    if is_float(old):
        return s.f.call(
            f"llvm.fpto{'s' if is_signed(new) else 'u'}i.sat.{suffix(kind)}.{suffix(x.type)}", kind, x
        )
    if is_float(new):
        return builder.sitofp(x, kind) if is_signed(old) else builder.uitofp(x, kind)
    if new.itemsize < old.itemsize:
        return builder.trunc(x, kind)
    return builder.sext(x, kind) if is_signed(old) else builder.zext(x, kind)


def _bitcast(s: LlvmSpeller, node: Expr, x: V) -> V:
    return s.f.b.bitcast(x, widened(element_type(node.dtype), width_of(x)))


def _not(s: LlvmSpeller, node: Expr, x: V) -> V:
    return s.f.b.xor(*s.f.alike(x, element_type(node.dtype)(1 if node.dtype == BOOL else -1)))


def _negative(s: LlvmSpeller, node: Expr, x: V) -> V:
    return s.f.b.fneg(x) if is_float(node.dtype) else s.f.b.neg(x)


def _wave(s: LlvmSpeller, node: Expr, x: V) -> V:
    """The C library is left with float64, and with the rare vector that holds a huge angle."""
    f, angle = s.f, node.args[0]
    if node.dtype != F32:
        return f.intrinsic(node.op, x)
    found = Variable(f, s(approximations.sine(angle, quarters=node.op == "cos")))
    is_huge = s(abs(angle) > approximations.LARGEST_ANGLE)
    with f.b.if_then(f.any(is_huge), likely=False):
        found.set(f.select(is_huge, f.intrinsic(node.op, x), found.get()))
    return found.get()


def _gelu(s: LlvmSpeller, node: Expr, x: V) -> V:
    can_pick = s.f.isa.lanes == approximations.PIECES and width_of(x) and not width_of(x) % s.f.isa.lanes
    spelling = approximations.gelu_by_pieces if can_pick else approximations.gelu
    return s((spelling if node.dtype == F32 else DEFINITIONS["gelu"])(node.args[0]))


def _pick(s: LlvmSpeller, node: Expr, index: V) -> V:
    numbers = ir.Constant(ir.VectorType(FLOAT, len(node.data)), list(node.data))
    return s.f.by_register(
        lambda part: s.f.call("llvm.x86.avx512.permvar.sf.512", numbers.type, numbers, part), index
    )


def _dot_of_bytes(s: LlvmSpeller, node: Expr, *args: V) -> V:
    return s.f.by_register(
        functools.partial(multiply_add, s.f, "sdot" if s.f.isa.sdot else "vnni"), *s.f.alike(*args)
    )


TABLE: dict[str, Callable[..., V]] = {
    **{name: _arithmetic(f"f{name}", name) for name in ("add", "sub", "mul")},
    **{
        name: _arithmetic("", method)
        for name, method in {"and": "and_", "or": "or_", "xor": "xor", "shl": "shl"}.items()
    },
    **{name: _intrinsic(name) for name in ("fma", "pow", "sqrt", "exp", "log", "floor", "ceil")},
    **{name: _library(name) for name in ("erf", "tanh", *LIBRARY)},
    "round": _intrinsic("roundeven"),
    "div": _division("div"),
    "rem": _division("rem"),
    "lt": _comparison("<"),
    "le": _comparison("<="),
    "eq": _comparison("=="),
    **{name: _extreme(relation) for name, relation in ORDERS.items()},
    "shr": lambda s, node, *args: (s.f.b.ashr if is_signed(node.dtype) else s.f.b.lshr)(*s.f.alike(*args)),
    "neg": _negative,
    "abs": _absolute,
    "not": _not,
    "cast": _cast,
    "select": lambda s, node, *args: s.f.select(*args),
    "bitcast": _bitcast,
    "sin": _wave,
    "cos": _wave,
    "gelu": _gelu,
    "pick": _pick,
    "dot4": _dot_of_bytes,
}
EXPANSIONS = {
    ("exp", F32): approximations.exp,
    ("log", F32): approximations.log,
    ("log1p", F32): approximations.log1p,
    ("erf", F32): approximations.erf,
    ("tanh", F32): approximations.tanh,
    ("atan", F32): approximations.atan,
}
