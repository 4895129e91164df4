"""The GPU's quicker arithmetic for values that are stored in 16 bits: how close it is, and where it is not used."""

import numpy as np
import pytest
import scipy.special
from interpreter import interpreted
from support import model, witness

import tensorkiln as tk
from tensorkiln.ir import expr
from tensorkiln.ir.numeric import NumpySpeller
from tensorkiln.ir.types import F32
from tensorkiln.targets import approximations

builders = pytest.mark.parametrize(
    "build", [interpreted, pytest.param(lambda proto: tk.build(proto, "cuda"), marks=pytest.mark.device)]
)


def halved(nodes, **weights):
    return model(f"(float[n,768] x) => (float16[n,768] y) {{ {nodes} y = Cast<to=10>(z) }}", **weights)


def roundings(found, exact):
    """Of a number of size 1, for those that are smaller."""
    return np.max(np.abs(found - exact) / np.spacing(np.maximum(np.abs(exact), 1).astype(np.float16)))


def normalised(x):
    centred = x - x.mean(1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(1, keepdims=True) + 1e-12)


@builders
@pytest.mark.parametrize("count", [1, 2])
def test_a_norm_in_one_round_survives_offsets_outliers_and_constant_rows(build, count):
    x = np.random.default_rng(0).standard_normal((5, 768)).astype(np.float32)
    x[1] += 1e4
    x[2, 0], x[3, 1], x[4] = 1e4, -1e4, 0.1
    names = [("x", "z")] if count == 1 else [("x", "a"), ("a", "z")]
    nodes = " ".join(f"{y} = LayerNormalization<epsilon=1e-12>({x}, ones)" for x, y in names)
    found = build(halved(nodes, ones=np.ones(768, np.float32))).run({"x": x})["y"]
    assert roundings(found[:4], normalised(x[:4].astype(np.float64))) <= 0.75
    assert not found[4].any()


@builders
def test_a_quotient_that_is_rounded_down_stays_exact(build):
    proto = halved("q = Div(x, divisor) z = Floor(q)", divisor=41.0)
    feeds = {"x": 41 * np.arange(768, dtype=np.float32)[None]}
    np.testing.assert_array_equal(build(proto).run(feeds)["y"], witness(proto, feeds)["y"])


def test_rough_gelu(monkeypatch):
    x = np.concatenate([np.linspace(-12, 12, 10**5), [1e30, -1e30]]).astype(np.float32)
    monkeypatch.setitem(NumpySpeller.table, "exp2", lambda speller, node, power: np.exp2(power))
    given = expr.arg(0, F32)
    found = NumpySpeller({given: x})(approximations.rough_gelu(given))
    assert np.max(np.abs(found - x * scipy.special.ndtr(x.astype(np.float64))) / np.abs(x)) <= 1e-5
    assert not found[x < -6].astype(np.float16).any()
