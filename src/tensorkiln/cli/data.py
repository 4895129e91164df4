"""tensorkiln inspect data, data concat and data merge"""

import sys
from argparse import Namespace

import numpy as np

from tensorkiln.cli import output, unused
from tensorkiln.cli.destinations import check_destinations
from tensorkiln.data import polygraphy
from tensorkiln.data.polygraphy import Run, Tensors
from tensorkiln.data.stored import stored_inputs
from tensorkiln.errors import Error
from tensorkiln.ir import dims
from tensorkiln.ir.types import F64, Array

_BINS, _BAR = 10, 40


def _runs(path: str) -> list[Run]:
    """Inputs are one run with no name."""
    if polygraphy.holds_outputs(path):
        return polygraphy.load_runs(path)
    return [("", [feeds for _, feeds in stored_inputs(path, ())])]


def inspect(args: Namespace) -> int:
    if not args.show_values:
        unused.note(args, "there is no --show-values", "-n --line-width")
    for runner, iterations in _runs(args.path):
        title = f"Run Results of '{runner}'" if runner else "Data"
        output.say(f"==== {title} ({len(iterations)} iterations) ====", "bold")
        for number, tensors in enumerate(iterations if args.all else iterations[:1]):
            if len(iterations) > 1:
                output.say(f"-- Iteration: {number}")
            for name, x in tensors.items():
                _show(name, x, args)
    return 0


def _show(name: str, x: Array, args: Namespace) -> None:
    line, numbers = f"{name} [dtype={x.dtype}, shape={dims.show(x.shape)}]", np.zeros(0)
    if np.can_cast(x.dtype, F64, "same_kind"):
        numbers = x[np.isfinite(x)].astype(F64)
        if numbers.size:
            figures = {"mean": numbers.mean(), "std-dev": numbers.std(), "median": np.median(numbers)}
            figures |= {"min": numbers.min(), "max": numbers.max()}
            line += " | Stats: " + ", ".join(f"{label}={value:.5g}" for label, value in figures.items())
        line += f" | {np.isnan(x).sum()} NaN, {np.isinf(x).sum()} infinite" * (numbers.size < x.size)
    output.say(line)
    if args.show_values:
        items, width = (sys.maxsize if n < 0 else n for n in (args.num_items, args.line_width))
        shown = np.array2string(x, width, edgeitems=min(items, x.size), threshold=min(2 * items, x.size))
        for text in shown.splitlines():
            output.say(f"    {text}")
    if args.histogram and numbers.size:
        # Scaled, as the range of two finite numbers need not be finite.
        scaled = numbers / (peak := np.abs(numbers).max() or 1.0)
        counts, edges = np.histogram(
            scaled, _BINS if np.ptp(scaled) > 1e-12 else [scaled.min(), scaled.max()]
        )
        edges *= peak
        rows = zip(edges, edges[1:], counts.tolist())
        output.table(
            ["from", "to", "count", ""],
            ([f"{a:.3g}", f"{b:.3g}", str(n), "#" * -(-_BAR * n // counts.max())] for a, b, n in rows),
        )


def concat(args: Namespace) -> int:
    check_destinations(args, args.output, sources=args.paths)
    files = list(map(_runs, args.paths))
    for path, runs in zip(args.paths, files):
        if bool(runs[0][0]) != bool(files[0][0][0]):
            raise Error(
                f"{args.paths[0]} and {path} cannot be joined: one holds inputs, and the other outputs"
            )
        if len(runs) != len(files[0]):
            raise Error(
                f"{path} has the outputs of {len(runs)} runners, and {args.paths[0]} those of {len(files[0])}"
            )
    joined = polygraphy.joined(files)
    if joined[0][0]:
        polygraphy.save_runs(joined, args.output)
    else:
        polygraphy.save_inputs(joined[0][1], args.output)
    output.wrote(args.output)
    return 0


def merge(args: Namespace) -> int:
    check_destinations(args, args.output, sources=args.paths)
    merged: list[Tensors] = []
    for path in args.paths:
        for _, iterations in _runs(path):
            if merged and len(iterations) != len(merged):
                raise Error(f"{path} has {len(iterations)} iterations, and {args.paths[0]} has {len(merged)}")
            merged = [{**old, **new} for old, new in zip(merged or iterations, iterations)]
    polygraphy.save_inputs(merged, args.output)
    output.wrote(args.output)
    return 0
