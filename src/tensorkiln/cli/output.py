"""Drawing in the terminal. Names come from a model, so they are never read as markup or control codes."""

from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich import progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tensorkiln.ir import dims
from tensorkiln.runtime.blueprint import Blueprint
from tensorkiln.runtime.plan import Step

if TYPE_CHECKING:
    from tensorkiln.accuracy.measure import Judgement
    from tensorkiln.tuning.contest import Progress

_MOST_TENSORS = 5


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(text: str = "", style: str = "") -> None:
    Console(soft_wrap=True).print(Text(printable(text), style))


def field(label: str, text: str) -> None:
    for number, line in enumerate(text.split("\n")):
        say(f"{'' if number else label:<10}{line}")


def table(headings: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    drawn = Table(box=None, pad_edge=False)
    for heading in headings:
        drawn.add_column(heading, overflow="fold")
    for row in rows:
        drawn.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    if (console := Console()).is_terminal:
        console.print(drawn)
        return
    # In a file or a pipe, each row stays on one line.
    for line in Console(width=100_000).render_lines(drawn, pad=False):
        print("".join(segment.text for segment in line).rstrip())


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


def judgements(judged: "Iterable[Judgement]", outputs: Container[str]) -> None:
    """The outputs; and of many other tensors, only the first that fail."""
    rows = list(judged)
    inner = [each for each in rows if each.name not in outputs]
    failed = [each for each in inner if not each.passed]
    if len(inner) > _MOST_TENSORS:
        rows = [*failed[:_MOST_TENSORS], *(each for each in rows if each.name in outputs)]
    say()
    table(
        ["output", "error", "limit", "", ""],
        (
            [
                j.name,
                f"{j.error:.2g}",
                f"{j.limit:.2g}",
                Text("ok", "green") if j.passed else Text("WRONG", "red"),
                j.note,
            ]
            for j in rows
        ),
    )
    if len(inner) > _MOST_TENSORS:
        say(f"Of {len(inner)} inner tensors, {len(failed) or 'none'} failed.")
    say()


def outcome(passed: bool) -> None:
    say(*(("PASSED", "bold green") if passed else ("FAILED", "bold red")))


def shapes_text(shapes: Iterable[tuple[str, Sequence[dims.Dim]]]) -> str:
    return " ".join(f"{name}:{dims.show(shape).replace(' ', '')}" for name, shape in shapes) or "no inputs"


def nodes_text(step: Step) -> str:
    return " + ".join(f"{name} ({op_type})" for name, op_type in step.nodes) or "(copy)"


@contextmanager
def build_progress() -> Iterator["Progress"]:
    """A bar in a terminal; elsewhere, a line for each phase."""
    console, phases = Console(stderr=True), set()
    columns = (
        progress.SpinnerColumn(),
        "{task.description}",
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
    )
    with progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("building")

        def update(phase: str, done: int, total: int) -> None:
            bar.update(task, description=phase, completed=done, total=total)
            if not console.is_terminal and phase not in phases:
                phases.add(phase)
                console.print(f"{phase}...", highlight=False)

        yield update
