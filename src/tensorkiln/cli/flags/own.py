"""The flags that are tensorkiln's own, or that trtexec and Polygraphy spell alike."""

from tensorkiln.cli.flags import Flag, Section, switch
from tensorkiln.cli.flags.values import amount

_TYPES = {
    "fp16": "float16 products",
    "bf16": "bfloat16 products",
    "tf32": "TF32 products (CUDA)",
    "int8": "INT8 products, with a 16-bit type for the other layers",
    "fp8": "FP8 products (sm_89 and later), with a 16-bit type for the other layers",
}
BOUNDS = {"min": "smallest", "opt": "usual", "max": "largest"}

TARGET = Flag(
    "--target",
    help="cpu, cuda, or one kind such as cpu:avx2 or cuda:sm_87 (default: the GPU if there is one)",
)
TYPES = tuple(
    Flag(f"--{name}", dest="types", action="append_const", const=name, default=[], help=f"permit {text}")
    for name, text in _TYPES.items()
)
CUSTOM_OPS = Flag(
    "--custom-ops", action="append", default=[], metavar="F.py", help="a file that defines operators"
)
STRIP = switch(
    "--strip-plan", "--stripWeights", "--weightless", help="write the engine without the model's weights"
)
WEIGHTS = Flag(
    "--weights", "--refitFromOnnx", metavar="F", help="weights for an engine: a stripped one needs them"
)
MAX_ERROR = Flag(
    "--max-error", type=amount, metavar="E", help="the limit on relative error (16 bits: 0.02, 8 bits: 0.05)"
)
REPORT = Flag("--report", metavar="F", help="also write the result, as .json or as an .html page")
BUILDING = Section(
    "building",
    (
        TARGET,
        *TYPES,
        Flag(
            "--precision-plan",
            metavar="F.json",
            help="take each layer's precision, and the calibration, from a plan",
        ),
        Flag("--save-precision-plan", metavar="F.json", help="write the plan that was used"),
        MAX_ERROR,
        switch("--refittable", "--refit", help="let the engine's weights be replaced"),
        STRIP,
        CUSTOM_OPS,
    ),
)
