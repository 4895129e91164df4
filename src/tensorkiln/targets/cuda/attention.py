"""Flash attention."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tensorkiln.ir import dims, expr
from tensorkiln.ir.dims import Dim, Sizes
from tensorkiln.ir.expr import Expr, Substitution
from tensorkiln.ir.stage import Attention
from tensorkiln.ir.types import F32
from tensorkiln.targets.cuda.hardware import Hardware
from tensorkiln.targets.cuda.source import Source
from tensorkiln.targets.cuda.tactic import Hooks, loads_in, power_of_two, precision_of


def _without_division(score: Expr) -> Expr:
    """By a constant. Its reciprocal is off by a rounding in float32, which is nothing beside 16-bit operands."""
    change = Substitution()
    for node in expr.walk([score]):
        if (
            node.op == "div"
            and node.dtype == F32
            and node.args[1].op == "const"
            and 1e-30 < abs(node.args[1].data) < 1e30
        ):
            change.nodes[node] = change(node.args[0]) * (1 / node.args[1].data)
    return change(score)


@dataclass(frozen=True)
class Flash:
    queries: int
    keys: int
    warps: int
    stages: int

    @classmethod
    def candidates(cls, stage: Attention, gpu: Hardware, sizes: Sizes) -> Iterator[Flash]:
        heads, queries, keys = dims.resolve_shape([a.extent for a in (*stage.axes[:2], stage.key)], sizes)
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

    def tasks(self, stage: Attention) -> Dim:
        return stage.axes[0].extent * dims.ceildiv(stage.axes[1].extent, self.queries)

    def source(self, stage: Attention, gpu: Hardware) -> Source:
        (head, m, e), key, d = stage.axes, stage.key, stage.depth
        depth, width = (max(power_of_two(dims.resolve(axis.extent)), 16) for axis in (d, e))
        if stage.q.dtype != F32:
            stage = replace(stage, score=_without_division(stage.score))
        hooks = Hooks(stage, {m: self.queries, key: self.keys, d: depth, e: width})
        hooks.sizes(dims.ceildiv(m.extent, self.queries), key.extent)
        hooks.operand("LOAD_Q", [head, m, d], stage.q)
        hooks.operand("LOAD_K", [head, d, key], stage.k)
        hooks.operand("LOAD_V", [head, key, e], stage.v)
        masks = hooks.preload("masks", [head, m, key], loads_in([stage.score]))
        scope = hooks.add("SCORE", [head, m, key], "result", "masks")
        scope.known |= masks
        score, real = scope(stage.score), scope.in_range([key])
        scope.hook.write(f'return tl.where({real[0]}, {score}, float("-inf"))' if real else f"return {score}")
        hooks.stores(stage.axes, loads_early=self.queries * width <= 1024 * self.warps)
        options = {
            "depth": depth,
            "width": width,
            "zero_nan": stage.zero_nan,
            "precision": precision_of(stage),
        }
        return hooks.source(
            "kernels.attention", self.warps, self.stages, None, overlaps=gpu.overlaps, **options, **vars(self)
        )
