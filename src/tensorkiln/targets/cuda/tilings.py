"""Which tiles are worth timing for a product on Hopper, by rough models of its cycles on an H100."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tensorkiln.ir import dims
from tensorkiln.ir.dims import Sizes
from tensorkiln.ir.stage import Contraction
from tensorkiln.targets.cuda.hardware import Hardware
from tensorkiln.targets.cuda.patches import Patches, fewest
from tensorkiln.targets.cuda.streaming import Streamed
from tensorkiln.targets.cuda.tactic import power_of_two

_SMALL_TILES = (
    *((16, 64), (32, 64), (64, 16), (64, 32), (64, 48), (64, 64), (64, 96), (64, 128)),
    *((128, 32), (128, 64), (128, 96), (128, 128)),
)
#: Rows, columns, warps, and how many such blocks share a multiprocessor.
_CROWDED_TILES = (
    *((128, 192, 8, 1), (128, 128, 8, 2), (128, 96, 4, 2), (128, 64, 4, 3), (64, 128, 4, 3), (64, 96, 4, 3)),
    *((64, 64, 4, 4), (128, 48, 4, 3), (128, 32, 4, 4), (128, 16, 4, 4)),
)
_PERSISTENT_TILES = (
    *((128, 256, 8, 1), (128, 192, 8, 1), (128, 160, 8, 1), (256, 128, 8, 1), (128, 128, 8, 1)),
    *((256, 64, 8, 1), (128, 96, 4, 2), (128, 64, 4, 2), (64, 128, 4, 2), (128, 48, 4, 2), (128, 32, 4, 2)),
)
#: The bytes that reach one multiprocessor from L2 in a cycle.
_INTAKE = 75
#: One copy fetches all the weights that a block keeps, and a box has sides of at most 256.
_MOST_STAGES = 64


@dataclass(frozen=True)
class _Problem:
    """`sides` are those that patches of its activations have, if the copy engine can fetch any."""

    stage: Contraction
    gpu: Hardware
    batch: int
    m: int
    n: int
    taps: int
    k: int
    sides: tuple[int, ...] = ()

    @property
    def itemsize(self) -> int:
        return self.stage.a.dtype.itemsize

    def tiles(self, rows: int, columns: int) -> int:
        return self.batch * fewest(self.sides or (self.m,), rows)[0] * -(-self.n // columns)

    def steps(self, depth: int) -> int:
        return self.taps * -(-self.k // depth)

    def depth(self, most_bytes: int) -> int:
        """The deepest step that wastes little on padding."""
        depths = [nbytes // self.itemsize for nbytes in (256, 128, 64, 32) if nbytes <= most_bytes]
        finest = depths[-2 if self.k > depths[-1] else -1]
        return next(each for each in depths if self.steps(each) * each <= 1.2 * self.steps(finest) * finest)

    def lines(self, depth: int, together: int) -> int:
        """How many rows of a stage fit. Each block costs a kibibyte, and needs a little for barriers."""
        return ((self.gpu.shared_bytes + 1024) // together - 1536) // (depth * self.itemsize)

    def boxed(self, tactic: Streamed) -> Streamed:
        # If there may be more rows, a run of them is as long as the tile.
        is_run = len(self.sides) == 1 and not dims.at_most(self.stage.axes[1].extent, self.m)
        boxed = replace(tactic, patch=(tactic.m,) if is_run else fewest(self.sides, tactic.m)[1])
        return boxed if boxed.can_copy(self.stage) else tactic


# With few tiles, the time is that of one block from its wait to its last store


def _small(p: _Problem) -> Iterator[Streamed]:
    """As much of a tile is in flight as fits in a multiprocessor, or in half of one, beside the kernel before."""
    # Each step costs about as much as a few instructions, so a deeper one may pay even with some padding.
    usual = p.depth(256)
    deeper = 2 * usual if p.k % (2 * usual) == 0 else min(power_of_two(p.k), 256 // p.itemsize)
    depths = {usual, max(deeper, usual)}
    for (rows, columns), parts, depth, together in itertools.product(
        _SMALL_TILES, (1, 2, 3, 4, 6, 8, 9, 12), sorted(depths), (1, 2)
    ):
        (steps, rest), lines = divmod(p.steps(depth), parts), p.lines(depth, together)
        if (
            rest
            or rows > max(power_of_two(p.m), 64)
            or columns > max(power_of_two(p.n), 16 if rows >= 64 else 64)
        ):
            continue
        stages = [min(steps, (lines - steps * columns) // rows), steps]
        if stages[0] < min(steps, 3):
            stages = [min(lines // (rows + columns), steps)] * 2
        if stages[0] >= min(steps, 3):
            yield Streamed(rows, columns, depth, parts, 4 * -(-rows // 64), stages[0], stages[1])


def _cycles_of_few(x: Streamed, p: _Problem) -> float:
    steps, line, rows = p.steps(x.k) // x.parts, x.k * p.itemsize, min(x.m, p.m)
    # An instruction takes as long as its arithmetic, or as reading its operands.
    shapes = [(x.m, width) if x.m >= 64 else (width, x.m) for width in x.widths]
    multiplying = sum(m / 64 * max(n / 2, 16 + n / 4, 24) for m, n in shapes) * (0.8 + 0.2 * len(shapes))
    streamed = rows + x.n * (x.b_stages < steps)
    loop = max(
        steps * (multiplying * line / 32 + 50) + 150 * (2 * steps - x.a_stages - x.b_stages),
        steps * line * streamed / _INTAKE,
    )
    before = line * (0.7 * x.n * x.b_stages + 0.5 * rows) / _INTAKE + 30 * x.a_stages
    after = 0.5 * x.m * x.n / x.warps + 250 * (x.m < 64)
    waves = -(-p.tiles(x.m, x.n) * x.parts // p.gpu.multiprocessors)
    time = waves * (before + loop + after + 200)
    if x.parts > 1:
        time += x.parts * p.batch * p.m * p.n / 600 + 1500 * (not p.stage.reduces_rows)
    return time


def _few(p: _Problem, more: int) -> Iterator[Streamed]:
    """The model knows nothing of the neighbours, so no one kind of tile may fill the field."""
    seen, found = Counter[object](), 0
    cycles = {x: _cycles_of_few(x, p) for x in _small(p) if x.b_stages <= _MOST_STAGES}
    limit = (1 + 0.4 * more) * min(cycles.values(), default=0)
    for x in sorted((x for x in cycles if cycles[x] <= limit), key=cycles.__getitem__):
        kinds = {(x.m, x.n, x.parts): 2 * more, x.parts > 1: 3 * more if x.parts > 1 else 4 * more}
        if found < 5 * more and all(seen[kind] < most for kind, most in kinds.items()):
            seen.update(kinds.keys())
            found += 1
            yield x


# With many, it is the rate at which they follow each other


def _crowded(p: _Problem) -> Iterator[Streamed]:
    """Several blocks to a multiprocessor hide each other's first loads and last stores."""
    steps = p.steps(depth := p.depth(128))
    for rows, columns, warps, most in _CROWDED_TILES:
        # Blocks that start early take whatever room is free, so with room to spare they would share it unevenly.
        together = min(most, -(-p.tiles(rows, columns) // p.gpu.multiprocessors))
        stages = min(steps, p.lines(depth, together) // (rows + columns), 6)
        if stages >= min(steps, 3) and columns <= max(power_of_two(p.n), 16):
            yield Streamed(rows, columns, depth, 1, warps, stages, stages)


def _persistent(p: _Problem) -> Iterator[Streamed]:
    steps = p.steps(depth := p.depth(128))
    for rows, columns, warps, together in _PERSISTENT_TILES:
        lines, blocks = p.lines(depth, together), together * p.gpu.multiprocessors
        if columns > max(power_of_two(p.n), 32):
            continue
        spare, across = (lines - steps * columns) // rows, -(-p.n // columns)
        if spare >= 3 and steps <= _MOST_STAGES and p.batch == 1 and blocks % across <= blocks // 16:
            yield Streamed(rows, columns, depth, 1, warps, min(spare, 8), steps, blocks - blocks % across)
        elif (stages := min(lines // (rows + columns), 6)) >= 3:
            yield Streamed(rows, columns, depth, 1, warps, stages, stages, blocks)


def _cycles_of_many(x: Streamed, p: _Problem) -> float:
    waves = -(-p.tiles(x.m, x.n) // p.gpu.multiprocessors)
    copied = x.m + x.n * (not (x.blocks and x.keeps_weights(p.stage)))
    step = x.k * p.itemsize * max(x.m * x.n / 3300, copied / 42)
    # Nothing hides the epilogue of a block that is alone, or that has no registers to load its operands early.
    exposed = 1 + (x.m * x.n > 128 * 128) + (not x.loads_early and len(p.stage.untapped.reads) > 3)
    return waves * (p.steps(x.k) * step + exposed * x.m * x.n / 24 + 100)


def _many(p: _Problem, more: int) -> list[Streamed]:
    ranked = (sorted(kind(p), key=lambda x: _cycles_of_many(x, p)) for kind in (_persistent, _crowded))
    return sorted((x for each in ranked for x in each[: 3 * more]), key=lambda x: _cycles_of_many(x, p))


def _with_copiers(field: list[Streamed], p: _Problem, more: int) -> list[Streamed]:
    """Threads often beat the copy engine where memory sets the pace, or where a ring is refilled many times."""
    threaded = [
        x
        for x in field
        if p.tiles(x.m, x.n) > p.gpu.multiprocessors or p.steps(x.k) > 3 * x.a_stages * x.parts
    ]
    return [*map(p.boxed, field), *threaded[: None if p.steps(p.depth(128)) <= 4 else 3 * more]]


def tilings(stage: Contraction, gpu: Hardware, sizes: Sizes, wide: bool) -> list[Streamed]:
    """The likeliest first."""
    extents = dims.resolve_shape([axis.extent for axis in (*stage.axes, stage.tap, stage.k)], sizes)
    batch, m, n, taps, k = (max(extent, 1) for extent in extents)
    p, more = _Problem(stage, gpu, batch, m, n, taps, k), 3 if wide else 1
    for sides in ((m,), dims.resolve_shape(stage.images, sizes)):
        if sides and all(sides) and Patches(stage, fewest(sides, 16)[1]).box(32):
            p = replace(p, sides=sides)
            break
    tiles = p.tiles(64, 64) / gpu.multiprocessors
    # In between, either kind may win.
    many = _many(p, more) if tiles > 2 else []
    few = list(itertools.islice(_few(p, more), 2 * more if many else None)) if tiles <= 4 else []
    return list(dict.fromkeys(_with_copiers([*many, *few], p, more)))
