"""TopK at each size that takes another method, and suppression where the order of decisions matters."""

import numpy as np
import pytest
from interpreter import interpreted
from support import assert_close, compiled, model, witness

import tensorkiln as tk
from tensorkiln.targets.choice import choose_target

TYPES = {"float": np.float32, "double": np.float64, "int32": np.int32, "uint64": np.uint64}


def awkward(name, shape):
    """Many ties, the ends of the type, and a first row that is all the same."""
    rng, dtype = np.random.default_rng(0), TYPES[name]
    if np.dtype(dtype).kind == "f":
        ends = [np.nan, np.inf, -np.inf, 0.0, -0.0]
        pool = np.array([*ends, *rng.standard_normal(shape[-1] // 3)], dtype)
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        pool = np.array([low, high, *rng.integers(low, high, shape[-1] // 3, dtype)], dtype)
    x = rng.choice(pool, shape)
    x[0] = -np.inf if x.dtype.kind == "f" else low
    return x


def check(run, x, k, largest=1, **more):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    expected = np.argsort(-ranks if largest else ranks, kind="stable")[..., :k]
    found = run({"x": x, **more})
    np.testing.assert_array_equal(found["i"], expected)
    np.testing.assert_array_equal(found["y"], np.take_along_axis(x, expected, -1))


def top_k(name, length, k, largest=1):
    return model(f"({name}[3,{length}] x) => (y, i) {{ y, i = TopK<largest={largest}>(x, k) }}", k=[k])


SIZES = pytest.mark.parametrize(
    ("name", "length", "k", "largest"),
    [
        ("float", 7, 7, 1),
        ("int32", 1001, 8, 1),
        ("double", 200, 30, 0),
        ("float", 1000, 100, 0),
        ("uint64", 5003, 20, 1),
        ("float", 4100, 4100, 1),
        ("int32", 70001, 4200, 0),
    ],
)


@SIZES
def test_top_k(name, length, k, largest):
    check(tk.build(top_k(name, length, k, largest), "cpu").run, awkward(name, (3, length)), k, largest)


@SIZES
@pytest.mark.device
def test_top_k_on_the_device(name, length, k, largest):
    engine = compiled(top_k(name, length, k, largest), choose_target("cuda"))
    check(engine.run, awkward(name, (3, length)), k, largest)


@pytest.mark.parametrize("k", [3, 12])
def test_top_k_of_rows_of_any_length(k):
    engine = tk.build(top_k("float", "N", k), "cpu")
    for length in (k, k + 1, 64 * k - 1, 64 * k + 1, 5000):
        check(engine.run, awkward("float", (3, length)), k)


@pytest.mark.parametrize("build", [lambda proto: tk.build(proto, "cpu"), interpreted], ids=["cpu", "cuda"])
def test_top_k_for_any_k(build):
    engine = build(model("(float[2,N] x, int64[1] count) => (y, i) { y, i = TopK(x, count) }"))
    for length, k in ((5, 0), (5, 1), (130, 129)):
        check(engine.run, awkward("float", (2, length)), k, count=np.int64([k]))


def test_a_box_that_falls_suppresses_no_other():
    text = "(float[1,N,4] b, float[1,1,N] s) => (y) { y = NonMaxSuppression(b, s, most, overlap) }"
    proto = model(text, most=[1000], overlap=np.float32([0.5]))
    # Each box overlaps only its neighbours enough, so every decision waits for the one before.
    left = np.arange(300, dtype=np.float32)
    feeds = {"b": np.stack([0 * left, left, 0 * left + 1, left + 4], 1)[None], "s": -left[None, None]}
    found = tk.build(proto, "cpu").run(feeds)
    assert found["y"][:, 2].tolist() == list(range(0, 300, 2))
    assert_close(found, witness(proto, feeds))
