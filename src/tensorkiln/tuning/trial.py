"""One kernel on its own, with made-up data: what a tactic is timed on and checked against."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.ir import dims
from tensorkiln.ir.dims import Atom, Sizes
from tensorkiln.ir.expr import FOLDS, Buffer
from tensorkiln.ir.flow import Body
from tensorkiln.ir.narrow import BF16, FP8
from tensorkiln.ir.numeric import NumpySpeller
from tensorkiln.ir.signature import Signature, TensorSpec
from tensorkiln.ir.stage import Stage
from tensorkiln.ir.types import BOOL, F16, F64, I8, U8, Array, is_float
from tensorkiln.runtime.executor import Context, executor_for
from tensorkiln.runtime.plan import Code
from tensorkiln.targets.base import Candidate
from tensorkiln.targets.linking import Linker, Placed

#: A stage is checked at this many random points, a quarter of them on each edge of each axis.
_POINTS = 48
#: Where each point needs long reductions, there are fewer, to stay near this many operations.
_EFFORT = 2**24
_FEWEST_POINTS = 4
#: For a kernel that reads or writes these types.
_TOLERANCES = {F16: 5e-3, BF16: 2e-2, FP8: 5e-3}


def _made_up(buffer: Buffer, size: int, rng: np.random.Generator) -> Array:
    """Small multiples of 1/8, whose sums are exact in any order, so that rounding cannot hide a fault."""
    numbers = rng.integers(-4, 5, min(size, 65521), np.int8)
    if is_float(buffer.dtype) or buffer.dtype == FP8:
        return np.resize((numbers / 8).astype(buffer.dtype), size)
    if (
        buffer.dtype == np.uint16
    ):  # It may hold the bits of a bfloat16, and small numbers would be subnormal ones.
        return np.resize((numbers / 8).astype(BF16).view(np.uint16), size)
    values = numbers > 0 if buffer.dtype == BOOL else numbers if buffer.dtype == I8 else np.abs(numbers)
    return np.resize(values.astype(buffer.dtype), size)


class Trial:
    def __init__(self, stage: Stage, sizes: Sizes) -> None:
        self.stage, self.sizes = stage, sizes
        rng = np.random.default_rng(0)
        self.memory = {b.slot: _made_up(b, dims.resolve(b.size, sizes), rng) for b in stage.reads}
        self.inputs = [self.memory[buffer.slot] for buffer in stage.reads if not buffer.static]
        self.results = [buffer for buffer in stage.writes if buffer not in stage.flags]
        self.points = self._sample(rng)

    def load(
        self, candidate: Candidate, code: Mapping[str, Code], target: str, driver: Code | None
    ) -> Context[Any]:
        """A context whose only segment is the candidate."""
        stage = self.stage
        linker = Linker(code, {b.slot: ("", self.memory[b.slot]) for b in stage.reads if b.static})
        linker.add_segment(
            [Placed(candidate, range(1 + max(buffer.slot for buffer in stage.buffers)))],
            [buffer.slot for buffer in stage.reads if not buffer.static],
            [buffer.slot for buffer in self.results],
            (),
            [TensorSpec("", buffer.dtype, (buffer.size,)) for buffer in self.results],
        )
        return executor_for(linker.program(target, Signature((), (), ()), Body((), ()), driver)).context()

    def _sample(self, rng: np.random.Generator) -> Mapping[Atom, Array]:
        extents = dims.resolve_shape([axis.extent for axis in self.stage.axes], self.sizes)
        folded = {axis for node in self.stage.as_loops().nodes if node.op in FOLDS for axis in node.data[1]}
        work = math.prod(dims.resolve(axis.extent, self.sizes) for axis in folded)
        count = min(max(_EFFORT // max(work, 1), _FEWEST_POINTS), _POINTS) if all(extents) else 0
        return {
            axis: np.choose(rng.integers(0, 4, count), [0, n - 1, *rng.integers(0, max(n, 1), (2, count))])
            for axis, n in zip(self.stage.axes, extents)
        }

    def is_right(self, results: Sequence[Array]) -> bool:
        if any(points.size == 0 for points in self.points.values()):
            return True
        own = NumpySpeller(points=self.points, memory=self.memory, sizes=self.sizes)
        wide = NumpySpeller(None, lambda t: F64 if is_float(t) else t, self.points, self.memory, self.sizes)
        rough = max(_TOLERANCES.get(buffer.dtype, 1e-4) for buffer in self.stage.reads + self.stage.writes)
        rough = max(rough, _TOLERANCES[F16] * getattr(self.stage, "tf32", False))
        has_floats = any(is_float(node.dtype) for node in self.stage.nodes)
        with np.errstate(all="ignore"):
            for store in self.stage.as_loops().stores:
                if store.role == "flag":
                    continue
                found = results[self.results.index(store.buffer)][own.position(store.offset)]
                expected, exact = own(store.value).astype(F64), wide(store.value).astype(F64)
                tolerance = 0.13 if store.buffer.dtype == FP8 else rough
                floor = (
                    tolerance * np.abs(exact[np.isfinite(exact)]).mean() if np.isfinite(exact).any() else 0.0
                )
                if store.buffer.dtype in (I8, U8) and has_floats:
                    floor = 1.0  # Made-up data is full of ties, which may be rounded either way.
                # Where the precision alone changes the answer, there is no one right answer.
                settled = np.isclose(expected, exact, tolerance / 4, floor / 4, equal_nan=True)
                if (
                    settled & ~np.isclose(found.astype(F64), expected, tolerance, floor, equal_nan=True)
                ).any():
                    return False
        return True
