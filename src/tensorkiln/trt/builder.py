"""From a network and its settings to the one build configuration, and so to an engine."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from tensorkiln import api
from tensorkiln.config import BuildConfig, Tuning, joined_pins
from tensorkiln.errors import Error
from tensorkiln.ir import sizing
from tensorkiln.ir.types import type_name
from tensorkiln.targets.choice import choose_target
from tensorkiln.timing_cache import TimingCache
from tensorkiln.trt import calibrators
from tensorkiln.trt.basics import IHostMemory, Strict
from tensorkiln.trt.engine import ICudaEngine
from tensorkiln.trt.enums import BuilderFlag as Flag
from tensorkiln.trt.enums import DataType, MemoryPoolType, NetworkDefinitionCreationFlag
from tensorkiln.trt.logger import ILogger, fails_with, relayed_to
from tensorkiln.trt.network import INetworkDefinition
from tensorkiln.trt.settings import IBuilderConfig, IOptimizationProfile

if TYPE_CHECKING:
    from tensorkiln.ir.graph import Graph

_TYPES = {Flag.FP16: "fp16", Flag.BF16: "bf16", Flag.INT8: "int8", Flag.FP8: "fp8"}
_REFITTING = (Flag.REFIT, Flag.REFIT_IDENTICAL, Flag.STRIP_PLAN)
_HEEDED = (
    *_TYPES,
    *_REFITTING,
    Flag.TF32,
    Flag.DISABLE_TIMING_CACHE,
    Flag.OBEY_PRECISION_CONSTRAINTS,
    Flag.PREFER_PRECISION_CONSTRAINTS,
    Flag.STRICT_TYPES,
)


class Builder(Strict):
    num_DLA_cores = property(lambda self: 0)

    def __init__(self, logger: ILogger) -> None:
        self._logger, self._is_legacy = logger, False
        self._target = choose_target(None, fall_back=False)

    def _is_fast(self, name: str) -> bool:
        return self._target.abilities.speeds.get(name, 0) > 1

    platform_has_fast_fp16 = property(lambda self: self._is_fast("fp16"))
    platform_has_fast_int8 = property(lambda self: self._is_fast("int8"))
    platform_has_tf32 = property(lambda self: self._is_fast("tf32"))

    @property
    def max_batch_size(self) -> int:
        return 1

    @max_batch_size.setter
    def max_batch_size(self, size: int) -> None:
        self._is_legacy = True
        self._logger.log(
            ILogger.INFO if size == 1 else ILogger.WARNING,
            "max_batch_size has no effect: the batch is in the shapes",
        )

    def create_network(self, flags: int = 0) -> INetworkDefinition:
        return INetworkDefinition(int(flags))

    def create_builder_config(self) -> IBuilderConfig:
        return IBuilderConfig(self._logger, self._target.device)

    def create_optimization_profile(self) -> IOptimizationProfile:
        return IOptimizationProfile()

    @fails_with(None)
    def build_serialized_network(self, network: INetworkDefinition, config: IBuilderConfig) -> IHostMemory:
        return IHostMemory(self._build(network, config).serialize(strip=config.get_flag(Flag.STRIP_PLAN)))

    @fails_with(None)
    def build_engine(self, network: INetworkDefinition, config: IBuilderConfig) -> ICudaEngine:
        self._is_legacy = True
        engine = ICudaEngine(self._build(network, config), self._logger)
        engine._is_legacy = True
        return engine

    def _build(self, network: INetworkDefinition, settings: IBuilderConfig) -> api.Engine:
        from tensorkiln.building import Build
        from tensorkiln.frontend.importer import import_for

        with relayed_to(self._logger), ExitStack() as stack:
            model, config, data = network._as_model(), self._configuration(network, settings), None
            graph = import_for(model, config)
            config = replace(config, pins=self._pins(network, graph))
            calibrator = settings.int8_calibrator
            needs_ranges = "int8" in config.permitted and not graph.outline.is_quantised
            if needs_ranges and not calibrator and not config.ranges:
                self._logger.log(
                    ILogger.WARNING,
                    "INT8 needs config.int8_calibrator, dynamic ranges, or Q/DQ nodes in the model",
                )
            if needs_ranges and calibrator:
                cache = stack.enter_context(calibrators.cache_file(calibrator))
                config = replace(
                    config,
                    calibration_cache=cache,
                    calibration_method=calibrators.METHODS[calibrator.get_algorithm()],
                )
                if not cache.exists():
                    is_narrow = self._is_legacy or settings._is_legacy
                    shapes, on_gpu = (
                        _calibration_shapes(graph, settings),
                        self._target.name.startswith("cuda"),
                    )
                    data = calibrators.batches(calibrator, graph.signature.inputs, shapes, on_gpu, is_narrow)
            engine = Build(graph, self._target, config, data).engine
        self._logger.log(ILogger.INFO, f"built for {engine.target}: {engine.precision_plan.summary}")
        blueprint = replace(engine.blueprint, verbosity=settings.profiling_verbosity.name.lower())
        return api.Engine(replace(engine.program, blueprint=blueprint))

    def _configuration(self, network: INetworkDefinition, settings: IBuilderConfig) -> BuildConfig:
        for flag in (flag for flag in Flag if settings.get_flag(flag) and flag not in _HEEDED):
            settings._note(flag)
        permitted = frozenset(name for flag, name in _TYPES.items() if settings.get_flag(flag))
        if network.get_flag(NetworkDefinitionCreationFlag.STRONGLY_TYPED) and permitted:
            raise Error(
                f"a strongly typed network keeps the model's types, so it takes no flag for {min(permitted)}"
            )
        tensors, cache = list(network._every_tensor()), settings.get_timing_cache()
        is_cached = not settings.get_flag(Flag.DISABLE_TIMING_CACHE)
        config = BuildConfig(
            permitted=permitted,
            profiles=tuple(dict(profile._shapes) for profile in settings._profiles),
            refittable=any(map(settings.get_flag, _REFITTING)),
            obeys=settings.get_flag(Flag.OBEY_PRECISION_CONSTRAINTS),
            ranges=tuple((x.name, x._range) for x in tensors if x._range and "int8" in permitted),
            io_types=tuple(
                (x.name, x._dtype.dtype)
                for x in tensors
                if x._dtype is not None and (x.is_network_input or x.is_network_output)
            ),
            tuning=Tuning(
                settings.builder_optimization_level,
                settings._pools.get(MemoryPoolType.WORKSPACE),
                cache._timings if cache and is_cached else TimingCache(),
                is_cached,
            ),
        )
        return config.with_tf32(self._target.abilities) if settings.get_flag(Flag.TF32) else config

    def _pins(self, network: INetworkDefinition, graph: Graph) -> tuple[tuple[str, str], ...]:
        """Scripts set every layer's type, and only products leave FP32."""
        from tensorkiln.ir.graph import nodes_of

        def named(dtype: DataType) -> str:
            return "fp8" if dtype == DataType.FP8 else type_name(dtype.dtype)

        pins = joined_pins(
            [(x.name, named(x.precision)) for x in network._layers if x.precision_is_set],
            [(x.name, named(dtype)) for x in network._layers for dtype in x._output_types.values()],
        )
        products = {node for value in graph.values for node in nodes_of(value)}
        kept = tuple((name, kind) for name, kind in pins.items() if kind == "fp32" or name in products)
        if len(kept) < len(pins):
            self._logger.log(
                ILogger.INFO, f"{len(pins) - len(kept)} layers that are not products compute in FP32"
            )
        return kept


def _calibration_shapes(graph: Graph, settings: IBuilderConfig) -> dict[str, tuple[int, ...]]:
    profile = settings.get_calibration_profile() or next(iter(settings._profiles), IOptimizationProfile())
    shapes = {name: bounds.opt for name, bounds in profile._shapes.items()}
    for spec in graph.signature.inputs:
        if spec.name not in shapes and not all(isinstance(size, int) for size in spec.shape):
            raise Error(
                f"the calibrator's batches for '{spec.name}' need a shape\nGive it one in the calibration profile."
            )
    return {
        spec.name: shapes.get(spec.name, sizing.typical_shape(spec.shape)) for spec in graph.signature.inputs
    }
