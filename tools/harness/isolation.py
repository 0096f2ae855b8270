"""Run cases in a worker, so that a kernel that crashes or hangs ends only its own case."""

import functools
from collections.abc import Callable
from pathlib import Path

from opkiln.tools.harness.cases import Case
from opkiln.tools.harness.results import Options, Result
from opkiln.tools.measure.worker import Failure, Worker


class CaseWorker(Worker):
    def __init__(self, options: Options) -> None:
        super().__init__(functools.partial(_start, options), fresh=True)
        self._options = options
        self._folder: Path | None = None

    def run(self, case: Case) -> Result:
        if case.file.parent != self._folder:  # two folders may each have a module of one name
            self.close()
            self._folder = case.file.parent
        result = self.call(case, seconds := self._options.timeout)
        if isinstance(result, Failure):
            message = f"no result within {seconds:g} s" if result.is_timeout else result.cause
            return Result.of(case, self._options, "crashed", message=message)
        if result.status == "failed":
            self.close()  # a wrong kernel may have damaged the process's memory
        return result


def _start(options: Options) -> Callable[[Case], Result]:
    from opkiln.tools.harness.runner import run_case  # only the child pays for loading TVM

    return functools.partial(run_case, options=options)
