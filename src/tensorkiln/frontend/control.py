"""If, Loop and Scan. A subgraph arrives as a function from its operands to its results."""

from collections.abc import Callable, Sequence

from tensorkiln.frontend import scopes
from tensorkiln.frontend.context import Context, Lengths, Unsupported
from tensorkiln.frontend.registry import moves
from tensorkiln.frontend.scopes import Operand
from tensorkiln.ir import dims
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import BOOL

Subgraph = Callable[..., list[Operand]]


def tensors(operands: Sequence[Operand]) -> list[Value]:
    values = [operand for operand in operands if isinstance(operand, Value)]
    if len(values) < len(operands):
        raise Unsupported("a tensor of known rank is needed here")
    return values


@moves("If")
def if_of(g: Context, condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Operand]:
    (holds,) = g.sizes(condition)
    return scopes.choose(g, dims.clamp(holds, 0, 1), then_branch, else_branch)


@moves("Loop")
def loop(
    g: Context, most: Value | None = None, go: Value | None = None, *initial: Operand, body: Subgraph
) -> list[Operand]:
    trips, true = g.sizes(most)[0] if most else None, g.fill(True, BOOL)

    def trip(counter: Value, carried: list[Operand]) -> list[Operand]:
        again, *results = body(counter, true, *carried[1:])
        return [g.scalar(tensors([again])[0]), *results]

    if go is None and most is not None:
        # With a trip count and no condition, what the body says of going on is ignored.
        return scopes.repeat(g, trips, initial, lambda counter, carried: body(counter, true, *carried)[1:])
    return scopes.repeat(g, trips, [g.scalar(go) if go else true, *initial], trip, conditional=True)[1:]


@moves("Scan", since=9)
def scan(
    g: Context,
    *operands: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Lengths = None,
    scan_input_directions: Lengths = None,
    scan_output_axes: Lengths = None,
    scan_output_directions: Lengths = None,
) -> list[Value]:
    initial, scanned = operands[:-num_scan_inputs], list(operands[-num_scan_inputs:])

    def each(given: Lengths, count: int) -> Sequence[int]:
        return given or [0] * count

    for number, (axis, backwards) in enumerate(
        zip(each(scan_input_axes, len(scanned)), each(scan_input_directions, len(scanned)), strict=True)
    ):
        x = g.move_axis(scanned[number], g.axis(axis, scanned[number].rank), 0)
        scanned[number] = g.flip(x, 0) if backwards else x
        g.require_equal(x.shape[0], scanned[0].shape[0], "the scanned inputs must have equal lengths")

    def trip(counter: Value, state: list[Operand]) -> list[Operand]:
        return body(*state, *(g.take(x, 0, counter) for x in scanned))

    results = tensors(scopes.repeat(g, scanned[0].shape[0], initial, trip))
    rows = results[len(initial) :]
    placing = zip(
        rows, each(scan_output_axes, len(rows)), each(scan_output_directions, len(rows)), strict=True
    )
    stacked = [
        g.move_axis(g.flip(y, 0) if backwards else y, 0, g.axis(axis, y.rank))
        for y, axis, backwards in placing
    ]
    return results[: len(initial)] + stacked


@moves("Scan", since=8)
def scan_of_batches(
    g: Context,
    lengths: Value | None,
    *operands: Value,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Lengths = None,
) -> list[Operand]:
    if lengths is not None:
        raise Unsupported("sequence_lens is not supported")

    def one_sample(counter: Value, state: list[Operand]) -> list[Value]:
        sample = (g.take(x, 0, counter) for x in operands)
        return scan(g, *sample, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)

    return scopes.repeat(g, operands[0].shape[0], [], one_sample)
