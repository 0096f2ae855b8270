"""The console that tables of results are printed on."""

from rich.console import Console

# A log file has no width to fit.
_UNLIMITED_WIDTH = 1000


def results_console() -> Console:
    """Return a console that prints text as it is, and cuts nothing short in a file."""
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = _UNLIMITED_WIDTH
    return console
