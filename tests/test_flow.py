"""Branches, loops, sequences, functions, profiles and sizes that come from data."""

import numpy as np
import onnx
import pytest
from cases import CASES
from support import assert_close, graph_of, model, random_feeds, witness

import tensorkiln as tk
from tensorkiln.cli.main import main
from tensorkiln.ir import flow
from tensorkiln.runtime.executor import CACHED_SIZES

TARGETS = ["cpu", pytest.param("cuda", marks=pytest.mark.device)]
X = np.arange(12, dtype=np.float32).reshape(3, 4) - 5


def check(proto, target, *feeds):
    engine = tk.build(proto, target)
    for each in feeds:
        arrays = {name: np.asarray(value) for name, value in each.items()}
        assert_close(engine.run(arrays), witness(proto, arrays))
    return engine


def steps_of(engine, kind):
    return [step for step in flow.every_step(engine.program.plan.body.steps) if isinstance(step, kind)]


def branches(condition, then, otherwise, result="r"):
    graphs = f"then_branch = a () => (p) {{ {then} }}, else_branch = b () => (q) {{ {otherwise} }}"
    return f"{result} = If({condition}) <{graphs}>"


@pytest.mark.parametrize("target", TARGETS)
def test_branches_of_different_rank_feed_later_nodes(target):
    choice = branches("c", "p = ReduceSum<keepdims=0>(x, zero)", "q = Abs(x)")
    proto = model(f"(float[3,4] x, bool c) => (y, r) {{ {choice} y = Softmax<axis=0>(r) }}", zero=[0])
    check(proto, target, {"x": X, "c": True}, {"x": X, "c": False})


def test_a_constant_condition_folds_away_and_the_branch_fuses():
    choice = branches("c", "p = Tanh(h)", "q = Exp(h)")
    proto = model(
        f"(float[3,4] x) => (y) {{ h = Neg(x) n = Size(x) c = Equal(n, twelve) {choice} y = Abs(r) }}",
        twelve=12,
    )
    engine = check(proto, "cpu", {"x": X})
    assert not steps_of(engine, flow.If) and len(engine.program.plan.steps) == 1


def test_a_branch_that_cannot_fit_fails_only_when_taken():
    proto = model(f"(float[3,4] x, bool c) => (r) {{ {branches('c', 'p = MatMul(x, x)', 'q = Neg(x)')} }}")
    engine = tk.build(proto, "cpu")
    np.testing.assert_array_equal(engine.run({"x": X, "c": np.array(False)})["r"], -X)
    with pytest.raises(tk.Error, match=r"cannot run: .*\(MatMul\).*inner sizes"):
        engine.run({"x": X, "c": np.array(True)})
    with pytest.raises(tk.Error, match="attribute 'colour'"):
        tk.build(
            model(f"(float[3] x, bool c) => (r) {{ {branches('c', 'p = Neg<colour=1>(x)', 'q = Neg(x)')} }}"),
            "cpu",
        )


def test_checks_inside_a_branch_apply_only_there():
    choice = branches("c", "p = Gather(x, i)", "q = Reshape(x, thirds)")
    proto = model(f"(float[N,4] x, int64[1] i, bool c) => (r) {{ {choice} }}", thirds=[3, -1])
    engine = check(proto, "cpu", {"x": X, "i": [7], "c": False}, {"x": X[:2], "i": [1], "c": True})
    with pytest.raises(tk.Error, match="index 7 is out of range"):
        engine.run({"x": X, "i": np.array([7]), "c": np.array(True)})


def test_weights_of_one_name_in_two_branches_stay_apart():
    then, otherwise = (
        f"w = Constant<value=float[4] {{{n},2,3,4}}>() {r} = Mul(x, w)" for n, r in ((5, "p"), (9, "q"))
    )
    check(
        model(f"(float[3,4] x, bool c) => (r) {{ {branches('c', then, otherwise)} }}"),
        "cpu",
        *({"x": X, "c": c} for c in (True, False)),
    )


@pytest.mark.parametrize("target", TARGETS)
def test_a_while_loop_inside_a_scan(target):
    text = """(float[N,4] x) => (total, float[4,N] halved) {
        total, halved = Scan(start, x) <num_scan_inputs=1, scan_input_directions=[1], scan_output_axes=[1],
            body = outer (float[4] sum, float[4] row) => (float[4] next, float[4] small) {
                peak = ReduceMax<keepdims=0>(row) big = Greater(peak, one)
                small = Loop("", big, row) <body = inner (int64 i, bool go, float[4] v) => (bool on, float[4] half) {
                    half = Div(v, two) top = ReduceMax<keepdims=0>(half) on = Greater(top, one)
                }>
                next = Add(sum, small)
            }>
    }"""
    check(model(text, start=np.zeros(4, np.float32), one=1.0, two=2.0), target, {"x": X}, {"x": X[1:] * 9})


def counted(body, **weights):
    return model(
        f"""(int64 trips, float[N,4] x, float[N,4] z) => (a, b, sums, picks) {{
            a, b, sums, picks = Loop(trips, "", x, z) <body = g (int64 i, bool go, float[N,4] p, float[N,4] q) =>
                (bool on, float[N,4] p2, float[N,4] q2, float[N,4] row, float pick) {{ on = Identity(go) {body} }}>
        }}""",
        **weights,
    )


SWAPPING = "m = MatMul(q, w) p2 = Tanh(m) q2 = Sub(p, x) row = Identity(p2) pick = Gather(table, i)"


def test_a_counted_loop_stays_in_native_code(monkeypatch):
    proto = counted(SWAPPING, w=np.eye(4, dtype=np.float32)[::-1] / 2, table=(600,))
    engine = check(proto, "cpu", *({"trips": n, "x": X, "z": -X} for n in (3, 8, 9, 600)))
    monkeypatch.setattr(flow.Interpreter, "loop", None)
    with pytest.raises(tk.Error, match="index 600 is out of range"):
        engine.run({"trips": np.array(700), "x": X, "z": X})


def test_zero_trips_give_empty_scan_outputs():
    found = tk.build(CASES["loop_that_grows"].proto, "cpu").run({"x": X[:2], "trips": np.array(0)})
    assert found["sums"].shape == (0, 2)
    np.testing.assert_array_equal(found["grown"], X[:2])
    assert not np.shares_memory(found["grown"], X)


@pytest.mark.parametrize("target", TARGETS)
def test_a_sequence_built_in_a_loop(target):
    text = """(float[N,4] x) => (y, last) {
        rows = SplitToSequence<keepdims=0>(x) count = SequenceLength(rows) empty = SequenceEmpty()
        all = Loop(count, "", empty) <body = b (int64 i, bool go, seq(float) so_far) => (bool on, seq(float) more) {
            on = Identity(go) row = SequenceAt(rows, i) end = Add(i, one) cut = Slice(row, zero, end)
            e = Exp(cut) more = SequenceInsert(so_far, e)
        }>
        y = ConcatFromSequence<axis=0>(all) fewer = SequenceErase(rows, first) last = SequenceAt(fewer, minus)
    }"""
    check(model(text, one=[1], zero=[0], first=0, minus=-1), target, {"x": X}, {"x": X[:2]})


def test_a_sequence_of_known_length_leaves_no_trace():
    text = """(float[3,4] x) => (y) {
        rows = SplitToSequence(x) a = SequenceAt(rows, two) more = SequenceInsert(rows, a, zero)
        y = ConcatFromSequence<axis=0,new_axis=1>(more)
    }"""
    assert not steps_of(check(model(text, two=2, zero=0), "cpu", {"x": X}), flow.Host)


def test_an_optional_that_a_branch_may_leave_empty():
    maybe = branches("c", "p = Optional(x)", "q = Optional<type=float[3,4]>()", "o")
    use = branches("has", "v = OptionalGetElement(o) p = Neg(v)", "q = Abs(x)")
    engine = tk.build(
        model(f"(float[3,4] x, bool c) => (r) {{ {maybe} has = OptionalHasElement(o) {use} }}"), "cpu"
    )
    for condition, expected in ((True, -X), (False, abs(X))):
        np.testing.assert_array_equal(engine.run({"x": X, "c": np.array(condition)})["r"], expected)


def test_local_functions_with_attributes_and_defaults():
    header = '<domain: "acme", opset_import: ["" : 18, "acme" : 1]>'
    text = f"""(float[3,4] x) => (y) {{ a = acme.Twice<slope=0.5>(x) y = acme.Leak(a) }}
        {header} Leak <slope: float = 0.25> (x) => (y) {{ y = LeakyRelu<alpha: float = @slope>(x) }}
        {header} Twice <slope> (x) => (y) {{
            a = acme.Leak<slope: float = @slope>(x) y = acme.Leak<slope: float = @slope>(a)
        }}"""
    np.testing.assert_array_equal(tk.build(model(text), "cpu").run({"x": X})["y"], np.where(X < 0, X / 16, X))


@pytest.mark.parametrize("target", TARGETS)
def test_inputs_whose_values_are_shapes(target):
    text = """(float[3,4] x, int64[2] shape, int64[1] axis, int64[1] k) => (r, s, top, i) {
        r = Reshape(x, shape) s = ReduceSum<keepdims=0>(r, axis) top, i = TopK(r, k)
    }"""
    feeds = [
        {"x": X, "shape": s, "axis": [a], "k": [k]}
        for s, a, k in (([2, -1], 0, 3), ([0, 4], -1, 1), ([12, 1], 1, 1))
    ]
    engine = check(model(text), target, *feeds)
    for wrong, cause in (
        ({"shape": [5, -1]}, "number of elements"),
        ({"axis": [2]}, "out of range"),
        ({"k": [7]}, "k must not"),
    ):
        with pytest.raises(tk.Error, match=cause):
            engine.run({name: np.asarray(value) for name, value in (feeds[0] | wrong).items()})


@pytest.mark.parametrize("target", TARGETS)
def test_several_profiles(target, tmp_path):
    proto = CASES["attention_lowest_mask"].proto
    ranges = [((1, 1), (1, 8), (2, 16)), ((4, 32),) * 3]
    profiles = [{"x": [(*shape, 40) for shape in each], "mask": each} for each in ranges]
    tk.build(proto, target, shapes=profiles).save(tmp_path / "e")
    engine = tk.load(tmp_path / "e")
    for batch, length in ((1, 1), (2, 16), (4, 32)):
        feeds = random_feeds(proto, B=batch, S=length)
        assert_close(engine.run(feeds), witness(proto, feeds))
    with pytest.raises(
        tk.Error, match=r"(?s)no profile covers.*profile 0: 'x' \[1..2, 1..16, 40\].*profile 1"
    ):
        engine.run(random_feeds(proto, B=4, S=16))
    assert sorted(name for name, _ in engine.program.weights) == ["bk", "bq", "bv", "wk", "wq", "wv"]


@pytest.mark.parametrize("target", TARGETS)
def test_the_cache_of_bound_sizes_is_bounded(target):
    engine = tk.build(model("(float[N] x) => (y) { y = Neg(x) }"), target)
    for size in range(3 * CACHED_SIZES, 0, -1):
        assert engine.run({"x": np.ones(size, np.float32)})["y"].sum() == -size
    assert [len(cache) for cache in engine.context._bound] == [CACHED_SIZES]


@pytest.mark.parametrize("name", ["nested_branches", "loop_that_grows", "sizes_from_data", "narrow_types"])
def test_flow_survives_the_engine_file(name, tmp_path):
    tk.build(CASES[name].proto, "cpu").save(tmp_path / "e")
    for feeds in CASES[name].feeds():
        assert_close(tk.load(tmp_path / "e").run(feeds), witness(CASES[name].proto, feeds))


def test_the_commands_show_flow_and_unvisited_branches(tmp_path, capsys):
    choice = branches("never", "p = Neg(x)", "q, w, e, t = Unique(x)")
    onnx.save(
        model(f"(float[5] x) => (r) {{ m = ReduceMax(x) never = Greater(m, huge) {choice} }}", huge=1e9),
        tmp_path / "m.onnx",
    )
    assert main(["run", str(tmp_path / "m.onnx"), "--target=cpu", "--save-engine", str(tmp_path / "e")]) == 0
    assert main(["inspect", "model", str(tmp_path / "e")]) == 0
    assert main(["bench", f"--loadEngine={tmp_path / 'e'}", "--duration=0", "--dumpProfile"]) == 0
    printed = capsys.readouterr().out
    assert "the then branch of node 'if2' (If) never ran" in printed and "on the host: Unique" in printed


def test_a_size_from_shapes_cuts_no_fusion():
    assert len(graph_of(CASES["resize"].proto).steps) > 0
    segments = tk.build(CASES["resize"].proto, "cpu").program.plan.segments
    assert all(len(segment.steps) == 1 for segment in segments[:-1])


def test_squeeze_with_no_axes_follows_the_sizes_that_come():
    proto = model("(float[N,1,M] x) => (y) { s = Squeeze(x) y = Neg(s) }")
    check(proto, "cpu", *({"x": X[:n, None, :m]} for n, m in ((3, 4), (1, 4), (3, 1), (1, 1))))


@pytest.mark.parametrize("step", [2**38, -(2**38)])
def test_a_range_whose_ends_come_from_data_and_lie_far_apart(step):
    engine = tk.build(
        model("(int64 start, int64 limit) => (y) { y = Range(start, limit, step) }", step=step), "cpu"
    )
    for start, limit in ((5, 2**40 + 6), (2**40, -3), (7, 7)):
        found = engine.run({"start": np.array(start), "limit": np.array(limit)})["y"]
        assert found.tolist() == list(range(start, limit, step))
