"""Run one case in this process."""

import re
import time
import traceback
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opkiln.dsl.errors import Error
from opkiln.dsl.evaluator import Evaluator
from opkiln.dsl.te.tracing.guards import sizes_at_hand
from opkiln.tools.build import build
from opkiln.tools.check.allowances import uses_winograd, winograd_error
from opkiln.tools.check.gradient_formulas import check_formulas
from opkiln.tools.harness.cases import Case
from opkiln.tools.harness.results import Options, Result
from opkiln.tools.harness.workload import Workload
from opkiln.tools.measure.comparison import Comparison, compare
from opkiln.tools.measure.guard_zones import launch
from opkiln.tools.text import parse_target

Builder = Callable[..., Callable[..., Any]]

_LONGEST_STEM = 200  # bytes; a file's name may have 255


def run_case(case: Case, options: Options, builder: Builder = build) -> Result:
    """Build `case` with `builder`, and compare its results on each kind of data."""
    try:
        return _run(Workload(case), options, builder)
    except Error as error:
        return Result.of(case, options, "error", message=str(error))
    except Exception:  # the user's own reference, most likely
        return Result.of(case, options, "error", message=traceback.format_exc(limit=-3).strip())


def _run(workload: Workload, options: Options, builder: Builder) -> Result:
    case, kernel = workload.case, None
    comparisons: list[Comparison] = []
    build_times, run_times, problems = [], [], []
    for data in workload.data_kinds:
        arrays = workload.inputs(data, options.seed)
        if kernel is None or case.constants:
            constants = {position: arrays[position] for position in case.constants}
            start = time.perf_counter()
            with sizes_at_hand(workload.build_shapes, workload.shapes):
                kernel = builder(
                    workload.fn,
                    workload.build_shapes,
                    workload.dtypes,
                    attrs=case.attrs,
                    constants=constants or None,
                    target=parse_target(options.target),
                )
            build_times.append(time.perf_counter() - start)
        is_winograd = uses_winograd(kernel)
        if is_winograd and data == "nan" and comparisons:
            continue  # it spreads a NaN over its tile
        passed = [array for i, array in enumerate(arrays) if i not in case.constants]
        launched = launch(kernel, passed, workload.outputs)
        run_times.append(launched.seconds)
        problems += launched.faults + launched.unwritten
        expectations = workload.expectations(arrays)
        for position, (expected, allowed) in enumerate(expectations):
            if is_winograd and case.tolerance(launched.outputs[position].dtype.name) is None:
                allowed = allowed + winograd_error(expected)
            comparisons.append(compare(launched.outputs[position], expected, allowed))
            if not comparisons[-1].ok:
                problems.append(f"output {position}: {comparisons[-1].message}")
        if data == workload.data_kinds[0]:
            problems += _wrong_gradients(workload, arrays, options.seed)
        if problems:
            problems[0] = f"on {data} data, {problems[0]}"
            if options.save is not None:
                groups = {"input": arrays, "output": launched.outputs}
                groups["expected"] = [values for values, _ in expectations]
                problems.append(f"the arrays are in {_save(options.save, case, groups)}")
            break
    worst = max(comparisons, key=lambda comparison: comparison.ratio)
    return Result.of(
        case,
        options,
        "failed" if problems else "passed",
        message="\n".join(problems),
        error=worst.error,
        tolerance=worst.allowed,
        build_seconds=build_times[0],
        run_seconds=min(run_times),
    )


def _wrong_gradients(workload: Workload, arrays: Sequence[np.ndarray], seed: int) -> list[str]:
    """Check a training step that has no reference against finite differences."""
    if workload.case.step != "train" or workload.reference is not None:
        return []
    forward, both, count = workload.forward, workload.declaration, len(workload.forward.inputs)
    backward = Evaluator(both.inputs, both.outputs[len(forward.outputs) :])
    rng = np.random.default_rng(seed)
    findings = check_formulas(forward, backward, workload.wrt, arrays[:count], arrays[count:], rng)
    return [f"{f.subject}: {f.detail}" for f in findings if f.status == "WRONG"]


def _save(folder: Path, case: Case, groups: dict[str, list[np.ndarray]]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    name = f"{case.file.stem}-{case.name}"
    stem = re.sub(r"[^\w.-]+", "_", name).encode()[:_LONGEST_STEM].decode(errors="ignore")
    if stem != name.replace(" ", "_"):  # another name may have come to the same
        stem += f"-{zlib.crc32(name.encode(errors='replace')):08x}"
    path = folder / f"{stem}.npz"
    arrays: dict[str, Any] = {
        # NumPy's format has no bfloat16.
        f"{group}{i}": array.astype(np.float32) if array.dtype.name == "bfloat16" else array
        for group, members in groups.items()
        for i, array in enumerate(members)
    }
    np.savez(path, **arrays)
    return path
