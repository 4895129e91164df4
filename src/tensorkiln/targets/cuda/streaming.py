"""The tactic for products on Hopper, through the Gluon kernels."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tensorkiln.ir import dims
from tensorkiln.ir.dims import Dim
from tensorkiln.ir.narrow import BF16
from tensorkiln.ir.stage import Contraction, stride
from tensorkiln.ir.types import F16, I8
from tensorkiln.runtime.plan import TensorMap
from tensorkiln.targets.base import is_static, part_axis
from tensorkiln.targets.cuda.boxes import Box, box_of
from tensorkiln.targets.cuda.hardware import Hardware
from tensorkiln.targets.cuda.packing import Packing
from tensorkiln.targets.cuda.patches import Patches
from tensorkiln.targets.cuda.source import Source
from tensorkiln.targets.cuda.tactic import Hooks, power_of_two


def _run(stage: Contraction) -> int:
    """How many activations a thread can copy at once, up to 16 bytes; 0 if that is under the 4 that a copy needs."""
    a, k = stage.a, stage.k
    if a.op != "load" or stride(a.indices[0], k) != 1 or not isinstance(k.extent, int):
        return 0
    if any(k in dims.free(guard) for guard in a.indices[1:]):
        return 0
    run = math.gcd(16 // a.dtype.itemsize, k.extent, *dims.terms(a.indices[0] - k.dim).values())
    return run if run * a.dtype.itemsize >= 4 else 0


def _stored_at_once(stage: Contraction) -> int:
    """A thread stores 16 bytes at once. More would leave gaps between its neighbours' stores."""
    return 16 // max(store.buffer.dtype.itemsize for store in stage.stores if store.role == "result")


@dataclass(frozen=True)
class Streamed:
    """Tiles of m by n that step through k, in `parts`. Each operand has a ring of stages in shared memory.

    With `blocks`, that many take the tiles in turn. With a `patch`, the copy engine fetches the activations too,
    and a tile's rows are a patch of pixels with those sides.
    """

    m: int
    n: int
    k: int
    parts: int
    warps: int
    a_stages: int
    b_stages: int
    blocks: int = 0
    patch: tuple[int, ...] = ()

    @staticmethod
    def suits(stage: Contraction, gpu: Hardware) -> bool:
        """A recipe's weights may come from the kernel before it, so it could not load them early."""
        axes = [stage.axes[0], stage.axes[2], stage.tap, stage.k]
        has_weights = is_static(stage.b, axes) and all(x.extent for x in axes) and not stage.writes[0].static
        return gpu.capability == 90 and stage.a.dtype in (F16, BF16, I8) and has_weights and bool(_run(stage))

    @property
    def widths(self) -> tuple[int, ...]:
        """Of the panels."""
        first = power_of_two(self.n + 1) // 2
        return (first, self.n - first)[: 1 + (self.n > first)]

    @property
    def loads_early(self) -> bool:
        return self.m * self.n <= 2048 * self.warps

    def packing(self, stage: Contraction) -> Packing:
        return Packing(self.k, min(_stored_at_once(stage) // 2, self.widths[-1] // 8) if self.m >= 64 else 1)

    def _patches(self, stage: Contraction) -> Patches:
        return Patches(stage, self.patch or (self.m,))

    def can_copy(self, stage: Contraction) -> bool:
        return not self.patch or bool(self._patches(stage).box(self.k))

    def _counts(self, stage: Contraction) -> list[Dim]:
        across, along = dims.ceildiv(stage.axes[2].extent, self.n), dims.ceildiv(stage.k.extent, self.k)
        return [self._patches(stage).axis.extent, across, along]

    def _steps(self, stage: Contraction) -> int:
        return dims.resolve(stage.tap.extent * dims.ceildiv(stage.k.extent, self.k)) // self.parts

    def keeps_weights(self, stage: Contraction) -> bool:
        """Whether a block loads all of its weights once."""
        has_one_column = not self.blocks or (
            stage.axes[0].extent * self.parts == 1
            and dims.mod(self.blocks, dims.ceildiv(stage.axes[2].extent, self.n)) == 0
        )
        return has_one_column and self.b_stages == self._steps(stage)

    def _tiles(self, stage: Contraction) -> Dim:
        return stage.axes[0].extent * self.parts * dims.product(self._counts(stage)[:2])

    def tasks(self, stage: Contraction) -> Dim:
        return dims.minimum(self._tiles(stage), self.blocks) if self.blocks else self._tiles(stage)

    def _boxes(self, stage: Contraction) -> list[Box]:
        """Of each panel's weights, then of any patch."""
        packing = self.packing(stage)
        (slab, row, line), load = packing.axes(stage), packing.load(stage)
        length = dims.resolve(line.extent)
        slabs = self.k // length * (self.b_stages if self.keeps_weights(stage) else 1)
        boxes = [box_of(stage, load, {slab: slabs, row: width, line: length}) for width in self.widths]
        boxes += [self._patches(stage).box(self.k)] if self.patch else []
        assert all(boxes)
        return list(filter(None, boxes))

    def maps(self, stage: Contraction) -> tuple[TensorMap, ...]:
        return tuple(box.map for box in self._boxes(stage))

    def source(self, stage: Contraction, gpu: Hardware) -> Source:
        (batch, m, n), counts, keeps_weights = stage.axes, self._counts(stage), self.keeps_weights(stage)
        patches, packing, boxes = self._patches(stage), self.packing(stage), self._boxes(stage)
        hooks = Hooks(
            stage, {m: self.m if patches.lengths == (self.m,) else None, n: self.n, stage.k: self.k}
        )
        hooks.sizes(*(dims.maximum(count, 1) for count in counts[:2]), self._tiles(stage))
        patches.write_rows(hooks, self.m)
        line, nbytes = boxes[0].map.box[0], self.k * stage.a.dtype.itemsize
        for panel, (box, width) in enumerate(zip(boxes, self.widths)):
            hooks.copy_box(f"COPY_B{panel}", packing.axes(stage), box, [self.k // line, width, line])
        if self.patch:
            hooks.copy_box("COPY_A", [batch, patches.axis, stage.tap, stage.k], boxes[-1], [self.m, self.k])
        else:
            hooks.copy("COPY_A", [batch, m, stage.tap, stage.k], stage.a)
        hooks.stores([part_axis(self.parts), batch, m, n], self.loads_early, keeps_weights or not self.blocks)
        hooks.prefetches([part_axis(self.parts), batch, m, n])
        hooks.define("operands", stage.a.dtype)
        hooks.define("sums", stage.dtype)
        # The copying warps hand their registers to the others, so the block's share must be stated.
        together = 2 if self.warps == 4 else 1
        return hooks.source(
            "hopper.persistent" if self.blocks else "hopper.streamed",
            self.warps,
            1,
            2048 // (together * (self.warps + 4)) // 8 * 8 if self.blocks else None,
            **vars(self),
            boxed=bool(self.patch),
            widths=self.widths,
            pairs=packing.pairs,
            slabs=self.k // line,
            run=min(_stored_at_once(stage), 8),
            steps=self._steps(stage),
            k_blocks=counts[2],
            a_run=_run(stage),
            a_bytes=math.prod(self.patch) * nbytes if self.patch else 0,
            b_bytes=self.n * nbytes,
            loads_early=self.loads_early,
            keeps_weights=keeps_weights,
        )
