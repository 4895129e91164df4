"""The tactic for depthwise convolutions and pools whose windows overlap."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorkiln.ir import dims, expr
from tensorkiln.ir.dims import Axis, Dim, Sizes
from tensorkiln.ir.expr import Expr, Substitution
from tensorkiln.ir.stage import Loops, stride
from tensorkiln.ir.types import I8, I32, U8, identity_of
from tensorkiln.targets.cpu.dots import dot_for
from tensorkiln.targets.cpu.emit import Int, Variable
from tensorkiln.targets.cpu.isa import Isa
from tensorkiln.targets.cpu.spelling import LlvmSpeller

_LARGEST_WINDOW = 25
#: A task has about this many elements.
_TASK_SIZE = 2048


def is_window(stage: Loops, isa: Isa, sizes: Sizes) -> bool:
    """Whether it is one reduction of a fixed size for each pixel and channel, which reads the channels in line."""
    folds = [node for node in stage.nodes if node.op in expr.FOLDS]
    if (
        [node.op for node in folds] != ["reduce"]
        or stage.scatters
        or len(stage.axes) < 2
        or stage.outer != stage.axes
    ):
        return False
    return (
        all(isinstance(axis.extent, int) for axis in stage.inner)
        and all(
            stride(index, stage.axes[-1]) in (0, 1) for node in expr.walk(folds) for index in node.indices
        )
        and dims.resolve(stage.axes[-1].extent, sizes) >= isa.lanes
    )


def _word(parts: Sequence[Expr]) -> Expr:
    shifted = (x.bitcast(U8).cast(I32).apply("shl", 8 * number) for number, x in enumerate(parts))
    return functools.reduce(operator.or_, shifted)


def _bytes_of(window: Expr, isa: Isa) -> list[Expr]:
    """The operands, if it is a sum of products of bytes that one instruction takes four of."""
    if window.data[0] != "dot" or window.dtype != I32 or any(x.op != "cast" for x in window.args):
        return []
    a, b = (x.args[0] for x in window.args)
    return [a, b] if dot_for(a.dtype, isa) in ("vnni", "sdot") and b.dtype == I8 else []


def _steps(stage: Loops, window: Expr, isa: Isa) -> Iterator[tuple[str, Sequence[Expr]]]:
    """(fn, terms): in turn, the total becomes fn(*terms, total)."""
    places = itertools.product(*(range(dims.resolve(axis.extent)) for axis in stage.inner))
    moves = [Substitution(dict(zip(stage.inner, place))) for place in places]
    if not (operands := _bytes_of(window, isa)):
        yield from (expr.reduction_step(window.data[0], list(map(move, window.args))) for move in moves)
        return
    # A word holds bytes of one column of the window, so that the next pixel can use it again.
    columns = dims.resolve(stage.inner[-1].extent)
    for column in (moves[number::columns] for number in range(columns)):
        for start in range(0, len(column), 4):
            yield "dot4", [_word([move(x) for move in column[start : start + 4]]) for x in operands]


def _written_out(stage: Loops, isa: Isa) -> tuple[Loops, dict[Expr, Expr]]:
    """The stage with no reduction, and for the terms that have one, the term that they become at the next pixel."""
    (window,) = (node for node in stage.nodes if node.op == "reduce")
    pixel, total = stage.axes[-2], expr.const(identity_of(window.data[0], window.dtype), window.dtype)
    terms = []
    for fn, operands in _steps(stage, window, isa):
        total = total.call(fn, *operands, total)
        factors = operands[0].args if fn == "add" and window.data[0] == "dot" else operands
        terms += [x for x in factors if pixel in x.free]
    # Terms are compared at a pixel that has a next one, which settles some of their bounds checks.
    earlier = Axis("earlier", dims.maximum(pixel.extent - 1, 0)).dim
    here, onward = Substitution({pixel: earlier}), Substitution({pixel: earlier + 1})
    by_value = {here(term): term for term in terms}
    successors = {term: by_value[onward(term)] for term in terms if onward(term) in by_value}
    return stage.substituted(Substitution(nodes={window: total}), inner=()), successors


@dataclass(frozen=True)
class Sliding:
    """Takes `width` channels along a row of pixels. The weights stay in registers, and so does what the next
    window shares with this one. A task is `vectors` of those."""

    width: int
    vectors: int

    @classmethod
    def candidates(cls, stage: Loops, isa: Isa, sizes: Sizes) -> Iterator[Sliding]:
        if not is_window(stage, isa, sizes):
            return
        pixels, channels = dims.resolve_shape([axis.extent for axis in stage.axes[-2:]], sizes)
        taps = dims.resolve(dims.product(axis.extent for axis in stage.inner))
        if taps <= _LARGEST_WINDOW and _written_out(stage, isa)[1]:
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
        plain, successors = _written_out(stage, f.isa)
        # All but the last pixels need no check for the right edge.
        inside = Axis("inside", dims.maximum(pixel.extent - dims.resolve(stage.inner[-1].extent) // 2, 0))
        runs = [(inside, 0), (pixel, inside.extent)]
        for scope in root.at(dict(zip(others, point))).vectors(
            channel, self.width, piece * self.vectors, self.vectors
        ):
            scope.hoist(plain.expressions, [pixel])
            first = scope.at({pixel: 0})
            carried = {term: Variable(f, f.splat(first(term), self.width)) for term in successors}
            for axis, start in runs:
                move = Substitution({pixel: axis.dim})
                with f.loop(scope.position(start), scope.position(axis.extent)) as position:
                    here = scope.at({axis: position})
                    here.known |= {move(term): variable.get() for term, variable in carried.items()}
                    for store in plain.substituted(move).stores:
                        here.store(store)
                    for term, variable in carried.items():
                        variable.set(f.splat(here(move(successors[term])), self.width))
