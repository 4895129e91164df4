"""Sliding windows, such as pools and depthwise convolutions, with several neighbouring results to a thread."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from tensorkiln.ir import dims, expr
from tensorkiln.ir.dims import Axis, Sizes
from tensorkiln.ir.expr import Expr, Substitution
from tensorkiln.ir.stage import Loops
from tensorkiln.ir.types import identity_of
from tensorkiln.targets.cuda.loops import LONGEST_UNROLLED
from tensorkiln.targets.cuda.tactic import loads_in

#: The most points in the windows of all of a thread's results.
_MOST_POINTS = 100
#: From this many loads on, a window's time is theirs, and not that of the launch.
_MANY_LOADS = 2**21


def _written_out(stage: Loops) -> Loops:
    """Each reduction as a chain, in the order that the loop would take."""
    points = list(itertools.product(*(range(dims.resolve(axis.extent)) for axis in stage.inner)))
    chains: dict[Expr, Expr] = {}
    for node in (node for node in stage.nodes if node.op == "reduce"):
        total = expr.const(identity_of(node.data[0], node.dtype), node.dtype)
        for point in points:
            here = Substitution(dict(zip(stage.inner, point)))
            fn, terms = expr.reduction_step(node.data[0], [here(term) for term in node.args])
            total = Expr(fn, node.dtype, [*terms, total])
        chains[node] = total
    return stage.substituted(Substitution(nodes=chains), inner=())


def _stacked(stage: Loops, axis: Axis, count: int) -> Loops:
    """Each point does the work of `count` neighbours along the axis. Loads that those share are then one."""
    fewer = Axis(axis.name, axis.extent // count)
    copies = (stage.substituted(Substitution({axis: fewer.dim * count + n})) for n in range(count))
    axes = tuple(fewer if each == axis else each for each in stage.axes)
    return replace(stage, axes=axes, stores=tuple(store for copy in copies for store in copy.stores))


def stacked_windows(stage: Loops, sizes: Sizes) -> Iterator[tuple[Loops, int]]:
    """Equal stages that load less and have no loop, each with a number of points for a block."""
    window = [axis.extent for axis in stage.inner]
    is_window = bool(window) and stage.inner[0] not in stage.axes and not stage.scans and not stage.scatters
    if not is_window or not all(isinstance(size, int) for size in window):
        return
    points, results = (
        math.prod(dims.resolve_shape(window)),
        dims.resolve(dims.product(a.extent for a in stage.axes), sizes),
    )
    is_looped = points > LONGEST_UNROLLED
    if not 1 < points <= _MOST_POINTS // 2 or (points * results < _MANY_LOADS and not is_looped):
        return
    flat, blocks = _written_out(stage), (1024, 512) if points <= 9 else (512, 256)
    if is_looped:
        yield flat, 256

    def loads(each: Loops) -> int:
        return len(loads_in(each.untapped.expressions))

    # The last axis is left to the threads, which read it in vectors.
    options = [
        (axis, counts)
        for axis in stage.axes[:-1]
        if isinstance(axis.extent, int)
        and (
            counts := [n for n in (4, 2, 7, 3, 5) if axis.extent % n == 0 and n * points <= _MOST_POINTS][:2]
        )
    ]
    if options:
        axis, counts = min(options, key=lambda each: loads(_stacked(flat, each[0], each[1][0])) / each[1][0])
        yield from itertools.product((_stacked(flat, axis, count) for count in counts), blocks)
