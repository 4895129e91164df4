"""Multiply-adds in which each lane holds one 32-bit word: a float32, two bfloat16 or four bytes."""

from typing import Literal

from llvmlite import ir

from tensorkiln.ir import types
from tensorkiln.ir.narrow import BF16
from tensorkiln.ir.types import F32, U8, DType
from tensorkiln.targets.cpu.emit import I8, I16, I32, Function, V, width_of
from tensorkiln.targets.cpu.isa import Isa

#: The byte products are all exact. Weights are signed, and activations unsigned except in "sdot".
Dot = Literal["fma", "bf16", "vnni", "sdot", "pairs", "bytes"]


def dot_for(dtype: DType, isa: Isa) -> Dot | None:
    """For activations of this type."""
    if dtype == types.I8 and isa.sdot:
        return "sdot"
    if dtype == U8:
        return "vnni" if isa.vnni else "pairs" if isa.architecture == "x86_64" else "bytes"
    return "fma" if dtype == F32 else "bf16" if dtype == BF16 and isa.bf16 else None


def add_in_place(f: Function, a: V, b: V, total: V) -> V:
    """The float32 multiply-add of x86. LLVM would overwrite a factor that dies here, and copy the sum back."""
    kind = ir.FunctionType(total.type, [total.type] * 3)
    return f.b.asm(kind, "vfmadd231ps $2, $1, $0", "=v,v,v,0", [a, b, total], side_effect=False)


def multiply_add(f: Function, dot: Dot, a: V, b: V, total: V) -> V:
    """LLVM computes what depends on `a` or `b` alone once for a whole tile."""
    lanes, bits = width_of(total), 32 * width_of(total)
    if dot == "fma":
        return f.intrinsic("fma", a, b, total)
    if dot == "sdot":
        a, b = (f.b.bitcast(x, ir.VectorType(I8, 16)) for x in (a, b))
        return f.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, a, b)
    if dot != "bytes" and dot != "pairs":
        name = "avx512bf16.dpbf16ps" if dot == "bf16" else "avx512.vpdpbusd"
        return f.call(f"llvm.x86.{name}.{bits}", total.type, total, a, b)
    # The instruction that multiplies bytes without VNNI saturates, so they are widened first.
    element = I16 if dot == "pairs" else I32
    kind, top = ir.VectorType(element, bits // element.width), element.width - 8

    def byte(x: V, shift: int, signed: bool) -> V:
        raised = f.b.shl(*f.alike(f.b.bitcast(x, kind), element(shift)))
        return (f.b.ashr if signed else f.b.lshr)(*f.alike(raised, element(top)))

    for shift in range(0, element.width, 8):
        x, w = byte(a, shift, signed=False), byte(b, shift, signed=True)
        name = "avx512.pmaddw.d.512" if lanes == 16 else "avx2.pmadd.wd"
        total = f.b.add(
            total, f.call(f"llvm.x86.{name}", total.type, x, w) if dot == "pairs" else f.b.mul(x, w)
        )
    return total
