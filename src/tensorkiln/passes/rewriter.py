"""Rebuilding a graph under rewrite rules. Common and dead code go away as a side effect."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorkiln.ir.builder import Builder
from tensorkiln.ir.dims import Dim
from tensorkiln.ir.graph import Graph, Origin, Value, unmoved
from tensorkiln.ir.primitives import Broadcast, Op, Reshape, View
from tensorkiln.ir.signature import NO_BAD_INDEX
from tensorkiln.ir.types import DType
from tensorkiln.passes.patterns import is_rounding

Root = type[Op] | str


@dataclass(frozen=True)
class Rule:
    """`apply` returns a value equal to the one it is given, or None to leave that alone."""

    roots: tuple[Root, ...]
    apply: Callable[[Rewriter, Value], Value | None]


def rewrites(*roots: Root) -> Callable[[Callable[[Rewriter, Value], Value | None]], Rule]:
    """Makes a rule that is tried on these classes of primitive, or on maps of these functions."""
    return lambda apply: Rule(roots, apply)


class Rewriter(Builder):
    """A builder that tries its rules on every value, including those that the rules make."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        super().__init__()
        self._rules = rules
        self._fitting: dict[tuple[type, str | None], list[Rule]] = {}
        self._rewritten: dict[Value, Value] = {}
        self._uses: Counter[Value] = Counter()

    def add(self, op: Op, inputs: Sequence[Value], dtype: DType, shape: Sequence[Dim]) -> Value:
        value = super().add(op, inputs, dtype, shape)
        if value not in self._rewritten:
            self._rewritten[value] = value
            self._rewritten[value] = self._apply_rules(value)
        return self._rewritten[value]

    def _apply_rules(self, value: Value) -> Value:
        if (key := (type(value.op), value.fn)) not in self._fitting:
            kinds = {*key[0].__mro__, value.fn}
            self._fitting[key] = [rule for rule in self._rules if not kinds.isdisjoint(rule.roots)]
        for rule in self._fitting[key]:
            if result := rule.apply(self, value):
                assert (result.dtype, result.shape) == (value.dtype, value.shape), rule.apply.__name__
                return result
        return value

    def like(
        self, value: Value, *inputs: Value, dtype: DType | None = None, shape: Sequence[Dim] = ()
    ) -> Value:
        """The primitive of `value` on other inputs."""
        return self.add(value.op, inputs, value.dtype if dtype is None else dtype, shape or value.shape)

    def shared(self, value: Value) -> bool:
        """Whether the graph being rewritten needs `value` in more than one place."""
        return self._uses[value] > 1

    def rebuild(self, old: Value, inputs: list[Value]) -> Value:
        return self.like(old, *inputs)

    def run(self, graph: Graph) -> Graph:
        new: dict[Value, Value] = {}
        roots = Counter(graph.roots)
        for old in graph.values:
            self.origins = old.origins
            inputs = [new[x] for x in old.inputs]
            value = new[old] = self.rebuild(old, inputs)
            value.names |= old.names
            self._uses[value] += len(graph.users[old]) + roots[old] - (value in inputs)
        for old in graph.asides:
            self.origins = old.origins
            new[old] = self.rebuild(old, [new[x] for x in old.inputs])
        result = Graph(
            {name: new[value] for name, value in graph.inputs.items()},
            {name: new[value] for name, value in graph.outputs.items()},
            {check: new[v] for check, v in graph.checks.items() if new[v].number != NO_BAD_INDEX},
            graph.requirements,
            taps={name: new[value] for name, value in graph.taps.items()},
        )
        _adopt_orphans(graph, result, new)
        self.origins = set()  # The last one belongs to a value of the old graph, which may be used again.
        # Values point back at their builder. With that cycle cut, each graph is freed when the next is made.
        for table in filter(lambda held: isinstance(held, dict | set), vars(self).values()):
            table.clear()
        return result


def _adopt_orphans(before: Graph, after: Graph, new: dict[Value, Value]) -> None:
    """An ONNX node whose values were all rewritten away becomes an origin of the value that absorbed it."""
    live = set(after.values)
    working = (x for x in before.values if not (x.static or isinstance(x.op, View) or is_rounding(x)))
    computing = {origin for x in working for origin in x.origins}

    def own(value: Value) -> set[Origin]:
        """What several nodes share, such as a broadcast mask or a widened operand, is not where any computes."""
        is_shared = isinstance(value.op, Broadcast | Reshape) or is_rounding(value)
        return value.origins - computing if is_shared else value.origins

    placed = {origin for value in live if not value.static for origin in own(value)}
    pending: dict[Value, set[Origin]] = {}
    for old in before.values:
        orphans = set() if old.static else own(old) - placed
        for x in old.inputs:
            # The smaller set goes into the larger, or a long chain would take quadratic time.
            fewer, orphans = sorted((orphans, pending.pop(x, set())), key=len)
            orphans |= fewer
        heir = unmoved(new[old])
        # A view that vanished is now part of whatever reads it.
        if heir in live and heir.inputs and not (isinstance(old.op, View) and before.users[old]):
            heir.origins |= orphans
        else:
            pending[old] = orphans


def rewrite(graph: Graph, *rules: Rule) -> Graph:
    return Rewriter(rules).run(graph)
