"""What users install: the wheel, the sdist and the repository, each in a new environment with no C compiler."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
import venv
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tensorkiln as tk

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
UV = [sys.executable, "-m", "uv", "--no-config", "pip"]


def call(*words, **options):
    options.setdefault("env", {name: value for name, value in os.environ.items() if name != "PYTHONPATH"})
    result = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The sdist, and the wheel that was made from it."""
    folder = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--installer", "uv", "--outdir", folder, ROOT)
    return next(folder.glob("*.tar.gz")), next(folder.glob("*.whl"))


def do_the_main_job(folder):
    """With nothing on the path but the environment's own programs. Gives a function for further commands."""
    environment = {"PATH": str(folder / "env" / "bin"), "HOME": str(folder), "TENSORKILN_TARGET": "cpu"}
    assert not any(shutil.which(name, path=environment["PATH"]) for name in ("cc", "gcc", "clang", "ld"))

    def command(line):
        return call("tensorkiln", *line.split(), cwd=folder, env=environment)

    shutil.copytree(ROOT / "examples" / "digits", folder, dirs_exist_ok=True)
    assert command("--version") == f"tensorkiln {tk.__version__}\n"
    assert "ray: lacks ray" in command("doctor")
    assert "[I] PASSED" in command("run digits.onnx --load-inputs digits.npz --report r.html")
    command("build digits.onnx --refittable -o digits.engine")
    command("infer digits.engine --inputs digits.npz -o out")
    assert np.load(folder / "out" / "digits.npz")["probabilities"].argmax(1)[:4].tolist() == [6, 5, 5, 7]
    return command


def test_the_archives_hold_the_whole_package_and_nothing_local(built):
    source = ROOT / "src"
    files = (path for path in source.glob("tensorkiln/**/*") if path.is_file() and path.suffix != ".pyc")
    expected = {str(path.relative_to(source)) for path in files}
    with zipfile.ZipFile(built[1]) as wheel, tarfile.open(built[0]) as sdist:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        assert any(name.endswith("/LICENSE") for name in wheel.namelist())
        assert not [
            name for name in sdist.getnames() if re.search(r"\.venv|_cache/|\.engine$|/models/", name)
        ]
    assert "tensorkiln/py.typed" in expected and built[1].name.endswith("py3-none-any.whl")


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="the oldest NumPy has no wheel for this Python")
def test_the_wheel_works_with_the_oldest_dependencies(built, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    needs = [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["parquet"]]
    oldest = [need.replace(">=", "==") for need in needs]
    assert all("==" in need for need in oldest)
    call(*UV, "install", "--python", tmp_path / "env/bin/python", "--only-binary", ":all:", built[1], *oldest)
    command = do_the_main_job(tmp_path)
    assert "[I] PASSED" in command("run digits.onnx --int8 --load-inputs digits.npz")
    command("surgeon sanitize digits.onnx --fold-constants -o folded.onnx")
    pq.write_table(
        pa.table({"image": np.load(tmp_path / "digits.npz")["image"].tolist()}), tmp_path / "a.parquet"
    )
    command("infer digits.engine --inputs a.parquet -o rows")
    found = pq.read_table(tmp_path / "rows")["probabilities"].to_pylist()
    np.testing.assert_array_equal(found, np.load(tmp_path / "out" / "digits.npz")["probabilities"])


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a clone")
def test_pip_installs_it_from_git(tmp_path):
    venv.create(tmp_path / "env", symlinks=True, with_pip=True)
    call(
        tmp_path / "env/bin/pip", "install", "--no-compile", "--only-binary", ":all:", f"git+{ROOT.as_uri()}"
    )
    do_the_main_job(tmp_path)


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])
@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_every_dependency_has_a_wheel(machine, python):
    flags = f"--python-platform {machine}-manylinux_2_28 --python-version {python} --only-binary :all:"
    extras = "--extra cuda --extra parquet --extra ray"
    resolved = call(*UV, "compile", ROOT / "pyproject.toml", *flags.split(), *extras.split())
    assert {"llvmlite", "onnxruntime", "triton", "cuda-bindings", "ray"} <= set(
        re.findall(r"(\S+)==", resolved)
    )
