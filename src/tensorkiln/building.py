"""A build from start to end: calibrate, choose each layer's precision, compile, and hold the error budget."""

from __future__ import annotations

import itertools
import logging
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from tensorkiln.accuracy import budget
from tensorkiln.accuracy.budget import Levels, Runner
from tensorkiln.accuracy.calibration import Calibrator
from tensorkiln.accuracy.truth import truths_from, with_scores
from tensorkiln.compiler import Compiler
from tensorkiln.config import EIGHT_BITS, BuildConfig
from tensorkiln.data.generate import generate, typical_sizes
from tensorkiln.data.samples import Data, Feeds, batches
from tensorkiln.errors import Error
from tensorkiln.files import PathLike, replacing
from tensorkiln.frontend.source import Model
from tensorkiln.ir import primitives as p
from tensorkiln.ir.graph import Graph, Value, nodes_of
from tensorkiln.ir.partition import Piece
from tensorkiln.ir.types import I32, OWN_TYPE, PRECISIONS
from tensorkiln.passes.precision import Choice, is_switched_on, narrow, switchable
from tensorkiln.precision import tensorrt_cache
from tensorkiln.precision.layers import Layer, find_layers, multiply_adds
from tensorkiln.precision.options import Chooser, pinned_nodes
from tensorkiln.precision.ranges import Ranges
from tensorkiln.precision_plan import Calibration, PrecisionPlan, Setting
from tensorkiln.runtime.engine import Engine
from tensorkiln.targets.base import Target
from tensorkiln.tuning.contest import Progress, Tuner

#: How many inputs are generated when ranges have to be invented.
_INVENTED_SAMPLES = 8
#: Roughly what each 8-bit scheme costs.
_SLOWDOWN = {"": 1.0, "fixed": 1.0, "rows": 1.15, "outliers": 1.35}

_log = logging.getLogger("tensorkiln")


class Build:
    """With `may_invent`, 8-bit layers that have no ranges are calibrated on generated inputs."""

    def __init__(
        self,
        graph: Graph,
        target: Target,
        config: BuildConfig,
        data: Data | None = None,
        progress: Progress = lambda phase, done, total: None,
        may_invent: bool = False,
    ) -> None:
        self.graph, self.target, self.config, self._tuner = graph, target, config, Tuner(target, progress)
        given = config.plan or PrecisionPlan()
        products = {node for value in graph.values for node in nodes_of(value)}
        pins = [(key, replace(s, why=s.why or "set by the plan")) for key, s in given.layers.items()]
        pins += [(pattern, Setting(name, f"set for '{pattern}'")) for pattern, name in config.pins]
        self._pins = pinned_nodes(pins, graph.source.nodes, products)
        self.permitted = config.usable_types(target.name, target.abilities, data is not None)
        self._main = self._compiler(graph)
        self.layers = find_layers(self._main.graphs)
        self._ranges = Ranges(self.layers)

        self.calibration, self._samples = given.calibration, budget.Reservoir()
        cache, wanted = config.calibration_cache, self.permitted | {s.precision for s in self._pins.values()}
        is_cached = cache is not None and os.path.exists(cache)
        if cache and is_cached:
            self._use_cache(
                tensorrt_cache.read(cache, self.layers, graph.source.reads, graph.source.fingerprint), data
            )
        self._check_calibration(may_invent)
        if data is not None and wanted - {"fp32"}:
            self._calibrate(batches(data, graph.signature))
        elif self._lacks_ranges(wanted):
            self._invent(may_invent)
        self._is_checked = bool(self._samples.samples) and not graph.draws_random_numbers
        chooser = Chooser(
            target.abilities, self.permitted, self._pins, self.calibration, self._ranges, self._is_checked
        )
        self.options = chooser.options(self.layers)
        self._engines: dict[Levels, Engine] = {}
        self.levels, error = self._search()
        self.plan = self._plan(error)
        if cache and not is_cached and self.calibration and not self.calibration.invented:
            tensorrt_cache.write(cache, self.plan, graph.source.reads)

    def _compiler(
        self, graph: Graph, taps: Callable[[Piece], Mapping[str, Value]] = lambda piece: {}
    ) -> Compiler:
        def pinned_type(product: Value) -> tuple[str, ...]:
            return tuple(self._pins[node].precision for node in nodes_of(product) if node in self._pins)

        return Compiler(graph, self._tuner, pinned_type, taps)

    # Ranges

    def _use_cache(self, cached: PrecisionPlan, data: Data | None) -> None:
        """With no data to find them again, the choices of the build that wrote it hold."""
        self.calibration = cached.calibration
        if data is None and self.permitted.intersection(cached.permitted, EIGHT_BITS):
            moved = {
                key: s
                for key, s in cached.layers.items()
                if s.precision in (*self.permitted, *PRECISIONS[2:])
            }
            usable = self.permitted | {"fp32"}
            self._pins = {
                k: s if s.precision in usable else replace(s, precision="fp32") for k, s in moved.items()
            } | self._pins

    def _check_calibration(self, may_invent: bool) -> None:
        if self.calibration and self.calibration.model != self.graph.source.fingerprint:
            raise Error(
                "the calibration was made for another model: the weights differ\n"
                "Calibrate this one with sample data, and without the old plan or cache."
            )
        if self.calibration and self.calibration.invented and not may_invent:
            raise Error("the plan was calibrated on generated inputs\nCalibrate on real ones instead.")

    def _lacks_ranges(self, wanted: Iterable[str]) -> bool:
        """A model that quantises itself needs none."""
        if self.calibration or not set(wanted).intersection(EIGHT_BITS) or self.graph.source.is_quantised:
            return False
        return any(layer.has_weights for layer in self.layers)

    def _invent(self, may_invent: bool) -> None:
        if not may_invent:
            raise Error(
                "8-bit layers need the ranges of their inputs, and the model has no Q/DQ nodes\n"
                "Pass sample inputs (data=, --load-inputs or --data-loader-script), a calibration cache, or a plan."
            )
        signature = self.graph.signature
        self._calibrate(
            (generate(signature, typical_sizes(signature), 100 + n) for n in range(_INVENTED_SAMPLES)), True
        )

    def _calibrate(self, stream: Iterable[Feeds], invented: bool = False) -> None:
        """Also keeps a few samples, with their outputs in FP32. If the ranges are known, it does only that."""
        feeds = iter(stream)
        first = next(feeds)  # Bad data fails before anything is compiled.
        scored = with_scores(self.graph)
        self._scored = self._main if scored is self.graph else self._compiler(scored)
        calibrator = Calibrator(self._scored, [] if self.calibration else find_layers(self._scored.graphs))
        count = 0
        for sample in itertools.chain([first], itertools.islice(feeds, 15 if self.calibration else None)):
            self._tuner.progress("calibrating", count, count + 1)
            self._samples.offer(sample, truths_from(self.graph, sample, calibrator.run(sample)))
            count += 1
        method = self.config.calibration_method
        self.calibration = self.calibration or Calibration(
            self.graph.source.fingerprint, method, count, calibrator.seen(method), invented
        )

    # Engines

    def _choices(self, levels: Levels) -> list[Choice]:
        return [options[level] for options, level in zip(self.options, levels)]

    def _narrowed(self, compiler: Compiler, layers: Sequence[Layer], levels: Levels) -> list[Graph]:
        """`layers` are those of this compiler, which are ours under other values."""
        by_piece: list[dict[Value, Choice]] = [{} for _ in compiler.graphs]
        chosen = self._choices(levels)
        if any(choice.form.precision != "fp32" or choice.why != OWN_TYPE for choice in chosen):
            for layer, choice in zip(layers, chosen, strict=True):
                by_piece[layer.piece][layer.value] = choice
        wide = {name for name, setting in self._pins.items() if setting.precision == "fp32"}
        ranges = self._ranges if layers is self.layers else Ranges(layers)
        return [
            narrow(graph, choices, ranges.bounds, wide) for graph, choices in zip(compiler.graphs, by_piece)
        ]

    def _engine(self, levels: Levels) -> Engine:
        if levels not in self._engines:
            self._engines.clear()
            self._engines[levels] = Engine(
                self._main.program(self._narrowed(self._main, self.layers, levels))
            )
        return self._engines[levels]

    def tapped(self, taps: Callable[[Piece], Mapping[str, Value]]) -> Engine:
        """The same engine, with the same tactics, whose segments also return these values."""
        compiler = self._compiler(self.graph, taps)
        return Engine(compiler.program(self._narrowed(compiler, find_layers(compiler.graphs), self.levels)))

    def _simulator(self) -> Callable[[Levels], Runner]:
        numbers = {(layer.piece, layer.keys): number for number, layer in enumerate(self.layers)}
        by_piece: list[dict[Value, tuple[int, Sequence[Choice]]]] = [{} for _ in self._scored.graphs]
        for layer in find_layers(self._scored.graphs):
            if (number := numbers.get((layer.piece, layer.keys))) is not None:
                by_piece[layer.piece][layer.value] = number, self.options[number]
        graphs = [
            switchable(g, options, len(self.layers)) for g, options in zip(self._scored.graphs, by_piece)
        ]
        engine, runs = Engine(self._scored.program(graphs, thorough=False)), itertools.count(1)

        def at(levels: Levels) -> Runner:
            self._tuner.progress("finding sensitive layers", min(next(runs), len(levels)), len(levels))
            switches = np.array(levels, I32)
            engine.context.restrict(lambda step: is_switched_on(step.why, levels))
            return lambda feeds: engine.run_through(
                feeds, lambda number, inputs, sizes: engine.run_segment(number, [*inputs, switches], sizes)
            )

        return at

    def _search(self) -> tuple[Levels, float | None]:
        """The level of each layer, and the error that this gave on the sample data."""
        if not self._is_checked:
            return (0,) * len(self.layers), None
        speeds = self.target.abilities.speeds
        costs = [
            [
                budget.Option(
                    multiply_adds(layer.value) * _SLOWDOWN[choice.scheme] / speeds[choice.form.precision],
                    None if choice.scheme else choice.form.precision,
                )
                for choice in options
            ]
            for layer, options in zip(self.layers, self.options)
        ]
        judge = budget.Judge(self.graph, self._samples.samples, self.max_error or 0.0)
        levels, outcome = budget.hold_budget(
            costs, lambda levels: self._engine(levels).run, self._simulator, judge
        )
        if outcome.strain > 1:
            _log.warning(
                "the error budget of %g does not hold with the precisions that were set: the error is %.2g",
                self.max_error,
                outcome.error,
            )
        return levels, outcome.error

    def export(self, model: Model, path: PathLike) -> int:
        """Writes the model with Q/DQ nodes for the INT8 layers, and says how many nodes those are."""
        from tensorkiln.precision.export import quantised_model

        if self.invented_ranges:
            raise Error("the ranges were found on generated inputs, and are not fit to be written")
        chosen = {
            key: choice
            for layer, choice in zip(self.layers, self._choices(self.levels))
            for key in layer.keys
        }
        proto, count = quantised_model(model, self.graph, chosen)
        if not count:
            raise Error(
                "no Conv, MatMul or Gemm is in INT8, so there is nothing to write\nPermit int8, or raise the budget."
            )
        if proto.ByteSize() >= 2**31:
            raise Error("the quantised model is larger than 2 GB, which one ONNX file cannot hold")
        with replacing(path) as file:
            file.write(proto.SerializeToString())
        return count

    # The record

    @property
    def max_error(self) -> float | None:
        """The verdict's limit; None in the model's own types."""
        return self.config.budget(self.permitted | {setting.precision for setting in self._pins.values()})

    def _plan(self, error: float | None) -> PrecisionPlan:
        work: Counter[str] = Counter()
        settings: dict[str, Setting] = {}
        for layer, choice in zip(self.layers, self._choices(self.levels)):
            work[choice.form.precision] += multiply_adds(layer.value)
            settings |= dict.fromkeys(layer.keys, Setting(choice.form.precision, choice.why, choice.scheme))
        values = (value for graph in self._main.graphs for value in graph.values if not value.static)
        work["int8"] += sum(
            multiply_adds(v) for v in values if isinstance(v.op, p.Product) and v.dtype == I32
        )
        kept = {name: s for name, s in self._pins.items() if s.precision == "fp32" and name not in settings}
        return PrecisionPlan(
            tuple(name for name in PRECISIONS if name in self.permitted),
            settings | kept,
            self.calibration,
            self.max_error,
            None if error is None or not math.isfinite(error) else float(f"{error:.3g}"),
            {name: round(work[name] / work.total(), 4) for name in PRECISIONS if work[name]},
        )

    @property
    def invented_ranges(self) -> bool:
        is_scaled = any(choice.scheme for choice in self._choices(self.levels))
        return is_scaled and self.calibration is not None and self.calibration.invented

    @cached_property
    def engine(self) -> Engine:
        engine = self._engine(self.levels)
        plan = replace(
            engine.program.plan,
            precision=self.config.precision,
            precision_plan=self.plan.text(),
            invented_ranges=self.invented_ranges,
        )
        self._engines.clear()
        return Engine(replace(engine.program, plan=plan))
