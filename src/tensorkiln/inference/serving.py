"""An engine as a Ray Serve application. docs/datasets.md gives the protocol."""

import asyncio
import json
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from ray import serve
from starlette.requests import Request
from starlette.responses import Response

from tensorkiln.errors import Error
from tensorkiln.files import PathLike
from tensorkiln.inference.cluster import keep_replica_to_loopback
from tensorkiln.inference.predictor import Predictor
from tensorkiln.inference.records import Record, Result, storable
from tensorkiln.ir.signature import TensorSpec, check_names
from tensorkiln.ir.types import Array, is_any_float


class _Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def _answer(content: object, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")


def _described(spec: TensorSpec) -> dict[str, object]:
    shape = [size if isinstance(size, int) else str(size) for size in spec.shape]
    return {"name": spec.name, "dtype": spec.dtype.name, "shape": shape if spec.ranked else None}


def _array(value: object, spec: TensorSpec) -> Array:
    """JSON does not tell 1 from 1.0."""
    try:
        array = np.array(value)
    except ValueError as error:
        raise Error(f"input '{spec.name}' is not rectangular") from error
    return array.astype(np.float64) if array.dtype.kind in "iu" and is_any_float(spec.dtype) else array


def _leaves_are_numbers(value: object) -> bool:
    """NumPy would make room for the longest text in every element."""
    if not isinstance(value, list):
        return isinstance(value, int | float)
    return set(map(type, value)) <= {int, float, bool} or all(map(_leaves_are_numbers, value))


class Service:
    """One replica. Requests that arrive together are run together, and each gets its own result or error."""

    def __init__(
        self, engine: str, batch_size: int, wait_s: float, max_request_bytes: int, options: Mapping[str, Any]
    ) -> None:
        keep_replica_to_loopback()
        self.predictor = Predictor(engine, batch_size=batch_size, **options)
        self.max_request_bytes = max_request_bytes
        self._proven: Mapping[str, Array] | None = None
        # Each thread that calls an engine gets scratch memory of its own.
        self._thread = ThreadPoolExecutor(1)
        batched: Any = self._batched
        batched.set_max_batch_size(batch_size)
        batched.set_batch_wait_timeout_s(wait_s)

    @serve.batch
    async def _batched(self, records: list[Record]) -> list[Result]:
        return await self._run(records)

    async def _run(self, records: list[Record]) -> list[Result]:
        return await asyncio.wrap_future(self._thread.submit(self.predictor.predict, records))

    async def predict(self, record: Mapping[str, Array]) -> dict[str, Array]:
        """For other deployments, through a handle."""
        result: Result = await self._batched(record)
        if isinstance(result, Error):
            raise result
        self._proven = record
        return result

    async def check_health(self) -> None:
        """Serve replaces a replica for which this raises: one that can no longer answer what it once did."""
        if self._proven is not None:
            (result,) = await self._run([self._proven])
            if isinstance(result, Error):
                raise result

    async def __call__(self, request: Request) -> Response:
        route = request.url.path.removeprefix(request.scope.get("root_path", "")).strip("/")
        try:
            if route not in ("", "health"):
                raise _Refusal(404, "there is only POST / and GET /health")
            if request.method != (method := "GET" if route else "POST"):
                raise _Refusal(405, f"use {method}")
            return await (self._health() if route else self._infer(request))
        except _Refusal as refusal:
            return _answer({"error": str(refusal)}, refusal.status)
        except Error as error:
            return _answer({"error": str(error)}, 422)

    async def _health(self) -> Response:
        try:
            await self.check_health()
        except Error as error:
            raise _Refusal(503, f"the engine has stopped working: {error}") from error
        engine = self.predictor.engine
        ends = {"inputs": engine.inputs, "outputs": engine.outputs}
        return _answer({"target": engine.target} | {k: list(map(_described, v)) for k, v in ends.items()})

    async def _infer(self, request: Request) -> Response:
        body = bytearray()
        async for piece in request.stream():
            # Counted as it comes, since Content-Length may be absent.
            if len(body) + len(piece) > self.max_request_bytes:
                raise _Refusal(413, f"the request is larger than {self.max_request_bytes:,} bytes")
            body += piece
        outputs = await self.predict(await asyncio.to_thread(self._record, body))
        return await asyncio.to_thread(
            lambda: _answer({"outputs": {name: storable(y).tolist() for name, y in outputs.items()}})
        )

    def _record(self, body: bytearray) -> dict[str, Array]:
        specs = {spec.name: spec for spec in self.predictor.engine.inputs}
        try:
            content = json.loads(body)
            if not isinstance(content, dict) or not isinstance(inputs := content.get("inputs"), dict):
                raise _Refusal(400, 'the body must be {"inputs": {NAME: VALUES, ...}}')
            check_names(inputs, specs)
            if wrong := [name for name, value in inputs.items() if not _leaves_are_numbers(value)]:
                raise Error(f"input '{wrong[0]}' holds something other than numbers")
        except (ValueError, RecursionError) as error:
            raise _Refusal(400, f"the body is not valid JSON: {error}") from error
        return {name: _array(value, specs[name]) for name, value in inputs.items()}


def application(
    engine: PathLike,
    *,
    batch_size: int = 32,
    wait_s: float = 0.005,
    max_request_bytes: int = 2**23,
    replicas: int = 1,
    threads: int = 1,
    gpus: float = 0,
    **options: Any,
) -> Any:
    """For `ray.serve.run`. Every node must have the engine file at that path.

    batch_size, wait_s: a batch is run when it has this many requests, or its first has waited this long.
    threads, gpus: what each replica reserves.
    options: those of `tensorkiln.load`.
    """
    if min(batch_size, max_request_bytes, replicas, threads) < 1 or min(wait_s, gpus) < 0:
        raise Error("sizes and counts must be 1 or more, and wait_s and gpus 0 or more")
    deployment: Any = serve.deployment(
        name="tensorkiln",
        num_replicas=replicas,
        # One batch fills while another runs.
        max_ongoing_requests=2 * batch_size,
        ray_actor_options={"num_cpus": threads, "num_gpus": gpus},
    )(Service)
    path = os.path.abspath(engine)
    return deployment.bind(path, batch_size, wait_s, max_request_bytes, options | {"threads": threads})
