"""What a runner gave for each tensor, and how much rounding its precision explains there."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from tensorkiln.ir.outline import Node, Outline
from tensorkiln.ir.types import Array, type_name
from tensorkiln.precision_plan import PrecisionPlan
from tensorkiln.runtime.engine import Engine, unwatched

#: The relative error of one operation in each type, with its operands and its result rounded.
UNITS = {"fp32": 5e-6, "tf32": 2.5e-4, "fp16": 2.5e-4, "bf16": 2e-3, "int8": 3e-2, "fp8": 4e-2}
#: Another runtime's approximations are not known.
_FOREIGN_UNIT = 5e-5


def span(outline: Outline, name: str, known: Container[str]) -> tuple[list[Node], list[str]]:
    """The nodes that make a tensor from those that are `known`, last first; and which of those they read."""
    nodes: dict[Node, None] = {}
    sources: dict[str, None] = {}
    stack = [name]
    while stack:
        if (node := outline.producers.get(stack.pop())) and node not in nodes:
            nodes[node] = None
            varying = [x for x in node.inputs if x and x not in outline.constants]
            sources |= dict.fromkeys(x for x in varying if x in known or x not in outline.producers)
            stack += [x for x in varying if x not in sources]
    return list(nodes), list(sources)


@dataclass
class Observed:
    """`tensors` has an array for each time that a tensor was made. `held` names the type of those that the
    runner really formed. Without a `plan`, the runner is not ours, and `least_unit` covers all of it."""

    outline: Outline
    outputs: Mapping[str, Array]
    tensors: dict[str, Sequence[Array]]
    held: Mapping[str, str]
    plan: PrecisionPlan | None = None
    least_unit: float = UNITS["fp32"]

    @cached_property
    def _layers(self) -> dict[str, str]:
        return {key: setting.precision for key, setting in self.plan.layers.items()} if self.plan else {}

    @cached_property
    def _units(self) -> dict[str, float]:
        """Bytes that the model itself makes are exact."""
        return UNITS | dict.fromkeys({"int8", "fp8"} - set(self._layers.values()), 0.0)

    @classmethod
    def of_engine(cls, engine: Engine, outline: Outline, feeds: Mapping[str, Array], side: bool) -> Observed:
        """A tapped engine goes on past an overflow. With `side`, what it computes on the side counts too."""
        results, run = engine.interpret(feeds, unwatched)
        held = {name: kind for name, kind in engine.program.plan.taps if kind}
        tensors = run.every_tap()
        outputs = {spec.name: y for spec, y in zip(engine.outputs, results)}
        kept: dict[str, Sequence[Array]] = {
            name: xs for name, xs in tensors.items() if side or name in held or name in outputs
        }
        return cls(outline, outputs, kept, held, engine.precision_plan)

    @classmethod
    def of_file(
        cls, saved: Mapping[str, Array], outline: Outline, outputs: Sequence[str], types: Sequence[str]
    ) -> Observed:
        """`types` are those that the runtime was permitted."""
        tensors: dict[str, Sequence[Array]] = {
            name: [x] for name, x in saved.items() if name in outline.producers
        }
        held = {name: type_name(xs[0].dtype) for name, xs in tensors.items()}
        unit = max([_FOREIGN_UNIT, *(UNITS[name] for name in types)])
        return cls(
            outline, {name: saved[name] for name in outputs if name in saved}, tensors, held, None, unit
        )

    def narrow_layers(self, nodes: Sequence[Node]) -> list[Node]:
        return [node for node in nodes if self._layers.get(node.name, "fp32") != "fp32"]

    def unit(self, name: str) -> float:
        """Of the coarsest type in the work that made this tensor."""
        nodes, sources = span(self.outline, name, self.held)
        types = [*(self._layers.get(node.name) for node in nodes), *map(self.held.get, (name, *sources))]
        return max([self.least_unit, *(self._units[t] for t in types if t in self._units)])
