"""The interface between a kernel and an array library, and NumPy's implementation of it."""

import contextlib
import functools
import math
import numbers
import sys
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np

from opkiln.dsl.dtypes import FLOATS, HALVES, numpy_dtype
from opkiln.dsl.errors import ArgumentError, ArgumentTypeError
from opkiln.targets import memory

_DLPACK_CUDA = (2, 13)  # kDLCUDA, kDLCUDAManaged
# How long NumPy may search for an element that two strided arrays share.
_OVERLAP_WORK = 100_000


class Library(Protocol):
    @property
    def queue(self) -> Any:
        """The threads or the stream on which the library works; see `PreparedCall`."""

    def intercepts(self, values: Iterable[Any]) -> bool:
        """Say whether the library must see a call: it is tracing, or a value wraps others."""

    def dense(self, value: Any, name: str, dtype: str, device: str) -> Any:
        """Return the input `value` as an aligned row-major array, copied only if need be."""

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any: ...

    def assign(self, destination: Any, source: Any) -> None: ...

    def address(self, array: Any) -> int: ...

    def check_output(self, value: Any, name: str, dtype: str, device: str) -> bool:
        """Refuse a `value` that cannot be written. Say whether a kernel can write it directly."""

    def overlap(self, output: Any, other: Any) -> bool: ...


class NumPy:
    queue = None
    address = staticmethod(memory.address)

    def intercepts(self, values: Iterable[Any]) -> bool:
        return is_dynamo_compiling()  # torch.compile traces NumPy code too

    def assign(self, destination: np.ndarray, source: np.ndarray) -> None:
        destination[...] = source

    def dense(self, value: Any, name: str, dtype: str, device: str) -> np.ndarray:
        expected = numpy_dtype(dtype)
        if type(value) is not np.ndarray:
            value = as_numpy(value, name, dtype)
        if value.dtype is expected and _is_dense(value):
            return value
        check_dtype(name, _numpy_name(value.dtype), dtype)
        copy = memory.empty(value.shape, expected)
        np.copyto(copy, value)
        return copy

    def empty(self, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        return memory.empty(shape, numpy_dtype(dtype))

    def check_output(self, value: Any, name: str, dtype: str, device: str) -> bool:
        if not isinstance(value, np.ndarray):
            raise ArgumentTypeError(f"{name} is a {type(value).__name__}; it must be a NumPy array")
        check_dtype(name, _numpy_name(value.dtype), dtype)
        if not value.flags.writeable:
            raise ArgumentError(f"{name} is read-only; it must be writeable")
        check_distinct_elements(name, value.shape, value.strides, value.itemsize)
        return value.dtype.isnative and _is_dense(value)

    def overlap(self, output: np.ndarray, other: Any) -> bool:
        if is_number(other):
            return False
        other = other if isinstance(other, np.ndarray) else np.from_dlpack(other)
        try:
            return np.shares_memory(output, other, max_work=_OVERLAP_WORK)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True


NUMPY = NumPy()


def is_dynamo_compiling() -> bool:
    return "torch.compiler" in sys.modules and sys.modules["torch.compiler"].is_dynamo_compiling()


def is_on_gpu(value: Any) -> bool:
    if is_torch(value):
        return value.is_cuda
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in _DLPACK_CUDA


def is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_array(value: Any) -> bool:
    return is_torch(value) or hasattr(type(value), "__dlpack__")


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float, np.generic)) and not isinstance(value, (str, bytes))


def dtype_name(array: Any) -> str:
    if isinstance(array, np.ndarray):
        return _numpy_name(array.dtype)
    return str(array.dtype).removeprefix("torch.")


@functools.lru_cache(maxsize=64)
def _numpy_name(dtype: np.dtype) -> str:
    return dtype.name  # which NumPy takes microseconds to compute


def as_numpy(value: Any, name: str, dtype: str) -> np.ndarray:
    """Return an array of any library as a NumPy array, or a number as one of shape ()."""
    if is_number(value):
        return _scalar(value, name, dtype)
    if isinstance(value, np.ma.MaskedArray):
        raise ArgumentTypeError(f"{name} is a masked array; fill it first, with `filled`")
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if not is_array(value):
        raise ArgumentTypeError(
            f"{name} is a {type(value).__name__}; it must be a NumPy array or a torch tensor"
        )
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError, ValueError) as error:
        raise ArgumentTypeError(f"{name} cannot be read as host memory: {error}") from error


def check_dtype(name: str, actual: str, expected: str) -> None:
    if actual != expected:
        raise ArgumentTypeError(f"{name} has dtype {actual}; the kernel was built for {expected}")


def check_distinct_elements(
    name: str, shape: tuple[int, ...], strides: tuple[int, ...], element: int
) -> None:
    """Refuse an output, such as a broadcast one, whose strides do not keep its elements apart."""
    if 0 in shape:
        return
    reach = element
    for stride, extent in sorted((abs(s), e) for s, e in zip(strides, shape, strict=True) if e > 1):
        if stride < reach:
            raise ArgumentError(f"{name} has strides {strides}, so its elements overlap each other")
        reach += stride * (extent - 1)


def _is_dense(array: np.ndarray) -> bool:
    return array.flags.num & memory.DENSE == memory.DENSE


def _scalar(number: Any, name: str, dtype: str) -> np.ndarray:
    plain = number.item() if isinstance(number, np.generic) else number
    if not isinstance(plain, numbers.Real if dtype in FLOATS else numbers.Integral):
        raise ArgumentTypeError(f"{name} is {number!r}; the kernel was built for {dtype}")
    try:
        with np.errstate(over="ignore") if dtype in HALVES else contextlib.nullcontext():
            array = np.array(float(plain) if dtype in FLOATS else plain, numpy_dtype(dtype))
    except OverflowError:
        raise ArgumentError(f"{name} is {number!r}, which does not fit {dtype}") from None
    if dtype in HALVES and float(array) in (0, math.inf, -math.inf) and float(array) != plain:
        raise ArgumentError(
            f"{name} is {number!r}, which is {float(array)} in {dtype}; build the kernel with "
            "float32 for it, or call an opkiln.op, which keeps a scalar's digits"
        )
    return array
