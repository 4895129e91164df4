"""What the kinds of data set have in common: files that must not change, cut into parts."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from tensorkiln.errors import Error
from tensorkiln.inference.records import Record
from tensorkiln.ir.types import Array

_TAIL_BYTES = 4096


class Source(NamedTuple):
    """A file, by its `name` within the data set."""

    name: str
    stamp: str

    def unchanged_in(self, folder: Path) -> Path:
        if stamp_of(path := folder / self.name) != self.stamp:
            raise Error(f"{path} has changed since the run began, or cannot be read on this machine")
        return path


class Part(NamedTuple):
    """The unit of work and of resuming: some files, or the rows of one from `start` on."""

    number: int
    sources: tuple[Source, ...]
    start: int
    size: int


#: The outputs of records, each with its place in the part.
Window = Sequence[tuple[int, dict[str, Array]]]


class Format(Protocol):
    def parts(self, sources: Sequence[Source], size: int) -> Iterator[Part]:
        """In the same order and with the same numbers on every run."""

    def read(self, part: Part) -> Iterator[Record]:
        """Exactly `part.size` of them."""

    def label(self, part: Part, place: int) -> str: ...

    def write(self, part: Part, windows: Iterable[Window], folder: Path) -> list[str]:
        """The names of the files, each of which appears whole, and under the same name every time."""


def stamp_of(path: Path) -> str:
    """Its size, time and last bytes, where .npz keeps checksums and Parquet statistics. Empty if unreadable."""
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            tail = os.pread(file.fileno(), _TAIL_BYTES, max(status.st_size - _TAIL_BYTES, 0))
    except OSError:
        return ""
    return hashlib.blake2b(
        f"{status.st_size} {status.st_mtime_ns}".encode() + tail, digest_size=8
    ).hexdigest()


def listed(inputs: Path, but: Path) -> tuple[Path, list[Source]]:
    """The folder, and the data files in and below it, in order. As in Arrow, a leading . or _ hides a name."""

    def refuse(error: OSError) -> None:
        raise Error(f"cannot read {error.filename}: {error.strerror}") from error

    folder, names = (inputs.parent, [inputs.name]) if inputs.is_file() else (inputs, [])
    if not names:
        for root, folders, files in os.walk(inputs, onerror=refuse, followlinks=True):
            # A link may lead back to a folder that is being walked.
            closed = {but, *(each.resolve() for each in (Path(root), *Path(root).parents))}
            folders[:] = [n for n in folders if n[0] not in "._" and Path(root, n).resolve() not in closed]
            names += [os.path.relpath(Path(root, name), inputs) for name in files if name[0] not in "._"]
    names = sorted(name for name in names if name.lower().endswith((".npz", ".npy", ".parquet")))
    if not names:
        raise Error(f"{inputs} has no .npz, .npy or .parquet files")
    return folder, [Source(name, stamp_of(folder / name)) for name in names]
