"""The execution context: shapes and addresses in, an inference out."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.benchmark.layers import step_times
from tensorkiln.data.generate import bounds_of
from tensorkiln.errors import Error
from tensorkiln.ir import dims
from tensorkiln.ir.signature import TensorSpec, check_names
from tensorkiln.ir.types import I32, I64, Array
from tensorkiln.runtime.dlpack import LEGACY_STREAM, Tensor
from tensorkiln.runtime.plan import ALIGNMENT
from tensorkiln.trt import memory
from tensorkiln.trt.basics import Dims, Strict
from tensorkiln.trt.engine import ICudaEngine
from tensorkiln.trt.enums import DataType
from tensorkiln.trt.logger import fails_with
from tensorkiln.trt.memory import address_in
from tensorkiln.trt.shapes import output_shapes


class IOutputAllocator:
    def reallocate_output(self, tensor_name: str, memory: int, size: int, alignment: int) -> Any:
        raise NotImplementedError

    def reallocate_output_async(
        self, tensor_name: str, memory: int, size: int, alignment: int, stream: int
    ) -> Any:
        return self.reallocate_output(tensor_name, memory, size, alignment)

    def notify_shape(self, tensor_name: str, shape: Dims) -> None:
        pass


class IProfiler:
    def report_layer_time(self, layer_name: str, ms: float) -> None:
        raise NotImplementedError


class Profiler(IProfiler):
    def report_layer_time(self, layer_name: str, ms: float) -> None:
        print(f"{layer_name!r}: {ms:.6g}ms")


class IExecutionContext(Strict):
    name = ""
    profiler: IProfiler | None = None

    def __init__(self, engine: ICudaEngine) -> None:
        self._owner, self._logger, self._profile = engine, engine._logger, 0
        self._addresses: dict[str, int] = {}
        self._allocators: dict[str, Any] = {}
        #: The shapes of the inputs; those of the outputs, while they hold; and those that the last run found.
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._resolved: dict[str, tuple[int, ...]] | None = None
        self._latest: dict[str, tuple[int, ...]] = {}
        #: The bytes that the script was told would hold an output whose size depends on data.
        self._promised: dict[str, int] = {}
        #: The contents of inputs that hold sizes, which TensorRT 8 takes by value.
        self._values: dict[str, Array] = {}
        self._uses_names = False
        self._choose(0)

    @property
    def engine(self) -> ICudaEngine:
        return self._owner

    @property
    def _on_gpu(self) -> bool:
        return self._owner._plan.target.startswith("cuda")

    # Shapes

    def _choose(self, profile: int) -> None:
        self._inputs = {spec.name: spec for spec in self._owner._plan.signature.profile(profile)}
        self._profile = profile
        bounds = {name: bounds_of(spec) for name, spec in self._inputs.items()}
        self._shapes = {name: low for name, (low, _, high) in bounds.items() if low == high}
        self._resolved, self._latest = None, {}

    @property
    def active_optimization_profile(self) -> int:
        return self._profile

    @active_optimization_profile.setter
    def active_optimization_profile(self, profile: int) -> None:
        self._choose(profile)

    @fails_with(False)
    def set_optimization_profile_async(self, profile_index: int, stream_handle: Any) -> bool:
        if profile_index != self._profile:
            self._choose(profile_index)
        return True

    def _set_shape(self, name: str, given: Sequence[int]) -> bool:
        check_names([name], self._inputs)
        if (shape := tuple(Dims(given))) != self._shapes.get(name):
            low, _, high = bounds_of(self._inputs[name])
            if len(shape) != len(low) or not all(a <= n <= b for a, n, b in zip(low, shape, high)):
                raise Error(
                    f"'{name}' cannot be {dims.show(shape)}: "
                    f"profile {self._profile} runs from {dims.show(low)} to {dims.show(high)}"
                )
            self._shapes[name], self._resolved, self._latest = shape, None, {}
        return True

    @fails_with(False)
    def set_input_shape(self, name: str, shape: Sequence[int]) -> bool:
        self._uses_names = True
        return self._set_shape(name, shape)

    def infer_shapes(self) -> list[str]:
        """The inputs whose shapes are not set."""
        return [name for name in self._inputs if name not in self._shapes]

    @property
    def all_binding_shapes_specified(self) -> bool:
        return not self.infer_shapes()

    all_shape_inputs_specified = all_binding_shapes_specified

    def _output(self, name: str) -> TensorSpec:
        specs = {spec.name: spec for spec in self._owner._plan.signature.outputs}
        check_names([name], specs, "output")
        return specs[name]

    def _output_shapes(self, feeds: Mapping[str, Tensor] | None = None) -> dict[str, tuple[int, ...]]:
        if self._resolved is not None:
            return self._resolved
        asked = []

        def fetch(name: str) -> Array | None:
            asked.append(name)
            if feeds or name in self._values:
                return np.asarray((feeds or self._values)[name])
            return (
                np.asarray(self._view(name, self._addresses[name], self._shapes[name]))
                if self._addresses.get(name)
                else None
            )

        shapes = output_shapes(self._owner._plan, self._shapes, fetch)
        self._resolved = None if asked else shapes
        return shapes

    def get_tensor_shape(self, name: str) -> Dims:
        """A size is -1 until the inputs' shapes are set; and if it depends on data, until there has been a run."""
        if name in self._shapes or name in self._latest:
            return Dims((self._shapes | self._latest)[name])
        unresolved = self._owner.get_tensor_shape(name)
        return (
            unresolved if name in self._inputs or self.infer_shapes() else Dims(self._output_shapes()[name])
        )

    def get_tensor_strides(self, name: str) -> Dims:
        shape = self.get_tensor_shape(name)
        return Dims([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])

    @fails_with(-1)
    def get_max_output_size(self, name: str) -> int:
        spec = self._output(name)
        known = None if self.infer_shapes() else self._output_shapes()[name]
        sizes = [
            n if n >= 0 else dims.bounds(dim)[1]
            for dim, n in zip(spec.shape, known or [-1] * len(spec.shape))
        ]
        if not spec.ranked or any(size >= dims.MAX_SIZE for size in sizes):
            raise Error(f"the size of '{name}' has no bound\nGive it an allocator with set_output_allocator.")
        self._promised[name] = math.prod(sizes) * spec.dtype.itemsize
        return self._promised[name]

    # Addresses

    @fails_with(False)
    def set_tensor_address(self, name: str, memory: Any) -> bool:
        self._owner._spec(name)
        self._addresses[name], self._uses_names = address_in(memory), True
        return True

    def get_tensor_address(self, name: str) -> int:
        return self._addresses.get(name, 0)

    @fails_with(False)
    def set_output_allocator(self, name: str, output_allocator: Any) -> bool:
        self._output(name)
        self._allocators[name] = output_allocator
        return True

    def get_output_allocator(self, name: str) -> Any:
        return self._allocators.get(name)

    def _view(self, name: str, address: int, shape: tuple[int, ...], is_narrow: bool = False) -> Tensor:
        return memory.view(
            name, address, shape, I32 if is_narrow else self._owner._spec(name).dtype, self._on_gpu
        )

    # Inference

    @fails_with(False)
    def execute_async_v3(self, stream_handle: Any) -> bool:
        """The work is ordered on the stream, and is complete when this returns."""
        return self._execute(self._addresses, stream_handle, ())

    @fails_with(False)
    def execute_v2(self, bindings: Sequence[Any]) -> bool:
        return self._execute_bindings(bindings, 0)

    def _execute(self, addresses: Mapping[str, int], stream: Any, narrow: Collection[str]) -> bool:
        """The `narrow` tensors are int64 in the engine, and int32 in the script's buffers."""
        engine = self._owner._engine
        if missing := self.infer_shapes():
            raise Error(f"the shape of '{missing[0]}' is not set")
        feeds: dict[str, Tensor] = dict(self._values)
        for name in (name for name in self._inputs if name not in feeds):
            x = self._view(name, addresses.get(name, 0), self._shapes[name], name in narrow)
            feeds[name] = np.asarray(x).astype(I64) if name in narrow else x
        expected = self._output_shapes(feeds)
        buffers = {
            name: self._view(name, addresses.get(name, 0), shape)
            for name, shape in expected.items()
            if -1 not in shape and name not in narrow and not self._allocators.get(name)
        }
        results = engine.run(feeds, buffers, (stream or 0) if self._on_gpu else None)
        for name in (name for name in expected if name not in buffers):
            y = memory.narrowed(name, np.asarray(results[name])) if name in narrow else results[name]
            memory.write(
                name,
                self._room_for(name, y, addresses.get(name, 0), -1 in expected[name], stream),
                y,
                self._on_gpu,
            )
        self._latest = {name: results[name].shape for name in expected if -1 in expected[name]}
        if self.profiler:
            spent = step_times(engine, {name: np.asarray(x) for name, x in feeds.items()}, 1)
            for step, (seconds,) in zip(engine.program.plan.steps, spent.tolist()):
                self.profiler.report_layer_time(step.label, 1e3 * seconds)
        return True

    def _room_for(self, name: str, y: Tensor, address: int, depends_on_data: bool, stream: Any) -> int:
        if allocator := self._allocators.get(name):
            request = name, address, y.nbytes, ALIGNMENT
            is_async = hasattr(allocator, "reallocate_output_async")
            given = (
                allocator.reallocate_output_async(*request, stream)
                if is_async
                else allocator.reallocate_output(*request)
            )
            allocator.notify_shape(name, Dims(y.shape))
            return address_in(given)
        if depends_on_data and y.nbytes > self._promised.get(name, -1):
            raise Error(
                f"the size of '{name}' depends on data, so its buffer may be too small\n"
                "Give it an allocator with set_output_allocator, or a buffer of get_max_output_size bytes."
            )
        return address

    # The binding calls of TensorRT 8

    @fails_with(False)
    def set_binding_shape(self, binding: int, shape: Sequence[int]) -> bool:
        return self._set_shape(self._owner._binding(binding).name, shape)

    def get_binding_shape(self, binding: int) -> Dims:
        return self.get_tensor_shape(self._owner._binding(binding).name)

    @fails_with(False)
    def set_shape_input(self, binding: int, shape: Sequence[int]) -> bool:
        spec = self._owner._binding(binding)
        self._values[spec.name], self._resolved = (
            np.array(list(shape), spec.dtype).reshape([-1] * len(spec.shape)),
            None,
        )
        return True

    @fails_with(False)
    def execute_async_v2(
        self, bindings: Sequence[Any], stream_handle: Any, input_consumed: None = None
    ) -> bool:
        self._owner._is_legacy = True
        return self._execute_bindings(bindings, stream_handle)

    def _execute_bindings(self, bindings: Sequence[Any], stream: Any) -> bool:
        specs = self._owner._specs
        own = list(bindings)[self._profile * len(specs) if len(bindings) > len(specs) else 0 :][: len(specs)]
        if len(own) < len(specs):
            raise Error(
                f"there are {len(bindings)} addresses, and the engine has {len(specs)} inputs and outputs"
            )
        addresses, wide = (
            {spec.name: address_in(x) for spec, x in zip(specs, own)},
            [s for s in specs if s.dtype == I64],
        )
        if wide and self._on_gpu:
            self._owner._engine.context.wait(address_in(stream) or LEGACY_STREAM)
        return self._execute(addresses, stream, self._narrow(wide, addresses))

    def _narrow(self, wide: Sequence[TensorSpec], addresses: Mapping[str, int]) -> list[str]:
        """The int64 tensors whose buffers are int32. A script allocates by the type that it was told, if it asked."""
        owner, names = self._owner, [spec.name for spec in wide]
        told = {name: owner._told.get(name, set()) for name in names}
        if not owner._is_legacy:
            if (unasked := [name for name in names if not told[name]]) and not self._uses_names:
                raise Error(
                    f"'{unasked[0]}' is int32 in TensorRT 8 and int64 in 10, and nothing shows which is meant\n"
                    "Ask for its type first: get_binding_dtype for int32 buffers, or get_tensor_dtype for int64."
                )
            return []
        as_int64 = [name for name in names if told[name] == {DataType.INT64}]
        given = [name for name in as_int64 if name in self._shapes and name not in self._values]
        if memory.hold_int32(self._view(name, addresses[name], self._shapes[name], True) for name in given):
            return names
        return [name for name in names if name not in as_int64]
