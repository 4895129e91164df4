"""Edited models pass ONNX's checker, and give what they gave before."""

from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest
from cases import CASES
from support import assert_close, model, random_feeds, witness

import tensorkiln as tk
from tensorkiln.accuracy.measure import relative_error

NET = model(
    """(float[N,8] x) => (float[N,2,4] y) {
        t = Transpose(w) [dense] h = MatMul(x, t) [bend] r = Relu(h) [idle] spare = Neg(h)
        sizes = Shape(r) rows = Slice(sizes, zero, one) wide = Gather(sizes, one) half = Div(wide, two)
        target = Concat<axis=0>(rows, two, half) [split] y = Reshape(r, target)
    }""",
    w=(8, 8),
    zero=[0],
    one=[1],
    two=[2],
)
FEEDS = random_feeds(NET, N=3)


@pytest.fixture
def edited(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(tool, proto, *flags):
        if proto is not None:
            onnx.save(proto, "m.onnx")
        command(
            *(["convert"] if tool == "convert" else ["surgeon", tool]), "m.onnx", "-o", "out.onnx", *flags
        )
        onnx.checker.check_model("out.onnx", full_check=True)
        return onnx.load("out.onnx")

    return run


def operators(proto):
    return [node.op_type for node in proto.graph.node]


def assert_the_same(result, proto, feeds=FEEDS):
    assert_close(witness(result, feeds), witness(proto, feeds), 1e-6)


@pytest.mark.parametrize("name", CASES)
def test_folding_and_halving_every_kind_of_model(edited, name):
    case = CASES[name]
    folded = edited("sanitize", case.proto, "--fold-constants")
    assert len(folded.graph.node) <= len(case.proto.graph.node)
    for feeds in case.feeds()[:3]:
        assert_close(witness(folded, feeds), witness(case.proto, feeds))
    halved, feeds = edited("convert", folded, "--fp-to-fp16"), case.feeds()[0]
    found = witness(halved, feeds)
    for output, y in witness(case.proto, feeds).items():
        assert found[output].dtype == y.dtype and relative_error(found[output], y) < 0.02, output


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ("", operators(NET)),
        ("--cleanup --toposort", [op for op in operators(NET) if op != "Neg"]),
        ("--fold-constants", ["MatMul", "Relu", "Shape", "Slice", "Concat", "Reshape"]),
        ("--fold-constants --override-input-shapes x:[3,8]", ["MatMul", "Relu", "Reshape"]),
        (
            "--fold-constants --force-fallback-shape-inference --load-inputs x.npz",
            ["MatMul", "Relu", "Reshape"],
        ),
        ("--fold-constants --num-passes 1", ["MatMul", "Relu", "Shape", "Slice", "Div", "Concat", "Reshape"]),
        ("--fold-constants --no-fold-shapes", [op for op in operators(NET)[1:] if op != "Neg"]),
        ("--fold-constants --no-shape-inference", [op for op in operators(NET)[1:] if op != "Neg"]),
        (
            "--fold-constants --fold-size-threshold 0.1K",
            ["Transpose", "MatMul", "Relu", "Shape", "Slice", "Concat", "Reshape"],
        ),
    ],
)
def test_what_sanitize_leaves(edited, flags, kept):
    np.savez("x.npz", **FEEDS)
    result = edited("sanitize", NET, *flags.split())
    assert operators(result) == kept
    assert_the_same(result, NET)


def test_other_outputs(edited):
    result = edited("sanitize", NET, "--outputs", "h", "r", "y", "--exclude-outputs", "y", "--cleanup")
    found = witness(result, FEEDS)
    assert list(found) == ["h", "r"] and operators(result) == ["Transpose", "MatMul", "Relu"]
    assert np.array_equal(found["r"].ravel(), witness(NET, FEEDS)["y"].ravel())


def test_a_constant_condition_and_constants_inside_bodies(edited):
    text = """(float[3] x, int64 trips) => (float[3] y, float[3] fixed) {
        fixed = Add(w, w) yes = Greater(two, zero)
        a = If(yes) <
            then_branch = t () => (float[3] p) {
                no = Not(yes)
                p = If(no) <then_branch = c () => (float[3] u) { u = Neg(x) },
                            else_branch = d () => (float[3] v) { k = Exp(w) v = Mul(x, k) }>
            },
            else_branch = e () => (float[3] q) { k = Abs(w) q = Add(x, k) }
        >
        y, all = Loop(trips, "", a) <
            body = b (int64 i, bool go, float[3] before) => (bool again, float[3] after, float[3] step) {
                again = Identity(go) step = Sqrt(fixed) after = Add(before, step)
            }
        >
    }"""
    proto = model(text, w=np.float32([1, 2, 3]), two=2, zero=0)
    result = edited("sanitize", proto, "--fold-constants")
    assert [op for op in operators(result) if op != "Identity"] == ["Mul", "Loop"]
    assert "Sqrt" not in [node.op_type for node in result.graph.node[-1].attribute[0].g.node]
    feeds = {"x": np.float32([1, -1, 2]), "trips": np.array(3)}
    assert_the_same(result, proto, feeds)
    assert_close(tk.build(result, "cpu").run(feeds), witness(proto, feeds))


def test_quantised_weights_stay_quantised(edited):
    text = """(float[N,8] x) => (float[N,8] y) {
        s = Mul(step, step) q = QuantizeLinear(x, s, zero) d = DequantizeLinear(q, s, zero)
        wq = QuantizeLinear(w, s, zero) wd = DequantizeLinear(wq, s, zero) t = Transpose(wd) y = MatMul(d, t)
    }"""
    proto = model(text, w=(8, 8), step=0.125, zero=np.int8(0))
    result = edited("sanitize", proto, "--fold-constants")
    assert operators(result) == operators(proto)[1:]
    assert_the_same(result, proto)
    halved = edited("convert", proto, "--fp-to-fp16")
    assert operators(halved).count("DequantizeLinear") == 2
    assert relative_error(witness(halved, FEEDS)["y"], witness(proto, FEEDS)["y"]) < 2e-3


def test_folding_goes_on_around_unknown_and_random_operators(edited):
    text = """(float[N,8] x) => (float[N,8] y, float[8,8] noise) {
        t = Transpose(w) u = com.microsoft.Inverse(t) v = Neg(u) y = MatMul(x, v) noise = RandomNormalLike<seed=1.0>(t)
    }"""
    proto = model(text, w=(8, 8))
    result = edited("sanitize", proto, "--fold-constants")
    assert operators(result) == ["Inverse", "Neg", "MatMul", "RandomNormalLike"]
    assert_the_same(result, proto)
    halved = edited("convert", proto, "--fp-to-fp16")
    assert relative_error(witness(halved, FEEDS)["y"], witness(proto, FEEDS)["y"]) < 2e-3


@pytest.mark.parametrize("flags", [[], ["--fold-constants"], ["--fp-to-fp16"]])
def test_ir_version_3_lists_its_weights_as_inputs(edited, flags):
    text = "(float[3,8] x, float[8,8] w) => (float[3,8] y) { t = Transpose(w) y = MatMul(x, t) }"
    proto = model(text, opset=8, w=(8, 8))
    proto.ir_version = 3
    result = edited("sanitize", proto, *flags)
    assert_close(witness(result, FEEDS), witness(proto, FEEDS), 3e-3 if "--fp-to-fp16" in flags else 0)


def test_external_data(edited, command):
    Path("weights").mkdir()
    proto = onnx.ModelProto.FromString(NET.SerializeToString())
    onnx.save(proto, "m.onnx", save_as_external_data=True, location="m.data", size_threshold=100)
    data = Path("m.data").read_bytes()
    assert_the_same(edited("sanitize", None, "--fold-constants"), NET)
    assert_the_same(
        edited("sanitize", None, "--save-external-data", "--external-data-size-threshold", "100"), NET
    )
    assert Path("out.onnx.data").read_bytes() == data
    words = ("surgeon", "sanitize", "m.onnx", "--fold-constants", "-o", "out.onnx")
    assert "it belongs to m.onnx" in command(*words, "--save-external-data", "m.data", status=1)
    Path("m.data").rename("weights/m.data")
    assert "m.data, which is missing" in command(*words, status=1)
    assert "'w' float[8,8]" in command(
        "inspect", "model", "m.onnx", "--show", "weights", "--ignore-external-data"
    )
    assert_the_same(edited("extract", None, "--external-data-dir", "weights"), NET)


def test_weights_of_every_type_are_written_as_they_were(edited):
    proto = model(
        "(float[N,8] x) => (float[N,8] y) { y = Relu(x) }", empty=np.zeros((0, 2)), large=(300, 300)
    )
    helper, kinds = onnx.helper, onnx.TensorProto
    proto.graph.initializer.extend(
        [
            helper.make_tensor("listed", kinds.FLOAT16, [3], [1, 2, 3]),
            helper.make_tensor("packed", kinds.INT4, [3], [1, -2, 3]),
            helper.make_tensor("words", kinds.STRING, [2], [b"a", b"bc"]),
            helper.make_tensor("flag", kinds.BOOL, [], [True]),
        ]
    )
    found, expected = (
        [(t.name, t.data_type, onnx.numpy_helper.to_array(t).tolist()) for t in each.graph.initializer]
        for each in (edited("sanitize", proto), proto)
    )
    assert sorted(found) == sorted(expected)


def test_halving_leaves_sizes_and_integer_sums_exact(edited):
    text = """(float[N] x, uint8[1,64] bytes) => (float[N] y, int64[1] half, float[1,1] total) {
        y = Relu(x) n = Shape(y) real = Cast<to=1>(n) share = Mul(real, ratio) half = Cast<to=7>(share)
        sum = MatMulInteger(bytes, w) wide = Cast<to=1>(sum) total = Mul(wide, ratio)
    }"""
    proto = model(text, ratio=0.5, w=np.full((64, 1), 255, np.uint8))
    result = edited("convert", proto, "--fp-to-fp16")
    feeds = {"x": np.ones(4102, np.float32), "bytes": np.full((1, 64), 255, np.uint8)}
    assert_close(tk.build(result, "cpu").run(feeds), witness(proto, feeds), 0)


def test_halving_clamps_and_keeps_the_ends(edited, command):
    proto = model(
        "(float[N,8] x) => (float[N,8] y) { h = MatMul(x, w) y = Min(h, huge) }", w=(8, 8), huge=1e30
    )
    result = edited("convert", proto, "--fp-to-fp16")
    assert operators(result) == ["Cast", "MatMul", "Min", "Cast"]
    assert {t.name: t.data_type for t in result.graph.initializer} == dict.fromkeys(
        ["w", "huge"], onnx.TensorProto.FLOAT16
    )
    assert "clamped in huge" in command("convert", "m.onnx", "--fp-to-fp16", "-o", "out.onnx")


@pytest.mark.parametrize(
    "flags",
    ["--inputs h:auto:auto", "--inputs h:[3,8]:float32", "--inputs h:auto:auto --model-input-shapes x:[3,8]"],
)
def test_two_extracted_parts_make_the_whole(edited, flags):
    head, tail = edited("extract", NET, "--outputs", "h:auto"), edited("extract", NET, *flags.split())
    assert operators(head) == ["Transpose", "MatMul"] and not {"MatMul", "Neg"} & set(operators(tail))
    assert tail.graph.input[0].type.tensor_type.shape.dim[0].dim_value == 3 * ("3" in flags)
    assert_close(witness(tail, witness(head, FEEDS)), witness(NET, FEEDS), 0)


def test_a_cut_through_what_a_branch_reads(edited):
    case = CASES["nested_branches"]
    head = edited("extract", case.proto, "--outputs", "h:auto")
    tail = edited("extract", case.proto, "--inputs", "x:auto:auto", "h:auto:auto")
    assert "MatMul" not in operators(tail)
    for feeds in case.feeds():
        assert_close(witness(tail, feeds | witness(head, feeds)), witness(case.proto, feeds), 0)


def test_insert_replaces_a_node_or_adds_one(edited):
    h = FEEDS["x"] @ onnx.numpy_helper.to_array(NET.graph.initializer[0]).T
    result = edited(
        "insert",
        NET,
        "--op",
        "LeakyRelu",
        "--inputs",
        "h",
        "--outputs",
        "r",
        "--attrs",
        "alpha=2",
        "--name",
        "leak",
    )
    assert "Relu" not in operators(result) and "leak" in [node.name for node in result.graph.node]
    assert_close(witness(result, FEEDS), {"y": np.where(h < 0, 2 * h, h).reshape(3, 2, 4)})
    for tensor, expected in (("h", np.maximum(-h, 0)), ("x", np.maximum(-h, 0)), ("y", -np.maximum(h, 0))):
        result = edited("insert", NET, "--op", "Neg", "--inputs", tensor, "--outputs", tensor)
        assert_close(witness(result, FEEDS), {"y": expected.reshape(3, 2, 4)})


def test_insert_a_plugin_with_each_kind_of_attribute(edited):
    attributes = ["count=3", "rate=0.5", 'mode="7"', "word=same", "sizes=[1,2]", "gains=[1,2.5]"]
    result = edited(
        "insert", NET, "--op", "MyPlugin", "--inputs", "h", "--outputs", "r", "--attrs", *attributes
    )
    (node,) = (node for node in result.graph.node if node.op_type == "MyPlugin")
    found = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    assert found == {
        "count": 3,
        "rate": 0.5,
        "mode": b"7",
        "word": b"same",
        "sizes": [1, 2],
        "gains": [1.0, 2.5],
    }


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("extract --outputs targt:auto", "Did you mean 'target'?"),
        ("extract --inputs target:auto:auto", "also depend on the input 'x'"),
        ("extract --outputs h:float33", "not a type"),
        ("extract --outputs h:int32", "not be a valid model"),
        ("insert --op Neg --inputs r --outputs h", "cycle"),
        ("insert --op Split --inputs h --outputs r r", "named twice"),
        ("insert --op Add --inputs h --outputs r", "not be a valid model"),
        ("insert --op Not --inputs h --outputs r", "not be a valid model"),
        ("insert --op Neg --inputs h --outputs x", "no node can make it"),
        ("sanitize --override-input-shapes x:[8]", "has 2 axes"),
        ("sanitize --override-input-shapes x:[1,9]", "not be a valid model"),
        ("sanitize --exclude-outputs y", "no outputs"),
    ],
)
def test_a_wrong_edit_leaves_the_file_as_it_was(edited, command, words, message):
    onnx.save(NET, "m.onnx")
    tool, *flags = words.split()
    assert message in command("surgeon", tool, "m.onnx", "-o", "m.onnx", *flags, status=1)
    assert onnx.load("m.onnx") == NET


def test_a_model_from_onnx_graphsurgeon(command, tmp_path):
    graph = gs.import_onnx(NET)
    tensors, scaled = graph.tensors(), gs.Variable("scaled:0", np.float32)
    graph.nodes.append(
        gs.Node("Mul", inputs=[tensors["y"], gs.Constant("gain", np.float32([3]))], outputs=[scaled])
    )
    graph.outputs = [scaled]
    onnx.save(gs.export_onnx(graph.cleanup().toposort()), path := tmp_path / "m.onnx")
    assert_close(tk.build(path, "cpu").run(FEEDS), {"scaled:0": 3 * witness(NET, FEEDS)["y"]})
    command("surgeon", "sanitize", path, "--fold-constants", "-o", path)
    onnx.checker.check_model(path, full_check=True)


def test_the_manuals_edit_from_python(monkeypatch):
    monkeypatch.chdir(Path(__file__).parent.parent)
    monkeypatch.setenv("TENSORKILN_TARGET", "cpu")
    exec(Path("docs/migrating.md").read_text().partition("```python")[2].partition("```")[0], names := {})
    result, feeds = names["ir"].to_proto(names["model"]), dict(np.load("examples/digits/digits.npz"))
    assert "LeakyRelu" in operators(result) and "Relu" not in operators(result)
    assert_close(names["engine"].run(feeds), witness(result, feeds))
