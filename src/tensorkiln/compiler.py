"""The pipeline from an imported graph to a program."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from tensorkiln.config import BuildConfig
from tensorkiln.errors import Error
from tensorkiln.ir.builder import Builder
from tensorkiln.ir.evaluate import evaluate_values
from tensorkiln.ir.graph import Graph
from tensorkiln.ir.primitives import Input, Weight
from tensorkiln.ir.signature import Signature
from tensorkiln.ir.types import Array
from tensorkiln.passes.pipeline import optimise
from tensorkiln.runtime.plan import Program
from tensorkiln.schedule.fusion import is_stored_data
from tensorkiln.schedule.kernels import Kernel, schedule
from tensorkiln.targets.base import Target
from tensorkiln.targets.linking import Boundary, Placed, link
from tensorkiln.tuning.contest import Progress, Tuner


def compile_graph(graph: Graph, target: Target, config: BuildConfig, progress: Progress) -> Program:
    if config.permitted and target.name.startswith("cpu"):
        raise Error(
            f"{config.precision} is not available on {target.name}\nBuild in fp32, or for a cuda target."
        )
    progress("optimising the graph", 0, 1)
    graph, kernels = schedule(optimise(graph, config.permitted, target.channel_alignment))
    signature = _within_reach(graph.signature, kernels, target)
    # Kernels may only run at sizes that the model accepts.
    sizes = signature.typical_sizes
    tuner = Tuner(target, sizes, progress, timed=signature.valid_sizes(sizes) is not None)
    winners = tuner.choose(kernels)
    placed = [Placed(winners[kernel.stage], kernel.values, kernel.origins) for kernel in kernels]
    boundary = Boundary(signature, list(graph.inputs.values()), graph.roots, _stored_data(graph))
    return link(placed, boundary, tuner.code, target, tuner.driver, config.precision)


def _within_reach(signature: Signature, kernels: Sequence[Kernel], target: Target) -> Signature:
    """Refuses a tensor with more elements than the target can index: now, or when its size is known."""
    limits = Builder()
    for value in dict.fromkeys(value for kernel in kernels for value in kernel.values):
        limits.origins = value.origins
        message = f"a tensor on {target.name} may have at most {target.largest_buffer:,} elements"
        limits.require(target.largest_buffer - value.size, message, value.size)
    return replace(signature, requirements=(*signature.requirements, *limits.requirements.values()))


def _stored_data(graph: Graph) -> dict[Hashable, tuple[str, Array]]:
    """The model's weights under their own names, and the small tables that were folded, under none."""
    stored = [value for value in graph.values if is_stored_data(value) and not isinstance(value.op, Input)]
    names = (value.op.name if isinstance(value.op, Weight) else "" for value in stored)
    return dict(zip(stored, zip(names, evaluate_values(stored, {}, {}))))
