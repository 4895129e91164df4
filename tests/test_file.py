"""The engine file: damage, interrupted saves, other machines, and the files of earlier releases."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import assert_close, error_of, model, python, random_feeds, witness

import tensorkiln as tk
from tensorkiln.cli.main import main
from tensorkiln.runtime import file, host

TARGETS = ["cpu", pytest.param("cuda", marks=pytest.mark.device)]
FORMATS = sorted((Path(__file__).parent / "formats").iterdir())
TEXT = "(float[N, 3, 8, 8] x) => (y) { c = Conv(x, w, b) r = Relu(c) f = Flatten(r) y = MatMul(f, dense) }"
PROTO = model(TEXT, w=(4, 3, 3, 3), b=(4,), dense=(144, 8))
FEEDS = random_feeds(PROTO, N=2)


@pytest.fixture
def path(tmp_path):
    tk.build(PROTO, "cpu").save(tmp_path / "e")
    return tmp_path / "e"


def test_every_damaged_file_is_refused(path):
    content, rng = path.read_bytes(), np.random.default_rng(0)
    for position in [*range(40), len(content) - 1, *rng.integers(0, len(content), 500)]:
        flipped = bytearray(content)
        flipped[position] ^= 1 << rng.integers(8)
        for damaged in (flipped, content[:position]):
            path.write_bytes(damaged)
            with pytest.raises(tk.Error):
                tk.load(path)


def test_a_killed_save_leaves_the_old_file_or_the_new(path, tmp_path):
    tk.build(model("(float[1, 1024] x) => (y) { y = MatMul(x, w) }", w=(1024, 1024)), "cpu").save(
        tmp_path / "new"
    )
    allowed = (path.read_bytes(), (tmp_path / "new").read_bytes())
    code = "import sys, tensorkiln\ne = tensorkiln.load(sys.argv[1])\nprint(flush=True)\nwhile 1: e.save(sys.argv[2])"
    for delay in np.geomspace(1e-3, 0.1, 8):
        with subprocess.Popen(
            [sys.executable, "-c", code, tmp_path / "new", path], stdout=subprocess.PIPE
        ) as saver:
            assert saver.stdout.readline()
            time.sleep(delay)
            saver.kill()
        assert path.read_bytes() in allowed


@pytest.mark.parametrize("target", TARGETS)
def test_the_same_build_gives_the_same_bytes(target, tmp_path):
    onnx.save(PROTO, tmp_path / "m")
    code = "import sys, tensorkiln; tensorkiln.build(*sys.argv[1:3], 'fp16').save(sys.argv[3])"
    for seed in "12":
        python(code, tmp_path / "m", target, tmp_path / seed, PYTHONHASHSEED=seed)
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()


@pytest.mark.parametrize(
    ("built_for", "precision"), [("avx512", "fp32"), ("avx512bf16", "int8"), ("neon", "fp32")]
)
def test_an_engine_for_another_cpu_is_rebuilt_once(built_for, precision, tmp_path, monkeypatch, caplog):
    if host.missing_features("avx2"):
        pytest.skip("needs an x86 CPU")
    monkeypatch.setenv("TENSORKILN_MAX_ISA", "avx2")
    choices = "fp32"
    if precision == "int8":
        choices = tk.build(PROTO, "cpu", "int8", data=[FEEDS], layer_precisions={"*": "int8"}).precision_plan
    tk.build(PROTO, f"cpu:{built_for}", choices).save(tmp_path / "e")
    for _ in range(2):
        engine = tk.load(tmp_path / "e")
        assert engine.target == "cpu:avx2"
        assert error_of(engine, PROTO, FEEDS) < (0.05 if precision == "int8" else 1e-6)
    assert caplog.text.count("rebuilding it once") == 1


@pytest.mark.device
def test_an_engine_for_another_gpu_is_rebuilt(tmp_path):
    for target in ("cuda:sm_80", "cuda:sm_86"):
        tk.build(PROTO, target).save(tmp_path / "e")
        assert_close(tk.load(tmp_path / "e").run(FEEDS), witness(PROTO, FEEDS))


def test_a_rebuild_without_the_compiler_says_what_is_missing(path, monkeypatch):
    monkeypatch.setattr(file, "_runtime_digest", lambda: "of a later release")
    monkeypatch.setitem(sys.modules, "onnx_ir", None)
    with pytest.raises(tk.Error, match="needs the compiler"):
        tk.load(path)


@pytest.mark.parametrize("words", [["inspect", "model"], ["run"]])
def test_commands_on_an_engine_import_nothing_slow(path, words):
    code = "import sys; from tensorkiln.cli.main import main; main(sys.argv[1:]); print(*sys.modules)"
    imported = python(code, *words, path).split()
    assert "tensorkiln.runtime.file" in imported and {"onnx", "onnx_ir"}.isdisjoint(imported)


def test_inspect_loads_no_code(path):
    code = "import sys; from tensorkiln.cli.main import main; main(sys.argv[1:]); print(*sys.modules)"
    words = python(code, "inspect", "model", path).split()
    assert "dense" in words
    assert "tensorkiln.runtime.cpu" not in words


def test_a_tensorrt_plan_is_named(tmp_path, capsys):
    (plan := tmp_path / "model.plan").write_bytes(b"ftrt" + bytes(100))
    assert main(["run", str(plan)]) != 0
    assert "TensorRT plan" in capsys.readouterr().err


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_the_files_of_every_format_version_open(folder, tmp_path):
    engine = tk.load(folder / "net.plan")
    assert error_of(engine, PROTO, FEEDS) < 0.05
    assert set(engine.weights) == {"w", "b", "dense"}
    cache = shutil.copytree(folder, tmp_path / "copy") / "calibration.cache"
    planned = tk.build(PROTO, "cpu", folder / "precision.json")
    calibrated = tk.build(PROTO, "cpu", "int8", layer_precisions={"*": "int8"}, calibration_cache=cache)
    for each in (engine, planned, calibrated):
        assert {each.precision_plan.layers[name].precision for name in ("conv0", "matmul3")} == {"int8"}
        assert error_of(each, PROTO, FEEDS) < 0.05
