"""The `tensorkiln` command. Exit codes: 0 passed, 1 failed, 2 wrong usage."""

import argparse
import gc
import importlib
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from tensorkiln import Error, __version__
from tensorkiln.cli import commands, output
from tensorkiln.cli.commands.rows import Command
from tensorkiln.cli.destinations import check_log
from tensorkiln.errors import require_linux


def _fill(parser: argparse.ArgumentParser, command: Command) -> None:
    parser.set_defaults(**commands.DEFAULTS, command=command, parser=parser)
    flags = {flag.names[0]: (section.title, flag) for section in command.sections for flag in section.flags}
    common = [("common flags", flags.pop(name)[1]) for name in command.common.split()]
    groups = {title: parser.add_argument_group(title) for title in dict([*common, *flags.values()])}
    for title, flag in (*common, *flags.values()):
        flag.add_to(groups[title])
    next(iter(groups.values())).add_argument("-h", "--help", action="help", help="show this help")


def parser(words: Sequence[str]) -> argparse.ArgumentParser:
    """Only the command that the `words` name gets its flags, as there are hundreds."""
    root = argparse.ArgumentParser(
        prog="tensorkiln",
        description="Compile an ONNX model into a fast engine, and check that it is right.",
        epilog="example: tensorkiln run model.onnx",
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
            aliases=command.aliases,
            help=command.summary,
            usage=f"%(prog)s {command.usage} [flags]",
            description=f"{command.summary}\n\nexample:\n  tensorkiln {command.name} {command.example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=command.abbreviates,
            add_help=False,
        )
        if not {name, *command.aliases}.isdisjoint(words[:2]):
            _fill(subparser, command)
    return root


def _given(args: argparse.Namespace, words: Sequence[str]) -> dict[str, str]:
    """The flags that were typed: from the first name of each one's row to its spelling."""
    rows = {name: flag.names[0] for flag in args.command.flags for name in flag.names}
    own = words[: len(words) - len(getattr(args, "check", None) or ())]
    given = {}
    for typed in (word.partition("=")[0] for word in own if word.startswith("-")):
        # The parser has refused an abbreviation with several meanings.
        name = typed if typed in rows else next((name for name in rows if name.startswith(typed)), None)
        if name and typed.strip("-"):
            given[rows[name]] = name
    return given


def _imported(module: str) -> ModuleType:
    """Imports make many objects and no garbage, so the collector need not look at them, now or at the exit."""
    if (name := f"tensorkiln.cli.{module}") not in sys.modules and gc.isenabled():
        gc.disable()
        try:
            importlib.import_module(name)
            gc.freeze()
        finally:
            gc.enable()
    return importlib.import_module(name)


def _execute(args: argparse.Namespace) -> int:
    module, _, function = args.command.entry.partition(":")
    try:
        check_log(args)
        output.listen(args.verbose, args.quiet, args.log_file)
        require_linux()
        for what, why in dict.fromkeys(args.notes):
            output.note_no_effect(what, why)
        if args.custom_ops:
            _imported("building").load_custom_operators(args.custom_ops)
        # Only the chosen command's imports are paid for.
        return int(getattr(_imported(module), function or "execute")(args))
    except Error as error:
        output.complain(f"error: {error}")
    except MemoryError as error:
        output.complain(f"error: out of memory: {error}\nTry smaller input shapes.")
    except KeyboardInterrupt:
        return 130
    if args.command.concludes:
        output.outcome(False)
    return 1


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    is_trtexec = words[:1] == ["bench"] and {"-h", "--help"}.isdisjoint(words)
    with output.speaking(words, is_trtexec):
        status = 1
        try:
            try:
                output.banner("RUNNING")
                args, unknown = parser(words).parse_known_args(words)
                if unknown:  # The command's own parser shows how that command is used.
                    args.parser.error(f"unrecognized arguments: {' '.join(unknown)}")
                args.given = _given(args, words)
                status = _execute(args)
            finally:
                output.banner("FAILED" if status else "PASSED")
        except BrokenPipeError:
            # The reader, such as `head`, has had enough. Python flushes once more as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return status
