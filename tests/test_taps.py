"""Taps return any ONNX tensor, and change nothing else."""

import numpy as np
import pytest
from cases import CASES
from interpreter import InterpretedCuda, in_the_interpreter
from support import assert_close, graph_of, model, random_feeds
from test_precision import CNN, OUTLYING, samples, unseen

import tensorkiln as tk
from tensorkiln.accuracy.witness import Witness
from tensorkiln.building import Build
from tensorkiln.config import BuildConfig
from tensorkiln.frontend.source import read_model
from tensorkiln.rebuilding import build_again


def assert_same_bits(found, expected):
    for name, array in expected.items():
        assert found[name].tobytes() == array.tobytes(), name


def again(engine):
    return build_again(
        engine.blueprint, dict(engine.program.weights), engine.target, engine.program.plan.tactics
    )


def main_steps(engine):
    return [(step.tactic, step.tasks) for step in engine.program.plan.segments[0].steps]


@pytest.mark.parametrize("name", CASES)
def test_every_tensor_is_right_and_the_outputs_keep_their_bits(name):
    case = CASES[name]
    plain, tapped = tk.build(case.proto, "cpu"), tk.build(case.proto, "cpu", taps=["*"])
    outline = graph_of(case.proto).outline
    outer = [y for node in case.proto.graph.node for y in node.output if y and y not in outline.constants]
    feeds = next(iter(case.feeds()))
    found, expected = tapped.run(feeds), Witness(read_model(case.proto), outer).run(feeds)
    assert_same_bits(found, plain.run(feeds))
    assert list(found)[: len(plain.outputs)] == [spec.name for spec in plain.outputs]
    assert_close({name: found[name] for name in expected}, expected, 1e-4)


@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8"])
@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.device)])
@pytest.mark.parametrize("proto", [CNN, OUTLYING], ids=["cnn", "transformer"])
def test_lower_precision_keeps_its_bits_and_its_tactics(proto, target, precision):
    plain = tk.build(proto, target, precision, data=samples(proto), max_error=1e3)
    tapped = tk.build(proto, target, plain.precision_plan, taps=["*"])
    assert_same_bits(tapped.run(unseen(proto)), plain.run(unseen(proto)))
    remaining = iter(main_steps(tapped))
    assert all(step in remaining for step in main_steps(plain))


@pytest.mark.parametrize("name", ["residual_block", "patch_embedding", "attention_lowest_mask"])
def test_taps_in_the_cuda_interpreter(name):
    case, target = CASES[name], InterpretedCuda()
    engine = Build(graph_of(case.proto), target, BuildConfig(taps=("*",))).engine
    in_the_interpreter(engine, target)
    feeds = next(iter(case.feeds()))
    found, expected = engine.run(feeds), Witness(read_model(case.proto), list(engine.taps)).run(feeds)
    assert_close({name: found[name] for name in expected}, expected, 1e-4)


def test_the_rows_that_the_engine_computes_are_its_own_in_a_tap():
    case = CASES["last_token"]
    engine = tk.build(case.proto, "cpu", "bf16", taps=["f", "s"])
    found = engine.run(case.feeds()[0])
    assert all(engine.taps.values())
    np.testing.assert_array_equal(found["s"][:, -1], found["y"])


def test_what_is_never_formed_is_marked():
    text = """(float[1,8,4,4] x) => (y) { c = Conv(x, w)  n = BatchNormalization(c, g, b, b, g)  r = Relu(n)
        q = Reshape(r, rows)  k = Transpose<perm=[0,2,1]>(q)  s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, q) }"""
    proto = model(text, w=(8, 8, 1, 1), g=np.full(8, 2, np.float32), b=(8,), rows=np.array([1, 8, 16]))
    taps = tk.build(proto, "cpu", taps=["*"]).taps
    assert {name for name, is_formed in taps.items() if not is_formed} == {"c", "s", "p"}


FLOW = model(
    """(float[3] x, bool c) => (y) {
    h = Loop(three, , x) <body = g (int64 i, bool go, float[3] s) => (bool more, float[3] t) {
        more = Identity(go)  twice = Add(s, s)  t = Neg(twice) }>
    y = If(c) <then_branch = a () => (float[3] u) { big = Greater(h, x)  u = Abs(h) },
               else_branch = b () => (float[3] v) { v = Exp(h) }>
    unused = Shape(x) }""",
    three=np.array(3),
)


def test_taps_inside_loops_and_branches():
    x = np.array([1, -2, 3], np.float32)
    found = tk.build(FLOW, "cpu", taps=["*"]).run({"x": x, "c": np.array(True)})
    np.testing.assert_array_equal(found["twice"], [2 * x, -4 * x, 8 * x])
    assert (
        found["big"].tolist() == [False, True, False] and found["unused"].tolist() == [3] and "v" not in found
    )


def test_names_and_patterns():
    assert list(tk.build(CNN, "cpu", taps=["r?", "a", "k0", "x"]).run(unseen(CNN))) == [
        "y",
        "x",
        "k0",
        "a",
        "ra",
        "rb",
        "rs",
    ]
    with pytest.raises(tk.Error, match="no tensor of the model matches 'rbb'\nDid you mean 'rb'"):
        tk.build(CNN, "cpu", taps=["rbb"])
    with pytest.raises(tk.Error, match="list of"):
        tk.build(CNN, "cpu", taps="ra")


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_saved_engine_is_tapped_from_the_graph_in_its_file(precision, tmp_path, monkeypatch):
    shapes = {"x": ((1, 3, 16, 16), (4, 3, 16, 16), (8, 3, 16, 16))}
    tk.build(CNN, "cpu", precision, shapes, data=samples(CNN)).save(tmp_path / "e")
    monkeypatch.setenv("TENSORKILN_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr("tensorkiln.tuning.contest.Tuner._contest", None)
    source, build = again(tk.load(tmp_path / "e"))
    assert_same_bits(build.tapped(["rb", "p"]).run(unseen(CNN)), tk.load(tmp_path / "e").run(unseen(CNN)))
    assert_close(Witness(source).run(unseen(CNN)), Witness(read_model(CNN)).run(unseen(CNN)), 0)


def test_the_graph_in_the_file_holds_no_second_copy_of_the_weights():
    proto = model("(float[2,256] x) => (y) { y = MatMul(x, w) }", w=(256, 256), unused=(256, 256))
    engine = tk.build(proto, "cpu")
    assert len(engine.blueprint.model) < 500
    assert_same_bits(again(engine)[1].engine.run(random_feeds(proto)), engine.run(random_feeds(proto)))
