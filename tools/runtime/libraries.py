"""Choose the array library that serves a call."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from opkiln.dsl.errors import ArgumentTypeError
from opkiln.tools.runtime.arrays import NUMPY, Library, is_on_gpu, is_torch


def library_of(values: Iterable[Any]) -> Library:
    """Return the library of the first GPU array; else PyTorch if any is its tensor; else NumPy."""
    library: Library = NUMPY
    for value in values:
        if type(value) is np.ndarray:
            continue
        if is_torch(value):
            if library is not NUMPY and not value.is_cuda:
                continue  # an import takes a microsecond
            from opkiln.tools.runtime.torch_tensors import TORCH, TorchOnGpu

            if value.is_cuda:
                return TorchOnGpu(value.device)
            library = TORCH
        elif is_on_gpu(value):
            if "cupy" not in sys.modules:
                raise ArgumentTypeError(
                    f"a {type(value).__name__} on a GPU cannot be an input as it is; "
                    "pass it through torch.from_dlpack or cupy.from_dlpack, which copy nothing"
                )
            from opkiln.tools.runtime.cupy_arrays import CuPy

            return CuPy(value.__dlpack_device__()[1])
    return library
