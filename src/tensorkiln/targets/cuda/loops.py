"""The tactic for maps, norms, reductions and sliding windows: a block of rows by columns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tensorkiln.ir import dims, expr
from tensorkiln.ir.dims import Axis, Dim, Sizes
from tensorkiln.ir.expr import Expr, Substitution
from tensorkiln.ir.stage import Loops, merged, stride
from tensorkiln.ir.types import BOOL, identity_of
from tensorkiln.targets.cuda.hardware import Hardware
from tensorkiln.targets.cuda.source import Source
from tensorkiln.targets.cuda.spelling import TritonSpeller, triton_type
from tensorkiln.targets.cuda.tactic import Hooks, are_weights, loads_in, power_of_two

#: A window of at most this many points is written out, so that all its loads are in flight at once.
LONGEST_UNROLLED = 25
#: The longest row that is held in registers whole.
_LONGEST_ROW = 4096


@dataclass(frozen=True)
class Rows:
    """The outer axes are the rows and the inner ones the columns, which are taken `columns` at a time."""

    rows: int
    columns: int
    warps: int
    registers: int = 0

    @classmethod
    def candidates(cls, stage: Loops, gpu: Hardware, sizes: Sizes) -> Iterator[Rows]:
        return (each.fitted(stage, gpu, sizes) for each in cls._shapes(stage, gpu, sizes))

    def fitted(self, stage: Loops, gpu: Hardware, sizes: Sizes) -> Rows:
        """Unless it is given a number of registers, ptxas spares them, and makes loads wait for each other to do so.

        That is right only where there are blocks enough to fill the room.
        """
        warps = dims.resolve(self.tasks(stage), sizes) * self.warps
        return replace(self, registers=128) if warps <= 16 * gpu.multiprocessors else self

    @classmethod
    def _shapes(cls, stage: Loops, gpu: Hardware, sizes: Sizes) -> Iterator[Rows]:
        count = dims.resolve(dims.product(axis.extent for axis in stage.outer), sizes)
        if stage.combines:
            yield cls(128, 1, 4) if count > 32 else cls(32, 1, 1)
            return
        if not stage.inner or stage.inner[0] not in stage.axes:
            # Each thread takes several elements if that still leaves enough blocks.
            fitting = [rows for rows in (1024, 512, 256, 128) if count >= 2 * gpu.multiprocessors * rows]
            rows = fitting[0] if fitting else 256
            # A small map takes the time of a launch, whatever its blocks are.
            others = [(rows, 2), (2 * rows, 4)] if stage.inner or count > 2**18 else []
            yield from (cls(size, 1, warps) for size, warps in [(rows, 4), *others])
            return
        length = dims.product(axis.extent for axis in stage.inner)
        longest = dims.bounds(length)[1]
        columns = power_of_two(
            longest if longest <= _LONGEST_ROW else min(max(dims.resolve(length, sizes), 64), 2048)
        )
        last = stage.outer[-1] if stage.outer else None
        if last and any(
            node.op == "load"
            and last in node.free
            and stride(node.indices[0], last) == 1
            and not node.free.isdisjoint(stage.inner)
            for node in stage.nodes
        ):
            # Neighbouring rows are neighbours in memory, as in the global pool of a channels-last image.
            yield from (cls(rows, min(columns, 4096 // rows), 4) for rows in (16, 8, 64))
            return
        # A row that one warp holds is summed with no barrier.
        few, many = (
            ((1024, 4), (1024, 2), (512, 2), (512, 1)),
            ((2048, 8), (2048, 4), (2048, 2), (4096, 8), (4096, 4)),
        )
        for elements, warps in few if count * columns < 2**20 else many:
            rows = min(max(elements // columns, 1), power_of_two(count))
            yield cls(rows, columns, min(max(warps * rows * columns // elements, 1), 8))

    def tasks(self, stage: Loops) -> Dim:
        return dims.ceildiv(dims.product(axis.extent for axis in stage.outer), self.rows)

    def source(self, stage: Loops, gpu: Hardware) -> Source:
        (row, outer), (column, inner) = merged("row", stage.outer), merged("column", stage.inner)
        change = Substitution(outer | inner, reductions={stage.inner: (column,)})
        hooks = Hooks(stage, {row: self.rows, column: self.columns})
        root = hooks.add("BODY", [row, column], "pacing")
        body = _Body(self, root, column)
        flat = stage.substituted(change)
        stores, values = flat.stores, flat.expressions
        body.prepare(loads_in(values))
        root.hook.write(f"begin(pacing, {gpu.overlaps})")
        spread = [store for store in stores if store.runs_over([column] * bool(stage.inner))]
        reductions = [node for node in expr.walk(values) if node.op == "reduce"]
        own = set(flat.untapped.nodes)
        while reductions:
            first, *others = reductions
            partner = next((node for node in others[:1] if node in own and _sum_together(first, node)), None)
            body.reduce([first, partner] if partner else [first])
            reductions = others[1:] if partner else others
        root.hoist(values, [column])
        carries = {node: body.identity(node, 1) for node in flat.scans}
        for scope in body.across() if spread else ():
            for node, carry in carries.items():
                scope.known[node] = body.scan(node, scope, carry)
            scope.hoist(values, [])
            for store in spread:
                scope.store(store, [row, column])
        for store in stores:
            if store not in spread:
                root.store(store, [row])
        # With one length of run for every store, no value passes between threads on its way to one.
        widest = max((x.buffer.dtype.itemsize for x in stage.stores if x.role == "result"), default=1)
        constants = {"rows": self.rows, "columns": self.columns, "run": min(16 // widest, self.columns)}
        return hooks.source("kernels.loops", self.warps, 1, self.registers or None, **constants)


def _sum_together(first: Expr, second: Expr) -> bool:
    are_sums = {first.data[0], second.data[0]} <= {"sum", "dot"} and first.dtype == second.dtype != BOOL
    return are_sums and first not in expr.walk(second.args)


class _Body:
    def __init__(self, tactic: Rows, root: TritonSpeller, column: Axis) -> None:
        self.tactic, self.root, self.column = tactic, root, column
        self._preloaded: dict[int, dict[Expr, str]] = {}

    @property
    def _is_whole(self) -> bool:
        """Whether one block holds all the columns."""
        return dims.at_most(self.column.extent, self.tactic.columns)

    @property
    def _unrolled(self) -> range:
        extent = self.column.extent
        return range(
            extent
            if self.tactic.columns == 1 and isinstance(extent, int) and extent <= LONGEST_UNROLLED
            else 0
        )

    def prepare(self, loads: Sequence[Expr]) -> None:
        """While the kernel before still runs, weights are loaded; and other loads located, given the registers."""
        root, is_whole = self.root, self._is_whole

        def early(scope: TritonSpeller, chosen: Iterable[Expr]) -> dict[Expr, str]:
            found: dict[Expr, str] = {}
            for load in chosen:
                if are_weights(load, root.stage):
                    found[load] = scope(load)
                elif self.tactic.registers and not load.args:
                    found |= scope.locate(load)
            return found

        root.known |= early(root, (load for load in loads if is_whole or self.column not in load.free))
        # A window takes registers for each point and each of a thread's rows.
        most = (72 if self.tactic.registers else 64) * 32 * self.tactic.warps
        if not is_whole and self.tactic.rows * len(self._unrolled) <= most:
            for position in self._unrolled:
                scope = root.at({self.column: str(position)})
                self._preloaded[position] = early(scope, (x for x in loads if self.column in x.free))

    def across(self) -> Iterator[TritonSpeller]:
        """Scopes that cover the columns. If one block holds them all, what it loads serves every pass."""
        root, column, width = self.root, self.column, self.tactic.columns
        if self._is_whole:
            yield root
        elif self._unrolled:
            for position in self._unrolled:
                scope = root.at({column: str(position)})
                scope.known |= self._preloaded.get(position, {})
                yield scope
        else:
            with root.hook.loop(0, root.position(column.extent), width) as first:
                yield root.at(
                    {column: root.hook.let(f"{first} + {root.points[column]}") if width > 1 else first}
                )

    def identity(self, node: Expr, columns: int) -> str:
        nothing = self.root(expr.const(identity_of(node.data[0], node.dtype), node.dtype))
        return self.root.hook.let(f"tl.broadcast_to({nothing}, {(self.tactic.rows, columns)})")

    def _fold_in(self, node: Expr, scope: TritonSpeller, total: str) -> None:
        fn, terms = expr.reduction_step(node.data[0], node.args)
        updated, inside = (
            scope.apply(fn, node.dtype, *map(scope, terms), total),
            scope.in_range([self.column]),
        )
        scope.hook.write(
            f"{total} = " + (f"tl.where({inside[0]}, {updated}, {total})" if inside else updated)
        )

    def _fold_columns(self, node: Expr, block: str) -> str:
        if self.tactic.columns == 1:
            return block
        kind, wide = node.data[0], f"{block}.to(tl.int32)" if node.dtype == BOOL else block
        folded = f"tl.sum({wide}, 1)" if kind in ("sum", "dot") else f"tl.reduce({wide}, 1, combine_{kind})"
        return self.root.hook.let(f"{folded}[:, None].to({triton_type(node.dtype)})")

    def reduce(self, nodes: Sequence[Expr]) -> None:
        """One, or two sums that share their trips along the row and their exchanges between threads."""
        root = self.root
        if not self._is_whole:
            root.hoist((term for node in nodes for term in node.args), [self.column])
        totals = [self.identity(node, self.tactic.columns) for node in nodes]
        for scope in self.across():
            for node, total in zip(nodes, totals):
                self._fold_in(node, scope, total)
        if len(nodes) == 2 and self.tactic.columns > 1:
            both = root.hook.let(f"tl.sum(tl.join({', '.join(totals)}), 1).split()")
            totals = [
                root.hook.let(f"{both}[{n}][:, None].to({triton_type(nodes[0].dtype)})") for n in (0, 1)
            ]
        else:
            totals = list(map(self._fold_columns, nodes, totals))
        root.known |= dict(zip(nodes, totals))

    def scan(self, node: Expr, scope: TritonSpeller, carry: str) -> str:
        """One block of a running total. `carry` holds the total of the blocks before, and is brought up to date."""
        combine, block = f"combine_{node.data[0]}", self.identity(node, self.tactic.columns)
        self._fold_in(node, scope, block)
        running = scope.hook.let(f"{combine}({carry}, tl.associative_scan({block}, 1, {combine}))")
        scope.hook.write(f"{carry} = {combine}({carry}, {self._fold_columns(node, block)})")
        return running
