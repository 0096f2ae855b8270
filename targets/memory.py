"""Host memory for outputs and workspaces.

The first write to a fresh page faults, which can cost more than the kernel that writes it. So
large arrays lie in blocks of huge pages, and a block is used again once nothing refers to it.
"""

import contextlib
import contextvars
import ctypes
import functools
import itertools
import math
import mmap
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from opkiln.dsl.errors import ExecutionError
from opkiln.schedules.interface.program import ALIGNMENT

# Below this, malloc reuses its memory without faults.
LARGE_BYTES = 128 << 10
IDLE_BYTES = 512 << 20
IDLE_BLOCKS = 2048
DENSE = 0x101  # NumPy's flags NPY_ARRAY_C_CONTIGUOUS and NPY_ARRAY_ALIGNED

_HUGE_PAGE = 2 << 20
_WARMING_STEP = 8 << 20  # after each, the thread waits for the GIL
_DATA_OFFSET = object.__basicsize__
_pointer_at = ctypes.c_void_p.from_address


class AllocationError(ExecutionError, MemoryError):
    """There is not enough memory for an output or a workspace."""


def address(array: np.ndarray) -> Any:
    """Return `array.ctypes.data` at a fifth of the cost: NumPy's ABI fixes the pointer's offset."""
    return _pointer_at(id(array) + _DATA_OFFSET).value


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an uninitialised array that shares memory with no other."""
    try:
        return allocator(shape, dtype)()
    except (MemoryError, ValueError) as error:
        raise _shortage(shape, dtype) from error


def allocator(
    shape: tuple[int, ...], dtype: np.dtype, wrap: Callable[[np.ndarray], Any] | None = None
) -> Callable[[], Any]:
    """Return a function that allocates one kind of array, having chosen its memory once.

    With `wrap`, it returns what that makes of the array, such as another library's tensor.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < LARGE_BYTES and wrap is None:
        return functools.partial(np.empty, shape, dtype)
    # Sizes are rounded up to one of eight per doubling, so that near sizes share blocks.
    size += -size % max(1 << size.bit_length() >> 4, _HUGE_PAGE if size >= _HUGE_PAGE else 1)
    return functools.partial(_leased, shape, dtype, size, wrap or np.asarray)


def _leased(shape: tuple[int, ...], dtype: np.dtype, size: int, wrap: Callable[..., Any]) -> Any:
    try:
        block = _pool.take(size)
        lease = _Lease(shape, dtype, block.buffer)
    except (MemoryError, OSError, OverflowError) as error:
        raise _shortage(shape, dtype) from error
    lease.block = block
    return wrap(lease)


def _shortage(shape: tuple[int, ...], dtype: np.dtype) -> AllocationError:
    size = math.prod(shape) * dtype.itemsize
    return AllocationError(
        f"could not allocate {size:,} bytes for an array of shape {shape} and dtype {dtype}"
    )


def aligned_bytes(size: int) -> np.ndarray:
    padded = empty((size + ALIGNMENT,), np.dtype(np.uint8))
    return padded[-address(padded) % ALIGNMENT :][:size]


def zeros(sizes: Sequence[int]) -> list[np.ndarray]:
    """Return aligned arrays of so many bytes. They share fresh pages, so most of those are huge."""
    starts = [0, *itertools.accumulate(size + -size % ALIGNMENT for size in sizes)]
    try:
        block = _warm_block(starts[-1]) or _Block(max(starts[-1], 1))
    except (OSError, OverflowError) as error:
        raise AllocationError(f"could not allocate {starts[-1]:,} bytes") from error
    whole = np.frombuffer(block.buffer, np.uint8)
    return [whole[start : start + size] for start, size in zip(starts, sizes, strict=False)]


@contextlib.contextmanager
def warming(size: int) -> Iterator[None]:
    """Have another thread touch about `size` fresh bytes, for a call of `zeros` in the block.

    Under a hypervisor that takes free pages back, a first touch takes 3 s for each gigabyte.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, RuntimeError):  # no memory, or no thread
            if size >= _WARMING_STEP:
                stack.callback((warmer := _Warmer(size)).stop)
                stack.callback(_WARMER.reset, _WARMER.set(warmer))
        yield


class _Warmer:
    def __init__(self, size: int) -> None:
        self.block: _Block | None = _Block(2 * size)  # what is never touched takes no memory
        pages, self._is_over = np.frombuffer(self.block.buffer, np.uint8, size), False
        self._thread = threading.Thread(target=self._touch, args=(pages,), daemon=True)
        self._thread.start()

    def _touch(self, pages: np.ndarray) -> None:
        while pages.size and not self._is_over:
            pages[: _WARMING_STEP : mmap.PAGESIZE] = 0
            pages = pages[_WARMING_STEP:]

    def stop(self) -> None:
        self._is_over = True
        self._thread.join()


_WARMER = contextvars.ContextVar[_Warmer | None]("warmer", default=None)


def _warm_block(size: int) -> "_Block | None":
    if not (warmer := _WARMER.get()) or not (block := warmer.block) or size > block.size:
        return None
    warmer.stop()
    warmer.block = None
    block.release_after(size)
    return block


def copy(source: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return a copy of the dense array at the address `source`."""
    array = empty(shape, dtype)
    ctypes.memmove(address(array), source, array.nbytes)
    return array


class _Block:
    def __init__(self, size: int) -> None:
        self.size = size
        alignment = _HUGE_PAGE if size >= _HUGE_PAGE else 1
        mapping = mmap.mmap(-1, size + alignment - 1, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # Linux may be built without huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE)
        start = -address(np.frombuffer(mapping, np.uint8)) % alignment
        # Were this an array, NumPy would make it the base of views, in place of their lease.
        self.buffer = (ctypes.c_char * size).from_buffer(mapping, start)
        self._mapping, self._start = mapping, start

    def release_after(self, size: int) -> None:
        """Give the system back the pages after the first `size` bytes."""
        if (end := self._start + size + -size % _HUGE_PAGE) < len(self._mapping):
            self._mapping.madvise(mmap.MADV_DONTNEED, end)


class _Pool:
    """The blocks that are not in use.

    It keeps `IDLE_BYTES` of them. A loop that needs more, as a model's training step does, asks
    again for sizes that were dropped. Then the limit rises, to twice the most that was ever in use.

    There is no lock, as a lease may end in the middle of any code, this class's too. Each change is
    one list operation or one addition, in which Python does not switch.
    """

    def __init__(self) -> None:
        self.idle: list[_Block] = []  # oldest first
        self._idle_bytes = self._leased_bytes = self._most_leased = 0
        self._limit, self._dropped = IDLE_BYTES, set[int]()

    def take(self, size: int) -> _Block:
        for block in reversed(self.idle):
            if block.size == size:
                try:
                    self.idle.remove(block)
                except ValueError:  # another thread was quicker
                    continue
                self._idle_bytes -= size
                break
        else:
            block = self._new(size)
        self._leased_bytes += size
        return block

    def give_back(self, block: _Block) -> None:
        if self._leased_bytes > self._most_leased:
            self._most_leased = self._leased_bytes
        self._leased_bytes -= block.size
        if block.size > self._limit:
            self._dropped.add(block.size)
            return
        self.idle.append(block)
        self._idle_bytes += block.size
        if self._idle_bytes > self._limit or len(self.idle) > IDLE_BLOCKS:
            self._trim(self._limit)

    def _new(self, size: int) -> _Block:
        if size in self._dropped:
            self._limit = max(2 * self._most_leased, IDLE_BYTES)
        try:
            return _Block(size)
        except OSError:
            self._trim(0)
            return _Block(size)

    def _trim(self, limit: int) -> None:
        with contextlib.suppress(IndexError):  # another thread took the last
            while self._idle_bytes > limit or len(self.idle) > IDLE_BLOCKS:
                size = self.idle.pop(0).size
                self._idle_bytes -= size
                self._dropped.add(size)


_pool = _Pool()


class _Lease(np.ndarray):
    """The base of every array and view in a block. When the last is gone, so is the lease."""

    block: _Block | None = None  # a copy of a lease, or a view of it, has none

    def __del__(self) -> None:
        if self.block:
            _pool.give_back(self.block)
