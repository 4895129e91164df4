"""From the shapes that a model declares and a user asks for, to sizes and symbols."""

from collections.abc import Mapping, Sequence

from tensorkiln.config import ShapeRange
from tensorkiln.errors import Error
from tensorkiln.ir import dims
from tensorkiln.ir.dims import Dim, Shape, Symbol
from tensorkiln.ir.signature import check_names

#: An int, the name of a dynamic dimension, or None for one with no name.
Declared = Sequence[int | str | None]

#: With no shapes given, kernels are tuned for a batch of one and this size along every other dynamic axis.
TYPICAL_SIZE = 128


def input_shapes(
    declared: Mapping[str, Declared | None], asked: Mapping[str, ShapeRange]
) -> dict[str, Shape]:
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
                shape.append(size)
            elif name in asked:
                low, typical, high = (bound[axis] for bound in asked[name])
                dim = Symbol(label, low, high, typical).dim
                if named.setdefault(label, dim) != dim:
                    dim = Symbol(f"{name}[{axis}]", low, high, typical).dim
                shape.append(dim)
            else:
                shape.append(named.setdefault(label, Symbol(label, typical=TYPICAL_SIZE if axis else 1).dim))
        shapes[name] = tuple(shape)
    return shapes


def _matching(name: str, declared: Declared | None, asked: ShapeRange) -> Declared:
    if declared is None:
        return [None] * len(asked.opt)
    for shape in asked:
        if len(shape) != len(declared) or any(isinstance(d, int) and d != n for d, n in zip(declared, shape)):
            shown = ", ".join("?" if size is None else str(size) for size in declared)
            raise Error(
                f"input '{name}' cannot have shape {dims.show(shape)}: the model declares [{shown}]\n"
                "Only its dynamic dimensions can be chosen."
            )
    return declared
