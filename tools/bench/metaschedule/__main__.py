"""The comparison's command line."""

import importlib.util
import json
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from opkiln.dsl import process
from opkiln.dsl.errors import Error
from opkiln.targets.cpu.processor import this_processor
from opkiln.tools.bench import rows
from opkiln.tools.bench.metaschedule.declarations import BY_ROW
from opkiln.tools.bench.runner import bench_environment


def main(
    file: Annotated[Path, Argument(help="The JSON file, written anew after each operator.")],
    row: Annotated[list[str] | None, Option(help=f"Some of {', '.join(BY_ROW)}.")] = None,
    seconds: Annotated[float, Option(help="opkiln's budget for each operator.")] = 30,
    rival_seconds: Annotated[float, Option(help="MetaSchedule's budget for each.")] = 300,
    batch: Annotated[int, Option(min=1, help="MetaSchedule's trials between updates.")] = 64,
) -> None:
    """Tune four operators with opkiln and with MetaSchedule, and time the results side by side."""
    if not set(row or ()) <= set(BY_ROW):
        raise typer.BadParameter(f"the rows are {', '.join(BY_ROW)}")
    if not all(map(importlib.util.find_spec, ("xgboost", "cloudpickle", "psutil"))):
        raise typer.BadParameter("MetaSchedule needs more: pip install 'opkiln[metaschedule]'")
    processor = this_processor()
    results: dict[str, Any] = {}
    document = {
        "format": 1,
        "machine": processor.model,
        "threads": processor.machine.threads,
        "budget_seconds": {"opkiln": seconds, "metaschedule": rival_seconds},
        "rows": results,
    }
    file.write_text(json.dumps(document, indent=1) + "\n")

    from opkiln.tools.bench.metaschedule.comparison import compare

    variables = {"TVM_NUM_THREADS": str(processor.machine.threads), "TVM_BIND_THREADS": "0"}
    with bench_environment(processor.machine.threads), process.environment(variables):
        for chosen in rows.select([], [], row or list(BY_ROW)):
            try:
                results[chosen.name] = compare(chosen, seconds, rival_seconds, batch)
            except Error as error:
                results[chosen.name] = {"error": str(error)}
            file.write_text(json.dumps(document, indent=1) + "\n")
    raise typer.Exit(any("error" in result for result in results.values()))


if __name__ == "__main__":
    typer.run(main)
