"""Run rows on all sides, one process a side, in interleaved rounds."""

import contextlib
import functools
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from opkiln.dsl.errors import ExecutionError
from opkiln.dsl.process import environment
from opkiln.targets.cpu.processor import this_processor
from opkiln.tools.bench import data, reference, roofline, subject, worker
from opkiln.tools.bench.peers import PEERS
from opkiln.tools.bench.results import Results, Roofline, RowResult, Side, summarize
from opkiln.tools.bench.rows import Row, goals
from opkiln.tools.measure.worker import Failure, Worker

_THREAD_VARIABLES = ("OPKILN_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# These would keep OpenBLAS from choosing its best kernels.
_UNSET_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
# With these glibc never gives memory back, so no side pays for page faults.
_KEEPING_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
_LONGEST_JOB_SECONDS = 86_400
_FAR_BEHIND = 4  # times


def run(
    rows: Sequence[Row],
    peers: Sequence[str],
    rounds: int,
    figures: bool | None,
    on_row: Callable[[RowResult], None],
) -> Results:
    """Measure `rows`. `figures` says whether to time their variants; None leaves it to each."""
    processor = this_processor()
    threads = processor.machine.threads
    installed = [name for name in peers if not PEERS[name].missing]
    results = []
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(bench_environment(threads))
        stack.enter_context(environment(_KEEPING_MEMORY))
        processes = {
            name: stack.enter_context(Worker(worker.start, fresh=True))
            for name in ("opkiln", *installed)
        }
        limits = roofline.measure()
        call_seconds = [_call(processes["opkiln"], worker.call_overhead)]
        for row in rows:
            variants = _variants(row, row.figures if figures is None else figures)
            takers = [name for name in installed if row.peers and PEERS[name].takes(row)]
            result = _describe(row, folder, limits, variants, takers)
            _measure(row, result, processes, folder, threads, rounds)
            results.append(result)
            on_row(result)
            call_seconds.append(_call(processes["opkiln"], worker.call_overhead))
        # A host may lend a single core for a while, and a ceiling can only be measured too low.
        limits = limits.at_least(roofline.measure())
    for result in results:
        result.floor_seconds = limits.floor(result.array_bytes, result.operations)
    packages = ["opkiln", "apache-tvm", "numpy", *(p for n in installed for p in PEERS[n].packages)]
    return Results(
        machine=processor.model,
        threads=threads,
        versions={package: metadata.version(package) for package in packages},
        missing_peers={name: PEERS[name].missing for name in peers if name not in installed},
        roofline=limits,
        call_seconds=statistics.median(call_seconds),
        rows=results,
        groups=summarize(results, goals()),
    )


def _variants(row: Row, figures: bool) -> list[str]:
    possible = {
        "batch": row.batched,
        "image": row.image_axes,
        "length": row.lengths,
        "larger": row.batched,
    }
    fused = ["fused"] if subject.uses_autograd(row) and not row.in_pytorch else []
    return ["fixed", *fused, *(variant for variant, axes in possible.items() if figures and axes)]


def _describe(
    row: Row, folder: Path, limits: Roofline, variants: Sequence[str], peers: Sequence[str]
) -> RowResult:
    """Write the row's arrays for the sides to read, and return its result with no times yet."""
    arrays = reference.arrays_of(row)
    data.save(folder / worker.INPUTS, arrays)
    data.save(folder / worker.EXPECTED, reference.expected(row, arrays))
    size = subject.array_bytes(row)
    operations = subject.operations(row)
    return RowResult(
        name=row.name,
        group=row.group,
        goal=row.goal,
        array_bytes=size,
        operations=operations,
        floor_seconds=limits.floor(size, operations),
        opkiln={variant: Side() for variant in variants},
        peers={name: Side() for name in peers},
    )


def _measure(
    row: Row,
    result: RowResult,
    processes: dict[str, Worker],
    folder: Path,
    threads: int,
    rounds: int,
) -> None:
    sides: list[tuple[str, Side, Worker, Callable[..., dict[str, float]]]] = []
    sides += [(n, s, processes["opkiln"], worker.prepare_opkiln) for n, s in result.opkiln.items()]
    sides += [(n, s, processes[n], worker.prepare_peer) for n, s in result.peers.items()]
    for name, side, process, prepare in sides:
        with _noting_failure(side):
            for field, value in _call(process, prepare, name, row, folder, threads).items():
                setattr(side, field, value)
    for _ in range(rounds):
        for name, side, process, _ in sides:
            if side.error is None and not _is_far_behind(name, result):
                with _noting_failure(side):
                    side.rounds.append(_call(process, worker.time_round, name))
    for process in {process for _, _, process, _ in sides}:
        _call(process, worker.forget)


def _is_far_behind(name: str, result: RowResult) -> bool:
    """Return whether `name` is a peer so much slower than another that it needs no more turns."""
    own = result.peers[name].seconds if name in result.peers else None
    return any(own and p.seconds and own > _FAR_BEHIND * p.seconds for p in result.peers.values())


def _call(side: Worker, function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`, run in the process of one side."""
    outcome = side.call(functools.partial(function, *arguments), _LONGEST_JOB_SECONDS)
    if isinstance(outcome, Failure):
        raise ExecutionError(outcome.cause)
    if isinstance(outcome, ExecutionError):
        raise outcome
    return outcome


@contextlib.contextmanager
def _noting_failure(side: Side) -> Iterator[None]:
    try:
        yield
    except ExecutionError as error:
        side.error = str(error)


@contextlib.contextmanager
def bench_environment(threads: int) -> Iterator[Path]:
    """Set the variables that the sides' processes inherit; yield a folder with an empty cache."""
    with tempfile.TemporaryDirectory(prefix="opkiln-bench-") as folder:
        variables = {
            **dict.fromkeys(_THREAD_VARIABLES, str(threads)),
            **dict.fromkeys(_UNSET_VARIABLES),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",  # leaves no helper processes to compete
            "OPKILN_CACHE_DIR": os.path.join(folder, "cache"),
        }
        with environment(variables):
            yield Path(folder)
