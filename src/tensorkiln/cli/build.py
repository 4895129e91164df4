"""tensorkiln build, and tensorkiln convert"""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from tensorkiln.cli import building, output
from tensorkiln.cli.subject import Subject
from tensorkiln.config import EIGHT_BITS


def _subject(args: Namespace) -> Subject:
    building.check_destinations(args, args.output)
    subject = Subject(args, is_kept=True)
    subject.require_a_model()
    return subject


def _write_engine(subject: Subject, taps: Sequence[str] = ()) -> int:
    args = subject.args
    (subject.build.tapped(taps) if taps else subject.engine).save(args.output, strip=args.strip_plan)
    output.wrote(args.output)
    return 0


def execute(args: Namespace) -> int:
    return _write_engine(_subject(args))


def convert(args: Namespace) -> int:
    subject = _subject(args)
    if (args.convert_to or Path(args.output).suffix.lower().removeprefix(".")) != "onnx":
        if args.fp_to_fp16 or args.onnx_outputs or args.save_external_data is not None:
            args.parser.error("those flags edit an ONNX model; for an engine, use --fp16 and --trt-outputs")
        return _write_engine(subject, subject.selected(args.trt_outputs, args.trt_exclude_outputs))

    from tensorkiln.cli import surgeon
    from tensorkiln.precision.export import quantised

    config = subject.config
    if config.plan or not config.permitted.union(dict(config.pins).values()).isdisjoint(
        (*EIGHT_BITS, "auto")
    ):
        model, count = quantised(subject.model, subject.graph, subject.build.choices())
        output.field("quantised", f"{count} nodes")
    elif config.permitted or config.pins or args.trt_outputs:
        args.parser.error(
            "those flags are for an engine; to write an ONNX model in float16, use --fp-to-fp16"
        )
    else:
        model = subject.model.parsed()
    surgeon.mark_outputs(subject, model, args.onnx_outputs, args.onnx_exclude_outputs)
    return surgeon.finish(subject, model, infers=args.shape_inference)
