"""The public C function of a kernel in an exported library."""

import ctypes
import hashlib
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from opkiln.dsl.errors import ArgumentError, Error, ExecutionError, OutOfRangeError
from opkiln.targets.export import codes
from opkiln.targets.export.metadata import Contents, Metadata
from opkiln.targets.interface.image import passed_buffers
from opkiln.targets.memory import AllocationError

_ERRORS: dict[int, type[Error]] = {
    codes.Code.NO_MEMORY: AllocationError,
    codes.Code.UNSUPPORTED_MACHINE: ExecutionError,
    codes.Code.DEVICE_FAILURE: ExecutionError,
    codes.Code.OLD_DRIVER: ExecutionError,
    codes.Code.WRONG_ARCHITECTURE: ExecutionError,
}

# ctypes never closes a library, so each is opened once.
_opened: dict[str, ctypes.CDLL] = {}


class LoadedFunction:
    """The part of a loaded executable that is the same for every target."""

    last_arguments: tuple[Any, ...] = ()  # the types of those that follow the dimensions

    def __init__(self, contents: Contents, metadata: Metadata, name: str, label: str) -> None:
        entry = metadata.kernels[name]
        self.interface = interface = entry.image.interface
        self.passed = [interface.buffers[i] for i in passed_buffers(interface, entry.constants)]
        try:
            library = _open(contents)
            self._function, self._explain = library[name], library[f"{name}_error"]
        except (OSError, AttributeError) as error:
            raise ExecutionError(f"{label} cannot be loaded: {error}") from error
        sizes = [ctypes.c_int64] * len(interface.dimensions)
        self._function.argtypes = [
            *[ctypes.c_void_p] * len(self.passed),
            *sizes,
            *self.last_arguments,
        ]
        self._explain.restype = ctypes.c_char_p

    def call(self, *arguments: int) -> None:
        if code := self._function(*arguments):
            is_fault = code >= codes.first_fault(self.interface)
            kind = OutOfRangeError if is_fault else _ERRORS.get(code, ArgumentError)
            raise kind(self._explain(code).decode())


def _open(contents: Contents) -> ctypes.CDLL:
    # From a copy: for a path that it has seen, dlopen returns what was there the first time.
    with tempfile.TemporaryDirectory(prefix="opkiln-") as folder, ThreadPoolExecutor(1) as thread:
        hashed = thread.submit(hashlib.sha256, contents)  # for a model, as slow as the copy
        (copy := Path(folder, "copy")).write_bytes(contents)
        if (digest := hashed.result().hexdigest()) not in _opened:
            _opened[digest] = ctypes.CDLL(str(copy.rename(copy.with_name(f"{digest}.so"))))
    return _opened[digest]
