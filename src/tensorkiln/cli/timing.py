"""The shapes that a command runs, and how long a call takes as a user makes it."""

import itertools
import time
from collections.abc import Callable, Mapping

from tensorkiln.errors import Error
from tensorkiln.ir import dims, sizing
from tensorkiln.ir.signature import Signature


def chosen_shapes(
    signature: Signature,
    asked: Mapping[str, tuple[int, ...]],
    profile: int | None,
    preferred: Callable[[dims.Symbol], int],
) -> dict[str, tuple[int, ...]]:
    """For every input. A dimension that `asked` leaves open has its `preferred` size, or a valid one near that."""
    profiles = signature.profiles or [signature.inputs]
    if profile is not None and profile >= len(profiles):
        raise Error(f"there is no profile {profile}: the engine has {len(profiles)}, numbered from 0")
    own = Signature(profiles[profile or 0], (), () if signature.profiles else signature.requirements)
    wanted = {symbol.name: preferred(symbol) for symbol in own.symbols}
    sizes = sizing.valid_sizes(own.requirements, wanted) or wanted
    for spec in own.inputs:
        atoms = map(dims.as_atom, spec.shape)
        sizes |= {s.name: n for s, n in zip(atoms, asked.get(spec.name, ())) if isinstance(s, dims.Symbol)}
    shapes = {spec.name: asked.get(spec.name, dims.resolve_shape(spec.shape, sizes)) for spec in own.inputs}
    (signature if profile is None else own).bind(shapes.values())
    return shapes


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
