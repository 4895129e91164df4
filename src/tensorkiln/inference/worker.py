"""Reading, computing and writing parts, each on threads of its own. A Ray actor is one such worker."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import TypeVar

from tensorkiln.errors import Error
from tensorkiln.inference.dataset import Part, Window
from tensorkiln.inference.job import Job
from tensorkiln.inference.ledger import Receipt
from tensorkiln.inference.records import Record, Result
from tensorkiln.ir.types import Array
from tensorkiln.runtime.host import thread_count

S = TypeVar("S")
T = TypeVar("T")

#: Of the records that are batched together, with their results. A few such windows are in memory at once.
WINDOW_BYTES = 2**25
#: Each lane has scratch memory of its own, and may stand idle for as long as the last part takes.
_MOST_LANES, _PARTS_FOR_A_LANE = 4, 4


def lanes_for(job: Job, parts: int) -> int:
    """An engine's threads wait for each other at every step, so all of them stall when the writer takes a core
    from one. Lanes, which each compute a window on a single core, do not."""
    cores = thread_count()
    may_split = job.target.startswith("cpu") and not job.model.threads and not job.may_call_python
    return cores if may_split and cores <= min(_MOST_LANES, parts // _PARTS_FOR_A_LANE) else 1


def _ahead(function: Callable[[S], T], items: Iterable[S], threads: int = 1) -> Generator[T, None, None]:
    """As `map`, but other threads make the next results while the caller works on this one."""
    pool, coming = ThreadPoolExecutor(threads), deque[Future[T]]()
    try:
        for item in items:
            coming.append(pool.submit(function, item))
            if len(coming) > threads:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _size(arrays: Mapping[str, Array] | Error) -> int:
    return 0 if isinstance(arrays, Error) else sum([x.nbytes for x in arrays.values()])


class Worker:
    def __init__(self, job: Job, lanes: int = 1) -> None:
        self._lanes, job = lanes, job.with_threads(1) if lanes > 1 else job
        self.ledger, self.format, self.predictor = job.ledger, job.format(), job.predictor()
        #: The most bytes of results that a byte of input has given. None until a record has been computed.
        self._growth: float | None = None

    def run(self, parts: Sequence[Part]) -> Iterator[Part]:
        """Each part, once it is finished."""
        self.ledger.verify()
        with (
            closing(_ahead(lambda each: next(each, []), itertools.repeat(self._windows(parts)))) as windows,
            closing(_ahead(self._predict, itertools.takewhile(bool, windows), self._lanes)) as results,
        ):
            for part in parts:
                failures: list[tuple[str, str]] = []
                try:
                    files = self.format.write(part, self._sorted(part, results, failures), self.ledger.output)
                except OSError as error:
                    raise Error(f"cannot write to {self.ledger.output}: {error.strerror or error}") from error
                self.ledger.close(part.number, Receipt(files, failures))
                yield part

    def _windows(self, parts: Iterable[Part]) -> Iterator[list[Record]]:
        for part in parts:
            window, size = [], 0
            for record in self.format.read(part):
                window.append(record)
                size += _size(record)
                if self._growth is None or size * (1 + self._growth) >= WINDOW_BYTES:
                    yield window
                    window, size = [], 0
            if window:
                yield window

    def _predict(self, records: list[Record]) -> list[Result]:
        results = self.predictor.predict(records)
        sizes = [(_size(x), _size(y)) for x, y in zip(records, results) if not isinstance(y, Error)]
        if sizes:
            self._growth = max(self._growth or 0, *(made / max(given, 1) for given, made in sizes))
        return results

    def _sorted(
        self, part: Part, results: Iterator[list[Result]], failures: list[tuple[str, str]]
    ) -> Iterator[Window]:
        """The part's good results. The others are added to `failures`."""
        done = 0
        while done < part.size:
            window = list(enumerate(next(results), done))
            done += len(window)
            failures += [(self.format.label(part, n), str(y)) for n, y in window if isinstance(y, Error)]
            yield [(place, y) for place, y in window if not isinstance(y, Error)]
