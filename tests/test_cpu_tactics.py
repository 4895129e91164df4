"""The CPU's special tactics, each forced whether or not it would win, against the oracle."""

import numpy as np
import pytest
from support import assert_close, graph_of, model, random_feeds

import tensorkiln as tk
from tensorkiln.ir.reference import evaluate
from tensorkiln.runtime import host
from tensorkiln.targets.cpu.target import Cpu

every_isa = pytest.mark.parametrize("isa", ["avx512", "avx2", "neon"])


def forced(proto, tactic, isa="avx512", **options):
    """An engine whose kernels take the first candidate with a tactic that is written so, where there is one."""
    if host.missing_features(isa):
        pytest.skip(f"this CPU has no {isa}")
    offered = Cpu.candidates

    def candidates(self, stage, sizes, wide=False):
        field = offered(self, stage, sizes, True)
        return [next((c for c in field if any(tactic in repr(x.tactic) for x in c)), field[0])]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Cpu, "candidates", candidates)
        engine = tk.build(proto, f"cpu:{isa}", **options)
    assert any(tactic in step.tactic for step in engine.program.plan.steps)
    return engine


def truth(proto, feeds):
    return {name: y.astype(np.float32) for name, y in evaluate(graph_of(proto), feeds, oracle=True).items()}


def conv(shape, w, attributes="pads = [1, 1, 1, 1]"):
    return model(
        f"(float[{shape}] x) => (float[?, ?, ?, ?] y) {{ c = Conv <{attributes}> (x, w, b) y = Relu(c) }}",
        w=w,
        b=w[:1],
    )


def product(rows, w):
    k, n = w if isinstance(w, tuple) else w.shape
    return model(f"(float[{rows}, {k}] x) => (float[{rows}, {n}] y) {{ y = MatMul(x, w) }}", w=w)


CONVS = {
    "ragged": conv("2, 19, 23, 17", (37, 19, 3, 3)),
    "unpadded": conv("1, 16, 27, 30", (16, 16, 3, 3), "pads = [0, 0, 0, 0]"),
    "unevenly padded": conv("1, 32, 21, 26", (80, 32, 3, 3), "pads = [2, 0, 1, 3]"),
    "grouped": conv("1, 48, 40, 41", (40, 24, 3, 3), "pads = [1, 1, 1, 1], group = 2"),
}
PRODUCTS = {
    "ragged": product(37, (70, 75)),
    "several slabs and blocks": product(150, (1601, 65)),
    "strided convolution": conv("2, 11, 13, 14", (70, 11, 3, 3), "pads = [1, 1, 1, 1], strides = [2, 2]"),
    "grouped convolution": conv("1, 140, 5, 6", (130, 70, 1, 1), "group = 2"),
    "before a norm": model(
        "(float[2, 20, 96] x) => (float[2, 20, 96] y) { p = MatMul(x, w) s = Add(p, x) y = LayerNormalization(s, g) }",
        w=(96, 96),
        g=(96,),
    ),
}


@every_isa
@pytest.mark.parametrize("side", [2, 4])
@pytest.mark.parametrize("name", CONVS)
def test_winograd(name, side, isa):
    feeds = random_feeds(CONVS[name])
    assert_close(forced(CONVS[name], f"Winograd(side={side}", isa).run(feeds), truth(CONVS[name], feeds))


@pytest.mark.parametrize("side", [2, 4])
def test_winograd_at_any_size(side):
    proto = conv("n, 16, h, w", (24, 16, 3, 3))
    shapes = {"x": ((1, 16, 1, 1), (1, 16, 24, 24), (3, 16, 70, 70))}
    engine = forced(proto, f"Winograd(side={side}", shapes=shapes)
    for n, h, w in [(1, 1, 1), (3, 5, 2), (1, 24, 24), (2, 67, 33)]:
        feeds = random_feeds(proto, n=n, h=h, w=w)
        assert_close(engine.run(feeds), truth(proto, feeds))


@pytest.mark.parametrize("isa", ["avx512", "avx2"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_paired(name, isa):
    feeds = random_feeds(PRODUCTS[name])
    assert_close(forced(PRODUCTS[name], "Paired", isa).run(feeds), truth(PRODUCTS[name], feeds))


def test_paired_at_any_size():
    proto = product("m", (100, 70))
    engine = forced(proto, "Paired", shapes={"x": ((1, 100), (40, 100), (600, 100))})
    for m in (1, 7, 40, 599):
        feeds = random_feeds(proto, m=m)
        assert_close(engine.run(feeds), truth(proto, feeds))


def test_paired_is_as_accurate_whatever_the_scales_of_rows_columns_and_steps():
    rng = np.random.default_rng(0)
    rows, steps, columns = (10.0 ** rng.uniform(-6, 6, shape) for shape in ((40, 1), (200,), (64,)))
    x, w = np.abs(rng.standard_normal((40, 200))), rng.standard_normal((200, 64))
    proto = product(40, (w / steps[:, None] * columns).astype(np.float32))
    found = forced(proto, "Paired").run({"x": (x * rows * steps).astype(np.float32)})
    assert_close({"y": found["y"] / rows / columns}, {"y": x @ w}, 5e-6)


def test_paired_keeps_small_sums_of_sparse_weights():
    """As a filter bank must, whose results go into a logarithm."""
    w = np.maximum(1 - np.abs(np.arange(200)[:, None] - 3 * np.arange(64)) / 3, 0).astype(np.float32)
    x = (10.0 ** np.linspace(8, -8, 200) * np.ones((20, 1))).astype(np.float32)
    np.testing.assert_allclose(forced(product(20, w), "Paired").run({"x": x})["y"], x.astype(float) @ w, 1e-6)


def test_paired_keeps_zeros_and_infinities():
    w = np.random.default_rng(0).standard_normal((64, 96)).astype(np.float32)
    w[:, 5], w[9, 70] = 0, np.inf
    proto = product(20, w)
    engine, feeds = forced(proto, "Paired"), random_feeds(proto)
    feeds["x"][3] = 0
    for special in (1.0, np.inf, np.nan):
        feeds["x"][7, 11] = special
        with np.errstate(invalid="ignore"):
            found, expected = engine.run(feeds), truth(proto, feeds)
        assert_close(found, expected)
        np.testing.assert_array_equal(found["y"] == 0, expected["y"] == 0)


@pytest.mark.parametrize(
    ("tactic", "proto"),
    [("Winograd", CONVS["ragged"]), ("Paired", PRODUCTS["strided convolution"])],
    ids=[0, 1],
)
def test_taps_keep_the_bits_and_a_refit_takes_effect(tactic, proto):
    feeds, engine = random_feeds(proto), forced(proto, tactic, refittable=True)
    before, tapped = engine.run(feeds)["y"], forced(proto, tactic, taps=["c"]).run(feeds)
    np.testing.assert_array_equal(tapped["y"], before)
    np.testing.assert_array_equal(np.maximum(tapped["c"], 0), before)
    weights = {w.name: np.frombuffer(w.raw_data, np.float32).reshape(w.dims) for w in proto.graph.initializer}
    engine.refit({name: -w for name, w in weights.items()})
    assert_close(engine.run(feeds), {"y": np.maximum(-tapped["c"], 0)})


WINDOWS = {
    "depthwise": (37, "Conv <pads = [1, 1, 1, 1], group = 37> (c, small)"),
    "strided": (64, "Conv <pads = [2, 1, 2, 3], strides = [2, 2], group = 64> (c, large)"),
    "pool": (20, "MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (c)"),
}


@every_isa
@pytest.mark.parametrize("name", WINDOWS)
def test_sliding(name, isa):
    c, window = WINDOWS[name]
    proto = model(
        f"(float[n, {c}, h, w] x) => (float[?, ?, ?, ?] y) {{ c = Conv(x, mix) s = {window} y = Conv(s, mix) }}",
        mix=(c, c, 1, 1),
        small=(c, 1, 3, 3),
        large=(c, 1, 5, 5),
    )
    engine = forced(proto, "Sliding", isa, shapes={"x": ((1, c, 1, 1), (1, c, 9, 9), (2, c, 90, 90))})
    for n, h, w in [(1, 1, 1), (2, 4, 2), (1, 9, 9), (2, 7, 83)]:
        feeds = random_feeds(proto, n=n, h=h, w=w)
        assert_close(engine.run(feeds), truth(proto, feeds))


@pytest.mark.parametrize("isa", ["avx512vnni", "avx2vnni", "avx2", "neondot"])
@pytest.mark.parametrize(("side", "stride"), [(3, 1), (3, 2), (5, 1)])
def test_sliding_sums_of_bytes_are_exact(side, stride, isa):
    rng, kind = np.random.default_rng(0), np.int8 if isa == "neondot" else np.uint8
    proto = model(
        f"""({kind.__name__}[1, h, w, 37] x) => (int32[?, ?, ?, ?] y) {{
            t = Transpose <perm = [0, 3, 1, 2]> (x)
            c = ConvInteger <pads = [1, {side // 2}, 2, {side - 1}], strides = [1, {stride}], group = 37> (t, k)
            y = Transpose <perm = [0, 2, 3, 1]> (c)
        }}""",
        k=rng.integers(-128, 128, (37, 1, side, side), np.int8),
    )
    engine = forced(proto, "Sliding", isa, shapes={"x": ((1, 2, 1, 37), (1, 9, 9, 37), (1, 9, 40, 37))})
    for h, w in [(2, 1), (4, 2), (9, 9), (3, 40)]:
        feeds = {"x": rng.integers(0, 256, (1, h, w, 37)).astype(kind)}
        np.testing.assert_array_equal(engine.run(feeds)["y"], evaluate(graph_of(proto), feeds)["y"])


@every_isa
@pytest.mark.parametrize(
    "window",
    [
        "Conv <pads = [3, 3, 3, 3], group = 37> (c, large)",
        "Conv <pads = [0, 9, 6, 4], strides = [1, 2], dilations = [1, 2], group = 37> (c, large)",
        "MaxPool <kernel_shape = [5, 5], pads = [2, 2, 2, 2]> (c)",
    ],
)
def test_abreast(window, isa):
    proto = model(
        f"(float[n, 37, 4, w] x) => (y) {{ c = Conv(x, mix) s = {window} y = Conv(s, mix) }}",
        mix=(37, 37, 1, 1),
        large=(37, 1, 7, 7),
    )
    engine = forced(proto, "Abreast", isa, shapes={"x": ((1, 37, 4, 12), (1, 37, 4, 20), (2, 37, 4, 90))})
    for n, w in [(1, 12), (2, 13), (1, 83)]:
        feeds = random_feeds(proto, n=n, w=w)
        assert_close(engine.run(feeds), truth(proto, feeds))


@every_isa
@pytest.mark.parametrize(("tactic", "side"), [("Sliding", 3), ("Abreast", 7)])
def test_windows_between_tensors_whose_channels_come_first(tactic, side, isa):
    proto = model(
        f"(float[2, 37, 5, 21] x) => (y) {{ c = Conv <pads = {[side // 2] * 4}, group = 37> (x, k) y = Add(c, x) }}",
        k=(37, 1, side, side),
    )
    feeds = random_feeds(proto)
    assert_close(forced(proto, tactic, isa).run(feeds), truth(proto, feeds))


THIN = {
    "one column": product(37, (70, 1)),
    "three channels": conv("2, 19, 6, 7", (3, 19, 3, 3)),
    "groups of four": conv("2, 32, 6, 7", (32, 4, 3, 3), "pads = [1, 1, 1, 1], group = 8"),
    "uneven groups": conv("1, 18, 30, 30", (12, 3, 3, 3), "pads = [1, 0, 0, 1], group = 6"),
    "one query": model(
        """(float[3, 1, 20] q, float[3, 20, 45] k, float[3, 45, 18] v, float[3, 1, 45] mask) => (y) {
            s = MatMul(q, k) m = Add(s, mask) p = Softmax(m) y = MatMul(p, v) }"""
    ),
}


@every_isa
@pytest.mark.parametrize("name", THIN)
def test_thin_stages_in_their_first_spelling(name, isa):
    feeds, engine = random_feeds(THIN[name]), forced(THIN[name], "", isa)
    assert_close(engine.run(feeds), truth(THIN[name], feeds))
    tapped = forced(THIN[name], "", isa, taps=["*"])
    np.testing.assert_array_equal(tapped.run(feeds)["y"], engine.run(feeds)["y"])


@every_isa
def test_a_short_product_is_finished_in_registers(isa):
    proto = product("m", (20, 70))
    engine = forced(proto, "brief=True", isa)
    for m in (0, 1, 7, 599):
        feeds = random_feeds(proto, m=m)
        assert_close(engine.run(feeds), truth(proto, feeds))


@every_isa
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("op", "extreme"), [("ReduceMax", np.max), ("ReduceMin", np.min)])
def test_extremes_pass_on_nan_and_nothing_else_becomes_one(op, extreme, axis, isa):
    x = np.random.default_rng(0).standard_normal((70, 70)).astype(np.float32)
    x[0, 0], x[9, 69], x[69, 33], x[5, 5], x[5, 6], x[6, 5], x[20] = (
        *[np.nan] * 3,
        np.inf,
        -np.inf,
        -np.inf,
        3e38,
    )
    proto = model(f"(float[70, 70] x) => (y) {{ y = {op} <keepdims = 0> (x, axes) }}", axes=[axis])
    np.testing.assert_array_equal(forced(proto, "Vectorised", isa).run({"x": x})["y"], extreme(x, axis))


@every_isa
@pytest.mark.parametrize("channels", [2, 3, 4])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-5), ("fp16", 1e-2), ("bf16", 6e-2)])
def test_interleaving(channels, precision, tolerance, isa):
    proto = conv(f"n, {channels}, 5, w", (8, channels, 3, 3))
    shapes = {"x": ((1, channels, 5, 1), (1, channels, 5, 40), (2, channels, 5, 600))}
    engine = forced(proto, "Interleaving", isa, precision=precision, shapes=shapes)
    for n, w in [(1, 1), (2, 14), (1, 40), (2, 577)]:
        feeds = random_feeds(proto, n=n, w=w)
        assert_close(engine.run(feeds), truth(proto, feeds), tolerance)


@pytest.mark.parametrize(
    ("isa", "precision", "dot", "tolerance"),
    [
        ("avx512", "fp32", "fma", 2e-5),
        ("neon", "fp32", "fma", 2e-5),
        ("avx2", "bf16", "fma", 6e-2),
        ("avx512bf16", "bf16", "bf16", 6e-2),
    ],
)
@pytest.mark.parametrize(("depth", "width"), [(7, 19), (128, 128)])
def test_attention_at_any_length(depth, width, isa, precision, dot, tolerance):
    """The longest has more keys than a thread's workspace holds."""
    proto = model(
        f"""(float[2, m, {depth}] q, float[2, n, {depth}] k, float[2, n, {width}] v) => (float[2, m, {width}] y) {{
            t = Transpose <perm = [0, 2, 1]> (k)
            s = MatMul(q, t)
            scaled = Mul(s, scale)
            p = Softmax(scaled)
            y = MatMul(p, v)
        }}""",
        scale=depth**-0.5,
    )
    engine = forced(proto, "Blocked", isa, precision=precision)
    assert any(f"dot='{dot}'" in step.tactic for step in engine.program.plan.steps)
    for m, n in [(1, 1), (70, 97), (33, 192), (70, 4301)]:
        feeds = random_feeds(proto, m=m, n=n)
        assert_close(engine.run(feeds), truth(proto, feeds), tolerance)


@pytest.mark.parametrize(
    ("tactic", "proto"),
    [
        ("Tiled", product(196, (192, 64))),
        ("Tiled", product(1, (64, 1000))),
        ("Paired", product(196, (192, 64))),
        ("Winograd", conv("1, 16, 56, 56", (64, 16, 3, 3))),
    ],
    ids=range(4),
)
def test_small_products_are_cut_for_many_threads(tactic, proto, monkeypatch):
    monkeypatch.setenv("TENSORKILN_THREADS", "16")
    feeds, engine = random_feeds(proto), forced(proto, tactic, optimization_level=0)
    assert all(step.tasks >= 11 for step in engine.program.plan.steps if tactic in step.tactic)
    assert_close(engine.run(feeds), truth(proto, feeds))
