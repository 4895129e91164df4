"""Intel's AMX: eight tile registers, which are always given their full size of 16 rows of 16 words.

LLVM takes each of these intrinsics to read and write all that its pointer leads to, and keeps them in order.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from tensorkiln.targets.cpu.dots import Dot
from tensorkiln.targets.cpu.emit import I8, VOID, Function, Integer, V

SIDE = 16
#: For the dot products of vectors that have one, the instruction that does the same on tiles.
PRODUCTS: dict[Dot, str] = {"bf16": "tdpbf16ps", "vnni": "tdpbusd"}
#: Palette 1. From byte 16, the bytes in a row of each tile, as 16 bits. From byte 48, the rows of each.
_CONFIGURATION = [1, *[0] * 15, *[4 * SIDE, 0] * 8, *[0] * 16, *[SIDE] * 8, *[0] * 8]


@contextmanager
def configured(f: Function) -> Iterator[None]:
    """Around each call of a kernel, since another library may use the thread's tiles between two calls.

    Released tiles are not saved when the thread leaves its core, and do not keep the core from deep sleep.
    """
    table = f.stack(I8, len(_CONFIGURATION))
    f.store(ir.Constant(ir.VectorType(I8, len(_CONFIGURATION)), _CONFIGURATION), table)
    f.call("llvm.x86.ldtilecfg", VOID, table)
    yield
    f.call("llvm.x86.tilerelease", VOID)


def zero(f: Function, tile: int) -> None:
    f.call("llvm.x86.tilezero", VOID, I8(tile))


def load(f: Function, tile: int, start: V, pitch: Integer, passing: bool) -> None:
    """Rows are `pitch` bytes apart. `passing` ones should not push others out of the first-level cache."""
    name = "tileloaddt164" if passing else "tileloadd64"
    f.call(f"llvm.x86.{name}", VOID, I8(tile), start, f.integer(pitch).value)


def store(f: Function, tile: int, start: V, pitch: Integer) -> None:
    f.call("llvm.x86.tilestored64", VOID, I8(tile), start, f.integer(pitch).value)


def multiply_add(f: Function, dot: Dot, total: int, a: int, b: int) -> None:
    f.call(f"llvm.x86.{PRODUCTS[dot]}", VOID, I8(total), I8(a), I8(b))
