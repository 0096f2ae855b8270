"""Tune one row both ways, check both results, and time them in turns."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import te

from opkiln.dsl.errors import ExecutionError
from opkiln.targets.cpu.processor import this_processor
from opkiln.tools.bench import data, reference
from opkiln.tools.bench.gains import tune_row
from opkiln.tools.bench.metaschedule.declarations import BY_ROW
from opkiln.tools.bench.metaschedule.search import search
from opkiln.tools.bench.rows import Row
from opkiln.tools.measure.comparison import as_tuple
from opkiln.tools.measure.timing import call_times
from opkiln.tools.measure.worker import Failure, Worker

_ROUNDS = 7
_WARMING_SECONDS, _TIMING_SECONDS, _RESTING_SECONDS = 0.05, 0.15, 0.1
_PATIENCE = 120


def compare(row: Row, seconds: float, rival_seconds: float, batch: int) -> dict[str, Any]:
    row = row.model_copy(update={"constants": []})  # neither side packs its weights in advance
    processor, arrays = this_processor(), reference.arrays_of(row)
    expected = reference.expected(row, arrays)
    kernel, outcome = tune_row(row, seconds)

    inputs = [te.placeholder(a.shape, a.dtype.name, f"input{i}") for i, a in enumerate(arrays)]
    function = te.create_prim_func([*inputs, *BY_ROW[row.name](*inputs)])
    options = {"mtriple": processor.triple, "mcpu": processor.model}
    target = tvm.target.Target({"kind": "llvm", "num-cores": processor.machine.threads, **options})
    found = search(function, target, rival_seconds, batch)

    def start_ours() -> Callable[[Any], float]:
        data.check(row, as_tuple(kernel(*arrays)), expected)
        return functools.partial(_time_round, functools.partial(kernel, *arrays))

    def start_theirs(module: Any) -> Callable[[Any], float]:
        outputs = [tvm.runtime.tensor(np.full_like(wanted, np.nan)) for wanted in expected]
        tensors = [*map(tvm.runtime.tensor, arrays), *outputs]
        call = functools.partial(tvm.tirx.build(module, target)["main"], *tensors)
        call()
        data.check(row, [output.numpy() for output in outputs], expected)
        return functools.partial(_time_round, call)

    # A process a side, so that neither's threads are left spinning beside the other's.
    with contextlib.ExitStack() as stack:
        sides = [
            stack.enter_context(_first_right(starts, name))
            for name, starts in (
                ("opkiln", [start_ours]),
                ("MetaSchedule", [functools.partial(start_theirs, m) for m in found.modules]),
            )
        ]
        rounds = [[side.call(None, _PATIENCE) for side in sides] for _ in range(_ROUNDS)]
    if failure := next((t for times in rounds for t in times if isinstance(t, Failure)), None):
        raise ExecutionError(f"a kernel could not be timed: {failure.cause}")
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    return {
        "speedup": theirs / ours,
        "opkiln": {
            "seconds": ours,
            "trials": len(outcome.trials),
            "gain_over_heuristic": outcome.heuristic_seconds / outcome.seconds,
        },
        "metaschedule": {"seconds": theirs, "trials": found.trials, "searched": found.seconds},
    }


def _first_right(starts: Sequence[Callable[[], Any]], name: str) -> Worker:
    cause = "it found no kernel"
    for worker in map(Worker, starts):
        if not isinstance(outcome := worker.call(None, _PATIENCE), Failure):
            return worker
        cause = outcome.cause
    raise ExecutionError(f"{name} has no kernel that is right: {cause}")


def _time_round(call: Callable[[], Any], _: None) -> float:
    time.sleep(_RESTING_SECONDS)
    call_times(call, _WARMING_SECONDS)
    return statistics.median(call_times(call, _TIMING_SECONDS))
