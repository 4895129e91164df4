"""The precision plan: the type of each layer and the calibration behind it, as JSON that a user can edit."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tensorkiln.errors import Error
from tensorkiln.files import PathLike, read_json, replacing
from tensorkiln.ir.types import PRECISIONS

FORMAT = "tensorkiln precision plan"
VERSION = 1
SCHEMES = ("fixed", "rows", "outliers")


@dataclass(frozen=True)
class Seen:
    """What calibration saw of one layer's operands.

    `peaks` and `rms` have a number for each operand. Of the first: `clip` is the magnitude that the
    calibration method chose to cover, `row_peak` and `sample_peak` are the largest magnitude in a usual row
    and in a usual sample, `rows` counts those that were seen, and `low`, `high` and `mean` have a number for
    each channel. So has `weights`: the largest that multiplies it. A TensorRT cache gives only `clip`.
    """

    clip: float
    peaks: tuple[float, ...] = ()
    rms: tuple[float, ...] = ()
    row_peak: float = 0.0
    sample_peak: float = 0.0
    rows: float = 0.0
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    mean: tuple[float, ...] = ()
    weights: tuple[float, ...] = ()


@dataclass(frozen=True)
class Calibration:
    """`model` is the fingerprint of the weights that it holds for, or empty for any.

    It is `invented` if its inputs were generated.
    """

    model: str
    method: str
    samples: int
    layers: Mapping[str, Seen]
    invented: bool = False


@dataclass(frozen=True)
class Setting:
    """`scheme` is one of SCHEMES for an 8-bit layer; with none, the build chooses."""

    precision: str
    why: str = ""
    scheme: str = ""


@dataclass(frozen=True)
class PrecisionPlan:
    """A layer that `layers` does not name takes the fastest of the `permitted` types that suits it.

    `shares` and `error` only report: the part of the arithmetic in each type, and the worst error on the
    sample data.
    """

    permitted: tuple[str, ...] = ()
    layers: Mapping[str, Setting] = field(default_factory=dict)
    calibration: Calibration | None = None
    max_error: float | None = None
    error: float | None = None
    shares: Mapping[str, float] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<PrecisionPlan: {self.summary}>"

    @property
    def summary(self) -> str:
        """Each type's share of the multiply-adds, as text."""
        return ", ".join(f"{share:.1%} {name}" for name, share in self.shares.items()) or "no products"

    def text(self) -> str:
        """A line for each layer, so that changes are easy to make and to review."""

        def block(lines: list[str], brackets: str) -> str:
            return f"{brackets[0]}\n" + ",\n".join(f"    {line}" for line in lines) + f"\n  {brackets[1]}"

        def line(value: object) -> str:
            return json.dumps(value, ensure_ascii=False)

        head = {
            "format": FORMAT,
            "version": VERSION,
            "permitted": self.permitted,
            "max_error": self.max_error,
        }
        parts = {k: line(v) for k, v in (head | {"error": self.error, "shares": self.shares}).items()}
        settings = {
            key: {k: v for k, v in vars(setting).items() if v} for key, setting in self.layers.items()
        }
        parts["layers"] = block([f"{line(key)}: {line(setting)}" for key, setting in settings.items()], "{}")
        if calibration := self.calibration:
            parts["calibration"] = line({k: v for k, v in vars(calibration).items() if k != "layers"})
            sharing: dict[Seen, list[str]] = {}
            for key, seen in calibration.layers.items():
                sharing.setdefault(seen, []).append(key)
            entries = ({"layers": keys} | vars(seen) for seen, keys in sharing.items())
            parts["ranges"] = block([json.dumps(entry, separators=(",", ":")) for entry in entries], "[]")
        return "{\n" + ",\n".join(f"  {line(key)}: {text}" for key, text in parts.items()) + "\n}\n"

    def save(self, path: PathLike) -> None:
        """Writes it as JSON."""
        with replacing(path) as file:
            file.write(self.text().encode())

    @classmethod
    def load(cls, path: PathLike) -> PrecisionPlan:
        """Reads what `save` wrote, or a plan that was written by hand."""
        return cls.parse(read_json(path), os.fspath(path))

    @classmethod
    def parse(cls, given: Any, label: str = "the plan") -> PrecisionPlan:
        if not isinstance(given, Mapping) or given.get("format") != FORMAT:
            raise Error(
                f'{label} is not a precision plan\nIt must be a JSON object with "format": "{FORMAT}".'
            )
        if given.get("version") != VERSION:
            raise Error(f"{label} has version {given.get('version')!r}, and this release reads {VERSION}")
        try:
            fields = {
                key: value for key, value in given.items() if key not in ("format", "version", "ranges")
            }
            layers = {key: _setting(entry) for key, entry in fields.pop("layers", {}).items()}
            permitted = tuple(_setting(name).precision for name in fields.pop("permitted", ()))
            calibration = fields.pop("calibration", None)
            if calibration is not None:
                seen = ((entry["layers"], _seen(entry)) for entry in given.get("ranges", ()))
                calibration = Calibration(
                    **calibration, layers={key: each for keys, each in seen for key in keys}
                )
            if (budget := fields.get("max_error")) is not None and not 0 <= budget < math.inf:
                raise ValueError("max_error must be a number, and not negative")
            return cls(permitted, layers, calibration, **fields)
        except (TypeError, ValueError, KeyError, AttributeError) as error:
            raise Error(f"{label} is not a valid precision plan: {error}") from error


def _setting(entry: Any) -> Setting:
    setting = Setting(entry) if isinstance(entry, str) else Setting(**entry)
    if setting.precision not in PRECISIONS:
        raise ValueError(f"{setting.precision!r} is not one of {', '.join(PRECISIONS)}")
    if setting.scheme not in ("", *SCHEMES):
        raise ValueError(f"the scheme {setting.scheme!r} is not one of {', '.join(SCHEMES)}")
    return replace(setting, why=str(setting.why))


def _seen(entry: Mapping[str, Any]) -> Seen:
    fields: dict[str, Any] = {
        key: tuple(map(float, value)) if isinstance(value, list) else float(value)
        for key, value in entry.items()
        if key != "layers"
    }
    seen = Seen(**fields)
    numbers = (
        seen.clip,
        seen.row_peak,
        seen.sample_peak,
        seen.rows,
        *seen.peaks,
        *seen.rms,
        *seen.low,
        *seen.high,
        *seen.mean,
        *seen.weights,
    )
    if (
        not all(map(math.isfinite, numbers))
        or seen.clip < 0
        or any(a > b for a, b in zip(seen.low, seen.high))
    ):
        raise ValueError(f"the ranges of {entry['layers']} must be finite, and run from low to high")
    if not len(seen.low) == len(seen.high) == len(seen.mean) == len(seen.weights):
        raise ValueError(f"low, high, mean and weights differ in length for {entry['layers']}")
    return seen
