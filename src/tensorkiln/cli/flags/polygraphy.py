"""Polygraphy's flags, in the groups that its commands share."""

import argparse

from tensorkiln.cli.flags import MANY, Flag, Noted, Refused, Section, switch, values
from tensorkiln.cli.flags.own import BOUNDS
from tensorkiln.cli.flags.values import amount, count, per_tensor

LOGGING = Section(
    "logging",
    (
        Flag("-v", "--verbose", action="count", default=0, help="show each fusion, and each tactic's time"),
        Flag("-q", "--quiet", action="count", default=0, help="show only warnings; twice, only errors"),
        Flag("--silent", dest="quiet", action="store_const", const=3, help="show nothing"),
        Flag("--log-file", metavar="F", help="write there, and not to the terminal"),
        Noted("--log-format* --verbosity*", "logging is set with -v and -q"),
    ),
)
DATA_FOLDER = Flag(
    "--external-data-dir",
    "--load-external-data",
    "--ext",
    metavar="DIR",
    help="where the model's external data is",
)
MODEL_TYPE = Flag(
    "--model-type",
    type=values.one_of("onnx", "engine"),
    metavar="onnx|engine",
    help="what the file must be; its content decides otherwise",
)
SHAPE_LIST = {"nargs": "+", "type": values.polygraphy_shape, "default": [], "metavar": "NAME:[N,...]"}
INPUT_SHAPES = Flag(
    "--input-shapes",
    "--inputs",
    "--model-input-shapes",
    "--model-inputs",
    dest="shapes",
    action="extend",
    help="exactly these shapes; for an input that is a list of integers, its values",
    **SHAPE_LIST,
)
SHAPES = Section(
    "the model and its shapes",
    (
        INPUT_SHAPES,
        *(
            Flag(
                f"--trt-{bound}-shapes",
                dest=f"{bound}_shapes",
                action="append",
                help=f"the {word} shapes to accept; repeat for more profiles",
                **SHAPE_LIST,
            )
            for bound, word in BOUNDS.items()
        ),
        Flag(
            "--tensor-dtypes",
            "--tensor-datatypes",
            type=values.typed_name,
            metavar="NAME:TYPE",
            help="other types for the engine's inputs and outputs",
            **MANY,
        ),
        MODEL_TYPE,
        DATA_FOLDER,
    ),
)
SAMPLES = (
    Flag(
        "--load-inputs",
        "--load-input-data",
        metavar="F",
        help="sample inputs: .npz, .npy, Polygraphy's .json, or a folder of them",
        **MANY,
    ),
    Flag("--data-loader-script", metavar="F.py[:FUNCTION]", help="a function that yields sample inputs"),
    Flag("--data-loader-func-name", metavar="FUNCTION", help="the name of that function (load_data)"),
)
DATA = Section(
    "input data",
    (
        *SAMPLES,
        Flag(
            "--seed", type=count, metavar="N", help="generate inputs as Polygraphy does, from this seed (1)"
        ),
        Flag(
            "--val-range",
            type=per_tensor(values.value_range),
            metavar="[NAME:][MIN,MAX]",
            help="the range of generated inputs ([0,1])",
            **MANY,
        ),
        *(
            Flag(
                f"--{kind}-{end}",
                type=convert,
                metavar="X",
                help=f"the {word} {kind} where no range is given",
            )
            for kind, convert in (("int", int), ("float", values.real))
            for end, word in (("min", "least"), ("max", "greatest"))
        ),
        Flag("--iterations", "--iters", type=values.positive, metavar="N", help="how many inputs (1)"),
        Noted("--data-loader-backend-module=", "inputs are always NumPy's arrays"),
    ),
)
BUILDER = Section(
    "calibration and tuning",
    (
        Flag(
            "--calibration-cache",
            metavar="F",
            help="in TensorRT's format: read if it exists, and written if not",
        ),
        Flag(
            "--calibration-method",
            choices=["minmax", "percentile", "entropy", "mse"],
            help="how ranges are clipped (minmax)",
        ),
        Flag(
            "--calib-base-cls",
            "--calibration-base-class",
            dest="calibration_method",
            type=values.calibrator,
            metavar="CLASS",
            help="the calibration method, by the name of TensorRT's class",
        ),
        Flag(
            "--layer-precisions",
            type=values.typed_name,
            metavar="NODE:TYPE",
            help="set the type of the nodes that match a name or a pattern",
            **MANY,
        ),
        Flag(
            "--precision-constraints",
            choices=["none", "prefer", "obey"],
            help="obey fails if a node cannot have its type, and none leaves those types out (prefer)",
        ),
        switch("--strongly-typed", help="keep exactly the model's types"),
        Flag(
            "--pool-limit",
            "--memory-pool-limit",
            dest="pools",
            type=values.pool,
            metavar="workspace:SIZE",
            help="cap the memory that a tactic takes for itself",
            **MANY,
        ),
        Flag(
            "--workspace",
            type=values.size,
            metavar="SIZE",
            help="the workspace pool, as older releases set it",
        ),
        Flag(
            "--builder-optimization-level",
            dest="level",
            type=int,
            choices=range(6),
            metavar="0..5",
            help="how many tactics are timed (3)",
        ),
        Flag(
            "--load-timing-cache", metavar="F", help="take the winning tactics from this file, if it exists"
        ),
        Flag("--save-timing-cache", metavar="F", help="add this build's winning tactics to this file"),
        Noted(
            "--tactic-sources* --preview-features* --quantization-flags* --tiling-optimization-level= "
            "--disable-compilation-cache --error-on-timing-cache-miss --decomposable-attentions*",
            "it steers the search among TensorRT's kernels",
        ),
        Noted("--sparse-weights", "weights are always dense"),
        Noted(
            "--version-compatible --exclude-lean-runtime --hardware-compatibility-level=",
            "every engine rebuilds itself for other hardware or another release",
        ),
        Noted("--max-aux-streams= --allocation-strategy=", "it is a hint to TensorRT's runtime"),
        Noted("--direct-io --onnx-flags* --plugin-instancenorm", "it is a switch of TensorRT's parser"),
        Noted("--profiling-verbosity=", "an engine always has its full description"),
        Refused("--use-dla --allow-gpu-fallback", "it needs NVIDIA's DLA hardware"),
        Refused("--trt-safety-restricted", "it needs TensorRT's certified runtime"),
        Refused(
            "--plugins --pluginref", "plugins are binaries for TensorRT; define operators with --custom-ops"
        ),
        Refused(
            "--tf --tftrt --use-tftrt --ckpt --tf-outputs --freeze-graph --opset",
            "only ONNX models are read; convert the model with tf2onnx",
        ),
        Refused(
            "--save-tactics --load-tactics --save-tactic-replay --load-tactic-replay",
            "use --save-timing-cache and --load-timing-cache",
        ),
        Refused(
            "--trt-config-script --trt-config-postprocess-script --trt-network-postprocess-script --trt-cpps --trt-npps",
            "such a script handles TensorRT's objects; call tensorkiln.trt from a script of your own",
        ),
        Refused("--weight-streaming --weight-streaming-budget", "weights stay on the device"),
        Refused("--tensor-formats --all-tensor-formats", "buffers are always row-major"),
        Refused("--all-tensor-dtypes --all-tensor-datatypes", "name the tensors in --tensor-dtypes"),
        Refused(
            "--mark-debug --mark-unfused-tensors-as-debug-tensors",
            "use `run --trt-outputs`, which sees inside fused kernels",
        ),
        Refused("--quantile --regression-cutoff", "choose how ranges are clipped with --calibration-method"),
    ),
)
LOAD_OUTPUTS = Flag(
    "--load-outputs", "--load-results", metavar="F", help="saved outputs: Polygraphy's .json, or .npz", **MANY
)
PROVIDERS = Flag(
    "--providers",
    "--execution-providers",
    metavar="NAME",
    help="ONNX Runtime's execution providers (cpu)",
    **MANY,
)


def marked_outputs(prefix: str, who: str) -> tuple[Flag, ...]:
    texts = {
        "": f"tensors that {who}: names, patterns, or `mark all`",
        "exclude-": "tensors to leave out, the model's own outputs too",
    }
    return tuple(
        Flag(f"--{prefix}{kind}outputs", metavar="NAME", help=text, **MANY) for kind, text in texts.items()
    )


RUNNERS = Section(
    "runners",
    (
        *(
            Flag(*names, dest="runners", action="append_const", const=runner, default=[], help=text)
            for names, runner, text in (
                (("--trt", "--engine"), "tensorkiln", "run our engine; with no runner named, both run"),
                (
                    ("--onnxrt",),
                    "onnxrt",
                    "run ONNX Runtime; under a tolerance, the later runner is the reference",
                ),
            )
        ),
        PROVIDERS,
        *marked_outputs("trt-", "the engine returns too"),
        *marked_outputs("onnx-", "ONNX Runtime returns too"),
        Flag("--save-engine", metavar="F", help="write the engine, if it passes"),
        Flag("--optimization-profile", type=count, metavar="N", help="generate inputs for this profile"),
        Flag("--warm-up", type=count, default=1, metavar="N", help="runs before the latency is measured (1)"),
        Flag("--save-inputs", "--save-input-data", metavar="F.json", help="write the inputs"),
        Flag("--save-outputs", "--save-results", metavar="F.json", help="write each runner's outputs"),
        Noted("--sequential-runners --use-subprocess", "runners take turns, in this process"),
        Noted("--graph-optimization-level=", "ONNX Runtime runs the model as it is written"),
        Refused("--gen --gen-script", "no script is generated; call tensorkiln.build from one of your own"),
        Refused("--save-onnx --fp-to-fp16", "write the edited model with `tensorkiln convert`, and run that"),
        Refused("--trt-outputs-by-type --onnx-outputs-by-type", "choose tensors by name or pattern"),
    ),
)
_RULES = (
    "simple",
    "indices",
    "l2",
    "cosine_similarity",
    "psnr",
    "snr",
    "distance_metrics",
    "quality_metrics",
)
_SETTINGS = (
    (("--atol", "--abs-tol"), "atol", amount, "the absolute tolerance (1e-5)"),
    (("--rtol", "--rel-tol"), "rtol", amount, "the relative tolerance (1e-5)"),
    (
        ("--check-error-stat",),
        "check_error_stat",
        values.one_of("elemwise", "max", "mean", "median", "quantile"),
        "what the tolerances limit: elemwise, max, mean, median or quantile",
    ),
    (("--error-quantile",), "error_quantile", values.fraction, "which quantile (0.99)"),
    (("--index-tolerance",), "index_tolerance", count, "how far an index may move (0)"),
    (("--l2-threshold", "--l2-tolerance"), "l2", amount, "the greatest L2 distance (1e-5)"),
    (
        ("--cosine-similarity-threshold",),
        "cosine_similarity",
        values.real,
        "the least cosine similarity (0.997)",
    ),
    (("--psnr-threshold", "--psnr-tolerance"), "psnr", values.real, "the least PSNR (30)"),
    (("--snr-threshold", "--snr-tolerance"), "snr", values.real, "the least SNR (20)"),
)
TOLERANCES = Section(
    "Polygraphy's rules, any of which replaces the verdict",
    (
        *(
            Flag(*names, dest=dest, type=per_tensor(convert), metavar="[NAME:]X", help=text, **MANY)
            for names, dest, convert, text in _SETTINGS
        ),
        Flag("--compare", "--compare-func", choices=_RULES, metavar="RULE", help=", ".join(_RULES), **MANY),
        Flag(
            "--postprocess",
            "--postprocess-func",
            type=per_tensor(values.top_k),
            metavar="[NAME:]top-K[,axis=A]",
            help="compare the indices of the largest elements",
            **MANY,
        ),
        switch("--infinities-compare-equal", help="equal infinities are no difference"),
        Refused(
            "--compare-func-script --postprocess-func-script",
            "such a script handles Polygraphy's objects; use the runner plugin",
        ),
        Refused(
            "--save-heatmaps --show-heatmaps --save-error-metrics-plot --show-error-metrics-plot "
            "--save-accuracy-results",
            "--report writes the results, as JSON or as a page with plots",
        ),
    ),
)
CHECKS = Section(
    "checks",
    (
        LOAD_OUTPUTS,
        switch("--no-shape-check", help="transpose or reshape a reference of another shape"),
        switch("--validate", help="fail on NaN or infinity"),
        switch("--fail-fast", help="stop comparing after the first input that fails"),
    ),
)
CHECKING = Section(
    "a command as the judge",
    (
        Flag(
            "--check",
            "--check-inference",
            nargs=argparse.REMAINDER,
            help="all that follows is a command that exits 0 for a good file",
        ),
        Flag(
            "--fail-code",
            "--fail-returncode",
            type=int,
            metavar="N",
            help="only these exit codes fail",
            **MANY,
        ),
        Flag(
            "--ignore-fail-code",
            "--ignore-fail-returncode",
            type=int,
            metavar="N",
            help="these exit codes always pass",
            **MANY,
        ),
        Flag("--fail-regex", metavar="R", help="a failure's output must match one of these", **MANY),
        switch("--show-output", help="print the command's output in every round"),
        switch("--hide-fail-output", help="print no output of the command, even when it fails"),
        Flag("--iter-artifact", "--intermediate-artifact", metavar="F", help="the name of each round's file"),
        switch("--no-remove-intermediate", help="leave the last round's file"),
        Flag("--iter-info", "--iteration-info", metavar="F.json", help="write the round's number there"),
        Flag("--artifacts", metavar="F", help="files to sort into good and bad after each round", **MANY),
        Flag(
            "--art-dir",
            "--artifacts-dir",
            default="polygraphy_artifacts",
            metavar="DIR",
            help="the folder for the artifacts (%(default)s)",
        ),
        Flag(
            "--save-debug-replay",
            default="polygraphy_debug_replay.json",
            metavar="F",
            help="record each round's result (%(default)s)",
        ),
        Flag("--load-debug-replay", metavar="F", help="skip the rounds that are recorded there"),
    ),
)
EXTERNAL_DATA = (
    Flag(
        "--save-external-data",
        "--external-data-path",
        nargs="?",
        const="",
        metavar="NAME",
        help="write the weights to a file beside the model, as is done past 2 GB",
    ),
    Flag(
        "--external-data-size-threshold",
        type=values.size,
        default=1024,
        metavar="SIZE",
        help="smaller weights stay in the model (1K)",
    ),
    Noted("--no-save-all-tensors-to-one-file", "external data goes to one file"),
)
TO_FP16 = switch(
    "--fp-to-fp16",
    help="rewrite the model's floats as float16, but for its inputs and outputs, and give the error",
)
SHAPE_INFERENCE = switch(
    "--shape-inference", "--do-shape-inference", help="infer the shapes of inner tensors"
)
FALLBACK_SHAPES = switch(
    "--force-fallback-shape-inference", help="find shapes by running the model, which makes them static"
)
ONNX_INFERENCE = Noted("--no-onnxruntime-shape-inference", "shapes always come from ONNX's own inference")
