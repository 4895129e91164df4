"""Operators in the forms that ONNX's node tests leave out, against ONNX Runtime."""

import numpy as np
import onnx
import onnx_ir
import pytest
from support import assert_close, graph_of, model, random_feeds, witness

import tensorkiln as tk
from tensorkiln.ir.narrow import SMALL_FLOATS, SMALL_INTEGERS
from tensorkiln.ir.reference import evaluate

IMAGE = "float[2,4,7,6] x"
TOKENS = "float[2,5,16] x"
ROIS = np.float32([[0.4, 1.2, 5.1, 6.3], [-2, 0, 3, 9], [2, 2, 2.2, 2.1]])
NORM = {"gamma": (16,), "beta": (16,)}
QKV = {"w": (16, 48), "b": (48,)}


def row(inputs, nodes, outputs="y", opset=18, **weights):
    return pytest.param(model(f"({inputs}) => ({outputs}) {{ {nodes} }}", opset, **weights), id=nodes[:60])


def microsoft(inputs, node, outputs="y", **weights):
    return row(inputs, f"{outputs} = com.microsoft.{node}", outputs.replace(', ""', ""), **weights)


MODELS = [
    row(IMAGE, "y = Softmax(x)", opset=11),
    row(IMAGE, "y = Hardmax<axis=2>(x)", opset=11),
    row(IMAGE, "y = Clip<min=-0.5>(x)", opset=7),
    row(IMAGE, "y = Slice<starts=[1],ends=[-1],axes=[2]>(x)", opset=9),
    row(IMAGE, "y = Pad<pads=[0,0,1,0,0,1,0,2],value=2.0>(x)", opset=9),
    row(IMAGE, "y, i = TopK<k=2,axis=1>(x)", "y, i", opset=9),
    row(IMAGE, 'y = Upsample<scales=[1.0,1.0,2.0,1.5],mode="linear">(x)', opset=7),
    row(IMAGE, "y = Resize(x, s)", opset=10, s=np.float32([1, 1, 0.6, 2.5])),
    row(
        IMAGE,
        'y = Resize<mode="linear",coordinate_transformation_mode="align_corners">(x, "", s)',
        s=np.float32([1, 1, 1.5, 0.6]),
    ),
    row("float[2,40] x", "y = STFT(x, hop, window)", hop=5, window=np.hanning(8).astype(np.float32)),
    row(IMAGE, "y = LRN<size=3>(x)"),
    row(IMAGE, "y, i = MaxPool<kernel_shape=[2,3],pads=[1,1,0,1],storage_order=1>(x)", "y, i"),
    row(
        IMAGE,
        "y = AveragePool<kernel_shape=[3,3],strides=[3,3],ceil_mode=1,count_include_pad=1>(x)",
        opset=19,
    ),
    row(IMAGE, 'y = ConvTranspose<auto_pad="SAME_LOWER",strides=[2,2]>(x, w)', w=(4, 2, 3, 3)),
    row(IMAGE, "y = ConvTranspose<strides=[3,3]>(x, w)", w=(4, 2, 2, 2)),
    row(IMAGE, "p = Pad(x, pads) y = MaxPool<kernel_shape=[2,2]>(p)", pads=[0, 0, 2, 2, 0, 0, 1, 1]),
    row(
        IMAGE, "p = Pad(x, pads) y = Conv<strides=[2,2]>(p, w)", pads=[0, 0, 2, 1, 0, 0, 0, 1], w=(3, 4, 3, 3)
    ),
    row(IMAGE, "y = RoiAlign<output_height=2,output_width=3>(x, rois, which)", rois=ROIS, which=[1, 0, 1]),
    row(
        IMAGE,
        'y = RoiAlign<mode="max",sampling_ratio=2>(x, rois, which)',
        opset=11,
        rois=ROIS,
        which=[1, 0, 1],
    ),
    row(IMAGE, "y = MaxRoiPool<pooled_shape=[2,2]>(x, rois)", rois=np.float32(np.c_[[1, 0, 1], ROIS])),
    row(
        f"{IMAGE}, float[2,3,5,2] grid",
        'y = GridSample<mode="bicubic",padding_mode="reflection">(x, grid)',
        opset=16,
    ),
    row("float[2,3,4] a, float[5,4] b, float[5] c", 'y = Einsum<equation="...ij,kj,k->i...">(a, b, c)'),
    row("int64[6] n", "b = Add(n, five) y = Pow(b, power)", five=5, power=22),
    row("float[9] x", "big = Mul(x, hundred) y = Softplus(big)", hundred=100.0),
    row("float16[3,20] x", "n = LayerNormalization(x, gamma) y = Softmax(n)", gamma=np.ones(20, np.float16)),
    row(
        "float[4,2,3] x",
        'y, h = GRU<hidden_size=5,linear_before_reset=1,direction="reverse">(x, w, r, b)',
        "y, h",
        w=(1, 15, 3),
        r=(1, 15, 5),
        b=(1, 30),
    ),
    row(
        "float[4,2,3] x",
        'y = RNN<hidden_size=5,activations=["LeakyRelu"],activation_alpha=[0.3]>(x, w, r)',
        w=(1, 5, 3),
        r=(1, 5, 5),
    ),
    row(
        "float[1,300,4] b, float[1,2,300] s",
        "y = NonMaxSuppression(b, s, most, overlap)",
        most=[200],
        overlap=np.float32([0.4]),
    ),
    row(
        "float[2,90,4] b, float[2,70,90] s",
        "y = NonMaxSuppression(b, s, most, overlap, least)",
        most=[21],
        overlap=np.float32([0.2]),
        least=np.float32([0.4]),
    ),
    microsoft(TOKENS, "Gelu(x)"),
    microsoft(TOKENS, "BiasGelu(x, b)", b=(16,)),
    microsoft(TOKENS, "FastGelu(x, b)", b=(16,)),
    microsoft(TOKENS, "QuickGelu<alpha=1.5>(x)"),
    microsoft(f"{TOKENS}, float[3,2,16] z", "FusedMatMul<alpha=0.5,transB=1,transBatchB=1>(x, z)"),
    microsoft(
        f"{TOKENS}, float[2,5,16] z",
        "SkipLayerNormalization(x, z, gamma, beta, b)",
        'y, "", "", sum',
        b=(16,),
        **NORM,
    ),
    microsoft(
        "int32[2,5] ids, int32[2,5] kinds",
        "EmbedLayerNormalization(ids, kinds, words, places, segments, gamma, beta, mask)",
        "y, lengths",
        **NORM | {"words": (9, 16), "places": (8, 16), "segments": (3, 16)},
        mask=np.int32([[1, 1, 1, 0, 0], [1] * 5]),
    ),
    microsoft(TOKENS, "Attention<num_heads=2>(x, w, b, lengths)", lengths=np.int32([3, 5]), **QKV),
    microsoft(TOKENS, "Attention<num_heads=2>(x, w, b, spans)", spans=np.int32([4, 5, 1, 2]), **QKV),
    microsoft(
        TOKENS,
        "Attention<num_heads=4,scale=0.3>(x, w, b, mask)",
        mask=np.int32([[1, 0, 1, 0, 0], [1] * 5]),
        **QKV,
    ),
    microsoft(
        f"{TOKENS}, float[2,2,2,3,8] past",
        'Attention<num_heads=2,unidirectional=1>(x, w, b, "", past)',
        "y, present",
        **QKV,
    ),
    microsoft(
        f"{TOKENS}, float[2,3,16] k, float[2,3,16] v, float[1,2,5,3] extra",
        "MultiHeadAttention<num_heads=2>(x, k, v, b, mask, extra)",
        b=(48,),
        mask=np.int32([[1, 1, 0], [1, 1, 1]]),
    ),
]


@pytest.mark.parametrize("proto", MODELS)
def test_agrees_with_onnx_runtime(proto):
    feeds = random_feeds(proto)
    expected = witness(proto, feeds)
    if proto.graph.node[-1].op_type == "Pow":
        expected["y"] = (feeds["n"] + 5) ** 22  # ONNX Runtime goes through float64.
    assert_close(evaluate(graph_of(proto), feeds), expected)
    assert_close(tk.build(proto, "cpu").run(feeds), expected)


@pytest.mark.parametrize("name", ["bfloat16", *(dtype.name for dtype in (*SMALL_FLOATS, *SMALL_INTEGERS))])
def test_narrow_types_round_as_ml_dtypes_does(name):
    if name.startswith("float6") and not hasattr(onnx_ir.DataType, "FLOAT6E2M3"):
        pytest.skip("this release of onnx-ir has no 6-bit floats")
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name))
    proto = model(
        f"(float[N] x) => (y, z) {{ y = Cast<to={code},saturate=0>(x) z = Cast<to=1>(y) }}", opset=25
    )
    # Every float16 includes every tie and boundary of the narrower types.
    x = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    found, expected = tk.build(proto, "cpu").run({"x": x}), evaluate(graph_of(proto), {"x": x})
    assert found["y"].dtype == name
    for key in "yz":
        np.testing.assert_array_equal(found[key].astype(np.float32), expected[key].astype(np.float32))


def test_random_numbers_have_their_distribution_and_change_unless_seeded():
    text = """(float[200000] x) => (normal, uniform, drawn) {
        normal = RandomNormalLike<mean=1.0,scale=2.0>(x) uniform = RandomUniformLike<low=-1.0,seed=3.0>(x)
        drawn = Multinomial<sample_size=50000>(logits)
    }"""
    engine = tk.build(model(text, logits=np.log(np.float32([[0.1, 0.6, 0.3]]))), "cpu")
    first, second = (engine.run({"x": np.zeros(200000, np.float32)}) for _ in range(2))
    assert [first["normal"].mean(), first["normal"].std()] == pytest.approx([1, 2], abs=0.04)
    assert np.histogram(first["uniform"], 4, (-1, 1))[0] / 50000 == pytest.approx(1, abs=0.03)
    assert np.bincount(first["drawn"][0]) / 50000 == pytest.approx([0.1, 0.6, 0.3], abs=0.02)
    assert (first["uniform"] == second["uniform"]).all() and (
        first["normal"] != second["normal"]
    ).mean() > 0.99


BOXES = np.float32([[[0, 0, 0.5, 0.5], [0.02, 0, 0.5, 0.5], [0.6, 0.6, 1.2, 0.9]]] * 2)
SCORES = np.float32([[[0.9, 0.1], [0.8, 0.7], [0.2, 0.5]], [[0.1, 0.1], [0.1, 0.1], [0.3, 0.1]]])


def detections(node):
    proto = model(
        f"(float[B,3,{'1,' * ('Batched' in node)}4] b, float[B,3,2] s) => (n, x, p, c) {{ n, x, p, c = {node}(b, s) }}"
    )
    engine = tk.build(proto, "cpu")
    return engine.run({"b": BOXES.reshape(2, 3, *engine.inputs[0].shape[2:]), "s": SCORES}).values()


@pytest.mark.parametrize(("agnostic", "kept"), [(0, [(0, 0), (1, 1), (2, 1)]), (1, [(0, 0), (2, 1)])])
def test_efficient_nms(agnostic, kept):
    options = f"score_threshold=0.3,iou_threshold=0.5,max_output_boxes=4,class_agnostic={agnostic}"
    counts, boxes, scores, classes = detections(f"EfficientNMS_TRT<{options}>")
    assert counts.tolist() == [[len(kept)], [1]] and counts.dtype == classes.dtype == np.int32
    np.testing.assert_array_equal(boxes[0, : len(kept)], [BOXES[0, box] for box, _ in kept])
    np.testing.assert_array_equal(scores[0], [SCORES[0][pair] for pair in kept] + [0] * (4 - len(kept)))
    assert classes[0, : len(kept)].tolist() == [label for _, label in kept]
    np.testing.assert_array_equal(boxes[1], [BOXES[1, 2], *np.zeros((3, 4))])


def test_batched_nms():
    options = "topK=2,keepTopK=3,scoreThreshold=0.15,iouThreshold=0.5,numClasses=2,backgroundLabelId=1"
    counts, boxes, scores, classes = detections(f"BatchedNMSDynamic_TRT<{options}>")
    # In the first image the third box is not among the best two of its class.
    assert counts.tolist() == [[1], [1]] and classes.tolist() == [[0, -1, -1]] * 2
    np.testing.assert_array_equal(scores[:, 0], np.float32([0.9, 0.3]))
    np.testing.assert_array_equal(boxes[1, 0], np.float32([0.6, 0.6, 1, 0.9]))
