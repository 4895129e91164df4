"""Local identities that bring a graph into a canonical form. Every other pass runs with them."""

from tensorkiln.ir import dims, folding
from tensorkiln.ir import primitives as p
from tensorkiln.ir.builder import replaced
from tensorkiln.ir.graph import Value, unbroadcast
from tensorkiln.ir.narrow import BF16
from tensorkiln.ir.types import BOOL, F16, F32, F64, I32, I64, identity_of
from tensorkiln.passes.rewriter import Rewriter, rewrites


@rewrites(p.Reshape, p.Broadcast, p.Transpose)
def merge_views(g: Rewriter, view: Value) -> Value | None:
    """Two reshapes, two broadcasts or two transposes are one."""
    inner = view.inputs[0]
    if isinstance(view.op, p.Transpose) and isinstance(inner.op, p.Transpose):
        return g.transpose(inner.inputs[0], [inner.op.perm[axis] for axis in view.op.perm])
    return g.like(view, *inner.inputs) if view.op == inner.op else None


@rewrites(p.Transpose)
def transpose_before_repeating(g: Rewriter, view: Value) -> Value | None:
    """transpose(broadcast(x)) = broadcast(transpose(x))"""
    assert isinstance(view.op, p.Transpose)
    inner = view.inputs[0]
    if not isinstance(inner.op, p.Broadcast):
        return None
    return g.like(inner, g.transpose(inner.inputs[0], view.op.perm), shape=view.shape)


@rewrites(p.Slice)
def slice_one_part(g: Rewriter, view: Value) -> Value | None:
    """A slice of a concatenation that lies within one part is a slice of that part."""
    assert isinstance(view.op, p.Slice)
    whole = view.inputs[0]
    if not isinstance(whole.op, p.Concat) or view.op.steps[axis := whole.op.axis] != 1:
        return None
    start = view.op.starts[axis]
    for part in whole.inputs:
        if dims.at_most(0, start) and dims.at_most(start + view.shape[axis], part.shape[axis]):
            return g.slice(part, replaced(view.op.starts, axis, start), view.shape, view.op.steps)
        start -= part.shape[axis]
    return None


@rewrites(p.Concat)
def join_neighbours(g: Rewriter, value: Value) -> Value | None:
    """Parts that lie side by side in another tensor are one slice of it."""
    assert isinstance(value.op, p.Concat)
    axis, parts = value.op.axis, [value.inputs[0]]
    for part in value.inputs[1:]:
        last = parts[-1]
        if isinstance(last.op, p.Slice) and last.op.steps[axis] == 1 and part.inputs == last.inputs:
            starts, steps, length = last.op.starts, last.op.steps, last.shape[axis]
            if part.op == p.Slice(replaced(starts, axis, starts[axis] + length), steps):
                shape = replaced(last.shape, axis, length + part.shape[axis])
                parts[-1] = g.slice(last.inputs[0], starts, shape, steps)
                continue
        parts.append(part)
    return g.concat(parts, axis) if len(parts) < len(value.inputs) else None


@rewrites(p.Reshape)
def reshape_before_repeating(g: Rewriter, view: Value) -> Value | None:
    """Adding or dropping axes of size 1 commutes with a broadcast."""
    inner = view.inputs[0]
    kept = [axis for axis, size in enumerate(inner.shape) if size != 1]
    if not isinstance(inner.op, p.Broadcast) or [inner.shape[i] for i in kept] != [
        n for n in view.shape if n != 1
    ]:
        return None
    sizes = iter(inner.inputs[0].shape[axis] for axis in kept)
    source = g.reshape(inner.inputs[0], [1 if size == 1 else next(sizes) for size in view.shape])
    return g.like(inner, source, shape=view.shape)


@rewrites(p.Map)
def compute_before_repeating(g: Rewriter, value: Value) -> Value | None:
    """f(broadcast(x), broadcast(y)) = broadcast(f(x, y))"""
    sources = [unbroadcast(x) for x in value.inputs if x.number is None]
    shape = [size if any(x.shape[axis] != 1 for x in sources) else 1 for axis, size in enumerate(value.shape)]
    if tuple(shape) == value.shape:
        return None
    operands = [
        g.add(p.Broadcast(), [unbroadcast(x)], x.dtype, shape) if x.number is None else g.like(x, shape=shape)
        for x in value.inputs
    ]
    return g.add(p.Broadcast(), [g.like(value, *operands, shape=shape)], value.dtype, value.shape)


@rewrites("add", "sub", "mul", "div", "and", "or")
def drop_neutral_operand(g: Rewriter, value: Value) -> Value | None:
    """x + 0 = x * 1 = x. The sign of a zero sum is not kept."""
    if value.fn in ("and", "or") and value.dtype != BOOL:
        return None
    neutral = int(value.fn in ("mul", "div", "and"))
    a, b = value.inputs
    return a if b.number == neutral else b if a.number == neutral and value.fn not in ("sub", "div") else None


@rewrites("select")
def select_now(g: Rewriter, value: Value) -> Value | None:
    condition, if_true, if_false = value.inputs
    return None if condition.number is None else if_true if condition.number else if_false


@rewrites("cast")
def skip_exact_cast(g: Rewriter, value: Value) -> Value | None:
    """A float that is widened and then cast is cast directly."""
    wide = value.inputs[0]
    exact = ((F16, F32), (BF16, F32), (F16, F64), (F32, F64))
    if wide.fn != "cast" or (wide.inputs[0].dtype, wide.dtype) not in exact:
        return None
    return wide.inputs[0].cast(value.dtype)


def _range_of(value: Value, depth: int = 4) -> tuple[dims.Dim, dims.Dim] | None:
    """Bounds on the elements of an integer tensor that is made of positions and sizes."""
    while isinstance(value.op, p.View):
        value = value.inputs[0]
    if value.fn in ("add", "mul") and value.dtype == I64 and depth:
        a, b = (_range_of(x, depth - 1) for x in value.inputs)
        if not a or not b or not (dims.at_most(0, a[0]) and dims.at_most(0, b[0])):
            return None
        low, high = (x + y if value.fn == "add" else x * y for x, y in zip(a, b))
        return (low, high) if dims.at_most(high, 2**63 - 1) else None
    if isinstance(value.op, p.Iota):
        return 0, value.shape[0] - 1
    if value.dtype not in (I32, I64):
        return None
    if value.number is not None:
        return int(value.number), int(value.number)
    known = folding.elements(value)
    return (known.item(), known.item()) if known is not None and known.size == 1 else None


@rewrites("lt", "le")
def compare_positions_now(g: Rewriter, value: Value) -> Value | None:
    """Exporters build masks from comparisons such as arange(n) >= 0, which their bounds decide."""
    a, b = map(_range_of, value.inputs)
    if a is None or b is None:
        return None
    strict = value.fn == "lt"
    always, never = dims.at_most(a[1] + strict, b[0]), dims.at_most(b[1] + 1 - strict, a[0])
    return g.fill(always, BOOL, value.shape) if always or never else None


@rewrites(p.Gather)
def index_by_position(g: Rewriter, value: Value) -> Value | None:
    """An index tensor that only counts along one axis of the result is that axis."""
    assert isinstance(value.op, p.Gather)
    x, *lookups = value.inputs
    sources = list(value.op.sources)
    for slot, lookup in zip([i for i, source in enumerate(sources) if source is None], lookups):
        counter = vector = unbroadcast(lookup)
        while isinstance(counter.op, p.Reshape):
            counter = counter.inputs[0]
        if isinstance(counter.op, p.Iota) and counter.size in vector.shape:
            axis = vector.shape.index(counter.size)
            if value.shape[axis] == counter.size and dims.at_most(counter.size, x.shape[slot]):
                sources[slot] = axis
                rest = list(lookups)
                rest.remove(lookup)
                return g.add(p.Gather(tuple(sources)), [x, *rest], value.dtype, value.shape)
    return None


@rewrites(p.Reduce)
def reduce_fill(g: Rewriter, value: Value) -> Value | None:
    """A sum of zeros is zero, and likewise for each kind. An index check that cannot fail ends here."""
    assert isinstance(value.op, p.Reduce)
    (x,), kind = value.inputs, value.op.kind
    if x.number is None:
        return None
    picks_one = kind in ("max", "min") and all(dims.at_most(1, x.shape[axis]) for axis in value.op.axes)
    return g.like(x, shape=value.shape) if picks_one or x.number == identity_of(kind, x.dtype) else None


@rewrites(p.Reduce)
def reduce_rows_first(g: Rewriter, value: Value) -> Value | None:
    """The extreme of a whole tensor is that of its rows' extremes, which can be found in parallel."""
    assert isinstance(value.op, p.Reduce)
    kind, (*others, last), x = value.op.kind, value.op.axes, value.inputs[0]
    if kind not in ("max", "min") or value.size != 1 or not others or not dims.at_most(64, x.shape[last]):
        return None
    return g.reduce(kind, g.reduce(kind, x, [last]), others)


RULES = (
    merge_views,
    transpose_before_repeating,
    reshape_before_repeating,
    slice_one_part,
    join_neighbours,
    drop_neutral_operand,
    select_now,
    skip_exact_cast,
    compare_positions_now,
    compute_before_repeating,
    index_by_position,
    reduce_fill,
    reduce_rows_first,
)
