"""ONNX's node tests through its standard backend interface."""

import re
import zlib
from pathlib import Path

import node_tests
import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tensorkiln import onnx_backend

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"
#: The tests that fail are listed, with their reasons, on the page that users read.
FAILING = re.findall(r"^\| `(test_[^`]*)`", PAGE.read_text(), re.MULTILINE)
if tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24):
    FAILING.append("test_maxunpool_export_with_output_shape")  # Its expected output was corrected in 1.24.
PASSING = [
    name
    for name in node_tests.cases()
    if not any(re.match(p.replace("*", ".*") + "$", name) for p in FAILING)
]


def one_for_each_operator():
    """The test with the fewest nodes, and among those an arbitrary but fixed one."""
    chosen = {}
    for name in sorted(
        PASSING, key=lambda n: (len(node_tests.cases()[n].model.graph.node), zlib.crc32(n.encode()))
    ):
        for node in node_tests.cases()[name].model.graph.node:
            chosen.setdefault(node.op_type, name)
    return sorted(set(chosen.values()))


SAMPLE = one_for_each_operator()


def check(name, device):
    case = node_tests.cases()[name]
    prepared = onnx_backend.prepare(case.model, device)
    assert node_tests.host_operators(prepared.engine) <= {"NonMaxSuppression", "Unique", "DFT", "STFT", "Det"}
    node_tests.check(case, prepared.run)


@pytest.mark.parametrize(
    "name", [n if n in SAMPLE else pytest.param(n, marks=pytest.mark.slow) for n in PASSING]
)
def test_cpu(name):
    check(name, "CPU")


@pytest.mark.device
@pytest.mark.parametrize("name", SAMPLE)
def test_cuda(name):
    check(name, "CUDA")


def test_at_least_95_percent_pass():
    assert len(PASSING) >= 0.95 * len(node_tests.cases())


def test_the_rest_of_the_interface():
    node, x = onnx.helper.make_node("Neg", ["x"], ["y"]), np.float32([1, -2])
    outputs = onnx_backend.run_node(node, [x])
    assert outputs[0].tolist() == outputs["y"].tolist() == [-1, 2]
    assert onnx_backend.supports_device("CPU") and not onnx_backend.supports_device("TPU")
    with pytest.raises(tk.Error, match="takes 2 inputs"):
        onnx_backend.run_model(node_tests.cases()["test_add"].model, [x])
