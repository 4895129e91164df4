"""The tactic for a map that weaves a few planes together, as when an image becomes channels-last."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tensorkiln.ir import dims
from tensorkiln.ir.dims import Axis, Dim, Sizes
from tensorkiln.ir.expr import Substitution
from tensorkiln.ir.stage import Loops, stride
from tensorkiln.targets.cpu.emit import Int
from tensorkiln.targets.cpu.isa import Isa
from tensorkiln.targets.cpu.spelling import Lanes, LlvmSpeller

_MOST_PLANES = 4
#: The vectors of each plane in a task.
_VECTORS = 32


@dataclass(frozen=True)
class Interleaving:
    """Computes a vector along the last axis but one for each point of the last, and stores them as one."""

    lanes: int

    @classmethod
    def candidates(cls, stage: Loops, isa: Isa, sizes: Sizes) -> Iterator[Interleaving]:
        if stage.inner or stage.scatters or len(stage.axes) < 2:
            return
        pixel, plane = stage.axes[-2:]
        stores = [store for store in stage.stores if store.role != "flag"]
        are_woven = all(
            (stride(s.offset, pixel), stride(s.offset, plane)) == (plane.extent, 1) for s in stores
        )
        are_planar = all(
            stride(node.indices[0], pixel) in (0, 1) for node in stage.nodes if node.op == "load"
        )
        is_long = dims.resolve(pixel.extent, sizes) >= isa.lanes
        if plane.extent in range(2, _MOST_PLANES + 1) and are_woven and are_planar and is_long:
            yield cls(isa.lanes)

    def _extents(self, stage: Loops) -> list[Dim]:
        *others, pixels, _ = (axis.extent for axis in stage.axes)
        return [*others, dims.ceildiv(pixels, _VECTORS * self.lanes)]

    def tasks(self, stage: Loops) -> Dim:
        return dims.product(self._extents(stage))

    def emit(self, stage: Loops, root: LlvmSpeller, task: Int) -> None:
        f, (*others, pixel, plane) = root.f, stage.axes
        *point, piece = root.unflatten(task, self._extents(stage))
        outer, count = root.at(dict(zip(others, point))), dims.resolve(plane.extent)
        element = Axis("element", pixel.extent * count)
        woven = Substitution({pixel: element.dim // count, plane: element.dim % count})
        planes = [stage.substituted(Substitution({plane: number})).stores for number in range(count)]
        for scope in outer.vectors(pixel, self.lanes, piece * _VECTORS, _VECTORS):
            mask = scope.mask and f.interleave([scope.mask] * count)
            for store, *of_each in zip(stage.stores, *planes):
                if store.role != "result":
                    for each in of_each:
                        scope.store(each)
                    continue
                whole = outer.at({}, Lanes(element, count * self.lanes, scope.block, mask))
                whole.known[store.value] = f.interleave(
                    [f.splat(scope(each.value), self.lanes) for each in of_each]
                )
                whole.store(replace(store, offset=woven.dim(store.offset)))
