"""Shrinking a model that fails to the fewest nodes that still do."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx
from onnx import helper, numpy_helper

from tensorkiln.ir.types import Array

#: A cut tensor of integers this small stays a constant, as it is probably a shape or a list of axes.
_LARGEST_CONSTANT = 16


@dataclass(frozen=True)
class Reduced:
    """A model, and the inputs that it had as a part of the whole. `size` does not count constants."""

    proto: onnx.ModelProto
    feeds: dict[str, Array]
    size: int


def name_of(node: onnx.NodeProto) -> str:
    return str(node.name or next(iter(node.output), ""))


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """With what its subgraphs take from outside."""
    yield from filter(None, node.input)
    for graph in (g for a in node.attribute for g in (*a.graphs, *[a.g] * a.HasField("g"))):
        own = {
            *(t.name for t in (*graph.input, *graph.initializer)),
            *(y for n in graph.node for y in n.output),
        }
        inner = (*(x for each in graph.node for x in reads(each)), *(t.name for t in graph.output))
        yield from (name for name in inner if name not in own)


def _described(name: str, array: Array) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


class Reduction:
    """`proto` has its nodes in order, and `values` holds what its tensors were on the inputs that failed."""

    def __init__(self, proto: onnx.ModelProto, values: Mapping[str, Array]) -> None:
        self._proto, self._values = proto, values
        self._weights = {tensor.name: tensor for tensor in proto.graph.initializer}
        self._inputs, self._outputs = (
            {t.name for t in each} for each in (proto.graph.input, proto.graph.output)
        )
        self.nodes: list[onnx.NodeProto] = []
        for node in proto.graph.node:
            if node.op_type == "Constant" and node.output and [a.name for a in node.attribute] == ["value"]:
                self._weights[node.output[0]] = node.attribute[0].t
            else:
                self.nodes.append(node)
        self._tried: dict[tuple[int, ...], bool] = {}
        self.largest_passing: tuple[int, ...] = ()

    def part(self, numbers: Sequence[int], has_run: bool = True) -> Reduced | None:
        """None if it would take or give something that is not a tensor, or is not known.

        Unless it `has_run`, its outputs have no values yet, and so no types.
        """
        nodes = [self.nodes[number] for number in numbers]
        made = dict.fromkeys(y for node in nodes for y in node.output if y)
        read = dict.fromkeys(x for node in nodes for x in reads(node))
        needed = [name for name in read if name not in self._weights and name not in made]
        outputs = [
            y for y in made if (y not in read or y in self._outputs) and (y in self._values or not has_run)
        ]
        if not outputs or any(name not in self._values for name in needed):
            return None
        arrays = {name: self._values[name] for name in needed}
        fixed = {
            n for n, x in arrays.items() if x.dtype.kind == "i" and x.size <= _LARGEST_CONSTANT
        } - self._inputs
        feeds = {name: x for name, x in arrays.items() if name not in fixed}
        graph = helper.make_graph(
            nodes,
            self._proto.graph.name or "reduced",
            [_described(*pair) for pair in feeds.items()],
            [_described(y, self._values[y]) if has_run else onnx.ValueInfoProto(name=y) for y in outputs],
            [numpy_helper.from_array(arrays[name], name) for name in arrays if name in fixed],
        )
        for name in filter(self._weights.__contains__, read):
            graph.initializer.append(self._weights[name])
            graph.initializer[-1].name = name
        options = {"opset_imports": self._proto.opset_import, "functions": self._proto.functions}
        return Reduced(
            helper.make_model(graph, ir_version=max(self._proto.ir_version, 4), **options), feeds, len(nodes)
        )

    def run(
        self,
        fails: Callable[[Reduced], bool],
        cut_outputs: bool = True,
        cut_inputs: bool = True,
        linear: bool = False,
    ) -> Reduced | None:
        """From the end, then from the start, then node by node. None if the whole model does not fail."""

        def still_fails(numbers: Sequence[int]) -> bool:
            if (key := tuple(numbers)) not in self._tried:
                self._tried[key] = (part := self.part(key)) is not None and fails(part)
                if part and not self._tried[key]:
                    self.largest_passing = max(self.largest_passing, key, key=len)
            return self._tried[key]

        def fewest(numbers: list[int], cut: Callable[[int], list[int]]) -> list[int]:
            counts = range(1, len(numbers))
            if linear:
                return next((cut(n + 1) for n in counts[::-1] if not still_fails(cut(n))), cut(1))
            return cut(1 + bisect.bisect_left(counts, True, key=lambda count: still_fails(cut(count))))

        whole = list(range(len(self.nodes)))
        if not still_fails(whole):
            return None
        head = fewest(whole, lambda count: whole[:count]) if cut_outputs else whole
        if cut_outputs and still_fails(feeding := self._feeding(head)):
            head = feeding
        kept = fewest(head, lambda count: head[-count:]) if cut_inputs else head
        # A fault that takes several nodes may still leave others between them.
        size = len(kept) // 2 * (cut_inputs and cut_outputs)
        while size:
            for start in range(0, len(kept), size)[::-1]:
                if still_fails(fewer := kept[:start] + kept[start + size :]):
                    kept = fewer
            size //= 2
        return self.part(kept)

    def _feeding(self, numbers: Sequence[int]) -> list[int]:
        """The last of these nodes, with those that it depends on."""
        kept, wanted = [], set(self.nodes[numbers[-1]].output)
        for number in reversed(numbers):
            if not wanted.isdisjoint(self.nodes[number].output):
                kept.append(number)
                wanted.update(reads(self.nodes[number]))
        return kept[::-1]
