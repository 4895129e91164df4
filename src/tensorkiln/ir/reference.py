"""A whole graph through the evaluator, in its own types or as the float64 oracle."""

from collections.abc import Callable, Container, Mapping, Sequence

from tensorkiln.ir import primitives as p
from tensorkiln.ir.dims import Sizes
from tensorkiln.ir.evaluate import Adjust, evaluate_values
from tensorkiln.ir.flow import Interpreter
from tensorkiln.ir.graph import Graph, Value, ancestry
from tensorkiln.ir.partition import Partition
from tensorkiln.ir.types import F64, Array, DType, is_float


def oracle_types(graph: Graph) -> Callable[[Value], DType]:
    """Float64 for every float, except those that turn only shapes, integers or constants into a decision.

    A model may truncate a logarithm to choose a bucket; the bucket that it means is the one its own type
    gives.
    """
    from_data: set[Value] = set()
    for value in graph.values:
        is_data = isinstance(value.op, p.Input | p.Received | p.Weight) and is_float(value.dtype)
        if is_data or not from_data.isdisjoint(value.inputs):
            from_data.add(value)
    deciders = set(
        ancestry(v for v in graph.values if not is_float(v.dtype) and (v.static or v not in from_data))
    )
    return lambda value: F64 if is_float(value.dtype) and value not in deciders else value.dtype


class Evaluation:
    """`sizes` holds every symbol that was bound on the way, and `taken` the branches that ran."""

    def __init__(
        self,
        graph: Graph,
        feeds: Mapping[str, object],
        *,
        oracle: bool = False,
        adjust: Adjust | None = None,
        taps: Container[str] = (),
    ) -> None:
        self._partition, self._adjust = Partition(graph, taps), adjust
        self.dtype_of = oracle_types(graph) if oracle else lambda value: value.dtype
        arrays = graph.signature.arrays(feeds)
        interpreter = Interpreter(self._run, arrays, graph.signature.bind([array.shape for array in arrays]))
        results = zip(graph.outputs.items(), interpreter.run(self._partition.body))
        self.outputs = {
            name: array.astype(self.dtype_of(value), copy=False) for (name, value), array in results
        }
        self.taps, self.sizes, self.taken = interpreter.taps(), interpreter.sizes, interpreter.taken

    def _run(self, number: int, inputs: list[Array], sizes: Sizes) -> Sequence[Array]:
        piece = self._partition.pieces[number]
        given = dict(zip(piece.inputs, inputs))
        results = evaluate_values([*piece.roots, *piece.taps], given, sizes, self.dtype_of, self._adjust)
        for check in piece.checks:
            check.verify(results.pop(0).item(), sizes)
        return results


def evaluate(graph: Graph, feeds: Mapping[str, object], *, oracle: bool = False) -> dict[str, Array]:
    return Evaluation(graph, feeds, oracle=oracle).outputs
