"""The tactic for maps, reductions and sliding windows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tensorkiln.ir import dims
from tensorkiln.ir.dims import Axis, Dim, Sizes
from tensorkiln.ir.scalar import COMBINERS
from tensorkiln.ir.stage import Loops, stride
from tensorkiln.targets.cpu.emit import Int
from tensorkiln.targets.cpu.isa import Isa
from tensorkiln.targets.cpu.passes import Passes
from tensorkiln.targets.cpu.spelling import LlvmSpeller

#: A long vectorised axis is cut into tasks of about this many elements.
_TASK_SIZE = 2048


@dataclass(frozen=True)
class Vectorised:
    """Spreads the stage's axis number `axis` over `width` lanes; a width of 0 means scalar code.

    A vector wider than the hardware's is split by LLVM, which unrolls the loop and hides latency.
    """

    axis: int
    width: int

    @classmethod
    def candidates(cls, stage: Loops, isa: Isa, sizes: Sizes) -> Iterator[Vectorised]:
        # A store that is made once for a whole reduction matters little beside its loads.
        accesses = [n.indices[0] for n in stage.nodes if n.op == "load"]
        accesses += [s.offset for s in stage.stores if s.runs_over(stage.inner) or not stage.inner]

        def scattered(number: int) -> int:
            return sum(stride(offset, stage.axes[number]) not in (0, 1) for offset in accesses)

        extents = dims.resolve_shape([axis.extent for axis in stage.axes], sizes)
        in_order = stage.inner if stage.scans or stage.combines else ()
        usable = [
            n for n in reversed(range(len(extents))) if extents[n] >= 8 and stage.axes[n] not in in_order
        ]
        if not usable:
            yield cls(0, 0)
            return
        best = min(usable, key=scattered)
        if scattered(best):
            # In a reduction, lanes repay their gathers. That matters where a stage is too large to be timed.
            yield from (cls(0, 0), cls(best, isa.lanes))[:: -1 if stage.inner else 1]
            return
        widths = [isa.lanes * n for n in (4, 2, 1) if n == 1 or extents[best] % (isa.lanes * n) == 0]
        yield from (cls(best, width) for width in widths[: 2 if stage.inner else 1])

    def _cut(self, stage: Loops) -> tuple[list[Axis], Axis | None, int]:
        """The axes that have a task for each point; the outer axis in lanes; and its vectors in one task."""
        lane = stage.axes[self.axis] if self.width and stage.axes[self.axis] in stage.outer else None
        inner = min(dims.bounds(dims.product(axis.extent for axis in stage.inner))[1], _TASK_SIZE)
        vectors = max(_TASK_SIZE // max(inner * self.width, 1), 1)
        return [axis for axis in stage.outer if axis != lane], lane, vectors

    def _extents(self, stage: Loops) -> list[Dim]:
        axes, lane, vectors = self._cut(stage)
        return [
            *(axis.extent for axis in axes),
            dims.ceildiv(lane.extent, vectors * self.width) if lane else 1,
        ]

    def tasks(self, stage: Loops) -> Dim:
        return dims.product(self._extents(stage))

    def emit(self, stage: Loops, root: LlvmSpeller, task: Int) -> None:
        axes, lane, vectors = self._cut(stage)
        *point, piece = root.unflatten(task, self._extents(stage))
        outer = root.at(dict(zip(axes, point)))
        outer.vectorise = (stage.axes[self.axis], self.width) if self.width else None
        values = stage.expressions
        spread = [store for store in stage.stores if store.runs_over(stage.inner)]
        if lane:
            outer.hoist(values, [lane, *stage.inner])
        for scope in outer.vectors(lane, self.width, piece * vectors, vectors) if lane else [outer]:
            passes = Passes(stage, scope)
            passes.reduce()
            scope.hoist(values, stage.inner)
            for store in stage.stores:
                if store not in spread:
                    scope.store(store)
            totals = {node: scope.accumulator(node.data[0], node.dtype, self.width) for node in stage.scans}
            for inner in passes.each(stage.inner) if spread else ():
                for node, total in totals.items():
                    total.set(
                        inner.apply(COMBINERS[node.data[0]], node.dtype, inner(node.args[0]), total.get())
                    )
                    inner.known[node] = total.get()
                for store in spread:
                    inner.store(store)
