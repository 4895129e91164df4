"""What the CUDA tactics share: making hooks, and packaging them with a kernel."""

from collections.abc import Mapping, Sequence

from tensorkiln.ir import dims
from tensorkiln.ir.dims import Axis, Dim
from tensorkiln.ir.expr import Expr
from tensorkiln.ir.narrow import BF16, FP8
from tensorkiln.ir.stage import Attention, Contraction, Stage, result
from tensorkiln.ir.types import BOOL, F32, I32, DType
from tensorkiln.targets.cuda.source import Source
from tensorkiln.targets.cuda.spelling import PREAMBLE, Hook, TritonSpeller


def power_of_two(size: int) -> int:
    """The least that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


def precision_of(stage: Contraction | Attention) -> str:
    """What Triton does with float32 operands."""
    return "tf32" if stage.tf32 else "ieee"


class Hooks:
    """The hooks of one kernel. `blocks` gives the block size along each axis that has one."""

    def __init__(self, stage: Stage, blocks: Mapping[Axis, int]) -> None:
        self.stage, self.blocks = stage, blocks
        self._hooks: dict[str, Hook] = {}

    def add(self, name: str, axes: Sequence[Axis], takes_result: bool = False) -> TritonSpeller:
        """A hook whose parameters are the positions along `axes`, and then the anchor's result."""
        points = {axis: f"p{number}" for number, axis in enumerate(axes)}
        hook = self._hooks[name] = Hook(name, [*points.values(), *["result"] * takes_result])
        ragged = [axis for axis in axes if dims.mod(axis.extent, self.blocks.get(axis, 1)) != 0]
        known = {result(dtype): "result" for dtype in (F32, I32) if takes_result}
        return TritonSpeller(hook, self.stage, points, ragged, known)

    def sizes(self, *sizes: Dim) -> None:
        scope = self.add("SIZES", [])
        scope.hook.write(f"return {', '.join(scope.position(size) for size in sizes)}")

    def operand(self, name: str, axes: Sequence[Axis], value: Expr) -> None:
        scope = self.add(name, axes)
        scope.hook.write(f"return {scope.operand(value)}")

    def stores(self, axes: Sequence[Axis]) -> None:
        scope = self.add("STORE", axes, takes_result=True)
        # Every load comes before the first store, which Triton must assume could change them.
        scope.hoist([store.value for store in self.stage.stores], [])
        for store in sorted(self.stage.stores, key=lambda store: store.role == "flag"):
            scope.store(store, axes)

    def source(self, kernel: str, warps: int, stages: int, **constants: int | str) -> Source:
        types = [f"*{_short_name(buffer.dtype)}" for buffer in self.stage.buffers] + ["i32"] * len(
            self.stage.symbols
        )
        text = "\n\n".join([PREAMBLE, *map(str, self._hooks.values())]) + "\n"
        return Source(kernel, text, tuple(self._hooks), constants, tuple(types), warps, stages)


def _short_name(dtype: DType) -> str:
    special = {BOOL: "i8", BF16: "bf16", FP8: "fp8e4nv"}
    return special.get(dtype) or f"{'fp' if dtype.kind == 'f' else dtype.kind}{8 * dtype.itemsize}"
