"""Getting arrays of every type into ONNX Runtime and out of it."""

import ctypes
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tensorkiln.ir.narrow import NARROW
from tensorkiln.ir.types import Array

#: Outputs that are no tensors are left out.
Runner = Callable[[Mapping[str, Array]], dict[str, Array]]


def import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def _bytes_of(value: Any) -> Any:
    return (ctypes.c_char * value.tensor_size_in_bytes()).from_address(value.data_ptr())


def runner_for(session: Any) -> Runner:
    """ONNX Runtime cannot convert NumPy's narrow types, but holds their bytes as ONNX's files do."""
    from onnx import TensorProto, helper, numpy_helper  # Slow to import.

    kinds = {k for k in helper.get_all_tensor_dtypes() if helper.tensor_dtype_to_np_dtype(k) in NARROW}
    outputs, values = session.get_outputs(), import_onnxruntime().OrtValue

    def wrapped(x: Array) -> Any:
        if x.dtype not in NARROW:
            return values.ortvalue_from_numpy(np.asarray(x, order="C"))
        packed = numpy_helper.from_array(x)
        value = values.ortvalue_from_shape_and_type(x.shape, packed.data_type)
        _bytes_of(value)[:] = packed.raw_data
        return value

    def unwrapped(y: Any) -> Array:
        if y.element_type() not in kinds:
            return np.asarray(y.numpy())
        packed = _bytes_of(y).raw
        return numpy_helper.to_array(TensorProto(data_type=y.element_type(), dims=y.shape(), raw_data=packed))

    def by_bytes(feeds: Mapping[str, Array]) -> dict[str, Array]:
        found = session.run_with_ort_values(None, {name: wrapped(x) for name, x in feeds.items()})
        return {each.name: unwrapped(y) for each, y in zip(outputs, found) if y.has_value() and y.is_tensor()}

    def by_arrays(feeds: Mapping[str, Array]) -> dict[str, Array]:
        found = session.run(None, feeds)
        return {each.name: y for each, y in zip(outputs, found) if not isinstance(y, list | None)}

    # The way through its own values is slower, which would show in its latency.
    narrow = {f"tensor({TensorProto.DataType.Name(kind).lower()})" for kind in kinds}
    return by_bytes if any(each.type in narrow for each in (*session.get_inputs(), *outputs)) else by_arrays
