"""What a model takes and returns, and the checks that stand between a caller's arrays and its kernels."""

from __future__ import annotations

import difflib
import itertools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tensorkiln.errors import Error
from tensorkiln.ir import dims
from tensorkiln.ir.dims import Dim, Shape, Sizes, Symbol
from tensorkiln.ir.types import Array, DType

#: What an index check computes when every index is in range.
NO_BAD_INDEX = -(2**63)

_COMMON_SIZES = (
    *range(1, 17),
    24,
    28,
    32,
    48,
    64,
    96,
    112,
    128,
    224,
    256,
    299,
    320,
    384,
    416,
    512,
    640,
    1024,
)


def _distance(size: int, preferred: int) -> float:
    # A size of 1 tests next to nothing, so it is the last resort.
    return abs(math.log((size + 1) / (preferred + 1))) + 100 * (size < 2 and size != preferred)


@dataclass(frozen=True)
class TensorSpec:
    """For an input whose elements index a table, `table` is the size of that table."""

    name: str
    dtype: DType
    shape: Shape
    table: Dim | None = None

    def __str__(self) -> str:
        return f"'{self.name}' {self.dtype}{dims.show(self.shape)}"


@dataclass(frozen=True)
class Requirement:
    """Sizes that a node accepts only if `slack` is at least zero. `shown` are the sizes to report."""

    slack: Dim
    message: str
    shown: Shape

    def failure(self, sizes: Sizes) -> str:
        return f"{self.message} (here {' and '.join(map(str, dims.resolve_shape(self.shown, sizes)))})"


@dataclass(frozen=True)
class IndexCheck:
    """Indices into an axis of size `extent`. Its value in the graph is a bad index, or NO_BAD_INDEX."""

    where: str
    extent: Dim

    def verify(self, bad: int, sizes: Sizes) -> None:
        if bad != NO_BAD_INDEX:
            extent = dims.resolve(self.extent, sizes)
            raise Error(
                f"index {bad} is out of range in {self.where}, whose axis has size {extent}\n"
                f"Check the inputs that these indices come from: valid ones are {-extent} to {extent - 1}."
            )


def check_names(given: Collection[str], expected: Collection[str]) -> None:
    for name in given:
        if name not in expected:
            close = difflib.get_close_matches(str(name), list(expected), n=1)
            hint = f" Did you mean '{close[0]}'?" if close else ""
            known = ", ".join(f"'{known}'" for known in expected) or "none"
            raise Error(f"the model has no input named '{name}'\nIts inputs are {known}.{hint}")


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    requirements: tuple[Requirement, ...]
    checks: tuple[IndexCheck, ...]

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        atoms = (dims.as_atom(dim) for spec in self.inputs for dim in spec.shape)
        return tuple(dict.fromkeys(atom for atom in atoms if isinstance(atom, Symbol)))

    def _failures(self, sizes: Sizes) -> int:
        return sum(dims.resolve(requirement.slack, sizes) < 0 for requirement in self.requirements)

    def accepts(self, sizes: Sizes) -> bool:
        return not self._failures(sizes)

    def valid_sizes(self, preferred: Sizes) -> dict[str, int] | None:
        """`preferred` if the model accepts it, else other sizes that it does, if a short search finds any."""
        mentioned = {n for requirement in self.requirements for n in requirement.shown if isinstance(n, int)}
        choices = sorted({n for n in (*mentioned, *_COMMON_SIZES) if 0 < n <= max(_COMMON_SIZES)})
        best = dict(preferred)
        for _ in range(len(self.symbols) + 1):
            if self.accepts(best):
                return best
            # Height and width, or the lengths of two inputs, often have to change together.
            pairs = itertools.combinations_with_replacement(self.symbols, 2)
            moves = [
                {s.name: n for s in pair}
                for pair in pairs
                for n in choices
                if all(s.low <= n <= s.high for s in pair)
            ]
            best = min(
                [best, *(best | move for move in moves)],
                key=lambda sizes: (
                    self._failures(sizes),
                    sum(_distance(sizes[n], preferred[n]) for n in sizes),
                ),
            )
        return None

    @cached_property
    def typical_sizes(self) -> dict[str, int]:
        """The sizes to tune for. They are valid unless none could be found."""
        preferred = {symbol.name: symbol.typical for symbol in self.symbols}
        return self.valid_sizes(preferred) or preferred

    def arrays(self, feeds: Mapping[str, object]) -> list[Array]:
        """The caller's inputs in the model's order, contiguous and aligned."""
        if not isinstance(feeds, Mapping):
            raise Error(f"inputs must be a dict of arrays by name, not {type(feeds).__name__}")
        if len(feeds) != len(self.inputs) or any(spec.name not in feeds for spec in self.inputs):
            check_names(feeds, [spec.name for spec in self.inputs])
            missing = ", ".join(str(spec) for spec in self.inputs if spec.name not in feeds)
            raise Error(f"missing input: {missing}\nPass an array for every input of the model.")
        arrays = []
        for spec in self.inputs:
            try:
                array = np.asarray(feeds[spec.name], order="C")
            except (TypeError, ValueError) as error:
                raise Error(f"input '{spec.name}' is not an array: {error}") from error
            if array.dtype != spec.dtype and array.dtype.newbyteorder() != spec.dtype:
                raise Error(
                    f"input '{spec.name}' has type {array.dtype}, but the model takes {spec.dtype}\n"
                    f"Convert it with .astype(numpy.{spec.dtype})."
                )
            usable = array.flags.aligned and array.dtype.isnative
            arrays.append(array if usable else array.astype(spec.dtype))
        return arrays

    def bind(self, shapes: Collection[tuple[int, ...]]) -> dict[str, int]:
        """The value of each symbol for inputs of these shapes."""
        sizes: dict[str, int] = {}
        setters: dict[str, str] = {}
        for spec, shape in zip(self.inputs, shapes, strict=True):
            found = f"input '{spec.name}' has shape {dims.show(shape)}"
            if len(shape) != len(spec.shape) or any(
                isinstance(dim, int) and dim != size for dim, size in zip(spec.shape, shape)
            ):
                raise Error(
                    f"{found}, but {dims.show(spec.shape)} is needed\n"
                    "Reshape the input, or build for its shape if the model allows it."
                )
            for dim, size in zip(spec.shape, shape):
                if not isinstance(symbol := dims.as_atom(dim), Symbol):
                    continue
                if not symbol.low <= size <= symbol.high:
                    raise Error(
                        f"{found}, but the engine was built for {symbol} {symbol.low}..{symbol.high}\n"
                        "Resize the input, or rebuild with shapes that cover it."
                    )
                setters.setdefault(symbol.name, spec.name)
                if sizes.setdefault(symbol.name, size) != size:
                    raise Error(
                        f"{found}, but {symbol} is {sizes[symbol.name]} in '{setters[symbol.name]}'\n"
                        "Dimensions that share a name must have the same size."
                    )
        for requirement in self.requirements:
            if dims.resolve(requirement.slack, sizes) < 0:
                given = ", ".join(f"{name}={size}" for name, size in sizes.items())
                raise Error(f"the model cannot run with {given}\n{requirement.failure(sizes)}")
        return sizes
