"""The `tensorkiln` command. Exit codes: 0 passed, 1 failed, 2 wrong usage."""

import argparse
import importlib
import logging
import sys
from collections.abc import Sequence

from tensorkiln import Error, __version__
from tensorkiln.cli import commands


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        prog="tensorkiln", description="Compile an ONNX model into a fast engine, and check that it is right."
    )
    root.add_argument("--version", action="version", version=f"tensorkiln {__version__}")
    groups = {"": root.add_subparsers(metavar="COMMAND", required=True)}
    for command in commands.COMMANDS:
        group, _, name = command.name.rpartition(" ")
        if group not in groups:
            outer = groups[""].add_parser(group, help=commands.GROUPS[group])
            groups[group] = outer.add_subparsers(metavar="WHAT", required=True)
        subparser = groups[group].add_parser(
            name,
            help=command.summary,
            description=command.summary,
            epilog=f"example:\n  tensorkiln {command.name} {command.example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=command.abbreviates,
        )
        for flag in command.flags:
            subparser.add_argument(*flag.names, **flag.options)
        subparser.set_defaults(module=command.module or group or name, parser=subparser)
    return root


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)
    logging.basicConfig(format="%(message)s")
    from tensorkiln.cli.building import load_custom_operators
    from tensorkiln.cli.output import printable

    try:
        load_custom_operators(args)
        # Only the chosen command's imports are paid for.
        status: int = importlib.import_module(f"tensorkiln.cli.{args.module}").execute(args)
    except Error as error:
        print("error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
    except MemoryError as error:
        print(f"error: out of memory: {error}\nTry smaller input shapes.", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    else:
        return status
    return 1
