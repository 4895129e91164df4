"""The shapes of an engine's outputs, found before it is run."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tensorkiln.ir import dims, flow
from tensorkiln.ir.types import Array
from tensorkiln.runtime.plan import Plan


class _NeedsData(Exception):
    pass


class _Shaped:
    """Stands for an array. Only an input may have elements, which `fetch` gets."""

    def __init__(self, shape: tuple[int, ...], fetch: Callable[[], Array | None] = lambda: None) -> None:
        self.shape, self._fetch = shape, fetch

    @property
    def flat(self) -> Any:
        if (array := self._fetch()) is None:
            raise _NeedsData
        return array.flat


class _DryRun(flow.Interpreter):
    def _call(self, step: flow.Host[int]) -> Sequence[Any]:
        if step.function != "pass":
            raise _NeedsData
        return [self.slots[slot] for slot in flow.operands(step)]

    def loop(self, step: flow.Loop[int]) -> list[Any]:
        raise _NeedsData


def output_shapes(
    plan: Plan, shapes: Mapping[str, tuple[int, ...]], fetch: Callable[[str], Array | None]
) -> dict[str, tuple[int, ...]]:
    """A size that depends on data is -1. `fetch` is asked for the inputs that are read as sizes."""
    signature = plan.signature

    def results(number: int, inputs: list[Any], sizes: dims.Sizes) -> list[Any]:
        segment = plan.segments[number]
        return [_Shaped(shape) for shape, _ in segment.results(sizes)[len(segment.checks) :]]

    inputs: list[Any] = [_Shaped(shapes[s.name], lambda name=s.name: fetch(name)) for s in signature.inputs]  # type: ignore[misc]
    run = _DryRun(results, inputs, signature.bind([x.shape for x in inputs]))
    with suppress(_NeedsData):
        return {spec.name: y.shape for spec, y in zip(signature.outputs, run.run(plan.body))}

    def size(dim: dims.Dim) -> int:
        return (
            dims.resolve(dim, run.sizes) if all(s.name in run.sizes for s in dims.symbols_in([dim])) else -1
        )

    return {spec.name: tuple(map(size, spec.shape)) if spec.ranked else (-1,) for spec in signature.outputs}
