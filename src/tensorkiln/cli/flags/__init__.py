"""Every flag is a row in a table. Polygraphy's spelling and trtexec's fill the same destinations.

Nothing here imports more than the standard library, which keeps `--help` quick.
"""

import argparse
from typing import Any, NamedTuple

#: For a flag that takes a list, and may be repeated.
MANY: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}


class Flag:
    """A flag that works. `options` are those of `add_argument`."""

    def __init__(self, *names: str, **options: Any) -> None:
        self.names, self.options = names, options
        self.text: str = options.get("help", "")

    def add_to(self, parser: Any) -> None:
        parser.add_argument(*self.names, **self.options)


def switch(*names: str, help: str, **options: Any) -> Flag:
    return Flag(*names, action="store_true", help=help, **options)


class Noted(Flag):
    """Flags that are accepted with a note, as they cannot change a result. The help leaves them out.

    In `names`, a flag that takes one value ends in =, and one that takes a list in *.
    """

    def __init__(self, names: str, why: str) -> None:
        super().__init__(*(name.rstrip("=*") for name in names.split()), help=why)
        self.counts = [{"=": 1, "*": "*"}.get(name[-1], 0) for name in names.split()]

    def act(self, parser: argparse.ArgumentParser, args: argparse.Namespace, name: str) -> None:
        args.notes = [*args.notes, (name, self.text)]

    def add_to(self, parser: Any) -> None:
        act = self.act

        class Action(argparse.Action):
            def __call__(
                self,
                parser: Any,
                namespace: argparse.Namespace,
                values: Any,
                option_string: str | None = None,
            ) -> None:
                act(parser, namespace, self.option_strings[0])

        for name, count in zip(self.names, self.counts):
            parser.add_argument(
                name, action=Action, nargs=count, dest="notes", default=[], help=argparse.SUPPRESS
            )


class Refused(Noted):
    """Flags whose users expect an effect that they would not get."""

    def __init__(self, names: str, why: str) -> None:
        super().__init__(" ".join(f"{name}*" for name in names.split()), why)

    def act(self, parser: argparse.ArgumentParser, args: argparse.Namespace, name: str) -> None:
        parser.error(f"{name} is not supported: {self.text}")


class Section(NamedTuple):
    title: str
    flags: tuple[Flag, ...]

    @property
    def names(self) -> list[str]:
        """The first name of each flag that works."""
        working = (flag for flag in self.flags if not isinstance(flag, Noted))
        return [flag.names[0] for flag in working if flag.options.get("dest") != "notes"]
