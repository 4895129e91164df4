"""The primitives that every ONNX operator is lowered onto.

A primitive holds only what its inputs and the type and shape of its result do not say.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from tensorkiln.ir.dims import Dim, Poly
from tensorkiln.ir.expr import Expr
from tensorkiln.ir.types import Array, Number

#: Begins the name of a weight that calibration made.
CALIBRATED = "calibration#"


class Op:
    """A primitive. Subclasses are frozen dataclasses, and their `repr` identifies them."""


@dataclass(frozen=True)
class Input(Op):
    name: str


@dataclass(frozen=True)
class Received(Op):
    """A result of a step of the flow, or a parameter of a loop's body."""

    number: int
    ranked: bool = True


@dataclass(frozen=True)
class Weight(Op):
    """Stored data under the model's own name. The compiler builds on it but never folds it."""

    name: str
    array: Array = field(repr=False, compare=False)


@dataclass(frozen=True)
class Literal(Op):
    """A small tensor whose elements, in row-major order, are numbers or symbolic sizes."""

    elements: tuple[Number | Dim, ...]


@dataclass(frozen=True)
class Fill(Op):
    value: Number


@dataclass(frozen=True)
class Iota(Op):
    """0, 1, 2 and so on, as a vector of int64."""


@dataclass(frozen=True)
class Map(Op):
    """One scalar function, `cast` or `bitcast`, over inputs that all have the result's shape."""

    fn: str


@dataclass(frozen=True)
class Watch(Op):
    """Its input, unchanged. An element beyond `limit` in size, or with `nan` a NaN, fails the inference."""

    limit: float
    nan: bool
    message: str


class View(Op):
    """Each element of the result is one element of the only input, so a view is index arithmetic."""


@dataclass(frozen=True)
class Reshape(View):
    pass


@dataclass(frozen=True)
class Transpose(View):
    perm: tuple[int, ...]


@dataclass(frozen=True)
class Broadcast(View):
    """Repeats axes of size 1. The rank does not change."""


@dataclass(frozen=True)
class Slice(View):
    starts: tuple[Dim, ...]
    steps: tuple[Dim, ...]


@dataclass(frozen=True)
class Pad(Op):
    before: tuple[Dim, ...]
    value: Number


@dataclass(frozen=True)
class Concat(Op):
    axis: int


@dataclass(frozen=True)
class Gather(Op):
    """Reads the first input at computed positions.

    For each of its axes, `sources` names the axis of the result that indexes it, or has None for the next
    of the other inputs, which have the result's shape. A negative index counts from the end, and one that
    is out of range is clamped: the graph's checks report it.
    """

    sources: tuple[int | None, ...]


@dataclass(frozen=True)
class Scatter(Op):
    """The first input, with each element of the second written where `Gather` would have read it.

    With a `kind` of reduction, updates are combined with what is there, in row-major order. With none, it is
    not defined which of several updates to one element stays.
    """

    sources: tuple[int | None, ...]
    kind: str | None


@dataclass(frozen=True)
class Scan(Op):
    """The running `sum` or `prod` along `axis`, up to and including each element."""

    kind: str
    axis: int


@dataclass(frozen=True)
class TopK(Op):
    """The positions of the largest, or smallest, elements along the last axis, best first.

    The earlier of two equal elements comes first. NaN is larger than everything.
    """

    largest: bool


@dataclass(frozen=True)
class Reduce(Op):
    """The `sum`, `prod`, `max` or `min` along `axes`, which keep size 1."""

    kind: str
    axes: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Product(Op):
    """What a precision is chosen for. It accumulates in its result's type, whatever its operands have.

    `nodes` names the ONNX nodes that it stands for, and `why` says what chose its precision. With `tf32`,
    its float32 operands have been rounded to that format.
    """

    nodes: tuple[str, ...] = field(default=(), repr=False, compare=False)
    why: str = field(default="", repr=False, compare=False)
    tf32: bool = False


@dataclass(frozen=True)
class MatMul(Product):
    """[..., M, K] by [..., K, N] or [K, N]."""


@dataclass(frozen=True)
class Window:
    """How a kernel slides over the spatial axes. The padding after them follows from the result's shape."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[Dim, ...]


@dataclass(frozen=True)
class Conv(Product):
    """Channels-last: [N, *spatial, C] by weights [O, *window, C / groups], padded with zeros."""

    window: Window
    groups: int


@dataclass(frozen=True)
class Pool(Op):
    """The `sum` or `max` of each window of [N, *spatial, C]. Padding takes no part."""

    kind: str
    window: Window


@dataclass(frozen=True)
class Softmax(Op):
    axis: int


@dataclass(frozen=True)
class Norm(Op):
    """(x - mean) / sqrt(variance + epsilon) along `axes`."""

    axes: tuple[int, ...]
    epsilon: float


@dataclass(frozen=True)
class Attention(Product):
    """softmax(score(Q K^T, ...)) V, for inputs Q [..., M, D], K [..., N, D] and V [..., N, E].

    `score` is an expression of the product (arg 0) and of further inputs of shape [..., M, N] (args 1 and
    up). With `zero_nan`, a row whose softmax is NaN, as when all of it is masked, counts as zeros.
    """

    score: Expr
    zero_nan: bool


def positions(op: Op) -> tuple[Dim, ...]:
    """The sizes that a primitive holds, which may be symbolic."""
    match op:
        case Slice(starts, steps):
            return starts + steps
        case Pad(held) | Conv(Window(before=held)) | Pool(_, Window(before=held)):
            return held
        case Literal(elements):
            return tuple(element for element in elements if isinstance(element, Poly))
    return ()
