"""The runtime, the engine and its inspector."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tensorkiln import api
from tensorkiln.benchmark import layers
from tensorkiln.data.generate import bounds_of
from tensorkiln.errors import Error
from tensorkiln.ir import dims
from tensorkiln.ir.signature import TensorSpec, check_names
from tensorkiln.ir.types import I64
from tensorkiln.runtime import file
from tensorkiln.runtime.blueprint import Blueprint
from tensorkiln.runtime.plan import Plan
from tensorkiln.trt import memory
from tensorkiln.trt.basics import Dims, IHostMemory, Strict
from tensorkiln.trt.enums import (
    DataType,
    LayerInformationFormat,
    ProfilingVerbosity,
    TensorFormat,
    TensorIOMode,
    TensorLocation,
)
from tensorkiln.trt.logger import ILogger, fails_with, relayed_to
from tensorkiln.trt.shapes import output_shapes

if TYPE_CHECKING:
    from tensorkiln.trt.context import IExecutionContext


class Runtime(Strict):
    engine_host_code_allowed = True
    num_DLA_cores = property(lambda self: 0)

    def __init__(self, logger: ILogger) -> None:
        self._logger = logger

    @fails_with(None)
    def deserialize_cuda_engine(self, serialized_engine: Any) -> ICudaEngine:
        if serialized_engine is None:
            raise Error("there is no engine to read: the build failed")
        stored = file.read(
            serialized_engine
            if isinstance(serialized_engine, bytes)
            else bytes(memoryview(serialized_engine))
        )
        api.refuse_invented_ranges(stored)
        with relayed_to(self._logger):
            return ICudaEngine(
                stored if stored.is_stripped else api.ready(stored, None, memory.family()), self._logger
            )


class ICudaEngine(Strict):
    """One that is stripped can be described, and runs once a refit has given it its weights."""

    name = "Unnamed Network 0"
    has_implicit_batch_dimension = property(lambda self: False)
    max_batch_size = property(lambda self: 1)

    def __init__(self, source: api.Engine | file.Stored, logger: ILogger) -> None:
        self._source, self._logger = source, logger
        #: What the script has been told of each int64 tensor, and whether it has used a call that only TensorRT 8 has.
        self._told: dict[str, set[DataType]] = {}
        self._is_legacy = False

    @property
    def _engine(self) -> api.Engine:
        if isinstance(self._source, file.Stored):
            raise Error("the engine is stripped of its weights\nRefit it first, with OnnxParserRefitter.")
        return self._source

    def _refit(self, weights: Mapping[str, Any]) -> None:
        if isinstance(self._source, file.Stored):
            self._source = api.ready(self._source, weights, memory.family(), keep_ranges=True)
        else:
            self._source.refit(weights, keep_ranges=True)

    @property
    def _blueprint(self) -> Blueprint:
        return self._source.blueprint

    @property
    def _plan(self) -> Plan:
        if isinstance(self._source, file.Stored) and self._source.compiled:
            return self._source.compiled[0]
        return self._engine.program.plan

    @property
    def _specs(self) -> tuple[TensorSpec, ...]:
        return self._plan.signature.inputs + self._plan.signature.outputs

    def _spec(self, name: str) -> TensorSpec:
        names = [spec.name for spec in self._specs]
        check_names([name], names, "input or output")
        return self._specs[names.index(name)]

    def serialize(self) -> IHostMemory:
        return IHostMemory(self._engine.serialize())

    def create_execution_context(self, strategy: object = None) -> IExecutionContext:
        from tensorkiln.trt.context import IExecutionContext

        return IExecutionContext(self)

    def create_engine_inspector(self) -> EngineInspector:
        return EngineInspector(self)

    @property
    def num_io_tensors(self) -> int:
        return len(self._specs)

    @property
    def num_optimization_profiles(self) -> int:
        return len(self._plan.signature.every_profile)

    @property
    def num_layers(self) -> int:
        return len(self._plan.steps)

    @property
    def refittable(self) -> bool:
        return self._blueprint.refittable or isinstance(self._source, file.Stored)

    @property
    def profiling_verbosity(self) -> ProfilingVerbosity:
        return ProfilingVerbosity[self._blueprint.verbosity.upper()]

    @property
    def device_memory_size_v2(self) -> int:
        """The scratch memory of a context, at the largest shapes; or at the usual ones, for a size with no bound."""
        plan, sizes = self._plan, [0]
        for segment in plan.segments:
            largest = {s.name: s.high if s.high < dims.MAX_SIZE else s.typical for s in segment.symbols}
            sizes.append(plan.layout(plan.numbers("scratch", within=segment), largest)[1])
        return max(sizes)

    device_memory_size = device_memory_size_v2

    def __len__(self) -> int:
        return self.num_io_tensors

    def __getitem__(self, key: int | str) -> Any:
        """A name for an index; and as in TensorRT 8, an index for a name."""
        return self.get_binding_index(key) if isinstance(key, str) else self._specs[key].name

    def get_tensor_name(self, index: int) -> str | None:
        return self._specs[index].name if 0 <= index < len(self._specs) else None

    def get_tensor_mode(self, name: str) -> TensorIOMode:
        sides = {
            TensorIOMode.INPUT: self._plan.signature.inputs,
            TensorIOMode.OUTPUT: self._plan.signature.outputs,
        }
        return next(
            (mode for mode, specs in sides.items() if any(s.name == name for s in specs)), TensorIOMode.NONE
        )

    def get_tensor_dtype(self, name: str) -> DataType:
        self._told.setdefault(name, set()).add(dtype := DataType.of(self._spec(name).dtype))
        return dtype

    def get_tensor_shape(self, name: str) -> Dims:
        return Dims(layers.fixed_sizes(self._spec(name).shape))

    def get_tensor_format(self, name: str, profile_index: int = 0) -> TensorFormat:
        return TensorFormat.LINEAR

    def is_shape_inference_io(self, name: str) -> bool:
        asked: list[str] = []
        output_shapes(self._plan, self._input_shapes(0)[1], lambda each: asked.append(each))
        return name in asked

    def get_tensor_location(self, name: str) -> TensorLocation:
        return TensorLocation.HOST if self.is_shape_inference_io(name) else TensorLocation.DEVICE

    def _input_shapes(self, profile: int) -> list[dict[str, tuple[int, ...]]]:
        """The min, the opt and the max."""
        specs = self._plan.signature.profile(profile)
        return [{spec.name: bounds_of(spec)[bound] for spec in specs} for bound in range(3)]

    def get_tensor_profile_shape(self, name: str, profile_index: int) -> list[Dims]:
        """For an output too, in which a size that depends on data is -1."""
        self._spec(name)
        return [
            Dims(
                shapes[name] if name in shapes else output_shapes(self._plan, shapes, lambda name: None)[name]
            )
            for shapes in self._input_shapes(profile_index)
        ]

    # The binding calls of TensorRT 8. Each profile has a set of bindings, and int64 tensors are int32.

    def _binding(self, binding: int | str) -> TensorSpec:
        self._is_legacy = True
        if isinstance(binding, str):
            return self._spec(binding.partition(" [profile ")[0])
        if not 0 <= binding < self.num_bindings:
            raise IndexError(f"there is no binding {binding}: the engine has {self.num_bindings}")
        return self._specs[binding % len(self._specs)]

    @property
    def num_bindings(self) -> int:
        self._is_legacy = True
        return len(self._specs) * self.num_optimization_profiles

    def get_binding_name(self, index: int) -> str:
        profile = index // len(self._specs)
        return self._binding(index).name + f" [profile {profile}]" * bool(profile)

    def get_binding_index(self, name: str) -> int:
        return next((index for index in range(self.num_bindings) if self.get_binding_name(index) == name), -1)

    def binding_is_input(self, binding: int | str) -> bool:
        return self.get_tensor_mode(self._binding(binding).name) == TensorIOMode.INPUT

    def is_shape_binding(self, binding: int | str) -> bool:
        return self.is_shape_inference_io(self._binding(binding).name)

    def get_binding_shape(self, binding: int | str) -> Dims:
        return self.get_tensor_shape(self._binding(binding).name)

    def get_binding_dtype(self, binding: int | str) -> DataType:
        spec = self._binding(binding)
        self._told.setdefault(spec.name, set()).add(
            dtype := DataType.INT32 if spec.dtype == I64 else DataType.of(spec.dtype)
        )
        return dtype

    def get_profile_shape(self, profile_index: int, binding: int | str) -> list[Dims]:
        return self.get_tensor_profile_shape(self._binding(binding).name, profile_index)


class EngineInspector(Strict):
    execution_context: IExecutionContext | None = None

    def __init__(self, engine: ICudaEngine) -> None:
        self._engine = engine

    def get_engine_information(self, format: LayerInformationFormat) -> str:
        information = layers.information(self._engine._plan, self._engine._blueprint.verbosity)
        if format == LayerInformationFormat.JSON:
            return json.dumps(information, indent=2)
        return "\n\n".join(
            "\n".join([f"{title}:", *map(_line, entries)]) for title, entries in information.items()
        )

    def get_layer_information(self, layer_index: int, format: LayerInformationFormat) -> str:
        layer = layers.layer(
            self._engine._plan.steps[layer_index], self._engine._blueprint.verbosity == "detailed"
        )
        return json.dumps(layer, indent=2) if format == LayerInformationFormat.JSON else _line(layer)


def _line(entry: Any) -> str:
    return entry if isinstance(entry, str) else ", ".join(f"{key}: {value}" for key, value in entry.items())
