"""Einsum, as sums and a chain of batched matrix products."""

from collections.abc import Sequence

from tensorkiln.errors import Error
from tensorkiln.frontend.context import Context
from tensorkiln.frontend.registry import lowers
from tensorkiln.ir import dims
from tensorkiln.ir.graph import Value

#: A tensor and a label for each of its axes. The axes under an ellipsis are numbered from the right.
Term = tuple[Value, list[str]]


def _labels(text: str, rank: int) -> list[str]:
    before, ellipsis, after = text.partition("...")
    hidden = rank - len(before) - len(after)
    if hidden < 0 or (hidden and not ellipsis):
        raise Error(f"'{text}' does not describe a tensor of rank {rank}")
    return [*before, *(f"...{n}" for n in range(hidden, 0, -1)), *after]


def _diagonal(g: Context, x: Value, labels: list[str]) -> Term:
    distinct = list(dict.fromkeys(labels))
    shape = [x.shape[labels.index(label)] for label in distinct]
    for label, size in zip(labels, x.shape):
        g.require_equal(size, shape[distinct.index(label)], "axes with one label must have one size")
    if distinct != labels:
        x = g.gather(x, [distinct.index(label) for label in labels], shape)
    return x, distinct


def _arranged(g: Context, term: Term, order: Sequence[str]) -> Value:
    """The axes in this order, with the others summed away."""
    x, labels = term
    dropped = [axis for axis, label in enumerate(labels) if label not in order]
    x = g.transpose(g.reduce("sum", x, dropped), [*map(labels.index, order), *dropped])
    return g.reshape(x, x.shape[: len(order)])


def _product(g: Context, left: Term, right: Term, needed: set[str]) -> Term:
    shared = [label for label in left[1] if label in right[1]]
    batch, inner = ([label for label in shared if (label in needed) == keep] for keep in (True, False))
    rows, columns = (
        [label for label in term[1] if label in needed and label not in shared] for term in (left, right)
    )
    a, b = _arranged(g, left, batch + rows + inner), _arranged(g, right, batch + inner + columns)
    first, middle = len(batch), len(batch) + len(rows)
    m, n = a.shape[first:middle], b.shape[first + len(inner) :]
    k = g.common_shape(a.shape[middle:], b.shape[first : first + len(inner)])
    a = g.reshape(g.broadcast(a, a.shape[:middle] + k), (*a.shape[:first], dims.product(m), dims.product(k)))
    b = g.reshape(
        g.broadcast(b, b.shape[:first] + k + n), (*b.shape[:first], dims.product(k), dims.product(n))
    )
    y = g.matmul(a, b) if inner else a * b
    return g.reshape(y, y.shape[:first] + m + n), batch + rows + columns


@lowers("Einsum")
def einsum(g: Context, *operands: Value, equation: str) -> Value:
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    labels = [_labels(text, x.rank) for text, x in zip(given.split(","), operands, strict=True)]
    every = [label for each in labels for label in each]
    if not arrow:
        wanted = "..." + "".join(
            sorted(label for label in every if len(label) == 1 and every.count(label) == 1)
        )
    hidden = len({label for label in every if len(label) > 1}) * ("..." in wanted)
    output = _labels(wanted, len(wanted.replace("...", "")) + hidden)
    result, *rest = (_diagonal(g, x, each) for x, each in zip(operands, labels))
    while rest:
        term = rest.pop(0)
        result = _product(g, result, term, {*output, *(label for _, later in rest for label in later)})
    return _arranged(g, result, output)
