"""From parsed flags to a build configuration, and checks on the files that a command will write."""

import fnmatch
import itertools
import os
import runpy
from argparse import Namespace
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from tensorkiln.cli import output
from tensorkiln.cli.flags.values import NamedShape
from tensorkiln.config import DEFAULT_CALIBRATION, DEFAULT_LEVEL, BuildConfig, Shapes, Tuning, joined_pins
from tensorkiln.data.samples import Script
from tensorkiln.errors import Error
from tensorkiln.ir import types
from tensorkiln.ir.signature import check_names
from tensorkiln.timing_cache import TimingCache

T = TypeVar("T")


def by_name(entries: Iterable[tuple[str, T]], names: Collection[str], kind: str = "input") -> dict[str, T]:
    """An entry is for a name, or for those that match it as a pattern and have no entry of their own."""
    exact, matched = dict[str, T](), dict[str, T]()
    for pattern, value in entries:
        if pattern in names:
            exact[pattern] = value
        elif found := [name for name in names if fnmatch.fnmatchcase(name, pattern)]:
            matched |= dict.fromkeys(found, value)
        else:
            check_names([pattern], names, kind)
    return matched | exact


def patterns(words: Sequence[str]) -> Sequence[str]:
    return ["*"] if list(words) == ["mark", "all"] else words


def matches(name: str, words: Sequence[str]) -> bool:
    return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for pattern in patterns(words))


def asked_ranges(args: Namespace, names: Collection[str], exact: Shapes) -> list[dict[str, Sequence[object]]]:
    """For each profile: a range where one is given, else the `exact` shape."""
    profiles = []
    groups: list[tuple[Sequence[NamedShape], ...]] = list(
        itertools.zip_longest(args.min_shapes or [[]], args.opt_shapes, args.max_shapes, fillvalue=[])
    )
    for number, given in enumerate(groups):
        if groups[1:] and not any(given):
            args.parser.error(
                f"profile {number} has no shapes, and profiles are numbered from 0 with no gaps"
            )
        low, usual, high = (by_name(each, names) for each in given)
        shapes: dict[str, Sequence[object]] = {**exact, **usual}
        for name in low | high:
            if not (name in low and name in high and name in shapes):
                args.parser.error(f"a range for '{output.printable(name)}' needs its min, opt and max shapes")
            shapes[name] = (low[name], shapes[name], high[name])
        profiles.append(shapes)
    return profiles


def element_type(name: str) -> types.DType:
    try:
        dtype = types.named(name.lower().replace("fp", "float").replace("bf16", "bfloat16"))
    except (TypeError, KeyError, AttributeError):
        dtype = None
    if dtype is None or not (types.is_plain(dtype) or types.is_float(dtype)):
        raise Error(
            f"{name!r} is not a type of input or output\nChoose one such as float32, float16 or int32."
        )
    return dtype


def _tuning(args: Namespace) -> Tuning:
    pools = dict(args.pools)
    for name in pools.keys() - {"workspace"}:
        output.warn(f"note: the pool {name} has no effect: it is a hint to TensorRT's kernels")
    timings = TimingCache()
    if args.load_timing_cache and not args.noBuilderCache:
        timings = TimingCache.load(args.load_timing_cache)
        if not os.path.exists(args.load_timing_cache) and args.load_timing_cache != args.save_timing_cache:
            output.warn(f"there is no timing cache at {args.load_timing_cache}")
    level = DEFAULT_LEVEL if args.level is None else args.level
    return Tuning(level, pools.get("workspace", args.workspace), timings, not args.noBuilderCache)


def config_from(args: Namespace, shapes: Sequence[Shapes]) -> BuildConfig:
    pins = joined_pins(args.layer_precisions, args.output_types)
    if args.strongly_typed and (args.types or args.precision_plan or pins):
        args.parser.error("a strongly typed build keeps the model's types, so it takes no other precision")
    if pins and args.precision_constraints == "none":
        output.warn("note: the layers' types are left out, as the precision constraints are `none`")
        pins = {}
    method = args.calibration_method or DEFAULT_CALIBRATION
    plan = Path(args.precision_plan) if args.precision_plan else "fp32"
    config = BuildConfig.parse(
        args.target, plan, shapes, args.max_error, pins, method, args.calibration_cache
    )
    return replace(
        config,
        permitted=config.permitted.union(args.types),
        refittable=args.refittable,
        obeys=args.precision_constraints == "obey",
        io_types=tuple((name, element_type(kind)) for name, kind in args.tensor_dtypes),
        tuning=_tuning(args),
    )


def check_nothing_is_built(args: Namespace) -> None:
    """For a saved engine."""
    fixed = (
        "min_shapes opt_shapes max_shapes types precision_plan layer_precisions output_types calibration_cache "
        "tensor_dtypes"
    )
    if any(getattr(args, name) for name in fixed.split()):
        args.parser.error("an engine's precision and range of shapes were fixed when it was built")
    tuned = "level pools workspace load_timing_cache save_timing_cache noBuilderCache calibration_method refittable"
    if any(getattr(args, name) for name in tuned.split()):
        output.warn("note: the flags for building have no effect on a saved engine")


def data_from(args: Namespace) -> list[str | Script]:
    script = args.data_loader_script
    if script and args.data_loader_func_name:
        script += f":{args.data_loader_func_name}"
    return [*args.load_inputs, *([Script(script)] if script else [])]


def load_custom_operators(paths: Iterable[str]) -> None:
    for path in paths:
        try:
            runpy.run_path(path)
        except Exception as error:  # It is the user's code.
            raise Error(f"cannot load {path}: {type(error).__name__}: {error}") from error


def check_destinations(args: Namespace, *paths: str | None, sources: Iterable[str] = ()) -> None:
    """Fails before the work is done, and never lets an output replace an input or another output."""
    named = (
        getattr(args, "model", None),
        args.data_loader_script,
        args.against,
        args.weights,
        args.calibration_cache,
    )
    taken = {os.path.realpath(x) for x in (*named, *args.load_inputs, *args.load_outputs, *sources) if x}
    # A plan or a timing cache may be written back over itself, but nothing else may replace it.
    rewritten = [
        (args.save_precision_plan, args.precision_plan),
        (args.save_timing_cache, args.load_timing_cache),
    ]
    kept = {os.path.realpath(old) for _, old in rewritten if old}
    for path, old in (*rewritten, *((path, None) for path in paths)):
        if path is None:
            continue
        if not Path(path).parent.is_dir():
            raise Error(f"cannot write {path}: there is no folder {Path(path).parent}")
        if os.path.realpath(path) in taken | (kept - {old and os.path.realpath(old)}):
            raise Error(
                f"cannot write {path}: it is an input or another output of this command\nChoose another name."
            )
        taken.add(os.path.realpath(path))
