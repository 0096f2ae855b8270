"""The progress bar and the table of `opkiln verify`."""

import collections
from collections.abc import Iterator, Sequence

from rich import progress
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from opkiln.tools.console import results_console
from opkiln.tools.harness.cases import Case
from opkiln.tools.harness.results import Result
from opkiln.tools.text import printable


def with_progress(cases: Sequence[Case]) -> Iterator[Case]:
    console = Console(stderr=True)
    columns = (
        progress.BarColumn(bar_width=24),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
    )
    hidden = not console.is_terminal
    with progress.Progress(*columns, console=console, transient=True, disable=hidden) as bar:
        task = bar.add_task("", total=len(cases))
        for done, case in enumerate(cases):
            bar.update(task, completed=done, description=printable(case.name))
            yield case


def show(results: Sequence[Result]) -> None:
    console = results_console()
    figures = ("error", "tolerance", "build ms", "run ms")
    table = Table(
        Column("case", overflow="fold"),
        Column("result", no_wrap=True),
        *(Column(title, justify="right", no_wrap=True) for title in figures),
        box=None,
        pad_edge=False,
    )
    for result in results:
        table.add_row(
            printable(result.case),
            Text(result.status, "green" if result.status == "passed" else "bold red"),
            _figure(result.error, 1, ".2g"),
            _figure(result.tolerance, 1, ".2g"),
            _figure(result.build_seconds, 1000, ".0f"),
            _figure(result.run_seconds, 1000, ".2f"),
        )
    console.print(table)
    for result in results:
        if result.status != "passed":
            console.print(f"\n{printable(result.explanation)}", soft_wrap=True)
    counts = collections.Counter(result.status for result in results)
    console.print("\n" + ", ".join(f"{count} {status}" for status, count in counts.items()))


def _figure(value: float | None, scale: float, style: str) -> str:
    return "-" if value is None else format(value * scale, style)
