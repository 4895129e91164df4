"""Every command and flag, as rows. Polygraphy's spelling and trtexec's fill the same destinations."""

import argparse
import math
import re
from dataclasses import dataclass
from typing import Any

from tensorkiln.config import CALIBRATION_METHODS, DEFAULT_CALIBRATION

NamedShape = tuple[str, tuple[int, ...]]


def polygraphy_shape(text: str) -> NamedShape:
    """name:[1,3,224,224]. Names may hold colons and brackets, so the text is split from the right."""
    if not (match := re.fullmatch(r"(.+):\[([\d,\s]*)\]", text, re.DOTALL)):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME:[1,3,224,224]")
    return match[1], tuple(map(int, re.findall(r"\d+", match[2])))


def trtexec_shapes(text: str) -> list[NamedShape]:
    """name:1x3x224x224,other:1x128. A name may be in single quotes; rank 0 is name:scalar."""
    entry = r"(?:'([^']+)'|(.+?)):(\d+(?:x\d+)*|scalar|)(?:,|$)"
    matches = list(re.finditer(entry, text))
    if not matches or "".join(match[0] for match in matches) != text:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME:1x3x224x224,OTHER:1x128")
    return [(match[1] or match[2], tuple(map(int, re.findall(r"\d+", match[3])))) for match in matches]


def layer_precision(text: str) -> tuple[str, str]:
    pattern, _, name = text.rpartition(":")
    if not pattern:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NODE:fp32")
    return pattern, name


def amount(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def percentiles(text: str) -> list[float]:
    values = list(map(amount, text.split(",")))
    if max(values) > 100:
        raise ValueError(text)
    return values


class Flag:
    def __init__(self, *names: str, **options: Any) -> None:
        self.names, self.options = names, options


@dataclass(frozen=True)
class Command:
    name: str
    summary: str
    example: str
    flags: tuple[Flag, ...]
    abbreviates: bool = True
    module: str | None = None


_MODEL = "an .onnx file, or hf:OWNER/REPO/FILE"
_BOUNDS = {"min": "smallest", "opt": "usual", "max": "largest"}
_TYPES = {
    "fp16": "float16 products",
    "bf16": "bfloat16 products",
    "tf32": "TF32 products (CUDA)",
    "int8": "INT8 products, with a 16-bit type for the other layers",
    "fp8": "FP8 products (sm_89 and later), likewise",
}

BUILDING = (
    Flag(
        "--target",
        help="cpu, cuda, or one kind such as cpu:avx2 or cuda:sm_87 (default: the GPU if there is one)",
    ),
    *(
        Flag(f"--{name}", dest="types", action="append_const", const=name, default=[], help=f"permit {text}")
        for name, text in _TYPES.items()
    ),
    Flag(
        "--precision-plan",
        metavar="F.json",
        help="take each layer's precision, and the calibration, from a plan",
    ),
    Flag("--save-precision-plan", metavar="F.json", help="write the plan that was used"),
    Flag(
        "--max-error",
        type=amount,
        metavar="E",
        help="the limit on relative error (16 bits: 0.02, 8 bits: 0.05)",
    ),
    Flag("--custom-ops", action="append", default=[], metavar="F.py", help="a file that defines operators"),
)
POLYGRAPHY_PRECISION = (
    Flag(
        "--load-inputs",
        nargs="+",
        action="extend",
        default=[],
        metavar="F",
        help="sample inputs: .npz, .npy, Polygraphy's .json, or a folder of them",
    ),
    Flag(
        "--data-loader-script",
        metavar="F.py[:FUNCTION]",
        help="a function, load_data by default, that yields sample inputs",
    ),
    Flag(
        "--calibration-cache", metavar="F", help="in TensorRT's format: read if it exists, and written if not"
    ),
    Flag(
        "--calibration-method", choices=CALIBRATION_METHODS, default=DEFAULT_CALIBRATION, help="(%(default)s)"
    ),
    Flag(
        "--layer-precisions",
        nargs="+",
        action="extend",
        type=layer_precision,
        default=[],
        metavar="NODE:TYPE",
        help="set the type of the nodes that match a name or a pattern",
    ),
    Flag("--strongly-typed", action="store_true", help="keep exactly the model's types"),
)
TRTEXEC_PRECISION = (
    Flag(
        "--best",
        dest="types",
        action="append_const",
        const="auto",
        help="permit every type that is fast here",
    ),
    Flag("--calib", dest="calibration_cache", metavar="F", help="a calibration cache to read"),
    Flag(
        "--layerPrecisions",
        dest="layer_precisions",
        action="extend",
        type=lambda text: list(map(layer_precision, re.findall(r"(.+?:\w+|.+)(?:,|$)", text))),
        default=[],
        metavar="NODE:TYPE,...",
        help="set the type of the nodes that match a name or a pattern",
    ),
    Flag(
        "--stronglyTyped", dest="strongly_typed", action="store_true", help="keep exactly the model's types"
    ),
)
_SHAPE_LIST = {
    "nargs": "+",
    "type": polygraphy_shape,
    "default": [],
    "metavar": "NAME:[N,...]",
}
POLYGRAPHY_SHAPES = (
    Flag(
        "--input-shapes",
        "--inputs",
        dest="shapes",
        action="extend",
        help="build for exactly these shapes",
        **_SHAPE_LIST,
    ),
    *(
        Flag(
            f"--trt-{bound}-shapes",
            dest=f"{bound}_shapes",
            action="append",
            help=f"the {word} shapes to accept; repeat for more profiles",
            **_SHAPE_LIST,
        )
        for bound, word in _BOUNDS.items()
    ),
)
_SHAPE_SPEC = {"type": trtexec_shapes, "default": [], "metavar": "NAME:NxN,..."}
TRTEXEC_SHAPES = (
    Flag("--shapes", help="the shapes to time; without a range, also the shapes to build for", **_SHAPE_SPEC),
    *(
        Flag(
            f"--{bound}Shapes",
            dest=f"{bound}_shapes",
            action="append",
            help=f"the {word} shapes to accept",
            **_SHAPE_SPEC,
        )
        for bound, word in _BOUNDS.items()
    ),
)

COMMANDS = (
    Command(
        "run",
        "build an engine, time it, and check it against the model",
        "model.onnx --input-shapes 'image:[1,3,224,224]' --report report.json",
        (
            Flag("model", help=f"{_MODEL}; or an engine, which is run but not checked"),
            *BUILDING,
            *POLYGRAPHY_PRECISION,
            *POLYGRAPHY_SHAPES,
            Flag("--report", metavar="F.json", help="also write the verdict as JSON"),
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
        "bench",
        "time and profile an engine, with trtexec's flags",
        "--onnx=model.onnx --shapes=image:1x3x224x224 --dumpProfile",
        (
            Flag("--onnx", metavar="F", help=_MODEL),
            Flag("--loadEngine", metavar="F", help="an engine, in place of --onnx"),
            Flag("--saveEngine", metavar="F", help="write the engine"),
            *BUILDING,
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
        "inspect model",
        "describe a model, or an engine's steps with their ONNX nodes",
        "model.engine",
        (Flag("model", help=f"an engine, {_MODEL}"),),
    ),
)
