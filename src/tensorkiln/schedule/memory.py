"""The memory plan: buffers whose lifetimes do not overlap share a block."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

from tensorkiln.ir import dims
from tensorkiln.ir.dims import Dim

K = TypeVar("K", bound=Hashable)

#: How many of the most recently freed blocks are considered, which keeps planning linear.
_RECENT = 32


def share_blocks(uses: Sequence[Sequence[K]], nbytes: Mapping[K, Dim]) -> tuple[dict[K, int], list[Dim]]:
    """The block of each buffer in `nbytes`, and the size of each block. `uses` lists the buffers by step."""
    last_use = {buffer: step for step, buffers in enumerate(uses) for buffer in buffers}
    block_of: dict[K, int] = {}
    sizes: list[Dim] = []
    free: list[int] = []
    for step, buffers in enumerate(uses):
        planned = [buffer for buffer in dict.fromkeys(buffers) if buffer in nbytes]
        for buffer in planned:
            if buffer in block_of:
                continue
            # The block freed last is the likeliest to be in cache. Failing a fit, one is grown.
            recent, need = free[: -_RECENT - 1 : -1], nbytes[buffer]
            fitting = (block for block in recent if dims.at_most(need, sizes[block]))
            growing = (block for block in recent if dims.at_most(sizes[block], need))
            block = block_of[buffer] = next(fitting, next(growing, len(sizes)))
            if block == len(sizes):
                sizes.append(need)
            else:
                del free[len(free) - 1 - recent.index(block)]
                sizes[block] = dims.maximum(sizes[block], need)
        free += [block_of[buffer] for buffer in planned if last_use[buffer] == step]
    return block_of, sizes
