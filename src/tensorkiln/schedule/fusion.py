"""Deciding which values share a kernel, and which are stored.

A group grows forwards from an anchor. Each member has an index in terms of the anchor's axes, so maps, views
and row reductions join by one test: do the operands agree on that index? Any other value is loose: it is
computed inside the loads of its readers, unless that would repeat work, in which case it gets its own kernel.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from tensorkiln.ir import dims
from tensorkiln.ir import primitives as p
from tensorkiln.ir.dims import Axis, Shape
from tensorkiln.ir.graph import Graph, Value, is_parameter, unmoved
from tensorkiln.ir.stage import stride
from tensorkiln.ir.types import type_name

#: These keep each kernel, and the time to compile it, bounded however long a chain of maps is.
LARGEST_GROUP = 128
DEEPEST_LOOSE = 48

_ANCHORS = (p.Product, p.Pool, p.Reduce, p.Scan)


def axes_for(shape: Shape, prefix: str = "i") -> tuple[Axis, ...]:
    return tuple(Axis(f"{prefix}{number}", size) for number, size in enumerate(shape))


def is_stored_data(value: Value) -> bool:
    return isinstance(value.op, p.Input | p.Weight) or (isinstance(value.op, p.Literal) and value.static)


@dataclass(eq=False)
class Group:
    """`rows` are the axes that a reduction must run over in order to join."""

    anchor: Value
    axes: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    members: dict[Value, Shape]

    @classmethod
    def around(cls, anchor: Value) -> Group:
        op = anchor.op
        axes = axes_for(anchor.inputs[0].shape if isinstance(op, p.Reduce) else anchor.shape)
        rows: tuple[Axis, ...] = ()
        if isinstance(op, p.Reduce):
            rows = tuple(axes[axis] for axis in op.axes)
        elif isinstance(op, p.MatMul) or (isinstance(op, p.Conv) and op.groups == 1):
            rows = axes[-1:]
        reduced = rows if isinstance(op, p.Reduce) else ()
        return cls(anchor, axes, rows, {anchor: tuple(0 if axis in reduced else axis.dim for axis in axes)})

    def reduces_like(self, value: Value) -> bool:
        """Whether `value` is an independent reduction that can share the anchor's loops."""
        ours, theirs = self.anchor, value
        if not isinstance(ours.op, p.Reduce) or not isinstance(theirs.op, p.Reduce) or len(self.members) > 16:
            return False
        return (ours.op.axes, ours.inputs[0].shape, ours.static) == (
            theirs.op.axes,
            theirs.inputs[0].shape,
            theirs.static,
        )

    def index_of(self, value: Value) -> Shape | None:
        """The index that `value` would have as a member, if it can be one."""
        indices = {self.members[x] for x in value.inputs if x in self.members}
        if len(indices) != 1 or len(self.members) >= LARGEST_GROUP or value.static != self.anchor.static:
            return None
        index, source = indices.pop(), value.inputs[0]
        rows = [axis.dim for axis in self.rows]
        match value.op:
            case p.Map() | p.Watch():
                return index
            case p.Reshape():
                return dims.reindex(index, source.shape, value.shape)
            case p.Transpose(perm):
                return tuple(index[axis] for axis in perm)
            case p.Reduce(_, axes) if [index[axis] for axis in axes] == rows:
                return tuple(0 if axis in axes else i for axis, i in enumerate(index))
            case p.Broadcast() if rows and all(dims.free(i).isdisjoint(self.rows) for i in index):
                # One value for each row may be spread over that row again.
                spread = [axis for axis, size in enumerate(value.shape) if size != source.shape[axis]]
                if [(source.shape[a], value.shape[a]) for a in spread] == [(1, r.extent) for r in self.rows]:
                    return tuple(rows[spread.index(a)] if a in spread else i for a, i in enumerate(index))
        return None

    def why_not(self, value: Value) -> str:
        """For a value that has no index."""
        if isinstance(value.op, p.Product | p.Pool | p.Scan):
            return "it needs loops of its own, over the whole of its input"
        if isinstance(value.op, p.Reduce):
            return "it reduces over other axes than the kernel's rows"
        if len(self.members) >= LARGEST_GROUP:
            return f"the kernel has {LARGEST_GROUP} operations already"
        if isinstance(value.op, p.Map):
            return "it needs elements from different places in the kernel's result"
        return "it moves, repeats or leaves out elements"


@dataclass
class _Reading:
    """How a loose value is read, by whichever kernels end up computing it."""

    kernels: set[Group | Value] = field(default_factory=set)
    repeatedly: bool = False
    in_inference: bool = False
    depth: int = 0


class Fusion:
    """`latest` gives, for each value, the position in `groups` of the last one that it depends on."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.roots = set(graph.roots)
        self.order = sorted(graph.values, key=lambda value: not value.static)
        self.groups: list[Group] = []
        self.group_of: dict[Value, Group] = {}
        self.latest: dict[Value, int] = {}
        self._refused: dict[Value, tuple[Group, str]] = {}
        self._grow()
        self._prune()
        self.stored = self._choose_stored()

    def _grow(self) -> None:
        for value in self.order:
            latest = self.latest[value] = max((self.latest[x] for x in value.inputs), default=-1)
            if latest >= 0:
                group = self.groups[latest]
                # Every other operand must be complete before the group starts.
                ready = all(x in group.members or self.latest[x] < latest for x in value.inputs)
                if ready and (index := group.index_of(value)) is not None:
                    group.members[value], self.group_of[value] = index, group
                    continue
                if any(x in group.members for x in value.inputs):
                    self._refused[value] = (
                        group,
                        group.why_not(value) if ready else "another operand is made later",
                    )
            if (
                self.groups
                and latest < len(self.groups) - 1
                and (last := self.groups[-1]).reduces_like(value)
            ):
                last.members[value], self.group_of[value] = last.members[last.anchor], last
                self.latest[value] = len(self.groups) - 1
            elif isinstance(value.op, _ANCHORS):
                self.latest[value] = len(self.groups)
                self.groups.append(self.group_of.setdefault(value, Group.around(value)))

    def _prune(self) -> None:
        """Leaves to the readers what would only make a store larger, scattered or a second copy."""
        for value in reversed(self.order):
            group = self.group_of.get(value)
            if not group or any(u in group.members for u in self.graph.users[value]):
                continue
            if value in self.roots and not _shuffles(value, group):
                continue
            is_joined = any(isinstance(user.op, p.Concat) for user in self.graph.users[value])
            if (_widens(value) and not is_joined) or (
                isinstance(value.op, p.View) and not self._stores_well(value, group)
            ):
                del group.members[value], self.group_of[value]
                self._refused[value] = group, "its readers compute it as they load, which moves less memory"

    def is_assembled(self, value: Value) -> bool:
        """Whether it is a concatenation whose parts are stored straight into their places.

        That is free for a part that a group makes, and takes a kernel for any other. A loose one has no such
        kernels, but its readers work out every part at every element.
        """
        if not isinstance(value.op, p.Concat) or value.static:
            return isinstance(value.op, p.Concat) and len(value.inputs) > 4

        def wastes_little(part: Value) -> bool:
            is_loaded = is_stored_data(source := unmoved(part)) or source.static or source in self.group_of
            return part not in self.group_of and (is_loaded or dims.at_most(value.size, 2 * part.size))

        return len(value.inputs) > 2 or not all(map(wastes_little, value.inputs))

    def explain(self) -> Iterator[str]:
        """The nodes that were not fused with the kernel that feeds them, and why."""
        for value, (group, reason) in self._refused.items():
            inside = set().union(*(member.origins for member in group.members))
            if group.anchor.origins and not value.static and (outside := value.origins - inside):
                yield f"not fused: {min(outside)} after {min(group.anchor.origins)}: {reason}"

    def _stores_well(self, view: Value, group: Group) -> bool:
        source = view
        while isinstance(source.op, p.View):
            if isinstance(source.op, p.Broadcast):
                return False
            source = source.inputs[0]
            if len(self.graph.users[source]) > 1 or source in self.roots:
                return False
        last = next((axis for axis in reversed(group.axes) if axis.extent != 1), None)
        return last is None or stride(dims.flatten(group.members[view], view.shape), last) == 1

    def _choose_stored(self) -> set[Value]:
        stored: set[Value] = set()
        readings: dict[Value, _Reading] = defaultdict(_Reading)
        for value in reversed(self.order):
            reading, group = readings.pop(value, _Reading()), self.group_of.get(value)
            if group:
                outside = [u for u in self.graph.users[value] if u not in group.members]
                if value in self.roots or not all(map(self.is_assembled, outside)):
                    stored.add(value)
                reading = _Reading({group}, in_inference=not value.static)
            elif (
                is_stored_data(value)
                or self.is_assembled(value)
                or isinstance(value.op, p.Scatter)
                or self._needs_kernel(value, reading)
            ):
                stored.add(value)
                reading = _Reading({value}, in_inference=not value.static)
            for position, x in enumerate(value.inputs):
                # A product's weights are read once, by the recipe that packs them.
                packed = position == 1 and x.static and isinstance(value.op, p.MatMul | p.Conv)
                rereads = isinstance(value.op, p.Broadcast | p.Product | p.Pool)
                rereads |= isinstance(value.op, p.Gather) and not dims.at_most(value.size, x.size)
                seen = readings[x]
                seen.kernels |= {value} if packed else reading.kernels
                seen.repeatedly |= reading.repeatedly or (rereads and not packed)
                seen.in_inference |= reading.in_inference and not packed
                seen.depth = max(seen.depth, reading.depth + 1)
        return stored

    def _needs_kernel(self, value: Value, reading: _Reading) -> bool:
        if value in self.roots or (reading.depth > DEEPEST_LOOSE and value.inputs):
            return True
        if not value.inputs or isinstance(value.op, p.Reshape | p.Broadcast | p.Slice):
            return False
        if value.static and reading.in_inference:
            return True
        users = self.graph.users[value]
        if (
            isinstance(value.op, p.Transpose)
            and (source := value.inputs[0]).fn
            and source not in self.group_of
        ):
            # A map that a convolution reads is stored, and this is the layout that it wants.
            is_image = any(isinstance(u.op, p.Conv) and u.inputs[0] is value for u in users)
            return is_image and self.graph.users[source] == [value]
        if isinstance(value.op, p.View) or _widens(value):
            return False
        at_several_indices = len(users) > 1 and not all(
            isinstance(u.op, p.Map | p.Watch | p.Reduce) for u in users
        )
        return reading.repeatedly or len(reading.kernels) > 1 or at_several_indices


def _shuffles(value: Value, group: Group) -> bool:
    """Whether it is a view that cuts up the columns of a product and parts neighbours, as an upsampling does."""
    if not isinstance(value.op, p.View) or not isinstance(group.anchor.op, p.Product):
        return False
    last = dims.free(group.members[value][-1]) if value.shape else frozenset()
    offset = dims.flatten(group.members[value], value.shape)
    return stride(offset, group.axes[-1]) is None and not last <= {group.axes[-1]}


def _widens(value: Value, steps: int = 4) -> bool:
    """Whether it only decodes a narrower tensor: it is a cast, or one with a few scales and shifts after it."""
    if value.fn == "cast":
        return value.dtype.itemsize > value.inputs[0].dtype.itemsize
    varying = [x for x in value.inputs if not is_parameter(x)]
    is_affine = value.fn in ("add", "sub", "mul") and len(varying) == 1
    return is_affine and steps > 0 and _widens(varying[0], steps - 1)


def held_as(tap: Value, graph: Graph) -> str:
    """The type in which the kernels hold what a tap shows; nothing if they never form it."""
    parts = [x.inputs[0] for x in tap.inputs[:2] if isinstance(x.op, p.Pad)]
    if tap.fn == "select" and tap not in graph.users and len(parts) == 2 and parts[0].number:
        # The kernels form only the rows that are used.
        return held_as(parts[1], graph)
    value, is_formed = tap, False
    while True:
        is_formed |= value in graph.users and not isinstance(value.op, p.View)
        if not isinstance(value.op, p.View) and not (_widens(value) and value.dtype == tap.dtype):
            break
        if value.fn not in (None, "cast") and not is_formed and not _is_calibrated(value):
            return ""
        value = next((x for x in value.inputs if not is_parameter(x)), value.inputs[0])
    return type_name(value.dtype) if is_formed or value in graph.users else ""


def _is_calibrated(value: Value) -> bool:
    """Whether its scale or shift is one of ours, and not of the model."""
    tables = (unmoved(x).op for x in value.inputs)
    return any(isinstance(op, p.Weight) and op.name.startswith(p.CALIBRATED) for op in tables)
