"""Inputs that test something, for when the user has none."""

import numpy as np

from tensorkiln.errors import Error
from tensorkiln.ir import dims
from tensorkiln.ir.dims import Sizes, Symbol
from tensorkiln.ir.signature import Signature, TensorSpec
from tensorkiln.ir.types import BOOL, Array, is_float


def sizes_to_check(signature: Signature) -> list[dict[str, int]]:
    """Each profile's opt, min and max; and two valid sizes above 1 for each dimension that is unbounded."""

    def unbounded(symbol: Symbol, number: int, turn: int) -> int:
        # The second is odd and differs between symbols, which finds faults in tails and swapped axes.
        return 2 + turn % 2 if symbol.typical == 1 else symbol.typical if turn % 2 == 0 else 37 + 2 * number

    found = []
    for turn in range(3):
        for spread in (1, 0):
            wanted = {
                s.name: unbounded(s, spread * number, turn)
                if s.high == dims.MAX_SIZE
                else (s.typical, s.low, s.high)[turn]
                for number, s in enumerate(signature.symbols)
            }
            if signature.accepts(wanted):
                break
        # A profile's own sizes are never replaced: if the model refuses them, the user must hear of it.
        is_chosen = all(symbol.high < dims.MAX_SIZE for symbol in signature.symbols)
        sizes = wanted if is_chosen else signature.valid_sizes(wanted)
        if sizes is None:
            names = ", ".join(wanted)
            raise Error(f"found no sizes for {names} that the model accepts\nGive some with --input-shapes.")
        if sizes not in found:
            found.append(sizes)
    return found


def generate(signature: Signature, sizes: Sizes, seed: int = 0, positive: bool = False) -> dict[str, Array]:
    """Floats are standard normal, or with `positive` uniform between 0 and 1."""
    rng = np.random.default_rng(seed)
    return {
        spec.name: np.asarray(_values(spec, sizes, rng, positive), spec.dtype) for spec in signature.inputs
    }


def _values(spec: TensorSpec, sizes: Sizes, rng: np.random.Generator, positive: bool) -> Array:
    shape = dims.resolve_shape(spec.shape, sizes)
    if is_float(spec.dtype):
        return rng.random(shape) if positive else rng.standard_normal(shape)
    if spec.dtype != BOOL and (spec.table is not None or spec.dtype.itemsize == 1):
        limits = np.iinfo(spec.dtype)
        if spec.table is None:
            return rng.integers(limits.min, limits.max + 1, shape)
        return rng.integers(0, min(max(dims.resolve(spec.table, sizes), 1), limits.max), shape)
    # Other integers are mostly masks and counts. Each row starts with a 1, so that none is masked whole.
    mask = np.asarray(rng.random(shape) < 0.75)
    mask[(..., slice(1))[: 1 + bool(shape)]] = True
    return mask
