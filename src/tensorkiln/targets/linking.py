"""Joins compiled launches into a program: places every buffer, and separates recipes from inference."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensorkiln.ir import dims
from tensorkiln.ir.dims import Dim
from tensorkiln.ir.expr import Buffer
from tensorkiln.ir.flow import Body
from tensorkiln.ir.graph import Origin, Value
from tensorkiln.ir.primitives import Input, Watch
from tensorkiln.ir.signature import IndexCheck, Requirement, Signature, TensorSpec
from tensorkiln.ir.types import Array
from tensorkiln.runtime.plan import Block, Code, Kind, Plan, Program, Segment, Step
from tensorkiln.schedule.memory import share_blocks
from tensorkiln.targets.base import Candidate, Launch

#: Whatever identifies the contents of a buffer.
Tensor = Hashable


@dataclass(frozen=True)
class Placed:
    """The launches of one kernel. `tensors` are what its buffers hold, by slot."""

    launches: Candidate
    tensors: Sequence[Tensor]
    origins: Sequence[Origin] = ()
    precision: str = ""
    why: str = ""


@dataclass(frozen=True)
class _Use:
    launch: Launch
    tensors: list[Tensor]
    kernel: Placed


def _described(tensors: Sequence[Tensor]) -> tuple[TensorSpec, ...]:
    values = (x for x in tensors if isinstance(x, Value) and not x.static)
    return tuple(
        TensorSpec(x.op.name if isinstance(x.op, Input) else min(x.names, default=""), x.dtype, x.shape)
        for x in values
    )


class Linker:
    """`code` is keyed by the digests of the launches, and `weights` names the tensors that the file holds."""

    def __init__(self, code: Mapping[str, Code], weights: Mapping[Tensor, tuple[str, Array]]) -> None:
        self._code, self._weights = code, weights
        self._numbers: dict[Code, int] = {}
        self._blocks: list[Block] = []
        self._nbytes: dict[Tensor, Dim] = {}
        self._fixed: dict[Tensor, int] = {}
        self._stored: list[tuple[str, Array]] = []
        self._recipes: dict[Hashable, _Use] = {}
        self._segments: list[Segment] = []

    def add_segment(
        self,
        kernels: Sequence[Placed],
        inputs: Sequence[Tensor],
        results: Sequence[Tensor],
        checks: Sequence[IndexCheck],
        outputs: Sequence[TensorSpec],
        limits: tuple[Requirement, ...] = (),
        taps: Sequence[TensorSpec] = (),
    ) -> None:
        """The `results` are those of the checks, then the outputs, then the taps."""
        uses = [use for number, kernel in enumerate(kernels) for use in self._uses(kernel, number)]
        for use in uses:
            for tensor, buffer in zip(use.tensors, use.launch.stage.buffers):
                if buffer.static:
                    self._fix(tensor)
        first, used = len(self._blocks), {tensor for use in uses for tensor in use.tensors}
        own = {t: self._add("input", t, n) for n, t in enumerate(inputs) if t in used}
        own |= {t: self._add("result", t, n) for n, t in enumerate(results)}
        flags, alarms = self._flags(uses)
        steps = self._steps(uses, own | flags, "scratch")
        sizes = [block.nbytes for block in self._blocks[first:]] + [check.extent for check in checks]
        sizes += [dim for spec in (*outputs, *taps) for dim in spec.shape]
        sizes += [symbol.dim for use in uses for symbol in use.launch.stage.symbols]
        blocks = tuple(range(first, len(self._blocks)))
        self._segments.append(
            Segment(
                steps,
                blocks,
                tuple(checks),
                tuple(outputs),
                dims.symbols_in(sizes),
                limits,
                alarms,
                tuple(taps),
            )
        )

    def _uses(self, kernel: Placed, number: int) -> Iterable[_Use]:
        """The kernel's launches for inference. Its recipes are kept aside."""
        temporaries: dict[Buffer, Tensor] = {}

        def tensor(buffer: Buffer) -> Tensor:
            return kernel.tensors[buffer.slot] if buffer.slot >= 0 else temporaries[buffer]

        for launch in kernel.launches:
            # Weights that several kernels pack alike are packed once.
            recipe = (launch.digest, *map(tensor, launch.stage.reads))
            for buffer in launch.stage.writes:
                temporaries.setdefault(
                    buffer, recipe if launch.static else (len(self._segments), number, buffer)
                )
            use = _Use(launch, list(map(tensor, launch.stage.buffers)), kernel)
            self._nbytes |= {t: b.size * b.dtype.itemsize for t, b in zip(use.tensors, launch.stage.buffers)}
            if launch.static:
                assert all(buffer.static for buffer in launch.stage.reads)
                self._recipes.setdefault((launch.digest, *use.tensors), use)
            else:
                yield use

    def _flags(self, uses: Sequence[_Use]) -> tuple[dict[Tensor, int], tuple[str, ...]]:
        """Their blocks and their messages."""
        written = ((t, b, use) for use in uses for t, b in zip(use.tensors, use.launch.stage.buffers))
        flags = list(dict.fromkeys(t for t, buffer, use in written if buffer in use.launch.stage.flags))
        messages = tuple(flag.message if isinstance(flag, Watch) else "" for flag in flags)
        return {t: self._add("flag", t, n) for n, t in enumerate(flags)}, messages

    def _add(self, kind: Kind, tensor: Tensor, number: int = 0) -> int:
        self._blocks.append(Block(kind, self._nbytes[tensor], number))
        return len(self._blocks) - 1

    def _fix(self, tensor: Tensor) -> None:
        """Gives a weight, or a result of the recipes, a block for as long as the engine lives."""
        if tensor in self._weights and tensor not in self._fixed:
            name, array = self._weights[tensor]
            self._fixed[tensor] = self._add("weight", tensor, len(self._stored))
            self._stored.append((name, np.require(array, requirements=["C", "A"])))
        elif tensor not in self._fixed:
            self._fixed[tensor] = self._add("derived", tensor)

    def _steps(self, uses: Sequence[_Use], own: Mapping[Tensor, int], kind: Kind) -> tuple[Step, ...]:
        """Tensors that have no block yet share blocks of this kind."""
        loose = {
            t: self._nbytes[t] for use in uses for t in use.tensors if t not in own and t not in self._fixed
        }
        shared, sizes = share_blocks([use.tensors for use in uses], loose)
        own = {**own, **{tensor: len(self._blocks) + block for tensor, block in shared.items()}}
        self._blocks += [Block(kind, size) for size in sizes]

        def step(use: _Use) -> Step:
            launch, blocks = use.launch, tuple(own[t] if t in own else self._fixed[t] for t in use.tensors)
            return Step(
                code=self._numbers.setdefault(self._code[launch.digest], len(self._numbers)),
                reads=blocks[: len(launch.stage.reads)],
                writes=blocks[len(launch.stage.reads) :],
                symbols=tuple(symbol.name for symbol in launch.stage.symbols),
                tasks=launch.tactic.tasks(launch.stage),
                work=launch.work,
                tactic=repr(launch.tactic),
                nodes=tuple((origin.name, origin.op_type) for origin in use.kernel.origins),
                precision=use.kernel.precision,
                why=use.kernel.why,
                pacing=launch.pacing,
                weights=blocks[launch.stage.buffers.index(launch.weights)] if launch.weights else None,
                maps=launch.maps,
                inputs=_described(use.tensors[: len(launch.stage.reads)]),
                outputs=_described(use.tensors[len(launch.stage.reads) :]),
            )

        return tuple(map(step, uses))

    def program(self, target: str, signature: Signature, body: Body[int], driver: Code | None) -> Program:
        recipes = list(self._recipes.values())
        for tensor in (tensor for use in recipes for tensor in use.tensors if tensor in self._weights):
            self._fix(tensor)
        (flags, alarms), numbers = self._flags(recipes), dict[Tensor, int]()
        setup = tuple(
            replace(step, tensors=tuple(numbers.setdefault(tensor, len(numbers)) for tensor in use.tensors))
            for step, use in zip(self._steps(recipes, flags, "staging"), recipes)
        )
        plan = Plan(target, signature, tuple(self._blocks), setup, tuple(self._segments), body, alarms)
        return Program(plan, tuple(self._numbers), tuple(self._stored), driver)
