"""Command lines that users of trtexec and Polygraphy type, with only the program's name changed."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from cases import CASES
from support import assert_close, model, random_feeds, witness

import tensorkiln as tk

ENCODER = model(
    """(float[B,S,16] x, int64[B,S] mask) => (float[B,S,16] y, bool[B,S] is_token) {
        is_token = Greater(mask, zero) is_padding = Not(is_token) hidden = Unsqueeze(is_padding, one)
        q = MatMul(x, wq) k = Transpose<perm=[0,2,1]>(x) qk = MatMul(q, k) scores = Where(hidden, low, qk)
        p = Softmax(scores) mixed = MatMul(p, x) sum = Add(mixed, x) y = LayerNormalization(sum, gain)
    }""",
    zero=0,
    one=[1],
    low=-1e4,
    wq=(16, 16),
    gain=(16,),
)
DETECTOR = model(
    """(float[1,3,16,16] image) => (float[1,256,4] boxes, int64[1,256] labels) {
        c = Conv<pads=[1,1,1,1]>(image, k) r = Relu(c) head = Conv(r, h)
        sizes = Shape(head) batch = Slice(sizes, zero, one)
        rest = Constant<value = int64[2] {4, -1}>() flat = Concat<axis=0>(batch, rest)
        rows = Reshape(head, flat) cells = Transpose<perm=[0,2,1]>(rows)
        side = Constant<value = int64 {640}>() scale = Cast<to=1>(side) boxes = Mul(cells, scale)
        labels = ArgMax<axis=2, keepdims=0>(cells)
    }""",
    k=(32, 3, 3, 3),
    h=(4, 32, 1, 1),
    zero=[0],
    one=[1],
)
_CHAIN = """(float[8,32] x) => (float[8,32] y) {
    [first] a = MatMul(x, u) r = Tanh(a) [second] b = MatMul(r, v) s = Tanh(b) [third] y = MatMul(s, w)
}"""
CHAIN = model(_CHAIN, u=(32, 32), v=(32, 32), w=(32, 32))


@pytest.fixture
def typed(command, tmp_path, monkeypatch):
    """Runs a line on the CPU, in a folder where its model is this one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENSORKILN_TARGET", "cpu")

    def run(line, proto, status=0):
        onnx.save(proto, re.search(r"\w+\.onnx", line)[0])
        return command(*shlex.split(line)[1:], status=status)

    return run


def test_every_layer_of_an_encoder_with_bool_tensors(typed):
    line = "tensorkiln run encoder.onnx --trt --onnxrt --trt-outputs mark all --onnx-outputs mark all --fail-fast"
    printed = typed(line, ENCODER)
    assert "Of 9 inner tensors, none failed." in printed and "[I] PASSED | Runtime:" in printed
    assert re.search(r"^is_token +0 ", printed, re.MULTILINE) and "no effect" not in printed


def test_a_precision_search_that_polygraphy_run_judges(typed):
    # The first layer's results are near 1,000 and cancel, so FP16 there is off by more than the tolerance.
    weights = np.random.default_rng(0).standard_normal((32, 32)).astype(np.float32)
    text = "(float[8,32] x) => (y) { [first] a = MatMul(x, u) s = Sin(a) [second] y = MatMul(s, w) }"
    net = model(text, u=300 * weights, w=(32, 32))
    typed("tensorkiln run net.onnx --onnxrt --save-outputs onnx_res.json", net)
    printed = typed(
        "tensorkiln debug precision net.onnx --fp16 --tactic-sources cublas --check "
        "polygraphy run polygraphy_debug.engine --trt --load-outputs onnx_res.json --abs 1e-1",
        net,
    )
    assert "--tactic-sources has no effect" in printed and "runs as tensorkiln run" in printed
    layers = tk.load("net.engine").precision_plan.layers
    assert {name: each.precision for name, each in layers.items()} == {"first": "fp32", "second": "fp16"}
    assert not Path("polygraphy_debug.engine").exists()


LAYERWISE = (
    "tensorkiln debug precision --mode bisect vit.onnx --int8 --verbose -p float32 --check "
    "tensorkiln run polygraphy_debug.engine --trt --load-outputs layerwise_golden.json --abs 0"
)


def test_a_check_that_even_fp32_fails_gives_the_tolerance_that_it_needs(typed, command):
    rng = np.random.default_rng(0)
    wide = model(
        _CHAIN.replace("8,32", "64,512"),
        **{n: (rng.standard_normal((512, 512)) / 22).astype("f") for n in "uvw"},
    )
    typed(
        "tensorkiln run vit.onnx --onnxrt --onnx-outputs mark all --save-outputs layerwise_golden.json", wide
    )
    printed = typed(LAYERWISE, wide, status=1)
    conclusion = printed.partition("fails with every layer in its highest precision:")[2]
    assert "[E] FAILED" in conclusion and "PASSED |" not in conclusion
    needed = float(re.search(r"For every tensor to pass, it would need --atol (\S+)", conclusion)[1])
    assert 0 < needed < 1e-4
    command("run", "vit.engine", "--trt", "--load-outputs", "layerwise_golden.json", "--abs", needed)
    command(*shlex.split(re.search("rebuild +tensorkiln (.*)", printed)[1]))


def test_nothing_to_search_gives_the_blame_line(typed, command):
    printed = typed(LAYERWISE.replace("--int8", "--fp16").replace("float32", "float16"), CHAIN, status=1)
    assert "nothing to search" in printed
    assert "No node is at fault" in command(*shlex.split(re.search("tensorkiln (debug blame.*)", printed)[1]))


def test_rounding_noise_in_the_hundreds_passes(typed):
    assert "[I] PASSED" in typed("tensorkiln run detector.onnx --trt --onnxrt", DETECTOR)
    feeds = random_feeds(DETECTOR)
    ours, theirs = tk.build(DETECTOR, "cpu").run(feeds)["boxes"], witness(DETECTOR, feeds)["boxes"]
    assert np.abs(theirs).max() > 100 and np.abs(ours - theirs).max() > 1e-5


def test_folding_a_detector(typed):
    typed("tensorkiln surgeon sanitize detector.onnx --fold-constants -o folded.onnx", DETECTOR)
    onnx.checker.check_model(folded := onnx.load("folded.onnx"), full_check=True)
    kept = [node.op_type for node in folded.graph.node]
    assert kept == ["Conv", "Relu", "Conv", "Reshape", "Transpose", "Mul", "ArgMax"]
    assert_close(witness(folded, feeds := random_feeds(DETECTOR)), witness(DETECTOR, feeds), 0)


def test_timing_a_refit(typed):
    line = "tensorkiln bench --onnx=resnet50.onnx --saveEngine=resnet50_refit.plan --refit --timeRefit"
    lines = typed(line, DETECTOR).splitlines()
    assert re.fullmatch(rf"&&&& RUNNING TensorRT.trtexec \[.*\] # {line}", lines[0])
    assert lines[0].replace("RUNNING", "PASSED") in lines
    assert any(re.search(r"\[I\] Engine refitted in [\d.]+ ms\.$", each) for each in lines)
    assert any("Accuracy was not checked" in each for each in lines)
    engine = tk.load("resnet50_refit.plan")
    engine.refit({"h": np.zeros((4, 32, 1, 1), np.float32)})
    assert not engine.run(random_feeds(DETECTOR))["boxes"].any()


def test_profiling_an_if_inside_an_if(typed):
    line = "tensorkiln bench --onnx=./script.onnx --verbose --dumpProfile --separateProfileRun --best"
    printed = typed(line, CASES["nested_branches"].proto)
    profile = printed.partition("=== Profile (10 iterations ) ===")[2]
    rows = re.findall(r"\[I\] +([\d.]+) +[\d.]+ +[\d.]+ +([\d.]+) +(.+)", profile)
    assert rows[-1][1:] == ("100.0", "Total")
    assert sum(float(row[1]) for row in rows[:-1]) == pytest.approx(100, abs=0.1 * len(rows))
    assert "matmul0 (MatMul)" in profile and "(Softmax)" in profile
    assert "[V]" in printed and "&&&& PASSED" in printed and "it runs at x:[1,8]" in printed


def test_a_replay_skips_the_rounds_that_it_holds(typed):
    Path("check.sh").write_text('echo round >> rounds.txt; echo note > note.txt; ! grep -q second "$1"')
    line = "tensorkiln debug reduce m.onnx -o small.onnx {} --check sh check.sh polygraphy_debug.onnx"
    typed(line.format("--artifacts note.txt --art-dir sorted --iter-info round.json"), CHAIN)
    rounds = len(Path("rounds.txt").read_text().split())
    assert [node.name for node in onnx.load("small.onnx").graph.node] == ["second"]
    assert json.loads(Path("round.json").read_text()) == {"iteration": rounds}
    good, bad = (list(Path("sorted", name).iterdir()) for name in ("good", "bad"))
    assert good and bad and len(good + bad) == rounds

    replaying = line.format("--load-debug-replay polygraphy_debug_replay.json")
    assert (
        typed(replaying, CHAIN).count("as recorded") == rounds == len(Path("rounds.txt").read_text().split())
    )
    assert "another model" in typed(replaying, DETECTOR, status=1)


def test_polygraphys_own_replay_is_left_alone(typed):
    Path("polygraphy_debug_replay.json").write_text(theirs := '{"_N0_outputs": [true, [1]]}')
    line = "tensorkiln debug reduce m.onnx -o small.onnx {} --check false"
    assert "not a replay of ours" in typed(
        line.format("--load-debug-replay polygraphy_debug_replay.json"), CHAIN, 1
    )
    typed(line.format(""), CHAIN)
    assert Path("polygraphy_debug_replay.json").read_text() == theirs


@pytest.mark.parametrize(
    ("flags", "code", "fails"),
    [
        ("--fail-code 3 4", 4, True),
        ("--fail-code 3", 1, False),
        ("--ignore-fail-code 3", 3, False),
        ("--ignore-fail-code 3", 1, True),
        ("--fail-regex absent brok.n", 0, True),
        ("--fail-regex absent", 1, False),
        ("--fail-regex broken --fail-code 3", 1, False),
        ("--fail-regex broken --ignore-fail-code 3", 0, True),
    ],
)
def test_what_counts_as_a_failure(typed, flags, code, fails):
    line = f"tensorkiln debug reduce m.onnx -o small.onnx {flags} --check sh -c 'echo broken; exit {code}'"
    typed(line, CHAIN, status=int(not fails))
    assert Path("small.onnx").exists() == fails


def test_a_check_with_wrong_flags_is_no_failure_of_the_model(typed):
    line = "tensorkiln debug reduce m.onnx -o small.onnx --check polygraphy run polygraphy_debug.onnx --trt --oops"
    assert "the check has wrong flags" in typed(line, CHAIN, status=1)
    assert not Path("small.onnx").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--artifacts m.onnx --check false", "it is an input"),
        ("--check 'sh -c \"exit'", "No closing quotation"),
    ],
)
def test_a_check_that_cannot_be_run_as_asked(typed, flags, message):
    assert message in typed(f"tensorkiln debug reduce m.onnx -o small.onnx {flags}", CHAIN, status=1)
    assert onnx.load("m.onnx") == CHAIN
