"""Arrays in a GPU's memory, taken from and given to other libraries through DLPack."""

from __future__ import annotations

import contextlib
import ctypes
import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from tensorkiln.errors import Error
from tensorkiln.ir import types
from tensorkiln.ir.types import Array, DType

CUDA, _CUDA_MANAGED = 2, 13
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 6: "bool"}
#: How DLPack names CUDA's legacy default stream.
LEGACY_STREAM = 1


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _opened(capsule: Any) -> _Tensor:
    return _Tensor.from_address(_pointer_in(capsule, b"dltensor"))


def _bits_at(address: int, shape: tuple[int, ...], dtype: DType, owner: object) -> Array:
    """It touches no memory, and keeps the owner alive."""
    interface = {
        "data": (address or 1, False),
        "shape": shape,
        "typestr": f"<u{dtype.itemsize}",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


@dataclass(eq=False)
class DeviceArray:
    """Contiguous elements on the GPU, which `owner` keeps alive. Its contents are complete, on every stream.

    `torch.from_dlpack` and its like take it with no copy, and `numpy.asarray` copies it to the host.
    """

    address: int
    shape: tuple[int, ...]
    dtype: DType
    owner: Any

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, dtype: DType) -> DeviceArray:
        return DeviceArray(self.address, self.shape, dtype, self.owner)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        from tensorkiln.runtime import device

        device.copy(array := np.empty(self.shape, self.dtype), self)
        return array

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, 0

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        """NumPy makes the capsule, as if for host memory, and so looks after the references too."""
        name = self.dtype.name.rstrip("0123456789")
        if (
            options.get("copy")
            or options.get("dl_device") not in (None, (CUDA, 0))
            or name not in _KINDS.values()
        ):
            raise BufferError("a DeviceArray is exported only in place, and only in a type that DLPack has")
        if hasattr(self.owner, "is_shared"):
            self.owner.is_shared |= stream not in (None, LEGACY_STREAM)
        tensor = _opened(capsule := _bits_at(self.address, self.shape, self.dtype, self).__dlpack__())
        tensor.data, tensor.device_type = self.address, CUDA
        tensor.code = next(code for code, kind in _KINDS.items() if kind == name)
        return capsule


Tensor = Array | DeviceArray


def is_on_a_device(array: object) -> bool:
    where = getattr(array, "__dlpack_device__", None)
    return where is not None and where()[0] in (CUDA, _CUDA_MANAGED)


def borrowed(array: Any, label: str, stream: int | None = None) -> Tensor:
    """The same memory. What its library has yet to write there is ordered before later work on `stream`."""
    try:
        if isinstance(array, np.ndarray | DeviceArray):
            return array
        if not hasattr(array, "__dlpack_device__"):
            return np.asarray(array)
        if not (on_device := is_on_a_device(array)):
            with contextlib.suppress(RuntimeError):  # NumPy has no bfloat16.
                return np.from_dlpack(array)
        capsule = array.__dlpack__(stream=stream or LEGACY_STREAM) if on_device else array.__dlpack__()
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise Error(f"{label} is not an array that can be used: {error}") from error
    tensor = _opened(capsule)
    if tensor.code not in _KINDS or tensor.lanes != 1:
        raise Error(f"{label} has a type that is not supported")
    dtype = types.named("bool" if tensor.code == 6 else f"{_KINDS[tensor.code]}{tensor.bits}")
    shape, address = tuple(tensor.shape[: tensor.ndim]), tensor.data + tensor.byte_offset
    if tensor.strides and 0 not in shape:
        dense = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        if any(
            size > 1 and have != want for size, have, want in zip(shape, tensor.strides[: tensor.ndim], dense)
        ):
            raise Error(f"{label} is not contiguous\nMake it so first, as with PyTorch's .contiguous().")
    if not on_device:
        return _bits_at(address, shape, dtype, capsule).view(dtype)
    if tensor.device_id:
        raise Error(
            f"{label} is on GPU {tensor.device_id}, and engines run on GPU 0\nChoose that GPU with CUDA_VISIBLE_DEVICES."
        )
    return DeviceArray(address, shape, dtype, capsule)
