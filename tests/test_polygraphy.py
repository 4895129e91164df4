"""Beside the installed Polygraphy: its files, its inputs, its rules, and our runner inside it."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from polygraphy.comparator import RunResults
from polygraphy.json import load_json, save_json
from polygraphy.logger import G_LOGGER
from polygraphy.tools._main import main as their_main
from support import assert_close, model, witness

import tensorkiln as tk
from tensorkiln.data.numpy_files import save_npz
from tensorkiln.data.polygraphy import holds_outputs, load_runs, save_runs
from tensorkiln.data.stored import stored_inputs

# Polygraphy divides by zero in its statistics.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::RuntimeWarning")

AWKWARD = {"x": "in:0", "ids": "/a/b,c[0]", "y": "head::out[1],2"}
MODEL = model(
    """(float[N,3] x, int64[N] ids) => (float[N,4] y, int64[N] twice) {
        h = MatMul(x, w) y = Relu(h) twice = Add(ids, ids)
    }""",
    w=(3, 4),
)


@pytest.fixture(autouse=True)
def in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENSORKILN_TARGET", "cpu")
    onnx.save(MODEL, "m.onnx")


@pytest.fixture
def polygraphy(capsys):
    """Whether the real one passes."""

    def run(*words):
        with G_LOGGER.verbosity():
            try:
                return not their_main(list(map(str, words)))
            except SystemExit as stop:
                return not stop.code
            finally:
                capsys.readouterr()

    return run


def inputs_in(path):
    return [
        {name: (x.dtype, x.shape, x.tobytes()) for name, x in feeds.items()}
        for _, feeds in stored_inputs(path, ())
    ]


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--seed 7 --iterations 3 --input-shapes a:[2,3] b:[2] sizes:[5,6]",
        "--val-range [-2,3] b:[0,99] flags:[0,1] bytes:[0,255] half:[-0.5,0.5]",
        "--val-range [0.5,7.5]",
        "--trt-min-shapes a:[2,3] b:[2] --trt-opt-shapes a:[3,3] b:[3] --trt-max-shapes a:[4,3] b:[4]",
    ],
)
def test_generated_inputs_have_the_same_bits(command, polygraphy, flags):
    ends = (
        "float[N,3] a, int64[N] b, bool[9] flags, uint8[7] bytes, float16[5] half, double one, int32[2] sizes"
    )
    names = [each.split()[1] for each in ends.split(", ")]
    nodes = " ".join(f"{name}2 = Identity({name})" for name in names)
    onnx.save(model(f"({ends}) => ({', '.join(name + '2' for name in names)}) {{ {nodes} }}"), "m.onnx")
    assert polygraphy("run", "m.onnx", "--onnxrt", *flags.split(), "--save-inputs", "theirs.json")
    command("run", "m.onnx", "--onnxrt", *flags.split(), "--save-inputs", "ours.json")
    assert inputs_in("ours.json") == inputs_in("theirs.json")


def test_the_ranges_of_older_releases(command, polygraphy):
    shapes = ("--input-shapes", "x:[9,3]", "ids:[9]", "--save-inputs")
    assert polygraphy(
        "run", "m.onnx", "--onnxrt", "--val-range", "x:[-1,2]", "ids:[1,25]", *shapes, "theirs.json"
    )
    ranges = ("--int-min", 1, "--int-max", 25, "--float-min", -1, "--float-max", 2)
    command("run", "m.onnx", "--onnxrt", *ranges, *shapes, "ours.json")
    assert inputs_in("ours.json") == inputs_in("theirs.json")


@pytest.mark.parametrize("suffix", [".json", ""], ids=["files", "folders"])
def test_each_reads_the_others_files(command, polygraphy, suffix):
    data = ("--input-shapes", "x:[2,3]", "ids:[2]", "--val-range", "ids:[0,9]", "--iterations", 2)

    def files(verb, owner):
        return f"--{verb}-inputs", f"{owner} in{suffix}", f"--{verb}-outputs", f"{owner} out{suffix}"

    assert polygraphy("run", "m.onnx", "--onnxrt", *data, *files("save", "their"))
    assert "Passed: 2/2 iterations" in command("run", "m.onnx", "--trt", *files("load", "their"))
    command("run", "m.onnx", "--trt", *data, "--seed", 5, *files("save", "our"))
    assert polygraphy("run", "m.onnx", "--onnxrt", *files("load", "our"))
    crossed = ("--load-inputs", f"their in{suffix}", "--load-outputs", f"our out{suffix}")
    assert not polygraphy("run", "m.onnx", "--onnxrt", *crossed)
    assert "inputs or the model probably differ" in command("run", "m.onnx", "--trt", *crossed, status=1)


def test_joined_files_are_polygraphys(command, polygraphy):
    for seed in (1, 2):
        command(
            "run",
            "m.onnx",
            "--onnxrt",
            "--seed",
            seed,
            "--save-inputs",
            f"i{seed}.json",
            "--save-outputs",
            f"o{seed}.json",
        )
    for tool, *paths in (("concat", "i1.json", "i2.json"), ("merge", "i1.json", "o2.json", "i2.json")):
        assert polygraphy("data", tool, *paths, "-o", "theirs.json")
        command("data", tool.replace("merge", "to-input"), *paths, "-o", "ours.json")
        assert inputs_in("ours.json") == inputs_in("theirs.json")
    command("data", "concat", "o1.json", "o2.json", "-o", "both.json")
    ((_, both),), ((_, (second,)),) = RunResults.load("both.json").items(), load_runs("o2.json")
    assert len(both) == 2 and np.array_equal(both[1]["y"], second["y"])
    assert "cannot be joined" in command("data", "concat", "i1.json", "o1.json", "-o", "no.json", status=1)


def _pairs():
    rng = np.random.default_rng(0)
    base = rng.standard_normal((4, 50)).astype(np.float32)
    whole, special = rng.integers(0, 50, (4, 50)), np.where(np.arange(50) == 3, np.float32(np.inf), base)
    pairs = {
        f"noise {size}": (base + np.float32(size) * rng.standard_normal(base.shape, "f"), base)
        for size in (1e-7, 1e-3, 0.04, 0.3)
    }
    return pairs | {
        "one outlier": (base + np.float32(2) * (np.arange(200).reshape(4, 50) == 9), base),
        "large": (1e4 * base * np.float32(1.001), 1e4 * base),
        "zero reference": (np.full_like(base, 1e-3), 0 * base),
        "zeros": (0 * base, 0 * base),
        "negative": (-np.abs(base) * np.float32(1.02), -np.abs(base)),
        "infinities": (special, special),
        "NaN": (special * 0, special * 0),
        "float16": ((base * 1.004).astype(np.float16), base.astype(np.float16)),
        "integers": (whole + (whole == 7), whole),
        "equal integers": (whole, whole),
        "bools": (whole > 7, whole > 8),
        "swapped": (np.arange(200).reshape(4, 50) ^ 1, np.arange(200).reshape(4, 50)),
    }


@pytest.mark.parametrize(
    "flags",
    [
        *(
            f"--check-error-stat {statistic} {limits}"
            for statistic in ("elemwise", "max", "mean", "median", "quantile")
            for limits in ("--atol 0.01", "--abs 0 --rel 0.01")
        ),
        "--check-error-stat quantile --error-quantile 0.5 --atol 0.03",
        "--atol 1e-5 large:1000 --infinities-compare-equal",
        *(f"--compare {rule}" for rule in ("simple", "indices", "l2", "cosine_similarity", "psnr", "snr")),
        "--compare indices --index-tolerance 1",
        "--compare distance_metrics --l2-threshold 1 --cosine-similarity-threshold 0.9999",
        "--compare quality_metrics --psnr-threshold 45 --snr-threshold 5",
        "--compare indices --postprocess top-3",
        "--postprocess top-2,axis=0",
    ],
)
def test_the_same_tensors_pass(command, polygraphy, flags):
    pairs = {name: pair for name, pair in _pairs().items() if "top" not in flags or name.startswith("noise")}
    if any(word in flags for word in ("quantile", "l2", "snr", "metrics")):
        pairs.pop("bools")  # Polygraphy ends in a TypeError on those.
    nodes = [
        onnx.helper.make_node("Constant", [], [n], value=onnx.numpy_helper.from_array(x))
        for n, (x, _) in pairs.items()
    ]
    graph = onnx.helper.make_graph(nodes, "constants", [], [onnx.ValueInfoProto(name=name) for name in pairs])
    onnx.save(onnx.helper.make_model(graph, ir_version=10, opset_imports=MODEL.opset_import), "m.onnx")
    references = RunResults()
    references.add([{name: reference for name, (_, reference) in pairs.items()}], runner_name="golden")
    references.save("golden.json")
    words = ["run", "m.onnx", "--onnxrt", "--load-outputs", "golden.json", *flags.split()]
    passed = polygraphy(*words, "--save-accuracy-results", "theirs.json")
    command(*words, "--report", "ours.json", status=int(not passed))
    ours = {each["name"]: each["passed"] for each in json.loads(Path("ours.json").read_text())["outputs"]}
    results = [each for rule in load_json("theirs.json") for (each,) in rule.values()]
    assert ours == {name: all(each[name] for each in results) for name in pairs}
    assert set(ours.values()) == {True, False}


def test_the_runner_plugin(polygraphy):
    words = ["run", "m.onnx", "--tensorkiln", "--onnxrt", "--input-shapes", "x:[5,3]", "ids:[5]"]
    program = Path(sys.executable).with_name("polygraphy")
    done = subprocess.run([program, *words, "--save-outputs", "o.json"], capture_output=True, text=True)
    assert done.returncode == 0 and "Pass Rate: 100" in done.stdout, done.stdout + done.stderr
    (name, (ours,)), (_, (theirs,)) = load_runs("o.json")
    assert name.startswith("tensorkiln-runner") and ours["y"].any()
    assert_close(ours, theirs)
    assert not polygraphy(*words, "--fp16") and polygraphy(*words, "--fp16", "--atol", "1e-2")
    assert polygraphy(*words, "--tensorkiln-outputs", "h", "--save-outputs", "taps.json")
    assert np.array_equal(np.maximum(load_runs("taps.json")[0][1][0]["h"], 0), ours["y"])
    tk.build(MODEL).save("m.engine")
    assert polygraphy("run", "m.engine", "--tensorkiln", *words[4:], "--load-outputs", "o.json")


def test_awkward_names_and_files_from_windows(command, polygraphy):
    proto = onnx.ModelProto.FromString(MODEL.SerializeToString())
    for tensor in (*proto.graph.input, *proto.graph.output):
        tensor.name = AWKWARD.get(tensor.name, tensor.name)
    for names in (side for node in proto.graph.node for side in (node.input, node.output)):
        names[:] = [AWKWARD.get(name, name) for name in names]
    onnx.save(proto, "my model.onnx")
    x, ids, y = AWKWARD.values()
    flags = ("--input-shapes", f"{x}:[2,3]", "--val-range", f"{ids}:[5,5]", "--save-inputs", "my in.json")
    command("run", "my model.onnx", "--onnxrt", *flags, "--save-outputs", "my out.json")
    assert load_runs("my out.json")[0][1][0]["twice"].tolist() == [10, 10]
    for path in map(Path, ("my in.json", "my out.json")):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    loading = ("--load-inputs", "my in.json", "--load-outputs", "my out.json")
    printed = command("run", "my model.onnx", "--trt", *loading, "--atol", f"{y}:0.25")
    assert f"PASSED | Output: '{y}' | Difference is within tolerance (rel=1e-05, abs=0.25)" in printed
    assert f"{ids} [dtype=int64, shape=[2]] | Stats: mean=5," in command("inspect", "data", "my in.json")
    np.int64([3, 4]).tofile("my ids.bin")
    words = (f"--shapes='{x}':2x3,{ids}:2", f"--loadInputs={ids}:my ids.bin", "--dumpOutput", "--duration=0")
    assert "[I] 6 8\n" in command("bench", "--onnx=my model.onnx", *words)
    command(
        "surgeon",
        "extract",
        "my model.onnx",
        "--inputs",
        f"{x}:[1,3]:auto",
        "--outputs",
        f"{y}:auto",
        "-o",
        "my part.onnx",
    )
    assert list(witness(onnx.load("my part.onnx"), {x: np.ones((1, 3), np.float32)})) == [y]


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.ones((1, 3)), "input 'x' has type float64, but the model takes float32"),
        (np.ones(3, np.float32), "It lacks the batch axis"),
    ],
)
def test_inputs_that_are_nearly_right(command, x, message):
    save_json([{"x": x, "ids": np.int64([1])}], "in.json")
    for runner in ("--trt", "--onnxrt"):
        assert message in command("run", "m.onnx", runner, "--load-inputs", "in.json", status=1)


@pytest.mark.parametrize(
    "rewrite",
    [str, lambda text: json.dumps(json.loads(text)), lambda text: text.replace("/", "\\/")],
    ids=["as written", "on one line", "with escapes"],
)
def test_saved_tensors_are_read_however_the_json_is_laid_out(rewrite):
    names = ["array", "values", ' "array": "#', "lst"]
    tensors = {name: np.full((2, 9), 255 - number, np.uint8) for number, name in enumerate(names)}
    save_runs([("#", [tensors])], path := Path("y.json"))
    assert "//" in path.read_text()
    path.write_text(rewrite(path.read_text()))
    ((runner, (found,)),) = load_runs(path)
    assert holds_outputs(path) and runner == "#" and list(found) == names
    np.testing.assert_array_equal(list(found.values()), list(tensors.values()))


def test_under_tolerances_the_oracle_speaks_only_of_outputs_that_differ(command):
    command("run", "m.onnx", "--onnxrt", "--onnx-outputs", "mark", "all", "--save-outputs", "y.json")
    ((_, (saved,)),) = load_runs("y.json")
    for name, is_asked in (("h", False), ("y", True)):
        save_runs([("other", [saved | {name: saved[name] + 1}])], "off.json")
        printed = command("run", "m.onnx", "--trt", "--load-outputs", "off.json", "--atol", "0.01", status=1)
        assert f"FAILED | Output: '{name}'" in printed and "it would need --atol 1.1" in printed
        assert ("probably differ" in printed) == is_asked


def test_a_pickle_is_never_opened(command):
    np.savez("in.npz", x=np.array([{}], object), ids=[1])
    assert "of plain arrays" in command("run", "m.onnx", "--load-inputs", "in.npz", status=1)
    Path("in.json").write_text(json.dumps([{"x": {"tensor": "gAJ9Lg==", "polygraphy_class": "Tensor"}}]))
    assert "only unpickling could read" in command("run", "m.onnx", "--load-inputs", "in.json", status=1)


def test_lint_names_the_nodes_that_polygraphy_names(command, polygraphy):
    text = """(float[2,3] x, float[2] spare) => (float[2,3] y) {
        [fine] a = Relu(x) [broken] b = Reshape(a, five) [after] y = Neg(b) [idle] z = Abs(x)
    }"""
    onnx.save(model(text, five=[5, -1]), "m.onnx")
    assert not polygraphy("check", "lint", "m.onnx", "-o", "theirs.json")
    command("check", "lint", "m.onnx", "-o", "ours.json", status=1)
    ours, theirs = (json.loads(Path(name).read_text()) for name in ("ours.json", "theirs.json"))
    assert ours["summary"]["failing"] == theirs["summary"]["failing"] == ["broken"]
    found, expected = (
        sorted((e["level"], e["source"], e.get("nodes", [])) for e in each["lint_entries"])
        for each in (ours, theirs)
    )
    assert found == expected


def test_onnx_runtime_alone_runs_a_model_that_we_cannot_build(command):
    onnx.save(
        model(
            "(float[2,4] x) => (float[2,4] y) { a = com.microsoft.Inverse(sq) b = Neg(x) y = MatMul(b, a) }",
            sq=2 * np.eye(4, dtype="f"),
        ),
        "m.onnx",
    )
    assert "Inverse" in command("inspect", "capability", "m.onnx", "-o", "report", status=1)
    assert "Inverse | 1 |" in Path("report/results.txt").read_text()
    command("run", "m.onnx", "--onnxrt", "--onnx-outputs", "mark", "all", "--save-outputs", "o.json")
    found = load_runs("o.json")[0][1][0]
    assert np.array_equal(found["y"], found["b"] / 2)
    assert "3 tensors" in command("run", "m.onnx", "--onnxrt", "--load-outputs", "o.json")
    assert "3 pass, 0 fail" in command("check", "lint", "m.onnx")


def test_marked_and_excluded_outputs(command):
    flags = ("--trt-outputs", "h", "--trt-exclude-outputs", "twice", "--save-outputs", "o.json")
    command("run", "m.onnx", "--trt", *flags, "--save-engine", "m.engine")
    assert list(load_runs("o.json")[0][1][0]) == ["y", "h"] and list(tk.load("m.engine").taps) == ["h"]


def test_shapes_that_differ_and_numbers_that_are_not_finite(command):
    feeds = {"x": np.float32([[1, 2, 3], [4, 5, 7]]), "ids": np.int64([1, 2])}
    np.savez("in.npz", **feeds)
    np.savez("out.npz", y=witness(MODEL, feeds)["y"].T)
    words = ("run", "m.onnx", "--trt", "--load-inputs", "in.npz", "--load-outputs", "out.npz")
    assert "it has shape [2, 4] and should have [4, 2]" in command(*words, status=1)
    assert "PASSED" in command(*words, "--no-shape-check") and "PASSED" in command(*words[:5], "--validate")
    np.savez("in.npz", **feeds | {"x": feeds["x"] * np.inf})
    assert "'y' of tensorkiln has" in command(*words[:5], "--validate", status=1)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int4"])
def test_narrow_types_come_back_from_files(name, command):
    kind = name.replace("_", "")
    onnx.save(model(f"({kind}[4] x) => ({kind}[4] y) {{ y = Transpose(x) }}", 21), "m.onnx")
    command("run", "m.onnx", "--trt", "--save-inputs", "i.json", "--save-outputs", "o.json")
    assert "PASSED" in command("run", "m.onnx", "--load-inputs", "i.json", "--load-outputs", "o.json")
    assert load_runs("o.json")[0][1][0]["y"].dtype.name == name
    save_npz({"x": np.array([1, -2, 3, 4]).astype(name)}, "x.npz")
    command("run", "m.onnx", "--trt", "--load-inputs", "x.npz", "--save-outputs", "o.json")
    assert "min=-2, max=4" in command("inspect", "data", "o.json")
    np.savez("x.npz", x=np.ones(4, np.uint8))
    assert f".astype(ml_dtypes.{name})" in command("run", "m.onnx", "--load-inputs", "x.npz", status=1)


def test_validate_sees_nan_in_fp8(command):
    onnx.save(model("(float[4] x) => (y) { n = Neg(x) l = Log(n) y = Cast<to=17>(l) }", 21), "m.onnx")
    assert "'y' of tensorkiln has" in command("run", "m.onnx", "--trt", "--validate", "--seed", 1, status=1)


def test_big_endian_numbers_and_text_come_back_from_a_file():
    tensors = {"x": np.array([1.5, -2], ">f4"), "words": np.array(["a", "bc"])}
    save_runs([("runner", [tensors])], "o.json")
    ((_, (found,)),) = load_runs("o.json")
    assert {name: x.tolist() for name, x in found.items()} == {"x": [1.5, -2], "words": ["a", "bc"]}


def test_files_of_the_wrong_kind(command):
    words = ("run", "m.onnx", "--onnxrt")
    command(*words, "--save-inputs", "i.json", "--save-outputs", "o.json")
    Path("none.json").write_text("[]")
    assert "holds outputs, and not inputs" in command(*words, "--load-inputs", "o.json", status=1)
    assert "does not hold outputs" in command(*words, "--load-outputs", "i.json", status=1)
    assert "holds no samples" in command(*words, "--load-inputs", "none.json", status=1)
    assert "ends in .json" in command(*words, "--save-outputs", "o.npz", status=1)
