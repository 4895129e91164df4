"""Between Arrow's columns and an array for each row."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tensorkiln.errors import Error
from tensorkiln.ir.types import Array


def _is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def holds_numbers(kind: Any) -> bool:
    """Of extension types only Arrow's own tensor counts: reading others may run their code."""
    while _is_list(kind) or isinstance(kind, pa.FixedShapeTensorType):
        kind = kind.value_type if _is_list(kind) else kind.storage_type
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def rows_of(column: Any, name: str) -> Sequence[Array | Error]:
    """A column whose rows differ, or that has a flaw, is taken apart."""
    try:
        return list(_dense(column, name))
    except Error as error:
        if len(column) == 1:
            return [error]
    if (
        _is_list(column.type)
        and not column.null_count
        and not isinstance(column.flatten(), pa.ExtensionArray)
    ):
        values = column.flatten()
        if not _is_list(values.type) and not values.null_count:
            ends = np.cumsum(column.value_lengths().to_numpy())
            return np.split(values.to_numpy(zero_copy_only=False), ends[:-1])
    return [rows_of(column.slice(number, 1), name)[0] for number in range(len(column))]


def _dense(column: Any, name: str) -> Array:
    if column.null_count:
        raise Error(f"input '{name}' holds a null")
    if isinstance(column.type, pa.FixedShapeTensorType):
        flat = _dense(column.storage, name).reshape(len(column), *column.type.shape)
        return flat.transpose(0, *(axis + 1 for axis in column.type.permutation or range(flat.ndim - 1)))
    if not _is_list(column.type):
        return np.asarray(column.to_numpy(zero_copy_only=False))
    lengths = column.value_lengths().to_numpy()
    if (lengths != lengths[:1]).any():
        raise Error(f"input '{name}' is not rectangular")
    inner = _dense(column.flatten(), name)
    return inner.reshape(len(column), lengths[0] if len(lengths) else 0, *inner.shape[1:])


def column_of(arrays: Sequence[Array]) -> Any:
    """Nested lists, one level for each axis. The arrays have one rank, and may differ in shape."""
    column, shapes = pa.array(np.concatenate(arrays, None)), np.array([x.shape for x in arrays], np.int64)
    for axis in reversed(range(arrays[0].ndim)):
        lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(1))
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        column = pa.LargeListArray.from_arrays(
            offsets, column, pa.large_list(pa.field("item", column.type, False))
        )
    return column
