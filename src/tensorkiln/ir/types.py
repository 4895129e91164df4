"""Element types. They are NumPy's own, with ml_dtypes for the narrow ones."""

from typing import Any

import ml_dtypes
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
BF16: DType = np.dtype(ml_dtypes.bfloat16)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)


def _named(names: str) -> tuple[DType, ...]:
    return tuple(np.dtype(name) for name in names.split())


INTEGERS = _named("int8 int16 int32 int64 uint8 uint16 uint32 uint64")
FLOATS = (F16, BF16, F32, F64)
#: These are only moved and cast, never computed in. In memory each element has a byte to itself.
SMALL_INTEGERS = _named("int4 uint4 int2 uint2")
SMALL_FLOATS = _named(
    "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float6_e2m3fn float6_e3m2fn float4_e2m1fn"
)
SUPPORTED = (BOOL, *INTEGERS, *FLOATS, *SMALL_INTEGERS, *SMALL_FLOATS)

_PLAIN = frozenset((BOOL, *INTEGERS, F16, F32, F64))
_FLOATS = frozenset(FLOATS)


def is_float(dtype: DType) -> bool:
    return dtype in _FLOATS


def is_signed(dtype: DType) -> bool:
    return dtype.kind == "i"


def is_plain(dtype: DType) -> bool:
    """Whether kernels have this type. The others reach them as unsigned integers that hold their bits."""
    return dtype in _PLAIN


def limits(dtype: DType) -> tuple[Number, Number]:
    """The lowest and the highest finite value."""
    if dtype in (*FLOATS, *SMALL_FLOATS):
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
