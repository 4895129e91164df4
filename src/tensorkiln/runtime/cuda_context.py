"""One caller's inferences on the GPU: one copy in, one CUDA graph, one copy out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from cuda.bindings import driver

from tensorkiln.ir.dims import Sizes
from tensorkiln.ir.signature import NO_BAD_INDEX
from tensorkiln.ir.types import Array
from tensorkiln.runtime import device
from tensorkiln.runtime.arguments import Arguments
from tensorkiln.runtime.device import Graph, Memory, PinnedMemory, Stream, call
from tensorkiln.runtime.dlpack import DeviceArray, Tensor
from tensorkiln.runtime.executor import Context, Placement
from tensorkiln.runtime.plan import Segment, Step

if TYPE_CHECKING:
    from tensorkiln.runtime.cuda import CudaExecutor

#: A short run of steps is repeated this often in one graph when it is timed, to drown the cost of a launch.
_REPEATS = 16
#: What kernels assume of an address.
_ALIGNMENT = 16
#: Sending less than this to the device costs more time than it hides.
_SMALLEST_PIECE = 2**18


@dataclass(frozen=True)
class _Binding:
    """The inputs, and then the results, have places at the same offsets in device memory and in pinned memory.

    Kernels write the results of index `checks` straight into pinned memory.

    The graph may instead point at a caller's arrays: `pointed` has the address that it now uses for each of
    those blocks, and `users` the kernels that take it.
    """

    addresses: Mapping[int, int]
    inputs: dict[int, tuple[int, int]]
    checks: list[Array]
    results: list[tuple[int, int, Array]]
    graph: Graph
    pointed: dict[int, int]
    users: dict[int, list[tuple[Any, Any, Arguments]]]

    def point(self, block: int, address: int) -> None:
        if self.pointed[block] != address:
            self.pointed[block] = 0  # Until all of its kernels agree.
            for node, parameters, arguments in self.users[block]:
                arguments.point(block, address)
                self.graph.update(node, parameters)
            self.pointed[block] = address


def _are_aligned(arrays: Sequence[object]) -> bool:
    return all(isinstance(x, DeviceArray) and not x.address % _ALIGNMENT for x in arrays)


class CudaContext(Context[_Binding]):
    executor: CudaExecutor

    def __init__(self, executor: CudaExecutor) -> None:
        super().__init__(executor)
        self._stream, self._memory, self._pinned = Stream(), Memory(0), PinnedMemory(0)
        self.stream = int(self._stream.handle)
        self._uploaded: tuple[_Binding, Sequence[Tensor | None]] | None = None
        #: A call that the graph already points at, with the arrays for its outputs.
        self._standing: tuple[Placement, _Binding, list[DeviceArray | None]] | None = None

    def unbind(self) -> None:
        super().unbind()
        self._standing = None

    def bind(self, segment: Segment, sizes: Sizes) -> _Binding:
        plan = self.plan
        inputs, results, scratch = (
            plan.numbers(kind, within=segment) for kind in ("input", "result", "scratch")
        )
        offsets, nbytes = plan.layout(inputs + results + scratch, sizes)
        # Some room to spare keeps a size that grows from unbinding everything at each step.
        if nbytes > self._memory.nbytes:
            self.unbind()
            self._memory = Memory(nbytes + nbytes // 4 * bool(segment.symbols))
        if (staged := plan.layout(inputs + results, sizes)[1]) > self._pinned.nbytes:
            self.unbind()
            self._pinned = PinnedMemory(staged + staged // 4 * bool(segment.symbols))
        own = {block: self._memory.address + offset for block, offset in offsets.items()}
        checks, results = results[: len(segment.checks)], results[len(segment.checks) :]
        own |= {block: self._pinned.address + offsets[block] for block in checks}
        addresses = self.executor.addresses | self.flag_addresses(segment) | own
        users: dict[int, list[tuple[Any, Any, Arguments]]] = {block: [] for block in inputs + results}

        def launched(step: Step, tasks: int, arguments: Arguments) -> None:
            if blocks := [block for block in arguments.blocks if block in users]:
                code, launch = self.executor.code[step.code], driver.CUDA_KERNEL_NODE_PARAMS()
                launch.func, launch.kernelParams = self.executor.functions[step.code], arguments.address
                launch.gridDimX, launch.blockDimX, launch.sharedMemBytes = (
                    tasks,
                    code.threads,
                    code.shared_bytes,
                )
                launch.gridDimY = launch.gridDimZ = launch.blockDimY = launch.blockDimZ = 1
                for block in blocks:
                    users[block].append((self._stream.last_node(), launch, arguments))

        forms = zip(checks + results, segment.results(sizes))
        places = [
            (block, offsets[block], np.ndarray(*form, self._pinned.bytes, offsets[block]))
            for block, form in forms
        ]
        return _Binding(
            addresses,
            {plan.blocks[block].number: (block, offsets[block]) for block in inputs},
            [staged for _, _, staged in places[: len(checks)]],
            places[len(checks) :],
            Graph(
                self._stream,
                lambda: self.executor.enqueue(segment.steps, addresses, sizes, self._stream, launched),
            ),
            {block: own[block] for block in users},
            users,
        )

    def finish(self) -> None:
        self._uploaded = None

    def wait(self, stream: int | None) -> None:
        device.wait(stream)

    def _exchange(self, spans: Sequence[tuple[int, int]], count: int, inwards: bool, stream: Any) -> None:
        """Between pinned and device memory; in one piece, if these are all `count` of the arrays."""
        ends = (self._memory, self._pinned) if inwards else (self._pinned, self._memory)
        if spans and len(spans) == count:
            spans = [(spans[0][0], sum(spans[-1]) - spans[0][0])]
        for offset, nbytes in spans:
            call(driver.cuMemcpyAsync, ends[0].address + offset, ends[1].address + offset, nbytes, stream)

    def _stage(self, array: Array, offset: int, stream: Any) -> tuple[int, int]:
        """Copies it to pinned memory. Each piece but the last, whose span it gives, is sent on meanwhile."""
        content, piece, start = array.reshape(-1).view(np.uint8), max(array.nbytes // 8, _SMALLEST_PIECE), 0
        while array.nbytes - start >= 2 * piece:
            self._pinned.bytes[offset + start : offset + start + piece] = content[start : start + piece]
            self._exchange([(offset + start, piece)], 1, True, stream)
            start += piece
        self._pinned.bytes[offset + start : offset + array.nbytes] = content[start:]
        return offset + start, array.nbytes - start

    def _upload(self, number: int, inputs: Sequence[Tensor], sizes: Sizes, stream: Any) -> _Binding:
        """What a loop's body read in the last trip, and is given again, is still on the device."""
        bound, spans = self.binding(number, sizes), []
        before = self._uploaded[1] if self._uploaded and self._uploaded[0] is bound else None
        self._uploaded, self._standing, is_small = None, None, True
        for position, (block, offset) in bound.inputs.items():
            array, place = inputs[position], self._memory.address + offset
            if not isinstance(array, DeviceArray):
                if before is None or array is not before[position]:
                    spans.append(self._stage(array, offset, stream))
                    is_small &= spans[-1][0] == offset
            elif array.address % _ALIGNMENT:
                call(driver.cuMemcpyAsync, place, array.address, array.nbytes, stream)
            else:
                place = array.address or place
            bound.point(block, place)
        if spans:
            self._exchange(spans, len(bound.inputs) * is_small, True, stream)
        return bound

    def _destinations(
        self, bound: _Binding, placement: Placement | None, stream: Any
    ) -> list[DeviceArray | None]:
        """Points each output at an array on the device, or else at its place on the way to the host."""
        found = []
        for position, (block, offset, staged) in enumerate(bound.results, len(bound.checks)):
            given = placement.into[position] if placement else None
            if isinstance(given, DeviceArray) and not given.address % _ALIGNMENT:
                y = given
            elif isinstance(given, DeviceArray) or (given is None and placement and placement.on_device):
                y = device.new_array(staged.shape, staged.dtype, stream)
            else:
                y = None
            bound.point(block, (y and y.address) or self._memory.address + offset)
            found.append(y)
        return found

    def run(
        self, number: int, inputs: Sequence[Array], sizes: Sizes, placement: Placement | None = None
    ) -> list[Array]:
        stream = placement.stream if placement else self.stream
        with self.executor.device:
            try:
                ready, self._standing = self._standing, None
                if ready and ready[0] is placement:
                    _, bound, outputs = ready
                else:
                    bound = self._upload(number, inputs, sizes, stream)
                    outputs = self._destinations(bound, placement, stream)
                bound.graph.launch(stream)
                spans = [
                    (offset, staged.nbytes) for y, (_, offset, staged) in zip(outputs, bound.results) if not y
                ]
                self._exchange(spans, len(outputs), False, stream)
                # While the device works, the same call is made ready again. That leaves this launch as it is.
                if placement and placement.is_standing and _are_aligned(inputs):
                    self._standing = placement, bound, self._destinations(bound, placement, stream)
            finally:
                call(driver.cuStreamSynchronize, stream)
        self._uploaded = (bound, inputs)
        found: list[Any] = [y or staged.copy() for y, (_, _, staged) in zip(outputs, bound.results)]
        return bound.checks + found

    def run_again(self, placement: Placement) -> bool:
        if not (ready := self._standing) or ready[0] is not placement:
            return False
        bound = ready[1]
        with self.executor.device:
            try:
                bound.graph.launch(placement.stream)
            finally:
                call(driver.cuStreamSynchronize, placement.stream)
        for check in bound.checks:
            if check.item() != NO_BAD_INDEX:
                return False
        return 1 not in self.flags.tobytes()

    def _prepared(self, number: int, inputs: Sequence[Array], sizes: Sizes) -> _Binding:
        bound = self._upload(number, inputs, sizes, self.stream)
        for block, offset, _ in bound.results:
            bound.point(block, self._memory.address + offset)
        return bound

    def phases(
        self,
        number: int,
        inputs: Sequence[Array],
        sizes: Sizes,
        one_by_one: Callable[[Sequence[Step]], Iterable[Step]] | None = None,
    ) -> tuple[Callable[[], None], ...]:
        """What enqueues the copy in, the kernels, and the copy out. `one_by_one` takes the place of the graph."""
        bound, steps = self._prepared(number, inputs, sizes), self.plan.segments[number].steps
        inwards = [(offset, inputs[position].nbytes) for position, (_, offset) in bound.inputs.items()]
        outwards = [(offset, staged.nbytes) for _, offset, staged in bound.results]

        def launch() -> None:
            if one_by_one:
                self.executor.enqueue(steps, bound.addresses, sizes, self._stream, each=one_by_one)
            else:
                bound.graph.launch()

        return (
            lambda: self._exchange(inwards, len(inwards), True, self.stream),
            launch,
            lambda: self._exchange(outwards, len(outwards), False, self.stream),
        )

    def time(self, number: int, inputs: Sequence[Array], sizes: Sizes, count: int) -> list[float]:
        with self.executor.device:
            return self._prepared(number, inputs, sizes).graph.time(count)

    def fill(self, number: int, sizes: Sizes, byte: int) -> None:
        """Sets every byte of the scratch memory."""
        with self.executor.device:
            self.binding(number, sizes)
            call(driver.cuMemsetD8Async, self._memory.address, byte, self._memory.nbytes, self.stream)
            self._stream.wait()
        self._uploaded = None

    def time_steps(self, number: int, steps: Sequence[Step], sizes: Sizes, count: int) -> list[float]:
        """Seconds for each of `count` runs of these steps of a segment, on what its memory holds."""
        with self.executor.device:
            addresses = self.binding(number, sizes).addresses
            return Graph(
                self._stream, lambda: self.executor.enqueue(steps, addresses, sizes, self._stream)
            ).time(count)

    def _paces(
        self, number: int, inputs: Sequence[Array], sizes: Sizes, runs: Iterable[Sequence[Step]]
    ) -> list[float]:
        with self.executor.device:
            self._prepared(number, inputs, sizes)
        return [min(self.time_steps(number, [*steps] * _REPEATS, sizes, 3)) / _REPEATS for steps in runs]

    def pace(self, number: int, inputs: Sequence[Array], sizes: Sizes) -> float:
        return self._paces(number, inputs, sizes, [self.plan.segments[number].steps])[0]

    def profile(self, number: int, inputs: Sequence[Array], sizes: Sizes) -> list[float]:
        return self._paces(number, inputs, sizes, ([step] for step in self.plan.segments[number].steps))
