"""Small types that the whole of TensorRT's API uses."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from tensorkiln.errors import Error
from tensorkiln.ir.types import Array
from tensorkiln.trt.enums import DataType


class UnsupportedAttribute(Error, AttributeError):
    pass


class Scoped:
    """Older scripts put every object in a `with` block. Each keeps alive what it needs, so nothing ends there."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass


class Strict(Scoped):
    """Only what the class declares can be set, so that no setting is lost without a word."""

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and (
            not hasattr(type(self), name) or callable(getattr(type(self), name))
        ):
            raise UnsupportedAttribute(f"setting {type(self).__name__}.{name} is not supported")
        super().__setattr__(name, value)


class Dims(list[int]):
    """A size of -1 is not known. It equals any sequence of the same sizes."""

    def __init__(self, *sizes: Any) -> None:
        super().__init__(
            map(operator.index, sizes[0] if len(sizes) == 1 and np.iterable(sizes[0]) else sizes)
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __getitem__(self, place: Any) -> Any:
        return tuple(self)[place]

    def __repr__(self) -> str:
        return repr(tuple(self))


class IHostMemory(bytes, Scoped):
    dtype = DataType.INT8

    @property
    def nbytes(self) -> int:
        return len(self)


class Weights:
    """Weights(array), Weights(type) for none, or Weights(type, address, count)."""

    def __init__(self, source: Any = DataType.FLOAT, ptr: int = 0, count: int = 0) -> None:
        self.array: Array | None = None if isinstance(source, DataType) else np.asarray(source)
        self.dtype: DataType = source if self.array is None else DataType.of(self.array.dtype)
        self.address, self.size = int(ptr), count if self.array is None else self.array.size

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def numpy(self) -> Array:
        return np.zeros(0, self.dtype.dtype) if self.array is None else self.array.reshape(-1)


def nptype(dtype: DataType) -> type[np.generic]:
    kind: type[np.generic] = DataType(dtype).dtype.type
    return kind


def volume(shape: Iterable[int]) -> int:
    return math.prod(shape)
