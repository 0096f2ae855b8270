"""What running a program needs of a GPU, real or emulated, and how a caller names one."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

from opkiln.targets.cuda.code import Code

Span = tuple[int, int]  # an address on the device, and a size in bytes
# Starts a function by name on so many blocks and threads, with buffers, dimensions and a stream.
Module = Callable[[str, int, int, Sequence[Span], Sequence[int], int], None]

_host_device = ContextVar("host_device", default=0)


@dataclass(frozen=True)
class Stream:
    """The queue of arrays that lie on a GPU."""

    device: int
    handle: int


@contextlib.contextmanager
def on_device(ordinal: int) -> Iterator[None]:
    """Within this, calls on host arrays copy them to that GPU, not to the first."""
    token = _host_device.set(ordinal)
    try:
        yield
    finally:
        _host_device.reset(token)


def stream_for_host_arrays() -> Stream:
    return Stream(_host_device.get(), 0)


def argument_table(spans: Sequence[Span], sizes: Sequence[int]) -> Any:
    """A pointer to each of a kernel's arguments, which lie in the same array after the pointers."""
    values = [*(address for address, _ in spans), *sizes]
    table = (ctypes.c_void_p * (2 * len(values)))()
    first = ctypes.addressof(table) + 8 * len(values)
    table[:] = [*range(first, first + 8 * len(values), 8), *values]
    return table


class Device(Protocol):
    """All takes effect in the order of `stream`, and must be called within `current`."""

    def current(self) -> contextlib.AbstractContextManager[None]: ...

    def load(self, code: Code) -> Module: ...

    def allocate(self, size: int, stream: int) -> int: ...

    def free(self, address: int, stream: int) -> None: ...

    def upload(self, span: Span, host: int, stream: int) -> None:
        """Returns when the bytes have arrived."""

    def download(self, host: int, span: Span, stream: int) -> None:
        """Returns when the bytes have arrived."""

    def synchronize(self) -> None:
        """Waits for every stream."""
