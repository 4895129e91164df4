"""The NumPy spelling of scalar functions and fused expressions."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tensorkiln.ir import dims, expr
from tensorkiln.ir.dims import Atom, Axis, Dim, Sizes, Symbol
from tensorkiln.ir.expr import Expr, Lookup, Speller
from tensorkiln.ir.scalar import COMBINERS, LIBRARY
from tensorkiln.ir.types import F32, F64, I32, Array, DType, identity_of, is_any_float, is_float, is_plain


def _divide(a: Array, b: Array) -> Any:
    return a / b if is_float(a.dtype) else (a - np.fmod(a, b)) // b


def _widened(narrow: DType) -> DType:
    return F32 if is_any_float(narrow) else I32


def _cast(x: Array, dtype: DType) -> Any:
    if x.dtype == dtype:
        return x
    if not is_plain(x.dtype):
        x = x.astype(_widened(x.dtype))
    if not is_plain(dtype):
        return _cast(x, _widened(dtype)).astype(dtype)
    if not is_float(x.dtype) or dtype.kind not in "iu":
        return x.astype(dtype)
    limits, wide = np.iinfo(dtype), np.nan_to_num(x.astype(F64))
    return np.where(wide >= limits.max, dtype.type(limits.max), np.maximum(wide, limits.min).astype(dtype))


def _erf(x: Array) -> Any:
    from scipy.special import erf  # Slow to import, and many models never need it.

    return erf(x)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "fma": lambda a, b, c: (a.astype(F64) * b + c).astype(a.dtype),
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "pow": np.power,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "exp2": np.exp2,
    "log": np.log,
    "erf": _erf,
    "tanh": np.tanh,
    "sin": np.sin,
    "cos": np.cos,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    **{name: getattr(np, name) for name in LIBRARY},
    "select": np.where,
}
#: A reduction is evaluated this many points at a time.
_LARGEST_BLOCK = 2**20
_INDEX_CALLS = {"div": np.floor_divide, "mod": np.mod, "min": np.minimum, "max": np.maximum}


def reduce_array(kind: str, x: Array, axes: tuple[int, ...]) -> Array:
    ufunc: Any = FUNCTIONS[COMBINERS[kind]]
    return np.asarray(ufunc.reduce(x, axes, x.dtype, keepdims=True, initial=identity_of(kind, x.dtype)))


def _spelled(fn: Callable[..., Any]) -> Callable[..., Array]:
    return lambda speller, node, *args: np.asarray(fn(*args))


class NumpySpeller(Speller[Array]):
    """Evaluates an expression at many points at once.

    `points` gives each axis an array of positions; they broadcast against each other. `retype` chooses the
    type to compute in, for example float64 in place of every float.
    """

    table = {  # noqa: RUF012
        **{name: _spelled(fn) for name, fn in FUNCTIONS.items()},
        "cast": lambda speller, node, x: _cast(x, speller.retype(node.dtype)),
        "bitcast": lambda speller, node, x: (
            x.astype(node.args[0].dtype).view(node.dtype).astype(speller.retype(node.dtype))
        ),
    }

    def __init__(
        self,
        known: Mapping[Expr, Array] | None = None,
        retype: Callable[[DType], DType] = lambda dtype: dtype,
        points: Mapping[Atom, Array] | None = None,
        memory: Mapping[int, Array] | None = None,
        sizes: Sizes | None = None,
    ) -> None:
        super().__init__(known)
        self.retype, self.points, self.memory, self.sizes = retype, dict(points or {}), memory or {}, sizes

    def position(self, dim: Dim) -> Array:
        def leaf(atom: Atom) -> Any:
            if isinstance(atom, Symbol):
                return dims.resolve(atom.dim, self.sizes)
            return self(atom.expr) if isinstance(atom, Lookup) else self.points[atom]

        return np.asarray(dims.fold(dim, leaf, _INDEX_CALLS))

    def _holds(self, guards: tuple[Dim, ...]) -> Array:
        result = np.array(True)
        for guard in guards:
            result = result & (self.position(guard) >= 0)
        return np.asarray(result)

    def const(self, node: Expr) -> Array:
        return np.array(node.data, self.retype(node.dtype))

    def index(self, node: Expr) -> Array:
        return self.position(node.indices[0])

    def within(self, node: Expr) -> Array:
        return self._holds(node.indices)

    def load(self, node: Expr) -> Array:
        valid, dtype = self._holds(node.indices[1:]), self.retype(node.dtype)
        memory = self.memory[node.data.slot]
        if not valid.any() or not memory.size:
            return np.zeros(valid.shape, dtype)
        values = memory[np.where(valid, self.position(node.indices[0]), 0)]
        return np.where(valid, values.astype(dtype), dtype.type(0))

    def scan(self, node: Expr) -> Array:
        kind, (axis,) = node.data
        earlier, nothing = Axis("earlier", axis.extent), expr.const(identity_of(kind, node.dtype), node.dtype)
        term = expr.Substitution({axis: earlier.dim})(node.args[0])
        return self(expr.reduce(kind, [earlier], expr.within([axis.dim - earlier.dim], term, nothing)))

    def reduce(self, node: Expr) -> Array:
        kind, axes = node.data
        extents = dims.resolve_shape([axis.extent for axis in axes], self.sizes)
        # The reduced axes become one new leading dimension, so that outer values still broadcast.
        depth = max((points.ndim for points in self.points.values()), default=0)
        outer = {e: v for e, v in self.known.items() if e.free.isdisjoint(axes)}
        count, outer_count = (
            math.prod(extents),
            math.prod(np.broadcast_shapes(*(p.shape for p in self.points.values()))),
        )
        chunk = max(_LARGEST_BLOCK // max(outer_count, 1), 1)
        total = np.array(identity_of(kind, node.dtype), self.retype(node.dtype))
        for start in range(0, count, chunk):
            flat, shape = np.arange(start, min(start + chunk, count)), (-1, *[1] * depth)
            points = self.points | {
                axis: i.reshape(shape) for axis, i in zip(axes, np.unravel_index(flat, extents))
            }
            inner = NumpySpeller(outer, self.retype, points, self.memory, self.sizes)
            body = inner(node.args[0] * node.args[1] if kind == "dot" else node.args[0])
            body = np.broadcast_to(body, np.broadcast_shapes(body.shape, flat.reshape(shape).shape))
            total = np.asarray(FUNCTIONS[COMBINERS[kind]](total, reduce_array(kind, body, (0,))[0]))
        return total
