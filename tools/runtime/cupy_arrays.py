"""CuPy arrays as a kernel's inputs and outputs."""

from collections.abc import Iterable
from typing import Any

import cupy

from opkiln.dsl.dtypes import numpy_dtype
from opkiln.dsl.errors import ArgumentError, ArgumentTypeError
from opkiln.schedules.interface.gpu import VECTOR_BYTES
from opkiln.targets.cuda.device import Stream
from opkiln.tools.runtime.arrays import (
    NUMPY,
    check_distinct_elements,
    check_dtype,
    is_number,
    is_on_gpu,
)


class CuPy:
    """CuPy, for one call on one GPU and its current stream. Other libraries come in by DLPack."""

    def __init__(self, ordinal: int) -> None:
        self._device = cupy.cuda.Device(ordinal)
        with self._device:
            self.queue = Stream(ordinal, cupy.cuda.get_current_stream().ptr, self._allocate)

    def _allocate(self, size: int) -> tuple[Any, int]:
        block = self.empty((size,), "uint8")
        return block, block.data.ptr

    def intercepts(self, values: Iterable[Any]) -> bool:
        return False

    def dense(self, value: Any, name: str, dtype: str, device: str) -> Any:
        with self._device:
            if is_number(value):  # a copy would wait for the stream, which a capture forbids
                host = NUMPY.dense(value, name, dtype, "cpu")
                value = cupy.full((), host.item(), host.dtype)
            elif not isinstance(value, cupy.ndarray) and is_on_gpu(value):
                value = cupy.from_dlpack(value)
            self._check(value, name, dtype, device)
            return value if _is_dense(value) else value.copy(order="C")

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        with self._device:
            return cupy.empty(shape, numpy_dtype(dtype))

    def assign(self, destination: Any, source: Any) -> None:
        with self._device:
            destination[...] = source

    def address(self, array: Any) -> int:
        return array.data.ptr

    def check_output(self, value: Any, name: str, dtype: str, device: str) -> bool:
        self._check(value, name, dtype, device)
        check_distinct_elements(name, value.shape, value.strides, value.itemsize)
        return _is_dense(value)

    def overlap(self, output: Any, other: Any) -> bool:
        if is_number(other):
            return False
        with self._device:
            other = other if isinstance(other, cupy.ndarray) else cupy.from_dlpack(other)
        return cupy.may_share_memory(output, other)

    def _check(self, value: Any, name: str, dtype: str, device: str) -> None:
        if not isinstance(value, cupy.ndarray):
            raise ArgumentTypeError(f"{name} is a {type(value).__name__}; it must be a CuPy array")
        check_dtype(name, value.dtype.name, dtype)
        if device != "cuda":
            raise ArgumentError(f"{name} is on a GPU; the kernel was built for {device}")
        if value.device.id != self._device.id:
            raise ArgumentError(
                f"{name} is on GPU {value.device.id}; the other arrays are on {self._device.id}"
            )


def _is_dense(array: Any) -> bool:
    return array.flags.c_contiguous and array.data.ptr % VECTOR_BYTES == 0
