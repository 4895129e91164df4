"""From parsed flags to a built engine, for every command that builds one."""

import itertools
import os
import runpy
import time
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tensorkiln import api
from tensorkiln.cli import output
from tensorkiln.cli.flags import NamedShape
from tensorkiln.config import DEFAULT_CALIBRATION, BuildConfig, Shapes
from tensorkiln.errors import Error
from tensorkiln.runtime.engine import Engine

if TYPE_CHECKING:
    from tensorkiln.accuracy.search import Strategy
    from tensorkiln.building import Build
    from tensorkiln.data.samples import Script
    from tensorkiln.ir.graph import Graph
    from tensorkiln.targets.base import Target


def asked_shapes(args: Namespace) -> list[dict[str, Sequence[object]]]:
    """For each profile: a range where one is given, else the exact shape."""
    profiles = []
    given: tuple[list[NamedShape], ...]
    for given in itertools.zip_longest(
        args.min_shapes or [[]], args.opt_shapes, args.max_shapes, fillvalue=[]
    ):
        low, usual, high = map(dict, given)
        shapes: dict[str, Sequence[object]] = dict(args.shapes) | usual
        for name in low | high:
            if not (name in low and name in high and name in shapes):
                args.parser.error(f"a range for '{output.printable(name)}' needs its min, opt and max shapes")
            shapes[name] = (low[name], shapes[name], high[name])
        profiles.append(shapes)
    return profiles


def config_from(args: Namespace, shapes: Sequence[Shapes]) -> BuildConfig:
    if args.strongly_typed and (args.types or args.precision_plan or args.layer_precisions):
        args.parser.error("a strongly typed build keeps the model's types, so it takes no other precision")
    pins: dict[str, str] = {}
    for pattern, name in args.layer_precisions:
        pins.pop(pattern, None)  # The last entry wins, so order matters.
        pins[pattern] = name
    method = getattr(args, "calibration_method", DEFAULT_CALIBRATION)
    plan = Path(args.precision_plan) if args.precision_plan else "fp32"
    config = BuildConfig.parse(
        args.target, plan, shapes, args.max_error, pins, method, args.calibration_cache
    )
    return replace(config, permitted=config.permitted.union(args.types), refittable=args.refittable)


def data_from(args: Namespace) -> "list[str | Script]":
    from tensorkiln.data.samples import Script

    script = getattr(args, "data_loader_script", None)
    return [*getattr(args, "load_inputs", ()), *([Script(script)] if script else [])]


def load_custom_operators(args: Namespace) -> None:
    for path in getattr(args, "custom_ops", ()):
        try:
            runpy.run_path(path)
        except Exception as error:  # It is the user's code.
            raise Error(f"cannot load {path}: {type(error).__name__}: {error}") from error


def load_engine(path: str, args: Namespace) -> Engine:
    """Commands that only time or check an engine take one with invented ranges too."""
    shapes = args.min_shapes or args.opt_shapes or args.max_shapes
    precision = args.types or args.precision_plan or args.layer_precisions or args.calibration_cache
    if shapes or precision:
        args.parser.error("an engine's precision and range of shapes were fixed when it was built")
    engine = api.opened(path, args.weights, args.target)
    output.field("target", f"{engine.target}, {engine.precision}")
    output.precision(engine.blueprint)
    if args.save_precision_plan:
        engine.precision_plan.save(args.save_precision_plan)
    return engine


def check_destinations(args: Namespace, *paths: str | None) -> None:
    """Fails before the work is done, and never lets an output replace an input or another output."""
    named = ("model", "onnx", "loadEngine", "data_loader_script", "against", "weights", "calibration_cache")
    sources = [
        *(getattr(args, name, None) for name in named),
        *getattr(args, "load_inputs", ()),
        *getattr(args, "load_outputs", ()),
    ]
    taken = {os.path.realpath(source) for source in sources if source}
    # A plan may be written back over itself, but nothing else may replace it.
    for path, also_read in (
        (getattr(args, "save_precision_plan", None), None),
        *((path, getattr(args, "precision_plan", None)) for path in paths),
    ):
        if path is None:
            continue
        if not Path(path).parent.is_dir():
            raise Error(f"cannot write {path}: there is no folder {Path(path).parent}")
        if os.path.realpath(path) in (*taken, also_read and os.path.realpath(also_read)):
            raise Error(
                f"cannot write {path}: it is an input or another output of this command\nChoose another name."
            )
        taken.add(os.path.realpath(path))


def build(
    graph: "Graph",
    target: "Target",
    config: BuildConfig,
    args: Namespace,
    may_invent: bool = False,
    strategy: "Strategy | None" = None,
) -> "Build":
    from tensorkiln.building import Build

    output.field(
        "target", f"{target.name}, {config.precision}" + ("" if target.device else " (not present: untuned)")
    )
    start = time.perf_counter()
    with output.build_progress() as progress:
        build = Build(graph, target, config, data_from(args) or None, progress, may_invent, strategy)
        plan = build.engine.program.plan
    output.field("built", f"{len(plan.steps)} steps in {time.perf_counter() - start:.1f} s")
    output.precision(build.engine.blueprint)
    if args.save_precision_plan:
        build.plan.save(args.save_precision_plan)
    return build
