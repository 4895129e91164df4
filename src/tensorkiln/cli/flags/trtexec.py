"""trtexec's flags."""

import argparse
from typing import Any

from tensorkiln.cli.flags import Flag, Noted, Refused, Section, switch, values
from tensorkiln.cli.flags.own import BOUNDS, WEIGHTS
from tensorkiln.cli.flags.values import amount, count, pause, positive


class _InGroup(argparse.Action):
    """Adds to the group that the last --profile or --refPair opened. `const` names that flag's destination."""

    def __call__(self, parser: Any, args: argparse.Namespace, entries: Any, name: str | None = None) -> None:
        groups, number = list(getattr(args, self.dest)), getattr(args, self.const)
        if number > 1000:
            parser.error(f"there is no group {number} for {name}")
        groups += [[]] * (number + 1 - len(groups))
        groups[number] = groups[number] + entries
        setattr(args, self.dest, groups)


def _noted_unless(name: str, refused: str, reason: str, why: str) -> Flag:
    def note(text: str) -> tuple[str, str]:
        if text == refused:
            raise argparse.ArgumentTypeError(f"{text} is not supported: {reason}")
        return f"{name}={text}", why

    text = f"noted, as {why}; {refused} is refused"
    return Flag(name, dest="notes", action="append", default=[], type=note, metavar="VALUE", help=text)


def _pair(on: str, off: str, dest: str, text: str) -> tuple[Flag, Flag]:
    return (
        Flag(on, dest=dest, action="store_true", default=True, help=f"{text} (the default)"),
        Flag(off, dest=dest, action="store_false", help=f"the opposite of {on}"),
    )


def _export(name: str, what: str) -> Flag:
    return Flag(f"--export{name}", metavar="F", help=f"write {what} as JSON")


_SHAPES = {"type": values.trtexec_shapes, "default": [], "metavar": "NAME:NxN,..."}
_PINS = {"type": values.trtexec_types, "action": "extend", "default": [], "metavar": "NODE:TYPE,..."}
_FILES = {
    "type": values.trtexec_files,
    "action": _InGroup,
    "const": "refPair",
    "default": [],
    "metavar": "NAME:F,...",
}
#: What only an inference that stays on the GPU has.
ON_A_GPU = "--useCudaGraph --noCudaGraph --includeDataTransfers --noDataTransfers --useSpinWait --noSpinWait"

MODEL = Section(
    "the model and its shapes",
    (
        Flag("--onnx", metavar="F", help="an .onnx file, or hf:OWNER/REPO/FILE"),
        Flag("--loadEngine", metavar="F", help="an engine, in place of --onnx"),
        Flag("--saveEngine", metavar="F", help="write the engine"),
        Flag(
            "--shapes",
            action="extend",
            help="the shapes to time; without a range, also those to build for",
            **_SHAPES,
        ),
        *(
            Flag(
                f"--{bound}Shapes",
                dest=f"{bound}_shapes",
                action=_InGroup,
                const="profile",
                help=f"the {word} shapes to accept",
                **_SHAPES,
            )
            for bound, word in BOUNDS.items()
        ),
        Flag(
            "--profile",
            type=count,
            default=0,
            metavar="N",
            help="the ranges that follow are those of this profile",
        ),
        Flag(
            "--useProfile",
            dest="optimization_profile",
            type=count,
            metavar="N",
            help="the profile to time (0)",
        ),
        *(
            Flag(
                f"--{side}IOFormats",
                type=values.io_formats,
                default=[],
                metavar="TYPE:chw,...",
                help=f"the type of all {side}s, or of each; other layouts are refused",
            )
            for side in ("input", "output")
        ),
        Refused(
            "--uff --uffInput --uffNHWC --deploy --model --output --batch --maxBatch",
            "Caffe, UFF and implicit batches are not read; export to ONNX, and give the batch in --shapes",
        ),
        Noted(
            "--explicitBatch --explicitPrecision --directIO --pluginInstanceNorm --pi --enablePluginOverride "
            "--ignoreParsedPluginLibs",
            "it is an old mode, or a switch of TensorRT's parser",
        ),
        Refused(
            "--plugins --staticPlugins --dynamicPlugins --setPluginsToSerialize",
            "plugins are binaries for TensorRT; define operators with --custom-ops",
        ),
    ),
)
PRECISION = Section(
    "precision",
    (
        Flag(
            "--best",
            dest="types",
            action="append_const",
            const="auto",
            help="permit every type that is fast here",
        ),
        switch("--noTF32", help="true FP32 products; otherwise a GPU may use TF32"),
        switch("--stronglyTyped", dest="strongly_typed", help="keep exactly the model's types"),
        Flag("--calib", dest="calibration_cache", metavar="F", help="a calibration cache to read"),
        Flag(
            "--optShapesCalib",
            action="extend",
            help="the shapes of the inputs that invented ranges come from",
            **_SHAPES,
        ),
        Flag(
            "--calibProfile",
            type=count,
            metavar="N",
            help="the profile whose opt shapes those inputs have (0)",
        ),
        Noted("--minShapesCalib= --maxShapesCalib=", "calibration runs at the opt shapes"),
        Flag(
            "--layerPrecisions", dest="layer_precisions", help="set the type of the nodes that match", **_PINS
        ),
        Flag("--layerOutputTypes", dest="output_types", help="set the type of those nodes' results", **_PINS),
        Flag(
            "--precisionConstraints",
            dest="precision_constraints",
            choices=["none", "prefer", "obey"],
            help="obey fails if a node cannot have its type, and none leaves those types out (prefer)",
        ),
        Noted("--int4", "INT4 weights come from the model's DequantizeLinear nodes, which need no flag"),
        _noted_unless("--sparsity", "force", "it would change the weights", "weights are dense"),
    ),
)
TUNING = Section(
    "tuning",
    (
        Flag(
            "--builderOptimizationLevel",
            dest="level",
            type=int,
            choices=range(6),
            metavar="0..5",
            help="how many tactics are timed (3)",
        ),
        Flag(
            "--memPoolSize",
            dest="pools",
            type=values.trtexec_pools,
            action="extend",
            default=[],
            metavar="workspace:SIZE",
            help="cap the memory that a tactic takes for itself; other pools are noted, and the DLA's refused",
        ),
        Flag(
            "--workspace",
            type=values.mebibytes,
            metavar="MiB",
            help="the workspace pool, as TensorRT 8 set it",
        ),
        Flag("--timingCacheFile", metavar="F", help="take the winning tactics from this file, and add to it"),
        switch("--noBuilderCache", help="time every tactic anew"),
        Noted(
            "--tacticSources= --preview= --avgTiming= --minTiming= --heuristic --maxTactics= "
            "--tilingOptimizationLevel= --l2LimitForTiling= --noCompilationCache --errorOnTimingCacheMiss "
            "--decomposableAttentions=",
            "it steers the search among TensorRT's kernels",
        ),
        Refused(
            "--tuneBuildRoutes --tuneBuildRouteFile --tuningSearch --tuningTimeOut --tuningCacheFile "
            "--tuningResultFile --setBuildRoute --helpBuildRoute",
            "it tunes the knobs of TensorRT's builder; raise --builderOptimizationLevel",
        ),
    ),
)
ENGINE = Section(
    "the engine",
    (
        switch("--stripAllWeights", help="--stripWeights with --refit"),
        WEIGHTS,
        switch("--dumpRefit", help="list the weights that can be replaced"),
        switch("--timeRefit", help="time a refit of them all"),
        switch("--timeDeserialize", help="time the loading of the engine, and stop"),
        switch("--dumpOptimizationProfile", help="print each input's min, opt and max shapes"),
        switch("--skipInference", "--buildOnly", help="stop after building"),
        Flag("--device", type=count, metavar="N", help="which GPU (0)"),
        Noted(
            "--versionCompatible --vc --excludeLeanRuntime --useRuntime= --leanDLLPath= --hardwareCompatibilityLevel= "
            "--tempdir= --tempfileControls= --asyncFileReader",
            "it concerns TensorRT's files; every engine here rebuilds itself for other hardware or another release",
        ),
        _noted_unless(
            "--runtimePlatform", "WindowsAMD64", "engines run on Linux", "engines are for this platform"
        ),
        Refused("--getPlanVersionOnly", "it reads TensorRT's file format; use `tensorkiln inspect model`"),
        Refused(
            "--useDLACore --allowGPUFallback --buildDLAStandalone --layerDeviceTypes --adjustForDLA "
            "--reportCapabilityDLA --uint8AsymmetricQuantizationDLA",
            "it needs NVIDIA's DLA hardware",
        ),
        Refused(
            "--safe --consistency --restricted --safetyPlugins --dumpKernelText --remoteAutoTuningConfig --cpuOnly",
            "it is for TensorRT's certified runtime (for inference on the CPU, use --target=cpu)",
        ),
        Refused("--allowWeightStreaming --weightStreamingBudget", "weights stay on the device"),
    ),
)
TIMING = Section(
    "timing",
    (
        Flag("--loadInputs", help="raw inputs, as NumPy's tofile writes them", **_FILES),
        Flag("--warmUp", type=amount, default=200, metavar="MS", help="run this long before timing (200)"),
        Flag(
            "--duration",
            type=values.duration,
            default=3,
            metavar="S",
            help="time at least this long; -1 is until Ctrl-C (3)",
        ),
        Flag(
            "--iterations",
            dest="runs",
            type=count,
            default=10,
            metavar="N",
            help="time at least this many runs (10)",
        ),
        Flag(
            "--avgRuns",
            type=positive,
            default=10,
            metavar="N",
            help="how many runs each line of the trace covers (10)",
        ),
        Flag(
            "--percentile",
            type=values.percentiles,
            default=[90, 95, 99],
            metavar="P,...",
            help="to report (90,95,99)",
        ),
        Flag("--sleepTime", type=pause, default=0, metavar="MS", help="wait before the first run"),
        Flag("--idleTime", type=pause, default=0, metavar="MS", help="wait between runs"),
        Flag(
            "--infStreams",
            "--streams",
            type=positive,
            default=1,
            metavar="N",
            help="contexts that run at once (1)",
        ),
        Noted("--threads", "each stream always has a thread of its own"),
        *_pair("--useCudaGraph", "--noCudaGraph", "graph", "replay a CUDA graph"),
        *_pair(
            "--includeDataTransfers", "--noDataTransfers", "transfers", "copy to and from the GPU in each run"
        ),
        *_pair("--useSpinWait", "--noSpinWait", "spin", "wait for the GPU without sleeping"),
        Noted(
            "--maxAuxStreams= --persistentCacheRatio= --allocationStrategy= --useManagedMemory "
            "--exposeDMA --monitorMemory",
            "it is a hint to TensorRT's runtime",
        ),
    ),
)
REPORTING = Section(
    "reports",
    (
        Flag(
            "--verbose",
            action="count",
            default=0,
            help="show each fusion, each refused one, and each tactic's time",
        ),
        switch("--dumpProfile", help="print each kernel's time, under its ONNX nodes"),
        _export("Profile", "each kernel's time"),
        Noted("--separateProfileRun", "kernels are always timed in a run of their own"),
        switch("--dumpLayerInfo", help="print the engine's kernels"),
        _export("LayerInfo", "the engine's kernels"),
        Flag(
            "--profilingVerbosity",
            choices=["layer_names_only", "detailed", "none"],
            default="layer_names_only",
            help="how much is said of each kernel",
        ),
        Noted("--nvtxMode=", "NVTX ranges are always there"),
        switch("--dumpOutput", help="print the outputs"),
        _export("Output", "the outputs"),
        switch("--dumpRawBindingsToFile", help="write each input and output as a raw file"),
        _export("Times", "the times of each run"),
        _export("Trace", "a Chrome trace of the runs and the kernels"),
        Refused(
            "--markDebug --markUnfusedTensorsAsDebugTensors --saveDebugTensors --saveAllDebugTensors",
            "use `tensorkiln run --trt-outputs NAME --save-outputs F`, which sees inside fused kernels",
        ),
    ),
)
ACCURACY = Section(
    "accuracy",
    (
        Flag("--loadRefOutputs", help="raw outputs to compare with", **_FILES),
        Flag(
            "--refPair",
            type=count,
            default=0,
            metavar="N",
            help="the inputs and references that follow are this pair",
        ),
        Flag(
            "--accuracyAlgorithm",
            choices=["l0", "l1", "l2", "lInf", "cos"],
            default="l0",
            help="the loss (l0)",
        ),
        Flag(
            "--accuracyThreshold",
            type=amount,
            default=0.0,
            metavar="X",
            help="the greatest loss that passes (0)",
        ),
        Flag("--atol", type=amount, default=1e-5, metavar="X", help="for l0 (1e-5)"),
        Flag("--rtol", type=amount, default=1e-5, metavar="X", help="for l0 (1e-5)"),
    ),
)
