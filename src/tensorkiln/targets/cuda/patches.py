"""The rows of a product's tile as a patch of pixels, which the copy engine can fetch for each tap."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from functools import cached_property

from tensorkiln.ir import dims, expr
from tensorkiln.ir.dims import Axis, Shape
from tensorkiln.ir.expr import Substitution
from tensorkiln.ir.stage import Contraction
from tensorkiln.targets.cuda.boxes import Box, box_of
from tensorkiln.targets.cuda.tactic import Hooks


@functools.cache
def fewest(sides: tuple[int, ...], rows: int) -> tuple[int, tuple[int, ...]]:
    """The fewest patches of at most so many pixels that cover the images, and their sides; the widest of equals."""
    if not sides:
        return 1, ()
    options = []
    for width in range(min(sides[-1], rows), 0, -1):
        count, others = fewest(sides[:-1], rows // width)
        options.append((count * -(-sides[-1] // width), (*others, width)))
    return min(options, key=lambda option: option[0])


@dataclass(frozen=True)
class Patches:
    """Each has these `lengths` along the images' sides. With one length, it is a run of rows."""

    stage: Contraction
    lengths: tuple[int, ...]

    @property
    def _sides(self) -> Shape:
        return self.stage.images if len(self.lengths) > 1 else (self.stage.axes[1].extent,)

    @cached_property
    def _counts(self) -> Shape:
        return tuple(map(dims.ceildiv, self._sides, self.lengths))

    @cached_property
    def axis(self) -> Axis:
        """That numbers them."""
        return Axis("patch", dims.product(self._counts))

    @property
    def _corner(self) -> Shape:
        return tuple(
            at * length for at, length in zip(dims.unflatten(self.axis.dim, self._counts), self.lengths)
        )

    def box(self, depth: int) -> Box | None:
        """Of the activations."""
        stage, pixel = self.stage, [Axis(f"side{number}", side) for number, side in enumerate(self._sides)]
        load = Substitution({stage.axes[1]: dims.flatten([axis.dim for axis in pixel], self._sides)})(stage.a)
        if not (box := box_of(stage, load, dict(zip(pixel, self.lengths)) | {stage.k: depth})):
            return None
        return box._replace(
            corner=tuple(dims.substitute(x, dict(zip(pixel, self._corner))) for x in box.corner)
        )

    def write_rows(self, hooks: Hooks, rows: int) -> None:
        """The hook that gives m for each row of a tile. It is past the end for one that has no pixel."""
        row, (first, *others) = Axis("row", rows), self.lengths
        # The first side does not wrap, so that rows beyond the patch fall outside it.
        within = (row.dim // math.prod(others), *dims.unflatten(row.dim % math.prod(others), others))
        pixel, scope = [a + b for a, b in zip(self._corner, within)], hooks.add("ROWS", [self.axis, row])
        m = scope.position(dims.flatten(pixel, self._sides))
        limits = [first - 1 - within[0], *(side - 1 - at for side, at in zip(self._sides[1:], pixel[1:]))]
        if inside := scope.holds(expr.undecided(limits)):
            m = f"tl.where({' & '.join(inside)}, {m}, {scope.position(self.stage.axes[1].extent)})"
        scope.hook.write(f"return {m}")
