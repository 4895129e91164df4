"""The commands that find where error is made."""

from tensorkiln.cli.commands.rows import BUILT, MODEL, USUAL, Command, common, written
from tensorkiln.cli.flags import Flag, Noted, Section, own, switch, values
from tensorkiln.cli.flags import polygraphy as pg

COMMANDS = (
    Command(
        "debug blame",
        "name the nodes where error is made, with the cause and the cure",
        "MODEL",
        "model.onnx --fp16 --load-inputs inputs.npz",
        "blame",
        (
            common(
                Flag("model", help=f"{MODEL}; or an engine"),
                Flag("--against", metavar="OTHER.onnx", help="take this version of the model as the truth"),
                pg.LOAD_OUTPUTS,
                own.REPORT,
            ),
            Section("building", (own.WEIGHTS,)),
            *BUILT,
        ),
        f"model {USUAL}",
        concludes=True,
    ),
    Command(
        "debug precision",
        "find the fastest mix of precisions that meets an error budget",
        "MODEL",
        "model.onnx --int8 --max-error 0.05 --load-inputs samples/ -o model.engine",
        "precision",
        (
            common(
                Flag("model", help=MODEL),
                written("the engine to write (MODEL.engine); its plan goes beside it", required=False),
                Flag("--metric", metavar="top1|F.py[:FUNCTION]", help="hold the mean of this to --max-error"),
                own.REPORT,
            ),
            Section(
                "Polygraphy's order",
                (
                    Flag(
                        "--mode",
                        choices=["bisect", "linear"],
                        help="move up a prefix of the layers, found this way",
                    ),
                    Flag(
                        "--dir",
                        "--direction",
                        choices=["forward", "reverse"],
                        help="the first layers, or the last",
                    ),
                    Flag(
                        "-p",
                        "--precision",
                        type=values.precision,
                        metavar="float32|float16",
                        help="the type for those (float32)",
                    ),
                ),
            ),
            pg.CHECKING,
            *BUILT,
        ),
        f"model {USUAL} --max-error",
        abbreviates=False,
        concludes=True,
    ),
    Command(
        "debug reduce",
        "shrink a failing model to the fewest nodes that still fail",
        "MODEL -o F",
        "model.onnx --fp16 --load-inputs inputs.npz -o small.onnx",
        "reduce",
        (
            common(
                Flag("model", help=MODEL),
                written("the model to write; its inputs go beside it", required=False),
            ),
            Section(
                "the search",
                (
                    Flag(
                        "--min-good",
                        "--minimal-good",
                        metavar="F",
                        help="write the largest part that was found to pass",
                    ),
                    Flag("--mode", choices=["bisect", "linear"], help="how to cut (bisect)"),
                    switch("--no-reduce-inputs", help="cut nothing from the start"),
                    switch("--no-reduce-outputs", help="cut nothing from the end"),
                    Noted(
                        "--no-shape-inference --force-fallback-shape-inference",
                        "a cut takes the shapes that the tensors had on the failing inputs",
                    ),
                ),
            ),
            pg.CHECKING,
            *BUILT,
        ),
        f"model -o {USUAL}",
        abbreviates=False,
        concludes=True,
    ),
)
