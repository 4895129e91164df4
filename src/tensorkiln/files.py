"""Where the cache is, reading text, and writing a file so that readers see all of it or none of it."""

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
        raise Error(f"cannot write {path}: {error.strerror}") from error


def own_file(path: PathLike, signature: str) -> Path:
    """`path`, unless another program's file is there: one that does not open with our `signature`."""
    try:
        with Path(path).open("rb") as file:
            start = file.read(256)
    except FileNotFoundError:
        return Path(path)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from error
    return Path(path if not start.strip() or signature.encode() in start else f"{os.fspath(path)}.tensorkiln")


def read_text(path: PathLike) -> str:
    try:
        return Path(path).read_text("utf-8-sig")
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise Error(f"{path} is not UTF-8 text") from error


def read_json(path: PathLike) -> Any:
    try:
        return json.loads(Path(path).read_bytes(), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not valid JSON: {error}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is there twice")
    return found


def cache_folder() -> Path:
    """It holds machine code, so only its owner may enter it."""
    import platformdirs  # Loading an engine does without it.

    folder = Path(os.environ.get("TENSORKILN_CACHE") or platformdirs.user_cache_dir("tensorkiln"))
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    return folder
