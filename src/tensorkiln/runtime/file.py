"""The engine file.

    magic (8 bytes), format version (u32), CRC-32 of all that follows (u32), file size (u64), header size (u64)
    header: the program as JSON, with each blob as its offset and size after the header
    blobs: machine code and weights, each aligned

Numbers are little-endian. The weights are the model's own, and are memory-mapped when the file is read.
"""

import dataclasses
import json
import mmap
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.errors import Error
from tensorkiln.files import PathLike, replacing
from tensorkiln.ir import dims, flow, types
from tensorkiln.ir.signature import IndexCheck, Requirement, Signature, TensorSpec
from tensorkiln.runtime.plan import Block, Code, Plan, Program, Segment, Step, aligned

MAGIC = b"\x89TKILN\r\n"
VERSION = 1

_PREFIX = struct.Struct("<8sII")
_SIZES = struct.Struct("<QQ")
_HEADER_START = _PREFIX.size + _SIZES.size
_RECORDS = {
    kind.__name__: kind
    for kind in (
        *(Program, Plan, Segment, Block, Step, Code, Signature, TensorSpec, Requirement, IndexCheck),
        *(flow.Body, flow.Tap, flow.Run, flow.Read, flow.Let, flow.Measure, flow.Host, flow.If, flow.Loop),
    )
}


def write(program: Program, path: PathLike) -> None:
    blobs: list[Any] = []
    end = 0

    def blob(data: Any) -> list[int]:
        nonlocal end
        start, end = end, end + aligned(len(data))
        blobs.extend([data, bytes(end - start - len(data))])
        return [start, len(data)]

    def encode(value: Any) -> dict[str, Any]:
        match value:
            case bytes():
                return {"is": "bytes", "at": blob(value)}
            case np.ndarray():
                at = blob(value.reshape(-1).view(np.uint8))
                return {"is": "array", "dtype": value.dtype, "shape": value.shape, "at": at}
            case np.dtype():
                return {"is": "dtype", "name": value.name}
            case dims.Poly():
                return {"is": "sum", "terms": list(value.terms.items())}
            case dims.Symbol():
                return {"is": "symbol", "of": [value.name, value.low, value.high, value.typical]}
            case dims.Call():
                return {"is": "call", "of": [value.fn, value.a, value.b]}
        return {"is": type(value).__name__} | {
            f.name: getattr(value, f.name) for f in dataclasses.fields(value)
        }

    text = json.dumps(program, default=encode, separators=(",", ":")).encode()
    header = text.ljust(aligned(_HEADER_START + len(text)) - _HEADER_START)
    parts = [_SIZES.pack(_HEADER_START + len(header) + end, len(header)), header, *blobs]
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    with replacing(path) as file:
        file.writelines([_PREFIX.pack(MAGIC, VERSION, checksum), *parts])


def is_engine(path: PathLike) -> bool:
    """Engines are known by their content, whatever their extension."""
    try:
        with Path(path).open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def read(path: PathLike) -> Program:
    try:
        with Path(path).open("rb") as file:
            if file.read(len(MAGIC)) != MAGIC:
                raise Error(
                    f"{path} is not a tensorkiln engine\nMake one with: tensorkiln build MODEL.onnx -o FILE"
                )
            content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}\nGive the path of an engine file.") from error
    damaged = Error(f"{path} is truncated or damaged\nCopy it again, or rebuild it from the model.")
    if len(content) < _HEADER_START:
        raise damaged
    (_, version, checksum), (size, header_size) = (
        _PREFIX.unpack_from(content),
        _SIZES.unpack_from(content, _PREFIX.size),
    )
    if version != VERSION:
        raise Error(
            f"{path} has format version {version}, and this release reads {VERSION}\nUpgrade tensorkiln."
        )
    if size != len(content) or checksum != zlib.crc32(content[_PREFIX.size :]):
        raise damaged
    blobs = content[_HEADER_START + header_size :]

    def decode(record: dict[str, Any]) -> Any:
        kind, fields = record.pop("is"), {name: _frozen(value) for name, value in record.items()}
        data = blobs[fields["at"][0] : sum(fields["at"])] if "at" in fields else b""
        match kind:
            case "bytes":
                return bytes(data)
            case "array":
                return np.frombuffer(data, fields["dtype"]).reshape(fields["shape"])
            case "dtype":
                return types.named(fields["name"])
            case "sum":
                return dims.from_terms(fields["terms"])
            case "symbol":
                return dims.Symbol(*fields["of"])
            case "call":
                return dims.Call(*fields["of"])
        return _RECORDS[kind](**fields)

    program: Program = json.loads(
        bytes(content[_HEADER_START : _HEADER_START + header_size]), object_hook=decode
    )
    return program


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
