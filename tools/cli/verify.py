"""`opkiln verify`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from opkiln.tools.cli.options import Target
from opkiln.tools.text import parse_target


def verify(
    files: Annotated[
        list[Path] | None, Argument(help="TOML case files; the shipped cases if none is given.")
    ] = None,
    name: Annotated[
        list[str] | None, Option("--name", "-k", help="Run cases whose name holds this pattern.")
    ] = None,
    level: Annotated[int | None, Option(min=0, help="Run cases of this level and below.")] = None,
    target: Target = "llvm",
    seed: Annotated[int, Option(min=0, help="The seed of the inputs.")] = 0,
    junit: Annotated[Path | None, Option(dir_okay=False, help="Write JUnit XML here.")] = None,
    json: Annotated[Path | None, Option(dir_okay=False, help="Write JSON here.")] = None,
    save: Annotated[
        Path | None, Option(file_okay=False, help="Save the arrays of failures in this folder.")
    ] = None,
    timeout: Annotated[float, Option(min=0, max=86400, help="Seconds allowed to a case.")] = 600,
) -> None:
    """Build, launch and compare cases. Exits with 1 if any does not pass."""
    from opkiln.tools.harness import cases, display, isolation, results

    chosen = cases.select(files or [], name or [], level)
    if target != "llvm":  # the default needs no check, and so no TVM in this process
        from opkiln.targets.registry import resolve

        resolve(parse_target(target))
    if target == "cuda-emu":
        chosen = [cases.cut_down(case) for case in chosen]
    for path in filter(None, (junit, json)):
        path.parent.mkdir(parents=True, exist_ok=True)
    options = results.Options(target, seed, save, timeout)
    with isolation.CaseWorker(options) as child:
        outcomes = [child.run(case) for case in display.with_progress(chosen)]
    display.show(outcomes)
    if junit:
        results.write_junit(outcomes, junit)
    if json:
        results.write_json(outcomes, options, json)
    raise typer.Exit(any(outcome.status != "passed" for outcome in outcomes))
