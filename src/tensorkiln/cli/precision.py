"""tensorkiln debug precision"""

import itertools
import os
import shlex
import statistics
from argparse import Namespace
from pathlib import Path
from typing import Any

from tensorkiln import __version__
from tensorkiln.accuracy.journal import Journal
from tensorkiln.accuracy.judges import Metric, top1_disagreement
from tensorkiln.accuracy.search import Prefix, Strategy
from tensorkiln.cli import output, reporting, unused
from tensorkiln.cli.check import Check, check_usage
from tensorkiln.cli.destinations import check_destinations
from tensorkiln.cli.flags.own import BOUNDS
from tensorkiln.cli.subject import Subject
from tensorkiln.cli.timing import time_calls
from tensorkiln.config import type_named
from tensorkiln.data.stored import scripted
from tensorkiln.disk_cache import cache_entry
from tensorkiln.errors import Error
from tensorkiln.files import digest
from tensorkiln.runtime.engine import Engine
from tensorkiln.targets.base import source_digest

#: Flags that change nothing about what a search finds.
_INCIDENTAL = (
    "parser",
    "given",
    "command",
    "output",
    "report",
    "save_precision_plan",
    "show_output",
    "save_debug_replay",
    "art_dir",
    "log_file",
)


def execute(args: Namespace) -> int:
    reporting.check_name(args)
    check_usage(args)
    if args.check:
        unused.note(args, "the check is the judge", "--metric --max-error")
    if not args.types and not args.precision_plan:
        args.types = ["auto"]
    stem = Path(args.model).stem
    args.output = args.output or f"{stem}.engine"
    plan_path = args.save_precision_plan or str(Path(args.output).with_suffix(".plan.json"))
    args.save_precision_plan = plan_path
    check_destinations(args, args.output, args.report)
    args.save_precision_plan = None
    subject = Subject(args)
    subject.require_a_model()
    subject.require_the_hardware()
    if args.precision and set(args.types) == {type_named(args.precision)}:
        flags = " ".join(f"--{name}" for name in args.types)
        raise Error(
            f"every layer may be {args.precision} already, so there is nothing to search\n"
            f"To see where error is made: tensorkiln debug blame {shlex.quote(args.model)} {flags}"
        )
    check = Check(subject, "polygraphy_debug.engine") if args.check else None
    subject.strategy = strategy = _strategy(subject, check)
    if strategy.journal.resumed:
        output.field("resumed", f"{strategy.journal.resumed} results of an interrupted search")
    build = subject.build
    if not build.search or not build.outcome:
        raise Error("the model draws random numbers, so no two runs of it can be compared")

    passed = build.outcome.strain <= 1
    subject.inputs.show()
    curve = _curve(subject)
    _conclude(subject, passed, check)
    build.plan.save(plan_path)
    build.engine.save(args.output, strip=args.strip_plan)
    output.field("wrote", f"{args.output} and {plan_path}")
    output.field("rebuild", _rebuild_command(subject, plan_path))
    report = {"passed": passed, "error": build.outcome.error, "curve": curve, "shares": build.plan.shares}
    reporting.write(report | {"limit": build.max_error, "data": subject.inputs.source}, subject, args)
    strategy.journal.close()
    output.outcome(passed)
    return 0 if passed else 1


def _metric(name: str | None) -> Metric | None:
    return None if name is None else top1_disagreement if name == "top1" else scripted(name, "metric")


def _strategy(subject: Subject, check: Check | None) -> Strategy:
    args, prefix = subject.args, None
    if args.mode or args.dir or args.precision:
        prefix = Prefix(type_named(args.precision or "fp32"), args.dir == "reverse", args.mode == "linear")
    feeds = subject.inputs.first()

    def latency(engine: Engine) -> float:
        if engine.target.startswith("cuda"):
            return sum(statistics.median(engine.context.time(*run, 50)) for run in engine.trace(feeds))
        return statistics.median(time_calls(lambda: engine.run_unwatched(feeds), 0.05, 0.3, 5))

    def checked(engine: Engine) -> bool:
        assert check is not None
        return check.passes(engine.blueprint.choices, lambda: engine.save(check.path))

    journal = Journal(cache_entry(f"search-{_identity(subject)}.json"))
    return Strategy(_metric(args.metric), checked if check else None, prefix, True, latency, journal)


def _identity(subject: Subject) -> str:
    """Changes with the flags, the target, and any file that the flags name."""
    flags = {name: value for name, value in vars(subject.args).items() if name not in _INCIDENTAL}
    words = [word for value in flags.values() for word in (value if isinstance(value, list) else [value])]
    paths = [
        Path(part)
        for word in words
        if isinstance(word, str)
        for part in (word, word.rpartition(":")[0])
        if part
    ]
    files = [
        f
        for path in paths
        if os.path.exists(path)
        for f in (sorted(path.iterdir()) if path.is_dir() else [path])
    ]
    stamps = [(f.resolve(), f.stat().st_size, f.stat().st_mtime_ns) for f in files if f.is_file()]
    model = subject.graph.outline.fingerprint
    return digest(
        flags, stamps, model, subject.target.name, subject.target.device, __version__, source_digest()
    )


def _curve(subject: Subject) -> list[dict[str, Any]]:
    """Each engine that was tried, and the one in the highest precision, by latency."""
    build = subject.build
    assert build.search is not None
    points = sorted(build.search.with_the_best(), key=lambda point: point.seconds or 0.0)
    curve: list[dict[str, Any]] = [
        {
            "ms": 1e3 * (point.seconds or 0.0),
            "error": point.outcome.error,
            "passed": point.outcome.strain <= 1,
            "chosen": point.levels == build.levels,
            "products": build.plan_for(point.levels).summary,
        }
        for point in points
    ]
    output.say()
    output.table(
        ["latency", "error", "", "products"],
        (
            [
                f"{p['ms']:.3g} ms",
                f"{p['error']:.2g}",
                "chosen" if p["chosen"] else "ok" if p["passed"] else "fails",
                p["products"],
            ]
            for p in curve
        ),
    )
    output.say()
    return curve


def _conclude(subject: Subject, passed: bool, check: Check | None) -> None:
    build, search = subject.build, subject.build.search
    assert search and build.outcome
    if check and not passed:
        lines = [line for line in check.last_output.splitlines() if line.strip()]
        telling = [line for line in lines if "would need" in line][-3:] or lines[-5:]
        output.field("check", "\n".join(["fails with every layer in its highest precision:", *telling]))
    elif not passed:
        output.field(
            "budget",
            f"{build.max_error:g} cannot be met. The best error reached is {build.outcome.error:.2g}.",
        )
    elif search.confirmation:
        count, error = len(search.held), search.confirmation.error
        output.field("confirmed", f"error {error:.2g} on {count} samples that the search did not use")
    elif not check:
        output.field("confirmed", "on no other samples: the search had to use them all")


def _rebuild_command(subject: Subject, plan_path: str) -> str:
    args = subject.args
    is_invented = subject.engine.blueprint.invented_ranges
    words = ["tensorkiln", "run" if is_invented else "build", args.model, "--target", subject.engine.target]
    words += ["--precision-plan", plan_path, *["--refittable"] * args.refittable]
    for flag, values in (
        ("--custom-ops", args.custom_ops),
        ("--tensor-dtypes", map(":".join, args.tensor_dtypes)),
        ("--external-data-dir", filter(None, [args.external_data_dir])),
    ):
        words += [word for value in values for word in (flag, value)]
    profiles = [profile for profile in subject.config.profiles if profile]
    is_fixed = len(profiles) == 1 and all(each.min == each.max for each in profiles[0].values())
    flags = ["--input-shapes"] if is_fixed else [f"--trt-{bound}-shapes" for bound in BOUNDS]
    for profile, (number, flag) in itertools.product(profiles, enumerate(flags)):
        words += [flag, *(output.shapes_text([(name, each[number])]) for name, each in profile.items())]
    return shlex.join([*words, "--save-engine" if is_invented else "-o", args.output])
