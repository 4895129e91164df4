"""Element types. They are NumPy's own, and `narrow` has those of ml_dtypes."""

import importlib
from typing import Any

import numpy as np
import numpy.typing as npt

DType = np.dtype[Any]
Array = npt.NDArray[Any]
Number = bool | int | float

BOOL: DType = np.dtype(np.bool_)
I8: DType = np.dtype(np.int8)
U8: DType = np.dtype(np.uint8)
I32: DType = np.dtype(np.int32)
I64: DType = np.dtype(np.int64)
F16: DType = np.dtype(np.float16)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)

#: Below the smallest, FP16 has fewer bits.
LARGEST_FP16, SMALLEST_FP16 = 65504.0, 2.0**-14
#: What a product may compute in, from the least accurate to the most.
PRECISIONS = ("fp8", "int8", "bf16", "fp16", "tf32", "fp32")
#: The reason for a precision that nothing has changed.
OWN_TYPE = "the model's own type"

_PLAIN_FLOATS = frozenset((F16, F32, F64))
_PLAIN = frozenset(
    (BOOL, *_PLAIN_FLOATS, *(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)))
)


def named(name: str) -> DType:
    """ml_dtypes is slow to import, so loading an engine does that only if it has a narrow type."""
    if name not in np.sctypeDict:
        importlib.import_module("ml_dtypes")
    return np.dtype(name)


def type_name(dtype: DType) -> str:
    """As a precision is named."""
    return {"uint8": "int8", "bfloat16": "bf16", "float8_e4m3fn": "fp8"}.get(
        dtype.name, dtype.name.replace("float", "fp")
    )


def is_float(dtype: DType) -> bool:
    """Whether it is a float that models compute in, unlike the small ones."""
    return dtype in _PLAIN_FLOATS or dtype.type.__name__ == "bfloat16"


def is_any_float(dtype: DType) -> bool:
    """The small ones too."""
    return "float" in dtype.name


def is_signed(dtype: DType) -> bool:
    return dtype.kind == "i"


def is_plain(dtype: DType) -> bool:
    """Whether kernels have this type. The others reach them as unsigned integers that hold their bits."""
    return dtype in _PLAIN


def for_npy(x: Array) -> Array:
    """An .npy file has no name for bfloat16 and its kin, so it holds their bytes."""
    return x.view(f"V{x.itemsize}") if x.dtype.type.__module__ == "ml_dtypes" else x


def from_npy(x: Array, wanted: DType) -> Array:
    """Bytes without a type are taken to be of the narrow one that is wanted."""
    return x.view(wanted) if not is_plain(wanted) and x.dtype == f"V{wanted.itemsize}" else x


def conversion_advice(dtype: DType) -> str:
    return f"Convert it with .astype({'numpy' if is_plain(dtype) else 'ml_dtypes'}.{dtype})."


def limits(dtype: DType) -> tuple[Number, Number]:
    """The lowest and the highest finite value."""
    import ml_dtypes

    if is_any_float(dtype):
        return float(ml_dtypes.finfo(dtype).min), float(ml_dtypes.finfo(dtype).max)
    return (
        (False, True) if dtype == BOOL else (int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max))
    )


def identity_of(reduction: str, dtype: DType) -> Number:
    """The result of a reduction over nothing."""
    if reduction in ("sum", "dot", "prod"):
        return int(reduction == "prod")
    return ((-np.inf, np.inf) if is_float(dtype) else limits(dtype))[reduction == "min"]


def as_number(value: Number, dtype: DType) -> Number:
    """`value` rounded to `dtype`, as a Python number."""
    with np.errstate(all="ignore"):
        number: Number = np.array(value).astype(dtype).item()
    return number
