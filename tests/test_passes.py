"""What the passes and the scheduler make of a model. test_targets checks that the meaning is kept."""

from collections import Counter

import numpy as np
import pytest
from cases import CASES, attention
from support import assert_close, graph_of, model, random_feeds, witness

import tensorkiln as tk
from tensorkiln.ir import dims
from tensorkiln.ir import primitives as p
from tensorkiln.ir.reference import evaluate
from tensorkiln.passes import composites, simplify
from tensorkiln.passes.pipeline import optimise, specialise
from tensorkiln.passes.rewriter import rewrite
from tensorkiln.schedule.kernels import schedule
from tensorkiln.targets.cpu.target import Cpu


def census(graph):
    return Counter(value.fn or type(value.op).__name__ for value in graph.values if not value.static)


def kernels_of(proto, shapes=None):
    """The ONNX operators of each kernel that runs for an inference."""
    kernels = schedule(specialise(optimise(graph_of(proto, shapes)), Cpu.named(None).abilities))[1]
    return [[origin.op_type for origin in k.origins] for k in kernels if not k.stage.writes[0].static]


def test_a_chain_of_shape_operators_vanishes():
    proto = model(
        """(float[B,S,8] x) => (y) {
            s = Shape(x) b = Gather(s, zero) u = Unsqueeze(b, first) c = Concat<axis=0>(u, rest) y = Reshape(x, c)
        }""",
        zero=0,
        first=[0],
        rest=[-1, 4],
    )
    graph = graph_of(proto)
    assert census(graph) == {"Input": 1, "Reshape": 1}
    assert dims.show(graph.outputs["y"].shape) == "[B, 2*S, 4]"


def test_dead_and_common_code_goes():
    proto = model("(float[4] x) => (y) { a = Exp(x) b = Exp(x) unused = Tanh(x) y = Add(a, b) }")
    assert census(optimise(graph_of(proto))) == {"Input": 1, "exp": 1, "add": 1}


def test_layer_norm_and_gelu_are_recognised():
    def recognised(name):
        return census(rewrite(graph_of(CASES[name].proto), *simplify.RULES, *composites.RECOGNISE))

    assert recognised("matmul_residual_norm").keys() >= {"Norm"} and "Reduce" not in recognised(
        "matmul_residual_norm"
    )
    assert recognised("matmul_gelu")["gelu"] == 1 and "erf" not in recognised("matmul_gelu")


def test_what_only_resembles_gelu_is_left_alone():
    text = (
        "(float[9] x) => (y) { d = Div(x, root) e = Erf(d) a = Add(e, one) t = Mul(x, a) y = Mul(t, half) }"
    )
    assert "gelu" not in census(optimise(graph_of(model(text, root=1.4142, one=1.0, half=0.5))))


@pytest.mark.parametrize("suffix", ["", "_lowest_mask", "_infinite_mask", "_with_rows_left_out"])
def test_attention_is_one_product_and_one_kernel(suffix):
    counts = census(optimise(graph_of(proto := CASES[f"attention{suffix}"].proto)))
    assert (counts["MatMul"], counts["Attention"], counts["Reduce"]) == (1, 1, 0)
    assert ["MatMul", "Add"] * 3 in kernels_of(proto)


def test_onnxs_own_attention_is_fused():
    counts = census(optimise(graph_of(CASES["attention_as_one_operator"].proto)))
    assert (counts["MatMul"], counts["Attention"]) == (0, 1)


def test_weights_that_are_zeroed_one_by_one_are_not_taken_for_rows():
    case = attention("scores = Identity(scaled)", ", bool[S,S] m", after="p = Where(m, zero, soft)", zero=0.0)
    feeds = next(iter(case.feeds()))
    assert_close(tk.build(case.proto, "cpu").run(feeds), witness(case.proto, feeds))


@pytest.mark.parametrize(("name", "count"), [("regrouped_with_two_biases", 2), ("transposed", 1)])
def test_other_spellings_of_attention(name, count):
    proto = CASES[f"attention_{name}"].proto
    assert (census(optimise(graph_of(proto)))["Attention"], len(kernels_of(proto))) == (1, count)


def test_attention_whose_weights_are_an_output_is_not_fused():
    proto = model(
        "(float[2,5,8] q, float[2,8,5] k, float[2,5,8] v) => (y, w) { s = MatMul(q, k) w = Softmax(s) y = MatMul(w, v) }"
    )
    feeds = random_feeds(proto)
    assert "Attention" not in census(optimise(graph_of(proto)))
    assert_close(tk.build(proto, "cpu").run(feeds), witness(proto, feeds))


def test_batch_norm_becomes_a_recipe_and_transposes_cancel():
    graph = optimise(graph_of(CASES["residual_block"].proto))
    assert not census(graph).keys() & {"mul", "sub", "sqrt"}
    assert {value.op.name for value in graph.values if isinstance(value.op, p.Weight)} >= {
        "w1",
        "scale",
        "var",
    }
    assert kernels_of(CASES["residual_block"].proto, {"x": (1, 16, 8, 8)}) == [
        ["Conv"],  # Its input, made channels-last.
        ["Conv", "BatchNormalization", "Relu"],
        ["Conv", "Add"],
        ["MaxPool"],
        ["GlobalAveragePool", "Flatten"],
        ["Gemm"],
    ]


def test_a_convolution_with_another_user_keeps_its_weights():
    proto = model(
        "(float[1,8,4,4] x) => (c, y) { c = Conv(x, w) y = Mul(c, s) }", w=(8, 8, 1, 1), s=(8, 1, 1)
    )
    assert census(optimise(graph_of(proto)))["Conv"] == 1


def test_patches_become_tokens_without_a_copy():
    assert kernels_of(CASES["patch_embedding"].proto)[1:] == [
        ["Conv", "Reshape", "Transpose", "Add", "LayerNormalization"]
    ]


def test_rotary_embeddings_share_a_kernel_and_a_cache_takes_one():
    rotary, cache = kernels_of(CASES["rotary_embedding_and_cache"].proto)
    assert (rotary.count("Concat"), rotary.count("Add"), cache) == (2, 2, ["Concat"])


def test_a_copy_does_not_share_the_kernel_of_one_that_it_reads():
    proto = model(
        "(float[4,16] x) => (e, y) { e = Exp(x) r = Slice(e, last, far, zero, last) y = Add(r, x) }",
        last=[-1],
        far=[-99],
        zero=[0],
    )
    assert kernels_of(proto) == [["Exp"], ["Slice", "Add"]]


def steps_in_fp16(proto):
    """The types that each kernel stores."""
    steps = tk.build(proto, "cuda:sm_80", "fp16").program.plan.steps
    return [[y.dtype.name for y in step.outputs] for step in steps if step.outputs]


def test_a_split_that_is_joined_again_is_not_copied():
    assert steps_in_fp16(CASES["residual_of_a_split"].proto) == [
        ["float16"],  # The input, narrowed and made channels-last at once.
        ["float16", "float16"],
        ["float16"],
        ["float32"],
    ]


def test_a_split_is_stored_once_if_a_product_reads_a_part():
    text = """(float[8,32] x) => (y) {
        h = MatMul(x, w) a, b = Split<axis=1,num_outputs=2>(h) c = MatMul(a, v) y = Mul(c, b)
    }"""
    assert steps_in_fp16(model(text, w=(32, 64), v=(32, 32))) == [["float16"], ["float16"], ["float32"]]


def test_a_narrowed_result_is_widened_straight_into_its_concatenation():
    text = "(float[8,32] x) => (y) { a = MatMul(x, w) b = MatMul(a, w) j = Concat<axis=1>(a, b) y = Exp(j) }"
    assert steps_in_fp16(model(text, w=(32, 32)))[1] == ["float16", "float32"]


def test_a_small_part_is_not_worked_out_at_every_element():
    proto = model("(float[9,2] box, float[9,80] rest) => (y) { e = Exp(box) y = Concat<axis=1>(e, rest) }")
    assert kernels_of(proto) == [["Exp", "Concat"], ["Concat"]]


@pytest.mark.parametrize(("count", "kernels"), [(8, [["Exp", "Gather"]]), (9, [["Exp"], ["Gather"]])])
def test_a_gather_computes_its_source_unless_that_repeats_work(count, kernels):
    proto = model("(float[8] x) => (y) { e = Exp(x) y = Gather(e, places) }", places=[3] * (count - 1) + [0])
    assert kernels_of(proto) == kernels


def test_a_thin_pointwise_convolution_needs_no_padded_copy():
    proto = model(
        "(float[1,16,1,1] x) => (y) { a = Conv(x, w1) y = Conv(a, w2) }", w1=(6, 16, 1, 1), w2=(16, 6, 1, 1)
    )
    assert kernels_of(proto) == [["Conv"], ["Conv"]]


def test_only_the_rows_that_are_used_are_computed():
    graph = optimise(graph_of(CASES["last_token"].proto))
    shapes = [dims.show(value.shape) for value in graph.values if isinstance(value.op, p.Product)]
    assert sorted(shapes) == ["[B, 1, 40]", "[B, 1, 40]", "[B, 2, 1, 20]", "[B, S, 80]"]


@pytest.mark.parametrize("seed", range(30))
def test_slices_of_a_chain_of_products_keep_their_meaning(seed):
    rng = np.random.default_rng(seed)
    kinds = [
        "MatMul(X, w)",
        "MatMul(X, Y)",
        "Add(X, Y)",
        "Mul(X, row)",
        "Softmax<axis=AXIS>(X)",
        "LayerNormalization(X, g)",
        "Transpose<perm=[1,0,2]>(X)",
        "Transpose<perm=[0,2,1]>(X)",
    ]
    lines, weights = [], {"w": (6, 6), "row": (6, 1), "g": (6,)}
    for n in range(1, 9):
        line = rng.choice(kinds).replace("AXIS", str(rng.integers(3)))
        lines.append(f"x{n} = " + line.replace("X", f"x{n - 1}").replace("Y", f"x{rng.integers(n)}"))
    for name, source in (("y", 8), ("z", rng.integers(5, 9))):
        starts = rng.integers(0, 2, 3) * rng.integers(0, 4)
        weights |= {f"{name}_start": starts, f"{name}_end": starts + rng.choice([1, 1, 3, 6], 3)}
        lines.append(f"{name} = Slice(x{source}, {name}_start, {name}_end)")
    proto = model(f"(float[6,6,6] x0) => (y{', z' * (seed % 2)}) {{ {' '.join(lines)} }}", **weights)
    feeds = random_feeds(proto)
    assert_close(evaluate(optimise(graph_of(proto)), feeds), witness(proto, feeds), 1e-4)


@pytest.mark.parametrize(
    ("name", "norms"), [("group_norm", 1), ("norms_of_one_group_and_of_each_channel", 2)]
)
def test_a_norm_of_an_image_stays_channels_last_and_takes_three_kernels(name, norms):
    assert census(optimise(graph_of(CASES[name].proto)))["Transpose"] == 2
    assert sum("InstanceNormalization" in kernel for kernel in kernels_of(CASES[name].proto)) == 3 * norms


@pytest.mark.parametrize("groups", [1, 4, 8])
def test_a_norm_of_an_image_keeps_a_small_spread_about_a_large_mean(groups):
    text = """(float[1,20,30,8] x) => (y) { t = Transpose<perm=[0,3,1,2]>(x) r = Reshape(t, groups)
        y = InstanceNormalization(r, gamma, beta) }"""
    proto = model(text, groups=[1, groups, -1], gamma=np.ones(groups, "f4"), beta=np.zeros(groups, "f4"))
    x = 1000 + random_feeds(proto)["x"]
    rows = x.astype(float).transpose(0, 3, 1, 2).reshape(1, groups, -1)
    expected = (rows - rows.mean(2, keepdims=True)) / rows.std(2, keepdims=True)
    assert np.abs(tk.build(proto, "cpu").run({"x": x})["y"] - expected).max() < 2e-3


def test_each_attention_kernel_names_only_its_own_mask():
    layers = " ".join(
        f"""t{n} = Transpose<perm=[0,2,1]>(x{n}) s{n} = MatMul(x{n}, t{n}) m{n} = Add(s{n}, mask)
        p{n} = Softmax(m{n}) x{n + 1} = MatMul(p{n}, x{n})"""
        for n in range(3)
    )
    proto = model(f"(float[2,5,8] x0, float[2,1,5] mask) => (x3) {{ {layers} }}")
    assert [kernel.count("Add") for kernel in kernels_of(proto)] == [1, 1, 1]


def chain(length):
    nodes = " ".join(f"m{i} = MatMul(x{i}, w) x{i + 1} = Tanh(m{i})" for i in range(length))
    return model(f"(float[N,64] x0) => (x{length}) {{ {nodes} }}", w=(64, 64))


def test_buffers_and_packed_weights_are_shared():
    plan = tk.build(chain(40), "cpu").program.plan
    assert (len(plan.steps), len(plan.numbers("scratch")), len(plan.numbers("derived"))) == (40, 2, 1)


def test_a_long_chain_of_maps_neither_recurses_nor_makes_one_huge_kernel():
    nodes = " ".join(f"x{i + 1} = {'Tanh' if i % 2 else 'Neg'}(x{i})" for i in range(3000))
    proto = model(f"(float[8] x0) => (x3000) {{ {nodes} }}")
    feeds = random_feeds(proto)
    engine = tk.build(proto, "cpu")
    assert 20 < len(engine.program.plan.steps) < 100
    assert_close(engine.run(feeds), witness(proto, feeds), 1e-3)


def test_a_rewrite_leaves_the_old_graphs_origins_alone():
    graph = graph_of(model("(float[4] x) => (y) { y = Tanh(x) }"))
    rewrite(graph)
    assert [origin.name for origin in graph.outputs["y"].origins] == ["tanh0"]
