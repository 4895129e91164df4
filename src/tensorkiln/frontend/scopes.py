"""Building branches, loops and calls to the host, and finding the shapes of what comes out of them."""

from __future__ import annotations

import json
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tensorkiln.errors import Error
from tensorkiln.frontend.context import Context, Unsupported
from tensorkiln.ir import dims, flow
from tensorkiln.ir.dims import Dim
from tensorkiln.ir.graph import Scope, Value
from tensorkiln.ir.primitives import Received
from tensorkiln.ir.signature import TensorSpec
from tensorkiln.ir.types import I64, DType

#: None stands for a size that is known only when the tensor is.
Pattern = tuple[Dim | None, ...]


@dataclass(frozen=True)
class Form:
    """What is known of a tensor, or of the tensors in a sequence.

    `shape` is None for a tensor whose rank depends on a branch, and for a sequence that is still empty.
    """

    dtype: DType
    shape: Pattern | None
    is_sequence: bool = False

    def joined(self, other: Form) -> Form | None:
        """What is known of either; None if not even the rank is."""
        if (self.dtype, self.is_sequence) != (other.dtype, other.is_sequence):
            return None
        if self.shape is None or other.shape is None:
            return (other if self.shape is None else self) if self.is_sequence else None
        if len(self.shape) != len(other.shape):
            return None
        return replace(self, shape=tuple(a if a == b else None for a, b in zip(self.shape, other.shape)))


@dataclass(frozen=True)
class Listed:
    """A sequence whose items are known while the model is read. It costs nothing at run time."""

    dtype: DType
    items: tuple[Value, ...]


@dataclass(frozen=True)
class Held:
    """A sequence that the host holds, or a tensor of unknown rank, which can only be an output."""

    handle: Value
    form: Form


#: What a name in the model stands for. None is an absent input, or an optional with nothing in it.
Operand = Value | Listed | Held | None
Branch = Callable[[], Sequence[Operand]]


class Diverging(Exception):
    """The branches of an If give results that later nodes cannot treat alike."""

    def __init__(self, condition: Dim, then: Branch, otherwise: Branch) -> None:
        self.condition, self.branches = condition, (then, otherwise)


def held(g: Context, operand: Value | Listed | Held) -> Held:
    """The operand as one thing that a step of the flow can pass along."""
    if not isinstance(operand, Listed):
        return operand if isinstance(operand, Held) else Held(operand, Form(operand.dtype, operand.shape))
    form: Form | None = Form(operand.dtype, None, True)
    for item in operand.items:
        form = form and form.joined(Form(item.dtype, item.shape, True))
    if form is None:
        raise Unsupported("the tensors of a sequence that is built at run time must have one rank")
    (sequence,) = call(g, "list", operand.items, [form])
    assert isinstance(sequence, Held)
    return sequence


def _receive(
    g: Context, forms: Sequence[Form]
) -> tuple[tuple[Value, ...], list[flow.Step[Value]], list[Operand]]:
    """Values for the results of a step, the steps that learn their sizes, and the results as operands."""
    values: list[Value] = []
    measures: list[flow.Step[Value]] = []
    operands: list[Operand] = []
    for form in forms:
        if form.is_sequence or form.shape is None:
            values.append(g.add(Received(next(g.serials), ranked=False), [], form.dtype, ()))
            operands.append(Held(values[-1], form))
            continue
        fresh = {axis: g.symbol() for axis, size in enumerate(form.shape) if size is None}
        shape = tuple(fresh[axis].dim if size is None else size for axis, size in enumerate(form.shape))
        values.append(g.add(Received(next(g.serials)), [], form.dtype, shape))
        measures.append(flow.Measure(values[-1], shape, tuple(fresh.values()), g.where))
        operands.append(values[-1])
    return tuple(values), measures, operands


def call(
    g: Context, function: str, inputs: Sequence[Value | None], forms: Sequence[Form], **attributes: object
) -> list[Operand]:
    """A function of `ir.host`, with results of these forms."""
    results, measures, operands = _receive(g, forms)
    types = tuple(x.dtype if x else None for x in inputs)
    result_types = tuple(form.dtype for form in forms)
    step = flow.Host(function, json.dumps(attributes), tuple(inputs), types, results, result_types, g.where)
    g.steps += [step, *measures]
    return operands


def call_for_tensors(
    g: Context, function: str, inputs: Sequence[Value | None], forms: Sequence[Form], **attributes: object
) -> list[Value]:
    return [result for result in call(g, function, inputs, forms, **attributes) if isinstance(result, Value)]


@contextmanager
def _nested(g: Context) -> Iterator[None]:
    """Nothing that is made inside is shared with what is made later outside."""
    saved = dict(vars(g))
    g.steps, g.checks, g.visible, g.depth = [], {}, set(g.visible), g.depth + 1
    g.requirements, g._made, g._read = (
        ChainMap({}, g.requirements),
        ChainMap({}, g._made),
        ChainMap({}, g._read),
    )
    try:
        yield
    finally:
        vars(g).update(saved)


def _body(g: Context, build: Branch) -> tuple[Scope, list[Form | None]]:
    """A scope, and its results as they look from outside. An empty optional has no form and no output."""
    with _nested(g):
        first, origins = next(g.serials), g.origins
        results = list(build())
        g.origins = origins
        outputs = [None if result is None else held(g, result) for result in results]
        scope = Scope(tuple(g.steps), tuple(x.handle for x in outputs if x), g.checks, first)

    def from_outside(form: Form) -> Form:
        sizes = (
            d if d is not None and g.visible.issuperset(dims.symbols_in([d])) else None
            for d in form.shape or ()
        )
        return form if form.shape is None else replace(form, shape=tuple(sizes))

    return scope, [x and from_outside(x.form) for x in outputs]


def choose(
    g: Context, condition: Dim, then: Branch, otherwise: Branch, *, is_last: bool = False
) -> list[Operand]:
    """Raises `Diverging` if the results differ in rank, unless they are the last thing in their graph."""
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
    (then_scope, then_forms), (else_scope, else_forms) = built
    forms: list[Form] = []
    for a, b in zip(then_forms, else_forms, strict=True):
        if a and b and (joined := a.joined(b)):
            forms.append(joined)
        elif (a or b) and not is_last:
            raise Diverging(condition, then, otherwise)
        elif a and b and a.dtype == b.dtype and not a.is_sequence and not b.is_sequence:
            forms.append(Form(a.dtype, None))
        elif a or b:
            raise Unsupported("the branches give outputs of different types")
    results, measures, operands = _receive(g, forms)
    g.steps += [flow.If(condition, then_scope, else_scope, results, g.where), *measures]
    return [operands.pop(0) if form else None for form in then_forms]


def repeat(
    g: Context,
    trips: Dim | None,
    initial: Sequence[Operand],
    body: Callable[[Value, list[Operand]], Sequence[Operand]],
    conditional: bool = False,
) -> list[Operand]:
    """See `flow.Loop`. The body is built again until every carried size that changes is a symbol."""
    starts = [held(g, operand) for operand in initial if operand is not None]
    if len(starts) < len(initial):
        raise Unsupported("a loop cannot carry an optional that starts empty")
    forms, parameters = [start.form for start in starts], []

    def build() -> Sequence[Operand]:
        counter = g.add(Received(next(g.serials)), [], I64, ())
        carried, measures, operands = _receive(g, forms)
        g.steps += [step for step in measures if isinstance(step, flow.Measure) and step.fresh]
        parameters[:] = [counter, *carried]
        return body(counter, operands)

    while True:
        scope, results = _body(g, build)
        joined = [after for form, result in zip(forms, results) if result and (after := form.joined(result))]
        if len(joined) < len(forms):
            raise Unsupported("a value that a loop carries must keep its type and rank")
        if joined == forms:
            break
        forms = joined
    rows = [
        form for form in results[len(forms) :] if form and form.shape is not None and not form.is_sequence
    ]
    if len(forms) + len(rows) < len(results):
        raise Unsupported("the scan outputs of a loop must be tensors of known rank")
    count = None if conditional or trips is None else dims.maximum(trips, 0)
    outputs, measures, operands = _receive(
        g, [*forms, *(Form(row.dtype, (count, *(row.shape or ()))) for row in rows)]
    )
    empty = tuple(
        TensorSpec("", row.dtype, tuple(0 if d is None else d for d in row.shape or ())) for row in rows
    )
    handles = tuple(start.handle for start in starts)
    step = flow.Loop(
        trips, conditional, handles, parameters[0], tuple(parameters[1:]), scope, empty, outputs, g.where
    )
    g.steps += [step, *measures]
    return operands
