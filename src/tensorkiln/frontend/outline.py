"""The ONNX graph in outline, and what became of each of its weights."""

import hashlib
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import onnx_ir

from tensorkiln.frontend.constants import constants_of, structure_of, without_weights
from tensorkiln.frontend.context import Context
from tensorkiln.frontend.source import Model
from tensorkiln.ir.graph import Origin
from tensorkiln.ir.outline import Constant, Node, Outline

_RANDOM = ("Random", "Bernoulli", "Multinomial")


def outline(
    source: Model, model: onnx_ir.Model, origins: Mapping[onnx_ir.Node, Origin], g: Context
) -> Outline:
    nodes: list[Node] = []
    fixed: set[str] = set()
    for node, origin in origins.items():
        inputs, outputs = (
            tuple(t.name or "" if t else "" for t in each) for each in (node.inputs, node.outputs)
        )
        attributes = {name: a.value for name, a in node.attributes.items() if _is_plain(a.value)}
        nodes.append(Node(origin.name, node.op_type, inputs, outputs, attributes))
        fixed.update(t.name or "" for t in node.inputs if t and t.const_value is not None)
        has_body = any(a.type == onnx_ir.AttributeType.GRAPH for a in node.attributes.values())
        if fixed.issuperset(filter(None, inputs)) and not has_body and not node.op_type.startswith(_RANDOM):
            fixed.update(outputs)
    # Any training changes nearly every element, so a few from each weight tell two models apart.
    samples = {x.flat[:: x.size // 64 + 1].tobytes() for x in g.weights.values() if x.size > 1}
    fingerprint = hashlib.blake2b(b"".join(sorted(samples)), digest_size=8).hexdigest()
    used = {
        *(x for node in nodes for x in node.inputs),
        *(y.name for each in model.graphs() for y in each.outputs),
    }
    constants = tuple(
        Constant(
            name, tensor.dtype.numpy(), tuple(tensor.shape.numpy()), g.read.get(name), name in g.structural
        )
        for name, tensor, _ in constants_of(model)
    )
    unused: Collection[str] = {name for name in model.graph.initializers if name not in used}
    return Outline(
        tuple(nodes),
        frozenset(fixed),
        fingerprint,
        structure_of(model),
        constants,
        partial(without_weights, source, unused),
    )


def _is_plain(value: Any) -> bool:
    return all(
        isinstance(x, int | float | str) for x in (value if isinstance(value, tuple | list) else [value])
    )
