"""What a command looks into: a model or a saved engine."""

from __future__ import annotations

import os
import time
from argparse import Namespace
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from tensorkiln import api
from tensorkiln.cli import building, output, unused
from tensorkiln.cli.inputs import Inputs
from tensorkiln.cli.names import by_name, matches, patterns
from tensorkiln.config import BuildConfig
from tensorkiln.data.samples import Feeds
from tensorkiln.errors import Error
from tensorkiln.ir.signature import Signature
from tensorkiln.ir.types import Array
from tensorkiln.rebuilding import build_again
from tensorkiln.runtime.engine import Engine
from tensorkiln.runtime.file import is_engine

if TYPE_CHECKING:
    from tensorkiln.accuracy.search import Strategy
    from tensorkiln.building import Build
    from tensorkiln.frontend.source import Model
    from tensorkiln.ir.graph import Graph
    from tensorkiln.targets.base import Target


class Subject:
    """Each part is made when it is first needed. A saved engine has its model inside.

    An engine that `is_kept` takes any shapes that the flags leave open, and not only those of the sample data.
    A command that builds nothing can go on with a model that `may_be_unreadable` for our frontend.
    """

    def __init__(self, args: Namespace, is_kept: bool = False, may_be_unreadable: bool = False) -> None:
        self.args, self._is_kept, self._may_be_unreadable = args, is_kept, may_be_unreadable
        self.has_engine = is_engine(args.model) if args.model_type is None else args.model_type == "engine"
        if self.has_engine:
            building.note_nothing_is_built(args, "the engine is built already")
            unused.note(args, "an engine holds its weights", "--external-data-dir")
        elif args.model.endswith(".py"):
            raise Error("a model written as a script handles TensorRT's objects\nExport it to ONNX.")
        else:
            building.check_usage(args)
        self.inputs = Inputs(self)
        self.strategy: Strategy | None = None
        #: Inputs that invented ranges come from, in place of ours.
        self.stand_ins: Iterable[Feeds] | None = None

    @cached_property
    def saved(self) -> api.Engine | None:
        """Commands that only time or check an engine take one with invented ranges too."""
        if not self.has_engine:
            return None
        args = self.args
        engine = api.opened(args.model, args.weights, args.target)
        output.field("target", f"{engine.target}, {engine.precision}")
        output.precision(engine.blueprint)
        if args.save_precision_plan:
            engine.precision_plan.save(args.save_precision_plan)
        return engine

    def require_a_model(self) -> None:
        if self.has_engine:
            raise Error(f"{self.args.model} is an engine, and this command needs the ONNX model")

    def require_the_hardware(self) -> None:
        """A saved engine has said so already, when it was opened."""
        if not self.has_engine and not self.target.device:
            raise Error(
                f"this machine is not a {self.target.name}, and this command has to run the engine\n"
                "Run it on such a machine, or leave out the target. `tensorkiln build` takes any target."
            )

    @cached_property
    def _rebuilt(self) -> tuple[Model, Build]:
        assert self.saved is not None
        program = self.saved.program
        return build_again(
            self.saved.blueprint, dict(program.weights), self.saved.target, program.plan.tactics
        )

    @cached_property
    def model(self) -> Model:
        from tensorkiln.frontend.source import read_model

        if self.args.weights and not self.saved:
            raise Error("weights can be given only to a saved engine\nBuild from the model that has them.")
        return self._rebuilt[0] if self.saved else read_model(self.args.model, self.args.external_data_dir)

    @cached_property
    def input_names(self) -> list[str]:
        return [spec.name for spec in self.saved.inputs] if self.saved else self.model.input_names

    @cached_property
    def output_names(self) -> list[str]:
        return [each.name for each in (self.saved.outputs if self.saved else self.model.proto.graph.output)]

    @cached_property
    def integer_lists(self) -> Mapping[str, object]:
        """The length of each input that is a list of integers."""
        if not self.saved:
            return self.model.integer_lists
        return {s.name: s.shape[0] for s in self.saved.inputs if s.dtype.kind == "i" and len(s.shape) == 1}

    @cached_property
    def config(self) -> BuildConfig:
        if self.saved:
            return self.build.config
        seen, values = {} if self._is_kept else self.inputs.covering_ranges(), self.inputs.asked_values
        asked = building.asked_ranges(self.args, self.input_names, self.inputs.asked_shapes)
        profiles = [seen | {name: x for name, x in each.items() if name not in values} for each in asked]
        return building.config_from(self.args, profiles)

    @cached_property
    def graph(self) -> Graph:
        from tensorkiln.frontend.importer import import_for

        return self.build.graph if self.saved else import_for(self.model, self.config)

    @cached_property
    def is_readable(self) -> bool:
        try:
            return self.graph is not None
        except Error:
            if self._may_be_unreadable:
                return False
            raise

    @cached_property
    def signature(self) -> Signature:
        """That of an unreadable model has only its inputs, which is enough to make some."""
        if self.saved:
            return self.saved.program.plan.signature
        if self.is_readable:
            return self.graph.signature
        from tensorkiln.frontend.importer import import_model

        return import_model(self.model.only_inputs(), self.config.profiles).signature

    def tensors(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """What each tensor is on these inputs, by our evaluator or else by ONNX Runtime."""
        from tensorkiln.accuracy.witness import Witness
        from tensorkiln.ir.reference import Evaluation

        if not self.is_readable:
            return Witness(self.model, self.model.tensor_names).run(feeds) | dict(feeds)
        found = Evaluation(self.graph, feeds, taps=set(self.model.tensor_names))
        return {name: np.array(x) for name, x in (found.taps | found.outputs).items()} | dict(feeds)

    def selected(
        self, wanted: Sequence[str], unwanted: Sequence[str], also: Collection[str] = ()
    ) -> list[str]:
        """The tensors to return beside the model's outputs. Of `also`, those that the model lacks are passed over."""
        outputs = set(self.output_names)
        if not wanted and outputs.issuperset(also):
            return []
        if self.is_readable:
            outline = self.graph.outline
            known = [name for name in also if name in outline.producers]
            names = outline.select([*patterns(wanted), *known], self.graph.inputs)
        else:
            made = self.model.tensor_names
            names = [*by_name(((word, None) for word in patterns(wanted)), made, "tensor")]
            names += [name for name in made if name in also and name not in names]
        return [name for name in names if name not in outputs and not matches(name, unwanted)]

    @cached_property
    def target(self) -> Target:
        from tensorkiln.targets.choice import choose_target

        return choose_target(self.args.target, fall_back="tensorkiln" not in self.args.runners)

    @cached_property
    def build(self) -> Build:
        if self.saved:
            self._rebuilt[1].config = replace(self._rebuilt[1].config, max_error=self.args.max_error)
            return self._rebuilt[1]
        from tensorkiln.building import INVENTED_SAMPLES, Build

        args, target, graph, inputs = self.args, self.target, self.graph, self.inputs
        if not self._is_kept:
            inputs.check_data()
        if inputs.are_polygraphys:
            self.stand_ins = inputs.polygraphys(max(args.iterations or 1, INVENTED_SAMPLES))
        absence = "" if target.device else " (not present: untuned)"
        output.field("target", f"{target.name}, {self.config.precision}{absence}")
        start = time.perf_counter()
        with output.build_progress() as progress:
            build = Build(
                graph,
                target,
                self.config,
                inputs.data or None,
                progress,
                may_invent=not self._is_kept or self.stand_ins is not None,
                strategy=self.strategy,
                stand_ins=self.stand_ins,
            )
            plan = build.engine.program.plan
        output.field("built", f"{len(plan.steps)} steps in {time.perf_counter() - start:.1f} s")
        output.precision(build.engine.blueprint)
        if args.save_precision_plan:
            build.plan.save(args.save_precision_plan)
        if args.calibration_cache and not os.path.exists(args.calibration_cache):
            unused.note(args, "only ranges from real inputs are written", "--calibration-cache")
        if args.save_timing_cache:
            self.config.tuning.timings.add_to(args.save_timing_cache)
        return build

    @property
    def engine(self) -> Engine:
        return self.saved or self.build.engine
