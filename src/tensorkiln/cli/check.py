"""--check: the user's command, which says whether a file is good."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

from tensorkiln.cli import output, unused
from tensorkiln.cli.destinations import check_destinations
from tensorkiln.cli.flags.polygraphy import CHECKING
from tensorkiln.cli.subject import Subject
from tensorkiln.errors import Error
from tensorkiln.files import digest, own_file, read_json, replacing

_REPLAY = "tensorkiln debug replay"
#: Of a failing round's output, unless all of it is asked for.
_LINES_SHOWN = 12
_OURS = [sys.executable, "-m", "tensorkiln"]
_WRONG_USAGE = 2


def _command(words: Sequence[str]) -> list[str]:
    if len(words) == 1 and not Path(words[0]).exists():
        try:
            words = shlex.split(words[0]) or words
        except ValueError as error:
            raise Error(f"cannot read the command of --check: {error}") from error
    # Polygraphy cannot run our engine, and this program need not be on the path.
    if Path(words[0]).name == "polygraphy" and list(words[1:2]) == ["run"] and "--trt" in words:
        words = ["tensorkiln", *words[1:]]
        output.field("check", f"runs as {shlex.join(words)}")
    return [*_OURS, *words[1:]] if words[0] == "tensorkiln" else list(words)


def check_usage(args: Namespace) -> None:
    if args.check == []:
        args.parser.error("--check needs a command")
    if not args.check:
        unused.note(args, "there is no --check", CHECKING)
    elif not args.artifacts:
        unused.note(args, "there are no --artifacts", "--art-dir")
    # An artifact is moved away, which an input must not be.
    for path in (args.iter_info, *filter(os.path.exists, args.artifacts)):
        check_destinations(args, path)


class Check:
    """Calls to `passes` write the files, run the command, and remove the files again."""

    def __init__(self, subject: Subject, default_name: str, *companions: str) -> None:
        self._args, self.last_output = subject.args, ""
        args = self._args
        self.path = Path(args.iter_artifact or default_name)
        self.paths = [self.path, *(self.path.with_name(self.path.stem + suffix) for suffix in companions)]
        for path in self.paths:
            if path.exists():
                raise Error(
                    f"{path} is in the way of each round's file\nRemove it, or name another with --iter-artifact."
                )
        try:
            self._patterns = [re.compile(pattern) for pattern in args.fail_regex]
        except re.error as error:
            raise Error(f"--fail-regex is not a regular expression: {error}") from error
        self._command, self._round = _command(args.check), 0
        self._started = time.strftime("%Y-%m-%d_%H-%M-%S")
        nodes = [(node.op_type, *node.input, *node.output) for node in subject.model.proto.graph.node]
        self._search = digest(nodes, args.check, args.fail_code, args.ignore_fail_code, args.fail_regex)
        self._results = self._replayed(args.load_debug_replay) if args.load_debug_replay else {}

    def _replayed(self, path: str) -> dict[str, bool]:
        own = own_file(path, _REPLAY)
        if not own.exists() and own != Path(path):
            raise Error(
                f"{path} is not a replay of ours, and Polygraphy's rounds are other rounds\nStart without it."
            )
        content = read_json(own)
        if not isinstance(content, dict) or not isinstance(content.get("passed"), dict):
            raise Error(f"{own} is damaged\nStart without it.")
        if content.get("search") != self._search:
            raise Error(f"{own} was recorded for another model or another check\nStart without it.")
        return dict(content["passed"])

    def passes(self, contents: object, write: Callable[[], object]) -> bool:
        """`contents` tells this round's file from those of the others."""
        args, self._round = self._args, self._round + 1
        is_known = (key := digest(contents)) in self._results
        if not is_known:
            self._results[key] = self._run(write)
            with replacing(own_file(args.save_debug_replay, _REPLAY)) as file:
                file.write(
                    json.dumps({"format": _REPLAY, "search": self._search, "passed": self._results}).encode()
                )
        passed = self._results[key]
        output.field(f"round {self._round}", ("passes" if passed else "fails") + ", as recorded" * is_known)
        if not is_known and (args.show_output or not (passed or args.hide_fail_output)):
            for line in self.last_output.splitlines()[0 if args.show_output else -_LINES_SHOWN :]:
                output.field("", f"| {line}")
        return passed

    def _run(self, write: Callable[[], object]) -> bool:
        args = self._args
        try:
            write()
            if args.iter_info:
                with replacing(args.iter_info) as file:
                    file.write(json.dumps({"iteration": self._round}).encode())
            try:
                done = subprocess.run(
                    self._command,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    text=True,
                    errors="replace",
                )
            except OSError as error:
                raise Error(f"cannot run {shlex.join(self._command)}: {error.strerror}") from error
            self.last_output = done.stdout
            if done.returncode == _WRONG_USAGE and self._command[: len(_OURS)] == _OURS:
                raise Error(
                    f"the check has wrong flags, so it says nothing of the file\n{done.stdout.strip()}"
                )
            self._sort_artifacts(passed := not self._is_a_failure(done.returncode))
            return passed
        finally:
            for path in () if args.no_remove_intermediate else self.paths:
                path.unlink(missing_ok=True)

    def _is_a_failure(self, code: int) -> bool:
        args = self._args
        if code in args.ignore_fail_code or (args.fail_code and code not in args.fail_code):
            return False
        if self._patterns:
            return any(each.search(self.last_output) for each in self._patterns)
        return bool(args.fail_code) or code != 0

    def _sort_artifacts(self, passed: bool) -> None:
        folder = Path(self._args.art_dir, "good" if passed else "bad")
        for path in map(Path, self._args.artifacts):
            try:
                folder.mkdir(parents=True, exist_ok=True)
                shutil.move(path, folder / f"{path.stem}_{self._started}_N{self._round}{path.suffix}")
            except OSError as error:
                output.warn(f"cannot move {path} to {folder}: {error.strerror}")
