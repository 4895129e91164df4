"""Machine code for launches, compiled once and kept in the disk cache."""

from collections.abc import Callable, Iterable
from dataclasses import asdict

from tensorkiln.files import digest
from tensorkiln.runtime.plan import Code
from tensorkiln.targets.base import Candidate, Target
from tensorkiln.tuning.cache import Cache

#: Called with the name of a phase of the build, how much of it is done, and how much there is.
Progress = Callable[[str, int, int], None]


class Compiled(dict[str, Code]):
    """By the digests of the launches."""

    def __init__(self, target: Target, cache: Cache, progress: Progress) -> None:
        super().__init__()
        self._target, self._toolchain, self._cache, self._progress = target, target.toolchain, cache, progress
        self.driver = self._cached("driver") or self._keep("driver", target.driver())

    def _cached(self, key: str) -> Code | None:
        entry = self._cache.get(digest("code", self._toolchain, key))
        return Code(**entry[0], binary=entry[1]) if entry else None

    def _keep(self, key: str, code: Code | None) -> Code | None:
        if code:
            header = asdict(code)
            self._cache.put(digest("code", self._toolchain, key), header, header.pop("binary"))
        return code

    def add(self, candidates: Iterable[Candidate]) -> None:
        """Leaves out the launches that do not fit the hardware."""
        wanted = {x.digest: x for candidate in candidates for x in candidate if x.digest not in self}
        self.update({key: code for key in wanted if (code := self._cached(key))})
        missing = [launch for key, launch in wanted.items() if key not in self]
        for done, (launch, code) in enumerate(zip(missing, self._target.compile(missing))):
            self._progress("compiling kernels", done + 1, len(missing))
            if kept := self._keep(launch.digest, code):
                self[launch.digest] = kept

    def covers(self, candidate: Candidate) -> bool:
        return all(launch.digest in self for launch in candidate)
