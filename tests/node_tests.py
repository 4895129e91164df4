"""ONNX's own node tests, from the installed package."""

import functools
import warnings

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from tensorkiln.ir import flow, host

_TRAINING_OR_RANDOM = (
    "test_training_",
    "test_bernoulli",
    "test_adagrad",
    "test_adam",
    "test_momentum",
    "test_nesterov",
)


def _is_numeric(value):
    return value.type.HasField("tensor_type") and value.type.tensor_type.elem_type != onnx.TensorProto.STRING


@functools.cache
def cases():
    """By name, those with numeric or bool tensors, without training and random operators."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        every = collect_testcases(None)
    return {
        case.name: case
        for case in every
        if all(map(_is_numeric, [*case.model.graph.input, *case.model.graph.output]))
        and not case.name.startswith(_TRAINING_OR_RANDOM)
    }


def _array(given):
    return onnx.numpy_helper.to_array(given) if isinstance(given, onnx.TensorProto) else np.asarray(given)


def check(case, run):
    """`run` takes the inputs in order and returns the outputs in order. The tolerances are those of ONNX's runner."""
    for inputs, outputs in case.data_sets:
        found = run(list(map(_array, inputs)))
        assert len(found) == len(outputs)
        for got, want in zip(found, map(_array, outputs)):
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            if want.dtype.kind in "iub":
                np.testing.assert_array_equal(got, want)
            else:
                rtol = max(case.rtol, 2**-6) if want.dtype.name == "bfloat16" else case.rtol
                np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), rtol, case.atol)


def host_operators(engine):
    steps = flow.every_step(engine.program.plan.body.steps)
    return {step.function for step in steps if isinstance(step, flow.Host)} - host.BOOKKEEPING.keys()
