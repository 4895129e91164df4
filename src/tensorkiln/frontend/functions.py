"""Finding what an operator means: a lowering, a function of the model, or the body that ONNX defines for it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir

from tensorkiln.frontend import (  # noqa: F401
    control,
    detection,
    einsum,
    elementwise,
    generators,
    indexing,
    linear,
    microsoft,
    norms,
    pooling,
    qlinear,
    quantization,
    recurrent,
    reductions,
    resizing,
    sampling,
    sequences,
    shapes,
    signals,
    windows,
)
from tensorkiln.frontend.context import Unsupported
from tensorkiln.frontend.scopes import Held, Listed, Operand
from tensorkiln.ir.graph import Value

#: An `onnx.defs.OpSchema`, whose type stubs leave out its function bodies.
Schema = Any

_REFUSED_DOMAINS = {"ai.onnx.ml": "classical machine learning", "ai.onnx.preview.training": "training"}
_TEXT = (
    "ImageDecoder",
    "RegexFullMatch",
    "StringConcat",
    "StringNormalizer",
    "StringSplit",
    "TfIdfVectorizer",
)


def _canonical(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def domain_of(node: onnx_ir.Node) -> str:
    return _canonical(node.domain)


def opsets_of(owner: onnx_ir.Model | onnx_ir.Function) -> dict[str, int]:
    return {_canonical(domain): version for domain, version in owner.opset_imports.items()}


def full_name(node: onnx_ir.Node) -> str:
    return f"{domain_of(node)}.{node.op_type}".lstrip(".")


def refusal(name: str) -> str | None:
    """The kind of work that an operator is for, if that is one which we leave to others."""
    return "text and files" if name in _TEXT else _REFUSED_DOMAINS.get(name.rpartition(".")[0])


def check_attributes(names: Iterable[str], is_known: Callable[[str], bool]) -> None:
    for name in names:
        if not is_known(name):
            raise Unsupported(f"the attribute '{name}' is not supported")


def schema_with_body(domain: str, op_type: str, opset: int) -> Schema | None:
    try:
        schema: Schema = onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None
    return schema if schema.has_function or schema.has_context_dependent_function else None


def standard_body(
    schema: Schema,
    node: onnx_ir.Node,
    opset: int,
    operands: Sequence[Operand],
    given: Mapping[str, onnx_ir.Attr],
) -> tuple[onnx_ir.Function, dict[str, onnx_ir.Attr]]:
    """The operator's definition for these operands, and its attributes with their defaults."""
    check_attributes(given, lambda name: name in schema.attributes)
    defaults = (a.default_value for a in schema.attributes.values() if a.default_value.type)
    attributes = {a.name: onnx_ir.serde.deserialize_attribute(a) for a in defaults} | dict(given)
    if schema.has_context_dependent_function:
        inputs, outputs = (
            [tensor.name or "" if tensor else "" for tensor in side] for side in (node.inputs, node.outputs)
        )
        proto = onnx.helper.make_node(node.op_type, inputs, outputs, domain=schema.domain)
        for name, attribute in given.items():
            proto.attribute.append(onnx_ir.serde.serialize_attribute(attribute))
            proto.attribute[-1].name = name
        version = _newest(schema.context_dependent_function_opset_versions, opset)
        types = [_type_of(operand).SerializeToString() for operand in operands]
        body = schema.get_context_dependent_function_with_opset_version(
            version, proto.SerializeToString(), types
        )
    else:
        body = schema.get_function_with_opset_version(_newest(schema.function_opset_versions, opset))
    if not body:
        raise Unsupported("ONNX does not define it for these types and attributes")
    function = onnx.FunctionProto.FromString(body)
    # A body leaves out the optional outputs that were not asked for.
    absent = set(function.output).difference(*(step.output for step in function.node))
    function.node.extend(onnx.helper.make_node("Optional", [], [name]) for name in sorted(absent))
    return onnx_ir.serde.deserialize_function(function), attributes


def _newest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _type_of(operand: Operand) -> onnx.TypeProto:
    if operand is None:
        return onnx.TypeProto()
    dtype = operand.form.dtype if isinstance(operand, Held) else operand.dtype
    shape = (
        [size if isinstance(size, int) else None for size in operand.shape]
        if isinstance(operand, Value)
        else None
    )
    tensor = onnx.helper.make_tensor_type_proto(onnx_ir.DataType.from_numpy(dtype), shape)
    return onnx.helper.make_sequence_type_proto(tensor) if isinstance(operand, Listed | Held) else tensor
