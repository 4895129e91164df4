"""The plan: what an engine does, as plain data with no addresses in it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tensorkiln.ir import dims
from tensorkiln.ir.dims import Dim, Sizes, Symbol
from tensorkiln.ir.flow import Body
from tensorkiln.ir.signature import IndexCheck, Requirement, Signature, TensorSpec
from tensorkiln.ir.types import I64, DType
from tensorkiln.runtime.blueprint import Blueprint

#: input, result: the arrays that a segment takes and gives.
#: weight: stored in the engine file. derived: made from weights by the setup steps, and kept.
#: scratch: reused within one segment. staging: reused within the setup.
#: flag: a byte that a kernel sets when a tensor leaves its range.
Kind = Literal["input", "result", "flag", "weight", "derived", "scratch", "staging"]

ALIGNMENT = 256
#: Flags lie this many bytes apart.
FLAG_SPACING = 16


class Pacing(NamedTuple):
    """How a GPU kernel overlaps its neighbours. None of this changes a result.

    It prefetches the weights of so many steps as it has `reach`, counting from itself, unless an earlier one has.
    If it `is_eager`, the next kernel may start before the one before has ended.
    """

    reach: int = 4
    is_eager: bool = False


@dataclass(frozen=True)
class Block:
    """A piece of memory. Inputs, results, flags and weights are also numbered within their kind."""

    kind: Kind
    nbytes: Dim
    number: int = 0


@dataclass(frozen=True)
class Code:
    """One compiled function. `threads` and `shared_bytes` are the launch settings of a GPU kernel."""

    name: str
    binary: bytes
    threads: int = 0
    shared_bytes: int = 0


@dataclass(frozen=True)
class TensorMap:
    """How a GPU's copy engine sees the block that a step `read`s at this position, innermost side first.

    `offset` and `strides` are in bytes, and the first stride is the size of an element. A copy spans a `box`, of
    which it takes every so many `steps`.
    """

    read: int
    offset: Dim
    extents: tuple[Dim, ...]
    strides: tuple[Dim, ...]
    box: tuple[int, ...]
    steps: tuple[int, ...]

    @property
    def parameters(self) -> int:
        """How many of a kernel's it takes. Triton follows each map with its extents and its strides."""
        return 1 + 2 * len(self.box)


@dataclass(frozen=True)
class Step:
    """One launch: its arguments are its `maps`, the addresses of `reads`, those of `writes`, then `symbols`.

    A step depends on the earlier ones that touch a block which either of them writes. `tasks` is the number
    of independent pieces of work, and `work` a rough count of the operations in all of them. `why` says what
    chose its `precision`. In the setup, `tensors` numbers what the blocks hold. `inputs` and `outputs` describe
    what its kernel takes and gives, apart from weights. `weights` is the block that is worth prefetching for it.
    """

    code: int
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    symbols: tuple[str, ...]
    tasks: Dim
    work: Dim
    tactic: str
    nodes: tuple[tuple[str, str], ...]
    precision: str
    why: str
    tensors: tuple[int, ...] = ()
    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    pacing: tuple[int, bool] = Pacing()
    weights: int | None = None
    maps: tuple[TensorMap, ...] = ()

    @property
    def label(self) -> str:
        return " + ".join(f"{name} ({op_type})" for name, op_type in self.nodes) or "(copy)"


@dataclass(frozen=True)
class Segment:
    """A straight run of kernels: one native call, or one CUDA graph.

    `blocks` are its inputs, results, flags and scratch. Its results are those of its `checks`, then its
    `outputs`, then its `taps`. `alarms` has the message for each flag.
    `symbols` are all that its sizes depend on, and `limits` keep those within what its kernels can index.
    """

    steps: tuple[Step, ...]
    blocks: tuple[int, ...]
    checks: tuple[IndexCheck, ...]
    outputs: tuple[TensorSpec, ...]
    symbols: tuple[Symbol, ...]
    limits: tuple[Requirement, ...]
    alarms: tuple[str, ...]
    taps: tuple[TensorSpec, ...]

    def results(self, sizes: Sizes) -> list[tuple[tuple[int, ...], DType]]:
        outputs = [(dims.resolve_shape(spec.shape, sizes), spec.dtype) for spec in self.outputs + self.taps]
        return [((), I64)] * len(self.checks) + outputs


@dataclass(frozen=True)
class Plan:
    """`setup` runs once, when the engine is loaded. `body` is an inference; its runs number `segments`.

    `setup_alarms` has the message for each flag of the setup. `taps` has each tapped tensor's name with the
    type that the kernels hold it in, or nothing if it is computed on the side. `tactics` are digests by which
    the same kernels can be chosen again.
    """

    target: str
    signature: Signature
    blocks: tuple[Block, ...]
    setup: tuple[Step, ...]
    segments: tuple[Segment, ...]
    body: Body[int]
    setup_alarms: tuple[str, ...] = ()
    taps: tuple[tuple[str, str], ...] = ()
    tactics: tuple[tuple[str, str], ...] = ()

    @property
    def steps(self) -> list[Step]:
        return [step for segment in self.segments for step in segment.steps]

    def numbers(self, *kinds: Kind, within: Segment | None = None) -> list[int]:
        """The blocks of these kinds, kind by kind."""
        among = range(len(self.blocks)) if within is None else within.blocks
        return [number for kind in kinds for number in among if self.blocks[number].kind == kind]

    def layout(self, numbers: Sequence[int], sizes: Sizes) -> tuple[dict[int, int], int]:
        """The offset of each of these blocks in one allocation, and that allocation's size."""
        offsets, total = {}, 0
        for number in numbers:
            offsets[number] = total
            total += aligned(max(dims.resolve(self.blocks[number].nbytes, sizes), 0))
        return offsets, total


@dataclass(frozen=True)
class Program:
    """All that an engine file holds. `driver` is the CPU's thread pool, which is generated code too."""

    plan: Plan
    code: tuple[Code, ...]
    weights: Iterable[tuple[str, Any]]
    driver: Code | None
    blueprint: Blueprint | None = None


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT
