"""Inputs that test something, for when the user has none."""

import itertools

import numpy as np

from tensorkiln.errors import Error
from tensorkiln.ir import dims, sizing
from tensorkiln.ir.dims import Sizes, Symbol
from tensorkiln.ir.signature import Signature, TensorSpec
from tensorkiln.ir.types import BOOL, Array, is_any_float, limits


def typical_sizes(signature: Signature) -> dict[str, int]:
    """Those that the engine is tuned for. They are valid unless none could be found."""
    preferred = sizing.typical(signature.symbols)
    return sizing.valid_sizes(signature.requirements, preferred) or preferred


def bounds_of(spec: TensorSpec) -> tuple[tuple[int, ...], ...]:
    """An input's min, opt and max shapes."""
    limits = list(map(dims.bounds, spec.shape))
    return (
        tuple(low for low, _ in limits),
        sizing.typical_shape(spec.shape),
        tuple(high for _, high in limits),
    )


def sizes_to_check(signature: Signature) -> list[dict[str, int]]:
    """Each profile's opt, min and max; and two valid sizes above 1 for each dimension that is unbounded."""
    found = []
    for specs, turn in itertools.product(signature.every_profile, range(3)):
        own = _sizes_for_turn(Signature(specs, (), signature.requirements), turn)
        if (sizes := signature.bind([dims.resolve_shape(spec.shape, own) for spec in specs])) not in found:
            found.append(sizes)
    return found


def _sizes_for_turn(signature: Signature, turn: int) -> Sizes:
    def size(symbol: Symbol, number: int) -> int:
        if symbol.high < dims.MAX_SIZE:
            return (symbol.typical, symbol.low, symbol.high)[turn]
        # The second is odd and differs between symbols, which finds faults in tails and swapped axes.
        return 2 + turn % 2 if symbol.typical == 1 else symbol.typical if turn % 2 == 0 else 37 + 2 * number

    for spread in (1, 0):
        wanted = {
            symbol.name: size(symbol, spread * number) for number, symbol in enumerate(signature.symbols)
        }
        # A profile's own sizes are never replaced: if the model refuses them, the user must hear of it.
        if all(s.high < dims.MAX_SIZE for s in signature.symbols) or not sizing.unmet(
            signature.requirements, wanted
        ):
            return wanted
    if (sizes := sizing.valid_sizes(signature.requirements, wanted)) is None:
        raise Error(
            f"found no sizes for {', '.join(wanted)} that the model accepts\nGive some with --input-shapes."
        )
    return sizes


def generate(signature: Signature, sizes: Sizes, seed: int = 0, positive: bool = False) -> dict[str, Array]:
    """Floats are standard normal, or with `positive` uniform between 0 and 1."""
    rng = np.random.default_rng(seed)
    return {
        spec.name: np.asarray(_values(spec, sizes, rng, positive), spec.dtype) for spec in signature.inputs
    }


def _values(spec: TensorSpec, sizes: Sizes, rng: np.random.Generator, positive: bool) -> Array:
    shape = dims.resolve_shape(spec.shape, sizes)
    if is_any_float(spec.dtype):
        return rng.random(shape) if positive else rng.standard_normal(shape)
    if spec.dtype != BOOL and (spec.table is not None or spec.dtype.itemsize == 1):
        low, high = map(int, limits(spec.dtype))
        if spec.table is None:
            return rng.integers(low, high + 1, shape)
        return rng.integers(0, min(max(dims.resolve(spec.table, sizes), 1), high), shape)
    # Other integers are mostly masks and counts. Each row starts with a 1, so that none is masked whole.
    mask = np.asarray(rng.random(shape) < 0.75)
    mask[(..., slice(1))[: 1 + bool(shape)]] = True
    return mask
