"""What trtexec exports as JSON, and a trace for Chrome's viewer and Perfetto."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.benchmark.timeline import PHASES, Timeline
from tensorkiln.ir.types import Array

#: A viewer is slow with more.
_TRACED_INFERENCES = 2000


def times(timeline: Timeline) -> list[dict[str, float]]:
    keys = [f"{end}{phase}Ms" for phase in PHASES for end in ("start", "end")]
    keys += [f"{phase.lower()}Ms" for phase in PHASES[1:]] + ["latencyMs"]
    columns = [
        timeline.marks.reshape(-1, 2 * len(PHASES)),
        *map(timeline.spent, PHASES[1:]),
        timeline.latencies,
    ]
    return [dict(zip(keys, row)) for row in np.round(1e3 * np.column_stack(columns), 6).tolist()]


def layer_row(name: str, seconds: Array, total: float) -> dict[str, Any]:
    return {
        "name": name,
        "timeMs": 1e3 * float(seconds.sum()),
        "averageMs": 1e3 * float(seconds.mean()),
        "medianMs": 1e3 * float(np.median(seconds)),
        "percentage": 100 * float(seconds.sum()) / (total or 1),
    }


def profile(names: Sequence[str], spent: Array) -> list[dict[str, Any]]:
    """`spent` is [step, turn]. Steps that never ran are left out."""
    total = float(spent.sum())
    return [
        {"count": spent.shape[1]},
        *(layer_row(n, each, total) for n, each in zip(names, spent) if each.any()),
    ]


def outputs(tensors: Mapping[str, Array]) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "dimensions": "x".join(map(str, y.shape)),
            "values": (y + 0 if y.dtype == bool else y).ravel().tolist(),
        }
        for name, y in tensors.items()
    ]


def trace(timeline: Timeline, layers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A row for each phase of each stream; and one for the `layers` of a profile, laid end to end."""
    events: list[dict[str, Any]] = []
    rows: dict[str, int] = {}

    def add(row: str, name: str, start: float, length: float) -> None:
        place = {"pid": 1, "tid": rows.setdefault(row, len(rows) + 1)}
        events.append({"name": name, "ph": "X", "ts": 1e6 * start, "dur": 1e6 * length, **place})

    for stream, marks in zip(timeline.streams.tolist(), timeline.marks[:_TRACED_INFERENCES].tolist()):
        for phase, (start, end) in zip(PHASES, marks):
            if end > start:
                add(f"stream {stream}: {phase}", phase, start, end - start)
    start = float(timeline.marks[0, 2, 0])
    for layer in layers:
        add("kernels, timed one by one", layer["name"], start, layer["medianMs"] / 1e3)
        start += layer["medianMs"] / 1e3
    events += [
        {"name": "thread_name", "ph": "M", "pid": 1, "tid": n, "args": {"name": row}}
        for row, n in rows.items()
    ]
    return {"traceEvents": events, "displayTimeUnit": "ms"}
