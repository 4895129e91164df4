"""The few things that NumPy does for an engine, between its kernels.

OPERATORS are the only ONNX operators that are not compiled. BOOKKEEPING holds and joins arrays, as a
sequence does, and computes nothing. Users add functions of their own through `tensorkiln.custom`.
"""

import functools
import json
import math
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorkiln.errors import Error
from tensorkiln.ir.types import F32, F64, Array, DType, is_plain

#: So many boxes of a lone class are compared with each other at once.
_BLOCK = 128


def non_max_suppression(
    boxes: Array,
    scores: Array,
    most: Array | None = None,
    overlap: Array | None = None,
    least: Array | None = None,
    *,
    center_point_box: int,
) -> list[Array]:
    limit, threshold = (0 if x is None else x.item() for x in (most, overlap))
    eligible = np.arange(scores.size) if least is None else np.flatnonzero(scores > least.item())
    order = eligible[np.lexsort((-scores.take(eligible), eligible // scores.shape[2]))]
    batch, label, box = np.unravel_index(order, scores.shape)
    # NumPy is quick only along a long last axis, so the coordinates come first.
    first, second = np.split(boxes.reshape(-1, 4).take(batch * boxes.shape[1] + box, 0).T.copy(), 2)
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    low, high = np.minimum(first, second), np.maximum(first, second)
    ranked = np.concatenate([low, high, (high - low).prod(0, keepdims=True)])
    counts = np.bincount(order // scores.shape[2])
    starts, counts = (counts.cumsum() - counts)[counts > 0], counts[counts > 0]
    # A detector has many classes with a few boxes each. Those of about one size are suppressed side by side.
    kept, kinds = [np.zeros(0, np.int64)], np.frexp(counts)[1]
    for alike in (kinds == kind for kind in np.unique(kinds)):
        steps = np.arange(counts[alike].max())
        places = starts[alike, None] + np.minimum(steps, counts[alike, None] - 1)
        kept.append(places[_survivors(ranked.take(places, 1), steps < counts[alike, None], threshold, limit)])
    return [np.stack([batch, label, box], 1)[np.sort(np.concatenate(kept))]]


def _clashes(a: Array, b: Array, threshold: float) -> Array:
    """For each pair from two rows of boxes, whether their intersection over their union is above the threshold."""
    a, b = a[..., None], b[:, :, None]
    height, width = (np.minimum(a[n + 2], b[n + 2]) - np.maximum(a[n], b[n]) for n in range(2))
    with np.errstate(all="ignore"):
        shared = height * width
        return np.asarray((shared / (a[4] + b[4] - shared) > threshold) & (height > 0) & (width > 0))


def _survivors(boxes: Array, alive: Array, threshold: float, limit: int) -> Array:
    """Greedy suppression in each row, best first. `boxes` are [four coordinates and the area, row, box]."""
    rows, width = np.arange(len(alive))[:, None], max(_BLOCK // math.isqrt(len(alive)), 16)
    for start in range(0, alive.shape[1], width):
        if (counts := alive[:, :start].sum(1)).min() >= limit:
            break
        block, here = boxes[..., start : start + width], alive[:, start : start + width]
        earlier = np.argsort(~alive[:, :start], 1, kind="stable")[:, : min(counts.max(), limit)]
        survivors = boxes.reshape(5, -1).take(rows * alive.shape[1] + earlier, 1)
        free = here & ~(_clashes(block, survivors, threshold) & alive[rows, earlier][:, None]).any(2)
        # A box falls to a better one that stands. Each round settles at least one more, and usually most.
        among = np.tril(_clashes(block, block, threshold), -1)
        while (here != (standing := free & ~(among & here[:, None]).any(2))).any():
            here[:] = standing
    return np.asarray(alive & (alive.cumsum(1) <= limit))


def unique(x: Array, *, axis: int, sorted: int) -> list[Array]:
    values, first, inverse, counts = np.unique(
        x if is_plain(x.dtype) else x.astype(F32), True, True, True, axis
    )
    order = np.arange(len(first)) if sorted else np.argsort(first)
    return [values.take(order, axis), first[order], np.argsort(order)[inverse.ravel()], counts[order]]


def fourier(x: Array, length: Array, axis: Array, *, inverse: int, onesided: int) -> list[Array]:
    """The last axis holds a real part and perhaps an imaginary one."""
    signal = x[..., 0].astype(F64) + (1j * x[..., 1].astype(F64) if x.shape[-1] == 2 else 0)
    if inverse and onesided:
        return [np.fft.irfft(signal, length.item(), axis.item())[..., None]]
    spectrum = (np.fft.ifft if inverse else np.fft.fft)(signal, length.item(), axis.item())
    if onesided:
        spectrum = spectrum.take(range(length.item() // 2 + 1), axis.item())
    return [np.stack([spectrum.real, spectrum.imag], -1)]


#: STFT is framed by kernels and then is a DFT.
OPERATORS: dict[str, Callable[..., Sequence[Any]]] = {
    "NonMaxSuppression": non_max_suppression,
    "Unique": unique,
    "DFT": fourier,
    "Det": lambda x: [np.linalg.det(x.astype(F64))],
}


def _position(items: Sequence[Array], given: Array | None, inserting: bool = False) -> int:
    last = len(items) - (not inserting)
    position = last if given is None else int(given.item())
    if not -len(items) <= position <= last:
        raise Error(f"position {position} is out of range for a sequence of {len(items)}")
    return position + len(items) if position < 0 else position


def _insert(items: list[Array], x: Array, position: Array | None = None) -> list[Any]:
    at = _position(items, position, inserting=True)
    return [[*items[:at], x, *items[at:]]]


def _erase(items: list[Array], position: Array | None = None) -> list[Any]:
    at = _position(items, position)
    return [items[:at] + items[at + 1 :]]


def _split(x: Array, lengths: Array, *, axis: int, keepdims: int) -> list[Any]:
    size = x.shape[axis]
    if (lengths < (lengths.ndim == 0)).any() or (lengths.ndim and lengths.sum() != size):
        raise Error(f"{lengths.tolist()} does not split an axis of size {size}")
    ends = (
        np.cumsum(lengths).tolist()
        if lengths.ndim
        else range(lengths.item(), size + lengths.item(), lengths.item())
    )
    parts = np.split(x, ends, axis)[:-1]
    return [[np.asarray(part if keepdims else part.squeeze(axis), order="C") for part in parts]]


#: The kind of a tensor is its rank. These are the other kinds of value.
NOTHING, SEQUENCE = -1, -2

BOOKKEEPING: dict[str, Callable[..., Sequence[Any]]] = {
    "pass": lambda x: [x],
    "nothing": lambda: [None],
    "kind": lambda x: [NOTHING if x is None else SEQUENCE if isinstance(x, list) else x.ndim],
    "seed": lambda: [secrets.randbits(63)],
    "list": lambda *items: [list(items)],
    "insert": _insert,
    "erase": _erase,
    "at": lambda items, position: [items[_position(items, position)]],
    "length": lambda items: [len(items)],
    "join": lambda items, *, axis, new_axis: [(np.stack if new_axis else np.concatenate)(items, axis)],
    "split": _split,
}

#: By "domain.name". An engine file holds these names, and never the functions.
CUSTOM: dict[str, Callable[..., Any]] = {}


@functools.cache
def load_plugins() -> None:
    """Imports what installed packages list under the entry point group `tensorkiln.custom_ops`."""
    from importlib.metadata import entry_points

    for entry in entry_points(group="tensorkiln.custom_ops"):
        try:
            entry.load()
        except Exception as error:  # It is another package's code.
            raise Error(f"the custom operators of {entry.value} do not load: {error}") from error


def find(name: str) -> Callable[..., Any]:
    if not any(name in table for table in (BOOKKEEPING, OPERATORS, CUSTOM)):
        load_plugins()
    if function := BOOKKEEPING.get(name) or OPERATORS.get(name) or CUSTOM.get(name):
        return function
    raise Error(
        f"the custom operator {name} is not registered\nImport the file that defines it, or pass --custom-ops."
    )


def call(
    name: str, attributes: str, given: Sequence[Any], types: Sequence[DType | None], results: Sequence[DType]
) -> list[Any]:
    """Operators see the model's own types even in the oracle. Bookkeeping passes on what it is given."""
    function, computes = find(name), name not in BOOKKEEPING
    if computes:
        given = [x if x is None else np.asarray(x, dtype).view() for x, dtype in zip(given, types)]
        for x in filter(lambda x: x is not None, given):
            x.flags.writeable = False
    try:
        returned = function(*given, **json.loads(attributes))
    except (Error, MemoryError):
        raise
    except Exception as error:  # It may be the user's code.
        raise Error(f"{type(error).__name__}: {error}") from error
    returned = returned if isinstance(returned, list | tuple) else [returned]
    if len(returned) != len(results):
        raise Error(f"it returned {len(returned)} arrays, and its shape rule promised {len(results)}")
    return [
        np.array(y, dtype, order="C") if computes or isinstance(y, int) else y
        for y, dtype in zip(returned, results)
    ]
