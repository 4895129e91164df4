"""Planted faults must fail the verdict, and what is right must pass it."""

import numpy as np
import onnx
import pytest
from cases import CASES
from support import graph_of, model, random_feeds

import tensorkiln as tk
from tensorkiln.accuracy.measure import Truth, judge
from tensorkiln.accuracy.verdict import generated_samples, given_samples, verify
from tensorkiln.data.generate import generate, sizes_to_check
from tensorkiln.frontend import registry
from tensorkiln.frontend.source import read_model
from tensorkiln.ir.reference import evaluate
from tensorkiln.ir.sizing import unmet

FP16_LIMIT = 0.02


def verdict_on(proto, tamper=None, run=None, max_error=None, data=None):
    """`tamper` changes the first output in place."""
    graph, run = graph_of(proto), run or tk.build(proto, "cpu").run

    def tampered(feeds):
        outputs = {name: np.array(array) for name, array in run(feeds).items()}
        if tamper:
            tamper(next(iter(outputs.values())))
        return outputs

    samples = given_samples(graph, data) if data else generated_samples(graph)
    return verify(tampered, read_model(proto), graph, samples, max_error)


def in_fp16(proto):
    return tk.build(proto, "cpu", "fp16").run


def note_of(verdict):
    return next(iter(verdict.outputs.values())).note


ATTENTION = CASES["attention_lowest_mask"].proto


@pytest.mark.parametrize("name", CASES)
def test_a_right_engine_passes(name):
    verdict = verdict_on(CASES[name].proto)
    assert verdict.passed, verdict


def test_a_tenth_of_a_percent_everywhere_fails():
    verdict = verdict_on(ATTENTION, lambda y: np.multiply(y, 1.001, out=y))
    assert not verdict.passed
    assert verdict.outputs["y"].error == pytest.approx(1e-3, rel=0.01)


def test_one_element_off_by_a_hundredth_of_the_rms_fails():
    def nudge(y):
        y[1, 7] += 0.01 * np.sqrt(np.mean(y**2))

    # So many elements that the norm alone would pass.
    verdict = verdict_on(model("(float[2048,1024] x) => (y) { y = Neg(x) }"), nudge)
    assert verdict.outputs["y"].error < verdict.outputs["y"].limit
    assert not verdict.passed and "element [1, 7]" in note_of(verdict)


def test_a_wrong_q_weight_fails_with_default_inputs():
    wrong = onnx.ModelProto.FromString(ATTENTION.SerializeToString())
    (weight,) = (tensor for tensor in wrong.graph.initializer if tensor.name == "wq")
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) * np.float32(1.05), "wq"))
    assert not verdict_on(ATTENTION, run=tk.build(wrong, "cpu").run).passed


def detector(last):
    text = f"""(float[1,300,32] x) => (y) {{
        b = MatMul(x, wb) unit = Sigmoid(b) boxes = Mul(unit, pixels) s = MatMul(x, ws) scores = Sigmoid(s)
        joined = Concat<axis=2>(boxes, scores) {last}
    }}"""
    return model(text, wb=(32, 4), ws=(32, 3), pixels=640.0, one=np.ones(7, np.float32), flat=[-1])


@pytest.mark.parametrize(
    ("last", "cut"), [("y = Reshape(joined, flat)", "Concat"), ("y = Mul(joined, one)", "axis 2")]
)
def test_zeroed_scores_beside_boxes_fail_under_the_fp16_limit(last, cut):
    def zero_scores(y):
        y.reshape(300, 7)[:, 4:] = 0

    proto = detector(last)
    assert verdict_on(proto, run=in_fp16(proto), max_error=FP16_LIMIT).passed
    verdict = verdict_on(proto, zero_scores, in_fp16(proto), FP16_LIMIT)
    assert verdict.outputs["y"].error < FP16_LIMIT / 10
    assert not verdict.passed and cut in note_of(verdict)


def test_nearly_dead_channels_pass_in_fp16():
    bias = np.linspace(-4.5, 1, 64, dtype=np.float32)
    proto = model("(float[1,32,64,64] x) => (y) { c = Conv(x, w, b) y = Relu(c) }", w=(64, 32, 3, 3), b=bias)
    assert verdict_on(proto, run=in_fp16(proto), max_error=FP16_LIMIT).passed


def test_a_sigmoid_of_logits_near_minus_ten_passes():
    logits = np.random.default_rng(0).normal(-10, 0.1, (4, 100)).astype(np.float32)
    verdict = verdict_on(model("(float[4,100] x) => (y) { y = Sigmoid(x) }"), data=[{"x": logits}])
    assert verdict.passed and "agrees" in verdict.witness


def test_nan_is_a_fault_only_where_the_oracle_has_none():
    proto, data = model("(float[4] x) => (y) { y = Log(x) }"), [{"x": np.array([-1, 0, 2, 3], np.float32)}]
    assert verdict_on(proto, data=data).passed
    assert not verdict_on(proto, lambda y: y.put(2, np.nan), data=data).passed
    assert not verdict_on(proto, lambda y: y.put(0, 0), data=data).passed


def test_a_model_that_needs_positive_inputs_gets_them():
    ((_, truth, _),) = generated_samples(graph_of(model("(float[50] x) => (y) { y = Log(x) }")))
    assert np.isfinite(truth["y"].oracle).all()


def test_integers_match_exactly_but_a_near_tie_is_a_tie():
    proto = model("(float[2,3] x) => (y) { y = ArgMax<axis=1,keepdims=0>(x) }")
    data = [{"x": np.array([[1, 1.000001, 0], [0, 5, 1]], np.float32)}]
    tie = verdict_on(proto, lambda y: y.put(0, 0), data=data)
    assert tie.passed and "tie" in note_of(tie)
    assert not verdict_on(proto, lambda y: y.put(1, 2), data=data).passed


DECISIONS = {
    "truncated": "m = Mul(a, k)  c = Clip(m, zero, k)  b = Cast<to=2>(c)  y = Transpose(b)",
    "rounded": "m = Mul(a, k)  r = Round(m)  c = Clip(r, zero, k)  y = Cast<to=2>(c)",
    "floor": "m = Mul(a, k)  y = Floor(m)",
    "mask": "s = Sigmoid(a)  y = Greater(s, least)",
    "mask of floats": "g = LessOrEqual(a, least)  f = Cast<to=1>(g)  y = Mul(f, k)",
}


def deciding(name):
    text = f"(float[8192,64] x) => (y) {{ a = MatMul(x, w)  {DECISIONS[name]} }}"
    return model(text, w=(64, 64), k=255.0, zero=0.0, least=0.7)


@pytest.mark.parametrize("name", DECISIONS)
@pytest.mark.parametrize(("limit", "right", "wrong"), [(None, 5e-6, 1e-3), (FP16_LIMIT, 0.01, 0.06)])
def test_a_decided_output_is_held_to_the_limit_of_its_scores(name, limit, right, wrong):
    proto = deciding(name)
    engine, rng = tk.build(proto, "cpu"), np.random.default_rng(0)
    data = [{"x": rng.standard_normal((8192, 64), np.float32)}]

    def off_by(share):
        return lambda feeds: engine.run({"x": feeds["x"] * np.float32(1 + share)})

    verdict = verdict_on(proto, run=off_by(right), max_error=limit, data=data)
    assert verdict.passed and "agrees" in verdict.witness
    assert not verdict_on(proto, run=off_by(wrong), max_error=limit, data=data).passed
    assert not verdict_on(proto, lambda y: y.put(y.argmax(), 0), max_error=limit, data=data).passed


@pytest.mark.parametrize("name", DECISIONS)
def test_a_decided_output_may_be_built_in_fewer_bits(name):
    proto = deciding(name)
    assert verdict_on(proto, run=in_fp16(proto), max_error=FP16_LIMIT).passed
    plan = tk.build(proto, "cpu", "fp16", data=[random_feeds(proto)]).precision_plan
    assert plan.shares == {"fp16": 1} and plan.error > 0


@pytest.mark.parametrize("node", ["ArgMax<axis=1>(x)", "Greater(x, one)"])
@pytest.mark.parametrize("mask", [-1e4, -1e9, -np.inf])
def test_masked_scores_make_no_ties_of_the_rest(node, mask):
    proto, data = (
        model(f"(float[1,5] x) => (y) {{ y = {node} }}", one=1.0),
        [{"x": np.float32([[2, 0.5, *[mask] * 3]])}],
    )
    assert verdict_on(proto, data=data, max_error=FP16_LIMIT).passed
    assert not verdict_on(proto, lambda y: y.fill(1), data=data, max_error=FP16_LIMIT).passed


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
@pytest.mark.parametrize("count", [2, 3])
def test_a_shape_that_rounding_decides_fails_with_a_message(dtype, count):
    judged = judge("y", np.ones(count, dtype), Truth(np.ones(2, dtype), np.ones(3, dtype)))
    assert not judged.passed and f"should be {np.dtype(dtype)}[{5 - count}]" in judged.note


def test_a_score_on_the_threshold_is_no_tie():
    proto = model("(float[3] x) => (y) { y = Greater(x, one) }", one=1.0)
    data = [{"x": np.float32([1, 0.999999, 2])}]
    assert "near tie" in note_of(verdict_on(proto, lambda y: y.put(1, True), data=data))
    assert not verdict_on(proto, lambda y: y.put(0, True), data=data).passed


def test_scores_in_the_models_own_float16_tie_more_widely():
    text = "(float16[4096,64] x) => (y) { a = MatMul(x, w) y = ArgMax<axis=1>(a) }"
    proto = model(text, w=np.random.default_rng(0).standard_normal((64, 64)).astype(np.float16))
    assert (verdict := verdict_on(proto)).passed and "near tie" in note_of(verdict)


def test_the_witness_catches_a_misreading_that_the_oracle_shares(monkeypatch):
    monkeypatch.setitem(registry._LOWERINGS, "Tanh", registry._LOWERINGS["Erf"])
    verdict = verdict_on(model("(float[20] x) => (y) { a = Neg(x) b = Tanh(a) y = Exp(b) }"))
    assert verdict.outputs["y"].passed and not verdict.passed
    assert "first at node 'tanh1' (Tanh)" in verdict.witness


def test_the_verdict_says_when_the_witness_cannot_run():
    proto = model("(float[20] x) => (y) { y = Neg(x) }")
    proto.ir_version = 99
    verdict = verdict_on(proto)
    assert verdict.passed and "cannot run" in verdict.witness


def test_the_oracle_keeps_the_type_of_what_decides_an_integer():
    # In float32, 2**24 + 1 is 2**24.
    proto = model("(int64[1] n) => (y) { f = Cast<to=1>(n) y = Cast<to=7>(f) }")
    assert evaluate(graph_of(proto), {"n": np.array([2**24 + 1])}, oracle=True)["y"] == 2**24


def test_generated_sizes_are_valid_and_above_one():
    signature = graph_of(CASES["embedding"].proto).signature
    sizes = sizes_to_check(signature)
    assert len(sizes) == 2 and not any(unmet(signature.requirements, each) for each in sizes)
    assert min(min(each.values()) for each in sizes) > 1


def test_a_profile_is_checked_at_its_min_opt_and_max():
    signature = graph_of(CASES["matmul_gelu"].proto, {"x": ((1, 37), (4, 37), (9, 37))}).signature
    assert sorted(sizes["N"] for sizes in sizes_to_check(signature)) == [1, 4, 9]


def test_generated_indices_span_their_table():
    signature = graph_of(model("(int64[4000] i) => (y) { y = Gather(t, i) }", t=(100, 2))).signature
    assert set(generate(signature, {})["i"]) == set(range(100))


def test_zeros_never_pass_because_a_model_is_noisy():
    # In float32, adding and taking away a large number leaves few of the digits.
    proto = model("(float[4000] x) => (y) { a = Add(x, large) y = Sub(a, large) }", large=6e6)
    verdict = verdict_on(proto)
    assert verdict.passed and 0.1 < verdict.outputs["y"].error < 0.25 and "says little" in note_of(verdict)
    assert not verdict_on(proto, lambda y: y.fill(0)).passed
