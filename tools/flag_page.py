"""Writes the tables of flags in docs/migrating.md, from the rows that the commands are made of."""

from collections import defaultdict
from pathlib import Path

from tensorkiln.cli.commands import COMMANDS
from tensorkiln.cli.flags import Noted, Refused

PAGE = Path(__file__).parent.parent / "docs" / "migrating.md"
START = "<!-- From here, the page is written by tools/flag_page.py. -->\n"
END = "<!-- That tool stops here. -->\n"


def row(flag):
    names = ", ".join(f"`{name}`" for name in flag.names)
    if isinstance(flag, Noted):
        cells = [names, "", f"**{'Refused' if isinstance(flag, Refused) else 'Noted'}:** {flag.text}"]
    else:
        value = flag.options.get("metavar") or "|".join(flag.options.get("choices", ()))
        text = flag.text % flag.options
        cells = [
            names,
            value and f"`{value}`",
            text if text.startswith("cpu") else text[0].upper() + text[1:],
        ]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def table(title, flags):
    ordered = sorted(flags, key=lambda flag: (isinstance(flag, Noted), isinstance(flag, Refused)))
    return [f"### {title}", "", "| Flag | Value | Meaning |", "|---|---|---|", *map(row, ordered), ""]


def options(flags):
    return [flag for flag in flags if flag.names[0].startswith("-")]


def tables():
    """A section that several commands share is written once, after those that belong to one command."""
    takers = defaultdict(list)
    for command in COMMANDS:
        for section in command.sections:
            takers[section].append(command.name)
    shared = {
        section: names
        for section, names in takers.items()
        if len(names) > 1 and len(options(section.flags)) > 1
    }
    lines = []
    for command in COMMANDS:
        own = [flag for section in command.sections if section not in shared for flag in section.flags]
        if options(own):
            lines += table(f"`{command.name}`", options(own))
    for section, names in shared.items():
        title, *rest = table(f"Shared: {section.title}", options(section.flags))
        lines += [title, "", f"For {', '.join(f'`{name}`' for name in names)}.", *rest]
    return "\n".join(lines) + "\n"


def page():
    text = PAGE.read_text()
    return f"{text.partition(START)[0]}{START}\n{tables()}{END}{text.partition(END)[2]}"


if __name__ == "__main__":
    PAGE.write_text(page())
