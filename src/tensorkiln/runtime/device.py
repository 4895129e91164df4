"""The CUDA driver, through cuda-bindings: the device, its memory, and errors as exceptions.

Everything happens in the primary context of device 0, which PyTorch and CuPy share. CUDA_VISIBLE_DEVICES
chooses which GPU that is.
"""

from __future__ import annotations

import ctypes
import itertools
import math
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from cuda.bindings import driver

from tensorkiln.errors import Error
from tensorkiln.ir.types import Array, DType
from tensorkiln.runtime import gpu
from tensorkiln.runtime.dlpack import LEGACY_STREAM, DeviceArray, Tensor

_POOLED_BYTES = 2**28


def call(function: Callable[..., Any], *args: Any) -> Any:
    results = function(*args)
    if not (status := results[0]):
        return results[1] if len(results) > 1 else None
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("the GPU has too little free")
    raise Error(f"CUDA failed in {function.__name__}: {status.name}")


@dataclass(frozen=True)
class Device:
    name: str
    capability: int
    shared_bytes: int
    multiprocessors: int
    context: Any
    has_pool: bool

    def __enter__(self) -> None:
        call(driver.cuCtxPushCurrent, self.context)

    def __exit__(self, *exception: object) -> None:
        driver.cuCtxPopCurrent()

    def release_with(self, owner: object, release: Callable[[Any], Any], handle: Any) -> None:
        """Calls release(handle) when `owner` is collected. At exit, the driver cleans up by itself."""

        def finish() -> None:
            with suppress(Error), self:
                release(handle)

        weakref.finalize(owner, finish).atexit = False


@cache
def current() -> Device:
    if not gpu.is_present():
        raise Error(
            "no NVIDIA GPU was found\n"
            "Use --target cpu. For a named architecture, such as cuda:sm_90, you can build an engine but not run it."
        )
    try:
        call(driver.cuInit, 0)
    except Error as error:
        raise Error(
            f"the NVIDIA driver does not start: {error}\nCheck nvidia-smi, or use --target cpu."
        ) from error
    if (version := call(driver.cuDriverGetVersion)) < 12030:
        raise Error(
            f"the NVIDIA driver is for CUDA {version // 1000}.{version % 1000 // 10}\nUpdate it to 12.3 or later."
        )
    device = call(driver.cuDeviceGet, 0)

    def attribute(name: str) -> int:
        return int(
            call(
                driver.cuDeviceGetAttribute,
                getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"),
                device,
            )
        )

    # Memory for results stays in the pool when it is freed, or each call would get it from the system again.
    pool = call(driver.cuDeviceGetDefaultMemPool, device) if attribute("MEMORY_POOLS_SUPPORTED") else None
    if pool:
        threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        kept = max(int(call(driver.cuMemPoolGetAttribute, pool, threshold)), _POOLED_BYTES)
        call(driver.cuMemPoolSetAttribute, pool, threshold, driver.cuuint64_t(kept))
    return Device(
        has_pool=bool(pool),
        name=call(driver.cuDeviceGetName, 256, device).partition(b"\0")[0].decode(),
        capability=10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
        context=call(driver.cuDevicePrimaryCtxRetain, device),
    )


class Memory:
    """On the device."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes, self.address = nbytes, int(call(driver.cuMemAlloc, max(nbytes, 1)))
        current().release_with(self, driver.cuMemFree, self.address)


class _Pooled:
    """For a result. Once it `is_shared`, work on any stream may be reading it when it is let go."""

    def __init__(self, nbytes: int, stream: int) -> None:
        self.address, self.is_shared = int(call(driver.cuMemAllocAsync, max(nbytes, 1), stream)), False
        self._device = current()

    def __del__(self) -> None:
        with suppress(Exception), self._device:  # At exit, anything may be gone already.
            if self.is_shared:
                driver.cuCtxSynchronize()
            driver.cuMemFreeAsync(self.address, LEGACY_STREAM)


def new_array(shape: tuple[int, ...], dtype: DType, stream: int | None = None) -> DeviceArray:
    """With a `stream`, it is for work on that stream, and is quicker to get."""
    nbytes = math.prod(shape) * dtype.itemsize
    memory = _Pooled(nbytes, stream) if stream and current().has_pool else Memory(nbytes)
    return DeviceArray(memory.address, shape, dtype, memory)


def address_of(array: Tensor) -> int:
    return array.address if isinstance(array, DeviceArray) else int(array.ctypes.data)


def wait(stream: int | None) -> None:
    with current():
        call(driver.cuStreamSynchronize, stream)


def copy(destination: Tensor, source: Tensor) -> None:
    """Between contiguous arrays anywhere, after what is on the default stream."""
    with current():
        if source.nbytes:
            call(
                driver.cuMemcpyAsync,
                address_of(destination),
                address_of(source),
                source.nbytes,
                LEGACY_STREAM,
            )
        call(driver.cuStreamSynchronize, LEGACY_STREAM)


class PinnedMemory:
    """On the host, where the device can copy to and from it directly."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes, self.address = nbytes, int(call(driver.cuMemAllocHost, max(nbytes, 1)))
        self.bytes: Array = np.asarray((ctypes.c_ubyte * nbytes).from_address(self.address), np.uint8)
        current().release_with(self, driver.cuMemFreeHost, self.address)


class Stream:
    def __init__(self) -> None:
        self.handle = call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        current().release_with(self, driver.cuStreamDestroy, self.handle)

    def wait(self) -> None:
        call(driver.cuStreamSynchronize, self.handle)

    def last_node(self) -> Any:
        """While it is being captured."""
        return driver.cuStreamGetCaptureInfo(self.handle)[4][0]


class Event:
    """A thread that waits for one which `sleeps` leaves its core to others."""

    def __init__(self, sleeps: bool = False) -> None:
        self.handle = call(driver.cuEventCreate, driver.CUevent_flags.CU_EVENT_BLOCKING_SYNC if sleeps else 0)
        current().release_with(self, driver.cuEventDestroy, self.handle)

    def record(self, stream: Any) -> None:
        call(driver.cuEventRecord, self.handle, stream)

    def wait(self) -> None:
        call(driver.cuEventSynchronize, self.handle)

    def since(self, earlier: Event) -> float:
        return float(call(driver.cuEventElapsedTime, earlier.handle, self.handle)) / 1000


class Graph:
    """What `enqueue` puts on the stream, captured to be replayed with one call."""

    def __init__(self, stream: Stream, enqueue: Callable[[], None]) -> None:
        self._stream = stream
        call(
            driver.cuStreamBeginCapture,
            stream.handle,
            driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED,
        )
        try:
            enqueue()
        finally:
            captured = call(driver.cuStreamEndCapture, stream.handle)
        # Its nodes are named by those of the graph that was captured.
        current().release_with(self, driver.cuGraphDestroy, captured)
        self._handle = call(driver.cuGraphInstantiate, captured, 0)
        current().release_with(self, driver.cuGraphExecDestroy, self._handle)

    def launch(self, stream: int | None = None) -> None:
        call(driver.cuGraphLaunch, self._handle, stream or self._stream.handle)

    def update(self, node: Any, parameters: Any) -> None:
        """Of one kernel, for later launches."""
        call(driver.cuGraphExecKernelNodeSetParams, self._handle, node, parameters)

    def time(self, count: int) -> list[float]:
        """Seconds on the device for each of `count` replays. One more before them hides the host's delay."""
        events = [Event() for _ in range(count + 1)]
        for event in events:
            self.launch()
            event.record(self._stream.handle)
        self._stream.wait()
        return [end.since(start) for start, end in itertools.pairwise(events)]
