"""Drawing in the terminal. Names come from a model, so they are never read as markup or control codes."""

from __future__ import annotations

import logging
import os
import shlex
import sys
import time
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, TextIO

from tensorkiln import Error, __version__
from tensorkiln.errors import printable as printable

if TYPE_CHECKING:
    from rich.progress import Progress as Bar
    from rich.progress import ProgressColumn

    from tensorkiln.accuracy.measure import Judgement
    from tensorkiln.runtime.blueprint import Blueprint
    from tensorkiln.tuning.code import Progress

_MOST_TENSORS = 5
#: How many times -q must be given to hide each kind of line.
_HIDDEN_FROM = {"V": 1, "I": 1, "W": 2, "E": 3}


class _Voice(logging.Handler):
    """How one command speaks. trtexec's lines start with the time and a letter for their kind."""

    def __init__(self, words: Sequence[str], is_trtexec: bool, stack: ExitStack) -> None:
        super().__init__()
        self.command, self.start = shlex.join(["tensorkiln", *words]), time.perf_counter()
        self.is_trtexec, self.stack, self.quiet = is_trtexec, stack, 0
        self.file: TextIO | None = None

    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), kind="V" if record.levelno < logging.WARNING else "W")


_voice: ContextVar[_Voice] = ContextVar("voice")


@contextmanager
def speaking(words: Sequence[str], is_trtexec: bool) -> Iterator[None]:
    with ExitStack() as stack:
        voice, log = _Voice(words, is_trtexec, stack), logging.getLogger("tensorkiln")
        stack.callback(_voice.reset, _voice.set(voice))
        stack.callback(log.setLevel, log.level)
        stack.callback(log.removeHandler, voice)
        log.addHandler(voice)
        yield


def listen(verbose: int, quiet: int, log_file: str | None) -> None:
    voice = _voice.get()
    voice.quiet = quiet
    if verbose:
        logging.getLogger("tensorkiln").setLevel(logging.DEBUG)
    try:
        # Appending loses nothing, whatever the file was.
        voice.file = voice.stack.enter_context(open(log_file, "a", encoding="utf-8")) if log_file else None  # noqa: SIM115
    except OSError as error:
        raise Error(f"cannot write {log_file}: {error.strerror}") from error


def _is_verbose() -> bool:
    return logging.getLogger("tensorkiln").isEnabledFor(logging.DEBUG)


def say(text: str = "", style: str = "", kind: str = "I", stream: TextIO | None = None) -> None:
    voice = _voice.get()
    if voice.quiet >= _HIDDEN_FROM[kind]:
        return
    stream = voice.file or stream or (sys.stderr if kind in "WE" else sys.stdout)
    line = time.strftime(f"[%m/%d/%Y-%H:%M:%S] [{kind}] ") * voice.is_trtexec + printable(text)
    if style and stream.isatty():
        from rich.console import Console

        Console(file=stream).out(line, style=style, highlight=False)
    else:
        print(line, file=stream, flush=True)


def warn(text: str) -> None:
    say(text, "yellow", "W")


def note_no_effect(what: str, why: str) -> None:
    warn(f"note: {what} has no effect: {why}")


def complain(text: str) -> None:
    for line in text.split("\n"):
        say(line, kind="E")


def banner(state: str) -> None:
    """trtexec's first and last lines."""
    if (voice := _voice.get()).is_trtexec:
        print(
            f"&&&& {state} TensorRT.trtexec [tensorkiln v{__version__}] # {printable(voice.command)}",
            flush=True,
        )


def outcome(passed: bool) -> None:
    """Polygraphy's last line."""
    voice, (kind, word, style) = _voice.get(), ("I", "PASSED", "green") if passed else ("E", "FAILED", "red")
    runtime = time.perf_counter() - voice.start
    say(
        f"[{kind}] {word} | Runtime: {runtime:.3f}s | Command: {voice.command}",
        f"bold {style}",
        kind,
        sys.stdout,
    )


def field(label: str, text: str) -> None:
    for number, line in enumerate(text.split("\n")):
        say(f"{'' if number else label:<10}{line}")


def wrote(path: str) -> None:
    field("wrote", path + (f" ({os.path.getsize(path) / 1e6:,.2f} MB)" if os.path.isfile(path) else ""))


def table(headings: Sequence[str], rows: Iterable[Sequence[str | tuple[str, str]]]) -> None:
    """A cell is text, or text and its style. Outside a terminal, each row stays on one line."""
    cells = [[(printable(c), "") if isinstance(c, str) else c for c in row] for row in (headings, *rows)]
    voice = _voice.get()
    if voice.is_trtexec or voice.file or voice.quiet or not sys.stdout.isatty():
        widths = [max(len(text) for text, _ in column) for column in zip(*cells)]
        for row in cells:
            say("  ".join(text.ljust(width) for (text, _), width in zip(row, [*widths[:-1], 0])).rstrip())
        return
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    drawn = Table(*(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)
    for row in cells[1:]:
        drawn.add_row(*(Text(*cell) for cell in row))
    Console().print(drawn)


def precision(blueprint: Blueprint) -> None:
    """Nothing for an engine that is all FP32."""
    chosen = blueprint.precision_plan
    if blueprint.precision != "fp32" or set(chosen.shares) - {"fp32"}:
        checked = "" if chosen.error is None else f"; error {chosen.error:.2g} on the sample data"
        field("products", chosen.summary + checked)
    if blueprint.invented_ranges:
        field(
            "", "Its ranges were calibrated on generated inputs: it is good for timing, not for real inputs."
        )


def some(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(map(printable, names[:most])) + f" and {len(names) - most} more" * (len(names) > most)


def telling(judged: Iterable[Judgement], outputs: Container[str]) -> tuple[list[Judgement], str]:
    """The outputs; and of many other tensors, only the first that fail, with a line for them all."""
    rows = list(judged)
    inner = [each for each in rows if each.name not in outputs]
    failed = [each for each in inner if not each.passed]
    if len(inner) <= _MOST_TENSORS or _is_verbose():
        return rows, ""
    rows = [*failed[:_MOST_TENSORS], *(each for each in rows if each.name in outputs)]
    return rows, f"Of {len(inner)} inner tensors, {len(failed) or 'none'} failed."


def judgements(judged: Iterable[Judgement], outputs: Container[str]) -> None:
    rows, summary = telling(judged, outputs)
    say()
    table(
        ["output", "error", "limit", "", ""],
        (
            [
                j.name,
                f"{j.error:.2g}",
                f"{j.limit:.2g}",
                ("ok", "green") if j.passed else ("WRONG", "red"),
                j.note,
            ]
            for j in rows
        ),
    )
    if summary:
        say(summary)
    say()


def shapes_text(shapes: Iterable[tuple[str, Sequence[object]]]) -> str:
    return " ".join(f"{name}:[{','.join(map(str, shape))}]" for name, shape in shapes) or "no inputs"


def _bar(*columns: str | ProgressColumn) -> Bar:
    """It is disabled outside a terminal, and where it would be drawn over the log."""
    from rich.console import Console
    from rich.progress import Progress as Bar

    console = Console(stderr=True)
    is_drawn = console.is_terminal and not _voice.get().quiet and not _is_verbose()
    return Bar(*columns, console=console, transient=True, disable=not is_drawn)


@contextmanager
def build_progress() -> Iterator[Progress]:
    """A bar in a terminal; elsewhere, a line for each phase."""
    from rich.progress import BarColumn, MofNCompleteColumn, SpinnerColumn

    with _bar(SpinnerColumn(), "{task.description}", BarColumn(), MofNCompleteColumn()) as bar:
        task, phases = bar.add_task("building"), set()

        def update(phase: str, done: int, total: int) -> None:
            bar.update(task, description=phase, completed=done, total=total)
            if bar.disable and phase not in phases:
                phases.add(phase)
                say(f"{phase}...", stream=sys.stderr)

        yield update


@contextmanager
def record_progress(done: int, total: int) -> Iterator[Callable[[int], None]]:
    """A bar in a terminal; elsewhere, a line every ten seconds."""
    from rich.progress import BarColumn, MofNCompleteColumn, TimeRemainingColumn

    with _bar(BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()) as bar:
        task, said = bar.add_task("", completed=done, total=total), time.monotonic()

        def advance(count: int) -> None:
            nonlocal said
            bar.advance(task, count)
            if bar.disable and time.monotonic() - said > 10:
                said = time.monotonic()
                say(f"{bar.tasks[0].completed:,.0f} of {total:,} records...", stream=sys.stderr)

        yield advance
