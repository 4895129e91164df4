"""Building branches, loops and calls to the host, and finding the shapes of what comes out of them."""

from __future__ import annotations

import functools
import json
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tensorkiln.errors import Error
from tensorkiln.frontend.context import Context, Unsupported
from tensorkiln.ir import dims, flow, host
from tensorkiln.ir.dims import Dim
from tensorkiln.ir.graph import Scope, Value
from tensorkiln.ir.primitives import Received
from tensorkiln.ir.signature import TensorSpec
from tensorkiln.ir.types import I64, DType

_MOST_OPTIONS = 3

#: None stands for a size that is known only when the tensor is.
Pattern = tuple[Dim | None, ...]


@dataclass(frozen=True)
class Form:
    """What is known of a tensor, or of the tensors in a sequence. An empty sequence has no `shape`."""

    dtype: DType
    shape: Pattern | None
    is_sequence: bool = False

    @property
    def kind(self) -> int:
        """As the host's `kind` function tells it."""
        return host.SEQUENCE if self.is_sequence else len(self.shape or ())

    def joined(self, other: Form) -> Form:
        """What is known of either of two forms of one kind."""
        if self.dtype != other.dtype:
            raise Error(f"one value would have both the types {self.dtype} and {other.dtype}")
        if self.shape is None or other.shape is None:
            return other if self.shape is None else self
        if len(self.shape) != len(other.shape):
            raise Unsupported("the tensors of a sequence that is built at run time must have one rank")
        return replace(self, shape=tuple(a if a == b else None for a, b in zip(self.shape, other.shape)))


#: What a value may be, by kind: there are several after branches that differ in rank, or that may give an
#: empty optional, which has no form.
Options = dict[int, Form | None]


def _either(a: Options, b: Options) -> Options:
    return a | b | {kind: x.joined(y) for kind, x in a.items() if x and (y := b.get(kind))}


@dataclass(frozen=True)
class Listed:
    """A sequence whose items are known while the model is read. It costs nothing at run time."""

    dtype: DType
    items: tuple[Value, ...]


@dataclass(frozen=True)
class Held:
    """What only the host can look into: a sequence, or a value with several options."""

    handle: Value
    options: Options

    @property
    def form(self) -> Form:
        (form,) = filter(None, self.options.values())
        return form


#: What a name in the model stands for. None is an absent input, or an optional with nothing in it.
Operand = Value | Listed | Held | None
Branch = Callable[[], Sequence[Operand]]


def held(g: Context, operand: Operand) -> Held:
    """The operand as one thing that a step of the flow can pass along."""
    if isinstance(operand, Held):
        return operand
    if isinstance(operand, Value):
        return Held(operand, {operand.rank: Form(operand.dtype, operand.shape)})
    if operand is None:
        empty: Options = {host.NOTHING: None}
        return Held(_call(g, "nothing", [], [empty], {})[0][0], empty)
    forms = (Form(item.dtype, item.shape, True) for item in operand.items)
    return held(
        g,
        call(
            g, "list", operand.items, [functools.reduce(Form.joined, forms, Form(operand.dtype, None, True))]
        )[0],
    )


def _receive(
    g: Context, results: Sequence[Options]
) -> tuple[tuple[Value, ...], list[flow.Step[Value]], list[Operand]]:
    """Values for the results of a step, the steps that learn their sizes, and the results as operands."""
    values: list[Value] = []
    measures: list[flow.Step[Value]] = []
    operands: list[Operand] = []
    for options in results:
        form = next(filter(None, options.values()), None)
        if form is None or form.shape is None or form.is_sequence or len(options) > 1:
            values.append(g.add(Received(next(g.serials), ranked=False), [], form.dtype if form else I64, ()))
            operands.append(Held(values[-1], options) if form else None)
            continue
        fresh = {axis: g.symbol() for axis, size in enumerate(form.shape) if size is None}
        shape = tuple(fresh[axis].dim if size is None else size for axis, size in enumerate(form.shape))
        values.append(g.add(Received(next(g.serials)), [], form.dtype, shape))
        measures.append(flow.Measure(values[-1], shape, tuple(fresh.values()), g.where))
        operands.append(values[-1])
    return tuple(values), measures, operands


def _call(
    g: Context, function: str, inputs: Sequence[Value | None], results: Sequence[Options], attributes: object
) -> tuple[tuple[Value, ...], list[Operand]]:
    values, measures, operands = _receive(g, results)
    types = tuple(x.dtype if x else None for x in inputs)
    step = flow.Host(
        function,
        json.dumps(attributes),
        tuple(inputs),
        types,
        values,
        tuple(y.dtype for y in values),
        g.where,
    )
    g.steps += [step, *measures]
    return values, operands


def call(
    g: Context, function: str, inputs: Sequence[Value | None], forms: Sequence[Form], **attributes: object
) -> list[Operand]:
    """A function of `ir.host`, with results of these forms."""
    return _call(g, function, inputs, [{form.kind: form} for form in forms], attributes)[1]


def call_for_tensors(
    g: Context, function: str, inputs: Sequence[Value | None], forms: Sequence[Form], **attributes: object
) -> list[Value]:
    return [result for result in call(g, function, inputs, forms, **attributes) if isinstance(result, Value)]


@contextmanager
def _nested(g: Context) -> Iterator[None]:
    """Nothing that is made inside is shared with what is made later outside."""
    saved = dict(vars(g))
    g.steps, g.checks, g.tensors, g.visible, g.depth = [], {}, {}, set(g.visible), g.depth + 1
    g.requirements, g._made, g._read = (
        ChainMap({}, g.requirements),
        ChainMap({}, g._made),
        ChainMap({}, g._read),
    )
    try:
        yield
    finally:
        vars(g).update(saved)


def _body(g: Context, build: Branch) -> tuple[Scope, list[Options]]:
    """A scope, and its results as they look from outside."""
    with _nested(g):
        first, origins = next(g.serials), g.origins
        results = list(build())
        g.origins = origins
        outputs = [held(g, result) for result in results]
        scope = Scope(tuple(g.steps), tuple(x.handle for x in outputs), g.checks, first, g.tensors)

    def from_outside(form: Form) -> Form:
        sizes = (
            d if d is not None and g.visible.issuperset(dims.symbols_in([d])) else None
            for d in form.shape or ()
        )
        return form if form.shape is None else replace(form, shape=tuple(sizes))

    return scope, [{kind: form and from_outside(form) for kind, form in x.options.items()} for x in outputs]


def choose(g: Context, condition: Dim, then: Branch, otherwise: Branch) -> list[Operand]:
    """`condition` is 1 or 0."""
    if isinstance(condition, int):
        return list((then if condition else otherwise)())
    built = []
    for branch, other, avoided in ((then, otherwise, condition), (otherwise, then, 1 - condition)):
        try:
            built.append(_body(g, branch))
        except Unsupported:
            raise
        except Error as error:
            # Exporters write branches that only make sense for some shapes. Taking one is an error at run time.
            g.require(-avoided, f"the branch that these inputs choose cannot run: {error}")
            return list(other())
    (then_scope, then_results), (else_scope, else_results) = built
    results, measures, operands = _receive(
        g, [_either(*pair) for pair in zip(then_results, else_results, strict=True)]
    )
    g.steps += [flow.If(condition, then_scope, else_scope, results, g.where), *measures]
    return operands


def for_each_option(g: Context, value: Held, rest: Callable[[Operand], Sequence[Operand]]) -> list[Operand]:
    """Builds `rest` once for each thing that `value` may be, in branches, since a kernel needs its ranks."""
    (kind,) = g.sizes(call_for_tensors(g, "kind", [value.handle], [Form(I64, ())])[0])

    def among(kinds: Sequence[int]) -> list[Operand]:
        form = value.options[kinds[0]]
        condition = dims.equal(kind, kinds[0]) if kinds[1:] else 1
        return choose(
            g,
            condition,
            lambda: rest(call(g, "pass", [value.handle], [form])[0] if form else None),
            lambda: among(kinds[1:]),
        )

    return among(list(value.options))


def repeat(
    g: Context,
    trips: Dim | None,
    initial: Sequence[Operand],
    body: Callable[[Value, list[Operand]], Sequence[Operand]],
    conditional: bool = False,
) -> list[Operand]:
    """See `flow.Loop`. The body is built again until every carried size that changes is a symbol."""
    starts = [held(g, operand) for operand in initial]
    carried = [start.options for start in starts]
    parameters: list[Value] = []

    def build() -> Sequence[Operand]:
        counter = g.add(Received(next(g.serials)), [], I64, ())
        values, measures, operands = _receive(g, carried)
        g.steps += [step for step in measures if isinstance(step, flow.Measure) and step.fresh]
        parameters[:] = [counter, *values]
        return body(counter, operands)

    while True:
        scope, results = _body(g, build)
        if (joined := list(map(_either, carried, results))) == carried:
            break
        if max(map(len, joined)) > _MOST_OPTIONS:
            raise Unsupported("the rank of a value that the loop carries keeps changing")
        carried = joined
    rows = [
        form
        for options in results[len(carried) :]
        for form in options.values()
        if form and not form.is_sequence
    ]
    if len(carried) + len(rows) != len(results):
        raise Unsupported("the scan outputs of a loop must be tensors of known rank")
    count = None if conditional or trips is None else dims.maximum(trips, 0)
    stacks: list[Options] = [{row.kind + 1: Form(row.dtype, (count, *(row.shape or ())))} for row in rows]
    outputs, measures, operands = _receive(g, carried + stacks)
    empty = tuple(
        TensorSpec("", row.dtype, tuple(0 if d is None else d for d in row.shape or ())) for row in rows
    )
    handles = tuple(start.handle for start in starts)
    step = flow.Loop(
        trips, conditional, handles, parameters[0], tuple(parameters[1:]), scope, empty, outputs, g.where
    )
    g.steps += [step, *measures]
    return operands
