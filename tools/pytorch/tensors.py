"""Torch tensors as a kernel's inputs and outputs."""

import ctypes
import math
from typing import Any

import numpy as np
import torch

from opkiln.dsl.dtypes import itemsize, numpy_dtype
from opkiln.dsl.errors import ArgumentError, ArgumentTypeError
from opkiln.schedules.cuda.gpu import VECTOR_BYTES
from opkiln.targets import memory
from opkiln.targets.cpu.pool import OpenMP
from opkiln.targets.cuda.device import Stream
from opkiln.tools.arrays import NUMPY, check_distinct_elements, check_dtype, dtype_name, is_on_gpu


class Torch:
    # Running on PyTorch's own threads leaves no second pool to spin against them. The extension
    # module leads the search for symbols to whichever OpenMP runtime PyTorch was linked with.
    queue: Any = (
        OpenMP(ctypes.CDLL(torch._C.__file__)) if torch.backends.openmp.is_available() else None
    )

    def dense(self, value: Any, name: str, dtype: str, device: str) -> torch.Tensor:
        if not isinstance(value, torch.Tensor):
            value = from_numpy(NUMPY.dense(value, name, dtype, "cpu").copy())
        _check(value, name, dtype, device)
        if _is_dense(value):
            return value
        return self.empty(value.shape, dtype).copy_(value.detach())

    def empty(self, shape: tuple[int, ...], dtype: str) -> torch.Tensor:
        if math.prod(shape) * itemsize(dtype) < memory.LARGE_BYTES:
            return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
        return from_numpy(memory.empty(tuple(shape), numpy_dtype(dtype)))

    def address(self, array: torch.Tensor) -> int:
        return array.data_ptr()

    def check_output(self, value: Any, name: str, dtype: str, device: str) -> bool:
        if not isinstance(value, torch.Tensor):
            raise ArgumentTypeError(
                f"{name} is a {type(value).__name__}; it must be a torch tensor"
            )
        _check(value, name, dtype, device)
        if value.requires_grad:
            raise ArgumentError(f"{name} requires a gradient, which writing into it would lose")
        check_distinct_elements(name, value.shape, value.stride(), 1)
        # Autograd then notices if it had saved the old values.
        torch.autograd.graph.increment_version(value)
        return _is_dense(value)

    def overlap(self, output: torch.Tensor, other: Any) -> bool:
        if not isinstance(other, torch.Tensor):
            return False  # `dense` has copied it
        (start, end), (other_start, other_end) = _bounds(output), _bounds(other)
        return max(start, other_start) < min(end, other_end)


TORCH = Torch()


class TorchOnGpu(Torch):
    """For one call, on one GPU and its current stream."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.queue = Stream(device.index, torch.cuda.current_stream(device).cuda_stream)

    def dense(self, value: Any, name: str, dtype: str, device: str) -> torch.Tensor:
        if not isinstance(value, torch.Tensor) and is_on_gpu(value):
            value = torch.from_dlpack(value)
        elif not isinstance(value, torch.Tensor) or (value.is_cpu and value.dim() == 0):
            value = super().dense(value, name, dtype, "cpu").to(self._device)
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


def from_numpy(array: np.ndarray) -> torch.Tensor:
    """A tensor in the memory of a dense array. PyTorch does not know NumPy's bfloat16."""
    if array.dtype == numpy_dtype("bfloat16"):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _check(tensor: torch.Tensor, name: str, dtype: str, device: str) -> None:
    check_dtype(name, dtype_name(tensor), dtype)
    if tensor.device.type != device:
        raise ArgumentError(f"{name} is on {tensor.device}; the kernel was built for {device}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise ArgumentTypeError(f"{name} is sparse or nested; it must be an ordinary dense tensor")


def _is_dense(tensor: torch.Tensor) -> bool:
    # A negated view and a lazy tensor of zeros do not hold their values in memory.
    return (
        tensor.is_contiguous()
        and not tensor.is_neg()
        and not tensor._is_zerotensor()
        and tensor.data_ptr() % (VECTOR_BYTES if tensor.is_cuda else tensor.element_size()) == 0
    )


def _bounds(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    size = (last + 1) * tensor.element_size() if tensor.numel() else 0
    return tensor.data_ptr(), tensor.data_ptr() + size
