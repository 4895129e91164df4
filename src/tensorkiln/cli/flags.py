"""Every flag, as rows. Polygraphy's spelling and trtexec's fill the same destinations."""

import argparse
import math
import re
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


def per_tensor(text: str) -> tuple[str, float]:
    """0.01 for every tensor, or name:0.01 for one."""
    name, _, number = text.rpartition(":")
    return name, amount(number)


def value_range(text: str) -> tuple[str, tuple[float, float]]:
    if not (match := re.fullmatch(r"(?:(.+):)?\[([^,]+),([^,]+)\]", text, re.DOTALL)):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form [0,1] or NAME:[0,99]")
    return match[1] or "", (float(match[2]), float(match[3]))


def count(text: str) -> int:
    if not 0 <= int(text) < 2**31:
        raise ValueError(text)
    return int(text)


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


_BOUNDS = {"min": "smallest", "opt": "usual", "max": "largest"}
_TYPES = {
    "fp16": "float16 products",
    "bf16": "bfloat16 products",
    "tf32": "TF32 products (CUDA)",
    "int8": "INT8 products, with a 16-bit type for the other layers",
    "fp8": "FP8 products (sm_89 and later), likewise",
}

STRIP = Flag(
    "--strip-plan", "--stripWeights", action="store_true", help="write the engine without the model's weights"
)
WEIGHTS = Flag("--weights", "--refitFromOnnx", metavar="F", help="the weights for an engine that is stripped")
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
    Flag("--refittable", "--refit", action="store_true", help="let the engine's weights be replaced"),
    STRIP,
    Flag("--custom-ops", action="append", default=[], metavar="F.py", help="a file that defines operators"),
)
SAMPLE_DATA = (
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
)
POLYGRAPHY_PRECISION = (
    *SAMPLE_DATA,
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


_MANY = {"nargs": "+", "action": "extend", "default": []}
GENERATED_INPUTS = (
    Flag("--seed", type=count, help="generate inputs as Polygraphy does, from this seed (1)"),
    Flag(
        "--val-range", type=value_range, metavar="[NAME:][MIN,MAX]", help="for those inputs ([0,1])", **_MANY
    ),
    Flag("--iterations", "--iters", type=count, metavar="N", help="how many of them (1)"),
)
LOAD_OUTPUTS = Flag(
    "--load-outputs",
    "--load-results",
    metavar="F",
    help="saved outputs: Polygraphy's .json, or .npz",
    **_MANY,
)
COMPARING = (
    LOAD_OUTPUTS,
    Flag("--save-outputs", "--save-results", metavar="F.json", help="write each runner's outputs"),
    Flag("--save-inputs", metavar="F.json", help="write the inputs"),
    *(
        Flag(
            f"--{letter}tol",
            f"--{word}-tol",
            type=per_tensor,
            metavar="[NAME:]T",
            help="use Polygraphy's rule (1e-5)",
            **_MANY,
        )
        for letter, word in (("a", "abs"), ("r", "rel"))
    ),
    Flag("--fail-fast", action="store_true", help="stop comparing after the first input that fails"),
    *(
        Flag(f"--{runner}{kind}-outputs", metavar="NAME", help=f"tensors that {who} {text}", **_MANY)
        for runner, who in (("trt", "the engine"), ("onnx", "ONNX Runtime"))
        for kind, text in (
            ("", "returns too: names, patterns, or `mark all`"),
            ("-exclude", "leaves out of those"),
        )
    ),
)
REPORT = Flag("--report", metavar="F", help="also write the result, as .json or as an .html page")
CHECKING = (
    Flag(
        "--fail-code", type=int, metavar="N", help="only these exit codes of the check are failures", **_MANY
    ),
    Flag("--ignore-fail-code", type=int, metavar="N", help="these exit codes are no failures", **_MANY),
    Flag("--fail-regex", metavar="R", help="a failure's output must match these", **_MANY),
    Flag("--show-output", action="store_true", help="print the check's output"),
    Flag("--iter-artifact", metavar="F", help="the name of each round's file"),
    Flag(
        "--check", nargs=argparse.REMAINDER, help="all that follows is a command that exits 0 for a good file"
    ),
)
