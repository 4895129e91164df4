"""A job's parts on Ray Data. Each actor is a `Worker`, and only the parts' descriptions pass through Ray."""

import json
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import ray
from ray import data

from tensorkiln.errors import Error
from tensorkiln.inference.dataset import Part, Source
from tensorkiln.inference.job import Job
from tensorkiln.inference.worker import Worker

_MOST_BLOCKS = 10_000


class Placement(NamedTuple):
    """How many actors there are, and what each reserves."""

    actors: int
    cpus: int
    gpus: float


def placement(job: Job, parts: int, actors: int | None, gpus: float | None) -> Placement:
    """By default, as many actors as fit the cluster, each with one core, and a GPU if the target needs one."""
    cpus = job.model.threads or 1
    if gpus is None:
        gpus = float(job.target.startswith("cuda"))
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    room = sum(
        int(min(node.get("CPU", 0) / cpus, node.get("GPU", 0) / gpus if gpus else math.inf)) for node in nodes
    )
    if not room and not actors:
        raise Error(
            f"no node of the cluster has {cpus} CPUs and {gpus:g} GPUs for an actor\n"
            "Change --threads, --gpus-per-actor or --target; or give --actors, to wait for nodes that will join."
        )
    return Placement(min(actors or room, parts), cpus, gpus)


class _Actor:
    """Errors travel as results, so that they reach the user as they were written."""

    def __init__(self, job: Job) -> None:
        self.worker: Worker | Error
        try:
            self.worker = Worker(job)
        except Error as error:
            self.worker = error

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, list[Any]]:
        parts = [
            Part(number, tuple(Source(*each) for each in sources), start, size)
            for number, sources, start, size in map(json.loads, batch["item"])
        ]
        try:
            if isinstance(self.worker, Error):
                raise self.worker
            numbers, fault = [part.number for part in self.worker.run(parts)], ""
        except Error as error:
            numbers, fault = [-1], f"on the node {ray.util.get_node_ip_address()}: {error}"
        return {"number": numbers, "fault": [json.dumps(fault)] * len(numbers)}


def run(job: Job, parts: Sequence[Part], where: Placement) -> Iterator[Part]:
    """Each part, once it is finished. One that Ray repeats only writes the same files again."""
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    context = data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    by_number = {part.number: part for part in parts}
    described = data.from_items(
        list(map(json.dumps, parts)), override_num_blocks=min(len(parts), _MOST_BLOCKS)
    )
    finished = described.map_batches(
        _Actor,
        fn_constructor_args=[job.with_threads(where.cpus)],
        compute=data.ActorPoolStrategy(size=where.actors, max_tasks_in_flight_per_actor=2),
        batch_size=1,
        num_cpus=where.cpus,
        num_gpus=where.gpus,
    )
    try:
        for row in finished.iter_rows():
            if fault := json.loads(row["fault"]):
                raise Error(fault)
            if part := by_number.pop(row["number"], None):
                yield part
    except ray.exceptions.RayError as error:
        raise Error(f"Ray stopped the job: {error}\nRun the command again to resume.") from error
