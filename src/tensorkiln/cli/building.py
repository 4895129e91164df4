"""From parsed flags to a build configuration."""

import itertools
import os
import runpy
from argparse import Namespace
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from tensorkiln.cli import output, unused
from tensorkiln.cli.flags import own, polygraphy, trtexec
from tensorkiln.cli.flags.values import NamedShape
from tensorkiln.cli.names import by_name
from tensorkiln.config import (
    DEFAULT_CALIBRATION,
    DEFAULT_LEVEL,
    EIGHT_BITS,
    BuildConfig,
    Shapes,
    Tuning,
    joined_pins,
    type_named,
)
from tensorkiln.data.samples import Script
from tensorkiln.errors import Error
from tensorkiln.ir import types
from tensorkiln.timing_cache import TimingCache

#: Of the flags outside the sections on building, those that only a build reads.
_BUILD_ONLY = (
    "--trt-min-shapes --trt-opt-shapes --trt-max-shapes --tensor-dtypes --minShapes --optShapes --maxShapes "
    "--profile --inputIOFormats --outputIOFormats"
)
_ALSO_FOR_AN_ENGINE = "--target --max-error --save-precision-plan --strip-plan --custom-ops"


def _profiles(args: Namespace) -> list[tuple[Sequence[NamedShape], ...]]:
    """The min, opt and max shapes of each."""
    return list(
        itertools.zip_longest(args.min_shapes or [[]], args.opt_shapes, args.max_shapes, fillvalue=[])
    )


def _refuse_range(args: Namespace, name: str) -> None:
    args.parser.error(f"a range for '{output.printable(name)}' needs its min, opt and max shapes")


def asked_types(args: Namespace) -> set[str]:
    """Beside the model's own. What a plan holds is not known yet, so it counts as "auto"."""
    pins = joined_pins(args.layer_precisions, args.output_types)
    return {*args.types, *map(type_named, pins.values()), *["auto"] * bool(args.precision_plan)} - {"fp32"}


def may_take_eight_bits(args: Namespace) -> bool:
    return not asked_types(args).isdisjoint((*EIGHT_BITS, "auto"))


def check_usage(args: Namespace) -> None:
    """All that can be said of the flags for a build before the model is read."""
    profiles = _profiles(args)
    for number, (low, usual, high) in enumerate(profiles):
        if profiles[1:] and not (low or usual or high):
            args.parser.error(
                f"profile {number} has no shapes, and profiles are numbered from 0 with no gaps"
            )
        if (low or high) and not (low and high and (usual or args.shapes)):
            _refuse_range(args, (low or high)[0][0])
    has_pins = args.layer_precisions or args.output_types
    if args.strongly_typed and (args.types or args.precision_plan or has_pins):
        args.parser.error("a strongly typed build keeps the model's types, so it takes no other precision")
    if not has_pins and not args.precision_plan:
        unused.note(args, "no layer is given a type", "--precision-constraints --precisionConstraints")
    if args.precision_constraints == "none":
        unused.note(
            args,
            "the precision constraints are `none`",
            "--layer-precisions --layerPrecisions --layerOutputTypes",
        )
        args.layer_precisions = args.output_types = ()
    if not may_take_eight_bits(args):
        unused.note(args, "no layer may take 8 bits", "--calibration-method --calib-base-cls")
    if not asked_types(args):
        unused.note(args, "no lower precision is permitted", "--calibration-cache --calib")


def note_nothing_is_built(args: Namespace, why: str) -> None:
    sections = own.BUILDING, polygraphy.BUILDER, trtexec.PRECISION, trtexec.TUNING
    unused.note(args, why, *sections, _BUILD_ONLY, but=_ALSO_FOR_AN_ENGINE)


def asked_ranges(args: Namespace, names: Collection[str], exact: Shapes) -> list[dict[str, Sequence[object]]]:
    """For each profile: a range where one is given, else the `exact` shape."""
    profiles = []
    for given in _profiles(args):
        low, usual, high = (by_name(each, names) for each in given)
        shapes: dict[str, Sequence[object]] = {**exact, **usual}
        for name in low | high:
            if not (name in low and name in high and name in shapes):
                _refuse_range(args, name)
            shapes[name] = (low[name], shapes[name], high[name])
        profiles.append(shapes)
    return profiles


def element_type(name: str) -> types.DType:
    try:
        dtype = types.named(name.lower().replace("fp", "float").replace("bf16", "bfloat16"))
    except (TypeError, ValueError, SyntaxError):  # NumPy reads a comma as a list of fields.
        dtype = None
    if dtype is None or not (types.is_plain(dtype) or types.is_float(dtype)):
        raise Error(
            f"{name!r} is not a type of input or output\nChoose one such as float32, float16 or int32."
        )
    return dtype


def _tuning(args: Namespace) -> Tuning:
    pools = dict(args.pools)
    for name in pools.keys() - {"workspace"}:
        output.note_no_effect(f"the pool {name}", "it is a hint to TensorRT's kernels")
    timings = TimingCache()
    if args.load_timing_cache and not args.noBuilderCache:
        timings = TimingCache.load(args.load_timing_cache)
        if not os.path.exists(args.load_timing_cache) and args.load_timing_cache != args.save_timing_cache:
            output.warn(f"there is no timing cache at {args.load_timing_cache}")
    level = DEFAULT_LEVEL if args.level is None else args.level
    return Tuning(level, pools.get("workspace", args.workspace), timings, not args.noBuilderCache)


def config_from(args: Namespace, shapes: Sequence[Shapes]) -> BuildConfig:
    pins = joined_pins(args.layer_precisions, args.output_types)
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


def data_from(args: Namespace) -> list[str | Script]:
    script = args.data_loader_script
    if not script:
        unused.note(args, "there is no --data-loader-script", "--data-loader-func-name")
    elif args.data_loader_func_name:
        script += f":{args.data_loader_func_name}"
    return [*args.load_inputs, *([Script(script)] if script else [])]


def load_custom_operators(paths: Iterable[str]) -> None:
    for path in paths:
        try:
            runpy.run_path(path)
        except Exception as error:  # It is the user's code.
            raise Error(f"cannot load {path}: {type(error).__name__}: {error}") from error
