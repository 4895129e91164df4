"""Whether a part of a failing model still fails, by the verdict on an engine of its own."""

import fnmatch
import math
from dataclasses import replace

from tensorkiln.accuracy.ties import recorder
from tensorkiln.accuracy.verdict import given_samples, verify
from tensorkiln.building import Build
from tensorkiln.config import EIGHT_BITS, BuildConfig
from tensorkiln.errors import Error
from tensorkiln.frontend.importer import import_model
from tensorkiln.frontend.source import read_model
from tensorkiln.surgeon.reduction import Reduced, name_of
from tensorkiln.targets.base import Target


class SameFailure:
    """A part must fail as the first one did: with a wrong answer, one that is not finite, or the same error."""

    def __init__(self, config: BuildConfig, target: Target) -> None:
        planned = config.plan.layers if config.plan else {}
        self._pins = [*((key, setting.precision) for key, setting in planned.items()), *config.pins]
        self._limit = config.budget(config.permitted.union(dict(self._pins).values()))
        self._config = replace(
            config, profiles=(), io_types=(), plan=None, calibration_cache=None, max_error=1e30
        )
        self._target, self.first = target, ""

    def __call__(self, part: Reduced) -> bool:
        found = self._symptom(part)
        self.first = self.first or found
        return bool(found) and found == self.first

    def _symptom(self, part: Reduced) -> str:
        names = list(map(name_of, part.proto.graph.node))
        pins = tuple(pin for pin in self._pins if pin[0] in names or fnmatch.filter(names, pin[0]))
        config = replace(self._config, pins=pins)
        # Data would let the build mend what is being looked for, so only 8-bit layers get any.
        has_bytes = not config.permitted.union(dict(pins).values()).isdisjoint(EIGHT_BITS)
        try:
            graph = import_model(model := read_model(part.proto))
            build = Build(graph, self._target, config, [part.feeds] if has_bytes else None)
            samples = given_samples(graph, [part.feeds])
            verdict = verify(
                build.engine.run, model, graph, samples, self._limit, recorder(graph, build.tapped)
            )
        except Error as error:
            return str(error)
        is_finite = all(each.error < math.inf for each in verdict.outputs.values())
        return "" if verdict.passed else "a wrong answer" if is_finite else "an answer that is not finite"
