"""Computing small tensors while the graph is built, also when their elements are symbolic sizes.

This is what makes the Shape-Gather-Concat-Reshape chains of an exported model vanish.
"""

from collections.abc import Callable, Sequence

import numpy as np

from tensorkiln.ir import dims
from tensorkiln.ir import primitives as p
from tensorkiln.ir.dims import Dim, Shape
from tensorkiln.ir.evaluate import compute
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import BOOL, I32, I64, Array, DType, is_float

#: Anything larger is left to a kernel or a recipe.
LARGEST_LITERAL = 256


def _truncating_divide(a: Dim, b: Dim) -> Dim | None:
    if not dims.at_most(0, b):
        return None
    return dims.maximum(a, 0) // b - dims.maximum(-a, 0) // b


# Bools are 0 and 1 here. None means that the function has no symbolic form for these operands.
_SYMBOLIC: dict[str, Callable[..., Dim | None]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": _truncating_divide,
    "rem": lambda a, b: a % b if dims.at_most(0, a) and dims.at_most(0, b) else None,
    "neg": lambda a: -a,
    "abs": lambda a: dims.maximum(a, -a),
    "min": dims.minimum,
    "max": dims.maximum,
    "lt": dims.less,
    "le": lambda a, b: 1 - dims.less(b, a),
    "eq": dims.equal,
    "select": lambda c, a, b: c * a + (1 - c) * b,
}
_SYMBOLIC_LOGIC: dict[str, Callable[..., Dim | None]] = {
    "not": lambda a: 1 - a,
    "and": dims.minimum,
    "or": dims.maximum,
    "cast": lambda a: 1 - dims.equal(a, 0),
}


def is_small(shape: Shape) -> bool:
    return all(isinstance(n, int) for n in shape) and dims.resolve(dims.product(shape)) <= LARGEST_LITERAL


def elements(value: Value) -> Array | None:
    """The elements of a small constant; an array of objects if any of them is symbolic."""
    if not isinstance(value.op, p.Literal | p.Fill | p.Iota) or not is_small(value.shape):
        return None
    shape = dims.resolve_shape(value.shape)
    if isinstance(value.op, p.Literal) and not value.static:
        return np.array(value.op.elements, object).reshape(shape)
    return compute(value.op, [], value.dtype, shape, {})


def fold(op: p.Op, inputs: Sequence[Value], dtype: DType, shape: Shape) -> Array | None:
    """The result of a primitive on small constants, or None if it must be computed later."""
    if not inputs or not is_small(shape) or any(map(dims.free, p.positions(op))):
        return None
    xs = [x for x in map(elements, inputs) if x is not None]
    if len(xs) < len(inputs):
        return None
    if all(x.dtype != object for x in xs):
        return compute(op, xs, dtype, dims.resolve_shape(shape), {})
    if is_float(dtype):
        return None
    if isinstance(op, p.View | p.Concat) or (isinstance(op, p.Gather) and all(x.static for x in inputs[1:])):
        return compute(op, xs, dtype, dims.resolve_shape(shape), {})
    if op in (p.Reduce("prod", (0,)), p.Reduce("sum", (0,))) and len(shape) == 1:
        return np.array([xs[0].prod() if op == p.Reduce("prod", (0,)) else xs[0].sum()], object)
    return _fold_map(op.fn, xs, dtype) if isinstance(op, p.Map) else None


def _fold_map(fn: str, xs: Sequence[Array], dtype: DType) -> Array | None:
    table = _SYMBOLIC | (_SYMBOLIC_LOGIC if dtype == BOOL else {"cast": lambda a: a})
    if fn not in table or (dtype != BOOL and dtype not in (I32, I64)):
        return None  # Narrow and unsigned integers wrap around, which polynomials do not.
    operands = ([e if isinstance(e, dims.Poly) else int(e) for e in x.flat] for x in xs)
    results = [table[fn](*row) for row in zip(*operands)]
    # A formula with huge coefficients would overflow on the way to its value.
    exact = all(r is not None and all(abs(c) < 2**40 for m, c in dims.terms(r).items() if m) for r in results)
    return None if not exact else np.array(results, object).reshape(xs[0].shape)
