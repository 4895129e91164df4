"""Every command, with its flags."""

from typing import Any, NamedTuple

from tensorkiln.cli.flags import MANY, Flag, Noted, Section, own, switch, trtexec, values
from tensorkiln.cli.flags import polygraphy as pg


class Command(NamedTuple):
    """`entry` is MODULE[:FUNCTION]. The help lists the `common` flags first. One that `concludes` ends in a
    line that says PASSED or FAILED."""

    name: str
    summary: str
    usage: str
    example: str
    entry: str
    sections: tuple[Section, ...]
    common: str = ""
    abbreviates: bool = True
    concludes: bool = False
    aliases: tuple[str, ...] = ()

    @property
    def flags(self) -> list[Flag]:
        return [flag for section in self.sections for flag in section.flags]


_UNSET = (
    "model target precision_plan save_precision_plan max_error calibration_cache calibration_method level "
    "workspace precision_constraints load_timing_cache save_timing_cache weights model_type external_data_dir "
    "log_file data_loader_script data_loader_func_name seed iterations int_min int_max float_min float_max "
    "against optimization_profile save_inputs save_outputs"
)
_EMPTY = (
    "notes custom_ops types layer_precisions output_types pools tensor_dtypes shapes min_shapes opt_shapes "
    "max_shapes load_inputs load_outputs val_range runners providers"
)
#: What shared code reads, for the commands that have no flag for it.
DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(_UNSET.split()),
    **dict.fromkeys(_EMPTY.split(), ()),
    **dict.fromkeys(("refittable", "strongly_typed", "noBuilderCache"), False),
    **dict.fromkeys(("verbose", "quiet"), 0),
}
GROUPS = {
    "debug": "find where error is made, and what to do about it",
    "inspect": "describe a model, an engine or saved data",
    "surgeon": "edit an ONNX model",
    "check": "find what is wrong with an ONNX model",
    "data": "join files of saved inputs or outputs",
}

_MODEL = "an .onnx file, or hf:OWNER/REPO/FILE"
_BUILT = (own.BUILDING, pg.SHAPES, pg.DATA, pg.BUILDER, pg.LOGGING)
_USUAL = "--target --fp16 --int8 --input-shapes --load-inputs"


def _own(*flags: Flag) -> Section:
    return Section("common flags", flags)


def _output(text: str, required: bool = True) -> Flag:
    return Flag("-o", "--output", required=required, metavar="F", help=text)


def _count(name: str, text: str, default: int | None = None) -> Flag:
    return Flag(name, type=values.positive, default=default, metavar="N", help=text)


def _surgery(*flags: Flag) -> tuple[Section, ...]:
    files = Section(
        "files",
        (pg.DATA_FOLDER, *pg.EXTERNAL_DATA, pg.TO_FP16, own.MAX_ERROR, pg.ONNX_INFERENCE, own.CUSTOM_OPS),
    )
    return _own(Flag("model", help=_MODEL), _output("the model to write"), *flags), files, pg.LOGGING, pg.DATA


_DATA_FILES = (
    _own(Flag("paths", nargs="+", help="files or folders of saved data"), _output("the file to write")),
    pg.LOGGING,
)
_LOADING = (
    Flag("--target", help="cpu or cuda, to rebuild an engine that is for the other"),
    _count("--threads", "CPU threads (one for each core; in an actor of infer, 1)"),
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
            _own(
                Flag(
                    "model",
                    help=f"{_MODEL}; or an engine, which is checked only with --onnxrt or --load-outputs",
                ),
                own.REPORT,
            ),
            pg.RUNNERS,
            pg.CHECKS,
            pg.TOLERANCES,
            Section("building", (own.WEIGHTS,)),
            *_BUILT,
        ),
        f"model {_USUAL} --max-error --load-outputs",
        concludes=True,
    ),
    Command(
        "build",
        "write an engine",
        "MODEL -o F",
        "model.onnx --fp16 -o model.engine",
        "build",
        (_own(Flag("model", help=_MODEL), _output("the engine file to write")), *_BUILT),
        f"model -o {_USUAL} --refittable",
    ),
    Command(
        "convert",
        "write an engine, or an ONNX model in lower precision",
        "MODEL -o F",
        "model.onnx --int8 --load-inputs samples/ -o quantised.onnx",
        "build:convert",
        (
            _own(
                Flag("model", help=_MODEL),
                _output("the file to write"),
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
            *_BUILT,
        ),
        f"model -o --convert-to {_USUAL}",
    ),
    Command(
        "refit",
        "give an engine new weights, without building it again",
        "ENGINE WEIGHTS -o F",
        "model.engine tuned.safetensors -o tuned.engine",
        "refit",
        (
            _own(
                Flag("engine", help="one that was built with --refittable"),
                Flag(
                    "weights",
                    help="an .onnx, .safetensors or .npz file, or a folder of .npy files, with any of them",
                ),
                _output("the engine file to write, which may be the same"),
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
            _own(
                Flag("engine", help="an engine file"),
                Flag(
                    "--inputs",
                    required=True,
                    metavar="PATH",
                    help="a folder of .npz or .npy files; or Parquet, with a column for each input",
                ),
                Flag("-o", "--output", required=True, metavar="OUT", help="the folder for the results"),
                _count("--batch-size", "the most rows in one call (what the profile was tuned for, or 32)"),
                _count("--part-size", "how many records are saved at a time (1024)", 1024),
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
                    _count("--actors", "how many copies of the engine run (as many as fit)"),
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
            _own(
                Flag("engine", help="an engine file"),
                _count("--port", "on 127.0.0.1 (8000)", 8000),
                _count("--batch-size", "the most requests that run together (32)", 32),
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
    Command(
        "debug blame",
        "name the nodes where error is made, with the cause and the cure",
        "MODEL",
        "model.onnx --fp16 --load-inputs inputs.npz",
        "blame",
        (
            _own(
                Flag("model", help=f"{_MODEL}; or an engine"),
                Flag("--against", metavar="OTHER.onnx", help="take this version of the model as the truth"),
                pg.LOAD_OUTPUTS,
                own.REPORT,
            ),
            Section("building", (own.WEIGHTS,)),
            *_BUILT,
        ),
        f"model {_USUAL}",
        concludes=True,
    ),
    Command(
        "debug precision",
        "find the fastest mix of precisions that meets an error budget",
        "MODEL",
        "model.onnx --int8 --max-error 0.05 --load-inputs samples/ -o model.engine",
        "precision",
        (
            _own(
                Flag("model", help=_MODEL),
                _output("the engine to write (MODEL.engine); its plan goes beside it", required=False),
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
            *_BUILT,
        ),
        f"model {_USUAL} --max-error",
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
            _own(
                Flag("model", help=_MODEL),
                _output("the model to write; its inputs go beside it", required=False),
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
            *_BUILT,
        ),
        f"model -o {_USUAL}",
        abbreviates=False,
        concludes=True,
    ),
    Command(
        "inspect model",
        "describe a model, or an engine's steps with their ONNX nodes",
        "MODEL",
        "model.onnx --show layers attrs",
        "inspect",
        (
            _own(
                Flag("model", help=f"an engine, {_MODEL}"),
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
            _own(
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
            _own(
                Flag("model", help=_MODEL),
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
        "surgeon sanitize",
        "fold constants, fix shapes, and remove what is unused",
        "MODEL -o F",
        "model.onnx --fold-constants -o folded.onnx",
        "surgeon:sanitize",
        _surgery(
            switch("--fold-constants", help="compute what depends on no input"),
            Flag(
                "--override-input-shapes",
                "--override-inputs",
                type=values.open_shape,
                metavar="NAME:[N,...]",
                help="other shapes for the inputs; a size may be a name",
                **MANY,
            ),
            switch("--cleanup", help="remove unused nodes and weights"),
            Noted("--toposort", "nodes are always put in order"),
            *pg.marked_outputs("", "the model returns"),
            Flag(
                "--num-passes",
                "--num-const-fold-passes",
                type=values.positive,
                metavar="N",
                help="how often to fold (until nothing changes)",
            ),
            switch("--no-fold-shapes", help="keep Shape nodes"),
            Flag(
                "--fold-size-threshold",
                type=values.size,
                metavar="SIZE",
                help="make no constant larger than this",
            ),
            Noted("--partitioning=", "folding always goes on around a node that it cannot compute"),
            Noted("--no-per-pass-shape-inference", "inference leaves the weights out, so it costs little"),
            switch("--no-shape-inference", help="use only the shapes that the model states"),
            pg.FALLBACK_SHAPES,
        ),
    ),
    Command(
        "surgeon extract",
        "cut out the part between some tensors",
        "MODEL -o F",
        "model.onnx --inputs 'relu_3:auto:auto' --outputs pooled:auto -o part.onnx",
        "surgeon:extract",
        _surgery(
            Flag(
                "--inputs",
                type=values.cut_input,
                metavar="NAME:SHAPE:TYPE",
                help="auto may stand for the shape or the type",
                **MANY,
            ),
            Flag(
                "--outputs",
                type=values.typed_name,
                metavar="NAME:TYPE",
                help="auto may stand for the type",
                **MANY,
            ),
            Flag(
                "--model-input-shapes",
                "--model-inputs",
                dest="shapes",
                action="extend",
                help="the shapes that auto follows from",
                **pg.SHAPE_LIST,
            ),
            Noted("--shape-inference --do-shape-inference", "shapes are always inferred"),
            pg.FALLBACK_SHAPES,
        ),
    ),
    Command(
        "surgeon insert",
        "put one node in place of what lies between some tensors",
        "MODEL -o F",
        "model.onnx --op LeakyRelu --inputs conv_out --outputs relu_out --attrs alpha=0.1 -o edited.onnx",
        "surgeon:insert",
        _surgery(
            Flag("--op", required=True, help="Operator, or domain.Operator"),
            Flag("--inputs", metavar="NAME", help="the tensors that it takes", required=True, **MANY),
            Flag(
                "--outputs",
                metavar="NAME",
                help="the tensors that it gives; one that it also takes gets a new name",
                required=True,
                **MANY,
            ),
            Flag("--name", help="the node's name"),
            Flag(
                "--attrs", type=values.attribute, metavar="NAME=VALUE", help='1, 1.0, "text" or [1,2]', **MANY
            ),
            pg.SHAPE_INFERENCE,
        ),
    ),
    Command(
        "check lint",
        "find a model's invalid and unused nodes",
        "MODEL",
        "model.onnx -o report.json",
        "lint",
        (
            _own(
                Flag("model", help=_MODEL),
                _output("also write the findings, as JSON", required=False),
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
        "data concat",
        "append the iterations of several files",
        "F... -o F",
        "monday.json tuesday.json -o both.json",
        "data:concat",
        _DATA_FILES,
    ),
    Command(
        "data merge",
        "unite the tensors of input and output files into an inputs file",
        "F... -o F",
        "inputs.json layerwise_outputs.json -o layerwise_inputs.json",
        "data:merge",
        _DATA_FILES,
        aliases=("to-input",),
    ),
    Command(
        "doctor",
        "show the CPU, the GPU, the driver, the cache, and what is missing",
        "",
        "",
        "doctor",
        (_own(*pg.LOGGING.flags),),
    ),
)
