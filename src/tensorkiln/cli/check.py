"""--check: the user's command, which says whether a file is good."""

import re
import shlex
import subprocess
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

from tensorkiln.errors import Error


class Check:
    """Calls to `passes` write the files, run the command, and remove the files again."""

    def __init__(self, args: Namespace, default_name: str, *companions: str) -> None:
        self._args, self.last_output = args, ""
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
        words: Sequence[str] = (
            shlex.split(args.check[0])
            if len(args.check) == 1 and not Path(args.check[0]).exists()
            else args.check
        )
        # Polygraphy cannot run our engine, and this program need not be on the path.
        is_ours = words[0] == "tensorkiln" or (list(words[:2]) == ["polygraphy", "run"] and "--trt" in words)
        self._command = [sys.executable, "-m", "tensorkiln", *words[1:]] if is_ours else list(words)

    def passes(self, write: Callable[[], object]) -> bool:
        args = self._args
        try:
            write()
            done = subprocess.run(
                self._command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
            )
        except OSError as error:
            raise Error(f"cannot run {shlex.join(self._command)}: {error.strerror}") from error
        finally:
            for path in self.paths:
                path.unlink(missing_ok=True)
        self.last_output = done.stdout
        if args.show_output:
            print(done.stdout, end="")
        has_code = (
            done.returncode in args.fail_code
            if args.fail_code
            else done.returncode not in (0, *args.ignore_fail_code)
        )
        has_text = all(pattern.search(done.stdout) for pattern in self._patterns)
        return not (
            has_text and (has_code or (self._patterns and not args.fail_code and not args.ignore_fail_code))
        )
