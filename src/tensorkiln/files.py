"""Reading a file with plain errors, and writing one so that readers see all of it or none of it."""

import hashlib
import json
import os
import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from tensorkiln.errors import Error

PathLike = str | os.PathLike[str]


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


def files_in(folder: Path, *suffixes: str) -> list[Path]:
    """In order, and without the hidden ones."""
    with reading(folder):
        return sorted(f for f in folder.iterdir() if f.suffix.lower() in suffixes and f.name[0] != ".")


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
