"""Call a kernel of an exported library through its public C function."""

from collections.abc import Mapping
from typing import Any

from opkiln.dsl.errors import ExecutionError
from opkiln.schedules.interface.formula import evaluate
from opkiln.targets.cpu.arena import THREADS, lay_out
from opkiln.targets.cpu.processor import lacking_here, thread_count
from opkiln.targets.export.loaded import LoadedFunction
from opkiln.targets.export.metadata import Metadata


class LoadedExecutable:
    device = "cpu"

    def __init__(self, contents: bytes, metadata: Metadata, name: str, label: str) -> None:
        if lacking := lacking_here(metadata.architecture, frozenset()):
            raise ExecutionError(f"{label} cannot be loaded: this CPU lacks {lacking[0]}")
        entry = metadata.kernels[name]
        self._interface = entry.image.interface
        self._threads = thread_count()
        self._function = LoadedFunction(contents, entry, name, label)

    def workspace_bytes(self, dimensions: Mapping[str, int]) -> int:
        arena = lay_out(self._interface, self._interface.steps)
        return evaluate(arena.workspace_bytes, {**dimensions, THREADS: self._threads})

    def prepare(self, dimensions: Mapping[str, int]) -> "_Launch":
        sizes = [dimensions[name] for name in self._interface.dimensions]
        return _Launch(self, sizes, self.workspace_bytes(dimensions))

    def call(self, addresses: list[int], sizes: list[int]) -> None:
        self._function(*addresses, *sizes)


class _Launch:
    def __init__(self, executable: LoadedExecutable, sizes: list[int], workspace: int) -> None:
        self._executable = executable
        self._sizes = sizes
        self.workspace_bytes = workspace

    def __call__(self, addresses: list[int], queue: Any) -> None:
        self._executable.call(addresses, self._sizes)
