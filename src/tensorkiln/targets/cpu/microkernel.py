"""The register tile that products, convolutions and attention are all made of."""

from collections.abc import Callable, Sequence

from llvmlite import ir

from tensorkiln.targets.cpu.dots import Dot, multiply_add
from tensorkiln.targets.cpu.emit import FLOAT, I32, Function, Int, Integer, V, Variable


class Tile:
    """`rows` by `vectors` accumulators. In memory, a tile and its panel have rows of `columns` words."""

    def __init__(self, f: Function, rows: int, vectors: int, lanes: int, dot: Dot = "fma") -> None:
        self.f, self.lanes, self.columns, self.dot = f, lanes, vectors * lanes, dot
        self.vector = ir.VectorType(FLOAT if dot in ("fma", "bf16") else I32, lanes)
        self.sums = [
            [Variable(f, ir.Constant(self.vector, None)) for _ in range(vectors)] for _ in range(rows)
        ]

    def _cells(self, memory: V) -> list[tuple[Variable, int, V]]:
        return [
            (total, v, self.f.address(memory, FLOAT, r * self.columns + v * self.lanes))
            for r, row in enumerate(self.sums)
            for v, total in enumerate(row)
        ]

    def add(self, memory: V, scales: Sequence[V] | None = None) -> None:
        """Adds a stored tile, with each column of vectors optionally scaled."""
        for total, v, address in self._cells(memory):
            value, sums = self.f.load(address, self.vector), total.get()
            add = self.f.b.fadd if self.vector.element == FLOAT else self.f.b.add
            total.set(self.f.intrinsic("fma", value, scales[v], sums) if scales else add(value, sums))

    def store(self, memory: V) -> None:
        for total, _, address in self._cells(memory):
            self.f.store(total.get(), address)

    def accumulate(
        self,
        rows: Sequence[V],
        step: Integer,
        panel: V,
        count: Integer,
        also: Callable[[Int], None] | None = None,
    ) -> None:
        """Adds the sum over k < count of rows[r][k * step] * panel[k]. `also` emits more into that loop."""
        f, words = self.f, ir.VectorType(FLOAT if self.dot == "fma" else I32, self.lanes)
        with f.loop(0, count) as k:
            line = f.address(panel, FLOAT, k * self.columns)
            weights = [f.load(f.address(line, FLOAT, v), words) for v in range(0, self.columns, self.lanes)]
            if also:
                also(k)
            for row, sums in zip(rows, self.sums):
                a = f.splat(f.load(f.address(row, FLOAT, k * step), words.element), self.lanes)
                for weight, total in zip(weights, sums):
                    total.set(multiply_add(f, self.dot, a, weight, total.get()))
