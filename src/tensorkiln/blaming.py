"""From a build, or another runtime's saved tensors, to the verdict on one input and the nodes at fault."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass

from tensorkiln.accuracy.judges import Feeds
from tensorkiln.accuracy.measure import Judgement, Truth, judge
from tensorkiln.accuracy.ties import recorder
from tensorkiln.accuracy.truth import truths
from tensorkiln.blame.culprits import Culprit, find_culprits
from tensorkiln.blame.observed import Observed, span
from tensorkiln.blame.pairing import Pairing
from tensorkiln.blame.trace import Trace
from tensorkiln.building import Build
from tensorkiln.errors import Error, RangeError
from tensorkiln.ir.graph import Graph
from tensorkiln.ir.types import is_float

#: The first of this many samples that fails is the one that is looked into; or else the very first.
MOST_SAMPLES = 16


@dataclass(frozen=True)
class Blame:
    """`sample` is the number of the `feeds`, and `judged` the verdict on its outputs."""

    sample: int
    feeds: Feeds
    judged: Sequence[Judgement]
    culprits: Sequence[Culprit]
    trace: Trace

    @property
    def passed(self) -> bool:
        return all(each.passed for each in self.judged) and not self.culprits

    def report(self) -> dict[str, object]:
        outputs, culprits = [each.report() for each in self.judged], list(map(asdict, self.culprits))
        return {
            "passed": self.passed,
            "outputs": outputs,
            "culprits": culprits,
            "not_examined": sorted(self.trace.left_out),
            "sample": self.sample,
        }

    def depth(self) -> dict[str, object]:
        """For each tensor that was compared: its node, its errors and its histogram."""
        producers = self.trace.observed.outline.producers
        rows = ((producers[row.theirs], row) for row in self.trace.rows.values() if row.histogram)
        return {
            "tensors": [vars(row) | {"name": row.theirs, "node": n.name, "op": n.op_type} for n, row in rows]
        }


def _paired(true: Iterable[str], ours: Iterable[str], what: str, label: str) -> dict[str, str]:
    """By name, or else by position."""
    true, ours = list(true), list(ours)
    spare = [name for name in ours if name not in true]
    if sum(name not in ours for name in true) > len(spare):
        raise Error(
            f"the {what} of {label} ({', '.join(true)}) do not pair with the model's ({', '.join(ours)})"
        )
    return {name: name if name in ours else spare.pop(0) for name in true}


def _judged(
    found: Feeds, truth: Mapping[str, Truth], ends: Mapping[str, str], limit: float | None
) -> list[Judgement]:
    pairs = ((ends[name], each) for name, each in truth.items() if ends[name] in found)
    with_types = (
        (n, found[n].astype(t.own.dtype) if is_float(found[n].dtype) else found[n], t) for n, t in pairs
    )
    return [judge(name, y, each, limit) for name, y, each in with_types]


def blame_engine(build: Build, samples: Iterable[Feeds], against: tuple[str, Graph] | None = None) -> Blame:
    """The truth is the build's own model, or the one that it is held `against`, with its label."""
    label, graph = against or ("", build.graph)
    ends = _paired(graph.inputs, build.graph.inputs, "inputs", label)
    ends |= _paired(graph.outputs, build.graph.outputs, "outputs", label)
    rounder = None if against else recorder(graph, build.tapped)

    def tried(number: int, feeds: Feeds) -> tuple[int, Feeds, dict[str, Truth], bool]:
        true_feeds = {name: feeds[ends[name]] for name in graph.inputs}
        try:
            found, ties = build.engine.run(feeds), rounder(feeds) if rounder else None
        except RangeError:
            return number, feeds, truths(graph, true_feeds), False
        truth = truths(graph, true_feeds, ties=ties)
        return number, feeds, truth, all(j.passed for j in _judged(found, truth, ends, build.max_error))

    trials = itertools.starmap(tried, enumerate(itertools.islice(samples, MOST_SAMPLES)))
    first = next(trials)
    number, feeds, truth, _ = next((t for t in itertools.chain([first], trials) if not t[-1]), first)
    build.forget_engines()
    everything = build.graph.outline.select(["*"])
    observed = Observed.of_engine(build.tapped(everything), build.graph.outline, feeds, side=bool(against))
    judged = _judged(observed.outputs, truth, ends, build.max_error)
    true_feeds = {name: feeds[ends[name]] for name in graph.inputs}
    trace = Trace(graph, true_feeds, observed, Pairing(graph.outline, observed, ends))
    culprits = find_culprits(
        trace, build.graph, truth, all(j.passed for j in judged), label or None, lambda: build.effects(feeds)
    )
    return Blame(number, feeds, judged, culprits, trace)


def blame_file(
    graph: Graph, number: int, feeds: Feeds, saved: Feeds, types: Sequence[str], limit: float | None
) -> Blame:
    """`saved` is what another runtime, which was permitted these `types`, gave for these inputs."""
    observed = Observed.of_file(saved, graph.outline, list(graph.outputs), types)
    if not observed.tensors:
        raise Error(
            "none of the saved tensors is one of the model's\nSave them from this model, with every output marked."
        )
    ends, truth = {name: name for name in (*graph.inputs, *graph.outputs)}, truths(graph, feeds)
    trace = Trace(graph, feeds, observed, Pairing(graph.outline, observed, ends))
    judged = _judged(observed.outputs, truth, ends, limit)
    return Blame(
        number, feeds, judged, find_culprits(trace, graph, truth, all(j.passed for j in judged)), trace
    )


def inputs_probably_differ(trace: Trace) -> bool:
    """Whether something that is made straight from the inputs is far off."""
    firsts = [
        row
        for name, row in trace.rows.items()
        if set(span(trace.graph.outline, name, trace.rows)[1]) & set(trace.graph.inputs)
    ]
    return any(0.3 < row.made < math.inf for row in firsts)
