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

import platformdirs

from tensorkiln.errors import Error
from tensorkiln.files import replacing


class Cache:
    def __init__(self) -> None:
        self.folder = Path(os.environ.get("TENSORKILN_CACHE") or platformdirs.user_cache_dir("tensorkiln"))
        # It holds machine code, so only its owner may write to it.
        with suppress(OSError):
            self.folder.mkdir(0o700, parents=True, exist_ok=True)

    def get(self, key: str) -> tuple[Any, bytes] | None:
        """The JSON value and the bytes that were stored under `key`."""
        try:
            content = (self.folder / key).read_bytes()
        except OSError:
            return None
        if content[:4] != _checksum(key, content[4:]):
            return None
        header, _, payload = content[4:].partition(b"\n")
        return json.loads(header), payload

    def put(self, key: str, header: Any, payload: bytes = b"") -> None:
        content = json.dumps(header).encode() + b"\n" + payload
        # A full or read-only disk only makes the next build slower.
        with suppress(Error), replacing(self.folder / key, durable=False) as file:
            file.write(_checksum(key, content) + content)


def _checksum(key: str, content: bytes) -> bytes:
    return zlib.crc32(content, zlib.crc32(key.encode())).to_bytes(4, "little")
