"""A build from start to end: calibrate, choose each layer's precision, compile, and hold the error budget."""

from __future__ import annotations

import copy
import functools
import itertools
import json
import logging
import math
import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cached_property

from tensorkiln.accuracy.calibration import Calibrator
from tensorkiln.accuracy.judges import MetricJudge, Outcome, Reservoir, Sample, VerdictJudge
from tensorkiln.accuracy.search import Search, Strategy
from tensorkiln.accuracy.sensitivity import Levels, layer_errors
from tensorkiln.accuracy.truth import truths_from
from tensorkiln.config import EIGHT_BITS, BuildConfig
from tensorkiln.data.generate import generate, typical_sizes
from tensorkiln.data.samples import Data, Feeds, batches
from tensorkiln.errors import Error
from tensorkiln.ir import primitives as p
from tensorkiln.ir.graph import Graph, nodes_of
from tensorkiln.ir.outline import Constant
from tensorkiln.ir.types import I32, PRECISIONS, Array
from tensorkiln.passes.forms import Rounded
from tensorkiln.passes.precision import Choice
from tensorkiln.precision import tensorrt_cache
from tensorkiln.precision.layers import Layer, find_layers, multiply_adds
from tensorkiln.precision.options import Chooser, pinned_nodes
from tensorkiln.precision_plan import Calibration, PrecisionPlan, Seen, Setting
from tensorkiln.runtime.blueprint import Blueprint, WeightSpec, checksum
from tensorkiln.runtime.engine import Engine
from tensorkiln.targets.base import Target
from tensorkiln.tuning.code import Progress
from tensorkiln.tuning.contest import Tuner
from tensorkiln.variants import Variants

#: How many inputs are generated when there are none; and how many are kept, for the verdict and for a metric.
INVENTED_SAMPLES, _KEPT_SAMPLES, _KEPT_FOR_A_METRIC = 9, 24, 300


def _silently(phase: str, done: int, total: int) -> None:
    pass


def _spec(constant: Constant, stored: Collection[str]) -> WeightSpec:
    name, dtype, shape, array, structural = constant
    if array is None:
        return WeightSpec(name, dtype, shape, "unused")
    # The kernels leave out a zero point that is zero, so those count as compiled.
    if name in stored and not structural and (len(shape) > 1 or dtype.itemsize > 1):
        return WeightSpec(name, dtype, shape, "stored")
    return WeightSpec(name, dtype, shape, "structural" if structural else "compiled", checksum(array))


class Build:
    """With `may_invent`, generated inputs stand in where 8-bit layers, or a `strategy`, need data and have none.
    Those are the `stand_ins`, if any are given.

    `tactics` are those of an earlier plan, which its kernels get again.
    """

    def __init__(
        self,
        graph: Graph,
        target: Target,
        config: BuildConfig,
        data: Data | None = None,
        progress: Progress | None = None,
        may_invent: bool = False,
        strategy: Strategy | None = None,
        tactics: Mapping[str, str] | None = None,
        stand_ins: Iterable[Feeds] | None = None,
    ) -> None:
        self.graph, self.config, self._progress = graph, config, progress or _silently
        self.taps = graph.outline.select(config.taps, graph.inputs)
        measures_time = "auto" in config.permitted and target.device is not None
        self._strategy = strategy or Strategy(config.metric, measures_time=measures_time)
        self._tuner, self._pins = Tuner(target, self._progress, tactics, config.tuning), self._read_pins()
        self.permitted = config.usable_types(target.name, target.abilities, data is not None or may_invent)
        self.variants = variants = Variants(graph, self._tuner, self._pins, config.refittable)

        self.calibration = config.plan.calibration if config.plan else None
        self._samples = Reservoir(_KEPT_FOR_A_METRIC if self._strategy.metric else _KEPT_SAMPLES)
        cache, is_cached = config.calibration_cache, self._read_cache(data is not None)
        self._find_ranges(data, may_invent, strategy is not None, stand_ins)
        self._impose_ranges()
        is_checked = bool(self._samples.samples) and not graph.draws_random_numbers
        chooser = Chooser(
            target.abilities,
            self.permitted,
            self._pins,
            self.calibration,
            variants.ranges,
            is_checked,
            config.refittable,
        )
        variants.options = chooser.options(variants.layers)
        if config.obeys:
            chooser.check_pins(variants.layers, variants.options)

        self._tried: tuple[Levels, Engine] | None = None
        self.levels: Levels = (0,) * len(variants.layers)
        self.outcome: Outcome | None = None
        self.search = self._new_search() if is_checked else None
        if self.search:
            self.levels, self.outcome = self.search.run()
            variants.forget_simulator()
            if self.outcome.strain > 1 and strategy is None:
                message = "the error budget of %g does not hold with the precisions that were set: the error is %.2g"
                logging.getLogger("tensorkiln").warning(message, self.max_error, self.outcome.error)
        self.plan = self.plan_for(self.levels, self.outcome)
        if cache and not is_cached and self.calibration and not self.calibration.invented:
            tensorrt_cache.write(cache, self.plan, graph.outline.reads)

    def _read_pins(self) -> dict[str, Setting]:
        planned = self.config.plan.layers if self.config.plan else {}
        pins = [
            (key, replace(setting, why=setting.why or "set by the plan")) for key, setting in planned.items()
        ]
        pins += [(pattern, Setting(name, f"set for '{pattern}'")) for pattern, name in self.config.pins]
        products = {node for value in self.graph.values for node in nodes_of(value)} if pins else set()
        return pinned_nodes(
            pins, dict.fromkeys(node.name for node in self.graph.outline.nodes), products, self.config.obeys
        )

    @property
    def _wanted(self) -> frozenset[str]:
        return self.permitted.union(setting.precision for setting in self._pins.values()) - {"fp32"}

    @property
    def max_error(self) -> float | None:
        """The verdict's limit; None in the model's own types."""
        return self.config.budget(self._wanted)

    # Ranges

    def _read_cache(self, has_data: bool) -> bool:
        """With no data to find them again, the choices of the build that wrote it hold."""
        path, outline = self.config.calibration_cache, self.graph.outline
        if path is None or not os.path.exists(path):
            return False
        cached = tensorrt_cache.read(path, self.variants.layers, outline.reads, outline.fingerprint)
        self.calibration = cached.calibration
        if not has_data and self.permitted.intersection(cached.permitted, EIGHT_BITS):
            usable = self.permitted | {"fp32"}
            chosen = {
                k: s if s.precision in usable else Setting("fp32", s.why) for k, s in cached.layers.items()
            }
            self._pins = {k: s for k, s in chosen.items() if s.scheme or "budget" in s.why} | self._pins
        return True

    def _impose_ranges(self) -> None:
        reads, ranges = self.graph.outline.reads, dict(self.config.ranges)
        keys = (key for layer in self.variants.layers for key in layer.keys)
        if given := {key: Seen(ranges[reads[key]]) for key in keys if reads.get(key) in ranges}:
            known = self.calibration or Calibration(self.graph.outline.fingerprint, "given ranges", 0, {})
            self.calibration = replace(known, layers={**known.layers, **given})

    def _needs_a_range(self, layer: Layer) -> bool:
        pinned = [self._pins[key].precision for key in layer.keys if key in self._pins]
        return layer.has_weights and all(name in EIGHT_BITS for name in pinned)

    def _find_ranges(
        self, data: Data | None, may_invent: bool, is_a_search: bool, stand_ins: Iterable[Feeds] | None
    ) -> None:
        graph, signature = self.graph, self.graph.signature
        if self.calibration and self.calibration.model not in ("", graph.outline.fingerprint):
            raise Error(
                "the calibration was made for another model: the weights differ\n"
                "Calibrate this one with sample data, and without the old plan or cache."
            )
        if self.calibration and self.calibration.invented and not may_invent:
            raise Error("the plan was calibrated on generated inputs\nCalibrate on real ones instead.")
        has_ranges = self.calibration or graph.outline.is_quantised or self._wanted.isdisjoint(EIGHT_BITS)
        has_ranges = has_ranges or not dict(self.config.ranges).keys().isdisjoint(
            graph.outline.reads.values()
        )
        if data is not None:
            if self._wanted:
                self._calibrate(batches(data, signature), False)
        elif is_a_search or (not has_ranges and any(map(self._needs_a_range, self.variants.layers))):
            if not may_invent:
                raise Error(
                    "8-bit layers need the ranges of their inputs, and the model has no Q/DQ nodes\n"
                    "Pass sample inputs (data=, --load-inputs or --data-loader-script), a calibration cache, or a plan."
                )
            usual = (generate(signature, typical_sizes(signature), 100 + n) for n in range(INVENTED_SAMPLES))
            self._calibrate(stand_ins or usual, True)

    def _calibrate(self, stream: Iterable[Feeds], invented: bool) -> None:
        """Also keeps a few samples, with their outputs in FP32. If the ranges are known, it does only that."""
        feeds, journal, compiler = iter(stream), self._strategy.journal, self.variants.scored
        first = next(feeds)  # Bad data fails before anything is compiled.
        if not self.calibration and (earlier := journal.get("calibration")):
            self.calibration = PrecisionPlan.parse(json.loads(earlier)).calibration
        calibrator = Calibrator(compiler, [] if self.calibration else find_layers(compiler.graphs))
        for count, sample in enumerate(itertools.chain([first], feeds)):
            self._progress("calibrating", count, count + 1)
            truth = functools.cache(lambda x=sample: truths_from(self.graph, x, calibrator.run(x)))
            if not self.calibration:
                truth()
            self._samples.offer(sample, truth)
        self.variants.timing_feeds = self._samples.samples[0].feeds
        if not self.calibration:
            method, model = self.config.calibration_method, self.graph.outline.fingerprint
            self.calibration = Calibration(
                model, method, self._samples.offered, calibrator.seen(method), invented
            )
            journal.remember(PrecisionPlan(calibration=self.calibration).text, "calibration")

    # The search

    def _new_search(self) -> Search:
        common = self.graph, self._samples.samples, self.max_error or 0.0
        metric = self._strategy.metric
        return Search(
            self.variants,
            self._engine_at,
            MetricJudge(*common, metric) if metric else VerdictJudge(*common),
            self._strategy,
        )

    def choices(self) -> dict[str, Choice]:
        """By key."""
        chosen = zip(self.variants.layers, self.variants.choices(self.levels))
        return {key: choice for layer, choice in chosen for key in layer.keys}

    # The result

    def plan_for(self, levels: Levels, outcome: Outcome | None = None) -> PrecisionPlan:
        work: Counter[str] = Counter()
        settings: dict[str, Setting] = {}
        for layer, choice in zip(self.variants.layers, self.variants.choices(levels)):
            work[choice.form.precision] += multiply_adds(layer.value)
            settings |= dict.fromkeys(layer.keys, Setting(choice.form.precision, choice.why, choice.scheme))
        values = (value for graph in self.variants.main.graphs for value in graph.values if not value.static)
        work["int8"] += sum(
            multiply_adds(v) for v in values if isinstance(v.op, p.Product) and v.dtype == I32
        )
        kept = {name: s for name, s in self._pins.items() if s.precision == "fp32" and name not in settings}
        is_needless = (
            self.calibration and self.calibration.invented and not any(s.scheme for s in settings.values())
        )
        return PrecisionPlan(
            tuple(name for name in PRECISIONS if name in self.permitted),
            settings | kept,
            None if is_needless else self.calibration,
            None if self._strategy.metric else self.max_error,
            float(f"{outcome.error:.3g}") if outcome and math.isfinite(outcome.error) else None,
            {name: round(work[name] / work.total(), 4) for name in PRECISIONS if work[name]},
        )

    def _engine(self, levels: Levels, chosen: PrecisionPlan, taps: Collection[str] = ()) -> Engine:
        program = self.variants.program(levels, taps)
        outline, stored = self.graph.outline, dict(program.weights)
        blueprint = Blueprint(
            model=outline.portable(stored),
            structure=outline.structure,
            weights=tuple(_spec(constant, stored) for constant in outline.weights),
            target=program.plan.target,
            precision=self.config.precision,
            choices=chosen.text().encode(),
            shapes=json.dumps(self.config.profiles),
            taps=tuple(taps),
            refittable=self.config.refittable,
            invented_ranges=bool(chosen.calibration and chosen.calibration.invented),
            io_types=self.config.io_types,
        )
        return Engine(replace(program, blueprint=blueprint))

    def _engine_at(self, levels: Levels) -> Engine:
        if not self._tried or self._tried[0] != levels:
            self._tried = None  # Its memory is freed first.
            if self._tuner.device:
                self._tried = levels, self._engine(levels, self.plan_for(levels))
            else:
                self._tried = levels, Engine(self.variants.stand_in(levels))
        return self._tried[1]

    def tapped(self, names: Collection[str]) -> Engine:
        """The engine, with the same tactics, returning these tensors too."""
        self._tried = None
        return self._engine(self.levels, self.plan, names)

    def forget_engines(self) -> None:
        """Frees their memory. They are made again if they are asked for."""
        self._tried = None
        vars(self).pop("engine", None)

    def effects(self, feeds: Mapping[str, Array]) -> dict[str, float]:
        """By node: the error in the outputs when only that layer is as narrow as it is in the engine."""
        variants, wide = copy.copy(self.variants), Choice(Rounded("fp32"), "")
        chosen = variants.choices(self.levels)
        variants.options = [[wide] if each.form == wide.form else [each, wide] for each in chosen]
        if all(len(each) == 1 for each in variants.options):
            return {}
        truth = truths_from(
            self.graph, feeds, variants.simulated(tuple(len(x) - 1 for x in variants.options))(feeds)
        )
        judge = VerdictJudge(self.graph, [Sample(feeds, truth)], 1.0)
        errors = layer_errors(variants.types, lambda levels: judge.noise(variants.simulated(levels), [0]))
        return {nodes_of(layer.value)[0]: math.sqrt(each[0]) for layer, each in zip(variants.layers, errors)}

    @cached_property
    def engine(self) -> Engine:
        return self.tapped(self.taps)
