"""What tuning gains over the heuristic on the benchmark's rows."""

from collections.abc import Sequence
from pathlib import Path

from opkiln.targets.cpu.processor import thread_count
from opkiln.tools.bench import reference, subject
from opkiln.tools.bench.rows import Row
from opkiln.tools.bench.runner import bench_environment
from opkiln.tools.kernel import Kernel
from opkiln.tools.order import Order
from opkiln.tools.tuning.report import Report
from opkiln.tools.tuning.session import Outcome
from opkiln.tools.tuning.tune import budget_of, tune_order


def measure_gains(
    rows: Sequence[Row], seconds: float, json: Path | None, plot: Path | None
) -> None:
    report = Report(seconds, json)
    with bench_environment(thread_count()):
        for row in rows:
            print(report.add(row.name, tune_row(row, seconds)[1]), flush=True)
    if plot is not None:
        report.draw(plot)


def tune_row(row: Row, seconds: float) -> tuple[Kernel, Outcome]:
    arrays = reference.arrays_of(row)
    shapes, dtypes = [array.shape for array in arrays], [array.dtype for array in arrays]
    constants = {position: arrays[position] for position in row.constants}
    inputs = [array for position, array in enumerate(arrays) if position not in constants]
    budget = budget_of(seconds)
    order = Order.of(subject.step_of(row), shapes, dtypes, row.attrs, constants, "llvm", None)
    return tune_order(order, budget, inputs)
