"""A program on the GPU: its code and weights, and the launching of its steps."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from cuda.bindings import driver

from tensorkiln.errors import Error
from tensorkiln.ir import dims
from tensorkiln.ir.dims import Sizes
from tensorkiln.ir.types import Array
from tensorkiln.runtime import device
from tensorkiln.runtime.arguments import Arguments
from tensorkiln.runtime.cuda_context import CudaContext
from tensorkiln.runtime.device import Memory, PinnedMemory, Stream, call
from tensorkiln.runtime.dlpack import DeviceArray, Tensor
from tensorkiln.runtime.executor import Executor
from tensorkiln.runtime.plan import FLAG_SPACING, Code, Program, Step

#: One block prefetches no more bytes than this, which would hold up its own copies.
_LARGEST_SHARE = 2**19


class _Modules:
    pass


class CudaExecutor(Executor):
    def __init__(self, program: Program) -> None:
        target, self.code, self.device = program.plan.target, program.code, device.current()
        if target != f"cuda:sm_{self.device.capability}":
            raise Error(
                f"the engine is for {target}, and {self.device.name} is sm_{self.device.capability}\n"
                "Save it and load it, which rebuilds it for this machine."
            )
        with self.device:
            # Executors for other weights share the code, which lasts as long as any of them.
            self._modules = _Modules()
            self.functions = [self._load(code) for code in self.code]
            self._setup_stream = Stream()
            super().__init__(program)

    def refitted(self, program: Program, names: Collection[str]) -> Self:
        with self.device:
            return super().refitted(program, names)

    def _load(self, code: Code) -> Any:
        module = call(driver.cuModuleLoadData, code.binary)
        self.device.release_with(self._modules, driver.cuModuleUnload, module)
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

    def allocate(self, nbytes: int) -> Memory:
        return Memory(nbytes)

    def flags(self, count: int) -> tuple[object, Array]:
        """The device writes them straight into host memory, which costs nothing while none is raised."""
        memory = PinnedMemory(FLAG_SPACING * count) if count else None
        return memory, memory.bytes if memory else np.zeros(0, np.uint8)

    def address_of(self, weight: Tensor) -> int | None:
        return weight.address if isinstance(weight, DeviceArray) else None

    def owned(self, array: Tensor, on_device: bool = False) -> Tensor:
        if isinstance(array, np.ndarray) and not on_device:
            return super().owned(array)
        with self.device:
            device.copy(new := device.new_array(array.shape, array.dtype), array)
        return new

    def run_recipes(
        self, uploads: Mapping[int, Tensor], steps: Sequence[Step], addresses: Mapping[int, int]
    ) -> None:
        stream = self._setup_stream
        try:
            for block, array in uploads.items():
                call(
                    driver.cuMemcpyHtoDAsync,
                    addresses[block],
                    device.address_of(array),
                    array.nbytes,
                    stream.handle,
                )
            self.enqueue(steps, addresses, {}, stream)
        finally:
            stream.wait()

    def _pacings(
        self, steps: Sequence[Step], addresses: Mapping[int, int], sizes: Sizes
    ) -> Iterator[list[int]]:
        """For each: the address, the bytes and a block's share of two prefetches, and whether it is eager."""
        pending = deque((n, step.weights) for n, step in enumerate(steps) if step.weights is not None)
        for number, step in enumerate(steps):
            (reach, is_eager), tasks, spans = (
                step.pacing,
                max(dims.resolve(step.tasks, sizes), 1),
                list[int](),
            )
            while pending and pending[0][0] < number + reach and len(spans) < 6:
                reader, block = pending.popleft()
                nbytes = dims.resolve(self.plan.blocks[block].nbytes) // 16 * 16
                share = min(-(-nbytes // (16 * tasks)) * 16, _LARGEST_SHARE)
                spans += [addresses[block], nbytes, share] * (reader >= number)
            yield [*spans, *[0] * (6 - len(spans)), int(is_eager)]

    def enqueue(
        self,
        steps: Sequence[Step],
        addresses: Mapping[int, int],
        sizes: Sizes,
        stream: Stream,
        launched: Callable[[Step, int, Arguments], None] = lambda step, tasks, arguments: None,
        each: Callable[[Sequence[Step]], Iterable[Step]] = iter,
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
        for step, pacing in zip(each(steps), self._pacings(steps, addresses, sizes)):
            if (tasks := dims.resolve(step.tasks, sizes)) <= 0:
                continue
            code, arguments = self.code[step.code], Arguments(step, addresses, sizes, pacing)
            config.gridDimX, config.blockDimX, config.sharedMemBytes = tasks, code.threads, code.shared_bytes
            call(driver.cuLaunchKernelEx, config, self.functions[step.code], arguments.address, 0)
            launched(step, tasks, arguments)
            # From the second on, a kernel may start early: it waits by itself before it touches memory.
            if self.device.capability >= 90:
                config.attrs, config.numAttrs = [overlap], 1

    def context(self) -> CudaContext:
        with self.device:
            return CudaContext(self)
