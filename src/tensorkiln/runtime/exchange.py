"""An inference on arrays of other libraries, on the GPU, or into the caller's own buffers."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensorkiln.errors import Error
from tensorkiln.ir import dims, flow
from tensorkiln.ir.dims import Sizes
from tensorkiln.ir.signature import check_names
from tensorkiln.ir.types import DType
from tensorkiln.runtime.dlpack import LEGACY_STREAM, DeviceArray, Tensor, borrowed
from tensorkiln.runtime.executor import Context, Placement, remember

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


class _Call(NamedTuple):
    """An inference that is one run of kernels, on arrays that have been checked. `names` are those of its results."""

    segment: int
    inputs: list[Any]
    sizes: Sizes
    placement: Placement
    names: list[str]

    def run(self, context: Context[Any], order: Sequence[str]) -> dict[str, Any]:
        try:
            found = dict(
                zip(
                    self.names,
                    context.checked_run(self.segment, self.inputs, self.sizes, True, self.placement),
                )
            )
        finally:
            context.finish()
        return found if len(order) == 1 else {name: found[name] for name in order}


def _identity(arrays: Mapping[str, Any], torch: Any) -> list[Any] | None:
    """All that the checks depend on; None unless each is on the GPU and can say that much without DLPack."""
    found: list[Any] = []
    for name, x in arrays.items():
        if type(x) is DeviceArray:
            found += name, x.address, x.shape, x.dtype
        elif torch and type(x) is torch.Tensor and x.is_cuda and x.is_contiguous():
            found += name, x.data_ptr(), x.shape, x.dtype
        else:
            return None
    return found


def run(engine: Engine, inputs: Mapping[str, Any], outputs: Mapping[str, Any], stream: Any) -> dict[str, Any]:
    """A call on the same device memory as an earlier one is not checked again, which DLPack makes slow."""
    context = engine.context
    if not (
        type(inputs) is type(outputs) is dict
        or (isinstance(inputs, Mapping) and isinstance(outputs, Mapping))
    ):
        raise Error("inputs and outputs must be dicts of arrays by name")
    if context.stream is None:
        if stream is not None:
            raise Error(f"the engine is for {engine.target}, so it takes no CUDA stream")
        return _checked_run(engine, inputs, outputs, None, None)
    torch, handle = sys.modules.get("torch"), context.stream if stream is None else _handle(stream)
    given, wanted = _identity(inputs, torch), _identity(outputs, torch)
    if not given or wanted is None:
        return _checked_run(engine, inputs, outputs, handle, None)
    if torch and torch.Tensor in map(type, (*inputs.values(), *outputs.values())):
        # On the stream that PyTorch is writing its tensors on, nothing need be waited for.
        theirs = torch._C._cuda_getCurrentRawStream(0) or LEGACY_STREAM
        if stream is not None and handle != theirs:
            return _checked_run(engine, inputs, outputs, handle, None)
        handle = theirs
    if (call := context.calls.get(key := (handle, *given, None, *wanted))) is None:
        return _checked_run(engine, inputs, outputs, handle, key)
    if len(outputs) == len(call.names) and context.run_again(call.placement):
        return {name: outputs[name] for name in engine.output_names}
    results: dict[str, Any] = call.run(context, engine.output_names)
    results.update(outputs)
    return results


def _buffers(engine: Engine, outputs: Mapping[str, Any], stream: int | None) -> dict[str, Tensor]:
    check_names(outputs, [*engine.output_names, *engine.taps], "output")
    buffers = {name: borrowed(y, f"output '{name}'", stream) for name, y in outputs.items()}
    for name, y in buffers.items():
        if not hasattr(outputs[name], "__dlpack__") or (isinstance(y, np.ndarray) and not y.flags.writeable):
            raise Error(f"the buffer for output '{name}' is not an array that can be written")
        if any(other is not name and _overlap(y, z) for other, z in buffers.items()):
            raise Error(f"the buffer for output '{name}' overlaps that of another")
    return buffers


def _direct_call(
    engine: Engine, feeds: Mapping[str, Tensor], buffers: Mapping[str, Tensor], stream: int | None
) -> _Call | None:
    """None if the host takes part in the inference."""
    plan = engine.context.plan
    steps, slots = plan.body.steps, plan.body.outputs
    if len(steps) != 1 or not isinstance(step := steps[0], flow.Run) or sorted(slots) != sorted(step.results):
        return None
    arrays: list[Any] = plan.signature.arrays(feeds, DeviceArray)
    sizes, segment = engine.sizes_for(tuple([x.shape for x in arrays])), plan.segments[step.segment]
    names = [engine.output_names[slots.index(slot)] for slot in step.results]
    into: list[Tensor | None] = [None] * len(segment.checks)
    for name, form in zip(names, segment.results(sizes)[len(into) :]):
        if (z := buffers.get(name)) is not None:
            _check(name, z, *form)
        # Kernels assume that what they write is dense, and apart from what they read.
        is_dense = isinstance(z, DeviceArray) or (z is not None and z.flags.c_contiguous and z.flags.aligned)
        into.append(z if z is not None and is_dense and not any(_overlap(x, z) for x in arrays) else None)
    placement = Placement(into, any(isinstance(x, DeviceArray) for x in arrays), stream)
    return _Call(step.segment, [arrays[slot] for slot in step.inputs], sizes, placement, names)


def _through_the_host(
    engine: Engine, feeds: Mapping[str, Tensor], buffers: Mapping[str, Tensor], stream: int | None
) -> dict[str, Any]:
    """Branches and loops are decided on the host, so their tensors pass through it."""
    engine.context.wait(stream)
    results = engine.run_through({name: np.asarray(x) for name, x in feeds.items()})
    for name in (name for name in buffers if name in results):
        _check(name, buffers[name], results[name].shape, results[name].dtype)
    if not any(isinstance(x, DeviceArray) for x in feeds.values()):
        return results
    return {
        name: y if name in buffers else engine.context.executor.owned(y, on_device=True)
        for name, y in results.items()
    }


def _unowned(arrays: Sequence[Any]) -> list[Any]:
    """A call that is remembered must not keep its arrays alive."""
    return [x and replace(x, owner=None) for x in arrays]


def _checked_run(
    engine: Engine, inputs: Mapping[str, Any], outputs: Mapping[str, Any], stream: int | None, key: Hashable
) -> dict[str, Any]:
    context, buffers = engine.context, _buffers(engine, outputs, stream)
    feeds = {name: borrowed(x, f"input '{name}'", stream) for name, x in inputs.items()}
    if context.stream is None and any(
        isinstance(x, DeviceArray) for x in (*feeds.values(), *buffers.values())
    ):
        raise Error(
            f"the engine is for {engine.target}, and these arrays are on a GPU\nCopy them, or build for cuda."
        )
    call = _direct_call(engine, feeds, buffers, stream)
    results = (
        call.run(context, engine.output_names) if call else _through_the_host(engine, feeds, buffers, stream)
    )
    if call and key and all(results[name] is y for name, y in buffers.items()):
        placement = call.placement._replace(into=_unowned(call.placement.into), is_standing=True)
        remember(context.calls, key, call._replace(inputs=_unowned(call.inputs), placement=placement))
    for name, y in buffers.items():
        if name in results:
            if results[name] is not y:
                copy(y, results[name])
            results[name] = outputs[name]
    return results
