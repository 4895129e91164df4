"""tensorkiln infer"""

import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from tensorkiln.cli import output
from tensorkiln.errors import Error
from tensorkiln.inference import cluster
from tensorkiln.inference.dataset import Part
from tensorkiln.inference.job import Job, Model, plan
from tensorkiln.inference.worker import Worker, lanes_for

_MOST_SHOWN = 20


def execute(args: Namespace) -> int:
    start = time.perf_counter()
    if args.ray is None:
        for flag in sorted({"--actors", "--gpus-per-actor"} & set(args.given)):
            output.note_no_effect(flag, "it is for --ray")
    elif args.custom_ops:
        raise Error(
            "--custom-ops does not reach Ray's workers\nInstall the operators on each node, as a plugin."
        )
    weights = Path(args.weights).absolute() if args.weights else None
    model = Model(Path(args.engine).absolute(), weights, args.target, args.threads, args.batch_size)
    job, parts = plan(model, Path(args.inputs).absolute(), Path(args.output).resolve(), args.part_size)
    ledger, total = job.ledger, sum(part.size for part in parts)
    with ledger.claimed(), ExitStack() as stack:
        left = ledger.reopened(parts, args.retry_failed)
        count = sum(part.size for part in left)
        output.field(
            "records", f"{total:,}" + f", of which {total - count:,} were done before" * (count < total)
        )
        if left:
            finished = _locally(job, left) if args.ray is None else _on_ray(job, left, args, stack)
            with output.record_progress(total - count, total) as advance:
                for part in finished:
                    advance(part.size)
        failed, first = ledger.list_failures(parts, _MOST_SHOWN)
    seconds = time.perf_counter() - start
    output.field("ran", f"{count:,} records in {seconds:.1f} s, {count / seconds:,.0f} a second")
    output.field("wrote", f"{total - failed:,} results to {args.output}")
    for record, error in first:
        output.complain(f"bad record: {record}: {error.splitlines()[0]}")
    if failed:
        output.complain(f"error: {failed:,} of {total:,} records failed; all are in {ledger.failures_path}")
    return int(failed > 0)


def _locally(job: Job, parts: Sequence[Part]) -> Iterator[Part]:
    worker = Worker(job, lanes_for(job, len(parts)))
    engine, obstacle = worker.predictor.engine, worker.predictor.batching.obstacle
    output.field("target", f"{engine.target}, {engine.precision}")
    output.field("batches", f"none, as {obstacle}" if obstacle else "of records with equal shapes")
    return worker.run(parts)


def _on_ray(job: Job, parts: Sequence[Part], args: Namespace, stack: ExitStack) -> Iterator[Part]:
    stack.enter_context(cluster.connected(args.ray or None))
    from tensorkiln.inference import distributed

    where = distributed.placement(job, len(parts), args.actors, args.gpus_per_actor)
    output.field("target", job.target)
    output.field("actors", f"{where.actors}, each with {where.cpus} CPU and {where.gpus:g} GPU")
    return distributed.run(job, parts, where)
