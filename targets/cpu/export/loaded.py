"""Call a kernel of an exported library through its public C function."""

import platform
from collections.abc import Mapping

from opkiln.dsl.errors import ExecutionError
from opkiln.schedules.interface.footprint import workspace_bytes
from opkiln.schedules.interface.formula import evaluate
from opkiln.targets.cpu.cores import thread_count
from opkiln.targets.export.loaded import LoadedFunction
from opkiln.targets.export.metadata import Contents, Metadata
from opkiln.targets.interface.target import PreparedCall


class LoadedExecutable(LoadedFunction):
    device = "cpu"

    def __init__(self, contents: Contents, metadata: Metadata, name: str, label: str) -> None:
        if metadata.architecture != platform.machine():
            lacking = f"the {metadata.architecture} instruction set"
            raise ExecutionError(f"{label} cannot be loaded: this CPU lacks {lacking}")
        self._threads = thread_count()
        super().__init__(contents, metadata, name, label)

    def workspace_bytes(self, dimensions: Mapping[str, int]) -> int:
        formula = workspace_bytes(self.interface, self.interface.steps, self._threads)
        return evaluate(formula, dimensions)

    def prepare(self, dimensions: Mapping[str, int]) -> PreparedCall:
        function, sizes = self.call, [dimensions[name] for name in self.interface.dimensions]
        return PreparedCall(
            lambda addresses, _: function(*addresses, *sizes), self.workspace_bytes(dimensions)
        )
