"""Element types. They are NumPy's own."""

from typing import Any

import numpy as np
import numpy.typing as npt

DType = np.dtype[Any]
Array = npt.NDArray[Any]
Number = bool | int | float

BOOL: DType = np.dtype(np.bool_)
I8: DType = np.dtype(np.int8)
I32: DType = np.dtype(np.int32)
I64: DType = np.dtype(np.int64)
F16: DType = np.dtype(np.float16)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)

INTEGERS: tuple[DType, ...] = tuple(
    np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)
)
FLOATS = (F16, F32, F64)
SUPPORTED = (BOOL, *INTEGERS, *FLOATS)


def is_float(dtype: DType) -> bool:
    return dtype in FLOATS


def is_signed(dtype: DType) -> bool:
    return dtype.kind == "i"


def identity_of(reduction: str, dtype: DType) -> Number:
    """The result of a reduction over nothing."""
    if reduction in ("sum", "dot", "prod"):
        return int(reduction == "prod")
    if dtype == BOOL:
        return reduction == "min"
    if is_float(dtype):
        return np.inf if reduction == "min" else -np.inf
    return int(np.iinfo(dtype).max if reduction == "min" else np.iinfo(dtype).min)


def as_number(value: Number, dtype: DType) -> Number:
    """`value` rounded to `dtype`, as a Python number."""
    with np.errstate(all="ignore"):
        number: Number = np.array(value).astype(dtype).item()
    return number
