"""The base classes of INT8 calibrators, and what a build takes from one."""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.disk_cache import cache_entry
from tensorkiln.errors import Error
from tensorkiln.files import replacing
from tensorkiln.ir.signature import TensorSpec
from tensorkiln.ir.types import I32, I64, Array
from tensorkiln.trt import memory
from tensorkiln.trt.enums import CalibrationAlgoType

METHODS = {
    CalibrationAlgoType.LEGACY_CALIBRATION: "percentile",
    CalibrationAlgoType.ENTROPY_CALIBRATION: "entropy",
    CalibrationAlgoType.ENTROPY_CALIBRATION_2: "entropy",
    CalibrationAlgoType.MINMAX_CALIBRATION: "minmax",
}


class IInt8Calibrator:
    _ALGORITHM = CalibrationAlgoType.ENTROPY_CALIBRATION_2

    def get_algorithm(self) -> CalibrationAlgoType:
        return self._ALGORITHM

    def get_batch_size(self) -> int:
        return 1

    def get_batch(self, names: Sequence[str]) -> Sequence[int] | None:
        return None

    def read_calibration_cache(self) -> Any:
        return None

    def write_calibration_cache(self, cache: bytes) -> None:
        pass


class IInt8EntropyCalibrator2(IInt8Calibrator):
    pass


class IInt8EntropyCalibrator(IInt8Calibrator):
    _ALGORITHM = CalibrationAlgoType.ENTROPY_CALIBRATION


class IInt8MinMaxCalibrator(IInt8Calibrator):
    _ALGORITHM = CalibrationAlgoType.MINMAX_CALIBRATION


class IInt8LegacyCalibrator(IInt8Calibrator):
    _ALGORITHM = CalibrationAlgoType.LEGACY_CALIBRATION


def batches(
    calibrator: IInt8Calibrator,
    specs: Sequence[TensorSpec],
    shapes: Mapping[str, tuple[int, ...]],
    on_gpu: bool,
    is_narrow: bool,
) -> Iterator[dict[str, Array]]:
    """Copies, as the script fills its buffers again. Its integers are int32 if it `is_narrow`, or they show it."""
    names = [spec.name for spec in specs]
    while given := calibrator.get_batch(names):
        if len(given) != len(names):
            raise Error(f"get_batch gave {len(given)} addresses, and the network has {len(names)} inputs")
        places = [(s.name, memory.address_in(address), shapes[s.name]) for s, address in zip(specs, given)]
        wide = [place for place, spec in zip(places, specs) if spec.dtype == I64]
        is_narrow = is_narrow or memory.hold_int32(memory.view(*place, I32, on_gpu) for place in wide)
        views = (
            memory.view(*p, I32 if is_narrow and p in wide else s.dtype, on_gpu)
            for p, s in zip(places, specs)
        )
        yield {spec.name: np.array(x).astype(spec.dtype) for spec, x in zip(specs, views)}


def _plan_for(text: bytes) -> Path:
    """TensorRT's format has no room for all that calibration finds, so the rest is kept in our own cache."""
    return cache_entry(f"calibration-{hashlib.blake2b(text, digest_size=16).hexdigest()}.json")


@contextmanager
def cache_file(calibrator: IInt8Calibrator) -> Iterator[Path]:
    """A file that has the calibrator's cache. If it has none, the calibrator gets what the block writes there."""
    cached = calibrator.read_calibration_cache()
    text = cached.encode() if isinstance(cached, str) else bytes(cached or b"")
    with tempfile.TemporaryDirectory() as folder:
        path, plan = Path(folder, "calibration cache"), Path(folder, "calibration cache.json")
        if text:
            path.write_bytes(text)
            if _plan_for(text).exists():
                os.symlink(_plan_for(text), plan)
        yield path
        if not text and path.exists():
            # A full or read-only disk leaves the next build with the ranges alone.
            with suppress(Error), replacing(_plan_for(path.read_bytes())) as file:
                file.write(plan.read_bytes())
            calibrator.write_calibration_cache(path.read_bytes())
