"""INT8 and FP8, calibration, the error budget, plans, caches, and Q/DQ export."""

import json
import struct
import tracemalloc

import numpy as np
import onnx
import pytest
from cases import CASES
from interpreter import interpreted
from support import error_of, model, random_feeds, witness

import tensorkiln as tk
from tensorkiln.accuracy.measure import relative_error
from tensorkiln.config import CALIBRATION_METHODS
from tensorkiln.runtime import host

rng = np.random.default_rng(0)
targets = pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.device)])
ALL_INT8 = {"layer_precisions": {"*": "int8"}, "max_error": 1.0}

CNN = model(
    """(float[N,3,16,16] x) => (y) {
    [stem] a = Conv<pads=[1,1,1,1]>(x, k0, b0)  ra = Relu(a)  p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(ra)
    [one] b = Conv<pads=[1,1,1,1]>(p, k1)  sb = Sigmoid(b)  rb = Mul(b, sb)
    [depthwise] d = Conv<pads=[1,1,1,1], group=16>(rb, kd)
    [two] c = Conv<pads=[1,1,1,1]>(d, k2)  s = Add(c, p)  rs = Relu(s)  j = Concat<axis=1>(rs, p)
    [three] e = Conv(j, k3)  m = GlobalAveragePool(e)  f = Flatten(m)
    [head] y = Gemm<transB=1, alpha=2.0>(f, w, b1) }""",
    k0=(16, 3, 3, 3),
    b0=(16,),
    k1=(16, 16, 3, 3),
    kd=(16, 1, 3, 3),
    k2=(16, 16, 3, 3),
    k3=(24, 32, 1, 1),
    w=(10, 24),
    b1=(10,),
)


def transformer(outlier=1.0):
    """Two of its hidden channels are `outlier` times as large as the others, and count as much more."""
    up = (rng.standard_normal((96, 192)) / 96**0.5).astype(np.float32)
    bias = np.zeros(192, np.float32)
    bias[[5, 77]] = outlier - 1
    down = (rng.standard_normal((192, 96)) / 192**0.5).astype(np.float32)
    down[77] = -down[5]
    text = """(float[N,12,96] x) => (y) {
        n = LayerNormalization(x, gain)  [q] q = MatMul(n, wq)  [k] k = MatMul(n, wk)  [v] v = MatMul(n, wv)
        t = Transpose<perm=[0,2,1]>(k)  [qk] s = MatMul(q, t)  u = Mul(s, tenth)  p = Softmax(u)  [pv] a = MatMul(p, v)
        [out] o = MatMul(a, wo)  r = Add(o, x)  [up] h = MatMul(r, up)  hb = Add(h, bias)  g = Relu(hb)
        [down] d = MatMul(g, down)  y = Add(d, r) }"""
    square = dict.fromkeys(("wq", "wk", "wv", "wo"), (96, 96))
    return model(text, gain=np.ones(96, np.float32), tenth=0.1, up=up, bias=bias, down=down, **square)


TRANSFORMER, OUTLYING = transformer(), transformer(outlier=3000)
MODELS = {"cnn": CNN, "transformer": TRANSFORMER, "outlying": OUTLYING}
every_model = pytest.mark.parametrize("name", MODELS)


def samples(proto, count=8):
    return [random_feeds(proto, seed, N=4) for seed in range(1, count + 1)]


def unseen(proto):
    return random_feeds(proto, N=3)


def layers_of(engine):
    return {name: setting.precision for name, setting in engine.precision_plan.layers.items()}


@pytest.fixture(scope="module")
def plans():
    return {
        n: tk.build(proto, "cpu", "int8", data=samples(proto), **ALL_INT8).precision_plan
        for n, proto in MODELS.items()
    }


@every_model
@targets
def test_int8_is_close_on_unseen_inputs(name, target):
    engine = tk.build(MODELS[name], target, "int8", data=samples(MODELS[name]), **ALL_INT8)
    assert engine.precision_plan.shares["int8"] > 0.9
    assert 1e-4 < error_of(engine, MODELS[name], unseen(MODELS[name])) < 0.03


@every_model
@pytest.mark.parametrize("target", ["cpu:avx2", "cpu:avx512", "interpreter"])
def test_a_plan_gives_the_same_answer_on_every_target(name, target, plans):
    if target != "interpreter" and host.missing_features(target[4:]):
        pytest.skip(f"this CPU is no {target}")
    proto, plan = MODELS[name], plans[name]
    if target == "interpreter":
        # It has no true bfloat16, which is what attention takes beside INT8 on some CPUs.
        plan = json.loads(plan.text().replace('"bf16"', '"fp32"'))
    other = interpreted(proto, plan) if target == "interpreter" else tk.build(proto, target, plan)
    assert relative_error(*(e.run(unseen(proto))["y"] for e in (other, tk.build(proto, "cpu", plan)))) < 3e-3


@pytest.mark.parametrize(
    "name", [n for n in CASES if n.startswith(("conv", "matmul", "res", "patch")) and "nothing" not in n]
)
@targets
def test_int8_on_every_kind_of_product(name, target):
    case = CASES[name]
    engine = tk.build(case.proto, target, "int8", data=list(case.feeds()), **ALL_INT8)
    assert max(error_of(engine, case.proto, feeds) for feeds in case.feeds()) < 0.04


@pytest.mark.device
@every_model
def test_fp8(name):
    proto = MODELS[name]
    forced = tk.build(proto, "cuda", "fp8", data=samples(proto), max_error=100)
    assert forced.precision_plan.shares["fp8"] > 0.9
    assert name == "outlying" or 1e-3 < error_of(forced, proto, unseen(proto)) < 0.1
    assert error_of(tk.build(proto, "cuda", "fp8", data=samples(proto)), proto, unseen(proto)) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cnn", "outlying"])
@pytest.mark.parametrize(
    ("target", "precision"),
    [
        ("sm_80", "int8"),
        ("sm_89", "fp8"),
        ("sm_90", "fp8"),
        ("sm_90", "int8"),
        ("sm_87", "bf16"),
        ("sm_120", "tf32"),
    ],
)
def test_each_type_compiles_without_a_gpu(name, target, precision, plans):
    plan = tk.PrecisionPlan((precision,), calibration=plans[name].calibration)
    assert tk.build(MODELS[name], f"cuda:{target}", plan).precision_plan.shares[precision] > 0.9


def test_feature_maps_stay_in_bytes_between_kernels(plans):
    steps = tk.build(CNN, "cpu", plans["cnn"], {"x": (1, 3, 16, 16)}).program.plan.steps
    assert [s.precision for s in steps if dict(s.nodes).keys() & {"one", "depthwise", "two"}] == ["int8"] * 3


def test_outlier_channels_are_set_apart(plans):
    assert plans["outlying"].layers["down"].scheme == "outliers"
    assert plans["transformer"].layers["down"].scheme == "rows"


@targets
def test_boxes_and_scores_do_not_share_a_scale(target):
    text = """(float[N,16,8,8] x) => (y) { b = Conv(x, kb)  boxes = Mul(b, pixels)  s = Conv(x, ks)
        scores = Sigmoid(s)  y = Concat<axis=1>(boxes, scores) }"""
    proto = model(text, kb=(4, 16, 1, 1), ks=(3, 16, 1, 1), pixels=640.0)
    engine, feeds = tk.build(proto, target, "int8", data=samples(proto), **ALL_INT8), unseen(proto)
    assert relative_error(engine.run(feeds)["y"][:, 4:], witness(proto, feeds)["y"][:, 4:]) < 0.01


# The budget


def cancelling():
    """Only the layer `fragile` matters: nearly all of its result is taken away again."""
    text = """(float[N,64] x) => (y) { [fragile] a = MatMul(x, big)  [exact] m = MatMul(x, most)  d = Sub(a, m)
        [sturdy] b = MatMul(d, w1)  r = Relu(b)  [last] y = MatMul(r, w2) }"""
    big = rng.standard_normal((64, 64)).astype(np.float32)
    return model(
        text,
        big=big,
        most=big - (0.03 * rng.standard_normal((64, 64))).astype(np.float32),
        w1=(64, 64),
        w2=(64, 64),
    )


@targets
@pytest.mark.parametrize("precision", ["int8", "bf16"])
def test_only_the_sensitive_layers_move_up(target, precision):
    proto = cancelling()
    engine = tk.build(proto, target, precision, data=samples(proto), layer_precisions={"exact": "fp32"})
    found = layers_of(engine)
    assert found["fragile"] != precision and (found["sturdy"], found["last"]) == (precision, precision)
    assert "budget" in engine.precision_plan.layers["fragile"].why
    assert error_of(engine, proto, random_feeds(proto, N=32)) < engine.precision_plan.max_error


@pytest.mark.parametrize(
    ("target", "precision"),
    [("cuda:sm_87", "int8"), ("cuda:sm_89", "fp8"), ("cuda:sm_87", "tf32"), ("cpu:neondot", "int8")],
)
def test_the_budget_is_held_for_hardware_that_is_absent(target, precision):
    proto, budget = cancelling(), {"fp8": 0.1, "int8": 0.05, "tf32": 0.003}[precision]
    options = {"data": samples(proto), "layer_precisions": {"exact": "fp32"}, "max_error": budget}
    engine = tk.build(proto, target, precision, **options)
    found = layers_of(engine)
    assert engine.target == target and budget / 20 < engine.precision_plan.error < budget
    assert found["fragile"] != precision and (found["sturdy"], found["last"]) == (precision, precision)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_the_cpu_finds_the_error_that_an_absent_gpu_would_make(precision):
    data = samples(CNN, 1)
    plan = tk.build(CNN, "cuda:sm_87", precision, data=data, max_error=1).precision_plan
    assert plan.error == pytest.approx(error_of(interpreted(CNN, plan), CNN, data[0]), rel=0.1)


@pytest.mark.parametrize("budget", [0.01, 1e-4, 0])
def test_any_budget_holds(budget):
    engine = tk.build(CNN, "cpu", "int8", data=samples(CNN), max_error=budget)
    assert error_of(engine, CNN, unseen(CNN)) < max(budget, 1e-6)


def test_a_budget_that_the_pins_rule_out_is_reported(caplog):
    proto = cancelling()
    engine = tk.build(proto, "cpu", "int8", data=samples(proto), layer_precisions={"fragile": "int8"})
    assert "does not hold" in caplog.text and engine.precision_plan.error > 0.05
    assert layers_of(engine)["last"] == "int8"


def test_layers_inside_branches_loops_and_profiles_are_calibrated():
    text = """(float[N,32] x, bool c) => (y) {
        h = Loop(three, , x) <body = g (int64 i, bool go, float[N,32] s) => (bool more, float[N,32] t) {
            more = Identity(go)  [step] m = MatMul(s, w)  t = Tanh(m) }>
        y = If(c) <then_branch = a () => (float[N,32] u) { [taken] u = MatMul(h, w) },
                   else_branch = b () => (float[N,32] v) { n = Neg(h)  [never] v = MatMul(n, w) }> }"""
    proto = model(text, w=(32, 32), three=np.array(3))
    data = [feeds | {"c": np.array(True)} for feeds in samples(proto)]
    profiles = [{"x": ((1, 32), (4, 32), (4, 32))}, {"x": ((5, 32), (9, 32), (9, 32))}]
    engine = tk.build(proto, "cpu", "int8", profiles, data=data, max_error=1)
    found = layers_of(engine)
    assert (found["step"], found["taken"]) == ("int8", "int8") and found["never"] != "int8"
    assert error_of(engine, proto, random_feeds(proto, N=7) | {"c": np.array(True)}) < 0.03


def test_an_input_far_outside_its_calibration_is_an_error(plans):
    engine, feeds = tk.build(CNN, "cpu", plans["cnn"]), unseen(CNN)
    for x in (feeds["x"] * 255, np.where(feeds["x"] > 2, np.float32("nan"), feeds["x"])):
        with pytest.raises(tk.Error, match=r"node 'stem'.*calibrated"):
            engine.run({"x": x})


# Calibration


@pytest.mark.parametrize("method", CALIBRATION_METHODS)
def test_each_method_covers_the_bulk_and_only_minmax_a_stray(method):
    proto = model("(float[N,16,32,32] x) => (y) { [c] y = Conv(x, k) }", k=(16, 16, 1, 1))
    data = samples(proto, 32)
    data[3]["x"].flat[0] = 30
    plan = tk.build(proto, "cpu", "int8", data=data, calibration_method=method, max_error=9).precision_plan
    clip = plan.calibration.layers["c"].clip
    assert clip == 30 if method == "minmax" else 3 < clip < 25


def test_data_is_read_once_in_bounded_memory_and_may_reuse_its_arrays():
    proto = model("(float[1,16,32,32] x) => (y) { [c] y = Conv(x, k) }", k=(16, 16, 1, 1))

    def peak_for(count):
        x = np.empty((1, 16, 32, 32), np.float32)
        stream = (
            {"x": np.random.default_rng(n).standard_normal(x.shape, x.dtype, out=x)} for n in range(count)
        )
        tracemalloc.start()
        plan = tk.build(proto, "cpu", "int8", data=stream).precision_plan
        assert plan.calibration.samples == count and plan.shares == {"int8": 1}
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    # Other ranges may need other kernels, and compiling those is not what is measured.
    peak_for(40), peak_for(400)
    assert peak_for(400)[0] < 1.3 * peak_for(40)[0]


@pytest.mark.parametrize(("batch", "given", "batches"), [(1, [6], 6), (4, [1] * 9, 3), (4, [3], 1)])
def test_samples_are_cut_or_joined_to_the_engines_batch(batch, given, batches):
    data = [random_feeds(CNN, seed, N=size) for seed, size in enumerate(given)]
    plan = tk.build(CNN, "cpu", "int8", {"x": (batch, 3, 16, 16)}, data=data, max_error=1).precision_plan
    assert plan.calibration.samples == batches
    assert plan.calibration.layers["stem"].peaks[0] == pytest.approx(
        max(abs(f["x"]).max() for f in data), 5e-3
    )


GOOD = np.zeros((1, 3, 16, 16), np.float32)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "data=, --load-inputs"),
        ([], "no samples"),
        ([{"x": GOOD[:0]}], "no samples"),
        ([{"x": GOOD}, {"X": GOOD}], "sample 1: .*no input named 'X'"),
        ([{"x": GOOD[0]}], r"shape \[3, 16, 16\]"),
        ([{"x": GOOD[..., 1:]}], r"shape \[1, 3, 16, 15\]"),
        ([{"x": GOOD.astype(float)}], "float64"),
        ([{"x": GOOD * np.nan}], "'x' has NaN"),
        ([GOOD], "dict of arrays"),
        (GOOD, "dicts of arrays"),
        ("absent.npz", "cannot read"),
    ],
)
def test_bad_data_is_named(data, message):
    with pytest.raises(tk.Error, match=message):
        tk.build(CNN, "cpu", "int8", data=data)


# Plans


def test_a_saved_plan_builds_the_same_engine_with_no_data(tmp_path):
    proto = cancelling()
    first = tk.build(proto, "cpu", "int8", data=samples(proto), layer_precisions={"exact": "fp32"})
    first.save(tmp_path / "engine")
    tk.load(tmp_path / "engine").precision_plan.save(path := tmp_path / "plan.json")
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    second = tk.build(proto, "cpu", str(path))
    np.testing.assert_array_equal(*(engine.run(unseen(proto))["y"] for engine in (first, second)))
    assert second.precision_plan.layers == first.precision_plan.layers


def test_a_plan_can_be_edited_or_written_by_hand(plans):
    edited = json.loads(plans["transformer"].text())
    edited["layers"]["k"] = "fp32"
    found = layers_of(tk.build(TRANSFORMER, "cpu", edited))
    assert [found[name] for name in "qkv"] == ["int8", "fp32", "int8"]
    short = {"format": edited["format"], "version": 1, "permitted": ["bf16"], "layers": {"t*": "fp32"}}
    found = layers_of(tk.build(CNN, "cpu", short))
    assert {name for name, precision in found.items() if precision == "fp32"} == {"two", "three"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2"),
        ({"format": "other"}, "not a precision plan"),
        ({"layers": {"stem": "fp12"}}, "'fp12' is not one of"),
        ({"layers": {"stme": "fp32"}}, "no node .* 'stme'\nDid you mean 'stem'"),
        ({"layer": {}}, "layer"),
        ({"max_error": "small"}, "not a valid"),
        ({"ranges": [{"layers": ["one"], "clip": float("nan")}]}, "must be finite"),
        (
            {
                "ranges": [
                    {"layers": ["one"], "clip": 1, "low": [0], "high": [1], "mean": [0], "weights": [1]}
                ]
            },
            "1 channels",
        ),
        ({"calibration": None}, "need the ranges"),
    ],
)
def test_a_bad_plan_is_named(change, message, plans):
    with pytest.raises(tk.Error, match=message):
        tk.build(CNN, "cpu", json.loads(plans["cnn"].text()) | change)


def test_a_plan_for_another_model_is_refused(plans):
    with pytest.raises(tk.Error, match="another model"):
        tk.build(CNN, "cpu", plans["transformer"])
    with pytest.raises(tk.Error, match="another model: the weights differ"):
        tk.build(OUTLYING, "cpu", plans["transformer"])


def test_later_patterns_win_and_names_are_not_patterns():
    proto = model("(float[2,8] x) => (y) { a = MatMul(x, w) b = MatMul(a, w) y = MatMul(b, w) }", w=(8, 8))
    for node, name in zip(proto.graph.node, ["block[0]", "block0", "last"]):
        node.name = name
    engine = tk.build(proto, "cpu", layer_precisions={"*": "fp16", "block[0]": "float32", "l*": "bf16"})
    assert layers_of(engine) == {"block[0]": "fp32", "block0": "fp16", "last": "bf16"}
    with pytest.raises(tk.Error, match=r"matches 'x\*'"):
        tk.build(proto, "cpu", layer_precisions={"x*": "fp16"})


@pytest.mark.parametrize(
    ("target", "precision"), [("cpu", "fp8"), ("cuda:sm_87", "fp8"), ("cuda:sm_75", "bf16")]
)
def test_a_type_that_the_target_lacks_is_refused(target, precision):
    with pytest.raises(tk.Error, match=f"{precision} is not available on {target}"):
        tk.build(CNN, target, precision)


# TensorRT's cache


def test_a_cache_is_written_in_tensorrts_format_and_reused(tmp_path):
    cache, data = tmp_path / "cnn.cache", samples(CNN)
    first = tk.build(
        CNN, "cpu", "int8", data=data, calibration_method="minmax", calibration_cache=cache, max_error=0.004
    )
    header, *lines = cache.read_text().splitlines()
    scales = {
        name: struct.unpack(">f", bytes.fromhex(bits))[0] for name, bits in (x.split(": ") for x in lines)
    }
    assert header == "TRT-8601-MinMaxCalibration" and {"x", "p", "rb", "d", "j", "f"} <= set(scales)
    assert 127 * scales["x"] == pytest.approx(max(abs(feeds["x"]).max() for feeds in data), 5e-3)
    second = tk.build(CNN, "cpu", "int8", calibration_cache=cache)
    np.testing.assert_array_equal(*(engine.run(unseen(CNN))["y"] for engine in (first, second)))
    with pytest.raises(tk.Error, match="another model"):
        tk.build(TRANSFORMER, "cpu", "int8", calibration_cache=cache)


def cache_text(**ranges):
    entries = (f"{name}: {struct.pack('>f', size / 127).hex()} \r\n" for name, size in ranges.items())
    return (
        "\ufeffTRT-8XXX-EntropyCalibration2 \r\n(Unnamed Layer* 8) [Constant]_output: 3c010204\r\n"
        + "".join(entries)
    )


def test_tensorrts_own_cache_gives_the_scales(tmp_path):
    proto = model("(float[N,8,4,4] x) => (y) { [a] h = Conv(x, k) [b] y = Conv(h, k) }", k=(8, 8, 1, 1))
    (cache := tmp_path / "c").write_text(cache_text(x=4), newline="")
    engine = tk.build(proto, "cpu", "int8", calibration_cache=cache)
    assert (
        layers_of(engine)["a"] == "int8" != layers_of(engine)["b"]
        and error_of(engine, proto, unseen(proto)) < 0.02
    )
    cache.write_text(cache_text(x=0.5))
    feeds = unseen(proto)
    found = tk.build(proto, "cpu", "int8", calibration_cache=cache).run(feeds)["y"]
    assert relative_error(found, witness(proto, {"x": feeds["x"].clip(-0.5, 0.5)})["y"]) < 0.02


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a calibration cache"),
        (cache_text(x=1) + "p 3c010204", "line 4"),
        (cache_text(x=-1), "line 3"),
        (cache_text(x=1, conv1=2, conv2=3), "another model"),
    ],
)
def test_a_bad_cache_is_named_and_kept(text, message, tmp_path):
    (cache := tmp_path / "c").write_text(text)
    with pytest.raises(tk.Error, match=message):
        tk.build(CNN, "cpu", "int8", calibration_cache=cache, data=samples(CNN))
    assert cache.read_bytes() == text.encode()


# Export


@every_model
def test_onnx_runtime_runs_the_exported_model_as_the_engine_does(name, plans, tmp_path):
    proto, feeds = MODELS[name], unseen(MODELS[name])
    tk.export_quantized(proto, plans[name], tmp_path / "q.onnx")
    onnx.checker.check_model(typed(exported := onnx.load(tmp_path / "q.onnx")))
    theirs, ours = witness(exported, feeds)["y"], tk.build(proto, "cpu", plans[name]).run(feeds)["y"]
    exact = witness(proto, feeds)["y"]
    assert relative_error(theirs, exact) < 1.2 * relative_error(ours, exact)
    # The engine also reads a residual connection from the bytes, which the export does not.
    assert name == "cnn" or relative_error(theirs, ours) < 0.6 * relative_error(ours, exact)
    assert exported.ByteSize() < 0.7 * proto.ByteSize() or name == "cnn"
    again = tk.build(exported, "cpu")
    assert again.precision_plan.shares["int8"] > 0.9 and error_of(again, proto, feeds) < 0.03


def typed(proto):
    """The test models leave out the types of their outputs."""
    return onnx.shape_inference.infer_shapes(proto)


@pytest.mark.parametrize(
    ("low", "high"), [(0.0, 0.6), (-1.0, 0.5), (0.25, np.inf), (-np.inf, -0.1), (0.5, 0.2)]
)
def test_a_clip_holds_in_int8_where_the_range_has_room_beyond_it(low, high):
    proto = model(
        "(float[N,16,6,6] x) => (y) { c = Conv(x, k, b)  r = Clip(c, low, high)  y = Conv(r, k) }",
        k=(16, 16, 1, 1),
        b=(16,),
        low=low,
        high=high,
    )
    engine = tk.build(proto, "cpu", "int8", data=samples(proto), **ALL_INT8)
    assert error_of(engine, proto, unseen(proto)) < 0.04
