"""The commands, as their users type them."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from cases import CASES
from support import model

import tensorkiln as tk
from tensorkiln.cli.bench_reports import percentile
from tensorkiln.cli.flags import values as flags
from tensorkiln.cli.main import main

DIGITS = Path(__file__).parent.parent / "examples" / "digits"
MODEL = DIGITS / "digits.onnx"
LABELS = [6, 5, 5, 7, 9, 9, 8, 4, 6, 8, 6, 0, 6, 8, 3, 2]


def test_the_demo_model_reads_digits():
    found = tk.build(MODEL, "cpu").run(np.load(DIGITS / "digits.npz"))["probabilities"]
    assert found.argmax(1).tolist() == LABELS
    assert MODEL.stat().st_size < 200_000


def test_run_gives_target_latency_data_and_verdict(command, tmp_path):
    printed = command("run", MODEL, "--target", "cpu", "--report", tmp_path / "r.json")
    for expected in (
        "target    cpu:",
        "latency",
        "generated",
        "image:[2,1,8,8]",
        "image:[3,1,8,8]",
        "PASSED",
    ):
        assert expected in printed
    report = json.loads((tmp_path / "r.json").read_text())
    (output,) = report["outputs"]
    assert (
        report["passed"] and output["passed"] and output["name"] == "probabilities" and output["error"] < 1e-5
    )


def test_run_fails_with_exit_code_one_and_saves_no_engine(command, tmp_path):
    words = ["--max-error", "1e-12", "--report", tmp_path / "r.json", "--save-engine", tmp_path / "e"]
    assert "FAILED" in command("run", MODEL, "--target=cpu", *words, status=1)
    assert not json.loads((tmp_path / "r.json").read_text())["passed"]
    assert not (tmp_path / "e").exists()


def test_run_on_given_shapes_and_on_stored_inputs(command, tmp_path):
    assert "image:[5,1,8,8]" in command("run", MODEL, "--target=cpu", "--input-shapes", "image:[5,1,8,8]")
    np.savez(tmp_path / "two.npz", image=np.ones((2, 1, 8, 8), np.float32))
    printed = command(
        "run", MODEL, "--target=cpu", "--load-inputs", DIGITS / "digits.npz", tmp_path / "two.npz"
    )
    assert "image:[16,1,8,8]" in printed and "image:[2,1,8,8]" in printed and "PASSED" in printed


@pytest.mark.parametrize("runner", ["--engine", "--onnxrt"])
def test_one_runner_says_that_nothing_was_compared(command, runner):
    printed = command("run", MODEL, "--target=cpu", runner)
    assert "nothing was compared" in printed and "PASSED" not in printed


def test_build_inspect_and_bench(command, tmp_path):
    ranges = [
        f"--trt-{bound}-shapes=image:[{n},1,8,8]" for bound, n in {"min": 1, "opt": 4, "max": 8}.items()
    ]
    command("build", MODEL, "--target=cpu", "-o", tmp_path / "e.plan", *ranges)
    described = command("inspect", "model", tmp_path / "e.plan")
    assert "batch 1..8, tuned for 4" in described
    assert all(
        node.name in described for node in onnx.load(MODEL).graph.node if node.op_type in ("Conv", "Relu")
    )
    timed = command(
        "bench", f"--loadEngine={tmp_path / 'e.plan'}", "--duration=0.05", "--dumpProfile", "--percentile=75"
    )
    for expected in ("image:[4,1,8,8]", "Throughput:", "median = ", "percentile(75%) = ", "(Gemm)", "Total"):
        assert expected in timed
    assert "nothing was compared" in command("run", tmp_path / "e.plan")


def test_bench_builds_from_a_model(command, tmp_path):
    onnx.save(CASES["embedding"].proto, tmp_path / "m.onnx")
    words = [f"--onnx={tmp_path / 'm.onnx'}", "--shapes=ids:2x7", f"--saveEngine={tmp_path / 'e'}"]
    assert "ids:[2,7]" in command("bench", "--target=cpu", "--duration=0", "--warmUp=0", *words)
    assert tk.load(tmp_path / "e").inputs[0].shape == (2, 7)


def test_inspect_describes_an_onnx_file(command):
    assert "4 Conv" in command("inspect", "model", MODEL)


def test_names_from_a_model_stay_text(command, tmp_path):
    name = '[bold red]:smile:\x1b[2J"""\n{0}$(x)'
    proto = model("(float[N] x) => (y) { y = Relu(x) }")
    (node,), graph = proto.graph.node, proto.graph
    node.name = node.output[0] = graph.output[0].name = graph.input[0].type.tensor_type.shape.dim[
        0
    ].dim_param = name
    onnx.save(proto, tmp_path / "m.onnx")
    printed = command("run", tmp_path / "m.onnx", "--target=cpu", "--save-engine", tmp_path / "e")
    printed += command("inspect", "model", tmp_path / "e")
    assert '[bold red]:smile:\\x1b[2J"""\\n{0}$(x)' in printed and "\x1b" not in printed


def test_shapes_with_awkward_names():
    assert flags.polygraphy_shape("a:0[x]:[1, 2]") == ("a:0[x]", (1, 2))
    assert flags.trtexec_shapes("in:0:1x3,'b,c':scalar") == [("in:0", (1, 3)), ("b,c", ())]


def test_percentiles_are_trtexecs():
    assert [percentile(range(1, 11), percent) for percent in (0, 50, 90, 99)] == [1, 5, 9, 10]


@pytest.mark.parametrize(
    "words",
    [
        [],
        ["run"],
        ["bench"],
        ["run", "m", "--input-shapes", "x:1y3"],
        ["run", "m", "--strongly-typed", "--fp16"],
        ["run", "m", "--onnxrt", "--save-engine", "e"],
        ["convert", "m", "--fp16", "-o", "m.onnx"],
        ["bench", "--onnx=m", "--profile=1", "--optShapes=x:1"],
        ["debug", "reduce", "m", "-o", "n", "--check"],
        ["build", "m", "-o", "e", "--trt-min-shapes", "x:[1]"],
    ],
)
def test_wrong_usage_exits_with_two(words):
    with pytest.raises(SystemExit) as stop:
        main(words)
    assert stop.value.code == 2


@pytest.mark.slow
def test_minilm_passes_with_no_flags(command):
    assert "PASSED" in command("run", "hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx")
