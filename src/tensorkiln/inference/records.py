"""From the arrays of one record to inputs that the engine takes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.errors import Error
from tensorkiln.ir import dims, types
from tensorkiln.ir.signature import TensorSpec
from tensorkiln.ir.types import Array

#: Arrays by input name, or why they could not be read.
Record = Mapping[str, Any] | Error
#: Arrays by output name, or why there are none.
Result = dict[str, Array] | Error


def arrays_of(record: Mapping[str, Any], specs: Sequence[TensorSpec]) -> list[Array]:
    """In the model's order and types. Whatever else the record holds is left out."""
    if missing := [str(spec) for spec in specs if spec.name not in record]:
        raise Error(f"missing input: {', '.join(missing)}")
    return [_converted(record[spec.name], spec) for spec in specs]


def _converted(given: Any, spec: TensorSpec) -> Array:
    """Tables and JSON hold 64-bit numbers, whatever the model takes. Only rounding a float may change one."""
    try:
        array = types.from_npy(np.asarray(given), spec.dtype)
        if array.dtype == object and array.ndim:
            array = np.array(array.tolist())  # Ray holds nested lists as arrays of arrays.
    except ValueError as error:
        raise Error(f"input '{spec.name}' is not rectangular") from error
    if array.dtype == spec.dtype:
        return array
    is_float = types.is_any_float(spec.dtype)
    if array.dtype.kind not in ("f" if is_float else "biu") and (array.size or array.dtype.kind != "f"):
        raise Error(f"input '{spec.name}' has type {array.dtype}, but the model takes {spec.dtype}")
    with np.errstate(all="ignore"):
        converted = array.astype(spec.dtype)
    changed = np.isfinite(array) != np.isfinite(converted) if is_float else array != converted
    if changed.any():
        raise Error(f"input '{spec.name}' holds {array[changed].flat[0]}, which does not fit {spec.dtype}")
    return converted


def lacks_first_axis(arrays: Sequence[Array], specs: Sequence[TensorSpec]) -> bool:
    """Whether every input that has axes is given without its first."""
    missing = {len(spec.shape) - x.ndim for x, spec in zip(arrays, specs) if spec.shape or x.ndim}
    return missing == {1}


def with_first_axis(array: Array, spec: TensorSpec) -> Array:
    """A [sequence, feature] record must not be taken for the batch of a [sequence, batch, feature] input."""
    if not spec.shape:
        return array
    if spec.shape[0] != 1 and "batch" not in str(spec.shape[0]).lower():
        limits = list(map(dims.bounds, spec.shape))
        for other in {np.expand_dims(array, axis).shape for axis in range(len(limits))} - {(1, *array.shape)}:
            if all(low <= size <= high for size, (low, high) in zip(other, limits)):
                raise Error(
                    f"the record lacks an axis of input {spec}, and it is not clear which\nGive it every axis."
                )
    return array[None]


def storable(array: Array) -> Array:
    """Files and JSON have no bfloat16 or smaller types. float32 holds all of their values."""
    return array if types.is_plain(array.dtype) else array.astype(np.float32)
