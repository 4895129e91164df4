"""RNN, GRU and LSTM: one product for the inputs of all steps, then a loop over the recurrent part."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tensorkiln.frontend import elementwise, scopes
from tensorkiln.frontend.context import Context, choice
from tensorkiln.frontend.control import tensors
from tensorkiln.frontend.registry import lowers
from tensorkiln.frontend.scopes import Operand
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import I64

Activation = Callable[[Value], Value]
#: From the direction's number, its activations, one step's projected input and the state, to the next state.
Cell = Callable[[int, Sequence[Activation], Value, Sequence[Value]], list[Value]]

#: Each with the defaults of the parameters that it takes: alpha, then beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (elementwise.relu, ()),
    "tanh": (lambda g, x: x.apply("tanh"), ()),
    "sigmoid": (lambda g, x: x.apply("sigmoid"), ()),
    "softsign": (lambda g, x: x / (abs(x) + 1), ()),
    "softplus": (elementwise.softplus, ()),
    "affine": (lambda g, x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda g, x, alpha, beta: (x * beta).apply("tanh") * alpha, (1.0, 1.0)),
    "hardsigmoid": (
        lambda g, x, alpha, beta: elementwise.hard_sigmoid(g, x, alpha=alpha, beta=beta),
        (0.2, 0.5),
    ),
    "leakyrelu": (lambda g, x, alpha: elementwise.leaky_relu(g, x, alpha=alpha), (0.01,)),
    "thresholdedrelu": (lambda g, x, alpha: (x > alpha).select(x, 0), (1.0,)),
    "elu": (lambda g, x, alpha: elementwise.elu(g, x, alpha=alpha), (1.0,)),
}


def _activation(g: Context, name: str, given: Sequence[Iterator[float]], clip: float | None) -> Activation:
    function, defaults = _ACTIVATIONS[choice("activation", name.lower(), _ACTIVATIONS)]
    parameters = [next(values, default) for values, default in zip(given, defaults)]
    return lambda x: function(g, x if clip is None else elementwise.clip(g, x, -clip, clip), *parameters)


def _pick(g: Context, x: Value, direction: int) -> Value:
    return g.reshape(g.narrow(x, 0, direction, 1), x.shape[1:])


def _gates(g: Context, x: Value, count: int) -> list[Value]:
    size = x.shape[-1] // count
    return [g.narrow(x, x.rank - 1, number * size, size) for number in range(count)]


def _times(g: Context, x: Value, weights: Value) -> Value:
    return g.matmul(x, g.transpose(weights, (1, 0)))


def _recur(
    g: Context,
    cell: Cell,
    usual: Sequence[str],
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    initial: Sequence[Value | None],
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Value]:
    """`bias` is what is added to the projected inputs. Returns all hidden states, then the last state."""
    orders = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    backwards, hidden = orders[choice("direction", direction, orders)], r.shape[-1]
    g.require_equal(hidden, hidden_size or hidden, "hidden_size must match the weights")
    g.require_equal(w.shape[0], len(backwards), "the weights must have one entry for each direction")
    if layout:
        x, initial = g.move_axis(x, 1, 0), [state and g.move_axis(state, 1, 0) for state in initial]
    steps, batch, _ = x.shape
    parameters = (iter(activation_alpha), iter(activation_beta))
    names = activations or [*usual] * len(backwards)
    functions = [_activation(g, name, parameters, clip) for name in names]
    limit = lengths and g.reshape(lengths.cast(I64), (batch, 1))

    def one_way(number: int, reverse: bool) -> list[Value]:
        projected = _times(g, x, _pick(g, w, number))
        projected = projected if bias is None else projected + _pick(g, bias, number)

        def trip(counter: Value, carried: list[Operand]) -> list[Value]:
            time, state = g.literal(steps - 1) - counter if reverse else counter, tensors(carried)
            new = cell(number, functions[number * len(usual) :], g.take(projected, 0, time), state)
            if limit is None:
                return [*new, new[0]]
            # A sequence that has ended, or backwards has not begun, keeps its state and gives zeros.
            return [
                *((time < limit).select(a, b) for a, b in zip(new, state)),
                (time < limit).select(new[0], 0),
            ]

        starts = [
            g.broadcast(_pick(g, s, number) if s else g.fill(0, x.dtype), (batch, hidden)) for s in initial
        ]
        *last, history = tensors(scopes.repeat(g, steps, starts, trip))
        last = [state if limit is None else (limit > 0).select(state, 0) for state in last]
        history = g.reshape(g.flip(history, 0) if reverse else history, (steps, 1, batch, hidden))
        return [history, *(g.reshape(state, (1, batch, hidden)) for state in last)]

    joined = [g.concat(parts, parts[0].rank - 3) for parts in zip(*map(one_way, range(2), backwards))]
    return [g.move_axis(y, y.rank - 2, 0) for y in joined] if layout else joined


def _summed(g: Context, bias: Value | None) -> Value | None:
    """The biases of the input and of the recurrence lie side by side."""
    return bias and Value.__add__(*_gates(g, bias, 2))


@lowers("RNN")
def rnn(
    g: Context,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    **options: Any,
) -> list[Value]:
    def cell(number: int, functions: Sequence[Activation], row: Value, state: Sequence[Value]) -> list[Value]:
        return [functions[0](row + _times(g, state[0], _pick(g, r, number)))]

    return _recur(g, cell, ["Tanh"], x, w, r, _summed(g, b), lengths, [h], **options)


@lowers("GRU")
def gru(
    g: Context,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    linear_before_reset: int = 0,
    **options: Any,
) -> list[Value]:
    hidden = r.shape[-1]
    input_bias, recurrent_bias = _gates(g, b or g.fill(0, x.dtype, (r.shape[0], 6 * hidden)), 2)

    def cell(number: int, functions: Sequence[Activation], row: Value, state: Sequence[Value]) -> list[Value]:
        (before,), weights, bias = state, _pick(g, r, number), _pick(g, recurrent_bias, number)
        # Otherwise the third gate must wait for the reset gate.
        count = 3 if linear_before_reset else 2
        recalled = _times(g, before, g.narrow(weights, 0, 0, count * hidden)) + g.narrow(
            bias, 0, 0, count * hidden
        )
        from_input, from_state = _gates(g, row, 3), _gates(g, recalled, count)
        update, reset = (functions[0](from_input[i] + from_state[i]) for i in range(2))
        if linear_before_reset:
            memory = reset * from_state[2]
        else:
            memory = (
                _times(g, reset * before, g.narrow(weights, 0, 2 * hidden, hidden)) + _gates(g, bias, 3)[2]
            )
        return [(1 - update) * functions[1](from_input[2] + memory) + update * before]

    return _recur(g, cell, ["Sigmoid", "Tanh"], x, w, r, input_bias, lengths, [h], **options)


@lowers("LSTM")
def lstm(
    g: Context,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: int = 0,
    clip: float | None = None,
    **options: Any,
) -> list[Value]:
    def cell(number: int, functions: Sequence[Activation], row: Value, state: Sequence[Value]) -> list[Value]:
        hidden, memory = state
        sums = _gates(g, row + _times(g, hidden, _pick(g, r, number)), 4)

        def bounded(total: Value) -> Value:
            return total if clip is None else elementwise.clip(g, total, -clip, clip)

        def gate(which: int, seen: Value) -> Value:
            peeped = peepholes and _gates(g, _pick(g, peepholes, number), 3)[which] * seen
            return functions[0](bounded(sums[which] + peeped if peeped else sums[which]))

        admit = gate(0, memory)
        memory = (1 - admit if input_forget else gate(2, memory)) * memory + admit * functions[1](
            bounded(sums[3])
        )
        # The clip is for the gates, and not for the cell on its way out.
        return [gate(1, memory) * functions[2](memory), memory]

    return _recur(g, cell, ["Sigmoid", "Tanh", "Tanh"], x, w, r, _summed(g, b), lengths, [h, c], **options)
