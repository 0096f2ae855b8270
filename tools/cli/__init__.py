"""The `opkiln` command. A command imports what it needs when it runs, so help comes up at once."""

import io
import sys

import typer

from opkiln.dsl.errors import Error
from opkiln.tools.cli.bench import bench
from opkiln.tools.cli.bundle import bundle
from opkiln.tools.cli.cache import cache
from opkiln.tools.cli.doctor import doctor
from opkiln.tools.cli.explain import explain
from opkiln.tools.cli.export import export
from opkiln.tools.cli.tune import rpc, tune
from opkiln.tools.cli.verify import verify
from opkiln.tools.text import printable

app = typer.Typer(
    help="Write an operator once in TVM's te; get its gradient, a fast kernel and a check.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (verify, explain, tune, bench, export, bundle, doctor):
    app.command()(command)
for group in (cache, rpc):
    app.add_typer(group)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a case's name may not fit the locale
    try:
        app(prog_name="opkiln")
    except (Error, OSError) as error:
        print(printable(f"opkiln: {error}"), file=sys.stderr)
        sys.exit(2)
