"""What a model takes and returns, and the checks that stand between a caller's arrays and its kernels."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tensorkiln.errors import Error
from tensorkiln.ir import dims, types
from tensorkiln.ir.dims import Dim, Shape, Sizes, Symbol
from tensorkiln.ir.types import Array, DType

#: What an index check computes when every index is in range.
NO_BAD_INDEX = -(2**63)
#: No axis is this long. A check against it is of numbers that must fit int32.
INT32_EXTENT = 2**31


@dataclass(frozen=True)
class TensorSpec:
    """For an input whose elements index a table, `table` is the size of that table.

    An output whose rank depends on a branch is not `ranked`, and its `shape` means nothing.
    """

    name: str
    dtype: DType
    shape: Shape
    table: Dim | None = None
    ranked: bool = True

    def __str__(self) -> str:
        return f"'{self.name}' {self.dtype}{dims.show(self.shape) if self.ranked else '[...]'}"


@dataclass(frozen=True)
class Requirement:
    """Sizes that a node accepts only if `slack` is at least zero. `shown` are the sizes to report."""

    slack: Dim
    message: str
    shown: Shape

    def verify(self, sizes: Sizes) -> None:
        if dims.resolve(self.slack, sizes) < 0:
            given = ", ".join(f"{symbol}={sizes[symbol.name]}" for symbol in dims.symbols_in([self.slack]))
            shown = " and ".join(map(str, dims.resolve_shape(self.shown, sizes)))
            raise Error(
                f"the model cannot run with {given}\n{self.message}" + f" (here {shown})" * bool(shown)
            )


@dataclass(frozen=True)
class IndexCheck:
    """Indices into an axis of size `extent`. Its value in the graph is a bad index, or NO_BAD_INDEX."""

    where: str
    extent: Dim

    def verify(self, bad: int, sizes: Sizes) -> None:
        if bad != NO_BAD_INDEX and self.extent == INT32_EXTENT:
            raise Error(f"{bad} does not fit int32 in {self.where}\nKeep that tensor as int64.")
        if bad != NO_BAD_INDEX:
            extent = dims.resolve(self.extent, sizes)
            raise Error(
                f"index {bad} is out of range in {self.where}, whose axis has size {extent}\n"
                f"Check the inputs that these indices come from: valid ones are {-extent} to {extent - 1}."
            )


def check_names(given: Collection[str], expected: Collection[str], kind: str = "input") -> None:
    for name in given:
        if name not in expected:
            close = difflib.get_close_matches(str(name), list(expected), n=1)
            hint = f" Did you mean '{close[0]}'?" if close else ""
            known = ", ".join(f"'{known}'" for known in expected) or "none"
            kinds = kind.replace(" or ", "s and ") + "s"
            raise Error(f"the model has no {kind} named '{name}'\nIts {kinds} are {known}.{hint}")


def _covers(spec: TensorSpec, shape: tuple[int, ...]) -> bool:
    limits = list(map(dims.bounds, spec.shape))
    return len(shape) == len(limits) and all(low <= size <= high for size, (low, high) in zip(shape, limits))


def _range_text(spec: TensorSpec) -> str:
    limits = map(dims.bounds, spec.shape)
    return (
        f"'{spec.name}' [{', '.join(str(low) if low == high else f'{low}..{high}' for low, high in limits)}]"
    )


@dataclass(frozen=True)
class Signature:
    """With several profiles, `inputs` covers them all, and each of `profiles` has the inputs of one."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    requirements: tuple[Requirement, ...]
    profiles: tuple[tuple[TensorSpec, ...], ...] = ()

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        return dims.symbols_in(dim for spec in self.inputs for dim in spec.shape)

    @property
    def every_profile(self) -> tuple[tuple[TensorSpec, ...], ...]:
        return self.profiles or (self.inputs,)

    def profile(self, number: int) -> tuple[TensorSpec, ...]:
        if not 0 <= number < (count := len(self.every_profile)):
            raise Error(f"there is no profile {number}: the engine has {count}, numbered from 0")
        return self.every_profile[number]

    def arrays(self, feeds: Mapping[str, object], foreign: type | tuple[()] = ()) -> list[Array]:
        """The caller's inputs in the model's order, contiguous and aligned. `foreign` ones are only checked."""
        if not isinstance(feeds, Mapping):
            raise Error(f"inputs must be a dict of arrays by name, not {type(feeds).__name__}")
        if len(feeds) != len(self.inputs) or any(spec.name not in feeds for spec in self.inputs):
            check_names(feeds, [spec.name for spec in self.inputs])
            missing = ", ".join(str(spec) for spec in self.inputs if spec.name not in feeds)
            raise Error(f"missing input: {missing}\nPass an array for every input of the model.")
        arrays = []
        for spec in self.inputs:
            try:
                given: Any = feeds[spec.name]
                array: Any = given if isinstance(given, foreign) else np.asarray(given, order="C")
            except (TypeError, ValueError) as error:
                raise Error(f"input '{spec.name}' is not an array: {error}") from error
            if array.dtype != spec.dtype:
                array = types.from_npy(array, spec.dtype)
                if array.dtype.newbyteorder("=") != spec.dtype:
                    raise Error(
                        f"input '{spec.name}' has type {array.dtype}, but the model takes {spec.dtype}\n"
                        + types.conversion_advice(spec.dtype)
                    )
            usable = isinstance(given, foreign) or (array.flags.aligned and array.dtype.isnative)
            arrays.append(array if usable else array.astype(spec.dtype))
        return arrays

    def bind(self, shapes: Collection[tuple[int, ...]]) -> dict[str, int]:
        """The value of each symbol for inputs of these shapes."""
        if self.profiles and not any(all(map(_covers, profile, shapes)) for profile in self.profiles):
            given = ", ".join(f"'{spec.name}' {dims.show(shape)}" for spec, shape in zip(self.inputs, shapes))
            lines = (
                f"  profile {n}: {', '.join(map(_range_text, specs))}"
                for n, specs in enumerate(self.profiles)
            )
            advice = "Resize the inputs, or rebuild with a profile that covers them."
            raise Error("\n".join([f"no profile covers {given}", *lines, advice]))
        sizes: dict[str, int] = {}
        setters: dict[str, str] = {}
        for spec, shape in zip(self.inputs, shapes, strict=True):
            found = f"input '{spec.name}' has shape {dims.show(shape)}"
            if len(shape) != len(spec.shape) or any(
                isinstance(dim, int) and dim != size for dim, size in zip(spec.shape, shape)
            ):
                lacks_batch = _covers(replace(spec, shape=spec.shape[1:]), shape)
                advice = (
                    "It lacks the batch axis: add one with array[None], or stack several samples."
                    if lacks_batch and len(shape) < len(spec.shape)
                    else "Reshape the input, or build for its shape if the model allows it."
                )
                raise Error(f"{found}, but {dims.show(spec.shape)} is needed\n{advice}")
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
            requirement.verify(sizes)
        return sizes
