"""A search's progress bar, on stderr if that is a terminal."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from opkiln.tools.text import printable

# Of the seconds spent, the count of trials, the heuristic's time and the best ratio to it.
Show = Callable[[float, int, float, float], None]


@contextlib.contextmanager
def progress_bar(operator: str, seconds: float) -> Iterator[Show]:
    console = Console(stderr=True)
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[status]}"),
        console=console,
        auto_refresh=False,  # a thread would disturb the timing, and make forking unsafe
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not console.is_terminal,
    )
    task = bar.add_task(printable(operator[:40]), total=seconds, status="")

    def show(elapsed: float, trials: int, heuristic_seconds: float, ratio: float) -> None:
        status = f"{trials} trials, best {heuristic_seconds * ratio * 1e3:.4g} ms, {1 / ratio:.2f}x"
        bar.update(task, completed=elapsed, status=status, refresh=True)

    with contextlib.nullcontext() if bar.disable else bar:
        yield show
