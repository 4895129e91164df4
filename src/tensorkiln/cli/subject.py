"""What a command looks into: a model or a saved engine, and the inputs to try it on."""

from __future__ import annotations

from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln.cli import building, output
from tensorkiln.config import BuildConfig
from tensorkiln.data import polygraphy
from tensorkiln.data.samples import Feeds, labelled
from tensorkiln.errors import Error
from tensorkiln.ir.signature import Signature, check_names
from tensorkiln.rebuilding import build_again
from tensorkiln.runtime.engine import Engine
from tensorkiln.runtime.file import is_engine

if TYPE_CHECKING:
    from tensorkiln.accuracy.search import Strategy
    from tensorkiln.building import Build
    from tensorkiln.frontend.source import Model
    from tensorkiln.ir.graph import Graph
    from tensorkiln.targets.base import Target

#: With any of these, generated inputs are Polygraphy's, since files or tolerances are shared with it.
_SHARED = ("load_outputs", "save_outputs", "save_inputs", "seed", "val_range", "iterations", "atol", "rtol")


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
    """Each part is made when it is first needed. A saved engine has its model inside."""

    def __init__(self, args: Namespace) -> None:
        self.args, self._data = args, building.data_from(args)
        self.saved = building.load_engine(args.model, args) if is_engine(args.model) else None
        self.strategy: Strategy | None = None
        self.are_polygraphys = not self._data and any(
            getattr(args, name, None) not in (None, []) for name in _SHARED
        )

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

        return self._rebuilt[0] if self.saved else read_model(self.args.model)

    @cached_property
    def config(self) -> BuildConfig:
        if self.saved:
            return self.build.config
        seen = (
            _shapes_of(feeds for _, feeds in labelled(self._data, self.model.input_names))
            if self._data
            else {}
        )
        return building.config_from(self.args, [seen | asked for asked in building.asked_shapes(self.args)])

    @cached_property
    def graph(self) -> Graph:
        from tensorkiln.frontend.importer import import_model

        return (
            self.build.graph
            if self.saved
            else import_model(self.model, self.config.profiles, self.config.refittable)
        )

    @property
    def signature(self) -> Signature:
        return self.saved.program.plan.signature if self.saved else self.graph.signature

    @cached_property
    def target(self) -> Target:
        from tensorkiln.targets.choice import choose_target

        return choose_target(self.args.target, fall_back=not getattr(self.args, "engine", False))

    @cached_property
    def build(self) -> Build:
        if self.saved:
            self._rebuilt[1].config = replace(self._rebuilt[1].config, max_error=self.args.max_error)
            return self._rebuilt[1]
        target = self.target
        if self._data and not sum(1 for _ in self.given()):
            raise Error("the sample data holds no samples")
        return building.build(self.graph, target, self.config, self.args, True, self.strategy)

    @property
    def engine(self) -> Engine:
        return self.saved or self.build.engine

    def given(self) -> Iterator[Feeds]:
        """The inputs that the flags ask for, if any. They are read anew each time, so never all in memory."""
        signature, args = self.signature, self.args
        names = [spec.name for spec in signature.inputs]
        samples: Iterable[tuple[str, Any]] = labelled(self._data, names)
        if self.are_polygraphys:
            check_names(dict(args.val_range).keys() - {""}, names)
            made = polygraphy.generated_inputs(
                signature, dict(args.shapes), dict(args.val_range), self._seed, args.iterations or 1
            )
            samples = (("a generated input", feeds) for feeds in made)
        for label, feeds in samples:
            try:
                arrays = signature.arrays(feeds)
                signature.bind([array.shape for array in arrays])
            except Error as error:
                raise Error(f"{label}: {error}") from error
            yield dict(zip(names, arrays))

    def inputs(self) -> Iterator[Mapping[str, Any]]:
        """Those that were asked for, or else ones that test the model."""
        from tensorkiln.accuracy.verdict import generated_samples

        if self._data or self.are_polygraphys:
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
