"""Matrix products."""

from tensorkiln.errors import Error
from tensorkiln.frontend import scopes
from tensorkiln.frontend.context import Context
from tensorkiln.frontend.registry import lowers
from tensorkiln.frontend.scopes import Form
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import F64, is_float


@lowers("MatMul")
def matmul(g: Context, a: Value, b: Value) -> Value:
    # A vector is a row on the left and a column on the right, and its axis is dropped again.
    rows = g.reshape(a, (1, *a.shape)) if a.rank == 1 else a
    columns = g.reshape(b, (*b.shape, 1)) if b.rank == 1 else b
    y = g.matmul(rows, columns)
    return g.reshape(y, y.shape[:-2] + a.shape[-2:-1] + (b.shape[-1:] if b.rank > 1 else ()))


@lowers("Gemm")
def gemm(
    g: Context,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if b.rank != 2:
        raise Error("its second operand must be a matrix")
    y = matmul(
        g, g.move_axis(a, -1, -2) if transA and a.rank > 1 else a, g.transpose(b, (1, 0)) if transB else b
    )
    if not is_float(y.dtype) and not (alpha.is_integer() and beta.is_integer()):
        y, c = y.cast(F64), c and c.cast(F64)
    return (y * alpha if c is None or beta == 0 else y * alpha + g.broadcast(c * beta, y.shape)).cast(a.dtype)


@lowers("Det")
def determinant(g: Context, x: Value) -> list[Value]:
    g.require_equal(x.shape[-2], x.shape[-1], "the matrices must be square")
    return scopes.call_for_tensors(g, "Det", [x], [Form(x.dtype, x.shape[:-2])])
