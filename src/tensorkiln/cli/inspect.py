"""tensorkiln inspect model. It reads an engine's plan and runs none of its code."""

from __future__ import annotations

import math
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tensorkiln.cli import output, unused
from tensorkiln.cli.subject import Subject
from tensorkiln.data.generate import typical_sizes
from tensorkiln.ir import dims, flow, host
from tensorkiln.runtime import file
from tensorkiln.runtime.blueprint import Blueprint, WeightSpec
from tensorkiln.runtime.plan import Plan

if TYPE_CHECKING:
    import onnx_ir

_FOR_A_BUILD = "--target --fp16 --bf16 --tf32 --input-shapes"


def execute(args: Namespace) -> int:
    subject = Subject(args)
    if subject.has_engine or not args.display_as:
        unused.note(args, "nothing is built without --display-as trt and a model", _FOR_A_BUILD)
    if subject.has_engine or args.display_as:
        unused.note(args, "an engine is shown", "--shape-inference --ignore-external-data")
    if subject.has_engine:
        _show_engine(file.read(args.model), args.show or ["layers", "weights"])
    elif args.display_as:
        args.level = 0
        _show_plan(subject.engine.program.plan, with_steps=True)
        if "weights" in args.show:
            _show_weight_table(subject.engine.blueprint)
    else:
        _show_model(subject.model.parsed(), args)
    return 0


def _show_engine(stored: file.Stored, tables: Sequence[str]) -> None:
    blueprint = stored.blueprint
    kinds = ["refittable"] * blueprint.refittable + ["stripped"] * stored.is_stripped
    output.field("target", ", ".join([blueprint.target, blueprint.precision, *kinds]))
    output.precision(blueprint)
    weights = _weights(blueprint)
    nbytes = sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in weights)
    output.field("weights", f"{len(weights)} tensors, {nbytes / 1e6:,.2f} MB")
    if stored.compiled:
        _show_plan(stored.compiled[0], not {"layers", "attrs"}.isdisjoint(tables))
    else:
        output.field("note", "Another release compiled it, so it will be rebuilt when it is loaded.")
    if "weights" in tables:
        _show_weight_table(blueprint)


def _weights(blueprint: Blueprint) -> list[WeightSpec]:
    return list(blueprint.changeable.values())


def _show_weight_table(blueprint: Blueprint) -> None:
    output.say()
    rows = ([spec.name, spec.dtype.name, dims.show(spec.shape)] for spec in _weights(blueprint))
    output.table(["weight", "type", "shape"], rows)


def _show_plan(plan: Plan, with_steps: bool) -> None:
    signature = plan.signature
    output.field("inputs", "\n".join(output.printable(str(spec)) for spec in signature.inputs))
    output.field("outputs", "\n".join(output.printable(str(spec)) for spec in signature.outputs))
    if signature.symbols:
        ranges = (
            f"{s} {'any' if s.high == dims.MAX_SIZE else f'{s.low}..{s.high}'}" for s in signature.symbols
        )
        tuned = (f"{text}, tuned for {size}" for text, size in zip(ranges, typical_sizes(signature).values()))
        output.field("sizes", "\n".join(map(output.printable, tuned)))
    if with_steps:
        output.say()
        rows = ([str(number), *row] for number, row in enumerate(_rows(plan, plan.body, "")))
        output.table(["step", "precision", "why", "tactic", "ONNX nodes"], rows)


def _rows(plan: Plan, body: flow.Body[int], indent: str) -> Iterator[tuple[str, str, str, str]]:
    for step in body.steps:
        if isinstance(step, flow.Run):
            yield from (
                (each.precision, each.why, indent + each.tactic, each.label)
                for each in plan.segments[step.segment].steps
            )
        elif isinstance(step, flow.Host):
            kind = "bookkeeping" if step.function in host.BOOKKEEPING else "on the host"
            yield "", "", f"{indent}{kind}: {step.function}", step.where
        elif isinstance(step, flow.Read):
            yield "", "", f"{indent}read sizes", ", ".join(map(str, step.symbols))
        elif isinstance(step, flow.If | flow.Loop):
            for label, inner in zip(
                ("if", "else") if isinstance(step, flow.If) else ("loop",), flow.bodies(step)
            ):
                yield "", "", indent + label, step.where
                yield from _rows(plan, inner, indent + "  ")


def _tensor(value: onnx_ir.Value | None) -> str:
    if value is None:
        return "-"
    return f"'{value.name}' {value.dtype.name.lower() if value.dtype else ''}{value.shape or ''}".rstrip()


def _show_model(model: onnx_ir.Model, args: Namespace) -> None:
    from tensorkiln.frontend.source import true_inputs
    from tensorkiln.surgeon import shapes

    graph = model.graph
    if args.shape_inference:
        shapes.infer(model)
    output.field("model", f"'{graph.name}', IR version {model.ir_version}")
    output.field(
        "opsets",
        ", ".join(f"{domain or 'ai.onnx'} {version}" for domain, version in model.opset_imports.items()),
    )
    for label, tensors in (("inputs", true_inputs(graph)), ("outputs", list(graph.outputs))):
        output.field(label, "\n".join(output.printable(_tensor(each)) for each in tensors))
    output.field("weights", f"{len(graph.initializers)} tensors")
    if "weights" in args.show:
        _show_weights(graph, args.ignore_external_data)
    counts = Counter(node.op_type for node in graph).most_common()
    output.field("nodes", f"{len(graph)}: " + ", ".join(f"{count} {op_type}" for op_type, count in counts))
    if not {"layers", "attrs"}.isdisjoint(args.show):
        _show_nodes(graph, "attrs" in args.show, "")


def _show_weights(graph: onnx_ir.Graph, ignores_external_data: bool) -> None:
    import onnx_ir

    from tensorkiln.frontend.source import read_tensor

    for value in graph.initializers.values():
        assert value.const_value is not None
        is_skipped = ignores_external_data and isinstance(value.const_value, onnx_ir.ExternalTensor)
        numbers = (
            "" if is_skipped else np.array2string(read_tensor(value.const_value).ravel(), 200, 4, threshold=6)
        )
        output.field("", output.printable(f"{_tensor(value)} {numbers}".rstrip()))


def _show_nodes(graph: onnx_ir.Graph, with_attributes: bool, indent: str) -> None:
    for number, node in enumerate(graph):
        output.say(
            f"{indent}Node {number} | {node.name or ''} [Op: {f'{node.domain}.'.lstrip('.')}{node.op_type}]",
            "bold",
        )
        output.say(
            f"{indent}    {', '.join(map(_tensor, node.inputs))} -> {', '.join(map(_tensor, node.outputs))}"
        )
        for name, attribute in node.attributes.items():
            if attribute.type.name == "GRAPH":
                output.say(f"{indent}    {name}:")
                _show_nodes(attribute.as_graph(), with_attributes, indent + 8 * " ")
            elif with_attributes:
                output.say(f"{indent}    {name} = {attribute.value}")
