"""Moving work from inference into recipes over the weights: BatchNorm folding, and merged Q, K and V.

The new weights are built as nodes, never computed here, so that they can be derived again from the model's.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable

from tensorkiln.ir import primitives as p
from tensorkiln.ir.graph import Graph, Value, ancestry, is_by_channel, is_parameter, nodes_of, unbroadcast
from tensorkiln.ir.types import is_float
from tensorkiln.passes.patterns import is_rounding, unrounded
from tensorkiln.passes.rewriter import Rewriter, rewrites
from tensorkiln.passes.simplify import RULES


def _channel_vector(g: Rewriter, x: Value) -> Value | None:
    """The vector that `x` repeats, if it is a parameter that varies only along the last axis."""
    if not is_parameter(x) or not x.shape or not isinstance(x.shape[-1], int):
        return None
    source = g.like(x, shape=[1]) if x.number is not None else unbroadcast(x)
    if any(size != 1 for size in source.shape[:-1]):
        return None
    return g.broadcast(g.reshape(source, source.shape[-1:]), x.shape[-1:])


def _operands(g: Rewriter, value: Value) -> tuple[Value, Value] | None:
    """(x, vector) if `value` is x * vector, x + vector or x - vector, and is the only user of x."""
    for x, other in (value.inputs, value.inputs[::-1])[: 1 + (value.fn != "sub")]:
        if not x.static and not g.shared(x) and is_float(x.dtype) and (vector := _channel_vector(g, other)):
            return x, vector
    return None


def _is_linear(x: Value) -> bool:
    return isinstance(x.op, p.Conv) and x.inputs[1].static


def _split_bias(g: Rewriter, x: Value) -> tuple[Value, Value] | None:
    """(conv, bias) if `x` is their sum."""
    found = _operands(g, x) if x.fn == "add" else None
    return found if found and _is_linear(found[0]) else None


@rewrites("add", "sub")
def fold_shift_into_bias(g: Rewriter, value: Value) -> Value | None:
    """(conv + b) + c = conv + (b + c)"""
    if not (found := _operands(g, value)):
        return None
    x, shift = found[0], -found[1] if value.fn == "sub" else found[1]
    if biased := _split_bias(g, x):
        return biased[0] + (biased[1] + shift)
    return x + shift if value.fn == "sub" and _is_linear(x) else None


@rewrites("mul")
def fold_scale_into_conv(g: Rewriter, value: Value) -> Value | None:
    """(conv(x, w) + b) * s = conv(x, w * s) + b * s, when s holds one value per output channel."""
    if not (found := _operands(g, value)):
        return None
    y, scale = found
    if biased := _split_bias(g, y):
        return biased[0] * scale + biased[1] * scale
    if not _is_linear(y):
        return None
    x, w = y.inputs
    return g.like(y, x, w * g.reshape(scale, (w.shape[0], *[1] * (w.rank - 1))))


FOLD = (fold_shift_into_bias, fold_scale_into_conv)


class _SiblingMerger(Rewriter):
    def __init__(self, graph: Graph, kind_of: Callable[[Value], Hashable]) -> None:
        super().__init__(RULES)
        families: dict[Hashable, list[tuple[Value, Value]]] = defaultdict(list)
        roots = set(graph.roots)
        for value in graph.values:
            if (
                isinstance(value.op, p.MatMul)
                and is_float(value.dtype)
                and not value.static
                and value not in roots
            ):
                a, b = value.inputs
                if b.static and b.rank == 2 and _is_used_as_it_is(graph, end := _finished(graph, value)):
                    families[a, end.dtype, kind_of(value)].append((value, end))
        # Each product stands for itself, with its bias and its rounding if it has them.
        self._members: dict[Value, list[tuple[Value, Value]]] = {}
        for family in families.values():
            self._members |= {end: family for _, end in family if len(family) > 1}
        self._copies: dict[Value, Value] = {}

    def _copy(self, parameter: Value) -> Value:
        """A sibling's weight, which the walk over the graph may not have reached yet."""
        for old in ancestry([parameter]):
            self._copies[old] = self.like(old, *(self._copies[x] for x in old.inputs))
        return self._copies[parameter]

    def _bias(self, product: Value, end: Value) -> Value:
        end = unrounded(end)
        added = [self._copy(x) for x in end.inputs if end.fn and x is not product]
        return (added and _channel_vector(self, added[0])) or self.fill(0, end.dtype, end.shape[-1:])

    def rebuild(self, old: Value, inputs: list[Value]) -> Value:
        if (family := self._members.get(old)) is None:
            self._copies[old] = super().rebuild(old, inputs)
            return self._copies[old]
        position = [end for _, end in family].index(old)
        weights = [self._copy(product.inputs[1]) for product, _ in family]
        x, joined = self._copies[family[position][0].inputs[0]], self.concat(weights, 1)
        op = p.MatMul(nodes=nodes_of(*(product for product, _ in family)))
        merged = self.add(op, [x, joined], x.dtype, (*x.shape[:-1], joined.shape[1]))
        if any(unrounded(end).fn for _, end in family):
            merged = merged + self.concat([self._bias(*member) for member in family], 0)
        start = sum(weight.shape[1] for weight in weights[:position])
        self._copies[old] = self.narrow(merged.cast(old.dtype), old.rank - 1, start, old.shape[-1])
        return self._copies[old]


def _finished(graph: Graph, value: Value) -> Value:
    """A product after the addition of its bias and its rounding, as far as each is its only use."""
    for follows in (lambda y: y.fn == "add" and any(map(is_by_channel, y.inputs)), is_rounding):
        if len(users := graph.users[value]) == 1 and follows(users[0]):
            value = users[0]
    return value


def _is_used_as_it_is(graph: Graph, value: Value) -> bool:
    """Merging would cost a product its fused activation, so it is only for those that have none."""
    return bool(graph.users[value]) and all(
        isinstance(user.op, p.View | p.Attention | p.MatMul)
        or (is_rounding(user) and _is_used_as_it_is(graph, user))
        for user in graph.users[value]
    )


def merge_sibling_products(graph: Graph, kind_of: Callable[[Value], Hashable]) -> Graph:
    """x Wq, x Wk and x Wv are slices of x [Wq Wk Wv]."""
    return _SiblingMerger(graph, kind_of).run(graph)
