"""Child processes that each serve one function, so that a crash or a hang costs one call.

They are forked, as importing TVM again would take seconds of a search's budget.
"""

import contextlib
import math
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NamedTuple, NoReturn

from opkiln.targets.cpu.cores import usable_cores
from opkiln.tools.orphans import die_with

Start = Callable[[], Callable[[Any], Any]]

_FRESH = f"from {__name__} import serve_fresh; serve_fresh()"


class Failure(NamedTuple):
    cause: str
    is_timeout: bool = False


class Worker:
    """Calls `start()` in a child, and then what that returned on each job.

    After a failure, the next job gets a new child. If `fresh`, the child is a new interpreter, as
    a GPU needs, and `start` is sent to it.
    """

    def __init__(self, start: Start, *, fresh: bool = False) -> None:
        self._start, self._fresh = start, fresh
        self._pid: int | None = None

    def call(self, job: Any, seconds: float) -> Any:
        self.submit(job, seconds)
        return self.result()

    def submit(self, job: Any, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds
        with contextlib.suppress(ConnectionError):  # `result` will tell how the child died
            if self._pid is None:
                self._fork()
            self._connection.send((job, seconds))

    def fileno(self) -> int:
        return self._connection.fileno()

    def result(self) -> Any:
        """What the job returned, or a `Failure`."""
        try:
            is_ready = self._connection.poll(max(self.deadline - time.monotonic(), 0))
            outcome = self._connection.recv() if is_ready else Failure("it took too long", True)
        except (EOFError, ConnectionError):
            outcome = Failure("its process died")
        if isinstance(outcome, Failure):
            self.close()  # a wrong kernel may have damaged the child's memory
        return outcome

    def close(self) -> None:
        if self._pid is not None:
            pid, self._pid = self._pid, None
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            self._connection.close()

    def _fork(self) -> None:
        self._connection, theirs = Pipe()
        parent = os.getpid()
        if (pid := os.fork()) == 0:
            self._become_child(theirs, parent)
        self._pid = pid
        theirs.close()
        if self._fresh:
            self._connection.send(self._start)

    def _become_child(self, connection: Connection, parent: int) -> NoReturn:
        try:
            die_with(parent)
            os.sched_setaffinity(0, usable_cores())  # OpenMP may have bound the parent to one
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C ends
            self._connection.close()
            if self._fresh:
                os.dup2(connection.fileno(), 0)
                os.execv(sys.executable, [sys.executable, "-c", _FRESH])
            _serve(connection, self._start)
        finally:
            os._exit(0)


def serve_fresh() -> None:
    connection = Connection(0)
    _serve(connection, connection.recv())


def _serve(connection: Connection, start: Start) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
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
    """Each job's worker, the job and its outcome, as they finish. Each may take `seconds`.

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
