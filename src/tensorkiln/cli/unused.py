"""Notes on flags that work, but have nothing to act on in the way that a command was called."""

from argparse import Namespace

from tensorkiln.cli import output
from tensorkiln.cli.flags import Section


def note(args: Namespace, why: str, *flags: str | Section, but: str = "") -> None:
    """A flag goes by the first name of its row, and a string may hold several. Each is noted only once."""
    names = [name for each in flags for name in (each.split() if isinstance(each, str) else each.names)]
    for name in names:
        if name in args.given and name not in but.split():
            output.note_no_effect(args.given.pop(name), why)


def spend(args: Namespace, section: Section) -> None:
    """These flags have had their effect, so no later note is about them."""
    args.given = {name: typed for name, typed in args.given.items() if name not in section.names}
