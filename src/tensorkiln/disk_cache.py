"""The cache's folder, and keeping it within its limit."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tensorkiln.errors import Error

_DEFAULT_CACHE_MIB = 2048
#: Only names of these forms are ever removed, as the cache's folder may be one that holds other files.
_ENTRY = r"(?:(?:kernel|model)-{0}|(?:search|calibration|batching)-{0}\.json|rebuilt-{0}-[\w-]+)".format(
    "[0-9a-f]{32}"
)
_OURS = rf"{_ENTRY}|\.{_ENTRY}\.[0-9a-f]{{8}}\.partial"
#: A model's files are read long after they were fetched, and a partial file is still being written.
_IN_USE_SECONDS = 3600


def cache_folder() -> Path:
    """It holds machine code, so only its owner may enter it."""
    import platformdirs  # Loading an engine does without it.

    folder = Path(os.environ.get("TENSORKILN_CACHE") or platformdirs.user_cache_dir("tensorkiln"))
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    return folder


class CacheEntry(NamedTuple):
    used: float
    size: int
    path: Path


def cache_limit() -> int:
    """In bytes."""
    if not (text := os.environ.get("TENSORKILN_CACHE_MIB") or str(_DEFAULT_CACHE_MIB)).isdecimal():
        raise Error(f"TENSORKILN_CACHE_MIB must be a whole number, not {text!r}")
    return int(text) * 2**20


def cache_entry(name: str) -> Path:
    """Where it is or will be. One that exists counts as just used, and for one that does not, room is made."""
    try:
        os.utime(path := cache_folder() / name)
    except OSError:
        trim_cache()
    return path


def cache_entries() -> list[CacheEntry]:
    """The least recently used first."""
    entries = []
    with suppress(OSError), os.scandir(cache_folder()) as found:
        for entry in found:
            if re.fullmatch(_OURS, entry.name) and not entry.is_symlink():
                with suppress(OSError):  # Another process may be trimming too.
                    path, status = Path(entry), entry.stat()
                    parts = [file.lstat() for file in path.rglob("*")] if entry.is_dir() else [status]
                    size = sum(max(part.st_size, 512 * part.st_blocks) for part in parts)
                    entries.append(CacheEntry(status.st_mtime, size, path))
    return sorted(entries)


def trim_cache() -> None:
    import shutil  # Loading an engine does without it.

    limit, entries = cache_limit(), cache_entries()
    excess = sum(entry.size for entry in entries) - limit
    for used, size, path in entries:
        if excess <= 0:
            return
        if (path.is_dir() or path.suffix == ".partial") and time.time() - used < _IN_USE_SECONDS:
            continue
        with suppress(OSError):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
            excess -= size
