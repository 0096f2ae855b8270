"""Fresh pages from the system, in blocks. Most of a large block's are huge."""

import contextlib
import contextvars
import ctypes
import itertools
import mmap
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opkiln.dsl.errors import ExecutionError
from opkiln.schedules.interface.program import ALIGNMENT

HUGE_PAGE = 2 << 20
_WARMING_STEP = 8 << 20  # bytes; after each step the thread waits for the GIL


class AllocationError(ExecutionError, MemoryError):
    """There is not enough memory for an output or a workspace."""


class Block:
    def __init__(self, size: int) -> None:
        self.size = size
        alignment = HUGE_PAGE if size >= HUGE_PAGE else 1
        self._mapping = mmap.mmap(-1, size + alignment - 1, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # Linux may be built without huge pages
            self._mapping.madvise(mmap.MADV_HUGEPAGE)
        self._start = -ctypes.addressof(ctypes.c_char.from_buffer(self._mapping)) % alignment
        # No array, as NumPy would make that the base of views, in place of what they are made from.
        self.buffer: Any = (ctypes.c_char * size).from_buffer(self._mapping, self._start)

    def release_after(self, size: int) -> None:
        """Give the system back the pages after the first `size` bytes."""
        if (end := self._start + size + -size % HUGE_PAGE) < len(self._mapping):
            self._mapping.madvise(mmap.MADV_DONTNEED, end)


class _Warmer:
    """A thread that touches the first `size` bytes of a block."""

    def __init__(self, size: int) -> None:
        self._block: Block | None = Block(2 * size)  # what is never touched takes no memory
        pages, self._is_over = np.frombuffer(self._block.buffer, np.uint8, size), False
        self._thread = threading.Thread(target=self._touch, args=(pages,), daemon=True)
        self._thread.start()

    def _touch(self, pages: np.ndarray) -> None:
        while pages.size and not self._is_over:
            pages[: _WARMING_STEP : mmap.PAGESIZE] = 0
            pages = pages[_WARMING_STEP:]

    def stop(self) -> None:
        self._is_over = True
        self._thread.join()

    def take(self, size: int) -> Block | None:
        if (block := self._block) is None or size > block.size:
            return None
        self.stop()
        self._block = None
        block.release_after(size)
        return block


_WARMER = contextvars.ContextVar[_Warmer | None]("warmer", default=None)


@contextlib.contextmanager
def warming(size: int) -> Iterator[None]:
    """Have another thread touch about `size` fresh bytes, which the next `zeros` may take.

    Under a hypervisor that takes free pages back, a first touch takes 3 s for each gigabyte.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, RuntimeError):  # no memory, or no thread
            if size >= _WARMING_STEP:
                stack.callback((warmer := _Warmer(size)).stop)
                stack.callback(_WARMER.reset, _WARMER.set(warmer))
        yield


def zeros(sizes: Sequence[int]) -> list[np.ndarray]:
    """Return aligned arrays of so many bytes, in one block."""
    starts = [0, *itertools.accumulate(size + -size % ALIGNMENT for size in sizes)]
    warmer = _WARMER.get()
    try:
        block = (warmer and warmer.take(starts[-1])) or Block(max(starts[-1], 1))
    except (OSError, OverflowError) as error:
        raise AllocationError(f"could not allocate {starts[-1]:,} bytes") from error
    whole = np.frombuffer(block.buffer, np.uint8)
    return [whole[start : start + size] for start, size in zip(starts, sizes, strict=False)]
