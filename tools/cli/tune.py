"""`opkiln tune` and `opkiln rpc`."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from opkiln.dsl.errors import Error
from opkiln.tools.cli.options import Target, check_destinations, is_model, model_request
from opkiln.tools.text import parse_target, printable

rpc = typer.Typer(
    name="rpc", help="Lend machines to `opkiln tune` and `opkiln.tune`.", no_args_is_help=True
)

Host = Annotated[str, Option(help="The address to listen on. There is no authentication.")]
Port = Annotated[int, Option(min=1, max=65535)]


def tune(
    files: Annotated[
        list[Path], Argument(help="TOML case files, as for `opkiln verify`, or ONNX models.")
    ],
    shape: Annotated[
        list[str] | None, Option(help="INPUT=SHAPE, in place of a model's own.")
    ] = None,
    name: Annotated[
        list[str] | None, Option("--name", "-k", help="Tune cases whose name holds this pattern.")
    ] = None,
    level: Annotated[int | None, Option(min=0, help="Tune cases of this level and below.")] = None,
    seconds: Annotated[float, Option(help="The budget of each case.")] = 30,
    target: Target = "llvm",
    rpc: Annotated[str | None, Option(help="Measure on the servers at HOST:PORT/KEY.")] = None,
    json: Annotated[Path | None, Option(help="Write the results to this file.")] = None,
    plot: Annotated[
        Path | None, Option(help="Draw best time against search time in this .svg or .png.")
    ] = None,
) -> None:
    """Tune each case and store its record. After Ctrl-C, the same command resumes."""
    from opkiln.tools.harness import cases

    models, others = [f for f in files if is_model(f)], [f for f in files if not is_model(f)]
    chosen = cases.select(others, name or [], level) if others else []
    check_destinations(json, plot)

    from opkiln.targets.registry import resolve
    from opkiln.tools.harness.workload import Workload
    from opkiln.tools.tuning.report import Report
    from opkiln.tools.tuning.tune import budget_of, tune_on_arrays, tune_request

    budget_of(seconds)
    resolve(parsed := parse_target(target))
    report, has_failed = Report(seconds, json), False
    for file in models:
        request = model_request(file, shape or [], target)
        _, outcome = tune_request(request, budget_of(seconds), None, rpc)
        print(report.add(file.name, outcome), flush=True)
    for case in chosen:
        try:
            workload = Workload(case)
            arrays = workload.inputs(workload.data_kinds[0], seed=0)
            declared = workload.fn, workload.build_shapes, arrays
            _, outcome = tune_on_arrays(*declared, case.attrs, case.constants, seconds, parsed, rpc)
            print(report.add(case.name, outcome), flush=True)
        except Error as error:
            print(printable(f"{case.name}: {error}"), file=sys.stderr)
            has_failed = True
    if plot is not None:
        report.draw(plot)
    raise typer.Exit(has_failed)


@rpc.command()
def tracker(host: Host = "127.0.0.1", port: Port = 9190) -> None:
    """Run TVM's RPC tracker, which hands servers to searches."""
    from opkiln.tools.tuning.rpc.server import run_tracker

    run_tracker(host, port)


@rpc.command()
def server(
    key: Annotated[str, Option(help="A name that machines of one kind share.")],
    tracker: Annotated[str, Option(help="HOST:PORT.")] = "127.0.0.1:9190",
    target: Target = "llvm",
    host: Host = "127.0.0.1",
    port: Port = 9091,
) -> None:
    """Run TVM's RPC server. It runs whatever code it is sent."""
    from opkiln.tools.tuning.rpc.messages import parse_address
    from opkiln.tools.tuning.rpc.server import run_server

    run_server(host, port, parse_address(tracker, "--tracker"), key, parse_target(target))
