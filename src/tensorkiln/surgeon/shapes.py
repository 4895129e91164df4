"""The types and shapes that an ONNX model states for its tensors."""

import logging
from collections.abc import Iterable, Mapping, Sequence

import onnx_ir
from onnx_ir.passes.common import ShapeInferencePass

from tensorkiln.errors import Error
from tensorkiln.ir.types import Array
from tensorkiln.surgeon.saving import load_weights

Sizes = Sequence[int | str | None]

# It logs a traceback for a model that it cannot infer, which is no news to a user who is mending one.
logging.getLogger(ShapeInferencePass.__module__).setLevel(logging.ERROR)


def describe(
    value: onnx_ir.Value, dtype: onnx_ir.DataType | None, shape: Sizes | onnx_ir.Shape | None
) -> None:
    if dtype is not None:
        value.type = onnx_ir.TensorType(dtype)
    if shape is not None:
        value.shape = onnx_ir.Shape(shape)


def are_known(values: Iterable[onnx_ir.Value]) -> bool:
    return all(
        x.type is not None and (x.shape is not None or not isinstance(x.type, onnx_ir.TensorType))
        for x in values
    )


def infer(model: onnx_ir.Model) -> None:
    load_weights(model)
    infer_from_loaded(model)


def infer_from_loaded(model: onnx_ir.Model) -> None:
    """External data stays in its file, so shapes that depend on it may stay unknown."""
    ShapeInferencePass(check_type=False, strict_mode=False)(model)


def forget(model: onnx_ir.Model) -> None:
    """For after an edit that may have changed them. Outputs keep their ranks."""
    for graph in model.graphs():
        for value in (value for node in graph for value in node.outputs):
            keeps_rank = value.is_graph_output() and value.shape is not None
            value.shape = (
                onnx_ir.Shape([None] * len(value.shape)) if keeps_rank and value.shape is not None else None
            )


def override(model: onnx_ir.Model, shapes: Mapping[str, Sizes]) -> None:
    for value in model.graph.inputs:
        if (shape := shapes.get(value.name or "")) is not None:
            if value.shape is not None and len(value.shape) != len(shape):
                raise Error(
                    f"input '{value.name}' has {len(value.shape)} axes, and the new shape has {len(shape)}"
                )
            describe(value, None, shape)
    forget(model)


def impose(model: onnx_ir.Model, tensors: Mapping[str, Array]) -> None:
    """From what the tensors were in one run."""
    for value in (*model.graph.inputs, *(value for node in model.graph for value in node.outputs)):
        if (array := tensors.get(value.name or "")) is not None:
            describe(value, value.dtype or onnx_ir.DataType.from_numpy(array.dtype), array.shape)
