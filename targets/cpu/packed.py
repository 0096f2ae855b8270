"""Compile a function with TVM's whole pipeline, and call it through TVM's own runtime."""

import ctypes
import functools
import itertools
import math
import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.errors import ExecutionError
from opkiln.schedules.interface.formula import evaluate
from opkiln.schedules.interface.program import ALIGNMENT, Buffer
from opkiln.targets import memory
from opkiln.targets.cpu import jit, pool
from opkiln.targets.cpu.cores import usable_cores
from opkiln.targets.cpu.processor import Processor, lacking_here

_SHARE_ALL_CORES = -3  # TVM's kSpecifyThreadShareAllCore
_DECLARED = re.compile(r'^declare [^@\n]*@"?(?!llvm\.|TVM)([^"(\n]+)', re.MULTILINE)


class PackedFunction:
    """A function compiled by TVM, which takes the run-time dimensions and then `buffers`."""

    def __init__(self, function: Any, buffers: Sequence[Buffer], processor: Processor) -> None:
        if lacking := lacking_here(processor.machine.architecture, processor.extensions):
            raise ExecutionError(
                f"a te.extern or a schedule= runs only here, and this CPU lacks {lacking[0]}"
            )
        self.function, self._buffers = function, buffers
        self._threads = processor.machine.threads
        self._float_mode = pool.shared().float_mode
        try:
            self.module = tvm.tirx.build(function, processor.tvm_target())
        except (RuntimeError, ValueError, TypeError) as error:
            raise ExecutionError(f"TVM could not compile the kernel: {cause_of(error)}") from error
        jit.check_calls(_DECLARED.findall(self.module.inspect_source("ll")))
        self._entry = self.module["main"]

    def __call__(self, addresses: Sequence[int], dimensions: Mapping[str, int]) -> None:
        """Run the function. An unaligned array, on which TVM would crash, goes through a copy."""
        tensors, results = [], []
        for buffer, address in zip(self._buffers, addresses, strict=True):
            shape = [evaluate(extent, dimensions) for extent in buffer.shape]
            size = math.prod(shape) * itemsize(buffer.dtype)
            if size and address % ALIGNMENT == 0:
                block = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
            else:
                block = memory.aligned_bytes(max(size, 1))
                if buffer.role == "output":
                    results.append((address, memory.address(block), size))
                else:
                    ctypes.memmove(memory.address(block), address, size)
            tensors.append(tvm.runtime.from_dlpack(block)._create_view(shape, buffer.dtype))
        caller = _caller(os.getpid(), self._threads, self._float_mode())
        call = caller.submit(self._entry, *dimensions.values(), *tensors)
        try:
            error = call.exception()
        finally:
            call.exception()  # after Ctrl-C too, the arrays must outlive the call
        if error is not None:
            raise ExecutionError(f"the kernel failed: {cause_of(error)}") from error
        for copy in results:
            ctypes.memmove(*copy)


def cause_of(error: BaseException) -> str:
    """Return the last line of an error: TVM puts a C++ backtrace first and the cause last."""
    return str(error).strip().rpartition("\n")[2]


@functools.cache
def _caller(process: int, threads: int, float_mode: int) -> ThreadPoolExecutor:
    """Return the thread from which TVM's functions are called, for this process and mode.

    TVM's pool changes its caller's affinity and hangs after a fork, and a thread inherits its
    floating-point mode.
    """
    cores = itertools.islice(itertools.cycle(map(str, usable_cores())), threads)
    configure = tvm_ffi.get_global_func("runtime.config_threadpool")
    return ThreadPoolExecutor(1, "opkiln", configure, (_SHARE_ALL_CORES, threads, list(cores)))
