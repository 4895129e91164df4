"""Every flag in the tables works, is noted or is refused; and one that has nothing to act on says so."""

import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import model, python, random_feeds, witness

import tensorkiln as tk
from tensorkiln.cli.commands import COMMANDS
from tensorkiln.cli.flags import Noted, Refused
from tensorkiln.cli.main import main

BY_NAME = {command.name: command for command in COMMANDS}
READERS = [name for name in BY_NAME if name != "doctor"]
MODEL = model(
    "(float[N,16] x) => (float[N,8] y) { [dense] h = MatMul(x, w) r = Relu(h) [head] y = MatMul(r, v) }",
    w=(16, 16),
    v=(16, 8),
)

_RANGES = "--trt-min-shapes x:[1,16] --trt-opt-shapes x:[2,16] --trt-max-shapes x:[4,16]"
_GENERATED = "--seed 3 --val-range [0,1] --int-min 0 --int-max 1 --float-min 0 --float-max 1 --iterations 3"
_SCRIPT = "--data-loader-script data.py --data-loader-func-name rows"
_FILE = "--model-type onnx --external-data-dir . --custom-ops data.py"
_TUNED = "--pool-limit workspace:1G --workspace 1M --builder-optimization-level 0 --load-timing-cache t.cache"
_NARROW = (
    "--int8 --bf16 --tf32 --layer-precisions head:float32 --precision-constraints obey --max-error 0.1 "
    "--calibration-method mse --calib-base-cls IInt8MinMaxCalibrator --calibration-cache c.cache --refittable "
    "--save-precision-plan saved.json --save-timing-cache t.cache --tensor-dtypes y:float16 --load-inputs x.npz"
)
_CHECK = (
    "--fail-code 1 --ignore-fail-code 2 --show-output --hide-fail-output --iter-artifact round.bin "
    "--no-remove-intermediate --iter-info round.json --artifacts round.json --art-dir sorted "
    "--save-debug-replay replay.json"
)
_QUICK = "--duration=0 --warmUp=0 --builderOptimizationLevel=0"
_WRITTEN = (
    "-o out.onnx --fp-to-fp16 --max-error 0.1 --save-external-data w.data --external-data-size-threshold 1"
)
#: Lines on which each flag has something to act on. The files that they name are those of the fixture.
WORKING = [
    *(
        f"{start} {flags} {_TUNED} {_FILE}"
        for start in (
            "run m.onnx",
            "build m.onnx -o out --strip-plan",
            "convert m.onnx -o out",
            "debug blame m.onnx",
            "debug precision m.onnx",
        )
        for flags in (
            f"{_NARROW} {_RANGES}",
            f"--int8 --fp16 --target cpu --input-shapes x:[2,16] {_GENERATED}",
        )
    ),
    f"run m.onnx --trt --onnxrt --providers cpu --trt-outputs h r --trt-exclude-outputs r --onnx-outputs h r "
    f"--onnx-exclude-outputs r --save-engine out --strip-plan --warm-up 2 --save-inputs i.json --strongly-typed "
    f"--save-outputs o.json --validate --fail-fast --report r.html --optimization-profile 0 {_RANGES} -v",
    "run stripped.engine --weights m.onnx --load-inputs x.npz --load-outputs y.npz --no-shape-check --atol 1e-4 "
    "--rtol 1e-4 --check-error-stat quantile --error-quantile 0.5 --infinities-compare-equal --l2-threshold 1 "
    "--compare simple indices distance_metrics quality_metrics --index-tolerance 1 --postprocess top-2 "
    "--cosine-similarity-threshold 0.9 --psnr-threshold 9 --snr-threshold 9",
    f"run m.onnx --precision-plan plan.json {_SCRIPT}",
    "convert m.onnx -o out --convert-to trt --trt-outputs h r --trt-exclude-outputs r",
    f"convert m.onnx {_WRITTEN} --shape-inference --onnx-outputs mark all --onnx-exclude-outputs r",
    "convert m.onnx -o out.onnx --int8 --load-inputs x.npz",
    "refit m.engine m.onnx -o out --load-inputs x.npz --keep-ranges --strip-plan",
    "infer stripped.engine --weights m.onnx --inputs x.npz -o results --batch-size 2 --part-size 9 --retry-failed "
    "--target cpu --threads 1",
    "debug blame m.onnx --against m.onnx --report r.json",
    "debug blame m.onnx --load-inputs x.npz --load-outputs y.npz",
    "debug precision m.onnx --fp16 --metric top1 --max-error 0.5 -o out --mode linear --dir reverse -p float32",
    f"debug precision m.onnx --fp16 {_CHECK} --check true",
    f"debug reduce m.onnx -o out.onnx --min-good good.onnx --mode linear --no-reduce-inputs {_CHECK} --check false",
    "debug reduce m.onnx -o out.onnx --fp16 --max-error 1e-9 --no-reduce-outputs",
    "inspect model m.onnx --show layers attrs weights --shape-inference --ignore-external-data --model-type onnx",
    "inspect model m.onnx --display-as trt --show weights --fp16 --input-shapes x:[2,16] --target cpu",
    "inspect data x.npz -a -s --histogram -n -1 --line-width -1",
    "inspect capability m.onnx -o folder --input-shapes x:[2,16]",
    f"surgeon sanitize m.onnx {_WRITTEN} --fold-constants --override-input-shapes x:[rows,16] --cleanup --outputs h y "
    f"--exclude-outputs h --num-passes 1 --no-fold-shapes --fold-size-threshold 1M --no-shape-inference",
    f"surgeon extract m.onnx {_WRITTEN} --inputs h:auto:auto --outputs r:auto --model-input-shapes x:[2,16] "
    f"--force-fallback-shape-inference {_GENERATED}",
    f"surgeon insert m.onnx {_WRITTEN} --op Elu --inputs h --outputs r --name e --attrs alpha=2 --shape-inference",
    f"check lint m.onnx -o r.json --providers cpu --input-shapes x:[2,16] {_GENERATED}",
    "data concat x.npz x.npz -o both.json",
    f"bench --onnx=m.onnx {_QUICK} --saveEngine=out --profile=0 --minShapes=x:1x16 --optShapes=x:2x16 --verbose "
    "--maxShapes=x:4x16 --shapes=x:4x16 --useProfile=0 --inputIOFormats=fp32:chw --outputIOFormats=chw --noTF32 "
    "--stronglyTyped --memPoolSize=workspace:64 --workspace=64 --timingCacheFile=t.cache --noBuilderCache "
    "--stripAllWeights --dumpRefit --timeRefit --dumpOptimizationProfile --refPair=0 --loadInputs=x:x.bin "
    "--loadRefOutputs=y:y.bin --accuracyAlgorithm=l0 --accuracyThreshold=0 --atol=1e-4 --rtol=1e-4 "
    "--iterations=2 --avgRuns=1 --percentile=50 --sleepTime=0 --idleTime=0 --infStreams=1 --dumpProfile "
    "--exportProfile=1.json --dumpLayerInfo --exportLayerInfo=2.json --profilingVerbosity=none --dumpOutput "
    "--exportOutput=3.json --dumpRawBindingsToFile --exportTimes=4.json --exportTrace=5.json",
    f"bench --onnx=m.onnx {_QUICK} --best --calibProfile=0 --optShapesCalib=x:3x16 --layerPrecisions=head:fp32 "
    "--layerOutputTypes=head:fp32 --precisionConstraints=obey --max-error=0.1",
    "bench --onnx=m.onnx --int8 --calib=trt.cache --skipInference",
    "bench --loadEngine=stripped.engine --refitFromOnnx=m.onnx --timeDeserialize",
]
#: These need a GPU, or have tests of their own.
ELSEWHERE = (
    "--fp8 --device --useCudaGraph --noCudaGraph --includeDataTransfers --noDataTransfers --useSpinWait "
    "--noSpinWait --fail-regex --load-debug-replay -q --silent --log-file --sparsity --runtimePlatform "
    "--ray --actors --gpus-per-actor --port --batch-size --max-request-size"
)
#: A line, and flags that have nothing to act on in it.
UNUSED = [
    ("run m.onnx --onnxrt", f"--fp16 --target cpu --trt-outputs h --atol 1 --fail-fast {_TUNED} {_RANGES}"),
    (
        "run m.onnx --trt",
        "--providers cpu --onnx-outputs h --strip-plan --calibration-method mse --compare l2",
    ),
    (
        "run m.onnx --load-inputs x.npz",
        f"{_GENERATED} --no-shape-check --data-loader-func-name f --onnx-outputs h",
    ),
    ("run m.onnx --atol 1", "--error-quantile 0.5 --precision-constraints obey --calibration-cache c"),
    ("run m.engine", f"--int8 --refittable --tensor-dtypes y:float16 {_TUNED} {_RANGES}"),
    ("run m.onnx --trt --int8", "--calibration-cache new.cache"),
    ("build m.onnx -o out", "--load-inputs x.npz --max-error 1"),
    (
        "convert m.onnx -o out.onnx",
        f"--target cpu --refittable --external-data-size-threshold 1 --seed 1 {_TUNED}",
    ),
    ("convert m.onnx -o out", "--shape-inference"),
    ("debug blame m.onnx --load-inputs x.npz --load-outputs y.npz", f"--target cpu --strip-plan {_TUNED}"),
    ("debug precision m.onnx --fp16", _CHECK),
    ("debug reduce m.onnx -o out.onnx {} --check false", "--fp16 --target cpu --art-dir sorted"),
    ("inspect model m.onnx", "--fp16 --input-shapes x:[1,16]"),
    ("inspect model m.engine", "--target cpu --shape-inference"),
    ("inspect data x.npz", "--num-items 1 --line-width 9"),
    (
        "surgeon sanitize m.onnx -o out.onnx",
        "--num-passes 1 --no-fold-shapes --load-inputs x.npz --max-error 1",
    ),
    (
        "bench --loadEngine=m.engine --duration=0 --warmUp=0",
        "--fp16 --best --noTF32 --optShapes=x:1x16 --inputIOFormats=fp16:chw --builderOptimizationLevel=0 --refit "
        "--timingCacheFile=t --useCudaGraph --noDataTransfers --noSpinWait --atol=1 --profilingVerbosity=detailed "
        "--stripWeights --sparsity=enable --runtimePlatform=SameAsBuild --max-error=1 --device=0",
    ),
    (
        "bench --onnx=m.onnx --skipInference",
        "--duration=1 --exportTimes=t.json --dumpProfile --calibProfile=0",
    ),
]


@pytest.fixture(scope="module")
def engine():
    return tk.build(MODEL, "cpu", refittable=True)


@pytest.fixture
def files(tmp_path, monkeypatch, engine):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENSORKILN_TARGET", "cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")  # --device changes it.
    onnx.save(MODEL, "m.onnx")
    feeds = random_feeds(MODEL, N=4)
    for name, x in (feeds | witness(MODEL, feeds)).items():
        np.savez(f"{name}.npz", **{name: x})
        x.tofile(f"{name}.bin")
    engine.save("m.engine")
    engine.save("stripped.engine", strip=True)
    engine.precision_plan.save("plan.json")
    Path("data.py").write_text("import numpy\ndef rows():\n    yield dict(numpy.load('x.npz'))")
    Path("trt.cache").write_text("TRT-8601-EntropyCalibration2\nx: 3d010204\nr: 3d010204\n")


def command_of(line):
    return next(command for name, command in BY_NAME.items() if line.startswith(f"{name} "))


def flags_in(text):
    return re.findall(r"(?<!\S)--?[a-z][\w-]*", text)


@pytest.mark.parametrize("line", WORKING, ids=lambda line: f"{command_of(line).name} {WORKING.index(line)}")
def test_flags_that_have_something_to_act_on_draw_no_note(command, files, line):
    assert "no effect" not in command(*shlex.split(line))


def test_those_lines_have_every_flag_that_works():
    used = {
        flag
        for line in WORKING
        for flag in command_of(line).flags
        if not set(flag.names).isdisjoint(flags_in(line))
    }
    rows = {flag for each in COMMANDS for flag in each.flags if flag.names[0].startswith("-")}
    assert {flag.names[0] for flag in rows - used if not isinstance(flag, Noted)} == set(ELSEWHERE.split())


@pytest.mark.parametrize(("line", "flags"), UNUSED, ids=[line for line, _ in UNUSED])
def test_flags_that_have_nothing_to_act_on_say_so(command, files, line, flags):
    printed = command(*shlex.split(line.format(flags) if "{}" in line else f"{line} {flags}"))
    assert sorted(re.findall(r"note: ([\w-]+)\S* has no effect: \w", printed)) == sorted(flags_in(flags))


def least_words(command):
    """They name files that do not exist, so the command ends before any work."""
    words = {"bench": "--onnx=absent", "refit": "absent absent"}.get(command.name, "absent").split()
    required = [flag.names[0] for flag in command.flags if flag.options.get("required")]
    return [*command.name.split(), *words, *(word for name in required for word in (name, "other"))]


@pytest.mark.parametrize("name", READERS)
def test_noted_and_refused_flags_give_their_reasons(command, capsys, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    words = least_words(BY_NAME[name]) + ["-o", "other"] * (name == "debug reduce")
    for row in (flag for flag in BY_NAME[name].flags if isinstance(flag, Noted)):
        for flag, count in zip(row.names, row.counts):
            if isinstance(row, Refused):
                with pytest.raises(SystemExit, match="2"):
                    main([*words, flag])
                assert f"{flag} is not supported: {row.text}" in capsys.readouterr().err
            else:
                printed = command(*words, flag + "=1" * bool(count), status=1)
                assert f"note: {flag} has no effect: {row.text}" in printed


@pytest.mark.parametrize(
    "flag",
    [
        "--sparsity=force",
        "--runtimePlatform=WindowsAMD64",
        "--inputIOFormats=fp16:chw4",
        "--memPoolSize=dlaSRAM:1",
    ],
)
def test_refused_values(capsys, flag):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--onnx=m.onnx", flag])
    printed = capsys.readouterr()
    assert "is not supported: " in printed.err and printed.out.splitlines()[-1].startswith("&&&& FAILED")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run m.onnx --max-error 5%", "'5%' is not a number from 0 up"),
        ("run m.onnx --val-range [nan,1]", "'nan' is not a finite number"),
        ("surgeon sanitize m.onnx -o o --override-input-shapes x:[-2,16]", "'-2' is not a whole number"),
        ("bench m.onnx", "usage: tensorkiln bench --onnx=F"),
    ],
)
def test_wrong_usage_says_what_is_wanted(capsys, line, message):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "line", ["build m.onnx -o .", "build m.onnx -o new/", "bench --onnx=m.onnx --exportTimes=."]
)
def test_a_folder_in_place_of_a_file_is_refused_before_the_work(command, files, line):
    printed = command(*line.split(), status=1)
    assert "it is a folder" in printed and "built" not in printed and not Path("new").exists()


def test_odd_values(command, files):
    assert "',' is not a type" in command("run", "m.onnx", "--tensor-dtypes", "x:,", status=1)
    assert "out.onnx will be an engine" in command("build", "m.onnx", "-o", "out.onnx")
    np.savez("wide.npz", x=np.array([-1e308, 1e308, 1e308]))
    with np.errstate(over="ignore"):
        assert re.search(r"8e\+307 +1e\+308 +2 ", command("inspect", "data", "wide.npz", "--histogram"))


def test_how_much_is_said_and_where(command, files):
    words = ("run", "m.engine", "--onnxrt", "--fp16")
    assert command(*words, "-q").splitlines() == ["note: --fp16 has no effect: the engine is built already"]
    assert not command(*words, "-qq") + command(*words, "--silent") + command(*words, "--log-file", "my log")
    assert "[I] PASSED" in Path("my log").read_text()
    before = Path("m.engine").read_bytes()
    assert "cannot log to" in command(*words, "--log-file", "./m.engine", status=1)
    assert Path("m.engine").read_bytes() == before


@pytest.mark.parametrize("name", READERS)
def test_the_help_has_an_example_that_parses_and_then_the_common_flags(capsys, tmp_path, monkeypatch, name):
    with pytest.raises(SystemExit, match="0"):
        main([*name.split(), "--help"])
    printed = capsys.readouterr().out
    assert re.findall(r"^(\w.*):$", printed, re.MULTILINE)[:2] == ["example", "common flags"]
    monkeypatch.chdir(tmp_path)
    assert main(shlex.split(re.search(r"example:\n  tensorkiln (.*)", printed)[1])) == 1
    assert "cannot read" in "".join(capsys.readouterr())


def test_the_help_imports_nothing_that_is_slow():
    code = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import tensorkiln.__main__"
    assert {"argparse", "numpy", "onnx", "rich"} & set(python(code, "run", "--help").split()) == {"argparse"}


def test_the_page_of_flags_is_current():
    tool = runpy.run_path(str(Path(__file__).parent.parent / "tools" / "flag_page.py"))
    assert tool["PAGE"].read_text() == tool["page"](), "run python tools/flag_page.py"
