"""Results that are kept on disk, so that an interrupted search can go on and a proof is made once."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorkiln.errors import Error
from tensorkiln.files import read_json, replacing


class Journal:
    """With no `path`, it lives in memory. The name of the file says what its results depend on."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._entries: dict[str, Any] = {}
        if path:
            with suppress(Error):
                self._entries = found if isinstance(found := read_json(path), dict) else {}
        self.resumed = len(self._entries)

    def get(self, *key: object) -> Any:
        return self._entries.get(json.dumps(key))

    def remember(self, compute: Callable[[], Any], *key: object) -> Any:
        if (text := json.dumps(key)) not in self._entries:
            self._entries[text] = compute()
            # A full or read-only disk only means that the work is done again.
            if self._path:
                with suppress(Error), replacing(self._path, durable=False) as file:
                    file.write(json.dumps(self._entries).encode())
        return self._entries[text]

    def close(self) -> None:
        if self._path:
            self._path.unlink(missing_ok=True)
