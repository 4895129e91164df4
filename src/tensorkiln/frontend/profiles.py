"""From the shapes that a model declares and a user asks for, to sizes and symbols."""

from collections.abc import Mapping, Sequence

from tensorkiln.config import Profile, ShapeRange
from tensorkiln.errors import Error
from tensorkiln.ir import dims, sizing
from tensorkiln.ir.dims import Dim, Shape, Symbol
from tensorkiln.ir.signature import check_names

#: An int, the name of a dynamic dimension, or None for one with no name.
Declared = Sequence[int | str | None]

#: With no shapes given, kernels are tuned for a batch of one and this size along every other dynamic axis.
TYPICAL_SIZE = 128


def input_shapes(declared: Mapping[str, Declared | None], asked: Profile, suffix: str) -> dict[str, Shape]:
    """`suffix` ends the name of each symbol, to keep those of several profiles apart."""
    check_names(asked, declared)
    named: dict[str, Dim] = {}
    shapes: dict[str, Shape] = {}
    # Inputs with shapes go first, so that the others take the sizes of the dimensions they share.
    for name in sorted(declared, key=lambda name: name not in asked):
        model_shape = declared[name]
        if model_shape is None and name not in asked:
            raise Error(f"input '{name}' has no shape in the model\nGive one with --input-shapes or shapes=.")
        if name in asked:
            model_shape = _matching(name, model_shape, asked[name])
        shape: list[Dim] = []
        for axis, size in enumerate(model_shape or ()):
            label = size if isinstance(size, str) else f"{name}[{axis}]"
            if isinstance(size, int):
                if size > dims.MAX_SIZE:
                    raise Error(
                        f"input '{name}' has a dimension of {size:,}, and the limit is {dims.MAX_SIZE:,}"
                    )
                shape.append(size)
            elif name in asked:
                low, typical, high = (bound[axis] for bound in asked[name])
                dim = Symbol(label + suffix, low, high, typical).dim
                if named.setdefault(label, dim) != dim:
                    dim = Symbol(f"{name}[{axis}]{suffix}", low, high, typical).dim
                shape.append(dim)
            else:
                shape.append(
                    named.setdefault(label, Symbol(label + suffix, typical=TYPICAL_SIZE if axis else 1).dim)
                )
        shapes[name] = tuple(shape)
    return shapes


def covering(profiles: Sequence[Mapping[str, Shape]]) -> Mapping[str, Shape]:
    """Shapes that every profile fits in."""
    if len(profiles) == 1:
        return profiles[0]

    def size(name: str, axis: int, options: Sequence[Dim]) -> Dim:
        lows, highs = zip(*map(dims.bounds, options))
        typical = sizing.typical_shape(options)[0]
        return Symbol(f"{name}[{axis}]", min(lows), max(highs), typical).dim

    if uneven := [name for name in profiles[0] if len({len(each[name]) for each in profiles}) > 1]:
        raise Error(f"input '{uneven[0]}' must have the same rank in every profile")
    columns = {name: zip(*(each[name] for each in profiles)) for name in profiles[0]}
    return {
        name: tuple(size(name, *column) for column in enumerate(sizes)) for name, sizes in columns.items()
    }


def _matching(name: str, declared: Declared | None, asked: ShapeRange) -> Declared:
    if declared is None:
        return [None] * len(asked.opt)
    for shape in asked:
        if len(shape) != len(declared) or any(isinstance(d, int) and d != n for d, n in zip(declared, shape)):
            shown = ", ".join("?" if size is None else str(size) for size in declared)
            advice = (
                "It lacks the batch axis."
                if len(shape) == len(declared) - 1
                else "Only its dynamic dimensions can be chosen."
            )
            raise Error(
                f"input '{name}' cannot have shape {dims.show(shape)}: the model declares [{shown}]\n{advice}"
            )
    return declared
