"""Edits of an ONNX model's structure: its outputs, a part of it, and one new node."""

import difflib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnx_ir
from onnx_ir.passes import common

from tensorkiln.errors import Error
from tensorkiln.frontend.source import true_inputs
from tensorkiln.surgeon import shapes

#: For an operator that ONNX does not define. TensorRT finds its plugins in any domain.
_PLUGIN_DOMAIN = "TRT"


def _values(model: onnx_ir.Model, names: Sequence[str]) -> list[onnx_ir.Value]:
    graph = model.graph
    every = (
        *graph.inputs,
        *graph.initializers.values(),
        *(value for node in graph for value in node.outputs),
    )
    known = {value.name: value for value in every if value.name}
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, list(known), n=1)
            raise Error(
                f"the model has no tensor named '{name}'" + "".join(f"\nDid you mean '{x}'?" for x in close)
            )
    return [known[name] for name in names]


def _once_each(names: Sequence[str]) -> Sequence[str]:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise Error(f"'{repeated[0]}' is named twice")
    return names


def drop_weights_from_inputs(model: onnx_ir.Model) -> None:
    """Old models list them there, which keeps unused ones alive. IR version 4 is the first that need not."""
    kept = true_inputs(model.graph)
    model.graph.inputs.clear()
    model.graph.inputs.extend(kept)
    model.ir_version = max(model.ir_version, 4)


def clean(model: onnx_ir.Model) -> None:
    drop_weights_from_inputs(model)
    for each in (common.RemoveUnusedNodesPass(), common.RemoveUnusedFunctionsPass(), common.NameFixPass()):
        each(model)


def set_outputs(model: onnx_ir.Model, names: Sequence[str]) -> None:
    if not names:
        raise Error("that leaves the model with no outputs")
    outputs = _values(model, names)
    model.graph.outputs.clear()
    model.graph.outputs.extend(outputs)


def extract(
    model: onnx_ir.Model,
    inputs: Sequence[tuple[str, shapes.Sizes | None, onnx_ir.DataType | None]],
    outputs: Sequence[tuple[str, onnx_ir.DataType | None]],
) -> onnx_ir.Model:
    """Changes the model. A side that is empty keeps the model's own, and a None what the model says."""
    graph = model.graph
    if outputs:
        set_outputs(model, _once_each([name for name, _ in outputs]))
    for value, (_, dtype) in zip(graph.outputs, outputs):
        shapes.describe(value, dtype, None)
    drop_weights_from_inputs(model)
    own, cuts = list(graph.inputs), []
    for value, (name, shape, dtype) in zip(
        _values(model, _once_each([name for name, _, _ in inputs])), inputs
    ):
        cuts.append(new := onnx_ir.Value(name=name, type=value.type, shape=value.shape))
        shapes.describe(new, dtype, shape)
        value.replace_all_uses_with(new, replace_graph_outputs=True)
        graph.initializers.pop(name, None)
        # Its node may stay, for the sake of another output.
        value.name = f"{name}/unused"
    graph.inputs.clear()
    graph.inputs.extend([*cuts, *own])
    common.RemoveUnusedNodesPass()(model)
    needed = [value for value in own if value.uses() or value.is_graph_output()]
    if inputs and needed:
        raise Error(
            f"those outputs also depend on the input '{needed[0].name}'\nAdd it to the inputs, or cut after it."
        )
    graph.inputs.clear()
    graph.inputs.extend(cuts or needed)
    if any(shape is not None for _, shape, _ in inputs):
        shapes.forget(model)
    clean(model)
    return model


def insert(
    model: onnx_ir.Model,
    operator: str,
    inputs: Sequence[str],
    outputs: Sequence[str],
    name: str | None,
    attributes: Mapping[str, Any],
) -> None:
    """The node takes over the `outputs`, and what made only those is removed."""
    graph, (domain, _, op_type) = model.graph, operator.replace("::", ".").rpartition(".")
    if not domain and not onnx.defs.has(op_type):
        domain = _PLUGIN_DOMAIN
    version = model.opset_imports.setdefault(domain, 1)
    taken, replaced = _values(model, inputs), _values(model, _once_each(outputs))
    try:
        node = onnx_ir.node(
            op_type,
            taken,
            _typed(op_type, version, domain, attributes),
            domain=domain,
            num_outputs=len(outputs),
            name=name,
        )
    except (TypeError, ValueError) as error:
        raise Error(f"an attribute of the new node is not valid: {error}") from error
    for old, new in zip(replaced, node.outputs):
        label = old.name
        if old.producer() is None and old not in taken:
            raise Error(f"'{label}' is an input or a weight of the model, so no node can make it")
        new.type, new.shape = old.type, old.shape
        for user, place in old.uses():
            if user is not node:
                user.replace_input_with(place, new)
        for place, value in enumerate(graph.outputs):
            if value is old:
                graph.outputs[place] = new
        # The model's own inputs and outputs keep their names.
        keeps_name = old in taken and not (new.is_graph_output() and old.producer())
        old.name, new.name = (
            (label, f"{label}/{op_type}") if keeps_name else (f"{label}/before_{op_type}", label)
        )
    graph.append(node)
    try:
        graph.sort()
    except ValueError as error:
        raise Error("the new node's inputs depend on its outputs, so the model would have a cycle") from error
    if onnx.defs.has(op_type, version, domain):
        shapes.forget(model)
        shapes.infer(model)
    clean(model)


def _typed(op_type: str, version: int, domain: str, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """A whole number serves where the operator wants a float."""
    known = (
        onnx.defs.get_schema(op_type, version, domain).attributes
        if onnx.defs.has(op_type, version, domain)
        else {}
    )
    kinds = {name: str(schema.type) for name, schema in known.items()}

    def typed(name: str, value: Any) -> Any:
        items = value if isinstance(value, list) else [value]
        is_real = "FLOAT" in kinds.get(name, "")
        items = list(map(float, items)) if is_real or any(isinstance(x, float) for x in items) else items
        return items if isinstance(value, list) else items[0]

    return {name: typed(name, value) for name, value in attributes.items()}
