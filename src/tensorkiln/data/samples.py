"""Sample data for a build: checked against the model, and cut or joined into batches that the engine takes."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorkiln.data.generate import typical_sizes
from tensorkiln.data.stored import scripted_inputs, stored_inputs
from tensorkiln.errors import Error
from tensorkiln.files import PathLike
from tensorkiln.ir import dims
from tensorkiln.ir.signature import Signature
from tensorkiln.ir.types import Array, is_float

Feeds = dict[str, Array]

#: A larger batch is cut up where the engine allows it, which bounds the memory that calibration takes.
_LARGEST_BATCH = 8


@dataclass(frozen=True)
class Script:
    name: str


#: Inputs by name, a file or folder of them, a script, or any iterable of those.
Data = Mapping[str, Any] | PathLike | Script | Iterable[Any]


def labelled(data: Data, names: Sequence[str]) -> Iterator[tuple[str, Any]]:
    is_single = isinstance(data, Mapping | str | os.PathLike | Script)
    if not is_single and (not isinstance(data, Iterable) or isinstance(data, np.ndarray | bytes)):
        raise Error(f"data must be dicts of arrays by input name, or a path, not {type(data).__name__}")
    for number, item in enumerate(data if isinstance(data, Iterable) and not is_single else [data]):
        if isinstance(item, Script):
            yield from scripted_inputs(item.name)
        elif isinstance(item, str | os.PathLike):
            yield from stored_inputs(item, names)
        else:
            yield f"sample {number}", item


def batches(data: Data, signature: Signature) -> Iterator[Feeds]:
    """At least one."""
    names, count = [spec.name for spec in signature.inputs], 0
    waiting: list[list[Array]] = []
    for label, feeds in labelled(data, names):
        try:
            arrays = signature.arrays(feeds)
            for name, x in zip(names, arrays):
                if is_float(x.dtype) and x.size and np.isnan(x.max()):
                    raise Error(f"input '{name}' has NaN\nRemove that sample, or mend what made it.")
            if (size := _batch_size(signature, arrays)) is None:
                if any(x.size for x in arrays) or not arrays:
                    count += 1
                    yield dict(zip(names, arrays))
                continue
        except Error as error:
            raise Error(f"{label}: {error}") from error
        for row in zip(*arrays):
            waiting = [each for each in waiting if [x.shape for x in each] == [x.shape for x in row]]
            waiting.append([np.array(x) for x in row])
            if len(waiting) == size:
                count, rows, waiting = count + 1, waiting, []
                yield _joined(names, rows, size)
    if waiting and (size := _batch_size(signature, [x[None] for x in waiting[0]]) or len(waiting)):
        yield _joined(names, waiting, size)
    elif not count:
        raise Error("the sample data holds no samples\nPass at least one dict of arrays by input name.")


def _joined(names: Sequence[str], rows: Sequence[Sequence[Array]], size: int) -> Feeds:
    """A batch that falls short repeats its rows."""
    return dict(zip(names, map(np.stack, zip(*itertools.islice(itertools.cycle(rows), size)))))


def _batch_size(signature: Signature, arrays: Sequence[Array]) -> int | None:
    """How many rows to take at a time; None to take the arrays as they are. Raises if neither would do."""
    shapes, leading = [x.shape for x in arrays], {spec.shape[:1] for spec in signature.inputs}
    has_batch = (
        len(leading) == 1 and () not in leading and len({shape[:1] for shape in shapes} - {(), (0,)}) == 1
    )
    if not has_batch or not all(shapes):
        signature.bind(shapes)
        return None
    (batch,) = leading.pop()
    usual = dims.resolve(batch, typical_sizes(replace(signature, profiles=())))
    if shapes[0][0] <= max(usual, _LARGEST_BATCH) and _fits(signature, shapes):
        return None
    if usual and _fits(signature, [(usual, *shape[1:]) for shape in shapes]):
        return usual
    signature.bind(shapes)
    return None


def _fits(signature: Signature, shapes: Sequence[tuple[int, ...]]) -> bool:
    try:
        signature.bind(shapes)
    except Error:
        return False
    return True
