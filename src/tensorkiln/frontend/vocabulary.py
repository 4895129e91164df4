"""What a lowering may ask of the primitives. The targets assume these rules, and LLVM aborts on a breach."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorkiln.errors import Error
from tensorkiln.ir import primitives as p
from tensorkiln.ir.graph import Value
from tensorkiln.ir.scalar import LIBRARY
from tensorkiln.ir.types import BOOL, DType, is_float


class Group(NamedTuple):
    """Scalar functions that take so many operands, of these types."""

    operands: int
    types: str
    names: Sequence[str]


_TYPES: dict[str, Callable[[DType], bool]] = {
    "any type": lambda dtype: True,
    "numbers": lambda dtype: dtype != BOOL,
    "floats": is_float,
    "integers": lambda dtype: dtype.kind in "iu",
    "integers or bools": lambda dtype: dtype.kind in "iub",
}
GROUPS = (
    Group(1, "numbers", ("neg", "abs")),
    Group(1, "floats", ("floor", "ceil", "round", "sqrt", "exp", "exp2", "log", "erf", "sigmoid", "gelu")),
    Group(1, "floats", ("sin", "cos", "tanh", *LIBRARY)),
    Group(1, "integers or bools", ("not",)),
    Group(2, "any type", ("min", "max", "lt", "le", "eq")),
    Group(2, "numbers", ("add", "sub", "mul", "div", "rem")),
    Group(2, "floats", ("pow",)),
    Group(2, "integers", ("shl", "shr")),
    Group(2, "integers or bools", ("and", "or", "xor")),
    Group(3, "any type", ("select",)),
    Group(3, "floats", ("fma",)),
)
_GROUP_OF = {name: group for group in GROUPS for name in group.names}
_REDUCTIONS = ("sum", "prod", "max", "min")


def check(op: p.Op, inputs: Sequence[Value]) -> None:
    if isinstance(op, p.Map) and op.fn not in ("cast", "bitcast"):
        if not (group := _GROUP_OF.get(op.fn)):
            raise Error(f"there is no scalar function '{op.fn}'\nThere are {', '.join(sorted(_GROUP_OF))}.")
        if len(inputs) != group.operands:
            raise Error(f"'{op.fn}' cannot take {len(inputs)} operands: it takes {group.operands}")
        if not _TYPES[group.types](inputs[-1].dtype):
            raise Error(f"'{op.fn}' takes {group.types}, not {inputs[-1].dtype}")
    elif isinstance(op, p.Softmax | p.Norm) and not is_float(inputs[0].dtype):
        raise Error(f"it takes floats, not {inputs[0].dtype}")
    elif isinstance(op, p.Reduce | p.Scan) and op.kind not in _REDUCTIONS:
        raise Error(f"there is no reduction '{op.kind}'\nThere are {', '.join(_REDUCTIONS)}.")
