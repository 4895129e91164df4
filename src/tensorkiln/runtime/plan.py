"""The plan: what an engine does, as plain data with no addresses in it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tensorkiln.ir import dims
from tensorkiln.ir.dims import Dim, Sizes
from tensorkiln.ir.signature import Signature
from tensorkiln.ir.types import Array

#: input, result: the caller's arrays, in the signature's order; the results of index checks come first.
#: weight: stored in the engine file. derived: made from weights by the setup steps, and kept.
#: scratch: reused within one inference. staging: reused within the setup.
Kind = Literal["input", "result", "weight", "derived", "scratch", "staging"]

ALIGNMENT = 256


@dataclass(frozen=True)
class Block:
    """A piece of memory. Inputs, results and weights are also numbered within their kind."""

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
class Step:
    """One launch: its arguments are the addresses of `reads`, those of `writes`, then `symbols`.

    A step depends on the earlier ones that touch a block which either of them writes. `tasks` is the number
    of independent pieces of work, and `work` a rough count of the operations in all of them.
    """

    code: int
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    symbols: tuple[str, ...]
    tasks: Dim
    work: Dim
    tactic: str
    nodes: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Plan:
    """`setup` runs once, when the engine is loaded; `steps` run for each inference."""

    target: str
    precision: str
    signature: Signature
    blocks: tuple[Block, ...]
    setup: tuple[Step, ...]
    steps: tuple[Step, ...]

    def numbers(self, *kinds: Kind) -> list[int]:
        """The blocks of these kinds, kind by kind."""
        return [number for kind in kinds for number, block in enumerate(self.blocks) if block.kind == kind]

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
    weights: tuple[tuple[str, Array], ...]
    driver: Code | None


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT
