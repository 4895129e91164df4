"""tensorkiln build, and tensorkiln convert"""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from tensorkiln.cli import building, output, unused
from tensorkiln.cli.destinations import check_destinations, refuse_folders
from tensorkiln.cli.flags import polygraphy as pg
from tensorkiln.cli.names import matches
from tensorkiln.cli.subject import Subject


def _subject(args: Namespace, may_be_unreadable: bool = False) -> Subject:
    check_destinations(args, args.output)
    refuse_folders(args.output)
    subject = Subject(args, is_kept=True, may_be_unreadable=may_be_unreadable)
    subject.require_a_model()
    return subject


def _write_engine(subject: Subject, taps: Sequence[str] = ()) -> int:
    args = subject.args
    if not building.asked_types(args):
        unused.note(args, "a build in the model's own types needs no inputs", pg.DATA, "--max-error")
    elif not subject.build.outcome:
        unused.note(args, "this build had no inputs to check its error on", pg.DATA)
    (subject.build.tapped(taps) if taps else subject.engine).save(args.output, strip=args.strip_plan)
    output.wrote(args.output)
    return 0


def execute(args: Namespace) -> int:
    if args.output.lower().endswith(".onnx"):
        output.warn(f"note: {args.output} will be an engine; `tensorkiln convert` writes an ONNX model")
    return _write_engine(_subject(args))


def convert(args: Namespace) -> int:
    kind = args.convert_to or Path(args.output).suffix.lower().removeprefix(".")
    return _convert_to_onnx(args) if kind == "onnx" else _convert_to_engine(args)


def _convert_to_engine(args: Namespace) -> int:
    if (
        args.fp_to_fp16
        or args.onnx_outputs
        or args.onnx_exclude_outputs
        or args.save_external_data is not None
    ):
        args.parser.error("those flags edit an ONNX model; for an engine, use --fp16 and --trt-outputs")
    unused.note(args, "an engine is written", "--shape-inference --external-data-size-threshold")
    subject = _subject(args)
    if kept := [name for name in subject.output_names if matches(name, args.trt_exclude_outputs)]:
        output.warn(f"note: an engine always returns the model's outputs, so it keeps {output.some(kept)}")
    return _write_engine(subject, subject.selected(args.trt_outputs, args.trt_exclude_outputs))


def _convert_to_onnx(args: Namespace) -> int:
    from tensorkiln.cli import surgeon
    from tensorkiln.precision.export import quantised

    quantises = building.may_take_eight_bits(args)
    if (
        args.trt_outputs
        or args.trt_exclude_outputs
        or args.tensor_dtypes
        or (building.asked_types(args) and not quantises)
    ):
        args.parser.error("those flags are for an engine; for a model, use --fp-to-fp16 and --onnx-outputs")
    unused.note(args, "an ONNX model is written", "--refittable --strip-plan")
    subject = _subject(args, may_be_unreadable=not quantises)
    if quantises:
        model, count = quantised(subject.model, subject.graph, subject.build.choices())
        output.field("quantised", f"{count} nodes")
        unused.spend(args, pg.DATA)
    else:
        building.note_nothing_is_built(args, why := "no engine is built")
        unused.note(args, why, "--target --save-precision-plan")
        if not args.fp_to_fp16:
            why = "the model is written in its own types and shapes"
            unused.note(args, why, pg.DATA, "--max-error --input-shapes")
        model = subject.model.parsed()
    surgeon.mark_outputs(model, args.onnx_outputs, args.onnx_exclude_outputs)
    return surgeon.finish(subject, model, infers=args.shape_inference)
