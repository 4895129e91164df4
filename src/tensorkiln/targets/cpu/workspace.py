"""The memory that each thread keeps from one task of a step to the next."""

from tensorkiln.ir.expr import Buffer
from tensorkiln.ir.types import F32
from tensorkiln.runtime.pool import WORKSPACE_BYTES
from tensorkiln.targets.cpu.emit import FLOAT, I64, Int, V
from tensorkiln.targets.cpu.spelling import LlvmSpeller

#: A cache line, whose first word says what the rest holds. The pool makes it -1 before each step.
_HEADER = 16
#: Its key among the pointers of a scope. No stage has a buffer in this slot.
WORKSPACE = Buffer(2**31, F32, WORKSPACE_BYTES // 4)
#: In 32-bit words.
CAPACITY = WORKSPACE_BYTES // 4 - _HEADER


def start(scope: LlvmSpeller) -> V:
    return scope.f.address(scope.pointers[WORKSPACE], FLOAT, _HEADER)


def claim(scope: LlvmSpeller, number: Int) -> V:
    """Takes it for the tasks that share this number. True if it has yet to be filled for them."""
    f, header = scope.f, scope.pointers[WORKSPACE]
    held = f.integer(f.load(header, I64))
    f.store(number.value, header)
    return number.compare("!=", held)
