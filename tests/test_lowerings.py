"""What whoever writes a lowering relies on."""

import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import model

import tensorkiln as tk
from tensorkiln.frontend import registry, vocabulary
from tensorkiln.ir import numeric, scalar

X = np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)
PLACES = np.array([2, 0])


@pytest.fixture
def lowered(monkeypatch):
    monkeypatch.setattr(registry, "_LOWERINGS", {})

    def run(function):
        tk.custom.lowering("acme.Trial")(function)
        return tk.build(model("(float[2,3,4] x) => (y) { y = acme.Trial(x) }"), "cpu").run({"x": X})["y"]

    return run


@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda g, x, axis: g.reduce("max", x, [axis]), lambda axis: X.max(axis, keepdims=True)),
        (lambda g, x, axis: g.mean(x, [axis]), lambda axis: X.mean(axis, keepdims=True)),
        (lambda g, x, axis: g.scan("sum", x, axis), X.cumsum),
        (lambda g, x, axis: g.scan("max", x, axis), lambda axis: np.maximum.accumulate(X, axis)),
        (lambda g, x, axis: g.concat([x, -x], axis), lambda axis: np.concatenate([X, -X], axis)),
        (lambda g, x, axis: g.take(x, axis, g.literal(PLACES)), lambda axis: X.take(PLACES, axis)),
        (lambda g, x, axis: g.narrow(x, axis, 1, 2), lambda axis: X.take([1, 2], axis)),
        (lambda g, x, axis: g.flip(x, axis), lambda axis: np.flip(X, axis)),
    ],
)
def test_an_axis_may_count_from_the_end(lowered, ours, theirs, axis):
    np.testing.assert_allclose(lowered(lambda g, x: ours(g, x, axis)), theirs(axis), 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda g, x: x.apply("rsqrt"), "there is no scalar function 'rsqrt'"),
        (lambda g, x: x.apply("max"), "'max' cannot take 1 operands: it takes 2"),
        (lambda g, x: (x > 0) * (x < 1), "'mul' takes numbers, not bool"),
        (lambda g, x: g.reduce("mean", x, [1]), "there is no reduction 'mean'"),
    ],
)
def test_a_mistake_names_the_node_and_the_rule(lowered, function, cause):
    with pytest.raises(tk.Error, match=f"node 'trial0' .Trial.: {cause}"):
        lowered(function)


@pytest.mark.parametrize(
    ("kind", "node", "cause"),
    [
        ("int32", "Exp(x)", "'exp' takes floats, not int32"),
        ("int32", "Softmax(x)", "it takes floats, not int32"),
        ("int64", "LayerNormalization(x, x)", "takes floats, not int64"),
        ("float", "Not(x)", "'not' takes integers or bools, not float32"),
        ("float", "Flatten<axis=3>(x)", "axis 3 is out of range for rank 2"),
    ],
)
def test_a_node_that_breaks_its_schema_is_refused(kind, node, cause):
    with pytest.raises(tk.Error, match=cause):
        tk.build(model(f"({kind}[4,4] x) => (y) {{ y = {node} }}"), "cpu")


def test_erf_took_integers_before_opset_13():
    engine = tk.build(model("(int32[4] x) => (y) { y = Erf(x) }", 9), "cpu")
    assert engine.run({"x": np.int32([-9, 0, 1, 9])})["y"].tolist() == [-1, 0, 0, 1]


def test_the_vocabulary_is_what_the_evaluator_knows():
    names = [name for group in vocabulary.GROUPS for name in group.names]
    assert sorted(names) == sorted({*numeric.FUNCTIONS, *scalar.DEFINITIONS})


def test_the_page_of_operators_is_current():
    tool = runpy.run_path(str(Path(__file__).parent.parent / "tools" / "operator_page.py"))
    if f"With onnx {onnx.__version__.rpartition('.')[0]}," not in tool["PAGE"].read_text():
        pytest.skip("the page lists the operators of another release of onnx")
    assert tool["PAGE"].read_text() == tool["page"](), "run python tools/operator_page.py"
