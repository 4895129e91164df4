"""Defining operators that ONNX lacks. `name` is "domain.Operator", as the model's nodes have it.

An engine file holds the names of the NumPy operators that it needs, never their code: import their definitions
again before loading it. A lowering is compiled into the engine, and is needed only to build.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from tensorkiln.errors import Error
from tensorkiln.frontend.registry import lowers, moves
from tensorkiln.ir import host
from tensorkiln.ir.signature import TensorSpec

F = TypeVar("F", bound=Callable[..., Any])
#: From the specs of the inputs, and the attributes by name, to a (dtype, shape) for each output.
ShapeRule = Callable[..., Sequence[tuple[Any, Sequence[Any]]]]


def _checked(name: str) -> str:
    if "." not in name.strip("."):
        raise Error(f"'{name}' needs a domain, as in 'com.example.{name}'")
    return name


def lowering(name: str) -> Callable[[F], F]:
    """Defines an operator by primitives, so that it is fused and runs on every target.

    The function takes a builder, then the node's inputs in order and its attributes by name.
    """
    return lowers(_checked(name))


def numpy_function(name: str, shapes: ShapeRule) -> Callable[[F], F]:
    """Defines an operator by a function of read-only arrays and attributes, which the host runs.

    In the shapes that the rule returns, None stands for a size that depends on the data.
    """

    def lower(g: Any, *inputs: Any, **attributes: Any) -> Any:
        from tensorkiln.frontend import context, scopes

        plain = {
            key: value.tolist() if isinstance(value, np.ndarray) else value
            for key, value in attributes.items()
        }
        specs = (x and TensorSpec("", x.dtype, x.shape) for x in inputs)
        forms = [
            scopes.Form(context.supported(np.dtype(dtype)), tuple(shape))
            for dtype, shape in shapes(*specs, **plain)
        ]
        return scopes.call(g, name, inputs, forms, **plain)

    def register(function: F) -> F:
        moves(_checked(name))(lower)
        host.CUSTOM[name] = function
        return function

    return register
