"""Lower precision, as explicit casts and quantisation.

The operands of products are narrowed. They accumulate in 32 bits, and every map, sum, norm and softmax stays in
FP32. A tensor that has been narrowed for a product must fit the range anyway, so its other users read the narrow
copy too, and it is stored once. A product's result may also wait for the next kernel in a narrow type. The residual
stream of a pre-norm transformer, which only sums and norms read, is never narrowed.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace

from tensorkiln.ir import primitives as p
from tensorkiln.ir.graph import Graph, Value, groups_of, is_by_channel, is_parameter, nodes_of
from tensorkiln.ir.types import F32, I32, LARGEST_FP16, PRECISIONS
from tensorkiln.passes import forms
from tensorkiln.passes.forms import Form, Rounded, Scaled
from tensorkiln.passes.rewriter import Rewriter, rewrites
from tensorkiln.passes.simplify import RULES

Interval = tuple[float, float]

#: Ends the reason for the product of a layer's outlier channels.
OUTLIERS = "; these are its outlier channels"


@dataclass(frozen=True)
class Choice:
    """How one product is computed.

    With `rescaled`, FP16 weights get a scale for each output channel, as 8-bit ones always do. `means` are
    those of the input channels, by which the bias makes up for the rounding of the weights. `shared` is the
    form in which others may read the first operand, if not `form`. An element beyond `limit` is an error.
    `spilled` is the form for its result, if that has to wait in memory for a norm or a later product.
    With `guarded`, the recipes refuse weights that do not fit.
    """

    form: Form
    why: str
    rescaled: bool = False
    means: tuple[float, ...] = ()
    shared: Form | None = None
    limit: float = math.inf
    scheme: str = ""
    spilled: Form | None = None
    guarded: bool = False


@rewrites("add")
def join_shifts(g: Rewriter, value: Value) -> Value | None:
    """fma(x, s, b) + c = fma(x, s, b + c), for constant b and c."""
    for y, shift in (value.inputs, value.inputs[::-1]):
        is_free = y.fn == "fma" and not g.shared(y) and is_parameter(y.inputs[2])
        if is_free and is_by_channel(shift):
            return g.like(y, *y.inputs[:2], y.inputs[2] + shift)
    return None


def _product(
    g: Rewriter, old: Value, choice: Choice, inputs: list[Value], read: Callable[[int], Value]
) -> Value:
    """`read` gives an operand in the choice's form."""
    assert isinstance(old.op, p.Product)
    form, groups, w = choice.form, groups_of(old), inputs[1]
    guarded = nodes_of(old)[0] * choice.guarded
    op = replace(old.op, why=choice.why, tf32=form.precision == "tf32")

    def by_output(x: Value) -> Value:
        return g.reshape(x, old.shape[-1:])

    if isinstance(form, Rounded):
        if not choice.rescaled:
            return g.add(op, [*map(read, range(len(inputs[:3]))), *inputs[3:]], F32, old.shape)
        codes, scales = forms.scaled_weights(g, w, groups, form.precision, guarded)
        return g.add(op, [read(0), codes], F32, old.shape) * by_output(scales)

    codes, scales, shift = forms.quantised_weights(g, w, groups, form, choice.means or (0.0,), guarded)
    x, rows = form.encode_rows(g, inputs[0]) if form.per_row else (form.centred(g, read(0)), None)
    y = g.add(op, [x, codes.cast(x.dtype)], I32 if x.dtype == I32 else F32, old.shape).cast(F32)
    y = y if rows is None else y * rows
    y = y.apply("fma", by_output(scales), by_output(shift)) if choice.means else y * by_output(scales)
    if not form.outliers:
        return y
    channels = forms.table(g, form.outliers, I32)
    operands = [g.take(inputs[0], old.rank - 1, channels), g.take(w, 0, channels)]
    return g.add(replace(op, why=f"{choice.why}{OUTLIERS}"), operands, F32, old.shape) + y


def _between_kernels(
    graph: Graph, product: Value, latest: Mapping[Value, int], narrowed: Container[Value]
) -> Value | None:
    """The product with all that is added to it at once, if one later kernel reads that.

    `latest` is the position of the last product that each value depends on. A term that is not `narrowed`
    already, such as a residual stream, may be of any size.
    """
    value = product
    while len(users := graph.users[value]) == 1:
        if isinstance(users[0].op, p.Norm) or (users[0].fn == "add" and latest[users[0]] > latest[product]):
            return value
        if users[0].fn != "add" or not all(
            x is value or is_parameter(x) or x in narrowed for x in users[0].inputs
        ):
            break
        value = users[0]
    return None


def _is_split(graph: Graph, value: Value) -> bool:
    return len(graph.users[value]) > 1 and all(isinstance(user.op, p.Slice) for user in graph.users[value])


class _Narrower(Rewriter):
    def __init__(
        self,
        graph: Graph,
        choices: Mapping[Value, Choice],
        bounds: Callable[[Value], Interval],
        wide: Container[str],
    ) -> None:
        super().__init__([*RULES, join_shifts])
        self._choices, self._bounds, self._wide_nodes = choices, bounds, wide
        # For each value and form: the product that wants it, and whether others may read that copy.
        self._wanted: dict[Value, dict[Form, tuple[Value, bool]]] = defaultdict(dict)
        latest: dict[Value, int] = {}
        for position, value in enumerate(graph.values):
            latest[value] = (
                position if value in choices else max((latest[x] for x in value.inputs), default=-1)
            )
        for product, choice in choices.items():
            is_scaled = isinstance(choice.form, Scaled)
            for x in product.inputs[: 1 if is_scaled or choice.rescaled else 3]:
                if not getattr(choice.form, "per_row", False):
                    self._want(x, choice.form, product, choice.shared is None)
                if choice.shared:
                    self._want(x, choice.shared, product, True)
        for output in (y for y in graph.roots if y.dtype == F32):
            self._want(output, Rounded("fp32"), output, True)
        self._passed_on: dict[tuple[Value, Form], Sequence[Form]] = {}
        for value in reversed(graph.values):
            for form, (product, whole) in self._wanted.get(value, {}).items():
                earlier: Sequence[Form] | None = form.through(value)
                if earlier and not self._hides_overflow(graph, value, form):
                    self._passed_on[value, form] = earlier
                    # The copy serves every user only if all of the tensor is narrowed, not just a part.
                    is_part = isinstance(value.op, p.Slice | p.Pool) and not _is_split(graph, value.inputs[0])
                    for x, its_form in zip(value.inputs, earlier):
                        self._want(x, its_form, product, whole and not is_part)
        for product, choice in choices.items():
            if choice.spilled and (result := _between_kernels(graph, product, latest, self._wanted)):
                self._want(result, choice.spilled, product, True)
        self._narrow: dict[tuple[Value, Form], Value] = {}
        self._wide: dict[Value, Value] = {}

    def _want(self, x: Value, form: Form, product: Value, whole: bool) -> None:
        self._wanted[x][form] = product, whole or self._wanted[x].get(form, (product, False))[1]

    def _hides_overflow(self, graph: Graph, value: Value, form: Form) -> bool:
        """Whether `value` drops elements that may not fit FP16, and that no product needs."""
        if form.precision != "fp16" or not isinstance(value.op, p.Slice | p.Pool):
            return False
        low, high = self._bounds(source := value.inputs[0])
        if isinstance(value.op, p.Pool):
            return low < -LARGEST_FP16
        is_all_needed = _is_split(graph, source) or form in self._wanted.get(source, {})
        return max(-low, high) > LARGEST_FP16 and not is_all_needed

    def _watched(self, old: Value, x: Value, form: Form, product: Value) -> Value:
        if form.precision == "fp32" or (old.static and not self._choices[product].guarded):
            return x
        node, limit = nodes_of(product)[0], self._choices[product].limit
        if isinstance(form, Scaled) and limit < math.inf:
            problem = f"is NaN or beyond {limit:.3g}, far outside what it was calibrated on"
            advice = "Check how the inputs are prepared, or calibrate on inputs like these."
        elif form.precision == "fp16" and max(map(abs, self._bounds(old))) > LARGEST_FP16:
            limit, problem = LARGEST_FP16, f"is beyond {LARGEST_FP16:,.0f}, and overflows FP16"
            advice = "Build with inputs like these as sample data, or keep that node in fp32 with --layer-precisions."
        else:
            return x
        watch = p.Watch(limit, isinstance(form, Scaled), f"a tensor at node '{node}' {problem}\n{advice}")
        return self.add(watch, [x], x.dtype, x.shape)

    def rebuild(self, old: Value, inputs: list[Value]) -> Value:
        if choice := self._choices.get(old):
            inputs[:3] = [self._wide[x] for x in old.inputs[:3]]
            value = _product(self, old, choice, inputs, lambda n: self._narrow[old.inputs[n], choice.form])
        elif any(origin.name in self._wide_nodes for origin in old.origins):
            value = self.like(old, *(self._wide[x] for x in old.inputs))
        else:
            value = self.like(old, *inputs)
        self._wide[old], wanted = value, self._wanted.get(old, {})
        for form, (product, _) in wanted.items():
            if earlier := self._passed_on.get((old, form)):
                parts = [self._narrow[pair] for pair in zip(old.inputs, earlier)]
                self._narrow[old, form] = self.like(old, *parts, dtype=parts[0].dtype)
            else:
                self._narrow[old, form] = form.encode(self, self._watched(old, value, form, product))
        shared = [form for form, (_, whole) in wanted.items() if whole]
        # Rounding a slice that is no tensor of the model would be an error that no tap could show.
        if not shared or not old.inputs or old.static or (isinstance(old.op, p.Slice) and not old.names):
            return value
        best = max(shared, key=lambda form: PRECISIONS.index(form.precision))
        return best.decode(self, self._narrow[old, best])


def narrow(
    graph: Graph,
    choices: Mapping[Value, Choice],
    bounds: Callable[[Value], Interval],
    wide: Container[str] = (),
) -> Graph:
    """FP16 operands are watched unless their `bounds` fit. The nodes in `wide` read no narrow copies."""
    return _Narrower(graph, choices, bounds, wide).run(graph) if choices else graph


class _Switcher(Rewriter):
    def __init__(
        self, options: Mapping[Value, tuple[int, Sequence[Choice]]], switches: p.Input, count: int
    ) -> None:
        super().__init__(RULES)
        self._options, self.switches = options, self.add(switches, [], I32, [count])

    def rebuild(self, old: Value, inputs: list[Value]) -> Value:
        if old not in self._options:
            return self.like(old, *inputs)
        number, choices = self._options[old]
        # Read through a table, so that equal layers still share their kernels.
        level = self.take(self.switches, 0, forms.table(self, number, I32))

        def computed(option: int, choice: Choice) -> Value:
            tagged = replace(choice, why=f"{number}:{option}")
            y = _product(self, old, tagged, inputs, lambda n: choice.form.encode(self, inputs[n]))
            return self.reshape(y, (1, *y.shape))

        results = self.concat([computed(*pair) for pair in enumerate(choices)], 0)
        return self.take(results, 0, self.reshape(level, ()))


def switchable(graph: Graph, options: Mapping[Value, tuple[int, Sequence[Choice]]], count: int) -> Graph:
    """A graph with one more input, of `count` switches. Each product is there in all of its ways, and the
    switch with its number picks one. So any mix of precisions can be tried with no compiling."""
    switcher = _Switcher(options, p.Input("switches"), count)
    result = switcher.run(graph)
    return replace(result, inputs=result.inputs | {"switches": switcher.switches})


def switch_of(why: str) -> tuple[int, int] | None:
    """The switch, and its setting, that a kernel of a switchable graph with this reason is for."""
    number, _, option = why.removesuffix(OUTLIERS).partition(":")
    return (int(number), int(option)) if number.isdecimal() else None
