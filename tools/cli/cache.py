"""`opkiln cache`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from opkiln.tools.compile.cache import kernels
from opkiln.tools.compile.cache.folder import cache_folder
from opkiln.tools.compile.cache.records import Records
from opkiln.tools.text import printable

cache = typer.Typer(
    name="cache", help="List, clear and share what is stored.", no_args_is_help=True
)

File = Annotated[Path, Argument(dir_okay=False, help="A file of JSON lines.")]


@cache.command("list")
def show() -> None:
    """Print the size of the stored kernels, and each tuning record."""
    print(summary())
    for record in _records().all():
        gain = record.heuristic_seconds / record.seconds
        line = f"{record.key[:8]}  {record.seconds * 1e3:9.4g} ms  {gain:5.2f}x  {record.operator}"
        print(printable(line))


@cache.command()
def clear(
    records: Annotated[bool, Option("--records", help="Delete the tuning records too.")] = False,
) -> None:
    """Delete the stored kernels. Tuning records took longer to make, and stay unless asked."""
    kernels.clear(cache_folder())
    if records:
        _records().clear()
    print(summary())


@cache.command()
def export(file: File) -> None:
    """Write the tuning records to a file."""
    from opkiln.tools.compile.cache.sharing import write_lines

    records = _records().all()
    write_lines(file, records)
    print(f"exported {len(records)} records")


@cache.command("import")
def import_(file: File) -> None:
    """Add the tuning records of a file. Of two for the same build, the faster stays."""
    from opkiln.tools.compile.cache.sharing import read_lines

    records = read_lines(file)
    _records().merge(records)
    print(f"read {len(records)} records")


def summary() -> str:
    sizes = kernels.sizes(cache_folder())
    return (
        f"{cache_folder()}: {len(sizes)} kernels in {sum(sizes) / 2**20:.1f} of "
        f"{kernels.limit_bytes() >> 20} MiB, {len(_records().all())} tuning records"
    )


def _records() -> Records:
    return Records(cache_folder(), tolerant=False)
