"""The results of contests: in the build's timing cache first, and then in the disk cache."""

from collections.abc import Mapping
from typing import Any

from tensorkiln.config import Tuning
from tensorkiln.tuning.cache import Cache


class Records:
    """`fresh` has the keys of the contests that this build has run."""

    def __init__(self, tuning: Tuning, cache: Cache, device: str | None) -> None:
        self._contests, self._uses_cache = tuning.timings.contests, tuning.uses_cache
        self._cache, self._device = cache, device
        self.fresh: set[str] = set()

    def get(self, key: str) -> Mapping[str, Any] | None:
        if key not in self._contests and self._uses_cache and (kept := self._cache.get(key)):
            self._contests[key] = kept[0]
        return self._contests.get(key)

    def put(self, key: str, result: Mapping[str, Any]) -> None:
        self._contests[key] = {"device": self._device, **result}
        self._cache.put(key, self._contests[key])
        self.fresh.add(key)
