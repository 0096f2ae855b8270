"""Call a kernel of an exported library through its public C function."""

import ctypes
import hashlib
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opkiln.dsl.errors import ArgumentError, Error, ExecutionError, OutOfRangeError
from opkiln.dsl.formula import evaluate
from opkiln.targets import codes
from opkiln.targets.cpu.arena import THREADS, lay_out
from opkiln.targets.cpu.processor import lacking_here, thread_count
from opkiln.targets.image import passed_buffers
from opkiln.targets.memory import AllocationError
from opkiln.targets.metadata import Metadata

_ERRORS: dict[int, type[Error]] = {
    codes.Code.NO_MEMORY: AllocationError,
    codes.Code.UNSUPPORTED_MACHINE: ExecutionError,
}

# ctypes never closes a library, so each is opened once.
_opened: dict[bytes, ctypes.CDLL] = {}


class LoadedExecutable:
    device = "cpu"

    def __init__(self, contents: bytes, metadata: Metadata, name: str, label: str) -> None:
        if lacking := lacking_here(metadata.architecture, frozenset()):
            raise ExecutionError(f"{label} cannot be loaded: this CPU lacks {lacking[0]}")
        entry = metadata.kernels[name]
        self._interface = interface = entry.image.interface
        self._threads = thread_count()
        try:
            library = _open(contents)
            self._function, self._explain = library[name], library[f"{name}_error"]
        except (OSError, AttributeError) as error:
            raise ExecutionError(f"{label} cannot be loaded: {error}") from error
        pointers = [ctypes.c_void_p] * len(passed_buffers(interface, entry.constants))
        self._function.argtypes = [*pointers, *[ctypes.c_int64] * len(interface.dimensions)]
        self._explain.restype = ctypes.c_char_p

    def workspace_bytes(self, dimensions: Mapping[str, int]) -> int:
        arena = lay_out(self._interface, self._interface.steps)
        return evaluate(arena.workspace_bytes, {**dimensions, THREADS: self._threads})

    def prepare(self, dimensions: Mapping[str, int]) -> "_Launch":
        sizes = [dimensions[name] for name in self._interface.dimensions]
        return _Launch(self, sizes, self.workspace_bytes(dimensions))

    def call(self, addresses: list[int], sizes: list[int]) -> None:
        if code := self._function(*addresses, *sizes):
            is_fault = code >= codes.first_fault(self._interface)
            kind = OutOfRangeError if is_fault else _ERRORS.get(code, ArgumentError)
            raise kind(self._explain(code).decode())


class _Launch:
    def __init__(self, executable: LoadedExecutable, sizes: list[int], workspace: int) -> None:
        self._executable = executable
        self._sizes = sizes
        self.workspace_bytes = workspace

    def __call__(self, addresses: list[int], queue: Any) -> None:
        self._executable.call(addresses, self._sizes)


def _open(contents: bytes) -> ctypes.CDLL:
    digest = hashlib.sha256(contents).digest()
    if digest not in _opened:
        # From a copy: for a path that it has seen, dlopen returns what was there the first time.
        with tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
            copy = Path(folder, f"{digest.hex()}.so")
            copy.write_bytes(contents)
            _opened[digest] = ctypes.CDLL(str(copy))
    return _opened[digest]
