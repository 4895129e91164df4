"""The engines of one model for one target: at any level of precision for each layer, and with any taps."""

from __future__ import annotations

import statistics
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tensorkiln.accuracy.judges import Runner
from tensorkiln.accuracy.sensitivity import Levels, Table
from tensorkiln.accuracy.truth import with_scores
from tensorkiln.compiler import Compiler
from tensorkiln.config import Tuning
from tensorkiln.data.generate import generate, typical_sizes
from tensorkiln.ir.dims import Sizes
from tensorkiln.ir.graph import Graph, Value, nodes_of
from tensorkiln.ir.types import I32, OWN_TYPE, Array
from tensorkiln.passes.precision import Choice, narrow, switch_of, switchable
from tensorkiln.precision.layers import Layer, find_layers, multiply_adds
from tensorkiln.precision.ranges import Ranges
from tensorkiln.precision_plan import Setting
from tensorkiln.runtime.engine import Engine
from tensorkiln.runtime.executor import Context
from tensorkiln.runtime.plan import Program, Step
from tensorkiln.targets.choice import choose_target
from tensorkiln.tuning.contest import Tuner

#: Roughly what each 8-bit scheme costs; and of that, what lies outside its products.
_SLOWDOWN = {"": 1.0, "fixed": 1.0, "rows": 1.15, "outliers": 1.35}
_AROUND = {"rows": 1.15, "outliers": 1.15}
_PROFILE_RUNS = 5


class Variants:
    """`options` must be filled, with a list for each of `layers`, before an engine is asked for.

    For hardware that is absent, this machine's CPU runs what has to be run: a form rounds alike on every target.
    """

    def __init__(self, graph: Graph, tuner: Tuner, pins: Mapping[str, Setting], refittable: bool) -> None:
        self._refittable = refittable
        self._graph, self._tuner, self._pins = graph, tuner, dict(pins)
        self.main = self._compiler(graph)
        self.layers = find_layers(self.main.graphs)
        self.ranges = Ranges(self.layers)
        self.options: list[list[Choice]] = []
        self._latest: tuple[Levels, Program] | None = None
        self._simulations = 0

    def _compiler(self, graph: Graph, taps: Collection[str] = ()) -> Compiler:
        def pinned_type(product: Value) -> tuple[str, ...]:
            return tuple(self._pins[node].precision for node in nodes_of(product) if node in self._pins)

        return Compiler(graph, self._tuner, pinned_type, taps)

    @cached_property
    def _local_tuner(self) -> Tuner:
        return Tuner(choose_target("cpu"), self._tuner.progress, tuning=Tuning(0))

    def _runnable(self, compiler: Compiler) -> Compiler:
        return compiler if self._tuner.device else compiler.using(self._local_tuner)

    @cached_property
    def scored(self) -> Compiler:
        """For the graph that also returns the scores behind its decisions."""
        graph = with_scores(self._graph)
        return self._runnable(self.main if graph is self._graph else self._compiler(graph))

    @property
    def types(self) -> list[list[str]]:
        return [[choice.form.precision for choice in each] for each in self.options]

    def choices(self, levels: Levels) -> list[Choice]:
        return [options[level] for options, level in zip(self.options, levels)]

    def program(self, levels: Levels, taps: Collection[str] = ()) -> Program:
        """Taps change neither the fusion nor the tactics."""
        if taps:
            compiler = self._compiler(self._graph, taps)
            layers = find_layers(compiler.graphs[: len(self.main.graphs)])
            return compiler.program(self._narrowed(compiler, layers, levels))
        if not self._latest or self._latest[0] != levels:
            self._latest = levels, self.main.program(self._narrowed(self.main, self.layers, levels))
        return self._latest[1]

    def stand_in(self, levels: Levels) -> Program:
        return self._runnable(self.main).program(self._narrowed(self.main, self.layers, levels))

    def _narrowed(self, compiler: Compiler, layers: Sequence[Layer], levels: Levels) -> list[Graph]:
        """`layers` are those of this compiler, which are ours under other values."""
        by_piece: list[dict[Value, Choice]] = [{} for _ in compiler.graphs]
        chosen = self.choices(levels)
        if any(choice.form.precision != "fp32" or choice.why != OWN_TYPE for choice in chosen):
            for layer, choice in zip(layers, chosen, strict=True):
                by_piece[layer.piece][layer.value] = choice
        wide = {name for name, setting in self._pins.items() if setting.precision == "fp32"}
        wide.difference_update(*(nodes_of(layer.value) for layer in layers))
        ranges = (
            self.ranges
            if layers is self.layers and not self._refittable
            else Ranges(layers, not self._refittable)
        )
        return [
            narrow(graph, choices, ranges.bounds, wide) for graph, choices in zip(compiler.graphs, by_piece)
        ]

    @cached_property
    def _simulator(self) -> Engine:
        numbers = {(layer.piece, layer.keys): number for number, layer in enumerate(self.layers)}
        by_piece: list[dict[Value, tuple[int, Sequence[Choice]]]] = [{} for _ in self.scored.graphs]
        for layer in find_layers(self.scored.graphs):
            if (number := numbers.get((layer.piece, layer.keys))) is not None:
                by_piece[layer.piece][layer.value] = number, self.options[number]
        graphs = [
            switchable(g, options, len(self.layers)) for g, options in zip(self.scored.graphs, by_piece)
        ]
        return Engine(self.scored.program(graphs, thorough=False))

    def simulated(self, levels: Levels) -> Runner:
        engine, switches, self._simulations = self._simulator, np.array(levels, I32), self._simulations + 1
        self._tuner.progress(
            "trying mixes", self._simulations, max(sum(map(len, self.options)), self._simulations)
        )
        engine.context.restrict(
            lambda step: not (switch := switch_of(step.why)) or levels[switch[0]] == switch[1]
        )
        return lambda feeds: engine.run_through(
            feeds,
            lambda context, number, inputs, sizes: context.checked_run(number, [*inputs, switches], sizes),
        )

    def times(self, measured: bool) -> Table:
        """For each option of each layer. Unless they are `measured`, they follow from the arithmetic."""
        speeds = self._tuner.target.abilities.speeds
        if not measured:
            return [
                [multiply_adds(layer.value) * _SLOWDOWN[c.scheme] / speeds[c.form.precision] for c in options]
                for layer, options in zip(self.layers, self.options)
            ]
        times = [[0.0] * len(each) for each in self.options]
        for step, seconds in self._profile():
            if switch := switch_of(step.why):
                times[switch[0]][switch[1]] += seconds * _AROUND.get(
                    self.options[switch[0]][switch[1]].scheme, 1
                )
        return times

    def _profile(self) -> list[tuple[Step, float]]:
        engine, switches, found = self._simulator, np.zeros(len(self.layers), I32), list[tuple[Step, float]]()
        engine.context.restrict(lambda step: True)

        def run_segment(context: Context[Any], number: int, inputs: list[Array], sizes: Sizes) -> list[Array]:
            runs = [context.profile(number, [*inputs, switches], sizes) for _ in range(_PROFILE_RUNS)]
            found.extend(zip(engine.program.plan.segments[number].steps, map(statistics.median, zip(*runs))))
            return context.checked_run(number, [*inputs, switches], sizes)

        engine.run_through(self.timing_feeds, run_segment)
        return found

    @cached_property
    def timing_feeds(self) -> Mapping[str, Array]:
        return generate(self._graph.signature, typical_sizes(self._graph.signature))

    def forget_simulator(self) -> None:
        """It holds the weights once for each type."""
        vars(self).pop("_simulator", None)
