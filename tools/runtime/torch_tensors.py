"""Torch tensors as a kernel's inputs and outputs."""

import ctypes
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from opkiln.dsl.dtypes import itemsize, numpy_dtype
from opkiln.dsl.errors import ArgumentError, ArgumentTypeError, Error, UnsupportedError
from opkiln.schedules.interface.gpu import VECTOR_BYTES
from opkiln.targets import memory
from opkiln.targets.cpu.openmp import OpenMP
from opkiln.targets.cuda.device import Stream
from opkiln.tools.runtime.arrays import (
    NUMPY,
    check_distinct_elements,
    check_dtype,
    dtype_name,
    is_on_gpu,
)

# Running on PyTorch's own threads leaves no second pool to spin against them. The extension module
# leads the search for symbols to whichever OpenMP runtime PyTorch was linked with.
_OPENMP = OpenMP(ctypes.CDLL(torch._C.__file__)) if torch.backends.openmp.is_available() else None
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
_PLAIN = (torch.Tensor, torch.nn.Parameter)
# Every call asks these, and looking them up would take as long as they do.
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_tracing = torch._C._is_tracing
_is_transformed = torch._C._are_functorch_transforms_active
_has_key = torch._C._dispatch_tls_is_dispatch_key_included
_has_function_mode = torch._C._is_torch_function_mode_enabled
_is_profiled = torch._C._autograd._profiler_enabled
_empty_strided = torch._C._dynamo.guards._empty_strided_cpu  # Inductor's; it skips the dispatcher


class Torch:
    @property
    def queue(self) -> Any:
        return _OPENMP

    def intercepts(self, values: Iterable[Any]) -> bool:
        return torch.compiler.is_dynamo_compiling() or _is_traced() or any(map(_is_wrapper, values))

    def dense(self, value: Any, name: str, dtype: str, device: str) -> torch.Tensor:
        value = as_tensor(value, name, dtype)
        _check(value, name, dtype, device)
        if _is_dense(value):
            return value
        copy = self.empty(value.shape, dtype)
        _check_memory(copy, f"a dense copy of {name}")  # a mode may have faked it
        self.assign(copy, value.detach())
        return copy

    def empty(self, shape: tuple[int, ...], dtype: str) -> torch.Tensor:
        return allocator(tuple(shape), dtype)()

    def assign(self, destination: torch.Tensor, source: torch.Tensor) -> None:
        if _OPENMP is None or _OPENMP.address is not None:
            destination.copy_(source)
            return
        torch.get_num_threads()  # a thread's first use of PyTorch would undo the limit
        with _OPENMP.one_thread():  # after a fork, a parallel copy would hang
            destination.copy_(source)

    def address(self, array: torch.Tensor) -> int:
        return array.data_ptr()

    def check_output(self, value: Any, name: str, dtype: str, device: str) -> bool:
        check_destination(value, name, dtype)
        _check(value, name, dtype, device)
        check_distinct_elements(name, value.shape, value.stride(), 1)
        # Autograd then notices if it had saved the old values.
        torch.autograd.graph.increment_version(value)
        return _is_dense(value)

    def overlap(self, output: torch.Tensor, other: Any) -> bool:
        if not isinstance(other, torch.Tensor) and is_on_gpu(other):
            other = torch.from_dlpack(other)
        if not isinstance(other, torch.Tensor):
            return False  # `dense` has copied it
        start, other_start = output.data_ptr(), other.data_ptr()
        return max(start, other_start) < min(start + _span(output), other_start + _span(other))


TORCH = Torch()


class TorchOnGpu(Torch):
    """PyTorch, for one call on one GPU and its current stream."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    @property
    def queue(self) -> Stream:
        stream = torch.cuda.current_stream(self._device)
        return Stream(self._device.index, stream.cuda_stream, self._allocate)

    def _allocate(self, size: int) -> tuple[torch.Tensor, int]:
        block = self.empty((size,), "uint8")
        return block, block.data_ptr()

    def dense(self, value: Any, name: str, dtype: str, device: str) -> torch.Tensor:
        if not isinstance(value, torch.Tensor) and is_on_gpu(value):
            value = torch.from_dlpack(value)
        elif not isinstance(value, torch.Tensor) or (value.is_cpu and value.dim() == 0):
            host = as_tensor(value, name, dtype)
            _check(host, name, dtype, "cpu")
            if host.dim():
                value = host.to(self._device)
            else:  # a copy would wait for the stream, which a capture forbids
                value = torch.full((), host.item(), dtype=host.dtype, device=self._device)
        self._check_device(value, name)
        return super().dense(value, name, dtype, device)

    def empty(self, shape: tuple[int, ...], dtype: str) -> torch.Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self._device)

    def check_output(self, value: Any, name: str, dtype: str, device: str) -> bool:
        is_dense = super().check_output(value, name, dtype, device)
        self._check_device(value, name)
        return is_dense

    def _check_device(self, tensor: torch.Tensor, name: str) -> None:
        if tensor.device != self._device:
            raise ArgumentError(f"{name} is on {tensor.device}; other arrays are on {self._device}")


@functools.lru_cache(256)
def allocator(shape: tuple[int, ...], dtype: str) -> Callable[[], torch.Tensor]:
    """Return a function that allocates one kind of tensor on the host."""
    if math.prod(shape) * itemsize(dtype) < memory.LARGE_BYTES:
        strides = tuple(math.prod(max(n, 1) for n in shape[i + 1 :]) for i in range(len(shape)))
        return functools.partial(_empty_strided, shape, strides, getattr(torch, dtype))
    if dtype == "bfloat16":  # NumPy has it only with ml_dtypes, which may be absent
        bits = allocator(shape, "int16")
        return lambda: bits().view(torch.bfloat16)
    return memory.allocator(shape, numpy_dtype(dtype), torch.from_numpy)


def is_observed(tensors: Iterable[torch.Tensor]) -> bool:
    """Return whether a mode, a tracer, a profiler or a subclass would see an operator's call."""
    for tensor in tensors:
        if type(tensor) not in _PLAIN:
            return True
    return _is_traced() or _has_function_mode() or _is_profiled()


def _is_traced() -> bool:
    return bool(_dispatch_modes() or _is_tracing() or _is_transformed() or _has_key(_PRE_DISPATCH))


def from_numpy(array: np.ndarray) -> torch.Tensor:
    """Return a tensor that shares a dense array's memory. PyTorch lacks NumPy's bfloat16."""
    if dtype_name(array) == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_tensor(value: Any, name: str, dtype: str) -> torch.Tensor:
    """Return a tensor as it is, and a copy of a number or of another library's array."""
    if isinstance(value, torch.Tensor):
        return value
    return from_numpy(NUMPY.dense(value, name, dtype, "cpu").copy())


def check_destination(value: Any, name: str, dtype: str) -> None:
    if not isinstance(value, torch.Tensor):
        raise ArgumentTypeError(f"{name} is a {type(value).__name__}; it must be a torch tensor")
    check_dtype(name, dtype_name(value), dtype)
    if value.requires_grad:
        raise ArgumentError(f"{name} requires a gradient, which writing into it would lose")


def raise_if_wrapped(error: Exception, values: Iterable[Any]) -> None:
    """Raise an error that names the kind of tensor, if one that wraps others caused `error`."""
    if isinstance(error, Error):
        return
    for value in values:
        if isinstance(value, torch.Tensor) and (
            _is_wrapper(value) or torch._C._functorch.is_functorch_wrapped_tensor(value)
        ):
            kind = "tensor of torch.func" if type(value) is torch.Tensor else type(value).__name__
            cause = str(error).strip().partition("\n")[0]
            raise UnsupportedError(
                f"a {kind} holds no values of its own, and could not pass the call on to tensors "
                f"that do ({cause})"
            ) from error


def _is_wrapper(value: Any) -> bool:
    """Return whether `value` is a tensor whose class computes its operators in Python."""
    kind = type(value)
    return (
        kind is not torch.Tensor
        and issubclass(kind, torch.Tensor)
        and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    )


def _check(tensor: torch.Tensor, name: str, dtype: str, device: str) -> None:
    if tensor.dtype is not getattr(torch, dtype):
        check_dtype(name, dtype_name(tensor), dtype)
    if not (tensor.is_cpu if device == "cpu" else tensor.is_cuda):
        raise ArgumentError(f"{name} is on {tensor.device}; the kernel was built for {device}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise ArgumentTypeError(f"{name} is sparse or nested; it must be an ordinary dense tensor")
    _check_memory(tensor, name)


def _check_memory(tensor: torch.Tensor, name: str) -> None:
    """Refuse a tensor whose storage does not reach all its elements."""
    if not _is_wrapper(tensor):
        try:
            storage, span = tensor.untyped_storage(), _span(tensor)
            start = storage.data_ptr()
            if not span or (start and tensor.data_ptr() + span <= start + storage.nbytes()):
                return
        except RuntimeError:  # it has no storage, or one that refuses to be read
            pass
        if tensor._is_zerotensor():
            return
    raise ArgumentTypeError(
        f"{name} is a {type(tensor).__name__} whose values are not in memory: it is fake, wraps "
        "other tensors, or its storage was freed"
    )


def _is_dense(tensor: torch.Tensor) -> bool:
    # A negated view and a lazy tensor of zeros do not hold their values in memory.
    return (
        tensor.is_contiguous()
        and not tensor.is_neg()
        and not tensor._is_zerotensor()
        and tensor.data_ptr() % (VECTOR_BYTES if tensor.is_cuda else tensor.element_size()) == 0
    )


def _span(tensor: torch.Tensor) -> int:
    """Return the bytes from the first element to the end of the last."""
    if tensor.is_contiguous():  # which a tensor with no elements is
        return tensor.nbytes
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()
