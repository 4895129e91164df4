"""The tactic for depthwise convolutions and pools whose windows are too large to stay in registers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from llvmlite import ir

from tensorkiln.ir import dims, expr
from tensorkiln.ir.dims import Axis, Dim, Sizes
from tensorkiln.ir.expr import Substitution
from tensorkiln.ir.stage import Loops
from tensorkiln.targets.cpu.emit import Int, V, element_type
from tensorkiln.targets.cpu.isa import Isa
from tensorkiln.targets.cpu.sliding import is_window
from tensorkiln.targets.cpu.spelling import LlvmSpeller

_FEWEST_TAPS, _WIDEST_WINDOW, _FEWEST_PIXELS = 25, 33, 4


@dataclass(frozen=True)
class Abreast:
    """Sums the windows of so many neighbouring `pixels` together, so that each load serves several of them.

    A task is one row of pixels, for `vectors` of `lanes` channels.
    """

    pixels: int
    lanes: int
    vectors: int

    @classmethod
    def candidates(cls, stage: Loops, isa: Isa, sizes: Sizes) -> Iterator[Abreast]:
        if not is_window(stage, isa, sizes):
            return
        taps, width = dims.resolve_shape([axis.extent for axis in stage.inner]), stage.axes[-2].extent
        # Each pixel needs a register for its sum, and one for an element that the next will use.
        most = min(dims.bounds(width)[0], max(rows * vectors for rows, vectors in isa.tiles) // 2 + 2)
        if (
            dims.resolve(dims.product(taps)) >= _FEWEST_TAPS
            and taps[-1] <= _WIDEST_WINDOW
            and most >= _FEWEST_PIXELS
        ):
            usual = dims.resolve(width, sizes)
            # Whole cache lines, so that no two threads write to one.
            line = 64 // min(store.buffer.dtype.itemsize for store in stage.stores if store.role != "flag")
            yield cls(-(-usual // -(-usual // most)), isa.lanes, max(line // isa.lanes, 1))

    def _extents(self, stage: Loops) -> list[Dim]:
        *others, _, channels = (axis.extent for axis in stage.axes)
        return [*others, dims.ceildiv(channels, self.vectors * self.lanes)]

    def tasks(self, stage: Loops) -> Dim:
        return dims.product(self._extents(stage))

    def emit(self, stage: Loops, root: LlvmSpeller, task: Int) -> None:
        f, (*others, pixel, channel) = root.f, stage.axes
        *point, piece = root.unflatten(task, self._extents(stage))
        (window,) = (node for node in stage.nodes if node.op == "reduce")
        vector, width = ir.VectorType(element_type(window.dtype), self.lanes), root.position(pixel.extent)
        first, sums = Axis("first", pixel.extent - self.pixels + 1), f.stack(vector, self.pixels)
        outer = root.at(dict(zip(others, point)))
        for scope in outer.vectors(channel, self.lanes, piece * self.vectors, self.vectors):
            with f.loop(0, width, self.pixels) as start:
                # The last block overlaps the one before it.
                block = scope.at({first: (start := start.min(width - self.pixels))})
                for place, total in enumerate(self._totals(stage, window, block, first)):
                    f.store(total, f.address(sums, vector, place))
                with f.loop(0, self.pixels) as number:
                    here = scope.at({pixel: start + number})
                    here.known[window] = f.load(f.address(sums, vector, number), vector)
                    for store in stage.stores:
                        here.store(store)

    def _totals(self, stage: Loops, window: expr.Expr, block: LlvmSpeller, first: Axis) -> list[V]:
        *rows, tap = stage.inner
        totals = [block.accumulator(window.data[0], window.dtype, self.lanes) for _ in range(self.pixels)]
        fn, terms = expr.reduction_step(window.data[0], window.args)
        for row in block.each(rows):
            for place in range(dims.resolve(tap.extent)):
                for number, total in enumerate(totals):
                    move = Substitution({stage.axes[-2]: first.dim + number, tap: place})
                    total.set(row.apply(fn, window.dtype, *(row(move(x)) for x in terms), total.get()))
        return [total.get() for total in totals]
