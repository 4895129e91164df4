"""Cutting a graph into straight runs at its branches, loops and other steps of the flow.

A value is computed as late as possible, by the first run that needs it, so a step cuts only what it depends
on. Views, and values that depend on no input, are never handed from run to run: each makes its own.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tensorkiln.ir import flow
from tensorkiln.ir import primitives as p
from tensorkiln.ir.builder import Builder
from tensorkiln.ir.graph import Graph, Scope, Value, ancestry
from tensorkiln.ir.signature import IndexCheck, Requirement


def _copied(sources: Iterable[Value], roots: Iterable[Value]) -> tuple[dict[str, Value], dict[Value, Value]]:
    """Inputs, named by their positions, for the sources; and a copy of all between those and the roots."""
    g = Builder()
    new = {x: g.add(p.Input(str(n)), [], x.dtype, x.shape) for n, x in enumerate(sources)}
    inputs = {str(n): value for n, value in enumerate(new.values())}
    for old in ancestry(roots, known=new):
        g.origins = old.origins
        new[old] = g.add(old.op, [new[x] for x in old.inputs], old.dtype, old.shape)
        new[old].names |= old.names
    return inputs, new


def part(outputs: Mapping[str, Value], known: Container[Value]) -> tuple[Graph, dict[Value, Value]]:
    """A graph that computes `outputs` from what is `known`, and the value that each of its inputs stands for."""
    read = (x for value in ancestry(outputs.values(), known) for x in value.inputs)
    sources = list(dict.fromkeys(x for x in (*read, *outputs.values()) if x in known))
    inputs, new = _copied(sources, outputs.values())
    return Graph(inputs, {name: new[y] for name, y in outputs.items()}, {}, ()), dict(
        zip(inputs.values(), sources)
    )


@dataclass(eq=False)
class Piece:
    """One straight run. `requirements` are those that are known to hold whenever it runs."""

    requirements: tuple[Requirement, ...]
    checks: dict[IndexCheck, Value]
    inputs: dict[Value, None] = field(default_factory=dict)
    outputs: dict[Value, None] = field(default_factory=dict)
    taps: dict[Value, None] = field(default_factory=dict)

    @property
    def roots(self) -> list[Value]:
        return [*self.checks.values(), *self.outputs]

    def as_graph(self) -> Graph:
        """A graph of its own, whose inputs, outputs and taps are named by their positions."""
        inputs, new = _copied(self.inputs, [*self.roots, *self.taps])
        outputs, taps = (
            {str(n): new[value] for n, value in enumerate(each)} for each in (self.outputs, self.taps)
        )
        checks = {check: new[value] for check, value in self.checks.items()}
        return Graph(inputs, outputs, checks, self.requirements, taps=taps)


class Partition:
    """`body` names tensors by slots, of which the graph's inputs are the first. Its runs number `pieces`.

    The `taps` leave the runs as they are, but for more results. What no run computes is made at the end of its
    body, by a piece of its own. Those come last among the pieces, from `first_aside` on.
    """

    def __init__(self, graph: Graph, taps: Container[str] = ()) -> None:
        self.pieces: list[Piece] = []
        self.tapped: dict[str, Value] = {}
        self._wanted, self._asides, self._loops = taps, list[Piece](), 0
        self._slots = {value: number for number, value in enumerate(graph.inputs.values())}
        self._home: dict[Value, Piece] = {}
        self._varying: set[Value] = set()
        for value in graph.values:
            if isinstance(value.op, p.Input | p.Received) or not self._varying.isdisjoint(value.inputs):
                self._varying.add(value)
        top = self._cut(graph.scope, graph.requirements)
        # What a run must hand on is known only when every later one has been seen.
        self.first_aside, self.pieces = len(self.pieces), self.pieces + self._asides
        for piece in self.pieces:
            piece.taps = {value: None for value in piece.taps if value not in piece.outputs}
        self.body = self._numbered(top)

    def _is_handed_on(self, value: Value) -> bool:
        return value in self._varying and not isinstance(value.op, p.View)

    def _cut(self, scope: flow.Body[Value], known: tuple[Requirement, ...]) -> flow.Body[Value]:
        assert isinstance(scope, Scope)
        steps: list[flow.Step[Value]] = []
        for step in scope.steps:
            if isinstance(step, Requirement | flow.Let):
                known += step.as_requirements if isinstance(step, flow.Let) else (step,)
            captured = (value for body in flow.bodies(step) for value in self._captured(body))
            steps += self._compute(flow.operands(step), captured, {}, known)
            if isinstance(step, flow.If):
                step = replace(
                    step, then=self._cut(step.then, known), otherwise=self._cut(step.otherwise, known)
                )
            elif isinstance(step, flow.Loop):
                self._loops += 1
                step = replace(step, body=self._cut(step.body, known))
                self._loops -= 1
            steps.append(step)
        steps += self._compute(scope.outputs, (), scope.checks, known)
        return flow.Body((*steps, *self._tap(scope, known)), scope.outputs)

    def _is_at_hand(self, value: Value) -> bool:
        return value in self._home or isinstance(value.op, p.Input | p.Received)

    def _tap(self, scope: Scope, known: tuple[Requirement, ...]) -> list[flow.Step[Value]]:
        if not (wanted := {name: value for name, value in scope.tensors.items() if name in self._wanted}):
            return []
        self.tapped |= wanted
        aside = Piece(known, {}, outputs=dict.fromkeys(v for v in wanted.values() if not self._is_at_hand(v)))
        read = (x for value in ancestry(aside.outputs, _Matching(self._is_at_hand)) for x in value.inputs)
        aside.inputs = dict.fromkeys(filter(self._is_at_hand, read))
        for value in (*aside.inputs, *wanted.values()):
            if value in self._home:
                self._home[value].taps[value] = None
        handing = flow.Tap(tuple(wanted), tuple(wanted.values()), self._loops > 0)
        if not aside.outputs:
            return [handing]
        self._asides.append(aside)
        return [flow.Run(-len(self._asides), (), ()), handing]

    def _captured(self, scope: flow.Body[Value]) -> Iterator[Value]:
        """The values from outside that a body reads, which are computed before it starts."""
        assert isinstance(scope, Scope)
        outside = _Matching(lambda value: value.serial < scope.first_serial and self._is_handed_on(value))
        roots = scope.roots()
        inside = ancestry(roots, known=outside)
        return (x for x in (*roots, *(x for value in inside for x in value.inputs)) if x in outside)

    def _compute(
        self,
        wanted: Sequence[Value],
        also: Iterable[Value],
        checks: dict[IndexCheck, Value],
        known: tuple[Requirement, ...],
    ) -> list[flow.Step[Value]]:
        """A run that leaves the `wanted` values in their slots and computes the others, if one is needed."""
        piece = Piece(known, checks)
        earlier = _Matching(self._is_at_hand)
        order = ancestry([*checks.values(), *wanted, *also], known=earlier)
        read = [*checks.values(), *(x for value in order for x in value.inputs)]
        piece.inputs = dict.fromkeys(x for x in read if x in earlier)
        piece.outputs = dict.fromkeys(value for value in wanted if value not in earlier)
        for value in (*piece.inputs, *wanted):
            if value in self._home:
                self._home[value].outputs[value] = None
        self._home |= dict.fromkeys(filter(self._is_handed_on, order), piece)
        if not order and not checks:
            return []
        self.pieces.append(piece)
        return [flow.Run(len(self.pieces) - 1, (), ())]

    def _slot(self, value: Value) -> int:
        return self._slots.setdefault(value, len(self._slots))

    def _all(self, values: Iterable[Value]) -> tuple[int, ...]:
        return tuple(map(self._slot, values))

    def _numbered(self, body: flow.Body[Value]) -> flow.Body[int]:
        return flow.Body(tuple(map(self._numbered_step, body.steps)), self._all(body.outputs))

    def _numbered_step(self, step: flow.Step[Value]) -> flow.Step[int]:
        match step:
            case flow.Run(number):
                number = number if number >= 0 else self.first_aside - number - 1
                piece = self.pieces[number]
                return flow.Run(number, self._all(piece.inputs), self._all([*piece.outputs, *piece.taps]))
            case flow.Tap(names, sources, repeated):
                return flow.Tap(names, self._all(sources), repeated)
            case flow.Read(source, symbols):
                return flow.Read(self._slot(source), symbols)
            case flow.Measure(source, shape, fresh, where):
                return flow.Measure(self._slot(source), shape, fresh, where)
            case flow.Host(function, attributes, inputs, types, results, result_types, where):
                slots = tuple(None if x is None else self._slot(x) for x in inputs)
                return flow.Host(function, attributes, slots, types, self._all(results), result_types, where)
            case flow.If(condition, then, otherwise, results, where):
                return flow.If(
                    condition, self._numbered(then), self._numbered(otherwise), self._all(results), where
                )
            case flow.Loop(trips, conditional, initial, counter, carried, body, stacked, results, where):
                parameters = (self._all(initial), self._slot(counter), self._all(carried))
                return flow.Loop(
                    trips, conditional, *parameters, self._numbered(body), stacked, self._all(results), where
                )
        return step


@dataclass(frozen=True)
class _Matching:
    """The set of the values that pass a test."""

    test: Callable[[Value], bool]

    def __contains__(self, value: object) -> bool:
        return isinstance(value, Value) and self.test(value)
