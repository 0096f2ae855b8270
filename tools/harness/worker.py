"""Run cases in a child process, so that a kernel that crashes or hangs ends only its own case."""

import contextlib
import multiprocessing
import os
import signal
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from opkiln.tools.harness.cases import Case
from opkiln.tools.harness.results import Options, Result
from opkiln.tools.orphans import die_with


class Worker:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._process: Any = None
        self._folder: Path | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def run(self, case: Case) -> Result:
        # Two folders may each have a module of the same name.
        if self._process is None or case.file.parent != self._folder:
            self._start(case.file.parent)
        try:
            self._connection.send((case, self._options))
            if self._connection.poll(self._options.timeout):
                result: Result = self._connection.recv()
                if result.status == "failed":
                    self.close()  # a wrong kernel may have damaged the process's memory
                return result
            message = f"no result within {self._options.timeout:g} s"
        except (EOFError, ConnectionError):
            self._process.join()
            code = self._process.exitcode
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            message = f"the process died: {cause}"
        self.close()
        return Result.of(case, self._options, "crashed", message=message)

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._process = None

    def _start(self, folder: Path) -> None:
        self.close()
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, os.getpid()), daemon=True)
        self._process.start()
        self._folder = folder
        theirs.close()


def _serve(connection: Connection, parent: int) -> None:
    die_with(parent)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C ends
    # Imported here, so that only the child pays for loading TVM.
    from opkiln.tools.harness.runner import run_case

    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            connection.send(run_case(*connection.recv()))
