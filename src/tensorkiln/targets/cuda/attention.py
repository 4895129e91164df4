"""Flash attention."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tensorkiln.ir import dims
from tensorkiln.ir.dims import Dim, Sizes
from tensorkiln.ir.narrow import BF16
from tensorkiln.ir.stage import Attention
from tensorkiln.ir.types import F16, F32
from tensorkiln.runtime.plan import TensorMap
from tensorkiln.targets.cuda.boxes import Box, box_of
from tensorkiln.targets.cuda.hardware import Hardware
from tensorkiln.targets.cuda.source import Source
from tensorkiln.targets.cuda.tactic import Hooks, loads_in, power_of_two, precision_of


def _widths(stage: Attention) -> list[int]:
    """Of the blocks that hold a query and a value."""
    return [max(power_of_two(dims.resolve(axis.extent)), 16) for axis in (stage.depth, stage.axes[2])]


def _counts(stage: Attention, sizes: Sizes) -> tuple[int, ...]:
    """Of heads, queries and keys."""
    return dims.resolve_shape([axis.extent for axis in (*stage.axes[:2], stage.key)], sizes)


@dataclass(frozen=True)
class _Blocks:
    """A task has so many queries, and goes through the keys so many at a time."""

    queries: int
    keys: int

    def tasks(self, stage: Attention) -> Dim:
        return stage.axes[0].extent * dims.ceildiv(stage.axes[1].extent, self.queries)

    def _hooks(self, stage: Attention, warps: int) -> Hooks:
        """All but those that fetch the operands."""
        (head, m, e), key, (depth, width) = stage.axes, stage.key, _widths(stage)
        hooks = Hooks(stage, {m: self.queries, key: self.keys, stage.depth: depth, e: width})
        hooks.sizes(dims.ceildiv(m.extent, self.queries), key.extent)
        masks = hooks.preload("masks", [head, m, key], loads_in([stage.score]))
        scope = hooks.add("SCORE", [head, m, key], "result", "masks")
        scope.known |= masks
        score, real = scope(stage.score), scope.in_range([key])
        scope.hook.write(f'return tl.where({real[0]}, {score}, float("-inf"))' if real else f"return {score}")
        hooks.stores(stage.axes, loads_early=self.queries * width <= 1024 * warps)
        return hooks


@dataclass(frozen=True)
class Flash(_Blocks):
    warps: int
    stages: int

    @classmethod
    def candidates(cls, stage: Attention, gpu: Hardware, sizes: Sizes) -> Iterator[Flash]:
        heads, queries, keys = _counts(stage, sizes)
        options = [(32, 32, 4, 2), (64, 32, 4, 2), (16, 64, 4, 2)]
        if stage.q.dtype != F32:
            few = [(64, 128, 4, 2), (32, 128, 4, 2), (16, 128, 4, 2), (16, 128, 8, 2), (32, 128, 8, 2)]
            few += [(16, 256, 8, 1), (32, 256, 8, 1), (64, 256, 4, 1), (64, 256, 8, 1)] * (keys > 128)
            many = [
                (64, 64, 4, 3),
                (128, 64, 8, 3),
                (128, 64, 4, 3),
                (64, 32, 4, 3),
                (64, 128, 4, 2),
                (128, 128, 8, 2),
            ]
            options = few + many[:1] if heads * queries < 64 * gpu.multiprocessors else many
        # The smallest is there for wide heads on GPUs with little shared memory.
        fitted = (
            cls(min(m, max(power_of_two(queries), 16)), min(n, max(power_of_two(keys), 16)), warps, stages)
            for m, n, warps, stages in [*options, (16, 16, 4, 1)]
        )
        yield from dict.fromkeys(fitted)

    def source(self, stage: Attention, gpu: Hardware) -> Source:
        (head, m, e), key, d, (depth, width) = stage.axes, stage.key, stage.depth, _widths(stage)
        hooks = self._hooks(stage, self.warps)
        hooks.operand("LOAD_Q", [head, m, d], stage.q)
        hooks.operand("LOAD_K", [head, d, key], stage.k)
        hooks.operand("LOAD_V", [head, key, e], stage.v)
        options = {
            "depth": depth,
            "width": width,
            "zero_nan": stage.zero_nan,
            "precision": precision_of(stage),
        }
        return hooks.source(
            "kernels.attention", self.warps, self.stages, None, overlaps=gpu.overlaps, **options, **vars(self)
        )


@dataclass(frozen=True)
class Spread(_Blocks):
    """For few queries on Hopper: a warp has 16 of them, and one of the `shares` of each block of keys."""

    shares: int

    @classmethod
    def candidates(cls, stage: Attention, gpu: Hardware, sizes: Sizes) -> Iterator[Spread]:
        heads, queries, keys = _counts(stage, sizes)
        if gpu.capability != 90 or stage.q.dtype not in (F16, BF16) or max(_widths(stage)) > 128:
            return
        block = min(max(power_of_two(keys), 32), 256)
        fitting = [n for n in (16, 32, 64) if heads * -(-queries // n) <= 1.25 * gpu.multiprocessors]
        for rows, share in itertools.product(fitting[:2], (32, 64, 16)):
            tactic = cls(rows, block, block // share)
            fits = 2 <= tactic.warps <= 8 and share <= block and rows <= power_of_two(max(queries, 16))
            if fits and all(tactic._boxes(stage)):
                yield tactic

    @property
    def warps(self) -> int:
        return self.shares * self.queries // 16

    def _boxes(self, stage: Attention) -> list[Box | None]:
        (_, m, e), (depth, width) = stage.axes, _widths(stage)
        return [
            box_of(stage, stage.q, {m: self.queries if m.extent != 1 else 1, stage.depth: depth}),
            box_of(stage, stage.k, {stage.key: self.keys, stage.depth: depth}),
            box_of(stage, stage.v, {stage.key: self.keys, e: width}),
        ]

    def maps(self, stage: Attention) -> tuple[TensorMap, ...]:
        return tuple(box.map for box in self._boxes(stage) if box)

    def source(self, stage: Attention, gpu: Hardware) -> Source:
        (head, m, e), key, d, (depth, width) = stage.axes, stage.key, stage.depth, _widths(stage)
        hooks = self._hooks(stage, self.warps)
        q, k, v = filter(None, self._boxes(stage))
        hooks.copy_box("COPY_Q", [head, m, d], q, [self.queries, depth])
        hooks.copy_box("COPY_K", [head, key, d], k, [self.keys, depth])
        hooks.copy_box("COPY_V", [head, key, e], v, [self.keys, width])
        hooks.define("operands", stage.q.dtype)
        return hooks.source(
            "hopper_attention.attention",
            self.warps,
            1,
            **vars(self),
            depth=depth,
            width=width,
            zero_nan=stage.zero_nan,
            run=min(max(self.queries * width // (32 * self.warps), 1), 8),
            query_bytes=2 * depth * math.prod(q.map.box[1:]),
            has_more_keys=not dims.at_most(key.extent, self.keys),
        )
