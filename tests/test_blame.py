"""debug blame names the node, the cause and the cure; and golden files."""

import copy
import json
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from cases import CASES
from onnx import numpy_helper
from support import model, random_feeds
from test_precision import CNN, TRANSFORMER, cancelling, samples, unseen

import tensorkiln as tk
from tensorkiln.accuracy.witness import Witness
from tensorkiln.data.polygraphy import load_runs, save_runs
from tensorkiln.frontend.source import read_model

rng = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def blame(command):
    def run(proto, feeds, *flags, status=1):
        """The culprits, and what was printed."""
        np.savez("x.npz", **feeds)
        if not isinstance(proto, str):
            onnx.save(proto, "m.onnx")
        words = [
            proto if isinstance(proto, str) else "m.onnx",
            "--target",
            "cpu",
            "--load-inputs",
            "x.npz",
            *flags,
        ]
        printed = command("debug", "blame", *words, "--report", "r.json", status=status)
        return json.loads(Path("r.json").read_text())["culprits"], printed

    return run


def first(result):
    return result[0][0]["node"], result[0][0]["cause"]


# One of these has no data to build on, and the other makes NaN by itself.
@pytest.mark.parametrize("name", sorted(CASES.keys() - {"matmul_over_nothing", "float_functions"}))
def test_a_right_engine_has_no_culprit(name, blame):
    culprits, printed = blame(CASES[name].proto, next(iter(CASES[name].feeds())), "--fp16", status=0)
    assert not culprits and "No node is at fault" in printed


@pytest.mark.parametrize("flag", ["--strongly-typed", "--bf16", "--int8"])
@pytest.mark.parametrize("proto", [CNN, TRANSFORMER], ids=["cnn", "transformer"])
def test_nor_in_any_other_precision(proto, flag, blame):
    assert not blame(proto, unseen(proto), flag, status=0)[0]


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8e4m3fn", "float8e5m2"])
def test_nor_where_the_model_itself_rounds(name, blame):
    kind = onnx.TensorProto.DataType.Value(name.upper())
    nodes = f"m = MatMul(x, w)  narrow = Cast<to={kind}>(m)  wide = Cast<to=1>(narrow)  y = MatMul(wide, w)"
    proto = model(f"(float[8,32] x) => (y) {{ {nodes} }}", 21, w=(32, 32))
    assert not blame(proto, random_feeds(proto), status=0)[0]


@pytest.mark.parametrize("node", ["Cast<to=1>(m)", "Identity(m)", "Reshape(m, same)"])
def test_nor_in_a_node_that_changes_nothing_after_a_narrow_one(node, blame):
    proto = model(
        f"(float[8,32] x) => (y) {{ m = MatMul(x, w)  c = {node}  y = Tanh(c) }}", w=(32, 32), same=[8, 32]
    )
    assert not blame(proto, random_feeds(proto), "--int8", status=0)[0]


def test_nor_where_it_rounds_a_constant_that_a_sine_magnifies(blame):
    text = "(float16[64,8] x) => (y) { angles = Mul(places, rates)  s = Sin(angles)  y = Mul(x, s) }"
    places, rates = np.float16(np.arange(64)[:, None]), np.float16(np.linspace(0.3, 0.9, 8))
    proto = model(text, places=places, rates=rates)
    assert not blame(proto, random_feeds(proto), status=0)[0]


TWO = (
    "(float[8,32] x) => (y) { [one] a = MatMul(x, v) [relu] r = Relu(a) [two] b = MatMul(r, w) y = Tanh(b) }"
)


@pytest.mark.parametrize(("scale", "cause"), [(5e3, "overflow"), (1e-7, "underflow")])
def test_the_cure_cures_a_saved_engine(scale, cause, blame):
    proto = model(TWO, v=(20 * rng.standard_normal((32, 32)) / 6).astype(np.float32), w=(32, 32))
    feeds = {"x": random_feeds(proto)["x"] * np.float32(scale)}
    tk.build(proto, "cpu", "fp16").save("e")
    result = blame("e", feeds)
    assert (
        first(result) == ("relu" if cause == "overflow" else "one", cause)
        and len(result[1].splitlines()) <= 14
    )
    pins = dict(word.split(":") for each in result[0] for word in shlex.split(each["cure"])[1:])
    tk.build(proto, "cpu", "fp16", layer_precisions=pins).save("e")
    assert not blame("e", feeds, status=0)[0]


def test_a_float16_model_that_overflows_by_itself(blame):
    text = "(float16[4,8] x) => (y) { [square] s = Mul(x, x) m = ReduceMean(s) r = Sqrt(m) y = Div(x, r) }"
    result = blame(model(text), {"x": np.full((4, 8), 400, np.float16)})
    assert "WRONG" in result[1]
    assert (
        first(result) == ("square", "overflow")
        and "in the model" in result[0][0]["cure"]
        and len(result[0]) == 1
    )


def test_the_first_nan_of_the_model_itself(blame):
    proto = model("(float[8] x) => (y) { n = Neg(x) [log] l = Log(n) y = Add(l, x) }")
    assert first(blame(proto, {"x": np.linspace(-1, 1, 8, dtype=np.float32)})) == ("log", "first NaN")


def test_nan_that_an_input_brings(blame):
    proto = model("(float[2] x, float[2] bad) => (y) { n = Neg(x) y = Add(n, bad) }")
    assert (
        "the input 'bad' already has NaN"
        in blame(proto, {"x": np.float32([1, 2]), "bad": np.float32([1, np.nan])})[1]
    )


def test_clipping_in_int8(blame):
    tk.build(CNN, "cpu", "int8", data=samples(CNN), max_error=1).save("e")
    culprits, _ = blame("e", {"x": 6 * unseen(CNN)["x"]})
    assert culprits[0]["cause"] == "clipping" and "calibrate" in culprits[0]["cure"]


def test_cancellation(blame):
    proto = cancelling()
    culprits, _ = blame(proto, unseen(proto), "--layer-precisions", "*:bf16")
    assert (culprits[0]["op"], culprits[0]["cause"]) == ("Sub", "cancellation")
    assert set(culprits[0]["cure"].split()[1:]) == {"fragile:float32", "exact:float32"}


def test_roundings_that_add_up_are_no_fault(blame):
    culprits, printed = blame(CNN, unseen(CNN), "--layer-precisions", "*:int8", "--max-error", "1e-3")
    assert {each["cause"] for each in culprits} == {"rounding"} and "debug precision" in printed
    assert [each["effect"] for each in culprits] == sorted(
        (each["effect"] for each in culprits), reverse=True
    )


@pytest.mark.parametrize(
    ("weight", "node"), [("wk", "k"), ("wo", "out"), ("gain", "layernormalization0"), ("bias", "add12")]
)
def test_a_fault_inside_a_fused_kernel_is_narrowed_to_its_node(weight, node, blame, monkeypatch):
    proto = copy.deepcopy(TRANSFORMER)
    (bias,) = (tensor for tensor in proto.graph.initializer if tensor.name == "bias")
    bias.CopyFrom(numpy_helper.from_array(rng.standard_normal(192).astype(np.float32), "bias"))
    from tensorkiln.runtime import engine

    def spoiling(program, threads):
        weights = tuple((name, x * np.float32(1.05) if name == weight else x) for name, x in program.weights)
        return executor_for(replace(program, weights=weights))

    executor_for = engine.executor_for
    monkeypatch.setattr(engine, "executor_for", spoiling)
    culprits, _ = blame(proto, unseen(proto), "--fp16")
    assert [each["node"] for each in culprits] == [node] and f"'{weight}' were 1.05" in culprits[0]["detail"]


def test_faults_are_ranked_by_their_effect(blame):
    text = "(float[8,32] x) => (y) { [loud] a = MatMul(x, v) s = Mul(a, tiny) [quiet] b = MatMul(x, w) y = Add(s, b) }"
    onnx.save(proto := model(text, v=(32, 32), w=(32, 32), tiny=1e-3), "true.onnx")
    for tensor, factor in zip(proto.graph.initializer, (2, 1.01)):
        tensor.CopyFrom(
            numpy_helper.from_array(numpy_helper.to_array(tensor) * np.float32(factor), tensor.name)
        )
    culprits, _ = blame(proto, random_feeds(proto), "--against", "true.onnx")
    assert [each["node"] for each in culprits] == ["quiet", "loud"] and culprits[0]["error"] == pytest.approx(
        0.01, 1e-2
    )


def renamed(proto):
    proto = copy.deepcopy(proto)
    for node in proto.graph.node:
        node.name = f"other/{node.name}"
        for names in (node.input, node.output):
            names[:] = [f"t{name[::-1]}" for name in names]
    for tensor in (*proto.graph.input, *proto.graph.output, *proto.graph.initializer):
        tensor.name = f"t{tensor.name[::-1]}"
    return proto


@pytest.mark.parametrize("shares_names", [True, False])
def test_against_another_export(shares_names, blame):
    onnx.save(TRANSFORMER if shares_names else renamed(TRANSFORMER), "true.onnx")
    assert not blame(TRANSFORMER, unseen(TRANSFORMER), "--against", "true.onnx", "--fp16", status=0)[0]
    edited = copy.deepcopy(TRANSFORMER)
    (softmax,) = (node for node in edited.graph.node if node.op_type == "Softmax")
    softmax.attribute.append(onnx.helper.make_attribute("axis", 1))
    (culprit,), _ = blame(edited, unseen(edited), "--against", "true.onnx", "--fp16")
    assert culprit["node"] == softmax.name and "axis is 1" in culprit["detail"]


def test_against_an_export_that_spells_an_operator_out(blame):
    start, end = "(float[4,16] x) => (y) { a = MatMul(x, v)", "[last] y = MatMul(n, w) }"
    onnx.save(renamed(model(f"{start} n = Softmax(a) {end}", v=(16, 16), w=(16, 16))), "true.onnx")
    spelled = f"{start} e = Exp(a) s = ReduceSum(e, one) n = Div(e, s) {end}"
    proto = model(spelled, v=(16, 16), w=(16, 16), one=np.array([1]))
    assert not blame(proto, random_feeds(proto), "--against", "true.onnx", status=0)[0]
    proto.graph.initializer[1].CopyFrom(numpy_helper.from_array(np.eye(16, dtype=np.float32), "w"))
    assert first(blame(proto, random_feeds(proto), "--against", "true.onnx")) == ("last", "edit")


def test_against_the_model_that_was_quantised(blame):
    onnx.save(CNN, "true.onnx")
    plan = tk.build(
        CNN, "cpu", "int8", data=samples(CNN), layer_precisions={"*": "fp32", "two": "int8"}
    ).precision_plan
    tk.export_quantized(CNN, plan, "q.onnx")
    (culprit,), _ = blame("q.onnx", unseen(CNN), "--against", "true.onnx")
    assert culprit["cause"] == "quantisation" and culprit["node"].startswith("c/")


# Golden files


@pytest.fixture
def golden(command):
    """ONNX Runtime's tensors for the CNN, on Polygraphy's inputs."""
    onnx.save(CNN, "m.onnx")
    marked = ["--onnx-outputs", "mark", "all", "--iterations", "2"]
    command("run", "m.onnx", "--onnxrt", *marked, "--save-outputs", "g.json", "--save-inputs", "i.json")
    return load_runs("g.json")


@pytest.mark.parametrize("subject", ["m.onnx", "e"])
def test_a_layerwise_file_is_compared_whole(subject, golden, command):
    tk.build(CNN, "cpu").save("e")
    golden[0][1][0]["(Unnamed Layer* 3) output"] = np.zeros(2, np.float32)
    save_runs(golden, "g.json")
    printed = command("run", subject, "--target", "cpu", "--trt", "--load-outputs", "g.json")
    assert f"{len(CNN.graph.node)} tensors" in printed and "(Unnamed Layer* 3) output" in printed
    assert "would need --atol" in command(
        "run", subject, "--load-outputs", "g.json", "--abs", "0", "--rel", "0", status=1
    )


def test_other_inputs_are_suspected_and_a_file_of_strangers_fails(golden, command):
    assert "inputs or the model probably differ" in command(
        "run", "m.onnx", "--load-outputs", "g.json", "--seed", "5", status=1
    )
    assert "other inputs" in command(
        "debug", "blame", "m.onnx", "--load-outputs", "g.json", "--seed", "5", status=1
    )
    np.savez("strangers.npz", other=np.zeros(3))
    words = ("run", "m.onnx", "--load-outputs", "strangers.npz")
    assert "'y' is compared with 'other'" in command(*words, status=1)
    assert "0 tensors" in command(*words, "--trt-exclude-outputs", "y", status=1)


def test_suspects_that_were_not_examined_are_counted(command):
    nodes = " ".join(f"t{n + 1} = Sin(t{n})" for n in range(11))
    onnx.save(model(f"(float[64] t0) => (t11) {{ {nodes} }}"), "m.onnx")
    tensors = [np.linspace(1, 2, 64, dtype=np.float32)]
    for n in range(11):
        tensors.append(np.sin(tensors[-1]) * np.float32(1.2 - n / 100))
    np.savez("x.npz", t0=tensors[0])
    np.savez("saved.npz", **{f"t{n}": tensors[n] for n in range(1, 12)})
    files = ("--load-inputs", "x.npz", "--load-outputs", "saved.npz", "--report", "r.json")
    assert "3 more tensors err beyond rounding" in command("debug", "blame", "m.onnx", *files, status=1)
    assert json.loads(Path("r.json").read_text())["not_examined"] == ["t10", "t11", "t9"]


@pytest.mark.parametrize("every", [1, 2])
def test_another_runtime_is_blamed_from_its_file(every, blame):
    feeds, names = unseen(CNN), [node.output[0] for node in CNN.graph.node][::-every]
    np.savez("good.npz", **Witness(read_model(CNN), names).run(feeds))
    assert not blame(CNN, feeds, "--load-outputs", "good.npz", status=0)[0]
    faulty = copy.deepcopy(CNN)
    (tensor,) = (each for each in faulty.graph.initializer if each.name == "k2")
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * np.float32(1.05), "k2"))
    np.savez("bad.npz", **Witness(read_model(faulty), names).run(feeds))
    assert [each["node"] for each in blame(CNN, feeds, "--load-outputs", "bad.npz")[0]] == ["two"]


def test_marked_tensors_are_judged_too(command):
    onnx.save(CNN, "m.onnx")
    marks = ["--trt-outputs", "mark", "all", "--onnx-outputs", "mark", "all", "--fail-fast"]
    assert "inner tensors, none failed" in command(
        "run", "m.onnx", "--target", "cpu", "--trt", "--onnxrt", *marks
    )
    assert "within tolerance" in command("run", "m.onnx", "--target", "cpu", *marks, "--atol", "1e-4")
