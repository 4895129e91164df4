"""How long a call takes as a user makes it."""

import itertools
import time
from collections.abc import Callable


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
