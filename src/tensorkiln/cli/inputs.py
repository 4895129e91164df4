"""The inputs that a command runs: from files, as Polygraphy generates them, or ones that test the model."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln.cli import building, output, unused
from tensorkiln.cli.names import by_name
from tensorkiln.data import polygraphy
from tensorkiln.data.generate import generate
from tensorkiln.data.samples import Feeds, labelled
from tensorkiln.errors import Error
from tensorkiln.ir import dims, sizing
from tensorkiln.ir.dims import Symbol
from tensorkiln.ir.signature import Signature, TensorSpec

if TYPE_CHECKING:
    from tensorkiln.cli.subject import Subject

Numbers = dict[str, tuple[int, ...]]

_GENERATING = "--seed --val-range --iterations --int-min --int-max --float-min --float-max"
#: These shape Polygraphy's inputs, or share files with it, so with any of them inputs are generated as it does.
_POLYGRAPHYS = (
    "seed val_range iterations int_min int_max float_min float_max load_outputs save_outputs save_inputs"
)


def chosen_shapes(
    signature: Signature, asked: Numbers, profile: int | None, preferred: Callable[[Symbol], int]
) -> Numbers:
    """For every input. A dimension that `asked` leaves open has its `preferred` size, or a valid one near that."""
    own = Signature(signature.profile(profile or 0), (), () if signature.profiles else signature.requirements)
    wanted = {symbol.name: preferred(symbol) for symbol in own.symbols}
    sizes = sizing.valid_sizes(own.requirements, wanted) or wanted
    for spec in own.inputs:
        atoms = map(dims.as_atom, spec.shape)
        sizes |= {s.name: n for s, n in zip(atoms, asked.get(spec.name, ())) if isinstance(s, Symbol)}
    shapes = {spec.name: asked.get(spec.name, dims.resolve_shape(spec.shape, sizes)) for spec in own.inputs}
    (signature if profile is None else own).bind(shapes.values())
    return shapes


class Inputs:
    """`data` names the user's files and script. With none, inputs are generated."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._args = args = subject.args
        self.data = building.data_from(args)
        if self.data:
            unused.note(args, "the inputs come from sample data", _GENERATING)
        asks = any(getattr(args, name) not in (None, [], ()) for name in _POLYGRAPHYS.split())
        self.are_polygraphys = asks and not self.data
        self._seed: int = 1 if args.seed is None else args.seed

    @property
    def source(self) -> str:
        if self.are_polygraphys:
            return f"generated as Polygraphy does, with seed {self._seed}"
        given = ", ".join(filter(None, [*self._args.load_inputs, self._args.data_loader_script]))
        return given or "generated (pass real inputs with --load-inputs)"

    @cached_property
    def asked_values(self) -> Numbers:
        """For an input that is a list of n integers, n numbers are its values and not its shape."""
        subject, args = self._subject, self._args
        usual = by_name(next(iter(args.opt_shapes), ()), subject.input_names)
        given = usual | by_name(args.shapes, subject.input_names)
        return {name: x for name, x in given.items() if subject.integer_lists.get(name) == len(x)}

    @cached_property
    def asked_shapes(self) -> Numbers:
        given = by_name(self._args.shapes, self._subject.input_names)
        return {name: shape for name, shape in given.items() if name not in self.asked_values}

    def covering_ranges(self) -> dict[str, Sequence[object]]:
        """The shapes that cover the sample data, tuned for its first sample."""
        seen: dict[str, list[tuple[int, ...]]] = defaultdict(list)
        for _, feeds in labelled(self.data, self._subject.input_names):
            for name, x in feeds.items() if isinstance(feeds, Mapping) else ():
                if isinstance(x, np.ndarray) and all(x.ndim == len(shape) for shape in seen[name][:1]):
                    seen[name].append(x.shape)
        return {
            name: (tuple(map(min, zip(*shapes))), shapes[0], tuple(map(max, zip(*shapes))))
            for name, shapes in seen.items()
        }

    def shapes(self, preferred: Callable[[Symbol], int] = lambda symbol: symbol.typical) -> Numbers:
        """Those that the flags ask for. By default, the rest are those that the engine is tuned for."""
        signature, profile = self._subject.signature, self._args.optimization_profile
        return chosen_shapes(signature, self.asked_shapes, profile, preferred)

    def generated(self, shapes: Numbers, seed: int = 0) -> Feeds:
        signature = self._subject.signature
        feeds = generate(signature, signature.bind(shapes.values()), seed)
        return feeds | {name: np.array(x, feeds[name].dtype) for name, x in self.asked_values.items()}

    def polygraphys(self, count: int) -> Iterator[Feeds]:
        args, subject = self._args, self._subject
        # A range with no name comes first, so that any pattern overrides it.
        entries = sorted(args.val_range, key=lambda entry: bool(entry[0]))
        ranges: dict[str, tuple[float, float]] = by_name(
            ((name or "*", bounds) for name, bounds in entries), subject.input_names
        )

        def range_of(spec: TensorSpec) -> tuple[float, float]:
            is_whole = spec.dtype.kind in "iub"
            low, high = (args.int_min, args.int_max) if is_whole else (args.float_min, args.float_max)
            return ranges.get(spec.name, (low or 0, 1 if high is None else high))

        shapes = self.shapes(lambda symbol: max(symbol.low, 1))
        yield from polygraphy.generated_inputs(
            subject.signature, shapes, self.asked_values, range_of, self._seed, count
        )

    def given(self) -> Iterator[Feeds]:
        """Those that the flags ask for, if any. They are read anew each time, so never all in memory."""
        signature, names = self._subject.signature, self._subject.input_names
        samples: Iterable[tuple[str, Any]] = labelled(self.data, names)
        if self.are_polygraphys:
            samples = (("a generated input", x) for x in self.polygraphys(self._args.iterations or 1))
        elif not self.data and (self.asked_values or self._args.optimization_profile is not None):
            samples = [("a generated input", self.generated(self.shapes()))]
        for label, feeds in samples:
            try:
                arrays = signature.arrays(feeds)
                signature.bind([array.shape for array in arrays])
            except Error as error:
                raise Error(f"{label}: {error}") from error
            yield dict(zip(names, arrays))

    def check_data(self) -> None:
        """Reads all of it once, so that a bad sample fails before the work is done."""
        if self.data and not sum(1 for _ in self.given()):
            raise Error("the sample data holds no samples")

    @property
    def are_given(self) -> bool:
        return bool(self.data) or next(self.given(), None) is not None

    def first(self) -> Feeds:
        if (given := next(self.given(), None)) is None:
            self.check_data()
            return self.generated(self.shapes())
        return given

    def to_check(self) -> Iterator[Mapping[str, Any]]:
        """Those that were asked for, or else ones that test the model."""
        from tensorkiln.accuracy.verdict import generated_samples

        if self.are_given:
            return self.given()
        if not self._subject.is_readable:
            return iter([self.first()])
        return (feeds for feeds, _, _ in generated_samples(self._subject.graph))

    @contextmanager
    def blamed_if_generated(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            if self.data:
                raise
            advice = "These inputs were generated. Pass ones that the model takes with --load-inputs."
            raise type(error)(f"{error}\n{advice}") from error

    def show(self, shapes: Iterable[Mapping[str, Sequence[int]]] = ()) -> None:
        counts = Counter(output.shapes_text(each.items()) for each in shapes)
        lines = (text + f" ({count} samples)" * (count > 1) for text, count in counts.items())
        output.field("data", "\n".join([self.source, *lines]))
