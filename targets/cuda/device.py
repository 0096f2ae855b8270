"""The interface of a GPU, real or emulated, and the stream by which a caller names one."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

from opkiln.targets.cuda.code import Code

Span = tuple[int, int]  # an address on the device, and a size in bytes
# Starts a function by name on so many blocks and threads, with buffers, dimensions and a stream.
Module = Callable[[str, int, int, list[Span], list[int], int], None]

HOST_DEVICE = ContextVar("host_device", default=0)  # the GPU for calls on host arrays


@dataclass(frozen=True)
class Stream:
    """The queue of arrays that lie on a GPU."""

    device: int
    handle: int


@contextlib.contextmanager
def on_device(ordinal: int) -> Iterator[None]:
    """Make calls on host arrays in this block copy them to that GPU, not to the first."""
    token = HOST_DEVICE.set(ordinal)
    try:
        yield
    finally:
        HOST_DEVICE.reset(token)


def argument_table(spans: Sequence[Span], sizes: Sequence[int]) -> Any:
    """Return a pointer to each of a kernel's arguments, which follow them in the same array."""
    values = [*(address for address, _ in spans), *sizes]
    table = (ctypes.c_void_p * (2 * len(values)))()
    first = ctypes.addressof(table) + 8 * len(values)
    table[:] = [*range(first, first + 8 * len(values), 8), *values]
    return table


class Device(Protocol):
    """A GPU. Its methods take effect in the order of `stream`, and are called within `current`."""

    def current(self) -> contextlib.AbstractContextManager[None]: ...

    def load(self, code: Code) -> Module: ...

    def allocate(self, size: int, stream: int) -> int: ...

    def free(self, address: int, stream: int) -> None: ...

    def upload(self, span: Span, host: int, stream: int) -> None:
        """Copy bytes to the device, and wait until they have arrived."""

    def download(self, host: int, span: Span, stream: int) -> None:
        """Copy bytes to the host, and wait until they have arrived."""

    def synchronize(self) -> None:
        """Wait for every stream."""
