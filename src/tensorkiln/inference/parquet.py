"""A data set of Parquet files. Each row is a record, and each part's results are one Parquet file."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from tensorkiln.errors import Error
from tensorkiln.files import replacing
from tensorkiln.inference.columns import column_of, holds_numbers, rows_of
from tensorkiln.inference.dataset import Part, Source, Window
from tensorkiln.inference.records import Record, storable

#: The columns that tie a result to its record.
KEYS = ("source_file", "source_row")
_VALUES_AT_ONCE = 2**19
_FAULTS = (pa.ArrowException, OSError, ValueError)


class _Piece(NamedTuple):
    """Rows `start` to `stop` of a file, whose row group ends at `end`."""

    start: int
    stop: int
    end: int
    content: Any


class Parquet:
    def __init__(self, folder: Path, inputs: Sequence[str]) -> None:
        self.folder, self.inputs = folder, inputs
        # A row group can be read only from its start, so a later part goes on where the last one stopped.
        self._cursor: tuple[Source, _Piece, Iterator[_Piece]] | None = None

    def _opened(self, path: Path) -> Any:
        try:
            file = pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
            schema = file.schema_arrow
        except _FAULTS as error:
            raise Error(f"cannot read {path} as Parquet: {error}") from error
        for name in self.inputs:
            if schema.names.count(name) != 1:
                raise Error(f"{path} needs one column '{name}', and has {', '.join(map(repr, schema.names))}")
            if not holds_numbers(kind := schema.field(name).type):
                raise Error(
                    f"column '{name}' of {path} has type {kind}\n"
                    "Store numbers, nested lists of numbers, or Arrow's fixed_shape_tensor."
                )
        return file

    def parts(self, sources: Sequence[Source], size: int) -> Iterator[Part]:
        """A file that cannot be used is one bad record, before its first row."""
        numbers, faults = itertools.count(), []
        for source in sources:
            try:
                rows = self._opened(self.folder / source.name).metadata.num_rows
            except Error as error:
                faults.append(error)
                yield Part(next(numbers), (source,), -1, 1)
                continue
            for start in range(0, rows, size):
                yield Part(next(numbers), (source,), start, min(size, rows - start))
        if len(faults) == len(sources):
            raise faults[0]

    def _pieces(self, file: Any, first: int) -> Iterator[_Piece]:
        """From the row group with row `first` on. What is left of a damaged group is an error."""
        end = 0
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            start, end = end, end + group.num_rows
            if end <= max(first, start):
                continue
            values = sum(group.column(index).num_values for index in range(group.num_columns))
            count = min(max(_VALUES_AT_ONCE * group.num_rows // max(values, 1), 1), 1024)
            reason = "it ends early"
            try:
                for batch in file.iter_batches(count, [number], list(self.inputs), use_threads=False):
                    yield _Piece(start, start + len(batch), end, batch)
                    start += len(batch)
            except _FAULTS as error:
                reason = str(error)
            if start < end:
                yield _Piece(start, end, end, Error(f"row group {number} is damaged: {reason}"))

    def read(self, part: Part) -> Iterator[Record]:
        (source,), row, stop = part.sources, part.start, part.start + part.size
        path = source.unchanged_in(self.folder)
        if row < 0:
            try:
                self._opened(path)
            except Error as error:
                yield error
                return
            raise Error(f"{path} has changed since the run began")
        if self._cursor and self._cursor[0] == source and self._cursor[1].start <= row <= self._cursor[1].end:
            _, piece, pieces = self._cursor
        else:
            piece, pieces = _Piece(0, 0, 0, None), self._pieces(self._opened(path), row)
        self._cursor = None
        while row < stop:
            while piece.stop <= row:
                if (following := next(pieces, None)) is None:
                    raise Error(f"{path} has fewer rows than its footer says")
                piece = following
            count = min(piece.stop, stop) - row
            yield from self._records(piece, row, count)
            row += count
        self._cursor = source, piece, pieces

    def _records(self, piece: _Piece, row: int, count: int) -> Iterator[Record]:
        if isinstance(piece.content, Error):
            yield from [piece.content] * count
            return
        batch = piece.content.slice(row - piece.start, count)
        for values in zip(*(rows_of(batch.column(name), name) for name in self.inputs), strict=True):
            yield next((x for x in values if isinstance(x, Error)), None) or dict(zip(self.inputs, values))

    def label(self, part: Part, place: int) -> str:
        return part.sources[0].name + f" row {part.start + place}" * (part.start >= 0)

    def write(self, part: Part, windows: Iterable[Window], folder: Path) -> list[str]:
        name = f"part-{part.number:08}.parquet"
        tables = (self._table(part, window) for window in windows if window)
        if (first := next(tables, None)) is None:
            (folder / name).unlink(missing_ok=True)
            return []
        # Computed floats hardly compress, and trying costs more than the rest of writing them.
        options = {"compression": "none", "use_dictionary": KEYS[:1], "write_statistics": list(KEYS)}
        with (
            replacing(folder / name) as file,
            # Through Python's file object, each page would be copied, and would wait for the GIL.
            pa.OSFile(file.name, "w") as sink,
            pq.ParquetWriter(sink, first.schema, write_batch_size=2**14, **options) as writer,
        ):
            for table in itertools.chain([first], tables):
                writer.write_table(table)
        # It is on the disk now. The next part reuses its pages, and results do not fill the system's cache.
        with (folder / name).open("rb") as written:
            os.posix_fadvise(written.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return [name]

    def _table(self, part: Part, window: Window) -> Any:
        columns = {
            KEYS[0]: pa.repeat(part.sources[0].name.encode(errors="backslashreplace").decode(), len(window)),
            KEYS[1]: pa.array([part.start + place for place, _ in window], pa.int64()),
        }
        for name in window[0][1]:
            arrays = [storable(outputs[name]) for _, outputs in window]
            if name in KEYS or len({x.ndim for x in arrays}) > 1:
                why = "its name is taken" if name in KEYS else "its rank varies"
                raise Error(
                    f"output '{name}' cannot be a Parquet column, as {why}\nUse .npz files as inputs."
                )
            columns[name] = column_of(arrays)
        return pa.table(columns)
