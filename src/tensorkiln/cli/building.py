"""From parsed flags to a built engine, for every command that builds one."""

import itertools
import os
import runpy
import time
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tensorkiln.cli import output
from tensorkiln.cli.flags import NamedShape
from tensorkiln.config import BuildConfig, Shapes
from tensorkiln.errors import Error
from tensorkiln.runtime.engine import Engine

if TYPE_CHECKING:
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
    return BuildConfig.parse(args.target, "fp16" if args.fp16 else "fp32", shapes)


def load_custom_operators(args: Namespace) -> None:
    for path in getattr(args, "custom_ops", ()):
        try:
            runpy.run_path(path)
        except Exception as error:  # It is the user's code.
            raise Error(f"cannot load {path}: {type(error).__name__}: {error}") from error


def refuse_build_flags(args: Namespace) -> None:
    if args.fp16 or args.target or args.min_shapes or args.opt_shapes or args.max_shapes:
        args.parser.error("an engine's target, precision and range of shapes were fixed when it was built")


def check_destination(path: str | None, *sources: str) -> None:
    """Fails before the work is done, and never lets an output replace what it was made from."""
    if path is None:
        return
    if not Path(path).parent.is_dir():
        raise Error(f"cannot write {path}: there is no folder {Path(path).parent}")
    if any(
        os.path.exists(path) and os.path.exists(source) and os.path.samefile(path, source)
        for source in sources
    ):
        raise Error(f"cannot write {path}: it is an input of this command\nChoose another name.")


def describe(engine: Engine) -> None:
    output.field("target", f"{engine.target}, {engine.precision}")


def build(graph: "Graph", target: "Target", config: BuildConfig) -> Engine:
    from tensorkiln.compiler import compile_graph

    output.field(
        "target", f"{target.name}, {config.precision}" + ("" if target.device else " (not present: untuned)")
    )
    start = time.perf_counter()
    with output.build_progress() as progress:
        engine = Engine(compile_graph(graph, target, config, progress))
    output.field("built", f"{len(engine.program.plan.steps)} steps in {time.perf_counter() - start:.1f} s")
    return engine
