"""Measure what tuning gains over the heuristic on the benchmark's rows."""

from collections.abc import Sequence
from pathlib import Path

from opkiln.targets.cpu.cores import thread_count
from opkiln.tools.bench import reference, subject
from opkiln.tools.bench.rows import Row
from opkiln.tools.bench.runner import bench_environment
from opkiln.tools.runtime.kernel import Kernel
from opkiln.tools.tuning.report import Report
from opkiln.tools.tuning.session import Outcome
from opkiln.tools.tuning.tune import tune_on_arrays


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
    shapes = [array.shape for array in arrays]
    return tune_on_arrays(subject.step_of(row), shapes, arrays, row.attrs, row.constants, seconds)
