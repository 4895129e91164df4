"""tensorkiln run"""

import itertools
import json
import statistics
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from rich.text import Text

from tensorkiln.accuracy.ties import recorder
from tensorkiln.accuracy.verdict import (
    Feeds,
    Verdict,
    generated_samples,
    given_samples,
    verify,
)
from tensorkiln.accuracy.witness import Witness
from tensorkiln.cli import building, output
from tensorkiln.cli.timing import time_calls, timing_inputs
from tensorkiln.data.samples import labelled
from tensorkiln.errors import Error, RangeError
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
    building.check_destinations(args, args.report, args.save_engine)
    report = _run_engine_file(args) if is_engine(args.model) else _run_model(args)
    if args.report:
        with replacing(args.report) as file:
            file.write(json.dumps(report, indent=2).encode() + b"\n")
    return 0 if report["passed"] else 1


def _given(args: Namespace, names: Sequence[str]) -> Iterator[tuple[str, Any]]:
    return labelled(building.data_from(args), names)


def _inputs(args: Namespace, signature: Signature) -> Iterator[Feeds]:
    """Read anew each time, so that they are never all in memory."""
    names = [spec.name for spec in signature.inputs]
    for label, feeds in _given(args, names):
        try:
            signature.bind([array.shape for array in signature.arrays(feeds)])
        except Error as error:
            raise Error(f"{label}: {error}") from error
        yield dict(zip(names, signature.arrays(feeds)))


def _run_engine_file(args: Namespace) -> dict[str, Any]:
    if args.onnxrt or args.max_error is not None or args.save_engine:
        raise Error(f"{args.model} is an engine, and this needs the model\nRun the .onnx file in its place.")
    engine = building.load_engine(args.model, args)
    return _uncompared(engine.run, engine.program.plan.signature, args)


def _run_model(args: Namespace) -> dict[str, Any]:
    config = building.config_from(args, building.asked_shapes(args))
    target, model = choose_target(config.target, fall_back=not args.engine), read_model(args.model)
    has_data = bool(building.data_from(args))
    if has_data:
        seen = _shapes_of(feeds for _, feeds in _given(args, model.input_names))
        config = building.config_from(args, [seen | asked for asked in building.asked_shapes(args)])
    graph = import_model(model, config.profiles)
    if has_data and not sum(1 for _ in _inputs(args, graph.signature)):
        raise Error("the sample data holds no samples")
    if args.onnxrt and not args.engine:
        output.field("target", "ONNX Runtime on the CPU")
        return _uncompared(Witness(model).run, graph.signature, args)

    build = building.build(graph, target, config, args, may_invent=True)
    engine = build.engine
    if args.engine and not args.onnxrt:
        report = _uncompared(engine.run, graph.signature, args)
    else:
        report = {}
        with suppress(RangeError):  # The verdict reports it.
            report = _time(engine.run, graph.signature, args)
        samples = (
            given_samples(graph, _inputs(args, graph.signature)) if has_data else generated_samples(graph)
        )
        with _blaming_generated_inputs(not has_data):
            verdict = verify(
                engine.run, model, graph, samples, build.max_error, recorder(graph, build.tapped)
            )
        source = ", ".join(filter(None, [*args.load_inputs, args.data_loader_script]))
        source = source or "generated (pass real inputs with --load-inputs)"
        _show(verdict, source)
        report = verdict.report() | report | {"data": source}
    if args.save_engine and report["passed"]:
        engine.save(args.save_engine)
    return report | {"target": engine.target, "precision": engine.precision, "shares": build.plan.shares}


def _shapes_of(data: Iterable[Any]) -> dict[str, Sequence[object]]:
    """The range that covers the given inputs, tuned for the first."""
    seen: dict[str, list[tuple[int, ...]]] = defaultdict(list)
    for feeds in data:
        for name, array in feeds.items() if isinstance(feeds, Mapping) else ():
            if isinstance(array, np.ndarray) and all(array.ndim == len(shape) for shape in seen[name][:1]):
                seen[name].append(array.shape)
    return {
        name: (tuple(map(min, zip(*all_))), all_[0], tuple(map(max, zip(*all_))))
        for name, all_ in seen.items()
    }


@contextmanager
def _blaming_generated_inputs(generated: bool) -> Iterator[None]:
    try:
        yield
    except Error as error:
        if not generated:
            raise
        raise type(error)(
            f"{error}\nThese inputs were generated. Pass ones that the model takes with --load-inputs."
        ) from error


Runner = Callable[[Feeds], Mapping[str, Array]]


def _time(run: Runner, signature: Signature, args: Namespace) -> dict[str, Any]:
    given = next(_inputs(args, signature), None)
    feeds = timing_inputs(signature, dict(args.shapes)) if given is None else given
    with _blaming_generated_inputs(given is None):
        seconds = time_calls(lambda: run(feeds), warm_up=0.05, duration=0.5, iterations=5)
    median = statistics.median(seconds) * 1e3
    shapes = output.shapes_text((name, array.shape) for name, array in feeds.items())
    output.field("latency", f"{median:.3g} ms (median of {len(seconds)}) at {shapes}")
    return {"latency_ms": median}


def _uncompared(run: Runner, signature: Signature, args: Namespace) -> dict[str, Any]:
    report = _time(run, signature, args)
    for feeds in itertools.islice(_inputs(args, signature), 1, None):
        run(feeds)
    output.say("It ran, but nothing was compared: a verdict needs the ONNX model and both runners.", "yellow")
    return {"passed": True, "compared": False, "outputs": []} | report


def _show(verdict: Verdict, source: str) -> None:
    counts = Counter(output.shapes_text(shapes.items()) for shapes in verdict.shapes)
    output.field(
        "data",
        "\n".join(
            [source, *(shapes + f" ({count} samples)" * (count > 1) for shapes, count in counts.items())]
        ),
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
