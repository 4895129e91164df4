"""The CUDA target: candidates for each kind of stage, compiled in parallel."""

from __future__ import annotations

import functools
import importlib.metadata
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import joblib

from tensorkiln.config import Abilities
from tensorkiln.errors import Error
from tensorkiln.files import digest
from tensorkiln.ir.dims import Sizes
from tensorkiln.ir.stage import Attention, Contraction, Loops, Stage
from tensorkiln.ir.types import F32, I8
from tensorkiln.runtime import device
from tensorkiln.runtime.plan import Code
from tensorkiln.targets.base import (
    Candidate,
    Launch,
    defer_epilogue,
    is_static,
    source_digest,
    split_at_rows,
    tabulate,
)
from tensorkiln.targets.cuda.attention import Flash, Spread
from tensorkiln.targets.cuda.contraction import Tiles
from tensorkiln.targets.cuda.hardware import KNOWN, PRODUCTS, Hardware
from tensorkiln.targets.cuda.long_rows import in_parts, parts_for
from tensorkiln.targets.cuda.loops import Rows
from tensorkiln.targets.cuda.rough import roughly
from tensorkiln.targets.cuda.source import Source, compile_source
from tensorkiln.targets.cuda.streaming import Streamed
from tensorkiln.targets.cuda.tilings import tilings
from tensorkiln.targets.cuda.windows import stacked_windows

_log = logging.getLogger("tensorkiln")


@functools.cache
def _warn_of_gluon() -> None:
    version = importlib.metadata.version("triton")
    _log.warning("Triton %s does not compile some kernels for Hopper, so the engine may be slower", version)


@dataclass(frozen=True)
class Cuda:
    gpu: Hardware
    device: str | None

    # Kernels index with 32 bits, and a block may reach a little past the end.
    largest_buffer = 2**31 - 2**20

    @classmethod
    def named(cls, name: str | None) -> Cuda:
        """This machine's GPU, or the named architecture, which is tuned only if that is what the machine has."""
        try:
            present = device.current()
            if name in (None, f"sm_{present.capability}"):
                if present.capability < min(KNOWN):
                    raise Error(
                        f"{present.name} is sm_{present.capability}, and sm_{min(KNOWN)} or later is needed"
                    )
                return cls(
                    Hardware(present.capability, present.shared_bytes, present.multiprocessors), present.name
                )
        except Error:
            if name is None:
                raise
        for capability, (kibibytes, multiprocessors) in KNOWN.items():
            if name == f"sm_{capability}":
                return cls(Hardware(capability, 1024 * kibibytes, multiprocessors), None)
        raise Error(f"unknown target 'cuda:{name}'\nChoose from {', '.join(f'cuda:sm_{n}' for n in KNOWN)}.")

    @property
    def name(self) -> str:
        return f"cuda:sm_{self.gpu.capability}"

    @property
    def abilities(self) -> Abilities:
        speeds = {name: speed for name, (since, speed) in PRODUCTS.items() if self.gpu.capability >= since}
        return Abilities(speeds, frozenset(speeds) - {"int8", "fp8"}, I8, 4, rows_are_cheap=False)

    @property
    def toolchain(self) -> str:
        return digest(self.gpu, importlib.metadata.version("triton"), source_digest())

    def candidates(self, stage: Stage, sizes: Sizes, wide: bool = False) -> list[Candidate]:
        quicker = functools.cache(roughly)
        return [
            tuple(x if x.static else replace(x, stage=quicker(x.stage)) for x in candidate)
            for candidate in self._candidates(stage, sizes, wide)
        ]

    def _candidates(self, stage: Stage, sizes: Sizes, wide: bool = False) -> list[Candidate]:
        if isinstance(stage, Attention):
            kinds = (Spread.candidates, Flash.candidates)
            return [(Launch(stage, tactic),) for kind in kinds for tactic in kind(stage, self.gpu, sizes)]
        if isinstance(stage, Loops):
            return self._loops(stage, sizes)
        assert isinstance(stage, Contraction)
        has_tiles = stage.dtype == F32 or (stage.a.dtype == I8 and "int8" in self.abilities.speeds)
        products: list[Tiles | Streamed | None] = (
            list(Tiles.candidates(stage, self.gpu, sizes, wide)) if has_tiles else []
        )
        if Streamed.suits(stage, self.gpu):
            products = [*tilings(stage, self.gpu, sizes, wide), *products[: 4 if wide else 1]]
        likeliest, *others = (self._products(stage, each, sizes) for each in products or [None])
        # The ways to finish a norm are tried behind the likeliest product only.
        return [likeliest[0], *(each[0] for each in others), *likeliest[1:] * stage.reduces_rows]

    def _loops(self, stage: Loops, sizes: Sizes) -> list[Candidate]:
        def ways(each: Loops) -> list[Launch]:
            return [
                Launch(each, tactic)
                for tactic in dict.fromkeys(Rows.candidates(each.untapped, self.gpu, sizes))
            ]

        field: list[Candidate] = [(launch,) for launch in ways(stage)]
        if stage.writes[0].static:
            return field
        for each, rows in stacked_windows(stage, sizes):
            field.append((Launch(each, Rows(rows, 1, 4).fitted(each, self.gpu, sizes)),))
        if (parts := parts_for(stage.untapped, self.gpu, sizes)) > 1:
            split = (
                tuple(ways(each)[0] for each in in_parts(stage, count))
                for count in (parts, parts // 4)
                if count > 1
            )
            return [*split, *field]
        return field

    def _products(self, stage: Contraction, tiles: Tiles | Streamed | None, sizes: Sizes) -> list[Candidate]:
        """With each way to run what is left for a kernel of its own."""
        packing: Candidate = ()
        endings: list[Candidate] = [()]
        if stage.reduces_rows or (tiles and tiles.parts > 1):
            # The epilogue may be nonlinear, so it runs once, where the partial sums meet.
            stage, epilogue = (
                defer_epilogue(stage, tiles.parts) if tiles and tiles.parts > 1 else split_at_rows(stage)
            )
            endings = self._candidates(epilogue, sizes)
        if isinstance(tiles, Streamed):
            recipe, stage = tiles.packing(stage).pack(stage)
            packing = self._candidates(recipe, sizes)[0]
        elif is_static(stage.b, axes := [stage.axes[0], stage.axes[2], stage.tap, stage.k]):
            recipe, packed = tabulate(stage, stage.b, axes)
            packing, stage = self._candidates(recipe, sizes)[0], replace(stage, b=packed)
        product = (Launch(stage, tiles),) if tiles else self._candidates(stage.as_loops(), sizes)[0]
        return [packing + product + ending for ending in endings]

    def source(self, launch: Launch) -> Source:
        tactic: Any = launch.tactic
        source: Source = tactic.source(launch.stage, self.gpu)
        return source

    def compile(self, launches: Sequence[Launch]) -> Iterator[Code | None]:
        # Starting a worker costs about as much as two kernels.
        count = max(min(joblib.cpu_count(), len(launches) // 2), 1)
        workers = joblib.Parallel(count, return_as="generator", pre_dispatch="all")
        jobs = (joblib.delayed(compile_source)(self.source(x), self.gpu.capability) for x in launches)
        for launch, code in zip(launches, workers(jobs)):
            if isinstance(code, str):
                _log.debug("%r does not compile: %s", launch.tactic, code)
                _warn_of_gluon()
            yield code if isinstance(code, Code) and code.shared_bytes <= self.gpu.shared_bytes else None

    def driver(self) -> None:
        return None
