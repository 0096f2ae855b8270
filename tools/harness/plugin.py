"""A pytest plugin that runs case files: `pytest -p opkiln.tools.harness.plugin cases.toml`.

It collects the TOML files named on the command line, and those named `test_*.toml`.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from opkiln.dsl.errors import Error
from opkiln.tools.harness.cases import Case, load
from opkiln.tools.harness.isolation import CaseWorker
from opkiln.tools.harness.results import Options

_WORKER = pytest.StashKey[CaseWorker]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--opkiln-target", default="llvm", help="the target of opkiln's case files")
    parser.addoption("--opkiln-seed", default=0, type=int, help="the seed of their inputs")


def pytest_configure(config: pytest.Config) -> None:
    worker = CaseWorker(Options(config.getoption("opkiln_target"), config.getoption("opkiln_seed")))
    config.stash[_WORKER] = worker
    config.add_cleanup(worker.close)


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    is_wanted = file_path.name.startswith("test_") or parent.session.isinitpath(file_path)
    if file_path.suffix == ".toml" and is_wanted:
        return CaseFile.from_parent(parent, path=file_path)
    return None


class CaseFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        try:
            cases = load(self.path)
        except Error as error:
            raise self.CollectError(str(error)) from None
        for case in cases:
            yield CaseItem.from_parent(self, name=case.name, case=case)


class CaseItem(pytest.Item):
    def __init__(self, *, case: Case, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._case = case

    def runtest(self) -> None:
        result = self.config.stash[_WORKER].run(self._case)
        if result.status != "passed":
            pytest.fail(result.explanation, pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name
