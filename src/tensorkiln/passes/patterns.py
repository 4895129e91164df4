"""Matching a value against a small tree.

A pattern is a name, which matches anything and must match the same value each time; a number, which matches
a fill; or a tuple of a scalar function or a class of primitive, then patterns for the inputs.
"""

import math
from collections.abc import Iterator
from typing import Any

from tensorkiln.ir.graph import Value

Pattern = str | float | tuple[Any, ...]
Found = dict[str, Value]

_COMMUTATIVE = ("add", "mul", "eq")


def match(pattern: Pattern, value: Value) -> Found | None:
    return next(_matches(pattern, value, {}), None)


def _matches(pattern: Pattern, value: Value, found: Found) -> Iterator[Found]:
    if isinstance(pattern, str):
        if found.get(pattern, value) is value:
            yield found | {pattern: value}
    elif not isinstance(pattern, tuple):
        # Constants such as sqrt(2) were rounded to float32 by the exporter.
        if value.number is not None and math.isclose(value.number, pattern, rel_tol=2e-7):
            yield found
    elif value.fn == pattern[0] or type(value.op) is pattern[0]:
        for inputs in (value.inputs, value.inputs[::-1])[: 1 + (value.fn in _COMMUTATIVE)]:
            yield from _all_match(pattern[1:], inputs, found)


def _all_match(patterns: tuple[Pattern, ...], values: tuple[Value, ...], found: Found) -> Iterator[Found]:
    if not patterns:
        yield found
        return
    for partial in _matches(patterns[0], values[0], found):
        yield from _all_match(patterns[1:], values[1:], partial)
