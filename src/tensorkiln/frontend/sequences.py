"""Sequences and optionals. Where lengths and positions are constant they vanish; else the host holds a list."""

from dataclasses import replace

from tensorkiln.errors import Error
from tensorkiln.frontend import scopes
from tensorkiln.frontend.context import Context, element_type
from tensorkiln.frontend.registry import moves
from tensorkiln.frontend.scopes import Form, Held, Listed, Operand, Pattern
from tensorkiln.frontend.shapes import split, squeeze, unsqueeze
from tensorkiln.ir.graph import Value
from tensorkiln.ir.types import BOOL, I64

Items = Listed | Held

#: A split into more parts than this is left to run time.
_LONGEST_LISTED = 1024


def _position(g: Context, sequence: Listed, position: Value | None, inserting: bool = False) -> int | None:
    """Where in a known sequence, if that is known too."""
    count, last = len(sequence.items), len(sequence.items) - (not inserting)
    known = None if position is None else g.known(position)
    if position is not None and (known is None or not position.static):
        return None
    at = last if known is None else int(known.item())
    if not -count <= at <= last:
        raise Error(f"position {at} is out of range for a sequence of {count}")
    return at + count if at < 0 else at


def _item_shape(sequence: Held) -> Pattern:
    if sequence.form.shape is None:
        raise Error("the sequence is empty")
    return sequence.form.shape


@moves("SequenceEmpty")
def empty(g: Context, *, dtype: int = 1) -> Listed:
    return Listed(element_type(dtype), ())


@moves("SequenceConstruct")
def construct(g: Context, *items: Value) -> Listed:
    return Listed(items[0].dtype, items)


@moves("SequenceInsert")
def insert(g: Context, sequence: Items, x: Value, position: Value | None = None) -> Operand:
    if isinstance(sequence, Listed) and (at := _position(g, sequence, position, inserting=True)) is not None:
        return Listed(x.dtype, (*sequence.items[:at], x, *sequence.items[at:]))
    items = scopes.held(g, sequence)
    form = items.form.joined(Form(x.dtype, x.shape, True))
    return scopes.call(g, "insert", [items.handle, x, position], [form])[0]


@moves("SequenceErase")
def erase(g: Context, sequence: Items, position: Value | None = None) -> Operand:
    if isinstance(sequence, Listed) and (at := _position(g, sequence, position)) is not None:
        return replace(sequence, items=sequence.items[:at] + sequence.items[at + 1 :])
    items = scopes.held(g, sequence)
    return scopes.call(g, "erase", [items.handle, position], [items.form])[0]


@moves("SequenceAt")
def item_at(g: Context, sequence: Items, position: Value) -> Operand:
    if isinstance(sequence, Listed) and (at := _position(g, sequence, position)) is not None:
        return sequence.items[at]
    items = scopes.held(g, sequence)
    return scopes.call(g, "at", [items.handle, position], [Form(items.form.dtype, _item_shape(items))])[0]


@moves("SequenceLength")
def length(g: Context, sequence: Items) -> Operand:
    if isinstance(sequence, Listed):
        return g.literal(len(sequence.items))
    return scopes.call(g, "length", [sequence.handle], [Form(I64, ())])[0]


@moves("ConcatFromSequence")
def join(g: Context, sequence: Items, *, axis: int, new_axis: int = 0) -> Operand:
    if isinstance(sequence, Listed):
        parts = [unsqueeze(g, x, [axis]) if new_axis else x for x in sequence.items]
        return g.concat(parts, axis)
    shape = list(_item_shape(sequence))
    axis = g.axis(axis, len(shape) + new_axis)
    shape[axis : axis + 1 - new_axis] = [None]
    return scopes.call(
        g, "join", [sequence.handle], [Form(sequence.form.dtype, tuple(shape))], axis=axis, new_axis=new_axis
    )[0]


@moves("SplitToSequence")
def split_to_sequence(
    g: Context, x: Value, lengths: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> Operand:
    axis, keepdims = g.axis(axis, x.rank), keepdims or lengths is not None
    lengths, size = lengths or g.literal(1), x.shape[axis]
    if lengths.rank and isinstance(lengths.size, int):
        return Listed(x.dtype, tuple(split(g, x, lengths, axis=axis)))
    each = int(lengths.number or 0)
    if each > 0 and isinstance(size, int) and size <= each * _LONGEST_LISTED:
        parts = (g.narrow(x, axis, start, min(each, size - start)) for start in range(0, size, each))
        return Listed(x.dtype, tuple(part if keepdims else squeeze(g, part, [axis]) for part in parts))
    shape = (*x.shape[:axis], *[1 if each == 1 else None] * keepdims, *x.shape[axis + 1 :])
    form = Form(x.dtype, shape, True)
    return scopes.call(g, "split", [x, lengths], [form], axis=axis, keepdims=keepdims)[0]


@moves("Optional")
def optional(g: Context, content: Operand = None, *, type: object = None) -> list[Operand]:
    return [content]


@moves("OptionalHasElement")
def has_element(g: Context, content: Operand = None) -> Value:
    return g.fill(content is not None, BOOL)


@moves("OptionalGetElement")
def get_element(g: Context, content: Operand = None) -> Operand:
    if content is None:
        raise Error("the optional is empty")
    return content
