"""Refusing tensors that are too large, before any time or memory is spent on them."""

from collections.abc import Sequence

from tensorkiln.errors import Error
from tensorkiln.ir import dims
from tensorkiln.ir.builder import Builder
from tensorkiln.ir.graph import ancestry
from tensorkiln.ir.primitives import Weight
from tensorkiln.ir.signature import Requirement
from tensorkiln.ir.stage import Loops
from tensorkiln.schedule.kernels import Kernel

#: A constant may take this many bytes, or this many times the weights that it is derived from.
LARGEST_CONSTANT = 2**30
LARGEST_GROWTH = 16


def check_limits(kernels: Sequence[Kernel], largest_buffer: int) -> tuple[Requirement, ...]:
    """Raises for what is too large already, and returns what the dynamic sizes must keep to."""
    limits = Builder()
    for kernel in kernels:
        limits.origins = set(kernel.origins[-1:])
        for value in kernel.values:
            if (
                value.static
                and (nbytes := dims.resolve(value.size) * value.dtype.itemsize) > LARGEST_CONSTANT
            ):
                weights = sum(v.op.array.nbytes for v in ancestry([value]) if isinstance(v.op, Weight))
                if nbytes > LARGEST_GROWTH * weights:
                    raise Error(
                        f"{limits.where}: a constant would take {nbytes / 1e9:,.1f} GB, and the limit is 1 GiB"
                    )
        # A broadcast or a fill takes no memory, but a kernel still has to count through it.
        stage = kernel.stage
        loops = (stage.outer, stage.inner) if isinstance(stage, Loops) else ()
        for size in (
            *(value.size for value in kernel.values),
            *(dims.product(a.extent for a in axes) for axes in loops),
        ):
            try:
                limits.require(
                    largest_buffer - size,
                    f"a tensor on this target may have at most {largest_buffer:,} elements",
                    size,
                )
            except Error as error:
                raise Error(f"{limits.where}: {error}") from error
    return tuple(limits.requirements.values())
