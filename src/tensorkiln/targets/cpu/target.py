"""The CPU target: candidates for each kind of stage, and LLVM from IR to object code."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import llvmlite
from llvmlite import binding, ir

from tensorkiln.errors import Error
from tensorkiln.ir.dims import Atom, Sizes
from tensorkiln.ir.stage import Attention, Contraction, Loops, Stage, stride
from tensorkiln.ir.types import F32
from tensorkiln.runtime import host
from tensorkiln.runtime.plan import Code
from tensorkiln.targets.base import Candidate, Launch, defer_epilogue, digest, source_digest
from tensorkiln.targets.cpu.attention import Blocked
from tensorkiln.targets.cpu.contraction import Tiled
from tensorkiln.targets.cpu.driver import KERNEL_PARAMETERS, emit_driver
from tensorkiln.targets.cpu.emit import I64, POINTER, Function, Int, V
from tensorkiln.targets.cpu.isa import ISAS, Isa
from tensorkiln.targets.cpu.loops import Vectorised
from tensorkiln.targets.cpu.spelling import LlvmSpeller
from tensorkiln.targets.cpu.transposing import Transposing


@dataclass(frozen=True)
class Cpu:
    isa: Isa

    channel_alignment = 1
    multiplies_fp16 = False
    largest_buffer = 2**40

    @classmethod
    def named(cls, name: str | None) -> Cpu:
        """The given instruction set, or the best one that this machine has."""
        for isa in ISAS:
            if isa.name == name or (name is None and not host.missing_features(isa.name)):
                return cls(isa)
        if name is None:
            raise Error("this CPU is not supported: it needs AVX2 with FMA, or 64-bit Arm")
        raise Error(
            f"unknown target 'cpu:{name}'\nChoose from {', '.join(f'cpu:{isa.name}' for isa in ISAS)}."
        )

    @property
    def name(self) -> str:
        return f"cpu:{self.isa.name}"

    @property
    def device(self) -> str | None:
        return (
            None
            if host.missing_features(self.isa.name)
            else f"{binding.get_host_cpu_name()} x{host.thread_count()}"
        )

    @property
    def _triple(self) -> str:
        return f"{self.isa.architecture}-{binding.get_process_triple().split('-', 1)[1]}"

    @property
    def toolchain(self) -> str:
        return digest(self.name, self._triple, llvmlite.__version__, source_digest())

    def candidates(self, stage: Stage, sizes: Sizes) -> list[Candidate]:
        if isinstance(stage, Attention):
            return [(Launch(stage, tactic),) for tactic in Blocked.candidates(stage, self.isa, sizes)]
        if isinstance(stage, Loops):
            turning = [(Launch(stage, tactic),) for tactic in Transposing.candidates(stage, self.isa, sizes)]
            return [
                *turning,
                *((Launch(stage, tactic),) for tactic in Vectorised.candidates(stage, self.isa, sizes)),
            ]
        assert isinstance(stage, Contraction)
        if not stage.reduces_rows and all(
            stride(store.offset, stage.axes[2]) in (0, 1, None) for store in stage.stores
        ):
            return self._products(stage, sizes)
        # Stores in another layout, such as a channels-first output, may be better off in a pass of their own.
        product, epilogue = defer_epilogue(stage)
        deferred = [first + self.candidates(epilogue, sizes)[0] for first in self._products(product, sizes)]
        return deferred if stage.reduces_rows else deferred + self._products(stage, sizes)[:1]

    def _products(self, stage: Contraction, sizes: Sizes) -> list[Candidate]:
        if stage.a.dtype != F32:
            return self.candidates(stage.as_loops(), sizes)
        packed = ((tactic, *tactic.pack(stage)) for tactic in Tiled.candidates(stage, self.isa, sizes))
        return [
            (*self.candidates(packing, sizes)[0], Launch(product, tactic))
            for tactic, packing, product in packed
        ]

    def compile(self, launches: Sequence[Launch]) -> Iterator[Code | None]:
        for launch in launches:
            module, name = self._module(), f"kernel_{launch.digest}"
            _emit_kernel(module, name, launch)
            yield Code(name, self._object_code(module))

    def driver(self) -> Code:
        module = self._module()
        emit_driver(module)
        return Code("driver", self._object_code(module))

    def _module(self) -> V:
        module = ir.Module()
        module.triple = self._triple
        return module

    def _object_code(self, module: V) -> bytes:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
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


def _emit_kernel(module: V, name: str, launch: Launch) -> None:
    """name(arguments, first task, end task), around a body whose pointers are known not to alias."""
    stage = launch.stage
    tactic: Any = launch.tactic
    kinds = [POINTER] * len(stage.buffers) + [I64] * len(stage.symbols)
    f = Function(module, "body", [*kinds, I64, I64])
    f.function.linkage = "private"
    *arguments, first, end = f.args
    pointers = dict(zip(stage.buffers, arguments))
    for pointer in pointers.values():
        pointer.add_attribute("noalias")
    points: dict[Atom, Int] = {
        s: f.integer(size) for s, size in zip(stage.symbols, arguments[len(pointers) :])
    }
    with f.loop(f.integer(first), f.integer(end)) as task:
        tactic.emit(stage, LlvmSpeller(f, pointers, points), task)
    f.b.ret_void()

    entry = Function(module, name, KERNEL_PARAMETERS)
    table, *span = entry.args
    unpacked = [entry.load(entry.address(table, I64, number), kind) for number, kind in enumerate(kinds)]
    entry.b.call(f.function, [*unpacked, *span])
    entry.b.ret_void()
