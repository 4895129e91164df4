"""Which tensor of the runner's model stands for each tensor of the true one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from tensorkiln.blame.observed import Observed
from tensorkiln.ir.outline import Node, Outline
from tensorkiln.ir.types import F64, Array

#: Tensors are told apart by about this many of their elements.
_SKETCH = 512


def _distance(a: Array, b: Array) -> float:
    x, y = (np.nan_to_num(z.flat[:: z.size // _SKETCH | 1].astype(F64)).clip(-1e30, 1e30) for z in (a, b))
    return float(np.linalg.norm(x - y) / (np.linalg.norm(y) or 1.0))


class Pairing:
    """Two exports of one model may share no name. So a tensor is found by its name if the models share most of
    theirs, else by being made from paired tensors in the same way, else by having the same values."""

    def __init__(self, truth: Outline, observed: Observed, ends: Mapping[str, str]) -> None:
        """`ends` pairs the inputs and the outputs."""
        self._truth, self._observed, self._theirs = truth, observed, observed.outline
        self.pairs, self._ends = {a: b for a, b in ends.items() if a not in truth.producers}, ends
        self.taken = set(self.pairs.values())
        same = (self._theirs.producers.get(name) for name in truth.producers)
        agreeing = sum(bool(b and a.op_type == b.op_type) for a, b in zip(truth.producers.values(), same))
        self._shares_names = 2 * agreeing > len(truth.producers)
        self._by_shape: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for name, arrays in observed.tensors.items():
            self._by_shape[arrays[0].shape].append(name)

    def find(self, name: str, expected: Array) -> str | None:
        if name not in self.pairs and (found := self._find(name, expected)) in self._observed.tensors:
            self.pairs[name] = found
            self.taken.add(found)
        return self.pairs.get(name)

    def _find(self, name: str, expected: Array) -> str:
        if self._truth is self._theirs or name in self._ends:
            return self._ends.get(name, name)
        node, namesake = self._truth.producers[name], self._theirs.producers.get(name)
        if self._shares_names and namesake and namesake.op_type == node.op_type:
            return name
        is_lost = any(x and x not in self.pairs and x not in self._truth.constants for x in node.inputs)
        alike = [
            x for x in self._made_alike(node, name) if x not in self.taken and x in self._observed.tensors
        ]
        if found := self._nearest(alike, expected, 0.5 if is_lost else np.inf):
            return found
        if self._shares_names and namesake:
            return self._requantised(name)
        free = [x for x in self._by_shape[expected.shape] if x not in self.taken]
        found = self._nearest(free, expected, 0.1)
        is_equal = found and _distance(self._observed.tensors[found][0], expected) <= 4 * self._observed.unit(
            found
        )
        return found if is_equal else ""

    def _made_alike(self, node: Node, name: str) -> list[str]:
        readers = (
            reader for x in node.inputs if x in self.pairs for reader in self._theirs.consumers[self.pairs[x]]
        )
        position = node.outputs.index(name)
        return [
            y
            for reader in readers
            if reader.op_type == node.op_type
            for y in reader.outputs[position : position + 1]
        ]

    def _nearest(self, names: list[str], expected: Array, limit: float) -> str:
        arrays = ((name, self._observed.tensors[name][0]) for name in names)
        distances = {name: _distance(x, expected) for name, x in arrays if x.shape == expected.shape}
        return min(
            (name for name in distances if distances[name] <= limit), key=distances.__getitem__, default=""
        )

    def _requantised(self, name: str) -> str:
        """A quantiser drops a Relu or a Clip, and leaves its work to the Q/DQ pair that follows."""
        current = name
        for op_type in ("QuantizeLinear", "DequantizeLinear"):
            if not (readers := [x for x in self._theirs.consumers[current] if x.op_type == op_type]):
                return name
            current = readers[0].outputs[0]
        return current
