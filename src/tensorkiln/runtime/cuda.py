"""Running a plan on the GPU: one copy in, one CUDA graph, one copy out."""

from __future__ import annotations

import ctypes
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.bindings import driver

from tensorkiln.errors import Error
from tensorkiln.ir import dims
from tensorkiln.ir.dims import Sizes
from tensorkiln.ir.types import Array
from tensorkiln.runtime import device
from tensorkiln.runtime.device import Graph, Memory, PinnedMemory, Stream, call
from tensorkiln.runtime.executor import Context, Executor, flag_bytes
from tensorkiln.runtime.plan import Code, Program, Segment, Step

#: A short run of steps is repeated this often in one graph when it is timed, to drown the cost of a launch.
_REPEATS = 16


class CudaExecutor(Executor):
    def __init__(self, program: Program) -> None:
        self.plan, self.code, self.device = program.plan, program.code, device.current()
        if self.plan.target != f"cuda:sm_{self.device.capability}":
            raise Error(
                f"the engine is for {self.plan.target}, and {self.device.name} is sm_{self.device.capability}\n"
                "Build it again on this machine."
            )
        with self.device.entered():
            self._functions = [self._load(code) for code in self.code]
            self._set_up(program)

    def _load(self, code: Code) -> Any:
        module = call(driver.cuModuleLoadData, code.binary)
        self.device.release_with(self, driver.cuModuleUnload, module)
        function = call(driver.cuModuleGetFunction, module, code.name.encode())
        # A multiprocessor must drain before it can divide its memory anew between L1 and shared memory. With
        # one division for every kernel, each can start beside the one before it.
        settings = {
            "MAX_DYNAMIC_SHARED_SIZE_BYTES": code.shared_bytes,
            "PREFERRED_SHARED_MEMORY_CARVEOUT": 100,
        }
        for name, value in settings.items():
            call(
                driver.cuFuncSetAttribute,
                function,
                getattr(driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}"),
                value,
            )
        return function

    def _set_up(self, program: Program) -> None:
        """Uploads the weights and runs their recipes. Only what inference reads stays on the device."""
        plan, stream = self.plan, Stream()
        fixed = set(plan.numbers("weight", "derived", "staging"))
        kept = fixed.intersection(block for step in plan.steps for block in step.reads)
        self._kept, self.addresses = self._allocate(sorted(kept))
        passing, addresses = self._allocate(sorted(fixed - kept))
        addresses |= self.addresses
        for number in plan.numbers("weight"):
            array = program.weights[plan.blocks[number].number][1]
            call(driver.cuMemcpyHtoDAsync, addresses[number], array.ctypes.data, array.nbytes, stream.handle)
        self.enqueue(plan.setup, addresses, {}, stream)
        stream.wait()
        del passing

    def _allocate(self, blocks: Sequence[int]) -> tuple[Memory, dict[int, int]]:
        offsets, nbytes = self.plan.layout(blocks, {})
        memory = Memory(nbytes)
        return memory, {block: memory.address + offset for block, offset in offsets.items()}

    def enqueue(
        self, steps: Sequence[Step], addresses: Mapping[int, int], sizes: Sizes, stream: Stream
    ) -> None:
        config, overlap = driver.CUlaunchConfig(), driver.CUlaunchAttribute()
        overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        config.hStream, config.gridDimY, config.gridDimZ, config.blockDimY, config.blockDimZ = (
            stream.handle,
            1,
            1,
            1,
            1,
        )
        for step in steps:
            if (tasks := dims.resolve(step.tasks, sizes)) <= 0:
                continue
            code = self.code[step.code]
            # Triton's kernels take two more pointers, to scratch memory that ours never use.
            words = [
                *(addresses[block] for block in step.reads + step.writes),
                *(sizes[s] for s in step.symbols),
                0,
                0,
            ]
            values = (ctypes.c_uint64 * len(words))(*words)
            pointers = (ctypes.c_uint64 * len(words))(
                *(ctypes.addressof(values) + 8 * i for i in range(len(words)))
            )
            config.gridDimX, config.blockDimX, config.sharedMemBytes = tasks, code.threads, code.shared_bytes
            call(driver.cuLaunchKernelEx, config, self._functions[step.code], ctypes.addressof(pointers), 0)
            # From the second on, a kernel may start early: it waits by itself before it touches memory.
            if self.device.capability >= 90:
                config.attrs, config.numAttrs = [overlap], 1

    def context(self) -> _CudaContext:
        with self.device.entered():
            return _CudaContext(self)


@dataclass(frozen=True)
class _Binding:
    """The inputs, and then the results, lie at the same offsets in device memory and in pinned memory."""

    addresses: Mapping[int, int]
    inputs: dict[int, int]
    results: list[Array]
    input_bytes: int
    result_bytes: int
    graph: Graph


class _CudaContext(Context[_Binding]):
    def __init__(self, executor: CudaExecutor) -> None:
        # The device writes flags straight into host memory, which costs nothing while none is raised.
        self._flags = PinnedMemory(flag_bytes(executor.plan))
        super().__init__(executor.plan, self._flags.bytes)
        self._executor, self._stream = executor, Stream()
        self._memory, self._pinned = Memory(0), PinnedMemory(0)
        self._uploaded: tuple[_Binding, Sequence[Array | None]] | None = None

    def bind(self, segment: Segment, sizes: Sizes) -> _Binding:
        plan = self.plan
        inputs, results, scratch = (
            plan.numbers(kind, within=segment) for kind in ("input", "result", "scratch")
        )
        offsets, nbytes = plan.layout(inputs + results + scratch, sizes)
        input_bytes, result_bytes = (plan.layout(blocks, sizes)[1] for blocks in (inputs, results))
        # Some room to spare keeps a size that grows from unbinding everything at each step.
        if nbytes > self._memory.nbytes:
            self.unbind()
            self._memory = Memory(nbytes + nbytes // 4 * bool(segment.symbols))
        if (staged := input_bytes + result_bytes) > self._pinned.nbytes:
            self.unbind()
            self._pinned = PinnedMemory(staged + staged // 4 * bool(segment.symbols))
        addresses = ChainMap(
            {b: self._memory.address + offset for b, offset in offsets.items()},
            self.flag_addresses(segment),
            self._executor.addresses,
        )
        pinned = self._pinned.bytes
        return _Binding(
            addresses,
            {plan.blocks[block].number: offsets[block] for block in inputs},
            [
                np.ndarray(*form, pinned, offsets[block])
                for block, form in zip(results, segment.results(sizes))
            ],
            input_bytes,
            result_bytes,
            self._graph(segment.steps, addresses, sizes),
        )

    def _graph(self, steps: Sequence[Step], addresses: Mapping[int, int], sizes: Sizes) -> Graph:
        return Graph(self._stream, lambda: self._executor.enqueue(steps, addresses, sizes, self._stream))

    def finish(self) -> None:
        self._uploaded = None

    def _upload(self, number: int, inputs: Sequence[Array], sizes: Sizes) -> _Binding:
        """What a loop's body read in the last trip, and is given again, is still on the device."""
        bound = self.binding(number, sizes)
        before = self._uploaded[1] if self._uploaded and self._uploaded[0] is bound else [None] * len(inputs)
        new = [(inputs[n], offset) for n, offset in bound.inputs.items() if inputs[n] is not before[n]]
        for array, offset in new:
            self._pinned.bytes[offset : offset + array.nbytes] = array.reshape(-1).view(np.uint8)
        spans = (
            [(0, bound.input_bytes)] if len(new) == len(bound.inputs) else [(at, x.nbytes) for x, at in new]
        )
        for offset, nbytes in spans:
            ends = (memory.address + offset for memory in (self._memory, self._pinned))
            call(driver.cuMemcpyHtoDAsync, *ends, nbytes, self._stream.handle)
        self._uploaded = None
        return bound

    def run(self, number: int, inputs: Sequence[Array], sizes: Sizes) -> list[Array]:
        with self._executor.device.entered():
            bound = self._upload(number, inputs, sizes)
            bound.graph.launch()
            ends = (memory.address + bound.input_bytes for memory in (self._pinned, self._memory))
            call(driver.cuMemcpyDtoHAsync, *ends, bound.result_bytes, self._stream.handle)
            self._stream.wait()
        self._uploaded = (bound, inputs)
        return [staged.copy() for staged in bound.results]

    def time(self, number: int, inputs: Sequence[Array], sizes: Sizes, count: int) -> list[float]:
        with self._executor.device.entered():
            return self._upload(number, inputs, sizes).graph.time(count)

    def _pace(self, steps: Sequence[Step], bound: _Binding, sizes: Sizes) -> float:
        return min(self._graph([*steps] * _REPEATS, bound.addresses, sizes).time(3)) / _REPEATS

    def pace(self, number: int, inputs: Sequence[Array], sizes: Sizes) -> float:
        with self._executor.device.entered():
            return self._pace(self.plan.segments[number].steps, self._upload(number, inputs, sizes), sizes)

    def profile(self, number: int, inputs: Sequence[Array], sizes: Sizes) -> list[float]:
        with self._executor.device.entered():
            bound = self._upload(number, inputs, sizes)
            return [self._pace([step], bound, sizes) for step in self.plan.segments[number].steps]
