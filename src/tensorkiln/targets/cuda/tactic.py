"""What the CUDA tactics share: making hooks, and packaging them with a kernel."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensorkiln.ir import dims, expr
from tensorkiln.ir.dims import Axis, Dim
from tensorkiln.ir.expr import Expr
from tensorkiln.ir.narrow import BF16, FP8
from tensorkiln.ir.stage import Attention, Contraction, Stage, result, stride
from tensorkiln.ir.types import BOOL, F32, I32, DType
from tensorkiln.targets.cuda.boxes import Box
from tensorkiln.targets.cuda.source import Source
from tensorkiln.targets.cuda.spelling import PREAMBLE, Hook, TritonSpeller, triton_type

#: Gluon has the same functions as Triton, for blocks that have a layout.
_GLUON = """\
from triton.experimental.gluon import language as tl
from triton.experimental.gluon.language.nvidia.ampere.async_copy import async_copy_global_to_shared
from triton.experimental.gluon.language.nvidia.hopper import tma
"""


def power_of_two(size: int) -> int:
    """The least that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


def precision_of(stage: Contraction | Attention) -> str:
    """What Triton does with float32 operands."""
    return "tf32" if stage.tf32 else "ieee"


def loads_in(roots: Iterable[Expr]) -> list[Expr]:
    return [node for node in expr.walk(roots) if node.op == "load"]


def are_weights(load: Expr, stage: Stage) -> bool:
    """Whether it may run before the kernel before has ended. A recipe's weights may come from that very kernel."""
    return not stage.writes[0].static and all(node.data.static for node in loads_in([load]))


class Hooks:
    """The hooks of one kernel. `blocks` gives the block size along each axis that has one, or None if it varies."""

    def __init__(self, stage: Stage, blocks: Mapping[Axis, int | None]) -> None:
        self.stage, self.blocks = stage, blocks
        self._maps: list[tuple[str, int]] = []
        self._hooks: list[Hook] = []
        self._lines = [PREAMBLE]

    def add(self, name: str, axes: Sequence[Axis], *others: str) -> TritonSpeller:
        """A hook whose parameters are the positions along `axes`, and `others`. The anchor's is called result."""
        points = {axis: f"p{number}" for number, axis in enumerate(axes)}
        self._hooks.append(hook := Hook(name, [*points.values(), *others]))
        sizes = ((axis, self.blocks.get(axis, 1)) for axis in axes)
        ragged = [axis for axis, size in sizes if not size or dims.mod(axis.extent, size) != 0]
        return TritonSpeller(hook, self.stage, points, ragged, {result(F32): "result", result(I32): "result"})

    def define(self, name: str, dtype: DType) -> None:
        self._lines.append(f"{name} = {triton_type(dtype)}")

    def sizes(self, *sizes: Dim) -> None:
        scope = self.add("SIZES", [])
        scope.hook.write(f"return {', '.join(scope.position(size) for size in sizes)}")

    def operand(self, name: str, axes: Sequence[Axis], value: Expr) -> None:
        scope = self.add(name, axes)
        scope.hook.write(f"return {scope.operand(value)}")

    def copy(self, name: str, axes: Sequence[Axis], load: Expr) -> None:
        self._lines.append(_GLUON)
        self.add(name, axes, "destination").copy(load, "destination")

    def copy_box(self, name: str, axes: Sequence[Axis], box: Box, shape: Sequence[int]) -> None:
        """To the start of a block of this shape. The box alone says how many rows are written."""
        self._lines.append(_GLUON)
        dtype, rank = self.stage.reads[box.map.read].dtype, len(box.corner)
        shape, scope = [*[1] * rank, *shape][-rank:], self.add(name, axes, "maps", "barrier", "block")
        corner = ", ".join(map(scope.position, reversed(box.corner)))
        layout = f"NVMMASharedLayout({box.map.box[0] * dtype.itemsize}, {8 * dtype.itemsize}, {rank})"
        block = f"block._reinterpret(block.dtype, {shape}, tl.{layout})"
        scope.hook.write(
            f"tma.async_copy_global_to_shared(maps[{len(self._maps)}], [{corner}], barrier, {block})"
        )
        self._maps.append((f"tensordesc<{_short_name(dtype)}{shape},{layout}>", box.map.parameters))

    def preload(self, name: str, axes: Sequence[Axis], loads: Sequence[Expr]) -> dict[Expr, str]:
        """LOAD_NAME makes these loads. A later hook, with their tuple as its parameter `name`, knows them so."""
        scope = self.add(f"LOAD_{name.upper()}", axes)
        scope.hook.write(f"return {', '.join([*map(scope, loads), 'tl.program_id(0)'])},")
        return {load: f"{name}[{number}]" for number, load in enumerate(loads)}

    def prefetches(self, axes: Sequence[Axis]) -> None:
        """Of what the stores read that is as large as what they write."""
        scope = self.add("PREFETCH", axes)
        for load in loads_in(store.value for store in self.stage.stores):
            if (
                not load.data.static
                and len(loads_in([load])) == 1
                and stride(load.indices[0], axes[-1]) == 1
                and axes[-2] in load.free
            ):
                scope.prefetch(load)
        scope.hook.write("return")

    def stores(self, axes: Sequence[Axis], loads_early: bool, before_the_wait: bool = True) -> None:
        """If there are registers for it, what the stores read is loaded before the anchor is computed."""
        values = [store.value for store in self.stage.stores]
        loads = loads_in(values) if loads_early else []
        weights = [load for load in loads if before_the_wait and are_weights(load, self.stage)]
        known = self.preload("weights", axes, weights)
        known |= self.preload("tensors", axes, [load for load in loads if load not in weights])
        scope = self.add("STORE", axes, "result", "weights", "tensors")
        scope.known |= known
        # Every load comes before the first store, which Triton must assume could change them.
        scope.hoist(values, [])
        for store in sorted(self.stage.stores, key=lambda store: store.role == "flag"):
            scope.store(store, axes)

    def source(
        self, kernel: str, warps: int, stages: int, /, registers: int | None = None, **constants: Any
    ) -> Source:
        pointers = [f"*{_short_name(buffer.dtype)}" for buffer in self.stage.buffers]
        lines = [*dict.fromkeys(self._lines), f"WARPS = tl.constexpr({warps})", *map(str, self._hooks)]
        types, maps = (*pointers, *["i32"] * len(self.stage.symbols)), tuple(kind for kind, _ in self._maps)
        if maps:
            places = itertools.accumulate((count for _, count in self._maps[:-1]), initial=0)
            names = (f"{kernel.partition('.')[2]}_param_{place}" for place in places)
            text = "".join(f"prefetch.param.tensormap [{name}]; " for name in names)
            constants["map_prefetches"] = f"{text}mov.u32 $0, 0;"
        return Source(kernel, "\n\n".join(lines) + "\n", constants, types, warps, stages, registers, maps)


def _short_name(dtype: DType) -> str:
    special = {BOOL: "i8", BF16: "bf16", FP8: "fp8e4nv"}
    return special.get(dtype) or f"{'fp' if dtype.kind == 'f' else dtype.kind}{8 * dtype.itemsize}"
