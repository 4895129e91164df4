"""Checks on the files that a command will write."""

import os
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

from tensorkiln.errors import Error


def refuse_folders(*paths: str | None) -> None:
    """For what can only be one file."""
    for path in paths:
        if path is not None and (path.endswith("/") or Path(path).is_dir()):
            raise Error(f"cannot write '{path}': it is a folder\nName a file.")


def check_log(args: Namespace) -> None:
    """It is appended to, which would spoil any other file of the command."""
    given = (value for name, value in vars(args).items() if name not in ("log_file", "check"))
    paths = (
        x for value in given for x in (value if isinstance(value, list) else [value]) if isinstance(x, str)
    )
    if args.log_file and os.path.realpath(args.log_file) in map(os.path.realpath, paths):
        raise Error(
            f"cannot log to {args.log_file}: it is an input or an output of this command\nChoose another name."
        )


def check_destinations(
    args: Namespace, *paths: str | None, sources: Iterable[str] = (), may_replace_model: bool = False
) -> None:
    """Fails before the work is done, and never lets an output replace an input or another output."""
    read = [args.data_loader_script, args.against, args.weights, args.calibration_cache, *args.custom_ops]
    read += [*args.load_inputs, *args.load_outputs, *sources, None if may_replace_model else args.model]
    taken = {os.path.realpath(path) for path in read if path}
    # A plan or a timing cache may be written back over itself, but nothing else may replace it.
    rewritten = [
        (args.save_precision_plan, args.precision_plan),
        (args.save_timing_cache, args.load_timing_cache),
    ]
    kept = {os.path.realpath(old) for _, old in rewritten if old}
    for path, old in (*rewritten, *((path, None) for path in paths)):
        if path is None:
            continue
        if not Path(path).parent.is_dir():
            raise Error(f"cannot write {path}: there is no folder {Path(path).parent}")
        if os.path.realpath(path) in taken | (kept - {old and os.path.realpath(old)}):
            raise Error(
                f"cannot write {path}: it is an input or another output of this command\nChoose another name."
            )
        taken.add(os.path.realpath(path))
