"""Every command, with its flags."""

from dataclasses import dataclass

from tensorkiln.cli.flags import (
    BUILDING,
    CHECKING,
    COMPARING,
    GENERATED_INPUTS,
    LOAD_OUTPUTS,
    POLYGRAPHY_PRECISION,
    POLYGRAPHY_SHAPES,
    REPORT,
    SAMPLE_DATA,
    STRIP,
    TRTEXEC_PRECISION,
    TRTEXEC_SHAPES,
    WEIGHTS,
    Flag,
    amount,
    percentiles,
)


@dataclass(frozen=True)
class Command:
    name: str
    summary: str
    example: str
    flags: tuple[Flag, ...]
    abbreviates: bool = True
    module: str | None = None


_MODEL = "an .onnx file, or hf:OWNER/REPO/FILE"
_BUILT_AND_FED = (*BUILDING, *POLYGRAPHY_PRECISION, *POLYGRAPHY_SHAPES, *GENERATED_INPUTS, WEIGHTS)

GROUPS = {
    "debug": "find where error is made, and what to do about it",
    "inspect": "describe a model or an engine",
}
COMMANDS = (
    Command(
        "run",
        "build an engine, time it, and check it against the model",
        "model.onnx --input-shapes 'image:[1,3,224,224]' --report report.json",
        (
            Flag(
                "model", help=f"{_MODEL}; or an engine, which is checked only with --onnxrt or --load-outputs"
            ),
            *_BUILT_AND_FED,
            REPORT,
            *COMPARING,
            Flag("--save-engine", metavar="F", help="write the engine, if it passes"),
            Flag(
                "--engine",
                "--trt",
                action="store_true",
                help="run our engine; with no runner named, both run",
            ),
            Flag(
                "--onnxrt",
                action="store_true",
                help="run ONNX Runtime; alone, either runner compares nothing",
            ),
        ),
    ),
    Command(
        "build",
        "write an engine",
        "model.onnx -o model.engine",
        (
            Flag("model", help=_MODEL),
            Flag("-o", "--output", required=True, metavar="F", help="the engine file to write"),
            *BUILDING,
            *POLYGRAPHY_PRECISION,
            *POLYGRAPHY_SHAPES,
        ),
    ),
    Command(
        "convert",
        "write an engine, or an ONNX model with Q/DQ nodes",
        "model.onnx --int8 --load-inputs samples/ -o quantised.onnx",
        (
            Flag("model", help=_MODEL),
            Flag("-o", "--output", required=True, metavar="F", help="the file to write"),
            Flag(
                "--convert-to",
                choices=["onnx", "trt"],
                help="by default, a name that ends in .onnx means onnx",
            ),
            *BUILDING,
            *POLYGRAPHY_PRECISION,
            *POLYGRAPHY_SHAPES,
        ),
        module="build",
    ),
    Command(
        "refit",
        "give an engine new weights, without building it again",
        "model.engine tuned.safetensors -o tuned.engine",
        (
            Flag("engine", help="one that was built with --refittable"),
            Flag(
                "weights",
                help="an .onnx, .safetensors or .npz file, or a folder of .npy files, with any of them",
            ),
            Flag(
                "-o",
                "--output",
                required=True,
                metavar="F",
                help="the engine file to write, which may be the same",
            ),
            *SAMPLE_DATA,
            Flag("--keep-ranges", action="store_true", help="8-bit layers keep their calibration"),
            STRIP,
        ),
    ),
    Command(
        "bench",
        "time and profile an engine, with trtexec's flags",
        "--onnx=model.onnx --shapes=image:1x3x224x224 --dumpProfile",
        (
            Flag("--onnx", metavar="F", help=_MODEL),
            Flag("--loadEngine", metavar="F", help="an engine, in place of --onnx"),
            Flag("--saveEngine", metavar="F", help="write the engine"),
            *BUILDING,
            WEIGHTS,
            *TRTEXEC_PRECISION,
            *TRTEXEC_SHAPES,
            Flag("--dumpProfile", action="store_true", help="also give the time of each step"),
            Flag(
                "--warmUp", type=amount, default=200, metavar="MS", help="run this long before timing (200)"
            ),
            Flag("--duration", type=amount, default=3, metavar="S", help="time for at least this long (3)"),
            Flag("--iterations", type=int, default=10, metavar="N", help="time at least this many runs (10)"),
            Flag(
                "--percentile",
                type=percentiles,
                default=[90, 95, 99],
                metavar="P,...",
                help="to report (90,95,99)",
            ),
        ),
        abbreviates=False,
    ),
    Command(
        "debug blame",
        "name the nodes where error is made, with the cause and the cure",
        "model.onnx --fp16 --load-inputs inputs.npz",
        (
            Flag("model", help=f"{_MODEL}; or an engine"),
            Flag("--against", metavar="OTHER.onnx", help="take this version of the model as the truth"),
            LOAD_OUTPUTS,
            REPORT,
            *_BUILT_AND_FED,
        ),
        module="blame",
    ),
    Command(
        "debug precision",
        "find the fastest mix of precisions that meets an error budget",
        "model.onnx --int8 --max-error 0.05 --load-inputs samples/ -o model.engine",
        (
            Flag("model", help=_MODEL),
            Flag(
                "-o",
                "--output",
                metavar="F",
                help="the engine to write (MODEL.engine); its plan goes beside it",
            ),
            Flag("--metric", metavar="top1|F.py[:FUNCTION]", help="hold the mean of this to --max-error"),
            Flag(
                "--mode", choices=["bisect", "linear"], help="move up a prefix of the layers, found this way"
            ),
            Flag("--dir", choices=["forward", "reverse"], help="move up the first layers, or the last"),
            Flag(
                "-p", "--precision", choices=["float32", "float16"], help="the type for that prefix (float32)"
            ),
            REPORT,
            *_BUILT_AND_FED,
            *CHECKING,
        ),
        abbreviates=False,
        module="precision",
    ),
    Command(
        "debug reduce",
        "shrink a failing model to the fewest nodes that still fail",
        "model.onnx --fp16 --load-inputs inputs.npz -o small.onnx",
        (
            Flag("model", help=_MODEL),
            Flag("-o", "--output", metavar="F.onnx", help="the model to write; its inputs go beside it"),
            Flag("--min-good", metavar="F.onnx", help="write the largest part that was found to pass"),
            Flag("--mode", choices=["bisect", "linear"], help="how to cut (bisect)"),
            Flag("--no-reduce-inputs", action="store_true", help="cut nothing from the start"),
            Flag("--no-reduce-outputs", action="store_true", help="cut nothing from the end"),
            *_BUILT_AND_FED,
            *CHECKING,
        ),
        abbreviates=False,
        module="reduce",
    ),
    Command(
        "inspect model",
        "describe a model, or an engine's steps with their ONNX nodes",
        "model.engine",
        (
            Flag("model", help=f"an engine, {_MODEL}"),
            Flag("--show", nargs="+", choices=["layers", "weights"], help="only these tables"),
        ),
    ),
)
