"""The cache's folder, reading text, and writing a file so that readers see all of it or none of it."""

import hashlib
import json
import os
import re
import secrets
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from tensorkiln.errors import Error

PathLike = str | os.PathLike[str]

_DEFAULT_CACHE_MIB = 2048
#: Only names of these forms are ever removed, as the cache's folder may be one that holds other files.
_ENTRY = r"(?:(?:kernel|model)-{0}|(?:search|calibration|batching)-{0}\.json|rebuilt-{0}-[\w-]+)".format(
    "[0-9a-f]{32}"
)
_OURS = rf"{_ENTRY}|\.{_ENTRY}\.[0-9a-f]{{8}}\.partial"
#: A model's files are read long after they were fetched, and a partial file is still being written.
_IN_USE_SECONDS = 3600


@contextmanager
def replacing(path: PathLike, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Yields a new file that takes the place of `path` only if the block finishes."""
    final = Path(path).resolve()
    partial = final.parent / f".{final.name[:100]}.{secrets.token_hex(4)}.partial"
    try:
        if final.exists() and not final.is_file():
            raise Error(f"cannot write {path}: it is not a regular file")
        with partial.open("xb") as file:
            try:
                yield file
                file.flush()
                if durable:
                    os.fsync(file.fileno())
                partial.replace(final)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def reading(path: PathLike, advice: str = "") -> Iterator[None]:
    """For a block that reads this file: what the system refuses becomes an `Error`."""
    try:
        yield
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}\n{advice}".strip()) from error


def own_file(path: PathLike, signature: str) -> Path:
    """`path`, unless another program's file is there: one that does not open with our `signature`."""
    start = b""
    with reading(path), suppress(FileNotFoundError), Path(path).open("rb") as file:
        start = file.read(256)
    return Path(path if not start.strip() or signature.encode() in start else f"{os.fspath(path)}.tensorkiln")


def read_bytes(path: PathLike, advice: str = "") -> bytes:
    with reading(path, advice):
        return Path(path).read_bytes()


def read_text(path: PathLike) -> str:
    try:
        with reading(path):
            return Path(path).read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise Error(f"{path} is not UTF-8 text") from error


def read_json(path: PathLike) -> Any:
    return parse_json(read_bytes(path), path)


def parse_json(content: bytes, label: PathLike) -> Any:
    try:
        return json.loads(content, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise Error(f"{label} is not valid JSON: {error}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is there twice")
    return found


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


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
