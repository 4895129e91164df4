"""From an ONNX model to a graph of primitives: its inputs, its profiles, and what it may not contain."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir

from tensorkiln.config import BuildConfig, Profile
from tensorkiln.errors import Error
from tensorkiln.frontend import functions, registry, scopes
from tensorkiln.frontend.context import Context, Unsupported, element_type
from tensorkiln.frontend.outline import outline
from tensorkiln.frontend.profiles import Declared, covering, input_shapes
from tensorkiln.frontend.scopes import Form, Held, Operand
from tensorkiln.frontend.source import Model, true_inputs
from tensorkiln.frontend.walker import Located, Walker
from tensorkiln.ir import dims, flow, host, sizing
from tensorkiln.ir.builder import collector_paused
from tensorkiln.ir.dims import Shape
from tensorkiln.ir.graph import Graph, Origin, Value
from tensorkiln.ir.primitives import Input
from tensorkiln.ir.signature import INT32_EXTENT, TensorSpec, check_names
from tensorkiln.ir.types import I8, I32, I64, DType, is_float

OLDEST_OPSET = 7
#: A single number that one of these takes is a parameter. Elsewhere it is more likely part of a formula.
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "PRelu", "BatchNormalization", "InstanceNormalization")


def import_for(source: Model, config: BuildConfig) -> Graph:
    return import_model(source, config.profiles, config.refittable, dict(config.io_types))


@collector_paused()
def import_model(
    source: Model,
    profiles: Sequence[Profile] = (),
    refittable: bool = False,
    io_types: Mapping[str, DType] | None = None,
) -> Graph:
    """The model as an unoptimised graph."""
    model, io_types = source.parsed(), io_types or {}
    origins = _origins(model)
    _check_operators(source.label, model)
    tensors = {tensor.name or "": tensor for tensor in true_inputs(model.graph)}
    declared = {name: _declared(tensor.shape) for name, tensor in tensors.items()}
    shapes = [
        input_shapes(declared, profile, f"@{n}" * (len(profiles) > 1))
        for n, profile in enumerate(profiles or [{}])
    ]
    g, widest = Context(), covering(shapes)
    check_names(io_types, [*tensors, *(t.name or "" for t in model.graph.outputs)], "input or output")
    inputs = {name: _input(g, tensor, widest[name], io_types.get(name)) for name, tensor in tensors.items()}
    g.input_symbols = set(dims.symbols_in(dim for shape in widest.values() for dim in shape))
    g.visible |= g.input_symbols
    if refittable:
        layers = (node for node in origins if node.op_type in _LAYERS)
        g.parameters = {tensor.name for node in layers for tensor in node.inputs if tensor and tensor.name}
    walker = Walker(g, model, origins)

    def run(operands: Sequence[Operand]) -> list[Operand]:
        given = {t: _retyped(g, t, x, None) for t, x in zip(tensors.values(), operands)}
        results = zip(model.graph.outputs, walker.run_model(given))
        return [_retyped(g, t, y, io_types[t.name or ""]) if t.name in io_types else y for t, y in results]

    def run_profiles(rest: Sequence[Mapping[str, Shape]]) -> list[Operand]:
        """Each profile is a branch with kernels of its own. The signature has made sure that one fits."""
        limits = [(n, *dims.bounds(d)) for name, x in inputs.items() for n, d in zip(x.shape, rest[0][name])]
        misses = (
            sum(dims.less(size, low) + dims.less(high, size) for size, low, high in limits) if rest[1:] else 0
        )
        # Where profiles overlap, the one that was tuned for exactly these shapes has them.
        tuned = [sizing.typical_shape([d for name in inputs for d in each[name]]) for each in rest]
        for later in set(tuned[1:]) - {tuned[0]}:
            if all(low <= n <= high for n, (_, low, high) in zip(later, limits)):
                misses += dims.product(dims.equal(size, n) for n, (size, _, _) in zip(later, limits))

        def first() -> list[Operand]:
            try:
                return run([_within_profile(g, x, rest[0][name]) for name, x in inputs.items()])
            except Error as error:
                raise Unsupported(str(error)) from error

        g.origins = {Origin(-1, f"profile {len(shapes) - len(rest)}", "Profile")}
        return scopes.choose(g, dims.equal(misses, 0), first, lambda: run_profiles(rest[1:]))

    results = run_profiles(shapes) if len(shapes) > 1 else run(list(inputs.values()))
    outputs = {t.name or "": _output(t.name or "", result) for t, result in zip(model.graph.outputs, results)}
    specs = tuple(
        tuple(TensorSpec(name, x.dtype, each[name]) for name, x in inputs.items()) for each in shapes
    )
    graph = Graph(
        inputs, outputs, g.checks, tuple(g.on_inputs), g.rankings, tuple(g.steps), specs if shapes[1:] else ()
    )
    return replace(graph, tensors=inputs | g.tensors, outline=outline(source, model, origins, g))


def _origins(model: onnx_ir.Model) -> dict[onnx_ir.Node, Origin]:
    """Nodes without a name go by their first output."""
    graphs: list[onnx_ir.Graph | onnx_ir.Function] = [model.graph, *model.functions.values()]
    nodes = enumerate(node for graph in graphs for node in onnx_ir.traversal.RecursiveGraphIterator(graph))
    return {
        n: Origin(i, n.name or next((o.name for o in n.outputs if o.name), ""), n.op_type) for i, n in nodes
    }


def unknown_operators(label: str, model: onnx_ir.Model) -> dict[str, list[Origin]]:
    """The nodes of each operator that has no meaning here."""
    host.load_plugins()
    opsets = functions.opsets_of(model)
    missing: dict[str, list[Origin]] = defaultdict(list)
    for node, origin in _origins(model).items():
        name, domain = functions.full_name(node), functions.domain_of(node)
        opset = opsets.get(domain, onnx.defs.onnx_opset_version())
        if node.op_identifier() in model.functions:
            continue
        if not registry.find(name, opset) and not functions.schema_with_body(domain, node.op_type, opset):
            reason = functions.refusal(name)
            missing[f"{name} (for {reason})" if reason else name].append(origin)
        elif not domain and not _is_known_version(node.op_type, opset):
            raise Error(
                f"{label} uses opset {opset}; opsets {OLDEST_OPSET} to {onnx.defs.onnx_opset_version()} are supported\n"
                "Export it with another opset, or convert it with onnx.version_converter."
            )
    return missing


def _check_operators(label: str, model: onnx_ir.Model) -> None:
    if missing := unknown_operators(label, model):
        quoted = {op: [f"'{origin.name}'" for origin in origins] for op, origins in missing.items()}
        lines = [
            f"  {op}: {', '.join(names[:3])}{f' and {len(names) - 3} more' if len(names) > 3 else ''}"
            for op, names in quoted.items()
        ]
        advice = "Export the model without them, or define them in a file for --custom-ops."
        message = "\n".join([f"{label} has operators that are not supported:", *lines, advice])
        raise Located(message, min(min(origins) for origins in missing.values()))


def _is_known_version(op_type: str, opset: int) -> bool:
    """An operator of an older opset will do if it had not changed by the oldest that we know."""
    if opset >= OLDEST_OPSET:
        return opset <= onnx.defs.onnx_opset_version()
    return (
        onnx.defs.has(op_type, opset) and onnx.defs.get_schema(op_type, OLDEST_OPSET).since_version <= opset
    )


def _declared(shape: onnx_ir.Shape | None) -> Declared | None:
    def size(dim: int | onnx_ir.SymbolicDim) -> int | str | None:
        if isinstance(dim, int):
            return dim if dim >= 0 else None
        # Some exporters write one placeholder for every unknown size.
        return None if dim.value in ("", "?", "-1", "None") else dim.value

    return None if shape is None else [size(dim) for dim in shape]


def _input(g: Context, tensor: onnx_ir.Value, shape: Shape, dtype: DType | None) -> Value:
    try:
        if not isinstance(tensor.type, onnx_ir.TensorType) or not tensor.dtype:
            raise Error("only tensors are supported as inputs, not sequences, maps or optionals")
        return g.add(Input(tensor.name or ""), [], dtype or element_type(tensor.dtype), shape)
    except Error as error:
        raise Error(f"input '{tensor.name}': {error}") from error


def _retyped(g: Context, tensor: onnx_ir.Value, x: Operand, dtype: DType | None) -> Operand:
    """An input in the model's type, or an output in `dtype`. Only rounding between floats may change a number."""
    dtype = dtype or element_type(tensor.dtype or 0)
    if not isinstance(x, Value):
        raise Error(f"the type of '{tensor.name}' cannot be changed, as its rank is not known")
    if x.dtype == dtype:
        return x
    g.origins = {Origin(-1, tensor.name or "", "Cast")}
    if (x.dtype, dtype) == (I64, I32):
        g.checked(x, INT32_EXTENT)
    elif I8 in (x.dtype, dtype) or not (
        (is_float(x.dtype) and is_float(dtype)) or np.can_cast(x.dtype, dtype)
    ):
        raise Error(
            f"'{tensor.name}' cannot be passed between {x.dtype} and {dtype}, as that would change its numbers\n"
            "Floats may take another float type, and integers a wider type or int32."
        )
    return x.cast(dtype)


def _within_profile(g: Context, x: Value, shape: Shape) -> Value:
    """An input under the sizes of one profile."""
    for size, own in zip(x.shape, shape):
        for symbol in set(dims.symbols_in([own])) - g.visible:
            g.visible.add(symbol)
            g.steps.append(flow.Let(symbol, size))
    return scopes.call_for_tensors(g, "pass", [x], [Form(x.dtype, shape)])[0]


def _output(name: str, result: Operand) -> Value:
    if isinstance(result, Held) and min(result.options) >= 0:
        return result.handle
    if not isinstance(result, Value):
        raise Error(
            f"output '{name}': only tensors are supported as outputs, not sequences or empty optionals"
        )
    return result
