"""A script's buffers, which are addresses: on the GPU for a CUDA engine, and on the host for a CPU one."""

import ctypes
import math
import operator
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from tensorkiln.errors import Error
from tensorkiln.ir.types import I32, Array, DType
from tensorkiln.runtime import exchange, gpu
from tensorkiln.runtime.dlpack import DeviceArray, Tensor


def family() -> str:
    """Where this script's buffers are."""
    return os.environ.get("TENSORKILN_TARGET") or ("cuda" if gpu.is_present() else "cpu")


def address_in(given: Any) -> int:
    """PyCUDA's allocations and cuda-bindings' pointers turn into ints."""
    try:
        if isinstance(given, np.ndarray):
            raise TypeError
        return 0 if given is None else operator.index(int(given))
    except (TypeError, ValueError) as error:
        raise Error(
            f"an address must be an int, not {type(given).__name__}\nFor an array, pass array.ctypes.data."
        ) from error


def view(name: str, address: int, shape: tuple[int, ...], dtype: DType, on_gpu: bool) -> Tensor:
    nbytes = math.prod(shape) * dtype.itemsize
    if not nbytes:
        return np.empty(shape, dtype)
    if not address:
        raise Error(f"'{name}' has no address")
    if on_gpu:
        return DeviceArray(address, shape, dtype, None)
    return np.asarray((ctypes.c_ubyte * nbytes).from_address(address)).view(dtype).reshape(shape)


def write(name: str, address: int, source: Tensor, on_gpu: bool) -> None:
    exchange.copy(view(name, address, source.shape, source.dtype, on_gpu), source)


def narrowed(name: str, wide: Array) -> Array:
    narrow = wide.astype(I32)
    if (narrow != wide).any():
        raise Error(
            f"'{name}' has {wide[narrow != wide].flat[0]}, which does not fit the int32 of the binding calls\n"
            "Use execute_async_v3, with int64 buffers."
        )
    return narrow


def hold_int32(halves: Iterable[Tensor]) -> bool:
    """Whether one cannot be small int64s. Each is read as int32, which stays inside a buffer of either type."""
    words = (np.asarray(half).reshape(-1) for half in halves)
    return any((each[1::2] != each[: each.size - each.size % 2 : 2] >> 31).any() for each in words)
