"""Small models from ONNX's text syntax, and ways to run them."""

import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

from tensorkiln.accuracy.measure import relative_error
from tensorkiln.building import Build
from tensorkiln.config import BuildConfig
from tensorkiln.frontend.importer import import_model
from tensorkiln.frontend.source import read_model
from tensorkiln.surgeon.quirks import mended


def model(text, opset=18, **weights):
    """`text` is "(inputs) => (outputs) { nodes }". A weight is an array, or the shape of a seeded random one."""
    others = "".join(f', "{domain}" : 1' for domain in ("com.microsoft", "acme") if f"{domain}." in text)
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}{others}]> test {text}')
    rng = np.random.default_rng(0)
    for name, given in weights.items():
        if isinstance(given, tuple):
            fan_in = np.prod(given[1:] if len(given) > 2 else given[:-1])
            given = (rng.standard_normal(given) / np.sqrt(fan_in)).astype(np.float32)
        array = np.asarray(given, np.float32 if isinstance(given, float) else None)
        proto.graph.initializer.append(numpy_helper.from_array(array, name))
    for number, node in enumerate(proto.graph.node):
        node.name = node.name or f"{node.op_type.lower()}{number}"
    return proto


def graph_of(proto, shapes=None):
    return import_model(read_model(proto), BuildConfig.parse(None, "fp32", shapes).profiles)


def random_feeds(proto, seed=0, **sizes):
    """Normal floats, integers from 0 to 2, and bools. Dynamic dimensions take their sizes by name."""
    rng, feeds = np.random.default_rng(seed), {}
    for tensor in proto.graph.input:
        kind = tensor.type.tensor_type
        shape = [sizes[dim.dim_param] if dim.dim_param else dim.dim_value for dim in kind.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        values = (
            rng.standard_normal(shape)
            if dtype.kind == "f"
            else rng.integers(0, 3 - (dtype.kind == "b"), shape)
        )
        feeds[tensor.name] = np.asarray(values).astype(dtype)
    return feeds


def witness(proto, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(mended(proto).SerializeToString(), options)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds)))


def compiled(proto, target, precision="fp32", **options):
    """An engine for a target object, such as one that offers only one of its candidates."""
    return Build(graph_of(proto), target, BuildConfig.parse(None, precision, None, **options)).engine


def assert_close(found, expected, tolerance=2e-5):
    """Floats within `tolerance` of their own size plus the output's RMS; anything else exactly."""
    assert list(found) == list(expected)
    for name, want in expected.items():
        got = found[name]
        assert (got.dtype, got.shape) == (want.dtype, want.shape), name
        if want.dtype.kind == "f":
            finite = want[np.isfinite(want)].astype(np.float64)
            rms = np.sqrt(np.mean(finite**2)) if finite.size else 0.0
            limit = max(tolerance, 2 * np.finfo(want.dtype).eps)
            np.testing.assert_allclose(got, want, limit, limit * rms, err_msg=name)
        else:
            np.testing.assert_array_equal(got, want, name)


def error_of(engine, proto, feeds):
    """The worst relative error of any output, against ONNX Runtime."""
    found = engine.run(feeds)
    return max(relative_error(found[name], expected) for name, expected in witness(proto, feeds).items())


def python(code, *args, **environment):
    """What a new process prints."""
    command = [sys.executable, "-c", code, *map(str, args)]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | environment, timeout=120
    )
    assert result.returncode == 0, result.stderr
    return result.stdout
