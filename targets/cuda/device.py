"""The interface of a GPU, real or emulated, and the stream by which a caller names one."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from opkiln.targets.cuda.code import Code

Span = tuple[int, int]  # an address on the device, and a size in bytes
# Starts a function by name on so many blocks and threads, with buffers, dimensions and a stream.
Module = Callable[[str, int, int, list[Span], list[int], int], None]

HOST_DEVICE = ContextVar("host_device", default=0)  # the GPU for calls on host arrays
MARGINS: ContextVar[Mapping[int, int] | None] = ContextVar("margins", default=None)
# How much idle memory opkiln's own pool holds on to. Array libraries cannot use that.
POOL_KEEPS_BYTES = 1 << 30


@dataclass(frozen=True)
class Stream:
    """The queue of arrays that lie on a GPU."""

    device: int
    handle: int
    # Gives so many bytes from the arrays' library, as an owner and an address. Once the owner is
    # dropped, only later work on this stream may use them.
    allocate: Callable[[int], tuple[Any, int]] | None = None


@contextlib.contextmanager
def on_device(ordinal: int) -> Iterator[None]:
    """Make calls on host arrays in this block copy them to that GPU, not to the first."""
    token = HOST_DEVICE.set(ordinal)
    try:
        yield
    finally:
        HOST_DEVICE.reset(token)


@contextlib.contextmanager
def mirroring(margins: Mapping[int, int]) -> Iterator[None]:
    """Copy the host arrays at these addresses both ways, each with so many bytes on either side.

    All that a kernel writes, or fails to, then shows on the host.
    """
    token = MARGINS.set(margins)
    try:
        yield
    finally:
        MARGINS.reset(token)


def argument_table(spans: Sequence[Span], sizes: Sequence[int]) -> Any:
    """Return a pointer to each of a kernel's arguments, which follow them in the same array."""
    values = [*(address for address, _ in spans), *sizes]
    table = (ctypes.c_void_p * (2 * len(values)))()
    first = ctypes.addressof(table) + 8 * len(values)
    table[:] = [*range(first, first + 8 * len(values), 8), *values]
    return table


class Loaded(Protocol):
    """Code and constants on a GPU, where they stay until this is dropped."""

    constants: dict[int, int]  # the addresses of those that have elements

    def launch(
        self, name: str, blocks: int, threads: int, spans: list[Span], sizes: list[int], stream: int
    ) -> None: ...

    def latch(self, check: int, status: Span, stream: int) -> None:
        """Have a graph that is being captured keep a failed status for `take_fault`."""

    def take_fault(self) -> tuple[int, int] | None:
        """Return a check that has failed in a graph, with its status, and forget it."""

    def mark(self, stream: int, is_captured: bool) -> None:
        """Record that the work queued so far needs the code and the constants."""


class Device(Protocol):
    """A GPU. Its methods take effect in the order of `stream`, and are called within `current`."""

    def current(self) -> contextlib.AbstractContextManager[None]: ...

    def load(self, code: Code, constants: Mapping[int, np.ndarray]) -> Loaded: ...

    def allocate(self, size: int, stream: int) -> int: ...

    def free(self, address: int, stream: int) -> None: ...

    def upload(self, span: Span, host: int, stream: int) -> None:
        """Copy bytes to the device, and wait until they have arrived."""

    def download(self, host: int, span: Span, stream: int) -> None:
        """Copy bytes to the host, and wait until they have arrived."""

    def is_capturing(self, stream: int) -> bool:
        """Return whether work on `stream` is being recorded as a graph, so that none may wait."""
