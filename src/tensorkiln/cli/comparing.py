"""How `tensorkiln run` compares one runner with the next, and with saved outputs, as Polygraphy does."""

import itertools
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.accuracy.golden import Comparison
from tensorkiln.accuracy.tolerances import DEFAULTS, Tolerances
from tensorkiln.accuracy.verdict import Feeds
from tensorkiln.cli import output
from tensorkiln.cli.subject import Subject
from tensorkiln.data import polygraphy
from tensorkiln.errors import Error
from tensorkiln.ir.types import Array

Runner = Callable[[Feeds], Mapping[str, Array]]
Report = dict[str, Any]

_RULE_GROUPS = {"distance_metrics": ("l2", "cosine_similarity"), "quality_metrics": ("psnr", "snr")}
#: The rule that each setting belongs to, where the two differ in name.
_RULE_OF = dict.fromkeys(("atol", "rtol", "check_error_stat", "error_quantile"), "simple") | {
    "index_tolerance": "indices"
}


def tolerances_from(args: Namespace) -> Tolerances | None:
    """None if no flag asks for Polygraphy's rules."""
    settings = {name: dict(given) for name in DEFAULTS if (given := getattr(args, name))}
    implied = dict.fromkeys(_RULE_OF.get(name, name) for name in settings)
    named = dict.fromkeys(rule for name in args.compare for rule in _RULE_GROUPS.get(name, [name]))
    for rule in implied.keys() - named if named else ():
        output.note_no_effect(f"a limit for the rule {rule}", "--compare leaves that rule out")
    if not (named or implied or args.postprocess or args.infinities_compare_equal):
        return None
    return Tolerances(tuple(named or implied or ["simple"]), settings, args.infinities_compare_equal)


def compare(
    subject: Subject,
    runners: Mapping[str, Runner],
    saved: Sequence[polygraphy.Run],
    tolerances: Tolerances | None,
    limit: float | None,
) -> Report:
    """Each run with the next, which is its reference. Those from files come last.

    With no `tolerances` the verdict's rules judge, and `limit` is theirs in lower precision.
    """
    args = subject.args
    graph = subject.graph if subject.is_readable else None
    labels = [*runners, *(f"the saved '{name}'" for name, _ in saved)]
    comparisons = [
        Comparison(
            graph, subject.output_names, limit, tolerances, not args.no_shape_check, dict(args.postprocess)
        )
        for _ in labels[1:]
    ]
    shapes, passes = [], [0] * len(comparisons)
    for number, feeds in enumerate(subject.inputs.given()):
        if any(number >= len(each) for _, each in saved):
            raise Error(f"the saved outputs have {number} iterations, and there are more inputs than that")
        shapes.append({name: x.shape for name, x in feeds.items()})
        results = [*(run(feeds) for run in runners.values()), *(each[number] for _, each in saved)]
        passes = [
            n + each.add(feeds, *pair)
            for n, each, pair in zip(passes, comparisons, itertools.pairwise(results))
        ]
        if args.fail_fast and not all(comparison.passed for comparison in comparisons):
            break
    else:
        if (most := max((len(each) for _, each in saved), default=0)) > len(shapes):
            output.warn(
                f"the saved outputs have {most} iterations, and there are inputs for only {len(shapes)}"
            )
    subject.inputs.show(shapes)
    named = {
        name
        for given in (*(tolerances.settings.values() if tolerances else ()), dict(args.postprocess))
        for name in given
    }
    for name in sorted(named.difference([""], *(each.judged for each in comparisons))):
        output.warn(f"a flag names '{name}', which is not among the tensors that were compared")
    for comparison, pair, count in zip(comparisons, itertools.pairwise(labels), passes):
        _show(comparison, *pair, subject)
        rate = (
            f"Passed: {count}/{len(shapes)} iterations | Pass Rate: {100 * count / max(len(shapes), 1):.2f}%"
        )
        output.say(f"Accuracy Summary | {' vs. '.join(pair)} | {rate}")
    judged = [each.report() for comparison in comparisons for each in comparison.judged.values()]
    return {
        "passed": all(comparison.passed for comparison in comparisons),
        "outputs": judged,
        "not_compared": [x for each in comparisons for x in each.skipped],
    }


def _show(comparison: Comparison, runner: str, reference: str, subject: Subject) -> None:
    output.field("compared", f"{len(comparison.judged)} tensors of {runner} with {reference}")
    if skipped := list(comparison.skipped):
        output.field("left out", f"{len(skipped)} that {runner} does not have: {output.some(skipped)}")
    for name, other in comparison.renamed.items():
        output.warn(f"'{name}' is compared with '{other}', as {reference} has no tensor of that name")
    if disowned := list(comparison.disowned):
        output.field(
            "oracle",
            f"disagrees with {reference} too, first on '{output.printable(disowned[0])}'.\n"
            "The inputs or the model probably differ, unless that run is the one at fault.",
        )
    if not comparison.tolerances:
        output.judgements(comparison.judged.values(), subject.output_names)
        return
    shown, summary = output.telling(comparison.judged.values(), subject.output_names)
    for each in shown:
        word, style = ("PASSED", "green") if each.passed else ("FAILED", "red")
        output.say(f"{word} | Output: '{each.name}' | {each.note}", style)
    if summary:
        output.say(summary)
    if 0 < comparison.needed_atol < np.inf:
        output.say(f"For every tensor to pass, it would need --atol {comparison.needed_atol:g}")
