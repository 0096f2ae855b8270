"""Host memory for outputs and workspaces.

The first write to a fresh page faults, which can cost more than the kernel that writes it. So
large arrays lie in blocks of huge pages, and a block is used again once nothing refers to it.
"""

import contextlib
import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opkiln.schedules.interface.program import ALIGNMENT
from opkiln.targets.pages import HUGE_PAGE, AllocationError, Block

# Below this, malloc reuses its memory without faults.
LARGE_BYTES = 128 << 10
IDLE_BYTES = 512 << 20
IDLE_BLOCKS = 2048
DENSE = 0x101  # NumPy's flags NPY_ARRAY_C_CONTIGUOUS and NPY_ARRAY_ALIGNED

_DATA_OFFSET = object.__basicsize__
_pointer_at = ctypes.c_void_p.from_address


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
    size += -size % max((1 << size.bit_length()) // 16, HUGE_PAGE if size >= HUGE_PAGE else 1)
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


def copy(source: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return a copy of the dense array at the address `source`."""
    array = empty(shape, dtype)
    ctypes.memmove(address(array), source, array.nbytes)
    return array


class _Pool:
    """The blocks that are not in use.

    It keeps `IDLE_BYTES` of them. A loop that needs more, as a model's training step does, asks
    again for sizes that were dropped. Then the limit rises, to twice the most that was ever in use.

    There is no lock, as a lease may end in the middle of any code, this class's too. Each change is
    one list operation or one addition, in which Python does not switch.
    """

    def __init__(self) -> None:
        self.idle: list[Block] = []  # oldest first
        self._idle_bytes = self._leased_bytes = self._most_leased = 0
        self._limit, self._dropped = IDLE_BYTES, set[int]()

    def take(self, size: int) -> Block:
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

    def give_back(self, block: Block) -> None:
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

    def _new(self, size: int) -> Block:
        if size in self._dropped:
            self._limit = max(2 * self._most_leased, IDLE_BYTES)
        try:
            return Block(size)
        except OSError:
            self._trim(0)
            return Block(size)

    def _trim(self, limit: int) -> None:
        with contextlib.suppress(IndexError):  # another thread took the last
            while self._idle_bytes > limit or len(self.idle) > IDLE_BLOCKS:
                size = self.idle.pop(0).size
                self._idle_bytes -= size
                self._dropped.add(size)


_pool = _Pool()


class _Lease(np.ndarray):
    """The base of every array and view in a block. When the last is gone, so is the lease."""

    block: Block | None = None  # a copy of a lease, or a view of it, has none

    def __del__(self) -> None:
        if self.block:
            _pool.give_back(self.block)
