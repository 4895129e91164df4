"""The register tile that products, convolutions and attention are all made of."""

from collections.abc import Callable, Sequence

from llvmlite import ir

from tensorkiln.targets.cpu.dots import Dot, add_in_place, multiply_add
from tensorkiln.targets.cpu.emit import FLOAT, I32, Function, Int, Integer, V, Variable


class Tile:
    """`rows` by `vectors` accumulators. In memory, a tile and its panel have rows of `columns` words."""

    def __init__(self, f: Function, rows: int, vectors: int, lanes: int, dot: Dot = "fma") -> None:
        self.f, self.lanes, self.columns, self.dot = f, lanes, vectors * lanes, dot
        self.vector = ir.VectorType(FLOAT if dot in ("fma", "bf16") else I32, lanes)
        self.words = ir.VectorType(FLOAT if dot == "fma" else I32, lanes)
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

    def update(self, change: Callable[[int, int, V], V]) -> None:
        """Each sum becomes change(its row, its vector, itself)."""
        for r, row in enumerate(self.sums):
            for v, total in enumerate(row):
                total.set(change(r, v, total.get()))

    def spread(self, address: V, offset: Integer = 0) -> V:
        """One word in every lane."""
        return self.f.splat(
            self.f.load(self.f.address(address, FLOAT, offset), self.words.element), self.lanes
        )

    def _line(self, panel: V, number: Int) -> list[V]:
        starts = (number * self.columns + v for v in range(0, self.columns, self.lanes))
        return [self.f.load(self.f.address(panel, FLOAT, start), self.words) for start in starts]

    def _step(self, rows: Sequence[V], offset: Int, weights: Sequence[V]) -> None:
        for row, sums in zip(rows, self.sums):
            a = self.spread(row, offset)
            for weight, total in zip(weights, sums):
                total.set(multiply_add(self.f, self.dot, a, weight, total.get()))

    def accumulate(
        self,
        rows: Sequence[V],
        step: Integer,
        panel: V,
        count: Integer,
        also: Callable[[Int], None] | None = None,
    ) -> None:
        """Adds the sum over k < count of rows[r][k * step] * panel[k]. `also` emits more into that loop."""
        with self.f.loop(0, count) as k:
            weights = self._line(panel, k)
            if also:
                also(k)
            self._step(rows, k * step, weights)

    def accumulate_triples(
        self, rows: Sequence[V], panel: V, count: int, also: Callable[[Int], None]
    ) -> None:
        """Adds (x0 + y1)(x1 + y0) + x2 y2 for each of `count` triples of steps."""
        f = self.f
        with f.loop(0, count) as k:
            firsts, seconds = self._line(panel, k * 3), self._line(panel, k * 3 + 1)
            also(k)
            for row, sums in zip(rows, self.sums):
                x0, x1 = self.spread(row, k * 3), self.spread(row, k * 3 + 1)
                for y0, y1, total in zip(firsts, seconds, sums):
                    total.set(add_in_place(f, f.b.fadd(x0, y1), f.b.fadd(x1, y0), total.get()))
            self._step(rows, k * 3 + 2, self._line(panel, k * 3 + 2))
