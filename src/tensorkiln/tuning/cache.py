"""The disk cache of compiled kernels and of the winners of contests.

Each entry is a file of its own, named by its key and moved into place whole, so builds that run at once or
are killed cannot damage it. An entry that fails its checksum is a miss.
"""

import json
import os
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorkiln.disk_cache import cache_folder, cache_limit, trim_cache
from tensorkiln.errors import Error
from tensorkiln.files import replacing


class Cache:
    def __init__(self) -> None:
        self.folder = cache_folder()
        # Trimming lists the folder, so it is done at the first write, and then for each sixteenth of the limit.
        self._allowance, self._until_trim = cache_limit() // 16, 0

    def get(self, key: str) -> tuple[Any, bytes] | None:
        """The JSON value and the bytes that were stored under `key`."""
        try:
            content = (path := self._path(key)).read_bytes()
        except OSError:
            return None
        with suppress(OSError):
            os.utime(path)
        if content[:4] != _checksum(key, content[4:]):
            return None
        header, _, payload = content[4:].partition(b"\n")
        return json.loads(header), payload

    def put(self, key: str, header: Any, payload: bytes = b"") -> None:
        content = json.dumps(header).encode() + b"\n" + payload
        # A full or read-only disk only makes the next build slower.
        with suppress(Error), replacing(self._path(key), durable=False) as file:
            file.write(_checksum(key, content) + content)
        self._until_trim -= len(content)
        if self._until_trim < 0:
            self._until_trim = self._allowance
            trim_cache()

    def _path(self, key: str) -> Path:
        return self.folder / f"kernel-{key}"


def _checksum(key: str, content: bytes) -> bytes:
    return zlib.crc32(content, zlib.crc32(key.encode())).to_bytes(4, "little")
