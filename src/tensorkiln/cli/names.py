"""Matching the names and patterns of the flags with a model's tensors. An exact name is never read as a pattern."""

import fnmatch
from collections.abc import Collection, Iterable, Sequence
from typing import TypeVar

from tensorkiln.ir.signature import check_names

T = TypeVar("T")


def by_name(entries: Iterable[tuple[str, T]], names: Collection[str], kind: str = "input") -> dict[str, T]:
    """An entry is for a name, or for those that match it as a pattern and have no entry of their own."""
    exact, matched = dict[str, T](), dict[str, T]()
    for pattern, value in entries:
        if pattern in names:
            exact[pattern] = value
        elif found := [name for name in names if fnmatch.fnmatchcase(name, pattern)]:
            matched |= dict.fromkeys(found, value)
        else:
            check_names([pattern], names, kind)
    return matched | exact


def patterns(words: Sequence[str]) -> Sequence[str]:
    return ["*"] if list(words) == ["mark", "all"] else words


def matches(name: str, words: Sequence[str]) -> bool:
    return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for pattern in patterns(words))
