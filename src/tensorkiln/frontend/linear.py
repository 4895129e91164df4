"""Matrix products."""

from tensorkiln.errors import Error
from tensorkiln.frontend.registry import Context, lowers
from tensorkiln.ir.graph import Value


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
    if a.rank != 2 or b.rank != 2:
        raise Error("both operands must be matrices")
    y = g.matmul(g.transpose(a, (1, 0)) if transA else a, g.transpose(b, (1, 0)) if transB else b) * alpha
    return y if c is None or beta == 0 else y + g.broadcast(c * beta, y.shape)
