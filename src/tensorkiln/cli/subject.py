"""What a command looks into: a model or a saved engine, and the inputs to try it on."""

from __future__ import annotations

import time
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln import api
from tensorkiln.cli import building, output
from tensorkiln.cli.timing import chosen_shapes
from tensorkiln.config import BuildConfig
from tensorkiln.data import polygraphy
from tensorkiln.data.generate import generate
from tensorkiln.data.samples import Feeds, labelled
from tensorkiln.errors import Error
from tensorkiln.ir.dims import Symbol
from tensorkiln.ir.signature import Signature, TensorSpec
from tensorkiln.ir.types import Array
from tensorkiln.rebuilding import build_again
from tensorkiln.runtime.engine import Engine
from tensorkiln.runtime.file import is_engine
from tensorkiln.timing_cache import TimingCache

if TYPE_CHECKING:
    from tensorkiln.accuracy.search import Strategy
    from tensorkiln.building import Build
    from tensorkiln.frontend.source import Model
    from tensorkiln.ir.graph import Graph
    from tensorkiln.targets.base import Target

#: With any of these, generated inputs are Polygraphy's, since files are shared with it or its flags shape them.
_SHARED = (
    "load_outputs save_outputs save_inputs seed val_range iterations int_min int_max float_min float_max"
)


def _shapes_of(data: Iterable[Any]) -> dict[str, Sequence[object]]:
    """The range that covers the given inputs, tuned for the first."""
    seen: dict[str, list[tuple[int, ...]]] = defaultdict(list)
    for feeds in data:
        for name, array in feeds.items() if isinstance(feeds, Mapping) else ():
            if isinstance(array, np.ndarray) and all(array.ndim == len(shape) for shape in seen[name][:1]):
                seen[name].append(array.shape)
    return {
        name: (tuple(map(min, zip(*all_))), all_[0], tuple(map(max, zip(*all_))))
        for name, all_ in seen.items()
    }


class Subject:
    """Each part is made when it is first needed. A saved engine has its model inside.

    An engine that `is_kept` takes any shapes that the flags leave open, and not only those of the sample data.
    """

    def __init__(self, args: Namespace, is_kept: bool = False) -> None:
        self.args, self._data, self._is_kept = args, building.data_from(args), is_kept
        self.has_engine = is_engine(args.model) if args.model_type is None else args.model_type == "engine"
        if args.model.endswith(".py") and not self.has_engine:
            raise Error("a model written as a script handles TensorRT's objects\nExport it to ONNX.")
        self.strategy: Strategy | None = None
        #: Inputs that invented ranges come from, in place of ours.
        self.stand_ins: Iterable[Feeds] | None = None
        self.are_polygraphys = not self._data and any(
            getattr(args, name) not in (None, [], ()) for name in _SHARED.split()
        )

    @cached_property
    def saved(self) -> api.Engine | None:
        """Commands that only time or check an engine take one with invented ranges too."""
        if not self.has_engine:
            return None
        building.check_nothing_is_built(args := self.args)
        engine = api.opened(args.model, args.weights, args.target)
        output.field("target", f"{engine.target}, {engine.precision}")
        output.precision(engine.blueprint)
        if args.save_precision_plan:
            engine.precision_plan.save(args.save_precision_plan)
        return engine

    def require_a_model(self) -> None:
        if self.has_engine:
            raise Error(f"{self.args.model} is an engine, and this command needs the ONNX model")

    @property
    def has_data(self) -> bool:
        return bool(self._data)

    @property
    def source(self) -> str:
        """Where the inputs come from."""
        if self.are_polygraphys:
            return f"generated as Polygraphy does, with seed {self._seed}"
        given = ", ".join(filter(None, [*self.args.load_inputs, self.args.data_loader_script]))
        return given or "generated (pass real inputs with --load-inputs)"

    @property
    def _seed(self) -> int:
        return 1 if self.args.seed is None else int(self.args.seed)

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

    def _holds_values(self, name: str, numbers: Sequence[object]) -> bool:
        """For an input that is a list of n integers, n numbers are its values and not its shape."""
        if not self.saved:
            return self.model.integer_lists.get(name) == len(numbers)
        return any((s.name, s.dtype.kind, s.shape) == (name, "i", (len(numbers),)) for s in self.saved.inputs)

    @cached_property
    def _asked(self) -> tuple[dict[str, tuple[int, ...]], dict[str, tuple[int, ...]]]:
        """The shapes, and the values, that the flags give the inputs."""
        given = building.by_name(self.args.shapes, self.input_names)
        usual = building.by_name(next(iter(self.args.opt_shapes), ()), self.input_names)
        values = {name: x for name, x in (usual | given).items() if self._holds_values(name, x)}
        return {name: shape for name, shape in given.items() if name not in values}, values

    @cached_property
    def config(self) -> BuildConfig:
        if self.saved:
            return self.build.config
        names, (shapes, values) = self.input_names, self._asked
        seen = {} if self._is_kept else _shapes_of(feeds for _, feeds in labelled(self._data, names))
        asked = building.asked_ranges(self.args, names, shapes)
        profiles = [seen | {name: x for name, x in each.items() if name not in values} for each in asked]
        return building.config_from(self.args, profiles)

    @cached_property
    def graph(self) -> Graph:
        from tensorkiln.frontend.importer import import_for

        return self.build.graph if self.saved else import_for(self.model, self.config)

    @cached_property
    def is_readable(self) -> bool:
        """If it is not, the signature has only its inputs, which is enough to make some."""
        from tensorkiln.frontend.importer import import_model

        try:
            return self.graph is not None
        except Error:
            self.signature = import_model(self.model.only_inputs(), self.config.profiles).signature
            return False

    def tensors(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """What each tensor is on these inputs, by our evaluator or else by ONNX Runtime."""
        from tensorkiln.accuracy.witness import Witness
        from tensorkiln.ir.reference import Evaluation

        names = [name for node in self.model.proto.graph.node for name in node.output if name]
        if not self.is_readable:
            return Witness(self.model, names).run(feeds) | dict(feeds)
        found = Evaluation(self.graph, feeds, taps=set(names))
        return {name: np.array(x) for name, x in (found.taps | found.outputs).items()} | dict(feeds)

    @cached_property
    def signature(self) -> Signature:
        return self.saved.program.plan.signature if self.saved else self.graph.signature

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

        args, target, graph = self.args, self.target, self.graph
        if self._data and not self._is_kept and not sum(1 for _ in self.given()):
            raise Error("the sample data holds no samples")
        if self.are_polygraphys:
            self.stand_ins = self._polygraphys(max(args.iterations or 1, INVENTED_SAMPLES))
        output.field(
            "target",
            f"{target.name}, {self.config.precision}" + " (not present: untuned)" * (not target.device),
        )
        start, may_invent = time.perf_counter(), not self._is_kept or self.stand_ins is not None
        with output.build_progress() as progress:
            build = Build(
                graph,
                target,
                self.config,
                self._data or None,
                progress,
                may_invent,
                self.strategy,
                None,
                self.stand_ins,
            )
            plan = build.engine.program.plan
        output.field("built", f"{len(plan.steps)} steps in {time.perf_counter() - start:.1f} s")
        output.precision(build.engine.blueprint)
        if args.save_precision_plan:
            build.plan.save(args.save_precision_plan)
        if args.save_timing_cache:
            earlier = TimingCache.load(args.save_timing_cache).contests
            TimingCache(earlier | self.config.tuning.timings.contests).save(args.save_timing_cache)
        return build

    @property
    def engine(self) -> Engine:
        return self.saved or self.build.engine

    def selected(
        self, wanted: Sequence[str], unwanted: Sequence[str], also: Collection[str] = ()
    ) -> list[str]:
        """The tensors to return beside the model's outputs."""
        outputs = {spec.name for spec in self.signature.outputs}
        if not wanted and outputs.issuperset(also):
            return []
        outline = self.graph.outline
        known = [name for name in also if name in outline.producers]
        names = outline.select([*building.patterns(wanted), *known], self.graph.inputs)
        return [name for name in names if name not in outputs and not building.matches(name, unwanted)]

    def shapes(
        self, preferred: Callable[[Symbol], int] = lambda symbol: symbol.typical
    ) -> dict[str, tuple[int, ...]]:
        """Those that the flags ask for. By default, the rest are those that the engine is tuned for."""
        return chosen_shapes(self.signature, self._asked[0], self.args.optimization_profile, preferred)

    def generated(self, shapes: Mapping[str, tuple[int, ...]], seed: int = 0) -> Feeds:
        feeds = generate(self.signature, self.signature.bind(shapes.values()), seed)
        return feeds | {name: np.array(x, feeds[name].dtype) for name, x in self._asked[1].items()}

    def timing_inputs(self) -> Feeds:
        given = next(self.given(), None)
        return self.generated(self.shapes()) if given is None else given

    def _polygraphys(self, count: int) -> Iterator[Feeds]:
        args = self.args
        ranges: dict[str, tuple[float, float]] = building.by_name(
            ((name or "*", x) for name, x in sorted(args.val_range, key=lambda e: bool(e[0]))),
            self.input_names,
        )

        def range_of(spec: TensorSpec) -> tuple[float, float]:
            low, high = (
                (args.int_min, args.int_max) if spec.dtype.kind in "iub" else (args.float_min, args.float_max)
            )
            return ranges.get(spec.name, (low or 0, 1 if high is None else high))

        shapes = self.shapes(lambda symbol: max(symbol.low, 1))
        yield from polygraphy.generated_inputs(
            self.signature, shapes, self._asked[1], range_of, self._seed, count
        )

    def given(self) -> Iterator[Feeds]:
        """The inputs that the flags ask for, if any. They are read anew each time, so never all in memory."""
        signature, names = self.signature, self.input_names
        samples: Iterable[tuple[str, Any]] = labelled(self._data, names)
        if self.are_polygraphys:
            samples = (("a generated input", feeds) for feeds in self._polygraphys(self.args.iterations or 1))
        elif not self._data and (self._asked[1] or self.args.optimization_profile is not None):
            samples = [("a generated input", self.generated(self.shapes()))]
        for label, feeds in samples:
            try:
                arrays = signature.arrays(feeds)
                signature.bind([array.shape for array in arrays])
            except Error as error:
                raise Error(f"{label}: {error}") from error
            yield dict(zip(names, arrays))

    @property
    def is_fed(self) -> bool:
        return self.has_data or next(self.given(), None) is not None

    def inputs(self) -> Iterator[Mapping[str, Any]]:
        """Those that were asked for, or else ones that test the model."""
        from tensorkiln.accuracy.verdict import generated_samples

        if self.is_fed:
            return self.given()
        return (feeds for feeds, _, _ in generated_samples(self.graph))

    @contextmanager
    def blaming_generated_inputs(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            if self._data:
                raise
            advice = "These inputs were generated. Pass ones that the model takes with --load-inputs."
            raise type(error)(f"{error}\n{advice}") from error

    def show_data(self, shapes: Iterable[Mapping[str, Sequence[int]]] = ()) -> None:
        counts = Counter(output.shapes_text(each.items()) for each in shapes)
        lines = (text + f" ({count} samples)" * (count > 1) for text, count in counts.items())
        output.field("data", "\n".join([self.source, *lines]))
