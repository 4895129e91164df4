"""The CPU target: candidates for each kind of stage, and LLVM from IR to object code."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import llvmlite
from llvmlite import binding

from tensorkiln.config import Abilities
from tensorkiln.errors import Error
from tensorkiln.files import digest
from tensorkiln.ir import expr
from tensorkiln.ir.dims import Atom, Axis, Sizes
from tensorkiln.ir.stage import Attention, Contraction, Loops, Stage, stride
from tensorkiln.ir.types import F32, I8, U8
from tensorkiln.runtime import host
from tensorkiln.runtime.plan import Code
from tensorkiln.targets.base import Candidate, Launch, defer_epilogue, source_digest, tabulate
from tensorkiln.targets.cpu import thin, tiles
from tensorkiln.targets.cpu.abreast import Abreast
from tensorkiln.targets.cpu.amx import Amx
from tensorkiln.targets.cpu.attention import Blocked
from tensorkiln.targets.cpu.contraction import Tiled, in_whole_words
from tensorkiln.targets.cpu.dots import dot_for
from tensorkiln.targets.cpu.driver import KERNEL_PARAMETERS, emit_driver
from tensorkiln.targets.cpu.emit import I64, POINTER, Function, Int, Module, V
from tensorkiln.targets.cpu.interleaving import Interleaving
from tensorkiln.targets.cpu.isa import ISAS, Isa
from tensorkiln.targets.cpu.loops import Vectorised
from tensorkiln.targets.cpu.paired import Paired
from tensorkiln.targets.cpu.sliding import Sliding
from tensorkiln.targets.cpu.spelling import LlvmSpeller
from tensorkiln.targets.cpu.transposing import Transposing
from tensorkiln.targets.cpu.winograd import Winograd
from tensorkiln.targets.cpu.workspace import WORKSPACE


@dataclass(frozen=True)
class Cpu:
    isa: Isa

    largest_buffer = 2**40

    @classmethod
    def named(cls, name: str | None) -> Cpu:
        """The given instruction set, or the best one that this machine has."""
        for isa in ISAS:
            if isa.name == (name or host.best_isa()):
                return cls(isa)
        raise Error(
            f"unknown target 'cpu:{name}'\nChoose from {', '.join(f'cpu:{isa.name}' for isa in ISAS)}."
        )

    @property
    def name(self) -> str:
        return f"cpu:{self.isa.name}"

    @property
    def abilities(self) -> Abilities:
        # Without instructions for them, 16-bit types are only rounded, as a GPU would round them.
        speeds = {
            "int8": 16 if self.isa.amx else 4 if self.isa.vnni or self.isa.sdot else 1.3,
            "bf16": 8 if self.isa.amx else 2 if self.isa.bf16 else 0.9,
            "fp16": 0.9,
            "fp32": 1,
        }
        return Abilities(
            speeds, frozenset(["bf16", "fp16", "fp32"]), I8 if self.isa.sdot else U8, 1, rows_are_cheap=True
        )

    @cached_property
    def threads(self) -> int:
        """How many the candidates are cut for, and timed on."""
        return host.thread_count()

    @property
    def device(self) -> str | None:
        return (
            None if host.missing_features(self.isa.name) else f"{binding.get_host_cpu_name()} x{self.threads}"
        )

    @property
    def _triple(self) -> str:
        return f"{self.isa.architecture}-{binding.get_process_triple().split('-', 1)[1]}"

    @property
    def toolchain(self) -> str:
        return digest(self.name, self._triple, llvmlite.__version__, source_digest())

    def candidates(self, stage: Stage, sizes: Sizes, wide: bool = False) -> list[Candidate]:
        plain = stage.untapped
        if isinstance(stage, Attention):
            blocked = [(Launch(stage, tactic),) for tactic in Blocked.candidates(stage, self.isa, sizes)]
            return [*self._in_turn(thin.query_by_query(stage), sizes), *blocked]
        if isinstance(plain, Loops):
            kinds = (Abreast, Sliding, Interleaving, Transposing, Vectorised)
            return [(Launch(stage, t),) for kind in kinds for t in kind.candidates(plain, self.isa, sizes)]
        assert isinstance(stage, Contraction)
        wider = thin.in_wider_groups(stage, self.isa.lanes)
        return [
            *self._in_turn(thin.with_lanes_along_k(stage, self.isa.lanes, sizes), sizes),
            *(self._with_epilogue(wider, sizes, wide) if wider else ()),
            *self._with_epilogue(stage, sizes, wide),
        ]

    def _with_epilogue(self, stage: Contraction, sizes: Sizes, wide: bool) -> list[Candidate]:
        if not stage.reduces_rows and all(
            stride(store.offset, stage.axes[2]) in (0, 1, None) for store in stage.untapped.stores
        ):
            return self._products(stage, sizes, wide)
        # Stores in another layout, such as a channels-first output, may be better off in a pass of their own.
        product, epilogue = defer_epilogue(stage)
        deferred = [
            first + self.candidates(epilogue, sizes)[0] for first in self._products(product, sizes, wide)
        ]
        return deferred if stage.reduces_rows else deferred + self._products(stage, sizes, False)[:1]

    def _before(self, copies: Sequence[Loops], sizes: Sizes) -> Candidate:
        return tuple(launch for copy in copies for launch in self.candidates(copy, sizes)[0])

    def _in_turn(self, stages: Sequence[Loops], sizes: Sizes) -> list[Candidate]:
        return [self._before(stages, sizes)] if stages else []

    def _products(self, stage: Contraction, sizes: Sizes, wide: bool) -> list[Candidate]:
        copies: list[Loops] = []
        if stage.dtype == F32 and not dot_for(stage.a.dtype, self.isa):
            copies, stage = _widened(stage)
        if not (dot := dot_for(stage.a.dtype, self.isa)):
            return self.candidates(stage.as_loops(), sizes)
        padding, stage = in_whole_words(stage)
        likeliest, *others = Tiled.candidates(stage, self.isa, dot, sizes, wide, self.threads)
        shortcuts: list[Winograd | Paired] = list(
            Winograd.candidates(stage, self.isa, sizes, wide, self.threads)
        )
        # It wins only on some CPUs, and only this machine's assembler is there to read its instruction.
        if not host.missing_features(self.isa.name) and (wide or not shortcuts):
            shortcuts += Paired.candidates(stage, self.isa, sizes, wide, self.threads)
        on_tiles = list(Amx.candidates(stage, self.isa, dot, sizes, wide, self.threads))
        tactics: list[Amx | Tiled | Winograd | Paired] = [*on_tiles[:1], likeliest, *on_tiles[1:], *shortcuts]
        # A shortcut gains more than another tile would, and takes as long to compile as two.
        tactics += others if wide or not (shortcuts or on_tiles) else []
        packed = ((tactic, *tactic.pack(stage)) for tactic in tactics)
        return [
            (*self._before([*copies, *padding, *packing], sizes), Launch(product, tactic))
            for tactic, packing, product in packed
        ]

    def compile(self, launches: Sequence[Launch]) -> Iterator[Code | None]:
        for launch in launches:
            module, name = Module(self.isa, self._triple), f"kernel_{launch.digest}"
            _emit_kernel(module, name, launch)
            yield Code(name, self._object_code(module))

    def driver(self) -> Code:
        module = Module(self.isa, self._triple)
        emit_driver(module)
        return Code("driver", self._object_code(module))

    def _object_code(self, module: V) -> bytes:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        binding.initialize_native_asmparser()
        machine = binding.Target.from_triple(self._triple).create_target_machine(
            self.isa.cpu, self.isa.features, opt=2, reloc="pic", codemodel="small", jit=True
        )
        parsed = binding.parse_assembly(str(module))
        parsed.data_layout = str(machine.target_data)
        # The loops are already vectorised and tiled as they should be.
        options = binding.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
        passes = binding.create_pass_builder(machine, options)
        passes.getModulePassManager().run(parsed, passes)
        return bytes(machine.emit_object(parsed))


def _widened(stage: Contraction) -> tuple[list[Loops], Contraction]:
    """A float32 copy of the buffer that `a` loads, and the stage that reads the copy."""
    buffer, (offset, *guards) = stage.a.data, stage.a.indices
    whole = Axis("element", buffer.size)
    copy, wide = tabulate(stage, expr.load(buffer, whole.dim).cast(F32), [whole])
    return [copy], replace(stage, a=expr.load(wide.data, offset, guards), b=stage.b.cast(F32))


def _emit_kernel(module: V, name: str, launch: Launch) -> None:
    """The function that the pool calls, around a body whose pointers are known not to alias."""
    stage = launch.stage
    tactic: Any = launch.tactic
    kinds = [POINTER] * len(stage.buffers) + [I64] * len(stage.symbols)
    f = Function(module, "body", [*kinds, POINTER, I64, I64])
    f.function.linkage = "private"
    *arguments, workspace, first, end = f.args
    pointers = dict(zip(stage.buffers, arguments)) | {WORKSPACE: workspace}
    for pointer in pointers.values():
        pointer.add_attribute("noalias")
    points: dict[Atom, Int] = {
        s: f.integer(size) for s, size in zip(stage.symbols, arguments[len(stage.buffers) :])
    }
    with (
        tiles.configured(f) if isinstance(tactic, Amx) else nullcontext(),
        f.loop(f.integer(first), f.integer(end)) as task,
    ):
        tactic.emit(stage, LlvmSpeller(f, pointers, points), task)
    f.b.ret_void()

    entry = Function(module, name, KERNEL_PARAMETERS)
    table, *rest = entry.args
    unpacked = [entry.load(entry.address(table, I64, number), kind) for number, kind in enumerate(kinds)]
    entry.b.call(f.function, [*unpacked, *rest])
    entry.b.ret_void()
