"""FP16, as explicit casts.

Only the operands of products, convolutions and attention are narrowed. They accumulate in FP32, and every
map, sum, norm and softmax stays in FP32. A tensor that has been narrowed for one of them must fit the range
anyway, so its other users read the narrow copy too, and it is stored once. A tensor that only sums and
norms read, like the residual stream of a pre-norm transformer, is never narrowed.
"""

from collections.abc import Collection

from tensorkiln.ir import primitives as p
from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.types import F32, DType
from tensorkiln.passes.rewriter import Rewriter
from tensorkiln.passes.simplify import RULES


def _only_moves(value: Value) -> bool:
    """Whether rounding the inputs is the same as rounding the result."""
    is_max_pool = isinstance(value.op, p.Pool) and value.op.kind == "max"
    return is_max_pool or isinstance(value.op, p.View | p.Concat) or getattr(value.op, "value", None) == 0


def _is_narrow_already(value: Value, dtype: DType) -> bool:
    while _only_moves(value) and len(value.inputs) == 1:
        value = value.inputs[0]
    return value.fn == "cast" and value.inputs[0].dtype == dtype


class _Narrower(Rewriter):
    def __init__(self, graph: Graph, dtype: DType, anchors: Collection[Value]) -> None:
        super().__init__(RULES)
        self._dtype, self._anchors = dtype, anchors
        self._wanted = {x for anchor in anchors for x in anchor.inputs[:3]}
        # The copy serves every user only if all of the tensor is narrowed, and not just a slice of it.
        whole = set(self._wanted)
        self._passed_on: set[Value] = set()
        for value in reversed(graph.values):
            if value in self._wanted and _only_moves(value) and value.inputs:
                self._passed_on.add(value)
                self._wanted.update(value.inputs)
                if value in whole and not isinstance(value.op, p.Slice | p.Pool):
                    whole.update(value.inputs)
        self._whole = {x for x in whole.difference(graph.roots) if x.inputs and not x.static}
        self._narrow: dict[Value, Value] = {}

    def rebuild(self, old: Value, inputs: list[Value]) -> Value:
        operands = old.inputs[:3] if old in self._anchors else ()
        value = self.like(old, *(self._narrow[x] for x in operands), *inputs[len(operands) :])
        if old in self._passed_on:
            self._narrow[old] = self.like(old, *(self._narrow[x] for x in old.inputs), dtype=self._dtype)
        elif old in self._wanted:
            self._narrow[old] = value.cast(self._dtype)
        return self._narrow[old].cast(F32) if old in self._whole else value


def narrow(graph: Graph, dtype: DType, may_round: bool) -> Graph:
    """Unless it `may_round`, only products whose operands the model has in that type already are narrowed."""
    anchors = {
        value
        for value in graph.values
        if isinstance(value.op, p.MatMul | p.Conv | p.Attention) and value.dtype == F32 and not value.static
        if may_round or all(_is_narrow_already(x, dtype) for x in value.inputs[:3])
    }
    return _Narrower(graph, dtype, anchors).run(graph) if anchors else graph
