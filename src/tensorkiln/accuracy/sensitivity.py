"""How much each layer's precision matters, and from that the order in which layers move up."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from tensorkiln.config import EIGHT_BITS

#: For each layer, which of its options it takes. The first is the fastest.
Levels = tuple[int, ...]
#: A layer, and the level that it goes to.
Move = tuple[int, int]
Table = Sequence[Sequence[float]]


def layer_errors(types: Sequence[Sequence[str]], noise: Callable[[Levels], float]) -> list[list[float]]:
    """What each option of each layer adds to the noise, when all the other layers are at their best."""
    top = tuple(len(each) - 1 for each in types)
    floor, errors = noise(top), [[0.0] * len(each) for each in types]
    alike: dict[str, dict[int, int]] = defaultdict(dict)
    for layer, each in enumerate(types):
        for level, name in enumerate(each[:-1]):
            if level and name not in EIGHT_BITS:
                alike[name][layer] = level
            else:
                errors[layer][level] = max(noise((*top[:layer], level, *top[layer + 1 :])) - floor, 0.0)
    # In a wider type a layer is taken to be as sensitive as one level down, so one measurement serves them all.
    for levels in alike.values():
        together = max(noise(tuple(levels.get(layer, last) for layer, last in enumerate(top))) - floor, 0.0)
        below = sum(errors[layer][level - 1] for layer, level in levels.items()) or 1.0
        for layer, level in levels.items():
            errors[layer][level] = errors[layer][level - 1] * together / below
    return errors


def best_first(times: Table, errors: Table) -> list[Move]:
    """First the steps up that remove the most error for their time."""
    moves = []
    for layer, (time, error) in enumerate(zip(times, errors)):
        level, worth = 0, math.inf
        while level < len(time) - 1:
            least = max(1e-3 * time[level], 1e-30)
            best, lower = max(
                ((error[level] - error[to]) / max(time[to] - time[level], least), -to)
                for to in range(level + 1, len(time))
            )
            level, worth = -lower, min(worth, best)
            moves.append((-worth, level, layer))
    return [(layer, level) for _, level, layer in sorted(moves)]


def prefixes(types: Sequence[Sequence[str]], precision: str, reverse: bool) -> list[Move]:
    """The layers in the model's order or against it, each to this type, or else to its best."""
    goals = (each.index(precision) if precision in each else len(each) - 1 for each in types)
    return [(layer, level) for layer, level in enumerate(goals) if level][:: -1 if reverse else 1]
