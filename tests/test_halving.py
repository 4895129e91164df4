"""--fp-to-fp16 says what it does to a model's outputs."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import model

#: Near 1000, float16 has steps of a half.
SHIFTED = model(
    "(float[N,4] x) => (float[N,4] y) { r = Relu(x) h = Add(r, far) y = Sub(h, far) }", far=1000.0
)
X = np.float32([[0.2, 0.7, 1.2, 1.7]])
ERROR = np.linalg.norm([0.2] * 4) / np.linalg.norm(X)
HALVE = ("m.onnx", "--fp-to-fp16", "-o", "out.onnx")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(SHIFTED, "m.onnx")
    np.savez("x.npz", x=X)
    np.savez("exact.npz", x=np.float32([[0.5, 1, 1.5, 2]]))


def stated(printed):
    error, limit, word = re.search(r"^y +(\S+) +(\S+) +(\w+)", printed, re.MULTILINE).groups()
    return float(error), float(limit), word


@pytest.mark.parametrize("words", ["convert", "surgeon sanitize", "surgeon extract --inputs r:auto:auto"])
def test_the_worst_samples_error_is_stated(command, words):
    printed = command(
        *words.split(), "--load-inputs", "exact.npz", "x.npz", "--fp-to-fp16", "m.onnx", "-o", "out.onnx"
    )
    assert stated(printed) == (round(ERROR, 2), 0.02, "WRONG")
    assert "warning: in float16, the model is beyond the limit on 'y'" in printed
    assert "no effect" not in printed and Path("out.onnx").exists()


def test_a_model_within_the_limit_draws_no_warning(command):
    printed = command("convert", *HALVE, "--load-inputs", "exact.npz")
    assert stated(printed) == (0, 0.02, "ok") and "warning" not in printed


def test_with_no_data_it_is_checked_on_generated_inputs(command):
    printed = command("convert", *HALVE)
    assert stated(printed)[2] == "WRONG" and "generated" in printed
    assert "x:[7,4]" in command("convert", *HALVE, "--input-shapes", "x:[7,4]")
    assert "x:[5,4]" in command("surgeon", "sanitize", *HALVE, "--override-input-shapes", "x:[5,4]")


def test_beyond_max_error_nothing_is_written(command):
    words = ("convert", *HALVE, "--load-inputs", "x.npz", "--max-error")
    assert "error: in float16" in command(*words, 0.1, status=1) and not Path("out.onnx").exists()
    assert stated(command(*words, 0.2))[1:] == (0.2, "ok")


def test_a_model_that_cannot_be_checked_says_so(command):
    onnx.save(
        model("(float[4,4] x) => (float[4,4] y) { r = Relu(x) y = com.microsoft.Inverse(r) }"), "m.onnx"
    )
    assert "could not be checked" in command("convert", *HALVE, "--max-error", 1, status=1)
    assert "warning: the error in float16 could not be checked" in command("convert", *HALVE)
