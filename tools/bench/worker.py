"""The jobs of one side's process: preparing a row, checking it, and timing it."""

import os
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from opkiln.dsl import process
from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.errors import ExecutionError
from opkiln.tools.bench import data
from opkiln.tools.bench.peers import PEERS
from opkiln.tools.bench.rows import Row
from opkiln.tools.measure.timing import call_times, wait_until_idle

INPUTS, EXPECTED = "inputs.npz", "expected.npz"

# Untimed calls open each round, until caches are warm.
_WARMING_SECONDS = 0.03
_TIMING_SECONDS = 0.06
_MOST_TURNS = 4
_MOST_STOLEN = 0.02  # of a turn

_calls: dict[str, Callable[[], Any]] = {}


def start() -> Callable[[Callable[[], Any]], Any]:
    process.silence()  # some peers print whole graphs when they fail
    return _guarded


def _guarded(job: Callable[[], Any]) -> Any:
    """Return `job()` or its error. Raising would end this process, and the other variants in it."""
    try:
        return job()
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        return ExecutionError(f"{type(error).__name__}: {first_line[:200]}")


def prepare_peer(name: str, row: Row, folder: Path, threads: int) -> dict[str, float]:
    call = PEERS[name].prepare(row, data.load(folder / INPUTS), threads)
    data.check(row, call(), data.load(folder / EXPECTED), row.tolerance)
    _calls[name] = call
    return {}


def prepare_opkiln(variant: str, row: Row, folder: Path, threads: int) -> dict[str, float]:
    from opkiln.tools.bench import subject

    built = subject.prepare(row, data.load(folder / INPUTS), variant)
    result, expected = built.call(), data.load(folder / EXPECTED)
    results = list(result) if isinstance(result, tuple | list) else [result]
    if variant == "larger":
        results = _shrunk(row, results, expected, subject.GROWTH)
    data.check(row, results, expected)
    _calls[variant] = built.call
    sizes = {"workspace_bytes": built.kernel.workspace_bytes} if built.kernel else {}
    return {"build_seconds": built.seconds, **sizes}


def call_overhead() -> float:
    """Return the time of a tiny call. As the first build, it also loads the compiler."""
    from opkiln.tools.bench import subject

    return statistics.median(call_times(subject.tiny_call(), _TIMING_SECONDS))


def time_round(name: str) -> float:
    """Return the median time of a call, in seconds. A turn that the host disturbed is repeated."""
    for _ in range(_MOST_TURNS):
        stolen = _stolen_seconds()
        times = call_times(_calls[name], _WARMING_SECONDS)
        if times[0] <= 5 * _TIMING_SECONDS:  # else too long a call for warming to matter
            stolen, times = _stolen_seconds(), call_times(_calls[name], _TIMING_SECONDS)
        if _stolen_seconds() - stolen <= _MOST_STOLEN * sum(times):
            break
    wait_until_idle()
    return statistics.median(times)


def _stolen_seconds() -> float:
    """Return how long a hypervisor has kept this machine's cores from running."""
    with open("/proc/stat") as file:
        return int(file.readline().split()[8]) / os.sysconf("SC_CLK_TCK")


def forget() -> None:
    _calls.clear()


def _shrunk(
    row: Row, results: list[np.ndarray], expected: list[np.ndarray], growth: int
) -> list[np.ndarray]:
    """Return the results of a repeated batch as those of its last repetition.

    The gradient of an input that all repetitions share is their sum.
    """
    gradients = sum(dtype in FLOATS for dtype in row.input_dtypes) * row.is_training
    first_gradient = len(results) - gradients
    shrunk = []
    for position, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        if result.shape != wanted.shape:
            shrunk.append(result[-len(wanted) :])
        else:
            shrunk.append(result / growth if position >= first_gradient else result)
    return shrunk
