"""Host memory for outputs and workspaces.

The first write to a fresh page faults, which can cost more than the kernel that writes it. So
large arrays lie in blocks of huge pages, and a block is used again once nothing refers to it.
"""

import contextlib
import ctypes
import functools
import itertools
import math
import mmap
from collections.abc import Callable, Sequence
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
        return np.ndarray(shape, dtype, np.asarray(_Lease(_pool.take(size), size)))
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


def zeros(sizes: Sequence[int]) -> list[np.ndarray]:
    """Return aligned arrays of so many bytes. They share fresh pages, so most of those are huge."""
    starts = [0, *itertools.accumulate(size + -size % ALIGNMENT for size in sizes)]
    try:
        whole = _Block(max(starts[-1], 1)).bytes
    except (OSError, OverflowError) as error:
        raise AllocationError(f"could not allocate {starts[-1]:,} bytes") from error
    return [whole[start : start + size] for start, size in zip(starts, sizes, strict=False)]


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
        whole = np.frombuffer(mapping, np.uint8)
        self.bytes = whole[-address(whole) % alignment :]
        self.address = address(self.bytes)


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
        # Sizes are rounded up to one of eight per doubling, so that near sizes share blocks.
        step = max(1 << size.bit_length() - 4, _HUGE_PAGE if size >= _HUGE_PAGE else 1)
        size += -size % step
        block = self._used_before(size) or self._new(size)
        self._leased_bytes += size
        return block

    def give_back(self, block: _Block) -> None:
        self._most_leased = max(self._most_leased, self._leased_bytes)
        self._leased_bytes -= block.size
        if block.size > self._limit:
            self._dropped.add(block.size)
            return
        self.idle.append(block)
        self._idle_bytes += block.size
        if self._idle_bytes > self._limit or len(self.idle) > IDLE_BLOCKS:
            self._trim(self._limit)

    def _used_before(self, size: int) -> _Block | None:
        for block in self.idle[::-1]:
            if block.size == size:
                try:
                    self.idle.remove(block)
                except ValueError:  # another thread was quicker
                    continue
                self._idle_bytes -= size
                return block
        return None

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
        _pool.give_back(self._block)
