"""The passes over a row that a norm, a softmax or a quantiser makes.

Reductions that do not depend on each other share a pass, and what a later pass needs again is kept on the stack.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from llvmlite import ir

from tensorkiln.ir import dims, expr
from tensorkiln.ir.dims import Axis
from tensorkiln.ir.expr import Expr
from tensorkiln.ir.stage import Loops
from tensorkiln.ir.types import BOOL
from tensorkiln.targets.cpu.emit import V, element_type
from tensorkiln.targets.cpu.spelling import LlvmSpeller

#: The longest row that is kept, and the most rows.
_LONGEST_ROW = 8192
_MOST_ROWS = 6


class Passes:
    def __init__(self, stage: Loops, scope: LlvmSpeller) -> None:
        self.stage, self.scope = stage, scope
        self._kept: dict[Expr, tuple[V, V]] = {}
        self._written: set[Expr] = set()
        self._current: set[Expr] = set()

    def reduce(self) -> None:
        """Leaves the value of every reduction known to the scope."""
        depths: dict[Expr, int] = {}
        passes: dict[int, list[Expr]] = defaultdict(list)
        for node in self.stage.nodes:
            depths[node] = max((depths[arg] for arg in node.args), default=0) + (node.op == "reduce")
            if node.op == "reduce" and node not in self.scope.known:
                passes[depths[node]].append(node)
        order = [passes[depth] for depth in sorted(passes)]
        terms = [[arg for node in nodes for arg in node.args] for nodes in order]
        self._choose_kept([*terms, self.stage.expressions])
        for nodes, roots in zip(order, terms):
            self._current = set(expr.walk(roots, self._written, into_reductions=False)) & self._kept.keys()
            self.scope.known.update(zip(nodes, self.scope.reduce_together(nodes, self.each)))
            self._written |= self._current
        self._current = set()

    def _choose_kept(self, passes: Sequence[Sequence[Expr]]) -> None:
        if not self.scope.vectorise or self.stage.inner != self.scope.vectorise[:1]:
            return
        axis, width = self.scope.vectorise
        if (longest := dims.bounds(axis.extent)[1]) > _LONGEST_ROW:
            return
        computed: set[Expr] = set()
        for roots in passes:
            fresh = list(expr.walk(roots, computed, into_reductions=False))
            for node in (*roots, *(arg for user in fresh if user.op != "reduce" for arg in user.args)):
                if node in computed and node not in self._kept and len(self._kept) < _MOST_ROWS:
                    vector = ir.VectorType(element_type(node.dtype), width)
                    self._kept[node] = self.scope.f.stack(vector, longest // width + 1), vector
            computed.update(n for n in fresh if axis in n.free and not n.indices and n.dtype != BOOL)

    def each(self, axes: Sequence[Axis], unroll: bool = False) -> Iterator[LlvmSpeller]:
        """The scopes of one pass."""
        f = self.scope.f
        for scope in self.scope.each(axes, unroll):
            cells = {
                node: (f.address(row, kind, scope.block), kind) for node, (row, kind) in self._kept.items()
            }
            scope.known |= {node: f.load(*cell) for node, cell in cells.items() if node in self._written}
            for node, (address, kind) in cells.items():
                if node in self._current:
                    f.store(f.splat(scope(node), kind.count), address)
            yield scope
