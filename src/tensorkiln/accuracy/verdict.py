"""The verdict: an engine against the oracle, with ONNX Runtime as witness."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln.accuracy.measure import Judgement, Truth, judge
from tensorkiln.accuracy.ties import Ties, roundings
from tensorkiln.accuracy.truth import truths
from tensorkiln.accuracy.witness import Witness, disagreement, first_disagreement
from tensorkiln.data.generate import generate, sizes_to_check
from tensorkiln.errors import Error, RangeError
from tensorkiln.ir import flow
from tensorkiln.ir.graph import Graph
from tensorkiln.ir.types import Array

if TYPE_CHECKING:
    from tensorkiln.frontend.source import Model

Feeds = Mapping[str, Array]
#: Inputs, what the outputs should be, and the branches that are taken on the way.
Sample = tuple[Feeds, dict[str, Truth], set[tuple[str, bool]]]

#: Runs an engine, and records its roundings.
Rounder = Callable[[Feeds], Ties]


@dataclass
class Verdict:
    """`outputs` holds each output's worst result over all the samples."""

    outputs: dict[str, Judgement] = field(default_factory=dict)
    shapes: list[dict[str, tuple[int, ...]]] = field(default_factory=list)
    witness: str = "ONNX Runtime agrees with the oracle"
    witness_objects: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return (
            bool(self.outputs) and all(j.passed for j in self.outputs.values()) and not self.witness_objects
        )

    def report(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "outputs": [each.report() for each in self.outputs.values()],
            "witness": self.witness,
            "input_shapes": self.shapes,
            "notes": self.notes,
        }


def given_samples(graph: Graph, data: Iterable[Feeds], taps: Collection[str] = ()) -> Iterator[Sample]:
    for feeds in data:
        arrays = dict(zip(graph.inputs, graph.signature.arrays(feeds)))
        taken: set[tuple[str, bool]] = set()
        yield arrays, truths(graph, arrays, taken, taps=taps), taken


def generated_samples(graph: Graph, taps: Collection[str] = ()) -> Iterator[Sample]:
    def not_finite(truth: Mapping[str, Truth]) -> int:
        return sum(int((~np.isfinite(truth[name].oracle)).sum()) for name in graph.outputs)

    for seed, sizes in enumerate(sizes_to_check(graph.signature)):
        (sample,) = given_samples(graph, [generate(graph.signature, sizes, seed)], taps)
        if not_finite(sample[1]):
            # NaN tests nothing, and a model that takes logarithms or roots wants positive inputs.
            (other,) = given_samples(graph, [generate(graph.signature, sizes, seed, positive=True)], taps)
            sample = min(sample, other, key=lambda option: not_finite(option[1]))
        yield sample


def verify(
    run: Callable[[Feeds], Mapping[str, Array]],
    model: Model,
    graph: Graph,
    samples: Iterable[Sample],
    max_error: float | None = None,
    rounder: Rounder | None = None,
    providers: Sequence[str] = (),
    fail_fast: bool = False,
) -> Verdict:
    """`graph` is the model unoptimised. `max_error` is the limit in lower precision."""
    verdict, adopted = Verdict(), 0
    witness: Witness | None = Witness(
        model,
        [name for value in roundings(graph) for name in sorted(value.names)],
        providers,
        by_the_spec=True,
    )
    steps = list(flow.every_step(graph.steps))
    unseen = {(step.where, side) for step in steps if isinstance(step, flow.If) for side in (True, False)}
    for feeds, truth, taken in samples:
        unseen -= taken
        verdict.shapes.append({name: array.shape for name, array in feeds.items()})
        try:
            found, ours = run(feeds), truth
            if rounder:
                ours = truths(graph, feeds, ties=(ties := rounder(feeds)), taps=truth)
                adopted += ties.adopted
            judged = [judge(name, found[name], ours[name], max_error) for name in found if name in ours]
        except RangeError as error:
            judged = [
                Judgement(name, np.inf, max_error or 0, False, str(error).replace("\n", ". "))
                for name in graph.outputs
            ]
        for latest in judged:
            verdict.outputs[latest.name] = latest.or_worse(verdict.outputs.get(latest.name))
        if witness and (testimony := _objection(witness, model, graph, feeds, truth)):
            (verdict.witness, verdict.witness_objects), witness = testimony, None
        if fail_fast and not verdict.passed:
            break
    verdict.notes = [
        f"the {'then' if side else 'else'} branch of {where} never ran" for where, side in sorted(unseen)
    ]
    if adopted:
        verdict.notes.append(f"the oracle took the engine's side in ties of rounding: {adopted:,}")
    if not verdict.passed and graph.draws_random_numbers:
        verdict.notes.append(
            "the model draws random numbers, so outputs that depend on them cannot be compared"
        )
    return verdict


def _objection(
    witness: Witness, model: Model, graph: Graph, feeds: Feeds, truth: Mapping[str, Truth]
) -> tuple[str, bool] | None:
    """What the witness has to say other than agreement, and whether that fails the run."""
    try:
        theirs = witness.run(feeds)
    except Error as error:
        return f"{error}\nThe verdict rests on the oracle alone.", False
    if rounded := roundings(graph):
        found = {value: [theirs[name]] for value in rounded for name in value.names if name in theirs}
        truth = truths(graph, feeds, ties=Ties(rounded, found))
    for name in graph.outputs:
        if (error_found := disagreement(theirs[name].astype(truth[name].own.dtype), truth[name])) is not None:
            message = f"ONNX Runtime and the oracle differ by {error_found:.2g} on '{name}'"
            with suppress(Error):
                if node := first_disagreement(model, graph, feeds):
                    message += f", first at {node}"
            advice = "Either one of them misreads the model or rounding decides it, so no engine can be vouched for."
            return f"{message}\n{advice}", True
    return None
