"""The arguments of one launch on the GPU, as the driver takes them."""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from cuda.bindings import driver

from tensorkiln.ir import dims
from tensorkiln.ir.dims import Sizes
from tensorkiln.runtime.device import Memory, call, wait
from tensorkiln.runtime.dlpack import LEGACY_STREAM
from tensorkiln.runtime.plan import ALIGNMENT, Step, TensorMap

_Numbers = tuple[int, ...]


@functools.cache
def _zeros() -> Memory:
    memory = Memory(ALIGNMENT)
    call(driver.cuMemsetD8Async, memory.address, 0, memory.nbytes, LEGACY_STREAM)
    wait(LEGACY_STREAM)
    return memory


@functools.lru_cache(4096)
def _encoded(address: int, extents: _Numbers, strides: _Numbers, box: _Numbers, steps: _Numbers) -> Any:
    """A row of the box is as wide as the swizzle that shared memory has for it."""
    itemsize = strides[0]
    if min(extents) <= 0:
        # A map cannot be empty. Every element of one that was would be a zero.
        address, extents, strides = _zeros().address, (1,) * len(box), (ALIGNMENT,) * len(box)
    return call(
        driver.cuTensorMapEncodeTiled,
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * itemsize}"),
        len(box),
        address,
        [driver.cuuint64_t(extent) for extent in extents],
        [driver.cuuint64_t(stride) for stride in strides[1:]],
        [driver.cuuint32_t(length) for length in box],
        [driver.cuuint32_t(step) for step in steps],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{box[0] * itemsize}B"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


class Arguments:
    """`address` is that of their table.

    Triton follows each tensor map with its extents and strides, and the last argument with two pointers to scratch
    memory. Our kernels use none of those, so they are all one zero.
    """

    def __init__(self, step: Step, addresses: Mapping[int, int], sizes: Sizes, pacing: Sequence[int]) -> None:
        self.blocks, self._sizes = step.reads + step.writes, sizes
        words = [*(addresses[block] for block in self.blocks), *(sizes[s] for s in step.symbols), *pacing, 0]
        self._values = (ctypes.c_uint64 * len(words))(*words)
        *own, zero = (ctypes.addressof(self._values) + 8 * i for i in range(len(words)))
        self._maps: dict[int, TensorMap] = {}
        table: list[int] = []
        for each in step.maps:
            self._maps[len(table)] = each
            table += [zero] * each.parameters
        table += [*own, zero, zero]
        self._table = (ctypes.c_uint64 * len(table))(*table)
        self.address = ctypes.addressof(self._table)
        self._encodings: dict[int, Any] = {}
        for place in self._maps:
            self._encode(place)

    def _encode(self, place: int) -> None:
        given, sizes = self._maps[place], self._sizes
        address = self._values[given.read] + dims.resolve(given.offset, sizes)
        extents, strides = dims.resolve_shape(given.extents, sizes), dims.resolve_shape(given.strides, sizes)
        self._encodings[place] = _encoded(address, extents, strides, given.box, given.steps)
        self._table[place] = self._encodings[place].getPtr()

    def point(self, block: int, address: int) -> None:
        position = self.blocks.index(block)
        self._values[position] = address
        for place in (place for place, each in self._maps.items() if each.read == position):
            self._encode(place)
