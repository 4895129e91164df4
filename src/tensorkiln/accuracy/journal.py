"""Results that are kept on disk, so that an interrupted search can go on and a proof is made once."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorkiln.files import digest


class Journal:
    """With no `path`, it lives in memory. The name of the file says what its results depend on.

    Each result is appended as a line of JSON. One that a kill cut short is passed over.
    """

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._entries: dict[str, Any] = {}
        with suppress(OSError):
            for line in path.read_bytes().splitlines() if path else ():
                with suppress(ValueError, TypeError):
                    self._entries.update(json.loads(line))
        self.resumed = len(self._entries)

    def get(self, *key: object) -> Any:
        return self._entries.get(digest(key))

    def remember(self, compute: Callable[[], Any], *key: object) -> Any:
        if (name := digest(key)) not in self._entries:
            self._entries[name] = compute()
            # A full or read-only disk only means that the work is done again.
            if self._path:
                with suppress(OSError), self._path.open("a") as file:
                    file.write("\n" + json.dumps({name: self._entries[name]}))
        return self._entries[name]

    def close(self) -> None:
        if self._path:
            self._path.unlink(missing_ok=True)
