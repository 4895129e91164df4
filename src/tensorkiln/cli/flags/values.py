"""The syntax of the flags' values. Names may hold colons, commas and brackets, so texts are split from the right."""

import argparse
import ast
import glob
import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")
N = TypeVar("N", int, float)
NamedShape = tuple[str, tuple[int, ...]]

_TYPES = r"(?:fp|bf|b?float|u?int)\d+|bool"


def _malformed(text: str, form: str) -> argparse.ArgumentTypeError:
    return argparse.ArgumentTypeError(f"{text!r} is not of the form {form}")


def _number(convert: Callable[[str], N], fits: Callable[[N], bool], what: str) -> Callable[[str], N]:
    def parse(text: str) -> N:
        with suppress(ValueError):
            if fits(value := convert(text)):
                return value
        raise argparse.ArgumentTypeError(f"{text!r} is not {what}")

    return parse


count = _number(int, lambda n: 0 <= n < 2**31, "a whole number from 0 up")
positive = _number(int, lambda n: 0 < n < 2**31, "a whole number from 1 up")
real = _number(float, math.isfinite, "a finite number")
amount = _number(float, lambda x: 0 <= x < math.inf, "a number from 0 up, such as 0.05")
pause = _number(float, lambda x: 0 <= x <= 864e5, "a number of milliseconds from 0 up to a day")
fraction = _number(float, lambda x: 0 <= x <= 1, "a number from 0 to 1")
_percent = _number(float, lambda x: 0 <= x <= 100, "a number from 0 to 100")


def duration(text: str) -> float:
    return math.inf if real(text) == -1 else amount(text)


def percentiles(text: str) -> list[float]:
    return list(map(_percent, text.split(",")))


def size(text: str, unit: str = "B") -> int:
    """In bytes, from a number that may end in B, K, M or G."""
    if not (match := re.fullmatch(r"([\d.e+]+)(?:([KMG])(?:i?B)?|(B))?", text, re.IGNORECASE)):
        raise _malformed(text, "512M")
    return int(amount(match[1]) * 1024 ** "BKMG".index((match[2] or match[3] or unit).upper()))


def mebibytes(text: str) -> int:
    return size(text, "M")


def pool(text: str, unit: str = "B") -> tuple[str, int]:
    name, _, limit = text.rpartition(":")
    if (known := name.lower().replace("_", "")).startswith("dla"):
        raise argparse.ArgumentTypeError(f"the pool {name} is not supported: it needs NVIDIA's DLA hardware")
    if known not in ("workspace", "tacticsharedmem", "tacticsharedmemory", "tacticdram"):
        raise _malformed(text, "workspace:1G")
    return name if known != "workspace" else known, size(limit, unit)


def one_of(*options: str) -> Callable[[str], str]:
    def choice(text: str) -> str:
        if text not in options:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(options)}")
        return text

    return choice


# Polygraphy


def polygraphy_shape(text: str) -> NamedShape:
    """Older releases wrote 1x3x224x224, which is still in scripts."""
    if not (match := re.fullmatch(r"(.+):(?:\[([\d,\s]*)\]|(\d+(?:x\d+)*))", text, re.DOTALL)):
        raise _malformed(text, "NAME:[1,3,224,224]")
    return match[1], tuple(map(int, re.findall(r"\d+", match[2] or match[3] or "")))


def open_shape(text: str) -> tuple[str, list[int | str | None]]:
    """A size may be a name, or -1 for one with no name."""
    if not (match := re.fullmatch(r"(.+):\[([^\[\]]*)\]", text, re.DOTALL)):
        raise _malformed(text, "NAME:[batch,3,224,224]")
    sizes = [word.strip(" '\"") for word in match[2].split(",") if word.strip()]
    return match[1], [None if x == "-1" else count(x) if re.fullmatch(r"[-+.\d]+", x) else x for x in sizes]


def typed_name(text: str) -> tuple[str, str]:
    name, _, kind = text.rpartition(":")
    if not name:
        raise _malformed(text, "NAME:float32")
    return name, kind


def cut_input(text: str) -> tuple[str, list[int | str | None] | None, str]:
    rest, kind = typed_name(text)
    if rest.endswith(":auto"):
        return rest.removesuffix(":auto"), None, kind
    if not rest.endswith("]"):
        raise _malformed(text, "NAME:[1,3,224,224]:float32, where auto may stand for the shape or the type")
    return *open_shape(rest), kind


def per_tensor(convert: Callable[[str], T]) -> Callable[[str], tuple[str, T]]:
    """VALUE for every tensor, or NAME:VALUE for one."""

    def setting(text: str) -> tuple[str, T]:
        name, _, given = text.rpartition(":")
        return name, convert(given)

    return setting


def value_range(text: str) -> tuple[float, float]:
    if not (match := re.fullmatch(r"\[([^,]+),([^,]+)\]", text)):
        raise _malformed(text, "[0,1] or NAME:[0,99]")
    return real(match[1]), real(match[2])


def top_k(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"top-(\d+)(?:,axis=(-?\d+))?", text)):
        raise _malformed(text, "top-5 or NAME:top-5,axis=1")
    return positive(match[1]), int(match[2] or -1)


def attribute(text: str) -> tuple[str, Any]:
    """An int, a float if it has a point, a list in brackets, or else a string."""
    name, _, given = text.partition("=")
    if not name or not given:
        raise _malformed(text, "NAME=VALUE")

    def item(word: str) -> Any:
        try:
            value = ast.literal_eval(word.strip())
        except (ValueError, SyntaxError):
            return word.strip()
        return value if isinstance(value, int | float | str) else word

    is_list = given.startswith("[") and given.endswith("]")
    return name, [item(word) for word in given[1:-1].split(",") if word] if is_list else item(given)


def precision(text: str) -> str:
    return one_of("fp32", "fp16")(text.lower().replace("float", "fp"))


def calibrator(text: str) -> str:
    """The calibration method for one of TensorRT's classes."""
    methods = {
        "IInt8EntropyCalibrator2": "entropy",
        "IInt8EntropyCalibrator": "entropy",
        "IInt8MinMaxCalibrator": "minmax",
        "IInt8LegacyCalibrator": "percentile",
    }
    return methods[one_of(*methods)(text)]


# trtexec


def _entries(text: str, value: str, form: str) -> list[tuple[str, str]]:
    """NAME:VALUE,NAME:VALUE. A name may be in single quotes."""
    matches = list(re.finditer(rf"(?:'([^']+)'|(.+?)):({value})(?:,|$)", text))
    if not matches or "".join(match[0] for match in matches) != text:
        raise _malformed(text, form)
    return [(match[1] or match[2], match[3]) for match in matches]


def _pattern(name: str) -> str:
    """Only the star is special in trtexec's names."""
    return "*".join(map(glob.escape, name.split("*"))) if "*" in name else name


def trtexec_shapes(text: str) -> list[NamedShape]:
    entries = _entries(text, r"\d+(?:x\d+)*|scalar|", "NAME:1x3x224x224,OTHER:1x128")
    return [(_pattern(name), tuple(map(int, re.findall(r"\d+", shape)))) for name, shape in entries]


def trtexec_files(text: str) -> list[tuple[str, str]]:
    return [(_pattern(name), path) for name, path in _entries(text, "[^:,]+", "NAME:FILE,OTHER:FILE")]


def trtexec_types(text: str) -> list[tuple[str, str]]:
    """Of the types of several outputs, FP32 counts if it is among them."""
    entries = _entries(text, rf"(?:{_TYPES})(?:\+(?:{_TYPES}))*", "NODE:fp32,OTHER:fp16")
    return [(_pattern(name), "fp32" if "fp32" in kinds else kinds.split("+")[0]) for name, kinds in entries]


def trtexec_pools(text: str) -> list[tuple[str, int]]:
    return [pool(entry, "M") for entry in text.split(",")]


def io_formats(text: str) -> list[str]:
    """The type of each tensor; nothing where only a layout is given."""
    entries = [entry.rpartition(":") for entry in text.split(",")]
    for _, _, layouts in entries:
        if "chw" not in layouts.split("+"):
            raise argparse.ArgumentTypeError(f"the layout {layouts} is not supported: buffers are always chw")
    return [kind for kind, _, _ in entries]
