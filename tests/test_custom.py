"""Operators that users define."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from support import model

import tensorkiln as tk
from tensorkiln.runtime import file

DEFINITIONS = """
import numpy as np
import tensorkiln as tk

@tk.custom.lowering("acme.Swish")
def swish(g, x, *, beta=1.0):
    return x * (x * beta).apply("sigmoid")

@tk.custom.numpy_function("acme.Above", shapes=lambda x, **attributes: [(x.dtype, [None])])
def secret_function(x, *, level):
    return x[x > level]
"""
MODEL = model(
    "(float[N,8] x) => (y) { m = MatMul(x, w) s = acme.Swish<beta=2.0>(m) a = acme.Above<level=0.1>(s) y = Sqrt(a) }",
    w=np.eye(8, dtype=np.float32),
)
X = np.linspace(-2, 2, 24, dtype=np.float32).reshape(3, 8)


@pytest.fixture
def files(tmp_path):
    (tmp_path / "ops.py").write_text(DEFINITIONS)
    onnx.save(MODEL, tmp_path / "m.onnx")
    return tmp_path


def command(folder, *words, **environment):
    words = [sys.executable, "-m", "tensorkiln", *words]
    return subprocess.run(words, cwd=folder, capture_output=True, text=True, env=os.environ | environment)


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.device)])
def test_a_lowering_fuses_and_a_numpy_function_runs(target):
    exec(DEFINITIONS, {})
    engine, swished = tk.build(MODEL, target), X / (1 + np.exp(-2 * X))
    np.testing.assert_allclose(engine.run({"x": X})["y"], np.sqrt(swished[swished > 0.1]), 1e-5)
    assert [op_type for _, op_type in engine.program.plan.steps[0].nodes] == ["MatMul", "Swish"]


def test_an_engine_names_its_operators_but_never_holds_their_code(files):
    built = command(files, "run", "m.onnx", "--target=cpu", "--custom-ops", "ops.py", "--save-engine", "e")
    assert built.returncode == 0 and "ONNX Runtime cannot run" in built.stdout
    stored = repr(file.read(files / "e"))
    assert "acme.Above" in stored and "secret_function" not in stored
    assert "acme.Above is not registered" in command(files, "run", "e").stderr
    assert command(files, "run", "e", "--custom-ops", "ops.py").returncode == 0
    assert "cannot load absent.py" in command(files, "run", "e", "--custom-ops", "absent.py").stderr


def test_a_package_offers_operators_through_an_entry_point(files):
    (files / "acme-1.dist-info").mkdir()
    (files / "acme-1.dist-info" / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (files / "acme-1.dist-info" / "entry_points.txt").write_text("[tensorkiln.custom_ops]\nacme = ops\n")
    assert command(files, "build", "m.onnx", "--target=cpu", "-o", "e").returncode == 0
    assert command(files, "run", "e").returncode == 0


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x[:1], r"gave shape \[1, 8\] where \[N, 8\] was promised"),
        (lambda x: x.fill(0), "read-only"),
        (lambda x: [x, x], "2 arrays"),
    ],
)
def test_a_function_that_breaks_its_rule_is_caught(function, cause):
    tk.custom.numpy_function("acme.Careless", lambda x: [(x.dtype, x.shape)])(function)
    engine = tk.build(model("(float[N,8] x) => (y) { c = acme.Careless(x) y = Neg(c) }"), "cpu")
    with pytest.raises(tk.Error, match=cause):
        engine.run({"x": X})
