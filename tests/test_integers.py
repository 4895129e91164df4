"""Models that quantise themselves: integer kernels with the model's own scales, and ties in rounding."""

import re

import numpy as np
import onnx
import onnx_ir
import pytest
from interpreter import built, interpreted
from support import assert_close, graph_of, model, random_feeds, witness

import tensorkiln as tk
from tensorkiln.accuracy import ties
from tensorkiln.accuracy.verdict import given_samples, verify
from tensorkiln.accuracy.witness import Witness
from tensorkiln.building import Build
from tensorkiln.config import BuildConfig
from tensorkiln.frontend.importer import import_model
from tensorkiln.frontend.source import read_model
from tensorkiln.ir.reference import Evaluation
from tensorkiln.runtime import host
from tensorkiln.surgeon import shapes
from tensorkiln.surgeon.quirks import mended
from tensorkiln.targets.choice import choose_target

rng = np.random.default_rng(0)
NAMES = {np.uint8: "uint8", np.int8: "int8"}


def codes(dtype, *shape):
    """Half of them are extreme, where an instruction that saturates would go wrong."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    options = [rng.integers(low, high + 1, shape), np.full(shape, high), np.full(shape, low)]
    return np.asarray(np.choose(rng.choice([0, 0, 1, 2], shape), options), dtype)


def integer_product(op, a, b, x, w, zeros, attributes=""):
    text = f"({NAMES[a]}{list(x)} x) => (y) {{ y = {op}{attributes}(x, w, xz, wz) }}"
    return model(text, w=codes(b, *w), xz=codes(a, *zeros[0]), wz=codes(b, *zeros[1])), {"x": codes(a, *x)}


def dequantised(op, a, x, w, axis, attributes=""):
    text = f"""({NAMES[a]}{list(x)} x) => (y) {{
        f = DequantizeLinear(x, xs, xz)  g = DequantizeLinear<axis={axis}>(w, ws, wz)  y = {op}{attributes}(f, g) }}"""
    scales = rng.uniform(0.01, 0.02, w[axis]).astype(np.float32)
    weights = {"w": codes(np.int8, *w), "ws": scales, "wz": np.zeros(w[axis], np.int8), "xz": a(3)}
    return model(text, xs=0.05, **weights), {"x": codes(a, *x)}


U, S, PADDED = np.uint8, np.int8, "<pads=[1,0,2,1], strides=[1,2]>"
MODELS = {
    **{
        f"matmul_{NAMES[a]}_{NAMES[b]}": integer_product(
            "MatMulInteger", a, b, (2, 7, 72), (72, 35), ((), (35,))
        )
        for a in (U, S)
        for b in (U, S)
    },
    "matmul_odd_depth": integer_product("MatMulInteger", U, S, (5, 67), (67, 5), ((), ())),
    "matmul_batched": integer_product("MatMulInteger", S, U, (3, 5, 9), (3, 9, 11), ((), ())),
    "conv": integer_product("ConvInteger", U, U, (2, 16, 7, 9), (20, 16, 3, 3), ((), ()), PADDED),
    "conv_thin": integer_product("ConvInteger", U, U, (1, 3, 9, 8), (12, 3, 3, 3), ((), ()), PADDED),
    "conv_groups": integer_product(
        "ConvInteger", U, U, (1, 18, 6, 5), (8, 9, 3, 2), ((), ()), "<group=2, pads=[1,1,1,1]>"
    ),
    "conv_depthwise": integer_product(
        "ConvInteger", U, U, (1, 16, 6, 5), (16, 1, 3, 3), ((), ()), "<group=16, pads=[1,1,1,1]>"
    ),
    "qdq_matmul": dequantised("MatMul", U, (2, 5, 40), (40, 24), 1),
    "qdq_gemm": dequantised("Gemm", S, (5, 40), (24, 40), 0, "<transB=1>"),
    "qdq_conv": dequantised("Conv", S, (2, 8, 6, 7), (12, 8, 3, 3), 0, PADDED),
}
every_model = pytest.mark.parametrize("name", MODELS)

PRODUCT = '<domain: "acme", opset_import: ["" : 18]> Product(a, b) => (c) { c = MatMulInteger(a, b) }'
#: Products of uint8 by int8.
MIXED = {
    "no zero points": "r = Reshape(x, rows) y = MatMulInteger(r, w)",
    "computed operands": """r = Reshape(x, rows) f = Cast<to=1>(r) q, qs, qz = DynamicQuantizeLinear(f)
        t = Transpose(wt) y = MatMulInteger(q, t, qz, wz)""",
    "in a branch": """r = Reshape(x, rows) c = Cast<to=9>(s) y = If(c) <
        then_branch = a () => (int32[?,?] p) { p = MatMulInteger(r, w, z, wz) },
        else_branch = b () => (int32[?,?] e) { e = Cast<to=6>(r) }>""",
    "in a function": "r = Reshape(x, rows) y = acme.Product(r, w)",
    "ConvInteger": "y = ConvInteger(x, k, z, wz)",
    "QLinearMatMul": "r = Reshape(x, rows) y = QLinearMatMul(r, s, z, w, s, wz, s, z)",
    "QLinearConv": "y = QLinearConv(x, s, z, k, s, wz, s, z)",
    "QGemm": """r = Reshape(x, rows) a = com.microsoft.QLinearLeakyRelu<alpha=1.0>(r, s, z, s, z)
        y = com.microsoft.QGemm(a, s, z, w, s, wz)""",
}


@every_model
@pytest.mark.parametrize("isa", ["avx512bf16", "avx512", "avx2vnni", "avx2", "neondot", "neon"])
def test_integer_products_are_exact_on_the_cpu(name, isa):
    if host.missing_features(isa):
        pytest.skip(f"this CPU has no {isa}")
    proto, feeds = MODELS[name]
    engine = tk.build(proto, f"cpu:{isa}")
    assert_close(engine.run(feeds), witness(proto, feeds))
    assert engine.precision_plan.shares == {"int8": 1.0}
    is_tiled = any(
        s.tactic.startswith("Tiled") and s.precision.startswith("int8") for s in engine.program.plan.steps
    )
    assert is_tiled == (name != "conv_depthwise")


@every_model
def test_integer_products_in_the_cuda_interpreter(name):
    proto, feeds = MODELS[name]
    assert_close(interpreted(proto).run(feeds), witness(proto, feeds))


@pytest.mark.device
@every_model
def test_integer_products_on_the_device(name):
    proto, feeds = MODELS[name]
    assert_close(tk.build(proto, "cuda").run(feeds), witness(proto, feeds))


@pytest.mark.parametrize("body", MIXED.values(), ids=MIXED)
def test_the_witness_does_not_saturate(body, tmp_path):
    weights = {"w": codes(S, 64, 32), "wt": codes(S, 32, 64), "k": codes(S, 32, 8, 1, 1), "wz": S(-3)}
    proto = model(f"(uint8[2,8,8,8] x) => (y) {{ {body} }}", **weights, rows=[16, 64], z=U(128), s=2.0**-10)
    proto.functions.append(onnx.parser.parse_function(PRODUCT))
    onnx.save(proto, path := tmp_path / "m.onnx", save_as_external_data=True, size_threshold=100)
    source, feeds = read_model(path), {"x": codes(U, 2, 8, 8, 8)}
    assert_close(Witness(source).run(feeds), Evaluation(import_model(source), feeds).outputs)
    # On a CPU that does not saturate, only the types show it.
    shapes.infer_from_loaded(changed := onnx_ir.from_proto(mended(source.proto)))
    (product,) = (n for n in changed.graph.all_nodes() if re.search("MatMul|Conv|Gemm", n.op_type))
    assert onnx_ir.DataType.INT8 not in [x.dtype for x in product.inputs if x]


def test_a_scale_that_varies_along_the_sum_stays_inside_it():
    proto, feeds = dequantised("MatMul", U, (5, 40), (40, 24), 0)
    engine = tk.build(proto, "cpu")
    assert_close(engine.run(feeds), witness(proto, feeds))
    assert engine.precision_plan.shares == {"fp32": 1.0}


def dynamic_layers(count=6, width=256):
    layer = """q{0}, s{0}, z{0} = DynamicQuantizeLinear(x{0})  i{0} = MatMulInteger(q{0}, w, z{0})
        f{0} = Cast<to=1>(i{0})  t{0} = Mul(s{0}, ws)  m{0} = Mul(f{0}, t{0})  x{1} = LayerNormalization(m{0}, gain) """
    text = (
        f"(float[N,{width}] x0) => (x{count}) {{ {''.join(layer.format(n, n + 1) for n in range(count))} }}"
    )
    weights = np.random.default_rng(0).integers(-64, 64, (width, width), np.int8)
    return model(text, w=weights, ws=0.002, gain=np.ones(width, np.float32))


def verdict_of(proto, feeds, target="cpu", tamper=lambda y: y, with_ties=True):
    graph = graph_of(proto)
    build = Build(graph, choose_target(target), BuildConfig())

    def run(feeds):
        return {name: tamper(y) for name, y in build.engine.run(feeds).items()}

    rounder = ties.recorder(graph, build.tapped) if with_ties else None
    return verify(run, read_model(proto), graph, given_samples(graph, [feeds]), None, rounder)


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.device)])
def test_ties_are_allowed_for_and_nothing_else_is(target):
    proto, feeds = dynamic_layers(), {"x0": np.random.default_rng(1).standard_normal((2048, 256), np.float32)}
    verdict = verdict_of(proto, feeds, target)
    (output,) = verdict.outputs.values()
    assert verdict.passed and output.limit == 1e-5 and "ties" in verdict.notes[0]
    assert not verdict_of(proto, feeds, target, lambda y: y * np.float32(1.0001)).passed
    assert next(iter(verdict_of(proto, feeds, target, with_ties=False).outputs.values())).error > 1e-4


@pytest.mark.parametrize("dtype", [U, S])
@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (9, 'Upsample<mode="linear">(x, by)'),
        (10, 'Resize<mode="linear">(x, by)'),
        (18, 'Resize<mode="linear">(x, "", by)'),
        (18, 'Resize<mode="linear", antialias=1>(x, "", by)'),
        (18, 'Resize<mode="cubic">(x, "", by)'),
        (18, 'Resize(x, "", by)'),
    ],
)
def test_the_witness_rounds_the_integers_that_it_interpolates(opset, node, dtype):
    text = f"({NAMES[dtype]}[1,3,20,20] x) => (y) {{ r = {node}  y = Cast<to=1>(r) }}"
    proto, feeds = model(text, opset, by=np.float32([1, 1, 1.7, 2])), {"x": codes(dtype, 1, 3, 20, 20)}
    verdict = verdict_of(proto, feeds)
    assert verdict.passed and "agrees" in verdict.witness


def test_as_a_peer_onnx_runtime_truncates_them():
    text = '(uint8[1,1,1,2] x) => (y) { y = Resize<mode="linear">(x, "", by) }'
    proto, feeds = model(text, by=np.float32([1, 1, 1, 2])), {"x": U([[[[0, 1]]]])}
    assert Witness(read_model(proto)).run(feeds)["y"].ravel().tolist() == [0, 0, 0, 1]
    assert tk.build(proto, "cpu").run(feeds)["y"].ravel().tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("name", ["bfloat16", "float8e4m3fn", "float8e5m2", "int4", "uint4"])
def test_the_witness_takes_and_gives_narrow_types(name):
    kind = onnx.TensorProto.DataType.Value(name.upper())
    text = f"({name}[3] x) => (wide, y) {{ wide = Cast<to=1>(x)  y = Cast<to={kind}>(wide) }}"
    proto, x = model(text, 21), np.array([1, 2, 3]).astype(onnx.helper.tensor_dtype_to_np_dtype(kind))
    found = Witness(read_model(proto)).run({"x": x})
    assert found["wide"].tolist() == found["y"].astype(np.float32).tolist() == [1, 2, 3]
    verdict = verdict_of(proto, {"x": x})
    assert found["y"].dtype == x.dtype and verdict.passed and "agrees" in verdict.witness


def test_nan_in_fp8_is_right_only_where_it_belongs():
    proto, feeds = model("(float[2] x) => (y) { y = Cast<to=17>(x) }", 21), {"x": np.float32([1, np.nan])}
    assert verdict_of(proto, feeds).passed
    assert not verdict_of(proto, feeds, tamper=lambda y: y[[0, 0]]).passed
    assert not verdict_of(proto, feeds, tamper=lambda y: y[[1, 1]]).passed


@pytest.mark.parametrize(("dtype", "scale"), [("float8_e4m3fn", 0.02), ("float8_e5m2", 0.02), ("int4", 0.5)])
def test_ties_in_narrow_types_are_allowed_for(dtype, scale):
    layer = """q{0} = QuantizeLinear(x{0}, s, z)  d{0} = DequantizeLinear(q{0}, s, z)  m{0} = MatMul(d{0}, w)
        x{1} = LayerNormalization(m{0}, gain) """
    text = f"(float[2048,256] x0) => (x4) {{ {''.join(layer.format(n, n + 1) for n in range(4))} }}"
    proto = model(text, 21, w=(256, 256), s=scale, z=np.zeros((), dtype), gain=np.ones(256, np.float32))
    verdict = verdict_of(proto, random_feeds(proto))
    assert verdict.passed and "agrees" in verdict.witness and verdict.outputs["x4"].limit == 1e-5


@pytest.mark.parametrize(("dtype", "scale"), [("int8", 0.03), ("float8_e4m3fn", 0.01)])
def test_ties_in_a_float16_model_neither_fail_the_run_nor_raise_its_limit(dtype, scale):
    layer = """q{0} = QuantizeLinear(x{0}, s, z)  d{0} = DequantizeLinear(q{0}, s, z)  m{0} = MatMul(d{0}, w)
        x{1} = LayerNormalization(m{0}, gain) """
    text = f"(float16[256,256] x0) => (x4) {{ {''.join(layer.format(n, n + 1) for n in range(4))} }}"
    w, gain = np.float16(np.random.default_rng(0).normal(0, 1 / 16, (256, 256))), np.ones(256, np.float16)
    proto = model(text, 21, w=w, s=np.float16(scale), z=np.zeros((), dtype), gain=gain)
    verdict = verdict_of(proto, random_feeds(proto))
    assert verdict.passed and "agrees" in verdict.witness and verdict.outputs["x4"].limit < 0.005


FP8_TYPES = ["float8_e4m3fn", "float8_e5m2"]
FP8_TARGETS = ["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.device)]


@pytest.mark.parametrize("dtype", FP8_TYPES)
@pytest.mark.parametrize("target", FP8_TARGETS)
def test_every_fp8_code_is_widened_exactly(dtype, target):
    proto = model(f"({dtype.replace('_', '')}[256] x) => (y) {{ y = Cast<to=1>(x) }}", 21)
    x = np.arange(256, dtype=np.uint8).view(dtype)
    np.testing.assert_array_equal(built(proto, target).run({"x": x})["y"], x.astype(np.float32))


@pytest.mark.parametrize("dtype", FP8_TYPES)
@pytest.mark.parametrize("target", FP8_TARGETS)
@pytest.mark.parametrize(
    ("op", "x", "w", "axis"), [("MatMul", [9, 64], [64, 24], 1), ("Conv", [1, 16, 5, 6], [24, 16, 3, 3], 0)]
)
def test_fp8_codes_are_multiplied_exactly_in_fp16(op, x, w, axis, dtype, target):
    text = f"""(float{x} x) => (y) {{ q = QuantizeLinear(x, xs, xz)  f = DequantizeLinear(q, xs, xz)
        g = DequantizeLinear<axis={axis}>(w, ws, wz)  y = {op}(f, g) }}"""
    numbers = np.random.default_rng(0)
    weights = {
        "w": (30 * numbers.standard_normal(w)).astype(dtype),
        "ws": np.float32(numbers.uniform(1, 2, 24)),
    }
    proto = model(text, 21, xs=2.0**-6, xz=np.zeros((), dtype), wz=np.zeros(24, dtype), **weights)
    engine, feeds = built(proto, target), random_feeds(proto)
    assert_close(engine.run(feeds), Evaluation(graph_of(proto), feeds).outputs)
    assert engine.precision_plan.shares == {"fp32" if target == "cpu" else "fp16": 1.0}


def oracle_given(graph, x, found):
    """Its output, if a runner `found` this in every element of the graph's one rounding."""
    (value,) = rounded = ties.roundings(graph)
    adopt = ties.Ties(rounded, {value: [np.full(x.shape, found, value.dtype)]}).adopter()
    return Evaluation(graph, {"x": x}, oracle=True, adjust=adopt).outputs["y"]


@pytest.mark.parametrize(
    ("dtype", "x", "found", "is_tie"),
    [
        ("uint8", 2.495, 3, True),
        ("uint8", 2.495, 1, False),
        ("uint8", 2.4, 3, False),
        ("float8_e4m3fn", 16.99, 18, True),
        ("float8_e4m3fn", 16.99, 15, False),
        ("float8_e4m3fn", 16.99, 20, False),
        ("float8_e4m3fn", 16.9, 18, False),
    ],
)
def test_a_tie_is_with_the_nearer_neighbour(dtype, x, found, is_tie):
    text = "(float[1] x) => (y) { q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }"
    graph = graph_of(model(text, 21, s=1.0, z=np.zeros((), dtype)))
    assert oracle_given(graph, np.float32([x]), found).item() == (found if is_tie else int(x))


@pytest.mark.parametrize(
    ("node", "x", "found", "is_tie"),
    [
        ("Floor(n)", 2.99999, 3, True),
        ("Floor(n)", 3.00001, 2, True),
        ("Floor(n)", 3.00001, 4, False),
        ("Floor(n)", 3, 2, False),
        ("Floor(n)", 3.01, 2, False),
        ("Ceil(n)", 3.00001, 3, True),
        ("Ceil(n)", 2.99999, 4, True),
        ("Cast<to=6>(n)", -3.00001, -2, True),
        ("Cast<to=6>(n)", -2.99999, -3, True),
        ("Cast<to=6>(n)", 1e-9, -1, False),
        ("Greater(n, three)", 2.99999, True, True),
        ("LessOrEqual(n, three)", 2.99999, False, True),
        ("Greater(n, three)", 3, True, False),
        ("Greater(n, three)", 2.99, True, False),
    ],
)
def test_a_tie_at_any_other_step(node, x, found, is_tie):
    graph = graph_of(
        model(f"(float[3] x) => (y) {{ n = Neg(x)  d = {node}  y = Cast<to=11>(d) }}", three=3.0)
    )
    y = oracle_given(graph, -np.float32([x, 7.5, 7.5]), found)
    assert (y[0] == found) == is_tie


@pytest.mark.parametrize(
    "nodes",
    [
        "g = Greater(a, b)  y = Where(g, a, x)",
        "m = Mul(a, k)  i = Cast<to=6>(m)  f = Cast<to=1>(i)  y = Sin(f)",
        "m = Mul(a, k)  f = Floor(m)  y = Sub(m, f)",
        "g = Greater(a, b)  y = NonZero(g)",
    ],
)
def test_decisions_on_the_way_are_allowed_their_ties(nodes):
    text = f"(float[4096,64] x) => (y) {{ a = MatMul(x, w)  b = MatMul(x, v)  {nodes} }}"
    w = np.random.default_rng(0).standard_normal((64, 64), np.float32) / 8
    proto = model(text, w=w, v=w + np.roll(w, 1, 0) * np.float32(1e-3), k=4.0)
    feeds = random_feeds(proto)
    assert verdict_of(proto, feeds).passed
    assert not verdict_of(proto, feeds, tamper=lambda y: np.roll(y, 1)).passed


def test_a_wrong_rounding_is_no_tie():
    proto = model("(float[64] x) => (y) { q = QuantizeLinear(x, s) y = DequantizeLinear(q, s) }", s=1.0)
    graph, feeds = graph_of(proto), {"x": np.arange(64, dtype=np.float32) + np.float32(0.6)}
    (value,) = rounded = ties.roundings(graph)
    truncated = feeds["x"].astype(np.uint8)
    verdict = verify(
        lambda feeds: {"y": truncated.astype(np.float32)},
        read_model(proto),
        graph,
        given_samples(graph, [feeds]),
        rounder=lambda feeds: ties.Ties(rounded, {value: [truncated]}),
    )
    assert not verdict.passed


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize("activations", ["QUInt8", "QInt8"])
def test_what_onnx_runtimes_quantiser_writes(form, activations, tmp_path):
    from onnxruntime import quantization

    text = """(float[2,8,12,12] x) => (float[2,10] y) {
        a = Conv<pads=[1,1,1,1]>(x, k0, b0)  l = LeakyRelu<alpha=0.1>(a)  b = Conv(l, k1)  s = Sigmoid(b)
        m = Mul(b, s)  r = Add(m, l)  j = Concat<axis=1>(r, s)  p = AveragePool<kernel_shape=[3,3]>(j)
        g = GlobalAveragePool(p)  f = Flatten(g)  z = Gemm<transB=1>(f, w, b1)  y = Softmax(z) }"""
    proto = model(text, k0=(32, 8, 3, 3), b0=(32,), k1=(32, 32, 1, 1), w=(10, 64), b1=(10,))

    class Reader(quantization.CalibrationDataReader):
        feeds = (random_feeds(proto, seed) for seed in range(4))

        def get_next(self):
            return next(self.feeds, None)

    options = {
        "quant_format": quantization.QuantFormat[form],
        "activation_type": quantization.QuantType[activations],
    }
    quantization.quantize_static(proto, tmp_path / "q.onnx", Reader(), per_channel=True, **options)
    quantised = onnx.load(tmp_path / "q.onnx")
    verdict = verdict_of(quantised, random_feeds(quantised, 9))
    assert verdict.passed and "agrees" in verdict.witness
    assert tk.build(quantised, "cpu", "int8").precision_plan.shares == {"int8": 1}
