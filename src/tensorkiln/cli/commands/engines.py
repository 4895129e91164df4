"""The commands that make, run and time engines."""

from tensorkiln.cli.commands.rows import BUILT, MODEL, USUAL, Command, common, how_many, written
from tensorkiln.cli.flags import Flag, Section, own, switch, trtexec, values
from tensorkiln.cli.flags import polygraphy as pg

_LOADING = (
    Flag("--target", help="cpu or cuda, to rebuild an engine that is for the other"),
    how_many("--threads", "CPU threads (one for each core; in an actor of infer, 1)"),
    own.WEIGHTS,
)


COMMANDS = (
    Command(
        "run",
        "build an engine, time it, and check it against the model",
        "MODEL",
        "model.onnx --input-shapes 'image:[1,3,224,224]' --report report.json",
        "run",
        (
            common(
                Flag(
                    "model",
                    help=f"{MODEL}; or an engine, which is checked only with --onnxrt or --load-outputs",
                ),
                own.REPORT,
            ),
            pg.RUNNERS,
            pg.CHECKS,
            pg.TOLERANCES,
            Section("building", (own.WEIGHTS,)),
            *BUILT,
        ),
        f"model {USUAL} --max-error --load-outputs",
        concludes=True,
    ),
    Command(
        "build",
        "write an engine",
        "MODEL -o F",
        "model.onnx --fp16 -o model.engine",
        "build",
        (common(Flag("model", help=MODEL), written("the engine file to write")), *BUILT),
        f"model -o {USUAL} --refittable",
    ),
    Command(
        "convert",
        "write an engine, or an ONNX model in lower precision",
        "MODEL -o F",
        "model.onnx --int8 --load-inputs samples/ -o quantised.onnx",
        "build:convert",
        (
            common(
                Flag("model", help=MODEL),
                written("the file to write"),
                Flag(
                    "--convert-to",
                    choices=["onnx", "trt"],
                    help="by default, a name that ends in .onnx means onnx",
                ),
            ),
            Section(
                "what is written",
                (
                    pg.TO_FP16,
                    pg.SHAPE_INFERENCE,
                    *pg.EXTERNAL_DATA,
                    *pg.marked_outputs("onnx-", "the model returns"),
                    *pg.marked_outputs("trt-", "the engine returns too"),
                ),
            ),
            *BUILT,
        ),
        f"model -o --convert-to {USUAL}",
    ),
    Command(
        "refit",
        "give an engine new weights, without building it again",
        "ENGINE WEIGHTS -o F",
        "model.engine tuned.safetensors -o tuned.engine",
        "refit",
        (
            common(
                Flag("engine", help="one that was built with --refittable"),
                Flag(
                    "weights",
                    help="an .onnx, .safetensors or .npz file, or a folder of .npy files, with any of them",
                ),
                written("the engine file to write, which may be the same"),
                *pg.SAMPLES,
                switch("--keep-ranges", help="8-bit layers keep their calibration"),
                own.STRIP,
            ),
            pg.LOGGING,
        ),
    ),
    Command(
        "infer",
        "run a whole data set, on this machine or on Ray; run it again to resume",
        "ENGINE --inputs PATH -o OUT",
        "model.engine --inputs texts.parquet -o embeddings/",
        "infer",
        (
            common(
                Flag("engine", help="an engine file"),
                Flag(
                    "--inputs",
                    required=True,
                    metavar="PATH",
                    help="a folder of .npz or .npy files; or Parquet, with a column for each input",
                ),
                Flag("-o", "--output", required=True, metavar="OUT", help="the folder for the results"),
                how_many("--batch-size", "the most rows in one call (what the profile was tuned for, or 32)"),
                how_many("--part-size", "how many records are saved at a time (1024)", 1024),
                switch("--retry-failed", help="when resuming, do the parts with bad records again"),
                *_LOADING,
                own.CUSTOM_OPS,
            ),
            Section(
                "Ray",
                (
                    Flag(
                        "--ray",
                        nargs="?",
                        const="",
                        metavar="ADDRESS",
                        help="run on that cluster; or with no address, on a new local one",
                    ),
                    how_many("--actors", "how many copies of the engine run (as many as fit)"),
                    Flag(
                        "--gpus-per-actor",
                        type=values.amount,
                        metavar="N",
                        help="may be a fraction (1 for the target cuda, else 0)",
                    ),
                ),
            ),
            pg.LOGGING,
        ),
    ),
    Command(
        "serve",
        "answer HTTP requests from this machine, with Ray Serve",
        "ENGINE",
        "model.engine --port 8000",
        "serve",
        (
            common(
                Flag("engine", help="an engine file"),
                how_many("--port", "on 127.0.0.1 (8000)", 8000),
                how_many("--batch-size", "the most requests that run together (32)", 32),
                Flag(
                    "--max-request-size",
                    type=values.size,
                    default=2**23,
                    metavar="SIZE",
                    help="larger bodies are refused (8M)",
                ),
                *_LOADING,
            ),
            pg.LOGGING,
        ),
    ),
    Command(
        "bench",
        "time and profile an engine, with trtexec's flags",
        "--onnx=F | --loadEngine=F",
        "--onnx=model.onnx --shapes=image:1x3x224x224 --dumpProfile",
        "bench",
        (
            trtexec.MODEL,
            own.BUILDING,
            trtexec.PRECISION,
            trtexec.TUNING,
            trtexec.ENGINE,
            trtexec.TIMING,
            trtexec.REPORTING,
            trtexec.ACCURACY,
        ),
        "--onnx --loadEngine --saveEngine --target --fp16 --int8 --best --shapes --dumpProfile",
        abbreviates=False,
    ),
)
