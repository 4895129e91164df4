"""The tactic for a map that changes layout: it reads along one axis and writes along another."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from llvmlite import ir

from tensorkiln.ir import dims
from tensorkiln.ir.dims import Axis, Dim, Sizes
from tensorkiln.ir.stage import Loops, stride
from tensorkiln.targets.cpu.emit import Int, element_type
from tensorkiln.targets.cpu.isa import Isa
from tensorkiln.targets.cpu.spelling import LlvmSpeller

#: A task writes so many elements of each long line. Those are often a power of two apart, and evict each other.
_STRIP = 256


@dataclass(frozen=True)
class Transposing:
    """A task computes `squares` with their lanes along axis `reads`, turns them, and stores them along `writes`."""

    reads: int
    writes: int
    lanes: int
    squares: int

    @classmethod
    def candidates(cls, stage: Loops, isa: Isa, sizes: Sizes) -> Iterator[Transposing]:
        if stage.inner or stage.scatters or stage.flags:
            return
        loads = [node.indices[0] for node in stage.nodes if node.op == "load"]
        long = [
            (n, axis)
            for n, axis in enumerate(stage.axes)
            if dims.resolve(axis.extent, sizes) >= isa.lanes // 2
        ]
        reading = [n for n, axis in long if all(stride(offset, axis) in (0, 1) for offset in loads)]
        writing = [n for n, axis in long if all(stride(store.offset, axis) == 1 for store in stage.stores)]
        if reading and writing and writing[-1] not in reading:
            ends = dims.resolve_shape([stage.axes[n].extent for n in (reading[-1], writing[-1])], sizes)
            yield cls(reading[-1], writing[-1], isa.lanes, _STRIP // isa.lanes if ends[0] < ends[1] else 1)

    def _others(self, stage: Loops) -> list[Axis]:
        return [axis for number, axis in enumerate(stage.axes) if number not in (self.reads, self.writes)]

    def _extents(self, stage: Loops) -> list[Dim]:
        strips = dims.ceildiv(stage.axes[self.writes].extent, self.squares * self.lanes)
        columns = dims.ceildiv(stage.axes[self.reads].extent, self.lanes)
        return [*(axis.extent for axis in self._others(stage)), strips, columns]

    def tasks(self, stage: Loops) -> Dim:
        return dims.product(self._extents(stage))

    def emit(self, stage: Loops, root: LlvmSpeller, task: Int) -> None:
        *point, strip, column = root.unflatten(task, self._extents(stage))
        outer, count = root.at(dict(zip(self._others(stage), point))), self.squares
        rows = root.position(dims.ceildiv(stage.axes[self.writes].extent, self.lanes))
        with root.f.loop(strip * count, ((strip + 1) * count).min(rows)) as row:
            self._square(stage, outer, row, column)

    def _square(self, stage: Loops, outer: LlvmSpeller, row: Int, column: Int) -> None:
        f, lanes, reads, writes = outer.f, self.lanes, stage.axes[self.reads], stage.axes[self.writes]
        vectors = {
            store.value: ir.VectorType(element_type(store.value.dtype), lanes) for store in stage.stores
        }
        squares = {value: (f.stack(vector, lanes), vector) for value, vector in vectors.items()}
        with f.loop(0, lanes) as line:
            # Lines past the end repeat the last, and are masked when they are stored.
            position = (row * lanes + line).min(outer.position(writes.extent) - 1)
            scope = outer.at({writes: position}).tail(reads, lanes, column)
            for value, (square, vector) in squares.items():
                f.store(f.splat(scope(value), lanes), f.address(square, vector, line))
        for square, vector in squares.values():
            f.transpose_in_place(square, vector)
        with f.loop(0, (outer.position(reads.extent) - column * lanes).min(lanes)) as line:
            scope = outer.at({reads: column * lanes + line}).tail(writes, lanes, row)
            scope.known |= {
                value: f.load(f.address(square, vector, line), vector)
                for value, (square, vector) in squares.items()
            }
            for store in stage.stores:
                scope.store(store)
