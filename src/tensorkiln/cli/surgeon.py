"""tensorkiln surgeon sanitize, extract and insert"""

from argparse import Namespace
from collections.abc import Sequence

import onnx_ir

from tensorkiln.cli import building, output, unused
from tensorkiln.cli.destinations import check_destinations, refuse_folders
from tensorkiln.cli.flags import polygraphy as pg
from tensorkiln.cli.names import by_name, matches, patterns
from tensorkiln.cli.subject import Subject
from tensorkiln.errors import Error
from tensorkiln.frontend.source import Model
from tensorkiln.ir.types import Array
from tensorkiln.surgeon import edits, folding, saving, shapes


def _opened(args: Namespace) -> tuple[Subject, onnx_ir.Model]:
    """The result may replace the model, as in Polygraphy."""
    check_destinations(args, args.output, may_replace_model=True)
    refuse_folders(args.output)
    if not args.fp_to_fp16:
        unused.note(args, "there is no --fp-to-fp16", "--max-error")
    subject = Subject(args, may_be_unreadable=True)
    subject.require_a_model()
    return subject, subject.model.parsed()


def _tensors_of_a_run(subject: Subject) -> dict[str, Array]:
    unused.spend(subject.args, pg.DATA)
    return subject.tensors(subject.inputs.first())


def _measure(subject: Subject, model: onnx_ir.Model) -> None:
    """Gives each tensor the shape that it has when the model, as it is now, is run."""
    saving.load_weights(model)
    running = Subject(subject.args, may_be_unreadable=True)
    running.model = Model(subject.model.label, onnx_ir.to_proto(model), None)
    running.inputs.are_polygraphys = not running.inputs.data
    shapes.impose(model, _tensors_of_a_run(running))


def mark_outputs(model: onnx_ir.Model, wanted: Sequence[str], unwanted: Sequence[str]) -> None:
    if not wanted and not unwanted:
        return
    made = [value.name for node in model.graph for value in node.outputs if value.name]
    inner = {value.name for node in model.graph if node.op_type != "Constant" for value in node.outputs}
    chosen = [
        name
        for word in patterns(wanted)
        for name in by_name([(word, None)], made, "tensor")
        if name in inner or name == word
    ]
    names = dict.fromkeys(chosen or (value.name or "" for value in model.graph.outputs))
    edits.set_outputs(model, [name for name in names if not matches(name, unwanted)])


def finish(subject: Subject, model: onnx_ir.Model, infers: bool) -> int:
    args = subject.args
    if args.save_external_data is None:
        unused.note(args, "there is no --save-external-data", "--external-data-size-threshold")
    if infers or not shapes.are_known(model.graph.outputs):
        shapes.infer(model)
    if not shapes.are_known(model.graph.outputs):
        _measure_ends(subject, model)
    if args.fp_to_fp16:
        from tensorkiln.cli.halving import halve

        halve(subject, model)
    unused.note(args, "the model did not have to be run", pg.DATA)
    model.graph.sort()
    _check(model, subject.model)
    saving.save(model, args.output, args.save_external_data, args.external_data_size_threshold, subject.model)
    output.field("nodes", f"{len(subject.model.proto.graph.node)} before, {len(model.graph)} after")
    output.wrote(args.output)
    return 0


def _check(model: onnx_ir.Model, source: Model) -> None:
    if not (objection := saving.objection(model, with_shapes=True)):
        return
    # The shapes in a branch that is never taken need not fit.
    with_shapes = all(node.op_type != "If" for node in onnx_ir.traversal.RecursiveGraphIterator(model.graph))
    for is_full in {False, with_shapes}:
        if saving.objection(model, is_full) and not saving.objection(source.parsed(), is_full):
            raise Error(f"the result would not be a valid model: {objection}")
    output.warn(f"ONNX's checker objects to the model: {objection}")


def _measure_ends(subject: Subject, model: onnx_ir.Model) -> None:
    """ONNX wants a type and a rank for each input and output. Where inference has none, a run gives them."""
    unknown = [
        value for value in (*model.graph.inputs, *model.graph.outputs) if not shapes.are_known([value])
    ]
    try:
        tensors = _tensors_of_a_run(subject)
    except Error as error:
        raise Error(
            f"the type and rank of '{unknown[0].name}' cannot be inferred, nor found by a run: {error}"
        ) from error
    for value in unknown:
        if (array := tensors.get(value.name or "")) is not None:
            shapes.describe(
                value,
                value.dtype or onnx_ir.DataType.from_numpy(array.dtype),
                value.shape or [None] * array.ndim,
            )


def sanitize(args: Namespace) -> int:
    subject, model = _opened(args)
    if not args.fold_constants:
        unused.note(
            args, "there is no --fold-constants", "--num-passes --no-fold-shapes --fold-size-threshold"
        )
    if args.override_input_shapes:
        shapes.override(model, by_name(args.override_input_shapes, subject.input_names))
    mark_outputs(model, args.outputs, args.exclude_outputs)
    if args.force_fallback_shape_inference:
        _measure(subject, model)
    if args.fold_constants:
        options = folding.Options(
            args.num_passes, not args.no_fold_shapes, not args.no_shape_inference, args.fold_size_threshold
        )
        folding.fold(model, options)
    if args.cleanup or args.fold_constants:
        edits.clean(model)
    return finish(subject, model, infers=not args.no_shape_inference and not args.fold_constants)


def _type(name: str) -> onnx_ir.DataType | None:
    return None if name == "auto" else onnx_ir.DataType.from_numpy(building.element_type(name))


def extract(args: Namespace) -> int:
    subject, model = _opened(args)
    if args.shapes:
        shapes.override(model, by_name(args.shapes, subject.input_names))
    if args.force_fallback_shape_inference:
        _measure(subject, model)
    shapes.infer(model)
    inputs = [(name, shape, _type(kind)) for name, shape, kind in args.inputs]
    part = edits.extract(model, inputs, [(name, _type(kind)) for name, kind in args.outputs])
    if not shapes.are_known(part.graph.inputs):
        _measure_ends(subject, part)
    return finish(subject, part, infers=True)


def insert(args: Namespace) -> int:
    subject, model = _opened(args)
    edits.insert(model, args.op, args.inputs, args.outputs, args.name, dict(args.attrs))
    return finish(subject, model, infers=args.shape_inference)
