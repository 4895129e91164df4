"""FP16, as explicit casts.

Only the operands of products, convolutions and attention are narrowed. They accumulate in FP32, and every
map, sum, norm and softmax stays in FP32. A tensor that has been narrowed for one of them must fit the range
anyway, so its other users read the narrow copy too, and it is stored once. A tensor that only sums and
norms read, like the residual stream of a pre-norm transformer, is never narrowed.
"""

from tensorkiln.ir import primitives as p
from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.types import F32, DType
from tensorkiln.passes.rewriter import Rewriter
from tensorkiln.passes.simplify import RULES


def _narrowed_operands(value: Value) -> tuple[Value, ...]:
    takes_narrow = isinstance(value.op, p.MatMul | p.Conv | p.Attention)
    return value.inputs[:3] if takes_narrow and value.dtype == F32 and not value.static else ()


def _only_moves(value: Value) -> bool:
    """Whether rounding the inputs is the same as rounding the result."""
    is_max_pool = isinstance(value.op, p.Pool) and value.op.kind == "max"
    return is_max_pool or isinstance(value.op, p.View | p.Concat) or getattr(value.op, "value", None) == 0


class _Narrower(Rewriter):
    def __init__(self, graph: Graph, dtype: DType) -> None:
        super().__init__(RULES)
        self._dtype = dtype
        self._wanted = {x for value in graph.values for x in _narrowed_operands(value)}
        self._passed_on: set[Value] = set()
        roots = set(graph.roots)
        for value in reversed(graph.values):
            if value in self._wanted and _only_moves(value) and value.inputs:
                self._passed_on.add(value)
                self._wanted.update(value.inputs)
        # The copy serves every user only if all of the tensor is narrowed, and not just a slice of it.
        self._whole = {x for value in graph.values for x in _narrowed_operands(value)}
        for value in reversed(graph.values):
            if (
                value in self._whole
                and value in self._passed_on
                and not isinstance(value.op, p.Slice | p.Pool)
            ):
                self._whole.update(value.inputs)
        self._whole = {x for x in self._whole - roots if x.inputs and not x.static}
        self._narrow: dict[Value, Value] = {}

    def rebuild(self, old: Value, inputs: list[Value]) -> Value:
        operands = _narrowed_operands(old)
        value = self.like(old, *(self._narrow[x] for x in operands), *inputs[len(operands) :])
        if old in self._passed_on:
            self._narrow[old] = self.like(old, *(self._narrow[x] for x in old.inputs), dtype=self._dtype)
        elif old in self._wanted:
            self._narrow[old] = value.cast(self._dtype)
        return self._narrow[old].cast(F32) if old in self._whole else value


def narrow(graph: Graph, dtype: DType) -> Graph:
    return _Narrower(graph, dtype).run(graph)
