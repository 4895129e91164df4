"""TensorRT's Python API for the ONNX flow: `import tensorkiln.trt as trt`. docs/tensorrt-api.md has the differences."""

from tensorkiln.trt.basics import Dims, IHostMemory, Weights, nptype, volume
from tensorkiln.trt.builder import Builder
from tensorkiln.trt.calibrators import (
    IInt8Calibrator,
    IInt8EntropyCalibrator,
    IInt8EntropyCalibrator2,
    IInt8LegacyCalibrator,
    IInt8MinMaxCalibrator,
)
from tensorkiln.trt.context import IExecutionContext, IOutputAllocator, IProfiler, Profiler
from tensorkiln.trt.engine import EngineInspector, ICudaEngine, Runtime
from tensorkiln.trt.enums import (
    BuilderFlag,
    CalibrationAlgoType,
    DataType,
    DeviceType,
    ErrorCode,
    LayerInformationFormat,
    LayerType,
    MemoryPoolType,
    NetworkDefinitionCreationFlag,
    OnnxParserFlag,
    ProfilingVerbosity,
    TacticSource,
    TensorFormat,
    TensorIOMode,
    TensorLocation,
    WeightsRole,
)
from tensorkiln.trt.logger import ILogger, Logger
from tensorkiln.trt.network import ILayer, INetworkDefinition, ITensor
from tensorkiln.trt.parser import OnnxParser, ParserError
from tensorkiln.trt.refitter import OnnxParserRefitter, Refitter
from tensorkiln.trt.settings import IBuilderConfig, IOptimizationProfile, ITimingCache

__all__ = [
    "Builder",
    "BuilderFlag",
    "CalibrationAlgoType",
    "DataType",
    "DeviceType",
    "Dims",
    "EngineInspector",
    "ErrorCode",
    "IBuilderConfig",
    "ICudaEngine",
    "IExecutionContext",
    "IHostMemory",
    "IInt8Calibrator",
    "IInt8EntropyCalibrator",
    "IInt8EntropyCalibrator2",
    "IInt8LegacyCalibrator",
    "IInt8MinMaxCalibrator",
    "ILayer",
    "ILogger",
    "INetworkDefinition",
    "IOptimizationProfile",
    "IOutputAllocator",
    "IProfiler",
    "ITensor",
    "ITimingCache",
    "LayerInformationFormat",
    "LayerType",
    "Logger",
    "MemoryPoolType",
    "NetworkDefinitionCreationFlag",
    "OnnxParser",
    "OnnxParserFlag",
    "OnnxParserRefitter",
    "ParserError",
    "Profiler",
    "ProfilingVerbosity",
    "Refitter",
    "Runtime",
    "TacticSource",
    "TensorFormat",
    "TensorIOMode",
    "TensorLocation",
    "Weights",
    "WeightsRole",
    "nptype",
    "volume",
]

#: The release of TensorRT whose API this is, for scripts that branch on it. The calls of 8.x work too.
__version__ = "10.16.0"


def init_libnvinfer_plugins(logger: ILogger | None, namespace: str) -> object:
    """The plugins that we have, for NMS, are always there."""
    return True


Dims2 = Dims3 = Dims4 = DimsHW = Dims
float32, float16, bfloat16, fp8 = DataType.FLOAT, DataType.HALF, DataType.BF16, DataType.FP8
int8, uint8, int32, int64, bool = DataType.INT8, DataType.UINT8, DataType.INT32, DataType.INT64, DataType.BOOL
