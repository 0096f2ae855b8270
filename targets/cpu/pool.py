"""The Python side of pool.ll: one pool of threads for all the kernels of a process."""

import ctypes
import functools
import os
from collections.abc import Callable
from importlib import resources

from opkiln.targets.cpu.jit import Code
from opkiln.targets.cpu.processor import this_processor

_SPIN_HINTS = {"x86_64": "pause", "aarch64": "isb"}


class Step(ctypes.Structure):
    _fields_ = (
        ("function", ctypes.c_void_p),
        ("tasks", ctypes.c_int64),
        ("threads", ctypes.c_int64),
    )


class Plan(ctypes.Structure):
    _fields_ = (
        ("steps", ctypes.POINTER(Step)),
        ("step_count", ctypes.c_int64),
        ("dimensions", ctypes.POINTER(ctypes.c_int64)),
        ("status_count", ctypes.c_int64),
        ("scratch_offset", ctypes.c_int64),
        ("scratch_bytes", ctypes.c_int64),
    )


class OpenMP:
    """The threads of the OpenMP runtime that a loaded library uses."""

    def __init__(self, library: ctypes.CDLL) -> None:
        entries = (library.GOMP_parallel, library.omp_get_thread_num)
        self._entries = (ctypes.c_void_p * 2)(*(ctypes.cast(e, ctypes.c_void_p) for e in entries))

    @property
    def address(self) -> int | None:
        """What `run` takes. None in the child of a fork, where OpenMP waits for lost threads."""
        return ctypes.addressof(self._entries) if os.getpid() == _FIRST_PROCESS else None


_FIRST_PROCESS = os.getpid()


def source(architecture: str) -> str:
    """The pool's LLVM IR."""
    hint = f'call void asm sideeffect "{_SPIN_HINTS[architecture]}", ""()'
    relax = f"define internal void @relax() nounwind {{\n  {hint}\n  ret void\n}}\n"
    return resources.files(__package__).joinpath("pool.ll").read_text() + relax


@functools.cache
def runner() -> Callable[[int, bytes, int | None, int | None], int]:
    """`opkiln_pool_run(plan, buffers, arena, openmp)`, which releases the GIL."""
    ir = source(this_processor().machine.architecture).replace("define hidden", "define internal")
    code = Code(ir, ["opkiln_pool_run", "opkiln_pool_reset"])
    # Workers may still be spinning in this code while the interpreter frees its modules.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(code))
    reset = ctypes.CFUNCTYPE(None)(code.addresses["opkiln_pool_reset"])
    reset()
    os.register_at_fork(after_in_child=reset)
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 4)
    return signature(code.addresses["opkiln_pool_run"])
