"""tensorkiln run"""

import json
import statistics
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from rich.text import Text

from tensorkiln import api
from tensorkiln.accuracy.verdict import (
    DEFAULT_MAX_ERROR,
    Feeds,
    Verdict,
    generated_samples,
    given_samples,
    verify,
)
from tensorkiln.accuracy.witness import Witness
from tensorkiln.cli import building, output
from tensorkiln.cli.timing import time_calls, timing_inputs
from tensorkiln.data.stored import load_inputs
from tensorkiln.errors import Error
from tensorkiln.files import replacing
from tensorkiln.frontend.importer import import_model
from tensorkiln.frontend.source import read_model
from tensorkiln.ir.signature import Signature
from tensorkiln.ir.types import Array
from tensorkiln.runtime.file import is_engine
from tensorkiln.targets.choice import choose_target


def execute(args: Namespace) -> int:
    if args.report and not args.report.lower().endswith(".json"):
        args.parser.error("--report needs a name that ends in .json")
    for destination in (args.report, args.save_engine):
        building.check_destination(destination, args.model, *args.load_inputs)
    data = [load_inputs(path) for path in args.load_inputs]
    report = _run_engine_file(args, data) if is_engine(args.model) else _run_model(args, data)
    if args.report:
        with replacing(args.report) as file:
            file.write(json.dumps(report, indent=2).encode() + b"\n")
    return 0 if report["passed"] else 1


def _run_engine_file(args: Namespace, data: Sequence[Feeds]) -> dict[str, Any]:
    building.refuse_build_flags(args)
    if args.onnxrt or args.max_error is not None or args.save_engine:
        raise Error(f"{args.model} is an engine, and this needs the model\nRun the .onnx file in its place.")
    engine = api.load(args.model)
    building.describe(engine)
    return _uncompared(engine.run, engine.program.plan.signature, args, data)


def _run_model(args: Namespace, data: Sequence[Feeds]) -> dict[str, Any]:
    config = building.config_from(args, [_shapes_of(data) | asked for asked in building.asked_shapes(args)])
    target = choose_target(config.target, fall_back=not args.engine)
    model = read_model(args.model)
    graph = import_model(model, config.profiles)
    for feeds in data:
        graph.signature.bind([array.shape for array in graph.signature.arrays(feeds)])
    if args.onnxrt and not args.engine:
        output.field("target", "ONNX Runtime on the CPU")
        return _uncompared(Witness(model).run, graph.signature, args, data)

    engine = building.build(graph, target, config)
    if args.engine and not args.onnxrt:
        report = _uncompared(engine.run, graph.signature, args, data)
    else:
        report = _time(engine.run, graph.signature, args, data)
        max_error = DEFAULT_MAX_ERROR.get(config.precision) if args.max_error is None else args.max_error
        samples = given_samples(graph, data) if data else generated_samples(graph)
        with _blaming_generated_inputs(not data):
            verdict = verify(engine.run, model, graph, samples, max_error)
        source = ", ".join(args.load_inputs) or "generated (pass real inputs with --load-inputs)"
        _show(verdict, source)
        report = verdict.report() | report | {"data": source}
    if args.save_engine and report["passed"]:
        engine.save(args.save_engine)
    return report | {"target": engine.target, "precision": engine.precision}


def _shapes_of(data: Sequence[Feeds]) -> dict[str, Sequence[object]]:
    """The range that covers the given inputs, tuned for the first."""
    shapes: dict[str, Sequence[object]] = {}
    for name, first in data[0].items() if data else ():
        seen = np.array(
            [feeds[name].shape for feeds in data if name in feeds and feeds[name].ndim == first.ndim], int
        )
        shapes[name] = (seen.min(0).tolist(), first.shape, seen.max(0).tolist())
    return shapes


@contextmanager
def _blaming_generated_inputs(generated: bool) -> Iterator[None]:
    try:
        yield
    except Error as error:
        if not generated:
            raise
        raise Error(
            f"{error}\nThese inputs were generated. Pass ones that the model takes with --load-inputs."
        ) from error


Runner = Callable[[Feeds], Mapping[str, Array]]


def _time(run: Runner, signature: Signature, args: Namespace, data: Sequence[Feeds]) -> dict[str, Any]:
    feeds = data[0] if data else timing_inputs(signature, dict(args.shapes))
    with _blaming_generated_inputs(not data):
        seconds = time_calls(lambda: run(feeds), warm_up=0.05, duration=0.5, iterations=5)
    median = statistics.median(seconds) * 1e3
    shapes = output.shapes_text((name, array.shape) for name, array in feeds.items())
    output.field("latency", f"{median:.3g} ms (median of {len(seconds)}) at {shapes}")
    return {"latency_ms": median}


def _uncompared(run: Runner, signature: Signature, args: Namespace, data: Sequence[Feeds]) -> dict[str, Any]:
    report = _time(run, signature, args, data)
    for feeds in data[1:]:
        run(feeds)
    output.say("It ran, but nothing was compared: a verdict needs the ONNX model and both runners.", "yellow")
    return {"passed": True, "compared": False, "outputs": []} | report


def _show(verdict: Verdict, source: str) -> None:
    output.field(
        "data", "\n".join([source, *(output.shapes_text(shapes.items()) for shapes in verdict.shapes)])
    )
    output.field("witness", verdict.witness)
    if verdict.notes:
        output.field("note", "\n".join(map(output.printable, verdict.notes)))
    output.say()
    output.table(
        ["output", "error", "limit", "", ""],
        (
            [
                j.name,
                f"{j.error:.2g}",
                f"{j.limit:.2g}",
                Text("ok", "green") if j.passed else Text("WRONG", "red"),
                j.note,
            ]
            for j in verdict.outputs.values()
        ),
    )
    output.say()
    output.say(*(("PASSED", "bold green") if verdict.passed else ("FAILED", "bold red")))
