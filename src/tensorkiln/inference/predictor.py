"""An engine that takes records, and gives each the result that it would get alone."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorkiln import api
from tensorkiln.errors import Error
from tensorkiln.files import PathLike
from tensorkiln.inference.batching import batch_sizes, batching_of, next_batch
from tensorkiln.inference.records import (
    Record,
    Result,
    arrays_of,
    lacks_first_axis,
    with_first_axis,
)
from tensorkiln.ir.types import Array


class _Row(NamedTuple):
    """Its arrays have no batch axis."""

    record: int
    arrays: Sequence[Array]


class Predictor:
    """Batches records of equal shapes, where the model provably keeps rows apart. Nothing is padded.

    engine: an engine, or a file or bytes that `tensorkiln.load` is given, with the `options`.
    batch_size: the most rows in one call. By default, what the profile was tuned for, or 32.
    """

    def __init__(
        self, engine: api.Engine | PathLike | bytes, *, batch_size: int | None = None, **options: Any
    ) -> None:
        if batch_size is not None and not (isinstance(batch_size, int) and batch_size >= 1):
            raise Error(f"batch_size must be 1 or more, not {batch_size!r}")
        if isinstance(engine, api.Engine) and options:
            raise Error(f"{', '.join(options)} cannot be set for an engine that is loaded already")
        self.engine = engine if isinstance(engine, api.Engine) else api.load(engine, **options)
        if not self.engine.inputs:
            raise Error("the model has no inputs, so there is nothing to give it from a record")
        self.batch_size, self.batching = batch_size, batching_of(self.engine)
        self._names = [spec.name for spec in self.engine.inputs]

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """For Ray Data's `map_batches`: the columns that are no inputs, and one for each output."""
        kept = {name: batch[name] for name in batch if name not in self._names}
        if missing := [name for name in self._names if name not in batch]:
            raise Error(f"the batch has no column '{missing[0]}'")
        if taken := [name for name in self.engine.output_names if name in kept]:
            raise Error(f"the column '{taken[0]}' would be replaced by the output of that name")
        if len({len(batch[name]) for name in batch}) > 1:
            raise Error("the columns of the batch differ in length")
        rows = zip(*(np.asarray(batch[name]) for name in self._names))
        results = []
        for number, result in enumerate(self.predict([dict(zip(self._names, row)) for row in rows])):
            if isinstance(result, Error):
                raise Error(f"row {number} of the batch: {result}") from result
            results.append(result)
        return kept | {name: _column([each[name] for each in results]) for name in self.engine.output_names}

    def predict(self, records: Sequence[Record]) -> list[Result]:
        """For each record its outputs, or the `Error` that it caused. One without a batch axis gets none back."""
        results: dict[int, Result] = {}
        groups: dict[tuple[tuple[int, ...], ...], list[_Row]] = defaultdict(list)
        are_single: dict[int, bool] = {}
        specs = self.engine.inputs
        for number, record in enumerate(records):
            try:
                if isinstance(record, Error):
                    raise record
                arrays = arrays_of(record, specs)
                is_single = lacks_first_axis(arrays, specs)
                if rows := self._rows(arrays, is_single):
                    are_single[number] = is_single
                    groups[tuple([x.shape for x in rows[0]])] += [_Row(number, row) for row in rows]
                else:
                    results[number] = self._alone(arrays, is_single)
            except Error as error:
                results[number] = error
        answers: dict[int, list[Result]] = defaultdict(list)
        for shapes, group in groups.items():
            for row, answer in zip(group, self._batched(shapes, group), strict=True):
                answers[row.record].append(answer)
        for number, parts in answers.items():
            results[number] = parts[0] if are_single[number] else self._joined(parts)
        return [results[number] for number in range(len(records))]

    def _rows(self, arrays: Sequence[Array], is_single: bool) -> list[Sequence[Array]]:
        """Empty unless the record can be batched."""
        if not self.batching.axes:
            return []
        if is_single:
            return [arrays]
        has_every_axis = all(x.ndim == len(spec.shape) for x, spec in zip(arrays, self.engine.inputs))
        return list(zip(*arrays)) if has_every_axis and len(set(map(len, arrays))) == 1 else []

    def _alone(self, arrays: Sequence[Array], is_single: bool) -> dict[str, Array]:
        specs = self.engine.inputs
        if not is_single:
            return self.engine.run(dict(zip(self._names, arrays)))
        outputs = self.engine.run({spec.name: with_first_axis(x, spec) for x, spec in zip(arrays, specs)})
        firsts = {spec.shape[:1] for spec in specs if spec.shape}
        added = {spec.name for spec in self.engine.outputs if spec.ranked and spec.shape[:1] in firsts}
        return {name: y[0, ...] if name in added else y for name, y in outputs.items()}

    def _batched(self, shapes: Sequence[tuple[int, ...]], rows: Sequence[_Row]) -> list[Result]:
        # Where no profile fits, the engine's own error says so best.
        choices = batch_sizes(self.engine.program.plan.signature, shapes, self.batch_size) or [range(1, 2)]
        answers: list[Result] = []
        while (done := len(answers)) < len(rows):
            answers += self._run(rows[done : done + next_batch(choices, len(rows) - done)], choices)
        return answers

    def _run(self, rows: Sequence[_Row], choices: Sequence[range]) -> list[Result]:
        """A batch below the profile's least is filled with copies. One that fails is halved, to find the cause."""
        size = min(max(len(rows), sizes[0]) for sizes in choices if len(rows) <= sizes[-1])
        filled = [row.arrays for row in (*rows, *[rows[0]] * (size - len(rows)))]
        try:
            outputs = self.engine.run(dict(zip(self._names, map(np.array, zip(*filled)))))
        except Error as error:
            if not (half := len(rows) // 2):
                return [error]
            return self._run(rows[:half], choices) + self._run(rows[half:], choices)
        moved = {name: np.moveaxis(y, self.batching.axes[name], 0) for name, y in outputs.items()}
        return [{name: y[number, ...] for name, y in moved.items()} for number in range(len(rows))]

    def _joined(self, parts: Sequence[Result]) -> Result:
        good = []
        for number, part in enumerate(parts):
            if isinstance(part, Error):
                return Error(f"row {number}: {part}") if len(parts) > 1 else part
            good.append(part)
        return {name: np.stack([y[name] for y in good], axis) for name, axis in self.batching.axes.items()}


def _column(arrays: Sequence[Array]) -> Array:
    """Ray takes rows of different shapes as an array of objects."""
    if len({x.shape for x in arrays}) == 1:
        return np.stack(arrays)
    return np.fromiter(arrays, object, len(arrays))
