"""Host memory for outputs and workspaces.

The first write to a fresh page faults, which can cost more than the kernel that writes it. So
large arrays lie in blocks of huge pages, and a block is used again once nothing refers to it.
"""

import contextlib
import ctypes
import functools
import math
import mmap
from collections.abc import Callable
from typing import Any

import numpy as np

from opkiln.dsl.errors import ExecutionError
from opkiln.schedules.interface.program import ALIGNMENT

# Below this, malloc reuses its memory without faults.
LARGE_BYTES = 128 << 10
IDLE_BYTES = 512 << 20
IDLE_BLOCKS = 64

_HUGE_PAGE = 2 << 20
_DATA_OFFSET = object.__basicsize__
_pointer_at = ctypes.c_void_p.from_address


class AllocationError(ExecutionError, MemoryError):
    """There is not enough memory for an output or a workspace."""


def address(array: np.ndarray) -> Any:
    """Return `array.ctypes.data` at a fifth of the cost: NumPy's ABI fixes the pointer's offset."""
    return _pointer_at(id(array) + _DATA_OFFSET).value


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an uninitialised array that shares memory with no other."""
    size = math.prod(shape) * dtype.itemsize
    try:
        if size < LARGE_BYTES:
            return np.empty(shape, dtype)
        return np.ndarray(shape, dtype, np.asarray(_Lease(_take(size), size)))
    except (MemoryError, OSError, OverflowError, ValueError) as error:
        raise AllocationError(
            f"could not allocate {size:,} bytes for an array of shape {shape} and dtype {dtype}"
        ) from error


def allocator(shape: tuple[int, ...], dtype: np.dtype) -> Callable[[], np.ndarray]:
    """Return a function that calls `empty` for one kind of array, choosing its memory once."""
    is_small = math.prod(shape) * dtype.itemsize < LARGE_BYTES
    return functools.partial(np.empty if is_small else empty, shape, dtype)


def aligned_bytes(size: int) -> np.ndarray:
    padded = empty((size + ALIGNMENT,), np.dtype(np.uint8))
    return padded[-address(padded) % ALIGNMENT :][:size]


def copy(source: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return a copy of the dense array at the address `source`."""
    array = empty(shape, dtype)
    ctypes.memmove(address(array), source, array.nbytes)
    return array


class _Block:
    def __init__(self, size: int) -> None:
        self.size = size
        alignment = _HUGE_PAGE if size >= _HUGE_PAGE else 1
        self._mapping = mmap.mmap(-1, size + alignment - 1, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # Linux may be built without huge pages
            self._mapping.madvise(mmap.MADV_HUGEPAGE)
        start = address(np.frombuffer(self._mapping, np.uint8))
        self.address = start + -start % alignment


# Oldest first. There is no lock, as a lease may end in the middle of any code, this module's too;
# each change is one atomic list operation.
_idle: list[_Block] = []


def _take(size: int) -> _Block:
    # Sizes are rounded up to one of eight per doubling, so that near sizes share blocks.
    step = max(1 << size.bit_length() - 4, _HUGE_PAGE if size >= _HUGE_PAGE else 1)
    size += -size % step
    for block in _idle[::-1]:
        if block.size == size:
            with contextlib.suppress(ValueError):  # another thread was quicker
                _idle.remove(block)
                return block
    try:
        return _Block(size)
    except OSError:
        _idle.clear()
        return _Block(size)


class _Lease:
    """The base of every array and view in a block. When the last is gone, so is the lease."""

    def __init__(self, block: _Block, size: int) -> None:
        self._block = block
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (block.address, False),
        }

    def __reduce__(self) -> Any:
        raise TypeError("a lease cannot be copied: its block would be given back twice")

    def __del__(self) -> None:
        if self._block.size > IDLE_BYTES:
            return
        _idle.append(self._block)
        while len(_idle) > IDLE_BLOCKS or sum(block.size for block in _idle[:]) > IDLE_BYTES:
            del _idle[:1]
