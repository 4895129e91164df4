"""Each record gets the result that it would get alone, and is batched only where that is certain."""

import re

import numpy as np
import pytest
from cases import CASES
from support import assert_close, graph_of, model, random_feeds, witness

import tensorkiln as tk
from tensorkiln.inference.independence import Unproven, output_axes


def ints(*values):
    return np.array(values, np.int64)


WEIGHTS = {
    "w": (4, 4),
    "four": (4, 1, 1),
    "kernel": (2, 3, 2),
    "rnn": (1, 4, 4),
    "zero": ints(0),
    "one": ints(1),
    "two": ints(2),
    "back": ints(-1),
    "start": ints(-(2**40)),
    "flat": ints(-1, 4),
    "same": ints(-1, 3, 4),
    "crossed": ints(3, -1, 4),
    "n0": np.int64(0),
    "n1": np.int64(1),
    "n2": np.int64(2),
    "n3": np.int64(3),
    "pads": ints(1, 0, 0, -1, 0, 0),
}
_COUNT = "s = Shape(x) n = Gather(s, n0) r = Range(n0, n, n1)"
#: Nodes from x, of shape [N, 3, 4], to y; and the batch axis of y.
APART = {
    "h = MatMul(x, w) y = Softmax<axis=1>(h)": 0,
    "t = Transpose<perm=[0,2,1]>(x) s = MatMul(x, t) p = Softmax(s) y = MatMul(p, x)": 0,
    "y = Transpose<perm=[1,0,2]>(x)": 1,
    "f = Reshape(x, flat) h = MatMul(f, w) y = Reshape(h, same)": 0,
    "t = Transpose<perm=[1,0,2]>(x) f = Reshape(t, flat) h = MatMul(f, w) y = Reshape(h, crossed)": 1,
    "c = Conv(x, kernel) y = GlobalMaxPool(c)": 0,
    "y = Gather<axis=1>(x, n1)": 0,
    f"{_COUNT} y = Gather(x, r)": 0,
    f"{_COUNT} f = Reshape(x, flat) i = Mul(r, n3) j = Add(i, n1) y = Gather(f, j)": 0,
    f"{_COUNT} u = Unsqueeze(r, one) z = Mul(u, n0) i = Concat<axis=1>(u, z) y = GatherND(x, i)": 0,
    "y, i = TopK(x, two)": 0,
    "s = Shape(x) e = Expand(n1, s) c = Cast<to=1>(e) y = Concat<axis=1>(c, x)": 0,
    "m = ReduceMean(x, two) d = Sub(x, m) y = CumSum(d, n1)": 0,
}
MIXING = [
    "y = Softmax<axis=0>(x)",
    "m = ReduceMean(x, zero) y = Sub(x, m)",
    "y = CumSum(x, n0)",
    "y = Slice(x, back, start, zero, back)",
    "y = Pad(x, pads)",
    "y = ReduceSum(x, zero)",
    "y = Reshape(x, flat)",
    "y = Reshape(x, crossed)",
    "y = Concat<axis=0>(x, x)",
    "t = Transpose<perm=[1,0,2]>(x) y = Reshape(t, same)",
    "t = Transpose<perm=[1,0,2]>(x) u = Transpose<perm=[1,2,0]>(x) s = MatMul(t, u) y = MatMul(s, t)",
    "s = Shape(x) n = Gather(s, n0) c = Cast<to=1>(n) y = Div(x, c)",
    "s = Shape(x) e = Expand(n1, s) t = ReduceSum(e) c = Cast<to=1>(t) y = Div(x, c)",
    f"{_COUNT} c = Cast<to=1>(r) u = Unsqueeze(c, one) v = Unsqueeze(u, one) y = Add(x, v)",
    f"{_COUNT} b = Sub(r, n1) y = Gather(x, b)",
    f"{_COUNT} f = Reshape(x, flat) i = Mul(r, n2) y = Gather(f, i)",
    f"{_COUNT} f = Reshape(x, flat) y = Gather(f, r)",
    f"{_COUNT} f = Reshape(x, flat) i = Mul(r, n3) j = Sub(i, n1) y = Gather(f, j)",
    f"{_COUNT} u = Unsqueeze(r, one) m = Mod(u, n3) i = Concat<axis=1>(u, m) y = GatherND(x, i)",
    "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)",
    "y, h = RNN<hidden_size=4>(x, rnn, rnn)",
    "y = Identity(w)",
]


def of_rows(nodes, batch="N"):
    used = {name: x for name, x in WEIGHTS.items() if name in re.findall(r"\w+", nodes)}
    return model(f"(float[{batch},3,4] x) => (y) {{ {nodes} }}", **used)


def predictor_of(proto, shapes=None, **options):
    return tk.Predictor(tk.build(proto, "cpu", shapes=shapes, optimization_level=0), **options)


def calls_of(predictor):
    """The first input's shape in each call from now on."""
    calls, run = [], predictor.engine.run
    predictor.engine.run = lambda feeds: (calls.append(next(iter(feeds.values())).shape), run(feeds))[1]
    return calls


@pytest.mark.parametrize(("nodes", "axis"), APART.items())
def test_rows_that_stay_apart_are_batched(nodes, axis):
    proto = of_rows(nodes)
    predictor, x = predictor_of(proto), random_feeds(proto, N=5)["x"]
    calls = calls_of(predictor)
    single, double, other = predictor.predict([{"x": x[0]}, {"x": x[1:3]}, {"x": x[3:4]}])
    assert calls == [(4, 3, 4)]
    assert_close(single, {"y": witness(proto, {"x": x[:1]})["y"].squeeze(axis)})
    assert_close(double, witness(proto, {"x": x[1:3]}))
    assert_close(other, witness(proto, {"x": x[3:4]}))


@pytest.mark.parametrize("nodes", MIXING)
@pytest.mark.parametrize("batch", ["N", 4])
def test_rows_that_meet_are_never_batched(nodes, batch):
    is_constant = batch == 4 and "y = Div" in nodes  # The size of a fixed batch is just a number.
    if is_constant:
        assert output_axes(graph_of(of_rows(nodes, batch))) == {"y": 0}
    else:
        with pytest.raises(Unproven):
            output_axes(graph_of(of_rows(nodes, batch)))


def test_a_weight_for_each_place_in_a_fixed_batch_tells_rows_apart():
    with pytest.raises(Unproven, match="node 'add0' may mix rows, or tell them apart"):
        output_axes(graph_of(of_rows("y = Add(x, four)", 4)))


def test_whatever_is_proven_of_the_operator_cases_holds_in_onnx_runtime():
    proven = 0
    for name, case in CASES.items():
        try:
            axes = output_axes(graph_of(case.proto))
        except Unproven:
            continue
        feeds = case.feeds()[-1]
        if (count := len(next(iter(feeds.values())))) > 1:
            order, proven = [count - 1] * 2 + list(range(1, count - 1)), proven + 1
            moved = witness(case.proto, {k: x[order] for k, x in feeds.items()})
            expected = {k: y.take(order, axes[k]) for k, y in witness(case.proto, feeds).items()}
            assert list(moved) == list(expected), name
            assert_close(moved, expected)
    assert proven >= 5


def test_records_of_a_mixing_model_run_whole_and_alone():
    proto = of_rows("y = Softmax<axis=0>(x)")
    predictor, records = predictor_of(proto), [random_feeds(proto, seed, N=2) for seed in range(3)]
    assert "softmax0" in predictor.batching.obstacle
    for record, result in zip(records, predictor.predict(records)):
        assert_close(result, witness(proto, record))
    assert predictor.predict([{"x": records[0]["x"][0]}])[0]["y"].tolist() == [[1] * 4] * 3


def test_a_sequence_is_not_taken_for_a_batch():
    proto = model("(float[steps,batch,4] x) => (y) { y = CumSum(x, n0) }", n0=np.int64(0))
    x = np.ones((5, 1, 4), np.float32)
    whole, ambiguous = predictor_of(proto).predict([{"x": x}, {"x": x[:, 0]}])
    assert whole["y"][:, 0, 0].tolist() == [1, 2, 3, 4, 5]
    assert "it is not clear which" in str(ambiguous)


def test_an_output_without_a_batch_axis_is_each_records_own():
    proto = model("(float[N,2] x) => (y, total) { y = Relu(x) total = ReduceSum<keepdims=0>(x) }")
    results = predictor_of(proto).predict([{"x": [1.0, 2.0]}, {"x": [3.0, 4.0]}])
    assert [(r["y"].tolist(), r["total"].tolist()) for r in results] == [([1, 2], 3), ([3, 4], 7)]


LOOKUP = model(
    "(int32[N,S] ids) => (y) { e = Gather(table, ids) y = ReduceMean<keepdims=0>(e, one) }",
    table=(10, 4),
    one=ints(1),
)


def assert_looked_up(records, results):
    for record, result in zip(records, results, strict=True):
        assert_close(result, {"y": witness(LOOKUP, {"ids": np.array([record["ids"]], np.int32)})["y"][0]})


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        (None, [(7, 2), (7, 5)]),
        ({"ids": ((1, 1), (3, 2), (4, 8))}, [(3, 2), (3, 2), (1, 2), (3, 5), (3, 5), (1, 5)]),
        ([{"ids": (4, 2)}, {"ids": ((2, 3), (6, 5), (6, 8))}], [(4, 2), (4, 2), (6, 5), (2, 5)]),
    ],
)
def test_batches_keep_within_the_profiles_and_are_never_padded(shapes, expected):
    predictor, rng = predictor_of(LOOKUP, shapes), np.random.default_rng(0)
    calls, records = calls_of(predictor), [{"ids": rng.integers(0, 10, n)} for n in (2, 5) * 7]
    assert_looked_up(records, predictor.predict(records))
    assert calls == expected


def test_bad_records_fail_by_themselves():
    bad = {
        "index 10 is out of range": {"ids": [1, 10]},
        "does not fit int32": {"ids": [1, 2**32 + 1]},
        "has type float64": {"ids": [1.5, 2.0]},
        "missing input": {"other": [1, 2]},
        "not rectangular": {"ids": [[1], [1, 2]]},
        "built for S 1..8": {"ids": [1] * 9},
        "is needed": {"ids": [[[1]]]},
        "row 1: index 11": {"ids": [[1, 2], [3, 11]]},
        "unreadable": tk.Error("unreadable"),
    }
    good = [{"ids": [n, 9 - n]} for n in range(len(bad))]
    predictor = predictor_of(LOOKUP, {"ids": ((1, 1), (8, 2), (8, 8))})
    results = predictor.predict([record for pair in zip(good, bad.values()) for record in pair])
    assert_looked_up(good, results[::2])
    for cause, result in zip(bad, results[1::2]):
        assert isinstance(result, tk.Error) and cause in str(result)


def test_as_a_function_of_columns_it_keeps_the_others():
    predictor, ragged = predictor_of(LOOKUP), np.array([ints(1), ints(2, 3), ints(4)], object)
    found = predictor({"key": np.array(["a", "b", "c"]), "ids": ragged})
    assert list(found) == ["key", "y"] and found["key"].tolist() == ["a", "b", "c"]
    assert_looked_up([{"ids": ids} for ids in ragged], [{"y": y} for y in found["y"]])
    with pytest.raises(tk.Error, match="row 1 of the batch: index 12"):
        predictor({"ids": ints(1, 12)[:, None]})
    with pytest.raises(tk.Error, match="'y' would be replaced"):
        predictor({"ids": ragged, "y": ragged})


def test_inputs_are_batched_together_whatever_their_first_axes_are_called():
    predictor = predictor_of(model("(float[N,2] a, float[M,2] b) => (y) { y = Add(a, b) }"))
    calls, ones = calls_of(predictor), np.ones((2, 2))
    records = [{"a": [1.0, 2.0], "b": [3.0, 4.0]}, {"a": ones, "b": ones}, {"a": ones, "b": [[5.0, 6.0]]}]
    found = [result["y"].tolist() for result in predictor.predict(records)]
    assert found == [[4, 6], [[2, 2]] * 2, [[6, 7]] * 2] and sorted(calls) == [(2, 2), (3, 2)]
