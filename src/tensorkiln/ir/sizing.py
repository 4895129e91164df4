"""Finding sizes that a model accepts, to tune for and to generate inputs of."""

import itertools
import math
from collections.abc import Iterable, Sequence

from tensorkiln.ir import dims
from tensorkiln.ir.dims import Sizes, Symbol
from tensorkiln.ir.signature import Requirement

_IMAGE_SIDES = (28, 112, 224, 299, 320, 416, 640)
_COMMON = (*range(1, 17), 24, 32, 48, 64, 96, 128, 256, 384, 512, 1024, 4096, 16000, *_IMAGE_SIDES)
#: The search gives up after evaluating this many requirements.
_EFFORT = 100_000


def unmet(requirements: Sequence[Requirement], sizes: Sizes) -> list[Requirement]:
    return [requirement for requirement in requirements if dims.resolve(requirement.slack, sizes) < 0]


def _distance(size: int, preferred: int) -> float:
    # A size of 1 tests next to nothing, so it is the last resort.
    return abs(math.log((abs(size) + 1) / (abs(preferred) + 1))) + 100 * (size < 2 and size != preferred)


def valid_sizes(requirements: Sequence[Requirement], preferred: Sizes) -> dict[str, int] | None:
    """`preferred` if it meets the requirements, else sizes near it that do, if a short search finds any."""
    best, effort = dict(preferred), 0
    while failing := unmet(requirements, best):
        symbols = dims.symbols_in([failing[0].slack])
        affected = [r for r in requirements if not dims.free(r.slack).isdisjoint(symbols)]
        shown = dims.resolve_shape(failing[0].shown, best)
        choices = {n for n in (*_COMMON, *shown) if 0 < n <= 2**16}
        # Height and width, or the lengths of two inputs, often have to change together.
        pairs = itertools.combinations_with_replacement(symbols, 2)
        moves = [
            {s.name: n for s in pair}
            for pair in pairs
            for n in sorted(choices)
            if all(s.low <= n <= s.high for s in pair)
        ]
        moves += [
            {s.name: best[s.name] + gap}
            for s in symbols
            for gap in _gaps(shown)
            if s.low <= best[s.name] + gap <= min(s.high, 2**16)
        ]
        effort += len(moves) * len(affected)
        if effort > _EFFORT:
            return None
        options = [(len(unmet(affected, sizes)), sizes) for sizes in (best, *(best | move for move in moves))]
        count, best = min(
            options, key=lambda o: (o[0], sum(_distance(o[1][n], preferred[n]) for n in preferred))
        )
        if count >= options[0][0]:
            return None
    return best


def _gaps(shown: Sequence[int]) -> list[int]:
    """The steps that would make the two sizes of a failed requirement equal, if one is a plain sum."""
    return [a - b for a, b in itertools.permutations(shown, 2)]


def typical_shape(shape: Sequence[dims.Dim]) -> tuple[int, ...]:
    return dims.resolve_shape(shape, typical(dims.symbols_in(shape)))


def typical(symbols: Iterable[Symbol]) -> dict[str, int]:
    return {symbol.name: symbol.typical for symbol in symbols}
