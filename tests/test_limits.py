"""Large models work, and hostile ones get a quick, clear answer."""

import numpy as np
import onnx
import pytest
from support import model

import tensorkiln as tk


def with_external_weight(folder, location, count, text):
    proto = model(text)
    weight = proto.graph.initializer.add(name="w", data_type=onnx.TensorProto.FLOAT, dims=count)
    weight.data_location = onnx.TensorProto.EXTERNAL
    weight.external_data.add(key="location", value=location)
    (folder / "m.onnx").write_bytes(proto.SerializeToString())
    return folder / "m.onnx"


@pytest.mark.parametrize("how", ["relative", "absolute", "link"])
def test_external_data_may_not_lie_outside_the_folder(tmp_path, how):
    (tmp_path / "model").mkdir()
    np.ones(4, np.float32).tofile(outside := tmp_path / "outside.bin")
    (tmp_path / "model" / "link.bin").symlink_to(outside)
    location = {"relative": "../outside.bin", "absolute": str(outside), "link": "link.bin"}[how]
    with pytest.raises(tk.Error, match="outside the model's folder"):
        tk.build(
            with_external_weight(tmp_path / "model", location, [4], "(float[4] x) => (y) { y = Add(x, w) }"),
            "cpu",
        )


@pytest.mark.slow
def test_a_model_over_two_gigabytes_is_memory_mapped(tmp_path):
    rows = 2**19 + 9
    table = np.memmap(tmp_path / "w.bin", np.float32, "w+", shape=(rows, 1024))
    table[-1] = np.arange(1024)
    table.flush()
    engine = tk.build(
        with_external_weight(tmp_path, "w.bin", table.shape, "(int64[1] i) => (y) { y = Gather(w, i) }"),
        "cpu",
    )
    assert not engine.program.weights[0][1].flags.owndata
    engine.save(tmp_path / "e")
    np.testing.assert_array_equal(
        tk.load(tmp_path / "e").run({"i": np.array([rows - 1])})["y"][0], np.arange(1024)
    )
    (tmp_path / "e").unlink()


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("y = Expand(x, absurd)", "a size must be below"),
        ("y = Expand(x, cube)", "may have at most"),
        ("y = Reshape(x, cube)", "number of elements"),
        (
            "r = Range(zero, billion, one) f = Cast<to=1>(r) s = Sin(f) y = Add(x, s)",
            r"a constant would take 4\.0 GB",
        ),
        ("r = Range(zero, billion, one) y = Reshape(x, r)", "cannot be used as a list of sizes"),
        ("c = ConstantOfShape<value=float[1] {1}>(cube) y = ReduceSum(c)", "at most"),
    ],
)
def test_sizes_that_overflow(nodes, cause):
    proto = model(
        f"(float[1] x) => (y) {{ {nodes} }}", absurd=[2**62], cube=[2**30] * 3, zero=0, one=1, billion=10**9
    )
    with pytest.raises(tk.Error, match=cause):
        tk.build(proto, "cpu")


def test_a_size_that_overflows_at_run_time():
    engine = tk.build(model("(float[1] x, int64[3] shape) => (y) { y = Expand(x, shape) }"), "cpu")
    for shape, cause in (
        ([2**62, 1, 1], "must be below"),
        ([2**30] * 3, "at most"),
        ([-3, 1, 1], "negative"),
    ):
        with pytest.raises(tk.Error, match=cause):
            engine.run({"x": np.ones(1, np.float32), "shape": np.array(shape)})


def functions(bodies):
    header = '<domain: "acme", opset_import: ["" : 18, "acme" : 1]>'
    definitions = " ".join(f"{header} F{n} (x) => (y) {{ {body} }}" for n, body in enumerate(bodies))
    return model(f"(float[1] x) => (y) {{ y = acme.F0(x) }} {definitions}")


def test_functions_that_recurse_or_explode():
    with pytest.raises(tk.Error, match="more than 64 deep"):
        tk.build(functions(["y = acme.F0(x)"]), "cpu")
    doubling = [f"a = acme.F{n}(x) y = acme.F{n}(a)" for n in range(1, 50)]
    with pytest.raises(tk.Error, match="too many nodes"):
        tk.build(functions([*doubling, "y = Identity(x)"]), "cpu")


@pytest.mark.parametrize(
    ("text", "opset", "cause"),
    [
        ("(string[1] x) => (y) { y = Identity(x) }", 18, "type string"),
        ("(float[1] x) => (y) { y = StringNormalizer(x) }", 18, r"StringNormalizer \(for text"),
        ("(float[1] x) => (y) { y = ai.onnx.ml.Binarizer(x) }", 18, "classical machine learning"),
        ("(float[1] x) => (y) { y = ai.onnx.preview.training.Gradient(x) }", 18, "for training"),
        (
            "(float[1,1] x, float[1] v) => (y) { y, a, b, c, d = BatchNormalization(x, v, v, v, v) }",
            9,
            "optional output 'a'",
        ),
        ("(seq(float[1]) x) => (y) { y = SequenceLength(x) }", 18, "input 'x'"),
        ("(float[1] x) => (y) { y = Add(x, x) }", 6, "opset 6"),
        ("(float[1] x) => (y) { y = Add(x, x) }", 99, "opset 99"),
        ("(float[1] x) => (y) { y = Selu<colour=1>(x) }", 18, "attribute 'colour'"),
    ],
)
def test_refusals_name_what_is_refused(text, opset, cause):
    with pytest.raises(tk.Error, match=cause):
        tk.build(model(text, opset), "cpu")
