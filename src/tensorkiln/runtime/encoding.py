"""The records of an engine file as JSON, with their bytes and arrays set apart."""

import dataclasses
import json
import zlib
from typing import Any

import numpy as np

from tensorkiln.ir import dims, flow, types
from tensorkiln.ir.signature import IndexCheck, Requirement, Signature, TensorSpec
from tensorkiln.ir.types import Array
from tensorkiln.runtime.blueprint import Blueprint, WeightSpec
from tensorkiln.runtime.plan import Block, Code, Plan, Segment, Step, TensorMap, aligned

_RECORDS = {
    kind.__name__: kind
    for kinds in (
        (
            Blueprint,
            WeightSpec,
            Plan,
            Segment,
            Block,
            Step,
            TensorMap,
            Code,
            Signature,
            TensorSpec,
            Requirement,
            IndexCheck,
        ),
        (flow.Body, flow.Tap, flow.Run, flow.Read, flow.Let, flow.Measure, flow.Host, flow.If, flow.Loop),
    )
    for kind in kinds
}


class Encoder:
    """JSON, in which bytes and arrays are places among the blobs."""

    def __init__(self) -> None:
        self.blobs: list[Any] = []
        self.size = 0

    def _place(self, data: Any) -> list[int]:
        start, self.size = self.size, self.size + aligned(len(data))
        self.blobs += [data, bytes(self.size - start - len(data))]
        return [start, len(data)]

    def _record(self, value: Any) -> dict[str, Any]:
        match value:
            case bytes():
                return {"is": "bytes", "at": self._place(zlib.compress(value, 3))}
            case np.ndarray():
                at = self._place(value.reshape(-1).view(np.uint8))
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

    def __call__(self, value: Any) -> bytes:
        return json.dumps(value, default=self._record, separators=(",", ":")).encode()


def decoded(text: bytes, blobs: Array) -> Any:
    def record(given: dict[str, Any]) -> Any:
        kind, fields = given.pop("is", None), {name: _frozen(value) for name, value in given.items()}
        data = blobs[fields["at"][0] : sum(fields["at"])] if "at" in fields else blobs[:0]
        match kind:
            case None:
                return fields
            case "bytes":
                return zlib.decompress(data.data)
            case "array":
                return data.view(fields["dtype"]).reshape(fields["shape"])
            case "dtype":
                return types.named(fields["name"])
            case "sum":
                return dims.from_terms(fields["terms"])
            case "symbol":
                return dims.Symbol(*fields["of"])
            case "call":
                return dims.Call(*fields["of"])
        return _RECORDS[kind](**fields)

    return _frozen(json.loads(text, object_hook=record))


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
