"""`opkiln bench`."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from opkiln.tools.cli.options import check_destinations


def bench(
    names: Annotated[
        list[str] | None, Argument(help="Rows to run, by name or by a pattern such as 'conv*'.")
    ] = None,
    suite: Annotated[
        list[str] | None, Option(help="main, user, irregular, attention, scan, precision, dense.")
    ] = None,
    group: Annotated[
        list[str] | None, Option(help="pool, reduce, conv, fused, or any suite but main.")
    ] = None,
    peers: Annotated[
        str, Option(help="Some of torch,compile,widened,packed,sdpa,flex,onnx,numpy; all; none.")
    ] = "all",
    rounds: Annotated[int, Option(min=1, help="How often the sides take turns.")] = 5,
    figures: Annotated[
        bool | None,
        Option(help="Time run-time dimensions and ten times the batch. Default: for a few rows."),
    ] = None,
    json: Annotated[Path | None, Option(help="Write the results to this file.")] = None,
    chart: Annotated[Path | None, Option(help="Draw the speed-ups in this .svg or .png.")] = None,
    tune: Annotated[
        float | None,
        Option(help="In place of the peers: tune each row for so many seconds, and give the gain."),
    ] = None,
) -> None:
    """Time opkiln beside PyTorch, torch.compile, ONNX Runtime and NumPy.

    With no filter it runs the main suite. A name or a group is looked for in every suite.
    """
    from opkiln.tools.bench import rows
    from opkiln.tools.bench.peers import PEERS

    chosen = rows.select(suite or ([] if names or group else ["main"]), group or [], names or [])
    rivals = {"all": list(PEERS), "none": []}.get(peers, list(dict.fromkeys(peers.split(","))))
    rows.check_choices("a peer", rivals, list(PEERS))
    check_destinations(json, chart)

    if tune is not None:
        from opkiln.tools.bench.gains import measure_gains

        measure_gains(chosen, tune, json, chart)
        return

    from opkiln.tools.bench import report, runner

    results = runner.run(
        chosen,
        rivals,
        rounds,
        figures,
        lambda row: print(report.progress_line(row), file=sys.stderr),
    )
    report.print_results(results)
    if json is not None:
        json.write_text(results.model_dump_json(indent=1) + "\n")
    if chart is not None:
        report.draw(results, chart)
    raise typer.Exit(1 if results.failures else 0)
