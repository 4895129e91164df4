"""The commands that describe a model, an engine, saved data or the machine."""

from tensorkiln.cli.commands.rows import MODEL, Command, common, written
from tensorkiln.cli.flags import MANY, Flag, Noted, Section, own, switch
from tensorkiln.cli.flags import polygraphy as pg

COMMANDS = (
    Command(
        "inspect model",
        "describe a model, or an engine's steps with their ONNX nodes",
        "MODEL",
        "model.onnx --show layers attrs",
        "inspect",
        (
            common(
                Flag("model", help=f"an engine, {MODEL}"),
                Flag("--show", choices=["layers", "attrs", "weights"], help="list these too", **MANY),
                Flag(
                    "--display-as",
                    "--convert-to",
                    choices=["trt"],
                    help="as the engine's steps, with untimed tactics",
                ),
                pg.SHAPE_INFERENCE,
                switch("--ignore-external-data", help="list weights without reading them"),
                pg.DATA_FOLDER,
                pg.MODEL_TYPE,
                pg.ONNX_INFERENCE,
            ),
            Section("with --display-as trt", (own.TARGET, *own.TYPES[:3], pg.INPUT_SHAPES, own.CUSTOM_OPS)),
            pg.LOGGING,
        ),
    ),
    Command(
        "inspect data",
        "describe saved inputs or outputs",
        "F",
        "outputs.json --histogram",
        "data:inspect",
        (
            common(
                Flag("path", help="Polygraphy's .json, a folder of those, or .npz"),
                switch("-a", "--all", help="every iteration, and not only the first"),
                switch("-s", "--show-values", help="print the elements"),
                switch("--histogram", help="draw their distribution"),
                Flag(
                    "-n",
                    "--num-items",
                    type=int,
                    default=3,
                    metavar="N",
                    help="at each end of an axis; -1 for all (3)",
                ),
                Flag("--line-width", type=int, default=75, metavar="N", help="-1 for no limit (75)"),
            ),
            pg.LOGGING,
        ),
    ),
    Command(
        "inspect capability",
        "say which of a model's nodes cannot be built, and why",
        "MODEL",
        "model.onnx",
        "lint:capability",
        (
            common(
                Flag("model", help=MODEL),
                Flag("-o", "--output", metavar="DIR", help="also write the result there, as results.txt"),
                pg.INPUT_SHAPES,
                pg.DATA_FOLDER,
                own.CUSTOM_OPS,
                Noted("--with-partitioning", "a model is built whole or not at all"),
            ),
            pg.LOGGING,
        ),
    ),
    Command(
        "check lint",
        "find a model's invalid and unused nodes",
        "MODEL",
        "model.onnx -o report.json",
        "lint",
        (
            common(
                Flag("model", help=MODEL),
                written("also write the findings, as JSON", required=False),
                pg.INPUT_SHAPES,
                pg.PROVIDERS,
                pg.DATA_FOLDER,
            ),
            pg.DATA,
            pg.LOGGING,
        ),
        concludes=True,
    ),
    Command(
        "doctor",
        "show the CPU, the GPU, the driver, the cache, and what is missing",
        "",
        "",
        "doctor",
        (common(*pg.LOGGING.flags),),
    ),
)
