"""The output folder's record of which job it belongs to, and of the parts that are finished.

A part's files are moved into place first, and its receipt last. A part without a receipt is done again, under the
same names, so a kill at any moment neither loses a row nor doubles one.
"""

import fcntl
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from tensorkiln.errors import Error
from tensorkiln.files import read_json, replacing
from tensorkiln.inference.dataset import Part

#: Arrow, Spark and pandas skip a name that begins with _.
_FOLDER = "_tensorkiln"


class Receipt(NamedTuple):
    """`failures` are pairs of a record's label and its error."""

    files: list[str]
    failures: list[tuple[str, str]]


def _write(path: Path, value: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(value).encode())


class Ledger:
    """`identity` says what the results depend on, under the words for each in an error."""

    def __init__(self, output: Path, identity: Mapping[str, str | int]) -> None:
        self.output, self.identity, self.folder = output, identity, output / _FOLDER
        self.failures_path = output / "_failures.jsonl"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """For one run at a time. The lock goes with the process, however that ends."""
        job = self.folder / "job.json"
        try:
            if not job.exists() and self.output.exists() and set(self.output.iterdir()) - {self.folder}:
                raise Error(f"{self.output} holds files that are not from this job\nChoose a new folder.")
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = (self.folder / "lock").open("w")
        except OSError as error:
            raise Error(f"cannot write to {self.output}: {error.strerror}") from error
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise Error(f"another run is writing to {self.output}") from error
            if not job.exists():
                _write(job, self.identity)
            self.verify()
            yield
            # What killed runs and workers were writing.
            for left in self.output.rglob(".*.????????.partial"):
                left.unlink(missing_ok=True)

    def verify(self) -> None:
        found = read_json(self.folder / "job.json")
        for what, value in self.identity.items():
            if not isinstance(found, dict) or found.get(what) != value:
                raise Error(
                    f"{self.output} was begun with {what}\nResume with the same, or choose a new folder."
                )

    def _path(self, number: int) -> Path:
        return self.folder / f"{number:08}.json"

    def receipt(self, number: int) -> Receipt | None:
        """None unless the part is finished, and its files are still there."""
        try:
            receipt = Receipt(*read_json(self._path(number)))
        except (Error, TypeError):
            return None
        return receipt if all((self.output / name).exists() for name in receipt.files) else None

    def reopened(self, parts: Sequence[Part], retry_failed: bool) -> list[Part]:
        """The parts that are left to do, of which nothing says any longer that they are finished."""
        left = [
            x for x in parts if not (found := self.receipt(x.number)) or (retry_failed and found.failures)
        ]
        if left:
            self.failures_path.unlink(missing_ok=True)
        for part in left:
            self._path(part.number).unlink(missing_ok=True)
        return left

    def close(self, number: int, receipt: Receipt) -> None:
        _write(self._path(number), receipt)

    def list_failures(self, parts: Sequence[Part], most: int) -> tuple[int, list[tuple[str, str]]]:
        """How many there are, and the first. All go to one file, whose presence says that the job is finished."""
        count, first = 0, list[tuple[str, str]]()
        with replacing(self.failures_path) as file:
            for part in parts:
                if (receipt := self.receipt(part.number)) is None:
                    raise Error(f"part {part.number} is missing from {self.output}\nRun the command again.")
                for record, error in receipt.failures:
                    file.write(json.dumps({"record": record, "error": error}).encode() + b"\n")
                count += len(receipt.failures)
                first += receipt.failures[: most - len(first)]
        return count, first
