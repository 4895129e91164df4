"""An inference on arrays of other libraries, on the GPU, or into the caller's own buffers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln.errors import Error
from tensorkiln.ir import dims, flow
from tensorkiln.ir.signature import check_names
from tensorkiln.ir.types import DType
from tensorkiln.runtime.dlpack import LEGACY_STREAM, DeviceArray, Tensor, borrowed
from tensorkiln.runtime.executor import Placement

if TYPE_CHECKING:
    from tensorkiln.runtime.engine import Engine


def are_plain(inputs: object) -> bool:
    """Whether none of them needs DLPack. What is no dict at all is left to the signature to refuse."""
    if type(inputs) is not dict and not isinstance(inputs, Mapping):
        return True
    return type(inputs) is np.lib.npyio.NpzFile or set(map(type, inputs.values())) <= {np.ndarray}


def _handle(stream: Any) -> int:
    """From a number, or a stream of PyTorch, CuPy or cuda.core."""
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    try:
        return int(getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))) or LEGACY_STREAM
    except (TypeError, ValueError) as error:
        raise Error(f"stream must be a CUDA stream or its handle, not {type(stream).__name__}") from error


def _span(x: Tensor) -> range:
    return (
        range(x.address, x.address + x.nbytes)
        if isinstance(x, DeviceArray)
        else range(*np.lib.array_utils.byte_bounds(x))
    )


def _overlap(a: Tensor, b: Tensor) -> bool:
    first, second = _span(a), _span(b)
    return max(first.start, second.start) < min(first.stop, second.stop)


def _check(name: str, buffer: Tensor, shape: tuple[int, ...], dtype: DType) -> None:
    if (buffer.dtype, buffer.shape) != (dtype, shape):
        have, want = (
            f"{kind}{dims.show(sizes)}" for kind, sizes in ((buffer.dtype, buffer.shape), (dtype, shape))
        )
        raise Error(f"the buffer for output '{name}' is {have}, and {want} is needed")


def copy(destination: Tensor, source: Tensor) -> None:
    if isinstance(destination, np.ndarray):
        destination[...] = np.asarray(source)
    else:
        from tensorkiln.runtime import device

        device.copy(destination, source)


def run(engine: Engine, inputs: Mapping[str, Any], outputs: Mapping[str, Any], stream: Any) -> dict[str, Any]:
    context, signature = engine.context, engine.program.plan.signature
    if not isinstance(inputs, Mapping) or not isinstance(outputs, Mapping):
        raise Error("inputs and outputs must be dicts of arrays by name")
    if stream is not None and context.stream is None:
        raise Error(f"the engine is for {engine.target}, so it takes no CUDA stream")
    handle = context.stream if stream is None else _handle(stream)
    feeds = {name: borrowed(x, f"input '{name}'", handle) for name, x in inputs.items()}
    check_names(outputs, [*(spec.name for spec in signature.outputs), *engine.taps], "output")
    buffers = {name: borrowed(y, f"output '{name}'", handle) for name, y in outputs.items()}
    for name, y in buffers.items():
        if not hasattr(outputs[name], "__dlpack__") or (isinstance(y, np.ndarray) and not y.flags.writeable):
            raise Error(f"the buffer for output '{name}' is not an array that can be written")
        if any(other is not name and _overlap(y, z) for other, z in buffers.items()):
            raise Error(f"the buffer for output '{name}' overlaps that of another")
    on_device = any(isinstance(x, DeviceArray) for x in feeds.values())
    if context.stream is None and (on_device or any(isinstance(y, DeviceArray) for y in buffers.values())):
        raise Error(
            f"the engine is for {engine.target}, and these arrays are on a GPU\nCopy them, or build for cuda."
        )

    steps, slots = context.plan.body.steps, context.plan.body.outputs
    if len(steps) == 1 and isinstance(step := steps[0], flow.Run) and sorted(slots) == sorted(step.results):
        arrays: list[Any] = signature.arrays(feeds, DeviceArray)
        sizes = engine.sizes_for(tuple([x.shape for x in arrays]))
        segment, names = (
            context.plan.segments[step.segment],
            dict(zip(slots, (spec.name for spec in signature.outputs))),
        )
        into: list[Tensor | None] = [None] * len(segment.checks)
        for slot, form in zip(step.results, segment.results(sizes)[len(into) :]):
            if (z := buffers.get(names[slot])) is not None:
                _check(names[slot], z, *form)
            # Kernels assume that what they write is dense, and apart from what they read.
            is_dense = isinstance(z, DeviceArray) or (
                z is not None and z.flags.c_contiguous and z.flags.aligned
            )
            into.append(z if z is not None and is_dense and not any(_overlap(x, z) for x in arrays) else None)
        try:
            placement = Placement(into, on_device, handle)
            found = context.checked_run(
                step.segment, [arrays[slot] for slot in step.inputs], sizes, placement=placement
            )
        finally:
            context.finish()
        by_slot = dict(zip(step.results, found))
        results: dict[str, Any] = {names[slot]: by_slot[slot] for slot in slots}
    else:
        # Branches and loops are decided on the host, so their tensors pass through it.
        context.wait(handle)
        results = engine.run_through({name: np.asarray(x) for name, x in feeds.items()})
        for name in (name for name in buffers if name in results):
            _check(name, buffers[name], results[name].shape, results[name].dtype)
        if on_device:
            results = {
                name: y if name in buffers else context.executor.owned(y, on_device=True)
                for name, y in results.items()
            }
    for name, y in buffers.items():
        if name in results:
            if results[name] is not y:
                copy(y, results[name])
            results[name] = outputs[name]
    return results
