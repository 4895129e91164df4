"""The table of lowerings.

A lowering's signature is its operator's schema: inputs in order, attributes by name. A parameter that was
an attribute in one opset and an input in another is written once, and read through `ints`, `sizes` or
`tensor`, which take either.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar


@dataclass(frozen=True)
class Lowering:
    """With `computes`, 16-bit float operands are widened to float32, and the first `rounded` results are
    rounded back once."""

    function: Callable[..., Any]
    signature: inspect.Signature
    computes: bool
    rounded: int | None

    def takes(self, attribute: str) -> bool:
        parameters = self.signature.parameters
        return attribute in parameters or any(p.kind == p.VAR_KEYWORD for p in parameters.values())


_LOWERINGS: dict[str, dict[int, Lowering]] = {}
F = TypeVar("F", bound=Callable[..., Any])


def lowers(
    name: str, since: int = 1, *, computes: bool = True, rounded: int | None = None
) -> Callable[[F], F]:
    """Registers the meaning of "Operator" or "domain.Operator", from opset `since` on."""

    def register(function: F) -> F:
        _LOWERINGS.setdefault(name, {})[since] = Lowering(
            function, inspect.signature(function), computes, rounded
        )
        return function

    return register


def moves(name: str, since: int = 1) -> Callable[[F], F]:
    """Like `lowers`, for an operator that takes its operands in whatever type they have."""
    return lowers(name, since, computes=False)


def find(name: str, opset: int) -> Lowering | None:
    versions = _LOWERINGS.get(name, {})
    return versions.get(max((since for since in versions if since <= opset), default=0))


def operators() -> list[str]:
    return sorted(_LOWERINGS)
