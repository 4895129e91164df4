"""Joins compiled launches into a program: places every buffer, and separates recipes from inference."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.ir.dims import Dim
from tensorkiln.ir.expr import Buffer
from tensorkiln.ir.graph import Origin
from tensorkiln.ir.signature import Signature
from tensorkiln.ir.types import Array
from tensorkiln.runtime.plan import Block, Code, Kind, Plan, Program, Step
from tensorkiln.schedule.memory import share_blocks
from tensorkiln.targets.base import Candidate, Launch, Target


@dataclass(frozen=True)
class Placed:
    """The launches of one kernel. `tensors` identify what its buffers hold, by slot."""

    launches: Candidate
    tensors: Sequence[Hashable]
    origins: Sequence[Origin] = ()


@dataclass(frozen=True)
class Boundary:
    """The tensors that come from outside the program, or go there."""

    signature: Signature
    inputs: Sequence[Hashable]
    results: Sequence[Hashable]
    weights: Mapping[Hashable, tuple[str, Array]]


def link(
    kernels: Sequence[Placed],
    boundary: Boundary,
    code: Mapping[str, Code],
    target: Target,
    driver: Code | None,
    precision: str = "fp32",
) -> Program:
    """`code` is keyed by the digests of the launches."""
    nbytes: dict[Hashable, Dim] = {}
    phases: dict[bool, list[tuple[Launch, Placed, list[Hashable]]]] = {True: [], False: []}
    recipes: set[Hashable] = set()
    for number, kernel in enumerate(kernels):
        tensors: dict[int, Hashable] = dict(enumerate(kernel.tensors))
        for launch in kernel.launches:
            # Weights that several kernels pack alike are packed once.
            recipe = (launch.digest, *(tensors[buffer.slot] for buffer in launch.stage.reads))
            for buffer in launch.stage.writes:
                tensors.setdefault(buffer.slot, recipe if launch.static else (number, buffer.slot))
            used = [tensors[buffer.slot] for buffer in launch.stage.buffers]
            nbytes |= {tensor: _nbytes(buffer) for tensor, buffer in zip(used, launch.stage.buffers)}
            if (launch.digest, *used) not in recipes:
                phases[launch.static].append((launch, kernel, used))
            if launch.static:
                recipes.add((launch.digest, *used))

    blocks: list[Block] = []
    block_of: dict[Hashable, int] = {}

    def place(kind: Kind, tensors: Sequence[Hashable]) -> None:
        for number, tensor in enumerate(tensors):
            if tensor in nbytes:
                block_of[tensor] = len(blocks)
                blocks.append(Block(kind, nbytes.pop(tensor), number))

    def share(kind: Kind, static: bool) -> None:
        uses = [used for _, _, used in phases[static]]
        shared, sizes = share_blocks(uses, nbytes)
        block_of.update({tensor: len(blocks) + block for tensor, block in shared.items()})
        blocks.extend(Block(kind, size) for size in sizes)

    weights = [tensor for tensor in boundary.weights if tensor in nbytes]
    made_in_setup = {tensor for _, _, used in phases[True] for tensor in used}
    place("input", boundary.inputs)
    place("result", boundary.results)
    place("weight", weights)
    place(
        "derived", list(dict.fromkeys(t for _, _, used in phases[False] for t in used if t in made_in_setup))
    )
    share("staging", static=True)
    share("scratch", static=False)

    numbers: dict[Code, int] = {}

    def step(launch: Launch, kernel: Placed, used: list[Hashable]) -> Step:
        addresses, split = tuple(block_of[tensor] for tensor in used), len(launch.stage.reads)
        return Step(
            code=numbers.setdefault(code[launch.digest], len(numbers)),
            reads=addresses[:split],
            writes=addresses[split:],
            symbols=tuple(symbol.name for symbol in launch.stage.symbols),
            tasks=launch.tactic.tasks(launch.stage),
            work=launch.work,
            tactic=repr(launch.tactic),
            nodes=tuple((origin.name, origin.op_type) for origin in kernel.origins),
        )

    setup, steps = (tuple(step(*entry) for entry in phases[static]) for static in (True, False))
    plan = Plan(target.name, precision, boundary.signature, tuple(blocks), setup, steps)
    stored = tuple(
        (name, np.require(a, requirements=["C", "A"])) for name, a in (boundary.weights[w] for w in weights)
    )
    return Program(plan, tuple(numbers), stored, driver)


def _nbytes(buffer: Buffer) -> Dim:
    return buffer.size * buffer.dtype.itemsize
