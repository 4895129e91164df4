"""--report, as JSON or as a page."""

from __future__ import annotations

import json
import math
import sys
from argparse import Namespace
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln.benchmark.layers import step_times
from tensorkiln.cli.subject import Subject
from tensorkiln.files import replacing

if TYPE_CHECKING:
    from tensorkiln.blaming import Blame

_PROFILE_RUNS = 5


def check_name(args: Namespace) -> None:
    if args.report and not args.report.lower().endswith((".json", ".html")):
        args.parser.error("--report needs a name that ends in .json or .html")


def _finite(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, float):
        return value if math.isfinite(value) else sys.float_info.max
    if isinstance(value, Mapping):
        return {key: _finite(each) for key, each in value.items()}
    return [_finite(each) for each in value] if isinstance(value, list | tuple) else value


def _kernels(subject: Subject, feeds: Mapping[str, Any]) -> list[dict[str, Any]]:
    engine = subject.engine
    medians = np.median(step_times(engine, feeds, _PROFILE_RUNS), axis=1).tolist()
    return [
        {
            "nodes": step.nodes,
            "precision": step.precision,
            "why": step.why,
            "tactic": step.tactic,
            "ms": 1e3 * time,
        }
        for step, time in zip(engine.program.plan.steps, medians)
    ]


def write(
    report: Mapping[str, Any], subject: Subject | None, args: Namespace, blame: Blame | None = None
) -> None:
    """`subject` is None if our engine took no part."""
    if not args.report:
        return
    if subject:
        engine = subject.engine
        report = {
            "target": engine.target,
            "precision": engine.precision,
            "shares": engine.precision_plan.shares,
            **report,
        }
    if args.report.lower().endswith(".json"):
        text = json.dumps(_finite(report), indent=2) + "\n"
    else:
        from tensorkiln.blaming import blame_engine
        from tensorkiln.report.page import page

        blame = blame or (blame_engine(subject.build, subject.inputs.to_check()) if subject else None)
        content = {
            "model": args.model + f" against {args.against}" * bool(args.against),
            **(blame.report() | blame.depth() if blame else {}),
            **report,
        }
        if subject and blame:
            content["kernels"] = _kernels(subject, blame.feeds)
        text = page(_finite(content))
    with replacing(args.report) as file:
        file.write(text.encode())
