"""The pipeline from an imported graph to a program."""

from tensorkiln.config import BuildConfig
from tensorkiln.errors import Error
from tensorkiln.ir.builder import collector_paused
from tensorkiln.ir.evaluate import evaluate_values
from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.partition import Partition
from tensorkiln.ir.primitives import Input, Weight
from tensorkiln.passes.pipeline import optimise
from tensorkiln.runtime.plan import Program
from tensorkiln.schedule.fusion import is_stored_data
from tensorkiln.schedule.kernels import schedule
from tensorkiln.schedule.limits import check_limits
from tensorkiln.targets.base import Target
from tensorkiln.targets.linking import Linker, Placed, Tensor
from tensorkiln.tuning.contest import Progress, Tuner


def compile_graph(graph: Graph, target: Target, config: BuildConfig, progress: Progress) -> Program:
    if config.permitted and not target.multiplies_fp16:
        raise Error(
            f"{config.precision} is not available on {target.name}\nBuild in fp32, or for a cuda target."
        )
    partition, tuner, segments = Partition(graph), Tuner(target, progress), []
    for done, piece in enumerate(partition.pieces):
        progress("optimising the graph", done, len(partition.pieces))
        with collector_paused():
            plain = piece.as_graph()
            optimised, kernels = schedule(
                optimise(plain, config.permitted, target.channel_alignment, target.multiplies_fp16)
            )
        segments.append((plain, optimised, kernels, check_limits(kernels, target.largest_buffer)))
        tuner.enter(kernels, plain.requirements)
    winners = tuner.choose()

    stored = [v for _, optimised, _, _ in segments for v in optimised.values if _is_in_the_file(v)]
    names = (value.op.name if isinstance(value.op, Weight) else "" for value in stored)
    linker = Linker(
        tuner.code, dict(zip(map(_identity, stored), zip(names, evaluate_values(stored, {}, {}))))
    )
    for plain, optimised, kernels, limits in segments:
        placed = [Placed(winners[k.stage], list(map(_identity, k.values)), k.origins) for k in kernels]
        inputs, checks = list(optimised.inputs.values()), list(optimised.checks)
        linker.add_segment(placed, inputs, optimised.roots, checks, plain.signature.outputs, limits)
    return linker.program(target.name, config.precision, graph.signature, partition.body, tuner.driver)


def _is_in_the_file(value: Value) -> bool:
    """The model's weights are, under their own names, and so are the small tables that were folded."""
    return is_stored_data(value) and not isinstance(value.op, Input)


def _identity(value: Value) -> Tensor:
    """Segments that use the same weight share it."""
    return value.op if isinstance(value.op, Weight) else value
