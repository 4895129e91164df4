"""A model whose own types are float16 or bfloat16 gets the kernels of a float32 one."""

import numpy as np
import onnx
import pytest
from cases import CASES
from interpreter import built
from support import graph_of, model, random_feeds
from test_passes import census

import tensorkiln as tk
from tensorkiln.accuracy.measure import relative_error
from tensorkiln.ir.narrow import BF16
from tensorkiln.ir.reference import evaluate
from tensorkiln.ir.types import F16
from tensorkiln.passes.pipeline import optimise
from tensorkiln.precision.layers import find_layers

NAMES = [*(name for name in CASES if name.startswith("attention")), "matmul_gelu"]
every_name = pytest.mark.parametrize("name", NAMES)
every_type = pytest.mark.parametrize("dtype", [F16, BF16], ids=str)


def retyped(proto, dtype):
    """As an exporter writes it after `model.half()`."""
    new, kind = onnx.ModelProto(), onnx.helper.np_dtype_to_tensor_dtype(dtype)
    new.CopyFrom(proto)
    for tensor in (x.type.tensor_type for x in new.graph.input):
        tensor.elem_type = kind if tensor.elem_type == onnx.TensorProto.FLOAT else tensor.elem_type
    for weight in (w for w in new.graph.initializer if w.data_type == onnx.TensorProto.FLOAT):
        array = onnx.numpy_helper.to_array(weight)
        array = np.where(np.isinf(array), array, array.clip(-6e4, 6e4)).astype(dtype)
        weight.CopyFrom(onnx.numpy_helper.from_array(array, weight.name))
    return new


@every_name
@every_type
def test_the_same_products_are_formed_and_take_the_models_type(name, dtype):
    wide, narrow = (optimise(graph_of(x)) for x in (CASES[name].proto, retyped(CASES[name].proto, dtype)))
    for kind in ("MatMul", "Attention", "Softmax", "gelu"):
        assert census(narrow)[kind] == census(wide)[kind], kind
    assert {layer.own_precision for layer in find_layers([narrow])} == {"fp16" if dtype == F16 else "bf16"}


@every_name
@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        ("cpu", F16),
        ("cpu", BF16),
        pytest.param("interpreter", F16, marks=pytest.mark.slow),
        pytest.param("cuda", F16, marks=pytest.mark.device),
        pytest.param("cuda", BF16, marks=pytest.mark.device),
    ],
    ids=str,
)
def test_they_err_no_more_than_rounding_after_each_node_does(name, target, dtype):
    graph = graph_of(proto := retyped(CASES[name].proto, dtype))
    engine = built(proto, target)
    for feeds in CASES[name].feeds():
        feeds = {key: x.astype(dtype) if x.dtype == np.float32 else x for key, x in feeds.items()}
        exact, own = (evaluate(graph, feeds, oracle=oracle)["y"] for oracle in (True, False))
        found = engine.run(feeds)["y"]
        assert found.dtype == dtype and relative_error(found, exact) <= 1.5 * relative_error(own, exact)


@every_type
def test_taps_keep_the_bits_and_blame_accuses_nothing(dtype, command, tmp_path):
    onnx.save(proto := retyped(CASES["attention_infinite_mask"].proto, dtype), path := tmp_path / "m.onnx")
    feeds = random_feeds(CASES["attention_infinite_mask"].proto, B=2, S=19)
    feeds["x"] = feeds["x"].astype(dtype)
    plain, tapped = (tk.build(proto, "cpu", taps=taps).run(feeds) for taps in ([], ["*"]))
    assert plain["y"].tobytes() == tapped["y"].tobytes() and tapped["soft"].dtype == dtype
    assert "No node is at fault" in command("debug", "blame", path, "--target", "cpu")


@every_type
def test_attention_reads_the_merged_product_in_place(dtype):
    steps = tk.build(retyped(CASES["attention"].proto, dtype), "cuda:sm_80").program.plan.steps
    assert [step.tactic.partition("(")[0] for step in steps[-2:]] == ["Tiles", "Flash"]


@every_type
def test_a_merged_product_is_refitted_by_the_models_names(dtype):
    case, rng = CASES["attention"], np.random.default_rng(1)
    proto, feeds = retyped(case.proto, dtype), {"x": case.feeds()[0]["x"].astype(dtype)}
    new = {"wk": rng.normal(0, 0.1, (128, 128)).astype(dtype), "bv": rng.normal(0, 1, 128).astype(dtype)}
    engine = tk.build(proto, "cpu", refittable=True)
    engine.refit(new)
    for weight in (w for w in proto.graph.initializer if w.name in new):
        weight.CopyFrom(onnx.numpy_helper.from_array(new[weight.name], weight.name))
    assert engine.run(feeds)["y"].tobytes() == tk.build(proto, "cpu").run(feeds)["y"].tobytes()


def test_a_products_type_is_found_behind_a_long_chain_of_concatenations():
    joins = " ".join(f"x{n + 1} = Concat<axis=0>(x{n}, x0)" for n in range(1200))
    proto = model(f"(float[1,4] x0) => (y) {{ {joins} y = MatMul(x1200, w) }}", w=(4, 4))
    (layer,) = find_layers([graph_of(proto)])
    assert layer.own_precision == "fp32"


def test_a_scale_that_makes_room_for_a_rounding_stays_before_it():
    text = """(float[1,4,8] x, float16[1,8,4] k, float16[1,4,8] v) => (y) {
        small = Mul(x, scale) q = Cast<to=10>(small) s = MatMul(q, k) w = Softmax(s) y = MatMul(w, v) }"""
    feeds = random_feeds(proto := model(text, scale=1e-6))
    feeds["x"] *= 1e6
    exact = evaluate(graph_of(proto), feeds, oracle=True)["y"]
    assert relative_error(tk.build(proto, "cpu").run(feeds)["y"], exact) < 2e-3
