"""The model's nodes and tensors by name, which is how users speak of them."""

from __future__ import annotations

import difflib
import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from tensorkiln.errors import Error
from tensorkiln.ir.types import Array, DType


@dataclass(frozen=True, eq=False)
class Node:
    """An absent input or output has an empty name. `attributes` holds only numbers, strings and lists of them."""

    name: str
    op_type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"'{self.name}' ({self.op_type})"


class Constant(NamedTuple):
    """An initializer or a Constant node. `array` is None if nothing read it. Shapes follow from a `structural` one."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    array: Array | None
    structural: bool


@dataclass(frozen=True)
class Outline:
    """`constants` depend on no input. `fingerprint` is a digest of the `weights`, and `structure` one of all
    else. `portable` gives the model's bytes without the weights of these names."""

    nodes: tuple[Node, ...] = ()
    constants: frozenset[str] = frozenset()
    fingerprint: str = ""
    structure: str = ""
    weights: tuple[Constant, ...] = ()
    portable: Callable[[Collection[str]], bytes] = lambda stored: b""

    @cached_property
    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @cached_property
    def consumers(self) -> dict[str, list[Node]]:
        found = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(node.inputs):
                found[name].append(node)
        return found

    @cached_property
    def reads(self) -> dict[str, str]:
        """The tensor that each node takes first."""
        return {node.name: node.inputs[0] for node in self.nodes if any(node.inputs[:1])}

    @property
    def is_quantised(self) -> bool:
        return any(re.search("uantizeLinear|QLinear|Integer", node.op_type) for node in self.nodes)

    def select(self, patterns: Iterable[str], inputs: Collection[str] = ()) -> list[str]:
        """The tensors with these names, and those that are not constant and match these patterns."""
        varying, chosen = [name for name in self.producers if name not in self.constants], set()
        for pattern in patterns:
            is_name = pattern in self.producers or pattern in inputs or pattern in self.constants
            matches = (
                [pattern] if is_name else [name for name in varying if fnmatch.fnmatchcase(name, pattern)]
            )
            if not matches and pattern != "*":
                close = difflib.get_close_matches(pattern, varying, n=1)
                raise Error(
                    f"no tensor of the model matches '{pattern}'"
                    + "".join(f"\nDid you mean '{x}'?" for x in close)
                )
            chosen.update(matches)
        return [
            *sorted(chosen.difference(self.producers)),
            *(name for name in self.producers if name in chosen),
        ]
