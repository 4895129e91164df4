"""TensorRT's enumerations. Scripts shift by their numbers, so those of the flags count from zero."""

from enum import Enum, IntEnum

import numpy as np

from tensorkiln.errors import Error
from tensorkiln.ir import types
from tensorkiln.ir.types import DType


class _Numbered(IntEnum):
    __str__ = Enum.__str__

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)


class DataType(_Numbered):
    FLOAT, HALF, INT8, INT32, BOOL, UINT8, FP8, BF16, INT64 = range(9)

    @property
    def dtype(self) -> DType:
        return types.named(_NUMPY_NAMES[self])

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @classmethod
    def of(cls, dtype: DType) -> "DataType":
        if np.dtype(dtype).name not in _NUMPY_NAMES:
            raise Error(
                f"TensorRT's API has no name for {dtype}\nCast the tensor in the model, or use tensorkiln.build."
            )
        return cls(_NUMPY_NAMES.index(np.dtype(dtype).name))


_NUMPY_NAMES = ("float32", "float16", "int8", "int32", "bool", "uint8", "float8_e4m3fn", "bfloat16", "int64")


class BuilderFlag(_Numbered):
    FP16, INT8, DEBUG, GPU_FALLBACK, REFIT, DISABLE_TIMING_CACHE, TF32, SPARSE_WEIGHTS, SAFETY_SCOPE = range(
        9
    )
    OBEY_PRECISION_CONSTRAINTS, PREFER_PRECISION_CONSTRAINTS, DIRECT_IO, REJECT_EMPTY_ALGORITHMS = range(
        9, 13
    )
    VERSION_COMPATIBLE, EXCLUDE_LEAN_RUNTIME, FP8, ERROR_ON_TIMING_CACHE_MISS, BF16 = range(13, 18)
    DISABLE_COMPILATION_CACHE, STRIP_PLAN, REFIT_IDENTICAL, WEIGHT_STREAMING, INT4, STRICT_TYPES = range(
        18, 24
    )


class NetworkDefinitionCreationFlag(_Numbered):
    EXPLICIT_BATCH, STRONGLY_TYPED, EXPLICIT_PRECISION = range(3)


class OnnxParserFlag(_Numbered):
    NATIVE_INSTANCENORM = 0


class MemoryPoolType(_Numbered):
    WORKSPACE, DLA_MANAGED_SRAM, DLA_LOCAL_DRAM, DLA_GLOBAL_DRAM, TACTIC_DRAM, TACTIC_SHARED_MEMORY = range(6)


class TacticSource(_Numbered):
    CUBLAS, CUBLAS_LT, CUDNN, EDGE_MASK_CONVOLUTIONS, JIT_CONVOLUTIONS = range(5)


class DeviceType(_Numbered):
    GPU, DLA = range(2)


class ProfilingVerbosity(_Numbered):
    LAYER_NAMES_ONLY, NONE, DETAILED = range(3)


class LayerInformationFormat(_Numbered):
    ONELINE, JSON = range(2)


class TensorIOMode(_Numbered):
    NONE, INPUT, OUTPUT = range(3)


class TensorLocation(_Numbered):
    DEVICE, HOST = range(2)


class TensorFormat(_Numbered):
    LINEAR = 0


class WeightsRole(_Numbered):
    KERNEL, BIAS, SHIFT, SCALE, CONSTANT, ANY = range(6)


class CalibrationAlgoType(_Numbered):
    LEGACY_CALIBRATION, ENTROPY_CALIBRATION, ENTROPY_CALIBRATION_2, MINMAX_CALIBRATION = range(4)


class ErrorCode(_Numbered):
    SUCCESS, INTERNAL_ERROR, MEM_ALLOC_FAILED, MODEL_DESERIALIZE_FAILED, INVALID_VALUE = range(5)
    INVALID_GRAPH, INVALID_NODE, UNSUPPORTED_GRAPH, UNSUPPORTED_NODE = range(5, 9)
    REFIT_FAILED = 14


class LayerType(Enum):
    """Each with the ONNX operators that are of its kind. Any other is a PLUGIN_V2."""

    CONVOLUTION = "Conv"
    DECONVOLUTION = "ConvTranspose"
    MATRIX_MULTIPLY = "MatMul Gemm"
    EINSUM = "Einsum"
    ACTIVATION = "Relu LeakyRelu Sigmoid Tanh Elu Selu Softsign Softplus Clip HardSigmoid HardSwish Gelu Mish"
    PARAMETRIC_RELU = "PRelu"
    POOLING = "MaxPool AveragePool LpPool"
    LRN = "LRN"
    SCALE = "BatchNormalization"
    NORMALIZATION = "LayerNormalization InstanceNormalization GroupNormalization RMSNormalization"
    SOFTMAX = "Softmax LogSoftmax"
    CONCATENATION = "Concat"
    ELEMENTWISE = (
        "Add Sub Mul Div Pow Min Max Sum Mean Mod And Or Xor Equal Less Greater LessOrEqual GreaterOrEqual"
    )
    UNARY = "Exp Log Sqrt Reciprocal Abs Neg Sin Cos Tan Erf Ceil Floor Round Sign Not IsNaN IsInf"
    PADDING = "Pad"
    SHUFFLE = "Reshape Transpose Flatten Squeeze Unsqueeze DepthToSpace SpaceToDepth"
    REDUCE = "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL2 GlobalAveragePool GlobalMaxPool"
    TOPK = "TopK ArgMax ArgMin"
    GATHER = "Gather GatherND GatherElements"
    SCATTER = "ScatterND ScatterElements"
    CONSTANT = "Constant"
    IDENTITY = "Identity Dropout"
    CAST = "Cast CastLike"
    SLICE = "Slice Split Expand Tile"
    SHAPE = "Shape Size"
    RESIZE = "Resize Upsample"
    SELECT = "Where"
    FILL = "ConstantOfShape Range"
    QUANTIZE = "QuantizeLinear"
    DEQUANTIZE = "DequantizeLinear"
    CONDITIONAL_OUTPUT = "If"
    LOOP_OUTPUT = "Loop Scan RNN LSTM GRU"
    NMS = "NonMaxSuppression"
    NON_ZERO = "NonZero"
    GRID_SAMPLE = "GridSample"
    FULLY_CONNECTED = "-"
    PLUGIN_V2 = ""

    @classmethod
    def of(cls, op_type: str) -> "LayerType":
        return next((kind for kind in cls if op_type in kind.value.split()), cls.PLUGIN_V2)
