"""FP16 neither overflows nor underflows by default, and never hides it when it does."""

import numpy as np
import pytest
from cases import CASES, LAYER_NORM
from interpreter import interpreted
from support import error_of, model, random_feeds

import tensorkiln as tk

targets = pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.device)])
rng = np.random.default_rng(0)


def matrix(scale, rows=32, columns=32):
    return (scale * rng.standard_normal((rows, columns)) / rows**0.5).astype(np.float32)


def layers_of(engine):
    return {name: setting.precision for name, setting in engine.precision_plan.layers.items()}


def times(feeds, factor):
    return {name: x * np.float32(factor) for name, x in feeds.items()}


@targets
@pytest.mark.parametrize("scale", [500, 1e6, 1e-3])
def test_a_spelled_out_norm_keeps_its_squares_and_its_epsilon(target, scale):
    text = f"(float[3,16] h) => (z) {{ {LAYER_NORM} m = MatMul(y, w) z = Add(h, m) }}"
    proto = model(text, opset=13, w=(16, 16), gamma=(16,), beta=(16,), two=2.0, epsilon=1e-12)
    engine = tk.build(proto, target, "fp16")
    assert error_of(engine, proto, times(random_feeds(proto), scale)) < 2e-3
    assert set(layers_of(engine).values()) == {"fp16"}
    assert not engine.program.plan.segments[0].alarms, "a norm bounds its result, so nothing needs watching"


@pytest.mark.parametrize(("terms", "expected"), [(2, "fp16"), (20, "fp32")])
def test_a_sum_over_a_few_branches_is_no_risk(terms, expected):
    text = f"(float[8,{terms},16] x) => (y) {{ s = ReduceSum<keepdims=0>(x, axes) [last] y = MatMul(s, w) }}"
    assert layers_of(tk.build(model(text, axes=[1], w=(16, 16)), "cpu", "fp16")) == {"last": expected}


TWO = "(float[8,32] x) => (y) { [first] a = MatMul(x, v) r = Relu(a) [second] b = MatMul(r, w) y = Tanh(b) }"


@targets
@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (1, 1, ["fp16", "fp16"]),
        (1e6, 1e-6, ["fp32", "fp32"]),
        (3e4, 1e-4, ["fp32", "fp32"]),
        (1e-7, 1e7, ["fp32", "fp32"]),
    ],
)
def test_weights_that_do_not_fit_stay_wide_and_so_does_what_they_make(target, first, second, expected):
    proto = model(TWO, v=matrix(first), w=matrix(second))
    engine = tk.build(proto, target, "fp16")
    assert list(layers_of(engine).values()) == expected
    assert error_of(engine, proto, random_feeds(proto)) < 2e-3


@targets
def test_an_output_channel_of_tiny_weights_keeps_its_bits(target):
    gains = np.logspace(-9, 0, 32).astype(np.float32)
    proto = model("(float[8,32] x) => (y) { a = MatMul(x, w) y = Div(a, g) }", w=matrix(1) * gains, g=gains)
    engine = tk.build(proto, target, "fp16")
    assert error_of(engine, proto, random_feeds(proto)) < 2e-3 and engine.precision_plan.shares == {"fp16": 1}


@pytest.mark.parametrize(
    "operand", ["Exp(x)", "Mul(x, x)", "Mul(x, huge)", "Mul(x, tiny)", "Pow(x, three)", "CumSum(x, one)"]
)
def test_the_structure_keeps_an_operand_wide(operand):
    weights = {"w": matrix(1), "huge": 1e5, "tiny": 1e-7, "three": 3.0, "one": np.array(1)}
    proto = model(f"(float[8,32] x) => (y) {{ a = {operand} [m] y = MatMul(a, w) }}", **weights)
    engine = tk.build(proto, "cpu", "fp16")
    assert layers_of(engine) == {"m": "fp32"} and engine.precision_plan.layers["m"].why.startswith("not fp16")


SWALLOWING = {
    "tanh": TWO,
    "arg max": "(float[8,32] x) => (y) { [first] a = MatMul(x, v) y = ArgMax<axis=1>(a) }",
    "comparison": "(float[8,32] x) => (y) { [first] a = MatMul(x, v) y = Greater(a, x) }",
    "convolution": "(float[1,3,9,9] x) => (y) { [first] a = Conv<pads=[1,1,1,1]>(x, k) y = Sigmoid(a) }",
}


@pytest.mark.parametrize("target", ["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.device)])
@pytest.mark.parametrize("name", SWALLOWING)
def test_an_overflow_at_run_time_is_an_error_that_names_the_node(target, name):
    proto = model(SWALLOWING[name], v=matrix(1), w=matrix(1), k=(4, 3, 3, 3))
    engine = interpreted(proto, "fp16") if target == "interpreter" else tk.build(proto, target, "fp16")
    feeds = random_feeds(proto)
    before, bad = engine.run(feeds)["y"], feeds["x"].copy()
    bad.flat[-1] = -7e4
    with pytest.raises(tk.Error, match=r"node 'first'.*overflows FP16"):
        engine.run({"x": bad})
    np.testing.assert_array_equal(engine.run(feeds)["y"], before)


@targets
def test_an_overflow_between_two_layers_is_found_too(target):
    proto = model(TWO, v=matrix(20), w=matrix(1))
    with pytest.raises(tk.Error, match="node 'second'"):
        tk.build(proto, target, "fp16").run(times(random_feeds(proto), 5e3))


@targets
@pytest.mark.parametrize(("scale", "expected"), [(5e3, ["fp16", "fp32"]), (1e-7, ["fp32", "fp32"])])
def test_sample_data_shows_what_does_not_fit(target, scale, expected):
    proto = model(TWO, v=matrix(20), w=matrix(1e-3))
    engine = tk.build(
        proto, target, "fp16", data=[times(random_feeds(proto, seed), scale) for seed in (1, 2)]
    )
    assert list(layers_of(engine).values()) == expected
    assert error_of(engine, proto, times(random_feeds(proto), scale)) < 0.02


def test_what_no_product_reads_may_be_large():
    text = "(float[8,64] x) => (y) { r = Relu(x) a = Slice(r, zero, end, one) y = MatMul(a, w) }"
    proto = model(text, w=matrix(1), zero=np.array([0]), end=np.array([32]), one=np.array([1]))
    x = random_feeds(proto)["x"]
    x[:, 32:] = 1e9
    assert error_of(tk.build(proto, "cpu", "fp16"), proto, {"x": x}) < 2e-3


def test_the_cpu_rounds_as_a_gpu_does():
    proto = model("(float[8,32] x) => (y) { y = MatMul(x, w) }", w=(w := matrix(1)))
    feeds = random_feeds(proto)
    expected = feeds["x"].astype(np.float16).astype(float) @ w.astype(np.float16).astype(float)
    np.testing.assert_allclose(tk.build(proto, "cpu", "fp16").run(feeds)["y"], expected, atol=2e-6)


def test_a_float16_model_keeps_float16_products_where_those_are_fast():
    steps = interpreted(CASES["conv_float16"].proto).program.plan.steps
    assert {step.precision.split()[0] for step in steps if step.tactic.startswith("Tiles")} == {"fp16"}
    assert tk.build(CASES["conv_float16"].proto, "cpu").precision_plan.shares == {"fp32": 1}


def test_an_output_is_never_read_from_a_narrow_copy():
    proto = model(
        "(float[1,8,4,4] x) => (r, y) { a = Conv(x, k) r = Relu(a) y = Conv(r, k) }", k=(8, 8, 1, 1)
    )
    feeds = random_feeds(proto)
    found = tk.build(proto, "cpu", "fp16").run(feeds)["r"]
    assert (found != found.astype(np.float16)).mean() > 0.3
