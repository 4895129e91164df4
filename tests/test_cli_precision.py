"""Precision through the commands: flags, sample data in each form, and engines with invented ranges."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import model, witness

import tensorkiln as tk
from tensorkiln.accuracy.measure import relative_error
from tensorkiln.cli.main import main
from tensorkiln.data.stored import stored_inputs

TEXT = (
    "(float[N,4,8,8] x) => (float[N,8,8,8] y) { [first] a = Conv(x, k) r = Relu(a) [second] y = Conv(r, w) }"
)
MODEL = model(TEXT, k=(8, 4, 1, 1), w=(8, 8, 1, 1))
X = np.random.default_rng(0).standard_normal((6, 1, 4, 8, 8)).astype(np.float32)
BENCH = ("bench", "--onnx=m.onnx", "--target=cpu", "--duration=0", "--warmUp=0")


@pytest.fixture(autouse=True)
def in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "m.onnx")
    np.savez("x.npz", x=X[:, 0])


def polygraphy(array):
    np.save(content := io.BytesIO(), array)
    return {"array": base64.b64encode(content.getvalue()).decode(), "polygraphy_class": "ndarray"}


@pytest.mark.parametrize(
    "form", ["npy", "folder of npy", "folder of npz", "json", "json from Windows", "script"]
)
def test_every_form_of_data_gives_the_same_calibration(command, form):
    Path("my data").mkdir()
    flags = ["--load-inputs", "my data"]
    if form == "npy":
        np.save(flags.pop() + "/all.npy", X[:, 0]) or flags.append("my data/all.npy")
    elif form.startswith("folder"):
        Path("my data/._0.npy").write_text("left by macOS")
        for n, x in enumerate(X):
            np.save(f"my data/{n}.npy", x) if form.endswith("npy") else np.savez(f"my data/{n}.npz", x=x)
    elif form.startswith("json"):
        text = json.dumps([{"x": polygraphy(x)} for x in X], indent=4)
        Path("my data/x.json").write_bytes(
            text.replace("\n", "\r\n").encode("utf-16") if "Win" in form else text.encode()
        )
    else:
        Path("l.py").write_text(
            "import numpy\ndef rows():\n    yield from ({'x': x[None]} for x in numpy.load('x.npz')['x'])"
        )
        flags = ["--data-loader-script", "l.py:rows"]
    command(
        "build", "m.onnx", "--target", "cpu", "--int8", "-o", "e", "--save-precision-plan", "p.json", *flags
    )
    found, expected = (
        tk.PrecisionPlan.load("p.json"),
        tk.build(MODEL, "cpu", "int8", data="x.npz").precision_plan,
    )
    for name, seen in expected.calibration.layers.items():
        assert (found.calibration.layers[name].low, found.calibration.layers[name].high) == (
            seen.low,
            seen.high,
        )


def test_a_folder_with_a_file_for_each_input_is_one_sample():
    Path("d").mkdir()
    np.save("d/a.npy", X[0]), np.save("d/b.npy", X[1])
    ((_, feeds),) = stored_inputs("d", ["b", "a"])
    np.testing.assert_array_equal(feeds["b"], X[1])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("e.json", "[]", "no samples"),
        ("e.json", "[{", "not valid JSON"),
        ("e.json", '[{"x": {"tensor": "AAAA"}}]', "PyTorch tensors"),
        ("e.json", '[{"x": {"array": "AAAA"}}]', "plain arrays"),
        ("e.py", "def other(): pass", "no function 'load_data'"),
        ("e.py", "def load_data():\n    yield 1 / 0", "ZeroDivisionError"),
    ],
)
@pytest.mark.parametrize("words", [("build", "-o", "e"), ("run",)])
def test_bad_data_is_named(command, name, content, cause, words):
    Path(name).write_text(content)
    flag = "--load-inputs" if name.endswith("json") else "--data-loader-script"
    assert cause in command(*words, "m.onnx", "--target", "cpu", "--int8", flag, name, status=1)


@pytest.mark.parametrize("name", ["build", "convert"])
def test_ranges_are_never_invented_for_a_file(command, name):
    assert "--load-inputs" in command(name, "m.onnx", "--target", "cpu", "--int8", "-o", "e", status=1)
    assert not Path("e").exists()


def test_an_engine_with_invented_ranges_is_marked(command):
    printed = command(
        "run", "m.onnx", "--target", "cpu", "--int8", "--save-engine", "e", "--save-precision-plan", "p"
    )
    assert "generated inputs" in printed and "PASSED" in printed
    for words in (("run", "e"), ("inspect", "model", "e"), ("bench", "--loadEngine=e", "--duration=0")):
        assert "generated inputs" in command(*words)
    with pytest.raises(tk.Error, match="generated inputs"):
        tk.load("e")
    with pytest.raises(tk.Error, match="generated inputs"):
        tk.build(MODEL, "cpu", Path("p"))


def test_best_leaves_int8_out_of_a_saved_engine_unless_it_has_ranges(command):
    assert "100.0% int8" in command(*BENCH, "--best")
    assert "INT8 is left out" in command(*BENCH, "--best", "--saveEngine=e")
    assert "int8" not in tk.load("e").precision_plan.shares
    tk.build(MODEL, "cpu", "int8", data="x.npz", calibration_cache="c")
    command(*BENCH, "--best", "--calib=c", "--saveEngine=e")
    assert tk.load("e").precision_plan.shares == {"int8": 1}
    assert "no such file" in command(*BENCH, "--int8", "--calib=absent", status=1)


def test_layers_are_set_by_name_and_inspect_says_why(command):
    command(*BENCH, "--fp16", "--layerPrecisions=*:bf16,sec*:fp32", "--saveEngine=e")
    rows = command("inspect", "model", "e").splitlines()
    assert any("bf16" in row and "set for '*'" in row and "first (Conv)" in row for row in rows)
    assert any("fp32" in row and "set for 'sec*'" in row and "second (Conv)" in row for row in rows)
    assert "matches 'third'" in command("run", "m.onnx", "--layer-precisions", "third:float32", status=1)


def test_strongly_typed_keeps_the_models_types(command):
    assert "fp32" in command("run", "m.onnx", "--target", "cpu", "--strongly-typed")
    with pytest.raises(SystemExit, match="2"):
        main(["run", "m.onnx", "--strongly-typed", "--fp16"])


def test_an_overflow_fails_the_verdict_and_says_where(command):
    np.savez("large.npz", x=X[0] * 1e5)
    flags = ["--target", "cpu", "--load-inputs", "large.npz", "--report", "r.json"]
    assert "PASSED" in command("run", "m.onnx", "--fp16", *flags)
    printed = command("run", "m.onnx", "--layer-precisions", "*:fp16", *flags, status=1)
    assert (
        "FAILED" in printed
        and "node 'first'" in printed
        and not json.loads(Path("r.json").read_text())["passed"]
    )


def test_convert_writes_qdq(command):
    command("convert", "m.onnx", "--target", "cpu", "--int8", "--load-inputs", "x.npz", "-o", "q.onnx")
    onnx.checker.check_model(quantised := onnx.load("q.onnx"), full_check=True)
    assert 1e-4 < relative_error(*(witness(proto, {"x": X[0]})["y"] for proto in (quantised, MODEL))) < 0.03
    assert "PASSED" in command("run", "q.onnx", "--target", "cpu")


def test_no_output_replaces_an_input(command):
    for flags in (
        ["-o", "x.npz"],
        ["-o", "e", "--save-precision-plan", "e"],
        ["-o", "c", "--calibration-cache", "c"],
    ):
        assert "another name" in command(
            "build", "m.onnx", "--int8", "--load-inputs", "x.npz", *flags, status=1
        )
