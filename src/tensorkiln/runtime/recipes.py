"""Which of a plan's setup steps must run again when some of its weights change."""

from collections import defaultdict
from collections.abc import Collection, Container

from tensorkiln.runtime.plan import Plan, Step


def to_replay(plan: Plan, changed: Collection[int], kept: Container[int]) -> list[Step]:
    """Those that depend on the `changed` blocks, and those that make what they read and is not `kept`.

    Blocks are reused within the setup, so dependencies go by the steps' numbers for their tensors.
    """
    writers: dict[int, list[int]] = defaultdict(list)
    stale: set[int] = set()
    pending: list[int] = []
    for number, step in enumerate(plan.setup):
        read, written = step.tensors[: len(step.reads)], step.tensors[len(step.reads) :]
        for tensor in written:
            writers[tensor].append(number)
        if not stale.isdisjoint(read) or any(block in changed for block in step.reads):
            stale.update(written)
            pending.append(number)
    needed: set[int] = set()
    while pending:
        if (number := pending.pop()) not in needed:
            needed.add(number)
            step = plan.setup[number]
            for block, tensor in zip(step.reads + step.writes, step.tensors):
                # A tensor that is written in parts needs all of them.
                if block not in kept or block in step.writes:
                    pending += writers[tensor]
    return [plan.setup[number] for number in sorted(needed)]
