"""What the tactics for products share: weights packed in panels of columns, and the epilogue over a panel."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from llvmlite import ir

from tensorkiln.ir import dims
from tensorkiln.ir.dims import Axis
from tensorkiln.ir.expr import Substitution
from tensorkiln.ir.stage import Contraction, Loops, result
from tensorkiln.targets.base import guarded, tabulate
from tensorkiln.targets.cpu.emit import I8, Function, Int, Integer, V, element_type
from tensorkiln.targets.cpu.spelling import LlvmSpeller

#: Tactics cut their rows to suit this many threads, and cut them further where there are more.
FEW_THREADS = 2
#: Another pass over a panel of weights costs about as much as this many register tiles.
_COST_OF_A_BLOCK = 0.25


def per_word(stage: Contraction) -> int:
    return 4 // stage.a.dtype.itemsize


def ranked(
    tiles: Iterable[tuple[int, int]], m: int, n: int, lanes: int
) -> list[tuple[float, tuple[int, int]]]:
    """With their cycles for each k, fewest first: a tile's multiply-adds, and a little for each load."""

    def cost(rows: int, vectors: int) -> float:
        return (
            -(-m // rows) * -(-n // (vectors * lanes)) * (max(rows * vectors, 8) + 0.3 * (rows + 2 * vectors))
        )

    return sorted((cost(*tile), tile) for tile in tiles)


def enough_blocks(count: int, blocks: int, panels: int, threads: int, step: int = 1) -> int:
    """For `count` tiles: `blocks`, or so many `step`s more that the busiest thread finishes soonest."""
    if threads <= FEW_THREADS:
        return blocks

    def longest(number: int) -> float:
        return -(-number * panels // threads) * (-(-count // number) + _COST_OF_A_BLOCK)

    return min(range(blocks, blocks + 2 * threads, step), key=longest)


def even_share(count: int, most: int, panels: int, threads: int) -> int:
    """The size of blocks of at most `most` tiles, whose tasks for so many `panels` go evenly among the threads."""
    blocks = -(-count // most)
    return -(-count // enough_blocks(count, blocks + blocks % 2 * (blocks > 1), panels, threads))


def pack(stage: Contraction, columns: int) -> tuple[Loops, Contraction]:
    """The stage that lays `b` out as [batch, panel, tap, line, column, word], and the one that reads it so."""
    batch, _, n = stage.axes
    panel, column = Axis("panel", dims.ceildiv(n.extent, columns)), Axis("column", columns)
    position = panel.dim * columns + column.dim
    k, size = stage.k.dim, per_word(stage)
    line, within = Axis("line", stage.k.extent // size), Axis("within", size)
    moved = Substitution({n: position, stage.k: line.dim * size + within.dim})(stage.b)
    element = guarded(moved, n.extent - 1 - position)
    packing, load = tabulate(stage, element, [batch, panel, stage.tap, line, column, within])
    places = {panel: n.dim // columns, column: n.dim % columns, line: k // size, within: k % size}
    return packing, replace(stage, b=Substitution(places)(load))


def prefetcher(f: Function, upcoming: V, nbytes: int, readers: int, first: Integer) -> Callable[[Int], None]:
    """For a loop that reads `nbytes` of weights in each turn, as do so many `readers` of the same weights.

    Between them they prefetch as much again from `upcoming`. This one's turns are numbered from `first`.
    """
    share = min(-(-nbytes // readers), 64)
    ahead = f.address(upcoming, I8, first * share)
    return lambda turn: f.prefetch(f.address(ahead, I8, turn * share))


def finish(stage: Contraction, row: LlvmSpeller, panel: Int, vectors: int, lanes: int, sums: V) -> None:
    """Performs the stores for one row of a panel. `sums` is the address of its first column."""
    f, first, vector = row.f, panel * vectors, ir.VectorType(element_type(stage.dtype), lanes)
    for point in row.vectors(stage.axes[2], lanes, first, vectors):
        point.known[result(stage.dtype)] = f.load(f.address(sums, vector, point.block - first), vector)
        for store in stage.stores:
            point.store(store)
