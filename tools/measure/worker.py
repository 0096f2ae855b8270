"""A child process that runs jobs, so that a crash or a hang costs one job."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NamedTuple, Self

from opkiln.dsl import process
from opkiln.targets.cpu.cores import usable_cores

Start = Callable[[], Callable[[Any], Any]]

_CHILD_END = 3  # the descriptor of a new interpreter's connection
_FRESH = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as w; w.serve_fresh()"


class Failure(NamedTuple):
    cause: str
    is_timeout: bool = False


class Worker:
    """Calls `start()` in a child, and then the function that it returned on each job.

    After a failure, the next job gets a new child. The child is a fork, which spares it seconds of
    importing TVM. If `fresh`, it is a new interpreter, and `start` must pickle.
    """

    def __init__(self, start: Start, *, fresh: bool = False) -> None:
        self._start, self._fresh = start, fresh
        self._pid: int | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def call(self, job: Any, seconds: float) -> Any:
        self.submit(job, seconds)
        return self.result()

    def submit(self, job: Any, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds
        with contextlib.suppress(ConnectionError):  # `result` will tell how the child died
            if self._pid is None:
                self._start_child()
            self._connection.send((job, seconds))

    def fileno(self) -> int:
        return self._connection.fileno()

    def result(self) -> Any:
        """Wait for the job, and return its value or a `Failure`."""
        try:
            is_ready = self._connection.poll(max(self.deadline - time.monotonic(), 0))
            outcome = self._connection.recv() if is_ready else Failure("it took too long", True)
        except (EOFError, ConnectionError):
            code = self._reap()
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            outcome = Failure(f"the process died: {cause}")
        if isinstance(outcome, Failure):
            self.close()  # a wrong kernel may have damaged the child's memory
        return outcome

    def close(self) -> None:
        if self._pid is not None:
            os.kill(self._pid, signal.SIGKILL)
            self._reap()

    def _reap(self) -> int:
        """Wait for the child to end, and return its exit code."""
        pid, self._pid = self._pid, None
        assert pid is not None
        self._connection.close()
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def _start_child(self) -> None:
        self._connection, theirs = Pipe()
        setup = self._start, os.getpid(), usable_cores()
        if self._fresh:
            flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
            command = [sys.executable, *flags, "-c", _FRESH, *map(str, sys.path)]
            files: Any = [
                (os.POSIX_SPAWN_DUP2, theirs.fileno(), _CHILD_END),
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
            ]
            self._pid = os.posix_spawn(sys.executable, command, os.environ, file_actions=files)
        elif pid := os.fork():
            self._pid = pid
        else:
            try:
                self._connection.close()
                _serve(theirs, *setup)
            finally:
                os._exit(0)
        theirs.close()
        if self._fresh:
            self._connection.send(setup)


def serve_fresh() -> None:
    os.set_inheritable(_CHILD_END, False)  # or a grandchild would hide this process's death
    connection = Connection(_CHILD_END)
    _serve(connection, *connection.recv())


def _serve(connection: Connection, start: Start, parent: int, cores: set[int]) -> None:
    process.become_worker(parent, cores)
    function = None
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            job, seconds = connection.recv()
            signal.alarm(math.ceil(seconds) + 1)  # ends a hang even while the parent is stopped
            try:
                function = function or start()
                outcome = function(job)
            except Exception as error:
                outcome = Failure(str(error).strip().rpartition("\n")[2] or repr(error))
            signal.alarm(0)
            connection.send(outcome)


def share_out(
    workers: Sequence[Worker], jobs: Iterable[Any], seconds: float, deadline: float
) -> Iterator[tuple[Worker, Any, Any]]:
    """Run `jobs`, and yield each one's worker, the job and its outcome. Each may take `seconds`.

    No job starts after `deadline`, and one that is cut short by it has no outcome.
    """
    waiting, idle = deque(jobs), deque(workers)
    running: dict[Any, Any] = {}
    while True:
        while waiting and idle and (left := deadline - time.monotonic()) > 0:
            running[idle[0]] = job = waiting.popleft()
            idle.popleft().submit(job, min(seconds, left))
        if not running:
            return
        first = min(running, key=lambda worker: worker.deadline)
        ready: list[Any] = wait(list(running), max(first.deadline - time.monotonic(), 0))
        for worker in ready or [first]:
            job, outcome = running.pop(worker), worker.result()
            idle.append(worker)
            if ready or time.monotonic() < deadline:
                yield worker, job, outcome
