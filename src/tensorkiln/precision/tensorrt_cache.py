"""TensorRT's INT8 calibration cache: a header, then one symmetric scale for each tensor.

It has no room for ranges by channel or for the layers that were moved up, so the plan is kept beside it.
"""

import math
import os
import re
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path

from tensorkiln.errors import Error
from tensorkiln.files import PathLike, read_text, replacing
from tensorkiln.precision.layers import Layer
from tensorkiln.precision_plan import Calibration, PrecisionPlan, Seen

#: The last TensorRT whose caches were in wide use. A TensorRT of another version may want its own number here.
_VERSION = 8601


def _beside(path: PathLike) -> Path:
    return Path(f"{os.fspath(path)}.json")


def _entries(plan: PrecisionPlan, reads: Mapping[str, str]) -> dict[str, str]:
    clips: dict[str, float] = {}
    # A layer that uses only some rows of a tensor has seen only those.
    for key, seen in plan.calibration.layers.items() if plan.calibration else ():
        if key in reads and seen.clip:
            clips[reads[key]] = max(seen.clip, clips.get(reads[key], 0.0))
    return {name: struct.pack(">f", clip / 127).hex() for name, clip in clips.items()}


def write(path: PathLike, plan: PrecisionPlan, reads: Mapping[str, str]) -> None:
    """`reads` gives the name of the tensor that each node takes first."""
    assert plan.calibration is not None
    algorithm = "MinMaxCalibration" if plan.calibration.method == "minmax" else "EntropyCalibration2"
    entries = (f"{name}: {bits}" for name, bits in _entries(plan, reads).items() if name.isprintable())
    plan.save(_beside(path))
    with replacing(path) as file:
        file.write("".join(f"{line}\n" for line in (f"TRT-{_VERSION}-{algorithm}", *entries)).encode())


def read(path: PathLike, layers: Sequence[Layer], reads: Mapping[str, str], model: str) -> PrecisionPlan:
    header, *lines = read_text(path).splitlines() or [""]
    if not re.fullmatch(r"TRT-\w+-\w+\s*", header):
        raise Error(
            f"{path} is not a calibration cache\nIts first line should be like TRT-8601-EntropyCalibration2."
        )
    entries, scales = {}, {}
    for number, line in enumerate(lines, 2):
        if found := re.fullmatch(r"(.+): *([0-9a-fA-F]{1,8})\s*", line):
            entries[found[1]] = found[2].lower().zfill(8)
            scales[found[1]] = struct.unpack(">f", bytes.fromhex(entries[found[1]]))[0]
        if line.strip() and not (found and 0 <= scales[found[1]] < math.inf):
            raise Error(
                f"line {number} of {path} is not a tensor's name and its scale, such as 'images: 3caa4a57'"
            )
    if _beside(path).is_file():
        plan = PrecisionPlan.load(_beside(path))
        if plan.calibration and (plan.calibration.model != model or _entries(plan, reads) == entries):
            return plan

    wanted = {key: reads[key] for layer in layers if layer.has_weights for key in layer.keys if key in reads}
    seen = {key: Seen(127 * scales[name]) for key, name in wanted.items() if scales.get(name)}
    # Models often share the names of their inputs, so those alone prove nothing.
    strangers = [
        name for name in scales if name not in reads.values() and not name.startswith("(Unnamed Layer")
    ]
    if not seen or (strangers and 2 * len(seen) < len(wanted)):
        raise Error(
            f"{path} has ranges for {len(seen)} of the model's {len(wanted)} layers\n"
            "It was made for another model. Delete it, and calibrate this one with sample data."
        )
    return PrecisionPlan(calibration=Calibration(model, "TensorRT's cache", 0, seen))
