"""What a script tells the builder: its configuration, optimization profiles and timing caches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkiln.config import DEFAULT_LEVEL, ShapeRange
from tensorkiln.errors import Error
from tensorkiln.timing_cache import FORMAT, TimingCache
from tensorkiln.trt.basics import Dims, IHostMemory, Strict
from tensorkiln.trt.calibrators import IInt8Calibrator
from tensorkiln.trt.enums import BuilderFlag, DeviceType, MemoryPoolType, ProfilingVerbosity
from tensorkiln.trt.logger import ILogger, fails_with

_REFUSED = {
    BuilderFlag.SAFETY_SCOPE: "it needs TensorRT's certified runtime",
    BuilderFlag.WEIGHT_STREAMING: "weights stay on the device",
}
_NO_DLA = "there is no DLA here"


class IOptimizationProfile(Strict):
    def __init__(self) -> None:
        self._shapes: dict[str, ShapeRange] = {}
        self._values: dict[str, list[list[int]]] = {}

    def set_shape(self, input: str, min: Sequence[int], opt: Sequence[int], max: Sequence[int]) -> None:
        self._shapes[input] = ShapeRange.parse(input, [list(min), list(opt), list(max)])

    def get_shape(self, input: str) -> list[Dims]:
        return list(map(Dims, self._shapes.get(input, ())))

    def set_shape_input(self, input: str, min: Sequence[int], opt: Sequence[int], max: Sequence[int]) -> None:
        """The engine takes values outside these too."""
        self._values[input] = [list(min), list(opt), list(max)]

    def get_shape_input(self, input: str) -> list[list[int]]:
        return self._values.get(input, [])


class ITimingCache(Strict):
    def __init__(self, timings: TimingCache, logger: ILogger, foreign: bytes = b"") -> None:
        self._timings, self._logger, self._foreign = timings, logger, foreign

    def serialize(self) -> IHostMemory:
        """Scripts write this back to the file that they read, so a cache of TensorRT's own comes back unchanged."""
        return IHostMemory(self._foreign or self._timings.serialised())

    @fails_with(False)
    def combine(self, input_cache: ITimingCache, ignore_mismatch: bool = False) -> bool:
        if not ignore_mismatch and len(self._timings.devices | input_cache._timings.devices) > 1:
            raise Error("the two timing caches are from different devices")
        self._timings.contests.update(input_cache._timings.contests)
        return True

    def reset(self) -> bool:
        self._timings.contests.clear()
        return True


class _Noted:
    """An attribute that cannot change a result."""

    def __init__(self, default: object) -> None:
        self._default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, config: IBuilderConfig | None, owner: type) -> Any:
        return self if config is None else vars(config).get(self._name, self._default)

    def __set__(self, config: IBuilderConfig, value: object) -> None:
        vars(config)[self._name] = value
        config._note(self._name)


class IBuilderConfig(Strict):
    builder_optimization_level: int = DEFAULT_LEVEL
    int8_calibrator: IInt8Calibrator | None = None
    profiling_verbosity = ProfilingVerbosity.LAYER_NAMES_ONLY
    avg_timing_iterations, min_timing_iterations, max_aux_streams = _Noted(1), _Noted(1), _Noted(0)

    def __init__(self, logger: ILogger, device: str | None) -> None:
        self._logger, self._device, self._flags = logger, device, 1 << BuilderFlag.TF32
        self._profiles: list[IOptimizationProfile] = []
        self._calibration_profile: IOptimizationProfile | None = None
        self._pools: dict[MemoryPoolType, int] = {}
        self._timing_cache: ITimingCache | None = None
        #: Whether the script has used a call that only TensorRT 8 has.
        self._is_legacy = False

    def _note(self, what: object) -> None:
        self._logger.log(ILogger.INFO, f"{what} has no effect: it steers TensorRT's builder")

    @property
    def flags(self) -> int:
        return self._flags

    @flags.setter
    def flags(self, flags: int) -> None:
        for flag, reason in _REFUSED.items():
            if flags >> flag & 1:
                raise Error(f"{flag} is not supported: {reason}")
        self._flags = int(flags)

    def set_flag(self, flag: BuilderFlag) -> None:
        self.flags |= 1 << flag

    def clear_flag(self, flag: BuilderFlag) -> None:
        self.flags &= ~(1 << flag)

    def get_flag(self, flag: BuilderFlag) -> bool:
        return bool(self.flags >> flag & 1)

    def set_memory_pool_limit(self, pool: MemoryPoolType, pool_size: int) -> None:
        if pool.name.startswith("DLA"):
            raise Error(f"{pool} is not supported: {_NO_DLA}")
        if pool != MemoryPoolType.WORKSPACE:
            self._note(pool)
        self._pools[pool] = int(pool_size)

    def get_memory_pool_limit(self, pool: MemoryPoolType) -> int:
        return self._pools.get(pool, 2**63 - 1)

    @property
    def max_workspace_size(self) -> int:
        return self.get_memory_pool_limit(MemoryPoolType.WORKSPACE)

    @max_workspace_size.setter
    def max_workspace_size(self, size: int) -> None:
        self._is_legacy = True
        self.set_memory_pool_limit(MemoryPoolType.WORKSPACE, size)

    @property
    def default_device_type(self) -> DeviceType:
        return DeviceType.GPU

    @default_device_type.setter
    def default_device_type(self, kind: DeviceType) -> None:
        if kind != DeviceType.GPU:
            raise Error(f"{kind} is not supported: {_NO_DLA}")

    def set_tactic_sources(self, tactic_sources: int) -> bool:
        self._note("set_tactic_sources")
        return True

    def get_tactic_sources(self) -> int:
        return 0

    def add_optimization_profile(self, profile: IOptimizationProfile) -> int:
        self._profiles.append(profile)
        return len(self._profiles) - 1

    @property
    def num_optimization_profiles(self) -> int:
        return len(self._profiles)

    def set_calibration_profile(self, profile: IOptimizationProfile) -> bool:
        self._calibration_profile = profile
        return True

    def get_calibration_profile(self) -> IOptimizationProfile | None:
        return self._calibration_profile

    @fails_with(None)
    def create_timing_cache(self, serialized_timing_cache: Any) -> ITimingCache:
        content = bytes(serialized_timing_cache or b"")
        if content.strip() and FORMAT.encode() not in content[:256]:
            self._logger.log(
                ILogger.WARNING, "this timing cache is TensorRT's own: it is not used, and stays as it is"
            )
            return ITimingCache(TimingCache(), self._logger, content)
        return ITimingCache(TimingCache.parse(content, "this"), self._logger)

    @fails_with(False)
    def set_timing_cache(self, cache: ITimingCache, ignore_mismatch: bool = False) -> bool:
        if not ignore_mismatch and (others := cache._timings.devices - {self._device}):
            raise Error(f"the timing cache is from {min(others)}, and this is {self._device}")
        self._timing_cache = cache
        return True

    def get_timing_cache(self) -> ITimingCache | None:
        return self._timing_cache
