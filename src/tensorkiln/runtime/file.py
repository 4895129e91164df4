"""The engine file. docs/engines.md gives the format.

Its blueprint and its weights are enough to build the engine again, and every release reads them. The compiled
part is read only by the runtime that wrote it.
"""

import dataclasses
import hashlib
import io
import os
import struct
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tensorkiln.errors import Error
from tensorkiln.files import PathLike, replacing
from tensorkiln.ir.types import Array
from tensorkiln.runtime.blueprint import Blueprint, checksum
from tensorkiln.runtime.encoding import Encoder, decoded
from tensorkiln.runtime.plan import ALIGNMENT, Code, Plan, Program, aligned

MAGIC = b"\x89TKILN\r\n"
VERSION = 1

Weights = tuple[tuple[str, Array | None], ...]

_PREFIX = struct.Struct("<8sII")
_SIZES = struct.Struct("<QQ")
_HEADER_START = _PREFIX.size + _SIZES.size
#: The checksum is taken over pieces of this size, so that several threads can read and check them.
_PIECE = 2**23
_WORTH_A_HANDLE = 2**22


class _Handle:
    """Keeps a file's content readable when its name is given to another file, or removed."""

    def __init__(self, file: BinaryIO) -> None:
        descriptor = os.dup(file.fileno())
        self.path = f"/proc/self/fd/{descriptor}"
        weakref.finalize(self, os.close, descriptor)


class LeftInFile:
    """The model's own weights, which running does not need. Once forgotten, they are read again when asked for."""

    def __init__(self, weights: Weights, handle: _Handle, identity: str, label: str) -> None:
        self._weights: Weights | None = weights
        self._handle, self._identity, self._label = handle, identity, label

    def forget(self) -> None:
        self._weights = None

    def __iter__(self) -> Iterator[tuple[str, Array | None]]:
        if (weights := self._weights) is not None:
            return iter(weights)
        with suppress(Error):
            if (again := read(self._handle.path)).identity == self._identity:
                return iter(again.weights)
        raise Error(
            f"the engine's original weights cannot be read again from {self._label}: was it written over?\n"
            "The engine still runs, but cannot be saved or rebuilt. Replace engine files by moving, not by copying."
        )


@dataclass(frozen=True)
class Stored:
    """A stripped file has None for the model's weights. `compiled` is None if another runtime wrote it."""

    blueprint: Blueprint
    weights: Weights
    compiled: tuple[Plan, tuple[Code, ...], Code | None] | None
    identity: str
    label: str
    handle: _Handle | None = None

    def program(self) -> Program:
        assert self.compiled is not None and not self.is_stripped
        plan, code, driver = self.compiled
        if self.handle is None or self.blueprint.refittable:
            return Program(plan, code, self.weights, driver, self.blueprint)
        # What kernels read as it is gets memory of its own, so that the copy of the file can be freed.
        blocks = (plan.blocks[number] for step in plan.steps for number in step.reads)
        in_use = {block.number for block in blocks if block.kind == "weight"}
        weights = tuple((name, np.array(x) if n in in_use else x) for n, (name, x) in enumerate(self.weights))
        return Program(
            plan, code, LeftInFile(weights, self.handle, self.identity, self.label), driver, self.blueprint
        )

    @property
    def is_stripped(self) -> bool:
        return any(array is None for _, array in self.weights)


@cache
def _runtime_digest() -> str:
    """Changes with the code that gives a compiled plan its meaning."""
    package = Path(__file__).parent.parent
    shared = (package / "ir" / f"{name}.py" for name in ("dims", "flow", "host", "signature"))
    sources = (path.read_bytes() for path in (*sorted((package / "runtime").glob("*.py")), *shared))
    return hashlib.blake2b(b"".join(sources), digest_size=8).hexdigest()


def _combined(checksums: Sequence[int]) -> int:
    return zlib.crc32(struct.pack(f"<{len(checksums)}I", *checksums))


def _checksum_of(parts: Sequence[Any]) -> int:
    checksums, room = [0], _PIECE
    for part in parts:
        view = memoryview(part)
        while len(view):
            if not room:
                checksums, room = [*checksums, 0], _PIECE
            piece, view = view[:room], view[room:]
            checksums[-1], room = zlib.crc32(piece, checksums[-1]), room - len(piece)
    return _combined(checksums)


def serialised(program: Program, strip: bool = False) -> list[Any]:
    """The file in pieces, which are not copies of the weights."""
    blueprint, encode = program.blueprint, Encoder()
    assert blueprint is not None
    weights: list[tuple[str, Array | None]] = [(name, np.asarray(array)) for name, array in program.weights]
    if strip:
        gone = {name: x for name, x in weights if name in blueprint.by_name and x is not None}
        specs = (
            dataclasses.replace(s, checksum=checksum(gone[s.name])) if s.name in gone else s
            for s in blueprint.weights
        )
        blueprint = dataclasses.replace(blueprint, weights=tuple(specs))
        weights = [(name, None if name in gone else array) for name, array in weights]
    compiled = encode([program.plan, program.code, program.driver])
    text = encode(
        {"blueprint": blueprint, "weights": weights, "runtime": _runtime_digest(), "compiled": compiled}
    )
    header = text.ljust(aligned(_HEADER_START + len(text)) - _HEADER_START)
    parts = [_SIZES.pack(_HEADER_START + len(header) + encode.size, len(header)), header, *encode.blobs]
    return [_PREFIX.pack(MAGIC, VERSION, _checksum_of(parts)), *parts]


def write(program: Program, path: PathLike, strip: bool = False) -> None:
    pieces = serialised(program, strip)
    with replacing(path) as file:
        file.writelines(pieces)


def is_engine(path: PathLike) -> bool:
    """Engines are known by their content, whatever their extension. TensorRT's count, to be refused by name."""
    try:
        with Path(path).open("rb") as file:
            return (start := file.read(len(MAGIC))) == MAGIC or _is_tensorrts(file, start)
    except OSError:
        return False


def _is_tensorrts(file: BinaryIO, start: bytes) -> bool:
    # Ultralytics puts the length of some JSON, and that JSON, before the plan.
    if start[4:6] == b'{"':
        file.seek(4 + int.from_bytes(start[:4], "little"))
        start = file.read(4)
    return start[:4] in (b"ftrt", b"ptrt")


def _checked_copy(file: BinaryIO, size: int) -> tuple[Array, int]:
    """The file is copied and not mapped, so that nothing that happens to it later can reach the engine."""
    memory = np.empty(size + ALIGNMENT, np.uint8)
    content = memory[-memory.ctypes.data % ALIGNMENT :][:size]

    def load(start: int) -> int:
        piece = content[start : start + _PIECE].data
        if isinstance(file, io.BytesIO):
            piece[:] = memoryview(file.getvalue())[start : start + _PIECE]
            return zlib.crc32(piece)
        return zlib.crc32(piece[: os.preadv(file.fileno(), [piece], start)])

    starts = range(_PREFIX.size, size, _PIECE)
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 8)) as pool:
        spread: Callable[..., Any] = pool.map if len(starts) > 1 else map
        return content, _combined(list(spread(load, starts)))


def read(source: PathLike | bytes) -> Stored:
    path = "the engine" if isinstance(source, bytes) else os.fspath(source)
    damaged = Error(f"{path} is truncated or damaged\nCopy it again, or rebuild it from the model.")
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
            if not (start := file.read(_HEADER_START)).startswith(MAGIC):
                kind = (
                    "is a TensorRT plan, which only TensorRT can run"
                    if _is_tensorrts(file, start)
                    else "is not a tensorkiln engine"
                )
                raise Error(
                    f"{path} {kind}\nBuild one from the ONNX model: tensorkiln build MODEL.onnx -o FILE"
                )
            if len(start) < _HEADER_START:
                raise damaged
            (_, version, expected), (size, header_size) = (
                _PREFIX.unpack_from(start),
                _SIZES.unpack_from(start, _PREFIX.size),
            )
            if version != VERSION:
                raise Error(
                    f"{path} has format version {version}, and this release reads {VERSION}\nUpgrade tensorkiln."
                )
            if size != file.seek(0, os.SEEK_END):
                raise damaged
            content, found = _checked_copy(file, size)
            handle = None if isinstance(source, bytes) or size < _WORTH_A_HANDLE else _Handle(file)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}\nGive the path of an engine file.") from error
    except MemoryError as error:
        raise Error(f"out of memory while reading {path}") from error
    if found != expected:
        raise damaged
    blobs = content[_HEADER_START + header_size :]
    header = decoded(text := content[_HEADER_START : _HEADER_START + header_size].tobytes(), blobs)
    compiled = decoded(header["compiled"], blobs) if header["runtime"] == _runtime_digest() else None
    return Stored(
        header["blueprint"],
        header["weights"],
        compiled,
        f"{found:08x}{hashlib.blake2b(text, digest_size=12).hexdigest()}",
        path,
        None if any(array is None for _, array in header["weights"]) else handle,
    )
