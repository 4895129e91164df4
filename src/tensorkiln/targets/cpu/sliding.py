"""The tactic for depthwise convolutions and pools whose windows overlap."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tensorkiln.ir import dims, expr
from tensorkiln.ir.dims import Dim, Sizes
from tensorkiln.ir.expr import Expr, Substitution
from tensorkiln.ir.stage import Loops, stride
from tensorkiln.ir.types import identity_of
from tensorkiln.targets.cpu.emit import Int, Variable
from tensorkiln.targets.cpu.isa import Isa
from tensorkiln.targets.cpu.spelling import LlvmSpeller

_LARGEST_WINDOW = 25
#: A task has about this many elements.
_TASK_SIZE = 2048


def _written_out(stage: Loops) -> tuple[Loops, dict[Expr, Expr]]:
    """The stage with no reduction, and for the terms that have one, the term that they become at the next pixel."""
    (window,) = (node for node in stage.nodes if node.op == "reduce")
    pixel, kind, terms = stage.axes[-2], window.data[0], []
    total = expr.const(identity_of(kind, window.dtype), window.dtype)
    for place in itertools.product(*(range(dims.resolve(axis.extent)) for axis in stage.inner)):
        args = list(map(Substitution(dict(zip(stage.inner, place))), window.args))
        fn, operands = expr.reduction_step(kind, args)
        total = total.call(fn, *operands, total)
        terms += [arg for arg in args if pixel in arg.free]
    onward = Substitution({pixel: pixel.dim + 1})
    successors = {term: onward(term) for term in terms if onward(term) in terms}
    return stage.substituted(Substitution(nodes={window: total}), inner=()), successors


@dataclass(frozen=True)
class Sliding:
    """Takes `width` channels along a row of pixels. The weights stay in registers, and so does what the next
    window shares with this one. A task is `vectors` of those."""

    width: int
    vectors: int

    @classmethod
    def candidates(cls, stage: Loops, isa: Isa, sizes: Sizes) -> Iterator[Sliding]:
        folds, window = (
            [n.op for n in stage.nodes if n.op in expr.FOLDS],
            [axis.extent for axis in stage.inner],
        )
        if folds != ["reduce"] or stage.scatters or len(stage.axes) < 2 or stage.outer != stage.axes:
            return
        if (
            not all(isinstance(n, int) for n in window)
            or math.prod(dims.resolve_shape(window)) > _LARGEST_WINDOW
        ):
            return
        pixels, channels = dims.resolve_shape([axis.extent for axis in stage.axes[-2:]], sizes)
        are_in_line = all(stride(index, stage.axes[-1]) in (0, 1) for index in stage.indices())
        if are_in_line and channels >= isa.lanes and _written_out(stage)[1]:
            for width in (isa.lanes, 2 * isa.lanes)[: 1 + (channels % (2 * isa.lanes) == 0)]:
                # Whole cache lines, even of bytes, so that no two threads write to one.
                least = max(64 // width, 1)
                yield cls(width, max(_TASK_SIZE // max(pixels * width * least, 1), 1) * least)

    def _extents(self, stage: Loops) -> list[Dim]:
        *others, pixels, channels = (axis.extent for axis in stage.axes)
        return [*others, dims.minimum(pixels, 1) * dims.ceildiv(channels, self.vectors * self.width)]

    def tasks(self, stage: Loops) -> Dim:
        return dims.product(self._extents(stage))

    def emit(self, stage: Loops, root: LlvmSpeller, task: Int) -> None:
        f, (*others, pixel, channel) = root.f, stage.axes
        *point, piece = root.unflatten(task, self._extents(stage))
        plain, successors = _written_out(stage)
        for scope in root.at(dict(zip(others, point))).vectors(
            channel, self.width, piece * self.vectors, self.vectors
        ):
            scope.hoist(plain.expressions, [pixel])
            first = scope.at({pixel: 0})
            carried = {term: Variable(f, f.splat(first(term), self.width)) for term in successors}
            with f.loop(0, scope.position(pixel.extent)) as position:
                here = scope.at({pixel: position})
                here.known |= {term: variable.get() for term, variable in carried.items()}
                for store in plain.stores:
                    here.store(store)
                for term, variable in carried.items():
                    variable.set(f.splat(here(successors[term]), self.width))
