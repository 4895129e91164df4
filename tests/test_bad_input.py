"""Each kind of bad input gets a few lines that name the cause, exit code 1, and no traceback."""

import importlib.util
import platform
import shutil

import numpy as np
import onnx
import pytest
from cases import CASES
from support import model

import tensorkiln as tk
from tensorkiln.cli.main import main
from tensorkiln.runtime import gpu

GOOD = CASES["matmul_gelu"].proto
X = np.zeros((2, 37), np.float32)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(GOOD, "good.onnx")


@pytest.fixture
def refusal(capsys):
    def run(*words):
        assert main(list(words)) == 1
        message = capsys.readouterr().err.partition("error: ")[2]
        assert 1 <= len(message.splitlines()) <= 6 and "Traceback" not in message
        return message

    return run


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (GOOD.SerializeToString()[:5000], "truncated"),
        (GOOD.SerializeToString()[:-6], "truncated"),
        (b"PK\x03\x04 a checkpoint, perhaps", "not an ONNX model"),
        (b"<!DOCTYPE html><title>404</title>", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n", "git lfs pull"),
    ],
    ids=["missing", "empty", "cut in a weight", "cut at the end", "zip", "html", "lfs"],
)
@pytest.mark.parametrize(
    "words", [["run"], ["build", "-o", "e"], ["inspect", "model"], ["bench", "--onnx"]], ids=str
)
def test_a_bad_model_file(refusal, tmp_path, content, cause, words):
    if content is not None:
        (tmp_path / "bad.onnx").write_bytes(content)
    message = refusal(*words, "bad.onnx")
    assert "bad.onnx" in message and cause in message


def test_a_hub_name_without_a_file(refusal):
    assert "hf:OWNER/REPO/FILE" in refusal("run", "hf:owner/repo")


def test_external_data(refusal, tmp_path):
    onnx.save(onnx.load("good.onnx"), "split.onnx", save_as_external_data=True, location="weights.bin")
    np.testing.assert_array_equal(
        *(tk.build(f, "cpu").run({"x": X})["y"] for f in ("split.onnx", "good.onnx"))
    )
    with pytest.raises(tk.Error, match="by its path"):
        tk.build((tmp_path / "split.onnx").read_bytes(), "cpu")
    (tmp_path / "weights.bin").write_bytes(b"short")
    assert "cannot read the data of 'w'" in refusal("run", "split.onnx")
    (tmp_path / "weights.bin").unlink()
    assert "weights.bin, which is missing" in refusal("run", "split.onnx")


def test_every_unsupported_operator_is_listed_at_once(refusal):
    onnx.save(
        model("(float[2] x) => (y) { a = acme.Spin(x) b = Relu(a) c = acme.Spin(b) y = Fizz(c) }"), "m.onnx"
    )
    message = refusal("run", "m.onnx")
    assert "acme.Spin: 'spin0', 'spin2'" in message and "Fizz: 'fizz3'" in message


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("y = Relu<colour=3>(x)", "node 'relu0' \\(Relu\\): the attribute 'colour'"),
        ("y = MatMul(x, x)", "inner sizes .* 2 and 3"),
        ("y = Softmax<axis=5>(x)", "axis 5 is out of range"),
        ("y = Add(x, nowhere)", "nothing in the model produces the tensor 'nowhere'"),
        ("a = Add(x, y) y = Relu(a)", "cycle"),
        ("y = Conv(x)", "node 'conv0' \\(Conv\\) does not follow"),
    ],
)
def test_a_malformed_graph(nodes, cause):
    with pytest.raises(tk.Error, match=cause):
        tk.build(model(f"(float[2,3] x) => (y) {{ {nodes} }}"), "cpu")


@pytest.mark.parametrize(
    ("feeds", "cause"),
    [
        ({}, "missing input: 'x' float32"),
        ({"x": X, "xx": X}, "no input named 'xx'"),
        ({"x": X[:, :5]}, "input 'x' "),
        ({"x": X[0]}, "input 'x' "),
        ({"x": X.astype(np.float64)}, "has type float64, but the model takes float32"),
    ],
    ids=["missing", "unknown", "shape", "rank", "type"],
)
def test_wrong_inputs(refusal, feeds, cause):
    with pytest.raises(tk.Error, match=cause):
        tk.build(GOOD, "cpu").run(feeds)
    np.savez("inputs.npz", **feeds)
    assert cause in refusal("run", "good.onnx", "--load-inputs", "inputs.npz")


def test_a_bad_inputs_file(refusal):
    assert "No such file" in refusal("run", "good.onnx", "--load-inputs", "absent.npz")
    assert "not an .npz file" in refusal("run", "good.onnx", "--load-inputs", "good.onnx")
    np.savez("pickled.npz", x=np.array([{}], object))
    assert "of plain arrays" in refusal("run", "good.onnx", "--load-inputs", "pickled.npz")


def test_wrong_shapes_to_build_for(refusal):
    assert "no input named 'z'" in refusal("run", "good.onnx", "--input-shapes", "z:[1,37]")
    assert "declares [N, 37]" in refusal("run", "good.onnx", "--input-shapes", "x:[1,36]")
    with pytest.raises(tk.Error, match="min <= opt <= max"):
        tk.build(GOOD, "cpu", shapes={"x": ((4, 37), (2, 37), (8, 37))})


def test_sizes_that_the_engine_or_the_model_cannot_take():
    with pytest.raises(tk.Error, match=r"built for N 3\.\.8"):
        tk.build(GOOD, "cpu", shapes={"x": ((3, 37), (4, 37), (8, 37))}).run({"x": X})
    with pytest.raises(tk.Error, match=r"(?s)S=13.*node 'add4' \(Add\).* 12 and 13"):
        tk.build(CASES["embedding"].proto, "cpu").run({"ids": np.zeros((1, 13), np.int64)})
    with pytest.raises(tk.Error, match="share a name"):
        tk.build(model("(float[N] a, float[N] b) => (y) { y = Add(a, b) }"), "cpu").run(
            {"a": X[0], "b": X[:, 0]}
        )


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.device)])
@pytest.mark.parametrize("index", [50, -51, 2**32 + 1, 2**63 - 1, -(2**63)])
def test_an_index_out_of_range(target, index):
    engine = tk.build(model("(int64[N] i) => (y) { y = Gather(table, i) }", table=(50, 16)), target)
    with pytest.raises(
        tk.Error, match=r"is out of range in node 'gather0' \(Gather\), whose axis has size 50"
    ):
        engine.run({"i": np.array([3, index, 4])})
    np.testing.assert_array_equal(*engine.run({"i": np.array([49, -1])})["y"])


@pytest.mark.skipif(gpu.is_present(), reason="needs a machine with no GPU")
def test_cuda_with_no_gpu(refusal):
    assert "no NVIDIA GPU" in refusal("run", "good.onnx", "--target", "cuda")


@pytest.mark.parametrize(
    "target", ["cuda:sm_87", "cpu:avx2" if platform.machine() == "aarch64" else "cpu:neon"]
)
@pytest.mark.parametrize("words", ["run", "debug blame", "debug precision", "debug reduce -o small.onnx"])
def test_absent_hardware_is_no_fault_of_the_model_or_its_inputs(refusal, target, words):
    assert f"is not a {target}" in refusal(*words.split(), "good.onnx", "--target", target)


def test_cuda_without_the_extra(refusal, monkeypatch, caplog):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name == "triton" else find_spec(name)
    )
    assert "`cuda` extra" in refusal("run", "good.onnx", "--target", "cuda")
    # With a GPU that cannot be used, the default falls to the CPU and says why, but bench refuses.
    monkeypatch.setattr(gpu, "is_present", lambda: True)
    assert tk.build(GOOD).target.startswith("cpu")
    assert "`cuda` extra" in caplog.text
    assert "`cuda` extra" in refusal("bench", "--onnx=good.onnx")


def test_unknown_options(refusal):
    assert "unknown target" in refusal("run", "good.onnx", "--target", "tpu")
    assert "fp8 is not available on cpu" in refusal("run", "good.onnx", "--target", "cpu", "--fp8")
    with pytest.raises(tk.Error, match="precision 'fp12'"):
        tk.build(GOOD, precision="fp12")


def test_a_failed_build_leaves_the_output_alone(refusal, tmp_path, monkeypatch):
    (tmp_path / "e").write_text("precious")
    refusal("build", "absent.onnx", "-o", "e")

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    assert "No space left" in refusal("build", "good.onnx", "--target=cpu", "-o", "e")
    assert (tmp_path / "e").read_text() == "precious"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["e", "good.onnx"]


def test_an_output_never_replaces_the_model(refusal):
    assert "it is an input" in refusal("build", "good.onnx", "-o", "./good.onnx")
    assert "no folder" in refusal("build", "good.onnx", "-o", "absent/e")


def test_a_file_that_is_not_an_engine(refusal):
    assert "not a tensorkiln engine" in refusal("bench", "--loadEngine=good.onnx")


def test_generated_inputs_that_the_model_refuses(refusal):
    onnx.save(model("(float[3,4] x, int64[2] shape) => (y) { y = Reshape(x, shape) }"), "m.onnx")
    assert "--load-inputs" in refusal("run", "m.onnx")


def test_an_archive_with_a_damaged_directory(refusal, tmp_path):
    np.savez("x.npz", x=X)
    content = bytearray((tmp_path / "x.npz").read_bytes())
    content[content.index(b"PK\x01\x02") + 10] = 77  # The method of compression.
    (tmp_path / "x.npz").write_bytes(content)
    assert "x.npz is not an .npz file" in refusal("run", "good.onnx", "--load-inputs", "x.npz")


def test_reducing_a_model_whose_external_data_is_missing(refusal, tmp_path):
    onnx.save(onnx.load("good.onnx"), "m.onnx", save_as_external_data=True, location="m.data")
    (tmp_path / "m.data").unlink()
    assert "m.data, which is missing" in refusal("debug", "reduce", "m.onnx", "-o", "small.onnx")


def test_lint_names_a_constant_with_no_value(command):
    proto = model("(float[2] x) => (float[2] y) { [hollow] c = Constant() y = Add(x, c) }")
    onnx.save(proto, "m.onnx")
    assert "onnxruntime [hollow]" in command("check", "lint", "m.onnx", status=1)


def test_a_hub_model_brings_its_external_data(tmp_path, monkeypatch):
    (hub := tmp_path / "hub" / "onnx").mkdir(parents=True)
    onnx.save(onnx.load("good.onnx"), hub / "m.onnx", save_as_external_data=True, location="m.data")

    def download(repo, name, local_dir=tmp_path / "hub cache"):
        assert repo == "owner/repo"
        (local_dir / name).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(hub.parent / name, local_dir / name)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    sources = ("hf:owner/repo/onnx/m.onnx", "good.onnx")
    np.testing.assert_array_equal(*(tk.build(source, "cpu").run({"x": X})["y"] for source in sources))
    with pytest.raises(tk.Error, match="cannot fetch hf:owner/repo/absent"):
        tk.build("hf:owner/repo/absent")
