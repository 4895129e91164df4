"""The vectorised functions, as compiled, against float64."""

import numpy as np
import onnx
import pytest
import scipy.special
from support import model

import tensorkiln as tk
from tensorkiln.runtime import host

# Every 997th float32, of either sign and any size.
EVERYWHERE = np.arange(0, 2**32, 997, dtype=np.uint64).astype(np.uint32).view(np.float32)
X = np.concatenate([EVERYWHERE[np.isfinite(EVERYWHERE)], np.linspace(-110, 110, 2**21, dtype=np.float32)])
SPECIAL = np.array([0, np.inf, -np.inf, np.nan], np.float32)


def compiled(op_type, target="cpu"):
    engine = tk.build(
        model(
            f"(float[N] x) => (y) {{ y = {op_type}(x) }}", opset=onnx.defs.get_schema(op_type).since_version
        ),
        target,
    )
    return lambda x: engine.run({"x": x})["y"]


@pytest.mark.parametrize(
    ("op_type", "exact", "ulps"),
    [
        ("Exp", np.exp, 1.5),
        ("Erf", scipy.special.erf, 2),
        ("Tanh", np.tanh, 2),
        ("Sin", np.sin, 2),
        ("Cos", np.cos, 2),
        ("Atan", np.arctan, 3),
        ("Log", np.log, 1.5),
        ("Log1p", np.log1p, 2.5),
    ],
)
def test_error_in_ulps(op_type, exact, ulps):
    if not onnx.defs.has(op_type):
        pytest.skip(f"this release of ONNX has no {op_type}")
    function = compiled(op_type)
    with np.errstate(all="ignore"):
        special = exact(SPECIAL)
        want = exact(X.astype(np.float64))
        rounded = want.astype(np.float32)
    found, finite = function(X), np.isfinite(rounded)
    assert np.max(np.abs(found[finite] - want[finite]) / np.spacing(np.abs(rounded[finite]))) <= ulps
    np.testing.assert_array_equal(found[~finite], rounded[~finite])
    np.testing.assert_array_equal(function(SPECIAL), special)


@pytest.mark.parametrize("isa", ["avx512", "avx2", "neon"])
def test_gelu(isa):
    if host.missing_features(isa):
        pytest.skip(f"this CPU has no {isa}")
    gelu, x = compiled("Gelu", f"cpu:{isa}"), X[np.abs(X) > 1e-30].astype(np.float64)
    assert np.max(np.abs(gelu(x.astype(np.float32)) - x * scipy.special.ndtr(x)) / np.abs(x)) <= 3e-7
    # Most of a trained model's activations are negative, and there even a small bias would add up.
    usual = np.linspace(-5, 0, 10**5, dtype=np.float32)
    errors = gelu(usual) - usual * scipy.special.ndtr(usual.astype(np.float64))
    assert abs(errors.mean()) < 2e-8 and errors.std() < 7e-8
    np.testing.assert_array_equal(gelu(SPECIAL), [0, np.inf, 0, np.nan])


def test_a_long_sum_does_not_drift():
    x = np.full(2**24, 0.1, np.float32)
    assert compiled("ReduceSum")(x).item() == pytest.approx(2**24 * float(x[0]), rel=1e-6)
