"""Timing calls as a user makes them."""

import itertools
import time
from collections.abc import Callable, Mapping

from tensorkiln.data.generate import generate, typical_sizes
from tensorkiln.ir import dims
from tensorkiln.ir.signature import Signature, check_names
from tensorkiln.ir.types import Array


def timing_inputs(signature: Signature, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Array]:
    """Generated inputs of the given shapes. Dimensions that those leave open take the size that was tuned for."""
    check_names(shapes, [spec.name for spec in signature.inputs])
    sizes = typical_sizes(signature)
    for spec in signature.inputs:
        atoms = map(dims.as_atom, spec.shape)
        sizes |= {s.name: n for s, n in zip(atoms, shapes.get(spec.name, ())) if isinstance(s, dims.Symbol)}
    signature.bind(
        [shapes.get(spec.name, dims.resolve_shape(spec.shape, sizes)) for spec in signature.inputs]
    )
    return generate(signature, sizes)


def time_calls(call: Callable[[], object], warm_up: float, duration: float, iterations: int) -> list[float]:
    """Seconds for each call. All three limits are lower bounds."""

    def timed(seconds: float, count: int) -> list[float]:
        marks = [time.perf_counter()]
        while len(marks) <= count or marks[-1] - marks[0] < seconds:
            call()
            marks.append(time.perf_counter())
        return [end - start for start, end in itertools.pairwise(marks)]

    timed(warm_up, 1)
    return timed(duration, max(iterations, 1))
