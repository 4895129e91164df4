"""The pipeline from an imported graph to a program."""

import copy
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from typing import Self

from tensorkiln.ir.builder import collector_paused
from tensorkiln.ir.evaluate import evaluate_values
from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.partition import Partition
from tensorkiln.ir.primitives import Input, Received, View, Watch, Weight
from tensorkiln.ir.signature import TensorSpec
from tensorkiln.ir.types import DType, is_plain, type_name
from tensorkiln.passes.pipeline import optimise, specialise
from tensorkiln.runtime.plan import Program
from tensorkiln.schedule.fusion import held_as, is_stored_data
from tensorkiln.schedule.kernels import schedule
from tensorkiln.schedule.limits import check_limits
from tensorkiln.targets.linking import Linker, Placed, Tensor
from tensorkiln.tuning.contest import Tuner


class Compiler:
    """`graphs` are the model's straight runs, optimised. `program` compiles those, or variants of them.

    `taps` names the tensors to be returned as well, and `kind_of` keeps products from being merged.
    """

    def __init__(
        self,
        graph: Graph,
        tuner: Tuner,
        kind_of: Callable[[Value], Hashable] = lambda product: None,
        taps: Collection[str] = (),
    ) -> None:
        self.graph, self.tuner, self.partition = graph, tuner, Partition(graph, set(taps))
        self.graphs: list[Graph] = []
        # Narrow types reach the kernels as bits, and are returned as what they were.
        self._types: list[dict[tuple[bool, str], DType]] = []
        for done, piece in enumerate(self.partition.pieces):
            tuner.progress("optimising the graph", done, len(self.partition.pieces))
            with collector_paused():
                plain = piece.as_graph()
                self.graphs.append(optimise(plain, kind_of))
            results = ((False, plain.outputs), (True, plain.taps))
            self._types.append({(kind, n): y.dtype for kind, named in results for n, y in named.items()})

    def using(self, tuner: Tuner) -> Self:
        """The same graphs, for another target."""
        other = copy.copy(self)
        other.tuner = tuner
        return other

    def program(self, graphs: Sequence[Graph], thorough: bool = True) -> Program:
        """Unless it is `thorough`, no tactics are timed."""
        tuner, target, segments = self.tuner, self.tuner.target, []
        held: dict[Value, str] = {}
        for number, (piece, graph) in enumerate(zip(self.partition.pieces, graphs)):
            with collector_paused():
                graph = specialise(graph, target.abilities)
                held |= {value: held_as(tap, graph) for value, tap in zip(piece.taps, graph.taps.values())}
                graph, kernels = schedule(graph)
            if number >= self.partition.first_aside:
                kernels = [replace(kernel, aside=True) for kernel in kernels]
            segments.append((graph, kernels, check_limits(kernels, target.largest_buffer)))
            tuner.enter(kernels, graph.requirements)
        winners = tuner.choose(thorough)

        stored = [v for _, kernels, _ in segments for k in kernels for v in k.values if _is_in_the_file(v)]
        names = (value.op.name if isinstance(value.op, Weight) else "" for value in stored)
        linker = Linker(
            tuner.code, dict(zip(map(_identity, stored), zip(names, evaluate_values(stored, {}, {}))))
        )
        for (graph, kernels, limits), types in zip(segments, self._types):
            placed = [
                Placed(winners[k.stage], list(map(_identity, k.values)), k.origins, k.precision, k.why)
                for k in kernels
            ]
            outputs, taps = (
                [TensorSpec(n, types.get((kind, n), y.dtype), y.shape) for n, y in named.items()]
                for kind, named in ((False, graph.outputs), (True, graph.taps))
            )
            inputs, results = list(graph.inputs.values()), [*graph.roots, *graph.taps.values()]
            linker.add_segment(placed, inputs, results, list(graph.checks), outputs, limits, taps)
        program = linker.program(target.name, self.graph.signature, self.partition.body, tuner.driver)
        return replace(
            program, plan=replace(program.plan, taps=self._taps(held), tactics=tuple(tuner.chosen.items()))
        )

    def _taps(self, held: dict[Value, str]) -> tuple[tuple[str, str], ...]:
        """Each tap's name, in the model's order, with the type that the engine holds it in."""
        handed = {
            value for piece in self.partition.pieces[: self.partition.first_aside] for value in piece.outputs
        }
        found, order = {}, {name: number for number, name in enumerate(self.graph.outline.producers)}
        for name, value in self.partition.tapped.items():
            while isinstance(value.op, View):
                value = value.inputs[0]
            is_handed = value in handed or isinstance(value.op, Input | Received)
            # Kernels know a narrow type only by its bits.
            is_own = is_handed or (held.get(value) and not is_plain(value.dtype))
            found[name] = type_name(value.dtype) if is_own else held.get(value, "")
        return tuple(sorted(found.items(), key=lambda tap: order.get(tap[0], -1)))


def _is_in_the_file(value: Value) -> bool:
    """The model's weights are, under their own names, and so are the small tables that were folded."""
    return is_stored_data(value) and not isinstance(value.op, Input)


def _identity(value: Value) -> Tensor:
    """Segments that use the same weight share it."""
    return value.op if isinstance(value.op, Weight | Watch) and not value.inputs else value
