"""A layer is a float32 product of the optimised graph, under the names of the ONNX nodes that it stands for."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tensorkiln.ir import dims, sizing
from tensorkiln.ir import primitives as p
from tensorkiln.ir.evaluate import evaluate_values
from tensorkiln.ir.graph import Graph, Value, groups_of, nodes_of
from tensorkiln.ir.types import F16, F32, Array
from tensorkiln.passes.patterns import match


@dataclass(frozen=True)
class WeightSizes:
    """The largest magnitude in each input and in each output channel; and over the output channels, the
    largest sum of magnitudes and the RMS of their lengths."""

    by_input: Array
    by_output: Array
    largest_gain: float
    typical_gain: float


@dataclass(eq=False)
class Layer:
    """`keys` name it in a plan: each node's name, with a number if that node has several products."""

    keys: tuple[str, ...]
    piece: int
    value: Value

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.value.inputs[:3]

    @property
    def has_weights(self) -> bool:
        x, w = self.operands[:2]
        is_matrix = isinstance(self.value.op, p.MatMul) and w.rank == 2
        return (is_matrix or isinstance(self.value.op, p.Conv)) and w.static and w.size != 0 and not x.static

    @property
    def channels(self) -> int:
        """Of its first operand, if it has weights."""
        return dims.resolve(self.operands[0].shape[-1]) if self.has_weights else 0

    @cached_property
    def weights(self) -> WeightSizes:
        sizes, groups = np.abs(evaluate_values([self.operands[1]], {}, {})[0]), groups_of(self.value)
        if groups is None:
            rows, by_input = sizes.T, sizes.max(1)
        else:
            rows, by_input = (
                sizes.reshape(len(sizes), -1),
                sizes.reshape(groups, -1, sizes.shape[-1]).max(1).ravel(),
            )
        with np.errstate(all="ignore"):
            lengths = np.einsum("ij,ij->i", rows, rows)
            return WeightSizes(
                by_input, rows.max(1), float(rows.sum(1).max()), float(np.sqrt(lengths.mean()))
            )

    @property
    def own_precision(self) -> str:
        """The narrowest type that the model itself has all of its operands in."""
        found, seen, stack = set[str](), set(self.operands), list(self.operands)
        while stack:
            x = stack.pop()
            if isinstance(x.op, p.View | p.Concat | p.Pad) and getattr(x.op, "value", 0) == 0:
                stack += set(x.inputs) - seen
                seen.update(x.inputs)
            else:
                found.add(_stored_precision(x))
        return found.pop() if len(found) == 1 else "fp32"


def _stored_precision(x: Value) -> str:
    if x.fn == "cast" and x.inputs[0].dtype == F16:
        return "fp16"
    return "bf16" if match(("bitcast", ("shl", "bits", 16)), x) else "fp32"


def multiply_adds(product: Value) -> int:
    """At the sizes that kernels are tuned for."""
    x, w = product.inputs[:2]
    if isinstance(product.op, p.Attention):
        count = (x.size + product.size) * w.shape[-2]
    else:
        count = product.size * (dims.product(w.shape[1:]) if isinstance(product.op, p.Conv) else x.shape[-1])
    return max(dims.resolve(count, sizing.typical(dims.symbols_in([count]))), 0)


def find_layers(graphs: Sequence[Graph]) -> list[Layer]:
    """A node that several pieces compute, as each profile does, has the same key in all of them."""
    layers: list[Layer] = []
    kinds: dict[str, tuple[int, int]] = {}
    for piece, graph in enumerate(graphs):
        taken: set[str] = set()
        for value in graph.values:
            if not isinstance(value.op, p.Product) or value.dtype != F32 or value.static:
                continue
            layers.append(layer := Layer((), piece, value))
            kind = (layer.channels, len(layer.operands))
            for node in nodes_of(value):
                names = itertools.chain([node], (f"{node}#{number}" for number in itertools.count(2)))
                taken.add(
                    key := next(n for n in names if n not in taken and kinds.setdefault(n, kind) == kind)
                )
                layer.keys += (key,)
    return layers
