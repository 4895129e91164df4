"""Constant folding from ONNX to ONNX. The numbers come from our evaluator, in the model's own types."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir
from onnx_ir.passes import common

from tensorkiln.errors import Error
from tensorkiln.frontend.importer import import_model
from tensorkiln.frontend.source import Model, read_tensor
from tensorkiln.ir import dims
from tensorkiln.ir.evaluate import evaluate_values
from tensorkiln.ir.types import I64, Array
from tensorkiln.surgeon import edits, shapes
from tensorkiln.surgeon.saving import load_weights

#: Quantised weights must stay quantised, and random numbers random.
_KEPT = ("Quantize", "Dequantize", "DynamicQuantize", "Random", "Bernoulli", "Multinomial", "Dropout")


@dataclass(frozen=True)
class Options:
    """`largest` is in bytes. With no `passes`, it goes on until nothing changes."""

    passes: int | None = None
    folds_shapes: bool = True
    infers_shapes: bool = True
    largest: int | None = None


def fold(model: onnx_ir.Model, options: Options) -> None:
    load_weights(model)
    edits.drop_weights_from_inputs(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    refused: set[onnx_ir.Node] = set()
    for _ in itertools.count() if options.passes is None else range(options.passes):
        changed = _fold_values(model, options, refused)
        if options.infers_shapes:
            shapes.infer(model)
        nodes = list(onnx_ir.traversal.RecursiveGraphIterator(model.graph))
        changed += sum(_fold_shape(node) for node in nodes if options.folds_shapes)
        changed += sum(_take_branch(node) for node in nodes if node.op_type == "If" and not node.domain)
        common.NameFixPass()(model)
        common.RemoveUnusedNodesPass()(model)
        if not changed:
            break
    _merge_shape_arithmetic(model)


def _constant(value: onnx_ir.Value | None) -> Array | None:
    return (
        read_tensor(value.const_value)
        if value and value.is_initializer() and value.const_value is not None
        else None
    )


def _settle(value: onnx_ir.Value, array: Array) -> None:
    """Puts a constant in its place. It takes over the name."""
    graph = value.graph
    assert graph is not None
    held = onnx_ir.tensor(np.asarray(array, order="C"))
    new = onnx_ir.val(value.name or "", held.dtype, held.shape.numpy(), const_value=held)
    value.replace_all_uses_with(new, replace_graph_outputs=True)
    value.name = f"{value.name}/folded"
    graph.initializers[new.name or ""] = new


def _fold_values(model: onnx_ir.Model, options: Options, refused: set[onnx_ir.Node]) -> int:
    """All the nodes that depend on no input are evaluated as one model, again without any that it refuses."""
    while True:
        nodes, wanted = _fixed_nodes(model, refused)
        if not wanted:
            return 0
        found, failures = _evaluated(model, nodes, wanted, options.largest)
        if not failures:
            break
        refused.update(failures)
    for value, array in zip(wanted, found):
        _settle(value, array)
    for node in reversed(nodes):
        assert node.graph is not None
        node.graph.remove(node, safe=True)
    return len(nodes)


def _fixed_nodes(
    model: onnx_ir.Model, refused: Container[onnx_ir.Node]
) -> tuple[list[onnx_ir.Node], list[onnx_ir.Value]]:
    """With those of their results that the rest of the model takes."""
    nodes, fixed = [], set[onnx_ir.Value]()
    for node in onnx_ir.traversal.RecursiveGraphIterator(model.graph):
        has_body = any(a.type == onnx_ir.AttributeType.GRAPH for a in node.attributes.values())
        is_fixed = all(x is None or x in fixed or x.is_initializer() for x in node.inputs)
        if is_fixed and not has_body and not node.op_type.startswith(_KEPT) and node not in refused:
            nodes.append(node)
            fixed.update(node.outputs)
    inside = set(nodes)
    wanted = [
        y
        for node in nodes
        for y in node.outputs
        if y.is_graph_output() or not inside.issuperset(y.consumers())
    ]
    return nodes, wanted


def _evaluated(
    model: onnx_ir.Model, nodes: Sequence[onnx_ir.Node], wanted: Sequence[onnx_ir.Value], largest: int | None
) -> tuple[list[Array], list[onnx_ir.Node]]:
    """The arrays; or else the nodes that cannot be computed, or whose results are too large."""
    copies: dict[onnx_ir.Value, onnx_ir.Value] = {}
    twins, weights = [], []
    for number, node in enumerate(nodes):
        for x in (x for x in node.inputs if x and x not in copies):
            assert x.const_value is not None
            weights.append(
                copies.setdefault(x, onnx_ir.Value(name=f"t{len(copies)}", const_value=x.const_value))
            )
        outputs = [
            copies.setdefault(y, onnx_ir.Value(name=f"t{len(copies)}" if y.name else ""))
            for y in node.outputs
        ]
        inputs = [x and copies[x] for x in node.inputs]
        twins.append(
            onnx_ir.Node(
                node.domain, node.op_type, inputs, node.attributes.values(), outputs=outputs, name=str(number)
            )
        )
    graph = onnx_ir.Graph(
        [],
        [copies[y] for y in wanted],
        nodes=twins,
        initializers=weights,
        opset_imports=dict(model.opset_imports),
    )
    part = onnx_ir.Model(graph, ir_version=model.ir_version, functions=list(model.functions.values()))
    try:
        imported = import_model(Model.holding(part))
        results = [imported.outputs[copies[y].name or ""] for y in wanted]
        if unknown := [y for y, result in zip(wanted, results) if not result.static]:
            return [], _producers(unknown)
        nbytes = (math.prod(dims.resolve_shape(result.shape)) * result.dtype.itemsize for result in results)
        if large := [y for y, size in zip(wanted, nbytes) if largest is not None and size > largest]:
            return [], _producers(large)
        return evaluate_values(results, {}, {}), []
    except Error as error:
        culprit = getattr(error, "origin", None)
        return [], [nodes[int(culprit.name)]] if culprit and culprit.name.isdecimal() else _producers(wanted)


def _producers(values: Sequence[onnx_ir.Value]) -> list[onnx_ir.Node]:
    return [node for value in values if (node := value.producer())]


def _sizes(value: onnx_ir.Value | None) -> Array | None:
    """What a Shape node gives, as far as it is known: None stands for a dynamic size."""
    node = value.producer() if value else None
    if (
        not node
        or node.op_type != "Shape"
        or node.domain
        or not node.inputs[0]
        or node.inputs[0].shape is None
    ):
        return None
    known = [size if isinstance(size, int) and size >= 0 else None for size in node.inputs[0].shape]
    return np.array(known[node.attributes.get_int("start", 0) : node.attributes.get_int("end")], object)


def _fold_shape(node: onnx_ir.Node) -> bool:
    """A shape that is static; or a static part of one, taken by Gather or Slice."""
    if (
        node.domain
        or node.op_type not in ("Shape", "Gather", "Slice")
        or not (node.outputs[0].uses() or node.outputs[0].is_graph_output())
    ):
        return False
    sizes = _sizes(node.outputs[0] if node.op_type == "Shape" else node.inputs[0])
    given: list[Any] = [_constant(x) for x in node.inputs[1:] if x]
    if sizes is None or any(x is None for x in given):
        return False
    if node.op_type == "Gather":
        sizes = (
            np.asarray(sizes[given[0]], object)
            if ((-len(sizes) <= given[0]) & (given[0] < len(sizes))).all()
            else None
        )
    elif node.op_type == "Slice":
        has_step = len(node.inputs) > 4 and node.inputs[4] is not None and given[-1].item() != 1
        sizes = sizes[given[0].item() : given[1].item()] if given and not has_step else None
    if sizes is None or any(size is None for size in sizes.flat):
        return False
    _settle(node.outputs[0], sizes.astype(I64))
    return True


def _take_branch(node: onnx_ir.Node) -> bool:
    graph, condition = node.graph, _constant(node.inputs[0])
    if graph is None or condition is None or condition.size != 1:
        return False
    branch = node.attributes["then_branch" if condition.item() else "else_branch"].as_graph()
    inner, results, weights = list(branch), list(branch.outputs), list(branch.initializers.values())
    branch.outputs.clear()
    branch.initializers.clear()
    branch.remove(inner)
    taken = set(graph.initializers)
    for weight in weights:
        weight.name = next(
            name for n in itertools.count() if (name := f"{weight.name}{'_' * n}") not in taken
        )
        graph.initializers[weight.name] = weight
    passed = [onnx_ir.node("Identity", [result]) for result in results]
    graph.insert_before(node, [*inner, *passed])
    for old, new in zip(node.outputs, passed):
        new.outputs[0].name, new.outputs[0].type, new.outputs[0].shape = old.name, old.type, old.shape
        old.replace_all_uses_with(new.outputs[0], replace_graph_outputs=True)
    for unused in onnx_ir.traversal.RecursiveGraphIterator(
        node.attributes["else_branch" if condition.item() else "then_branch"].as_graph()
    ):
        for place in range(len(unused.inputs)):
            unused.replace_input_with(place, None)
    graph.remove(node, safe=True)
    return True


def _merge_shape_arithmetic(model: onnx_ir.Model) -> None:
    """Exporters compute the same sizes again for each layer. Nodes on data stay, as users know them by name."""
    first: dict[Any, onnx_ir.Node] = {}
    from_shapes: set[onnx_ir.Value] = set()

    def identity(value: onnx_ir.Value | None) -> Any:
        array = (
            _constant(value)
            if value and value.const_value is not None and value.const_value.size <= 16
            else None
        )
        return value if array is None else (array.dtype, array.shape, array.tobytes())

    for node in list(model.graph):
        is_plain = all(
            a.type in (onnx_ir.AttributeType.INT, onnx_ir.AttributeType.INTS)
            for a in node.attributes.values()
        )
        varying = [x for x in node.inputs if x and not x.is_initializer()]
        if node.domain or not is_plain or node.op_type.startswith(_KEPT) or len(node.outputs) > 1:
            continue
        if node.op_type == "Shape" or (varying and from_shapes.issuperset(varying)):
            from_shapes.update(node.outputs)
            attributes = tuple(sorted((name, str(a.value)) for name, a in node.attributes.items()))
            earlier = first.setdefault((node.op_type, attributes, *map(identity, node.inputs)), node)
            if earlier is not node and not node.outputs[0].is_graph_output():
                node.outputs[0].replace_all_uses_with(earlier.outputs[0])
