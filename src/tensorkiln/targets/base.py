"""What a target is, and the ways of splitting a stage that all targets share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from tensorkiln.config import Abilities
from tensorkiln.files import digest
from tensorkiln.ir import dims, expr
from tensorkiln.ir.dims import Axis, Dim, Sizes
from tensorkiln.ir.expr import Buffer, Expr, Substitution
from tensorkiln.ir.stage import Attention, Contraction, Loops, Stage, Store, result
from tensorkiln.ir.types import DType
from tensorkiln.runtime.plan import Code, Pacing, TensorMap


class Tactic(Protocol):
    """One way to run a stage. Tactics are frozen dataclasses, and their `repr` identifies them."""

    def tasks(self, stage: Any) -> Dim:
        """The number of independent pieces that the work is cut into."""


@runtime_checkable
class _Mapping(Protocol):
    def maps(self, stage: Any) -> tuple[TensorMap, ...]: ...


@dataclass(frozen=True)
class Launch:
    stage: Stage
    tactic: Tactic
    pacing: Pacing = Pacing()  # noqa: RUF009 - it cannot change.

    @cached_property
    def digest(self) -> str:
        return digest(self.stage, self.tactic)

    @property
    def static(self) -> bool:
        return self.stage.writes[0].static

    @cached_property
    def maps(self) -> tuple[TensorMap, ...]:
        return self.tactic.maps(self.stage) if isinstance(self.tactic, _Mapping) else ()

    @property
    def weights(self) -> Buffer | None:
        """Those of a product. Larger ones would push each other out of the cache if they were prefetched."""
        stage = self.stage
        if (
            isinstance(stage, Contraction)
            and stage.b.op == "load"
            and stage.b.data.static
            and not self.static
        ):
            weights: Buffer = stage.b.data
            return weights if dims.resolve(weights.size) * weights.dtype.itemsize < 2**24 else None
        return None

    @property
    def work(self) -> Dim:
        stage = self.stage
        axes = set(stage.axes)
        if isinstance(stage, Contraction):
            axes |= {stage.tap, stage.k}
        elif isinstance(stage, Attention):
            axes.add(stage.key)
        elif isinstance(stage, Loops):
            # Moving an element costs several times as much as a multiply-add in a register tile.
            return 8 * dims.product(axis.extent for axis in axes.union(stage.inner))
        return dims.product(axis.extent for axis in axes)


#: The launches that together perform one kernel. Buffers beyond the kernel's own are temporaries.
Candidate = tuple[Launch, ...]


class Target(Protocol):
    @property
    def name(self) -> str:
        """As users write it, such as "cpu:avx512" or "cuda:sm_90"."""

    @property
    def device(self) -> str | None:
        """What identifies the hardware for timings; None if this machine cannot run the code."""

    @property
    def toolchain(self) -> str:
        """What identifies the code generator for the cache."""

    @property
    def abilities(self) -> Abilities:
        """What the passes need to know."""

    @property
    def largest_buffer(self) -> int:
        """The most elements that a kernel can index."""

    def candidates(self, stage: Stage, sizes: Sizes, wide: bool = False) -> list[Candidate]:
        """At least one, with the likeliest winner first. A `wide` field has all of those, and unlikely ones too."""

    def compile(self, launches: Sequence[Launch]) -> Iterator[Code | None]:
        """In order; None for a launch that does not fit the hardware."""

    def driver(self) -> Code | None:
        """Code that the executor needs beside the kernels."""


@cache
def source_digest() -> str:
    """Changes with any change to the code generators, so that caches never serve stale code."""
    package = Path(__file__).parent.parent
    files = sorted(path for folder in ("ir", "targets") for path in (package / folder).rglob("*.py"))
    return digest(*(path.read_bytes() for path in files))


def temporary(stage: Stage, dtype: DType, size: Dim, static: bool) -> Buffer:
    """A buffer that `stage` does not use yet. Temporaries have negative slots."""
    return Buffer(min(0, *(buffer.slot for buffer in stage.buffers)) - 1, dtype, size, static)


def is_static(value: Expr, axes: Sequence[Axis]) -> bool:
    """Whether a table of `value` over `axes` is the same in every inference."""
    loads_static = all(node.data.static for node in expr.walk([value]) if node.op == "load")
    return loads_static and value.free <= set(axes) and all(isinstance(axis.extent, int) for axis in axes)


def tabulate(stage: Stage, value: Expr, axes: Sequence[Axis]) -> tuple[Loops, Expr]:
    """A stage that stores `value` over `axes` in a temporary, and the load that reads it back."""
    extents = [axis.extent for axis in axes]
    buffer = temporary(stage, value.dtype, dims.product(extents), is_static(value, axes))
    offset = dims.flatten([axis.dim for axis in axes], extents)
    kept = tuple(axis for axis in axes if axis.extent != 1)
    return Loops(kept, (Store(buffer, offset, value),)), expr.load(buffer, offset)


def guarded(value: Expr, guard: Dim) -> Expr:
    """`value` with every load skipped, and a result of zero, where `guard` is negative."""
    change = Substitution()
    for node in expr.walk([value]):
        if node.op == "load":
            load = change(node)
            change.nodes[node] = expr.load(load.data, load.indices[0], (*load.indices[1:], guard))
    return expr.within([guard], change(value), expr.const(0, value.dtype))


def defer_epilogue(stage: Contraction, parts: int = 1) -> tuple[Contraction, Loops]:
    """A contraction that only stores its sums, in `parts` slices along k, and the loops that finish it.

    Its store depends on `part_axis(parts)`. The parts are added in a fixed order.
    """
    extents = [parts, *(axis.extent for axis in stage.axes)]
    sums = temporary(stage, stage.dtype, dims.product(extents), stage.writes[0].static)
    index = [axis.dim for axis in stage.axes]
    first, *others = (expr.load(sums, dims.flatten([part, *index], extents)) for part in range(parts))
    store = Store(sums, dims.flatten([part_axis(parts).dim, *index], extents), result(stage.dtype))
    return replace(stage, stores=(store,)), stage.epilogue(sum(others, first))


def split_at_rows(stage: Contraction) -> tuple[Contraction, Loops]:
    """A contraction that does all that it can without whole rows, and the loops that do the rest."""
    from_result: set[Expr] = {result(stage.dtype)}
    from_rows: set[Expr] = set()
    for node in stage.nodes:
        if node.op == "reduce" or not from_rows.isdisjoint(node.args):
            from_rows.add(node)
        elif not from_result.isdisjoint(node.args):
            from_result.add(node)
    late = tuple(store for store in stage.stores if store.value in from_rows)
    early = tuple(store for store in stage.stores if store.value not in from_rows)
    needed = expr.walk((store.value for store in late if store.role != "tap"), from_result)
    handed = {arg for node in needed for arg in node.args if arg in from_result}
    if len(handed) != 1:
        return defer_epilogue(stage)
    (value,) = handed
    while value.op == "cast" and value.dtype.itemsize > value.args[0].dtype.itemsize:
        value = value.args[0]
    if not (store := next((s for s in early if s.value == value and s.role == "result"), None)):
        extents = [axis.extent for axis in stage.axes]
        buffer = temporary(stage, value.dtype, dims.product(extents), stage.writes[0].static)
        store = Store(buffer, dims.flatten([axis.dim for axis in stage.axes], extents), value)
        early = (store, *early)
    rest = Loops(stage.axes, late, stage.axes[2:])
    return replace(stage, stores=early), rest.substituted(
        Substitution(nodes={value: expr.load(store.buffer, store.offset)})
    )


def part_axis(parts: int) -> Axis:
    return Axis("part", parts)
