"""The commands that edit a model, or join saved data."""

from tensorkiln.cli.commands.rows import MODEL, Command, common, written
from tensorkiln.cli.flags import MANY, Flag, Noted, Section, own, switch, values
from tensorkiln.cli.flags import polygraphy as pg


def _surgery(*flags: Flag) -> tuple[Section, ...]:
    files = Section(
        "files",
        (pg.DATA_FOLDER, *pg.EXTERNAL_DATA, pg.TO_FP16, own.MAX_ERROR, pg.ONNX_INFERENCE, own.CUSTOM_OPS),
    )
    return (
        common(Flag("model", help=MODEL), written("the model to write"), *flags),
        files,
        pg.LOGGING,
        pg.DATA,
    )


_DATA_FILES = (
    common(Flag("paths", nargs="+", help="files or folders of saved data"), written("the file to write")),
    pg.LOGGING,
)

COMMANDS = (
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
)
