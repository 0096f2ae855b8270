"""The Python side of pool.ll: one pool of threads for all the kernels of a process."""

import ctypes
import functools
import threading
from collections.abc import Callable
from importlib import resources

from opkiln.targets import process
from opkiln.targets.cpu import cores
from opkiln.targets.cpu.jit import Code
from opkiln.targets.cpu.processor import this_processor

# Of the plan, the buffers, the arena and OpenMP's entry points.
Run = Callable[[int, bytes, int | None, int | None], int]

# By the estimate of their cycles: a shorter call is not watched for signals, and a longer claim
# is cut into several.
_WATCHED_CYCLES = 1 << 20
_CLAIM_CYCLES = 1 << 24
_MASK_BITS = 1024  # of a cpu_set_t


class Step(ctypes.Structure):
    _fields_ = (
        ("function", ctypes.c_void_p),
        ("tasks", ctypes.c_int64),
        ("threads", ctypes.c_int64),
        ("claim", ctypes.c_int64),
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


def step(function: int, tasks: int, threads: int, cycles: int) -> Step:
    claim = tasks * _CLAIM_CYCLES // max(cycles, _CLAIM_CYCLES)
    return Step(function, tasks, threads, max(claim, 1))


def source(architecture: str) -> str:
    """Return the pool's LLVM IR."""
    return _read("pool.ll") + _read(f"{architecture}.ll")


class Pool:
    """The pool's code in this process. A run releases the GIL."""

    def __init__(self) -> None:
        ir = source(this_processor().machine.architecture) + _read("signals.ll")
        names = ("pool_run", "pool_run_watched", "pool_reset", "float_mode")
        code = Code(ir.replace("define hidden", "define internal"), [f"opkiln_{n}" for n in names])
        run, run_watched, reset, float_mode = code.addresses.values()
        # Workers may still be spinning in this code while the interpreter frees its modules.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(code))
        signature = (ctypes.c_int64, *[ctypes.c_void_p] * 4)
        self._run = ctypes.CFUNCTYPE(*signature)(run)
        self._run_watched = ctypes.PYFUNCTYPE(*signature)(run_watched)
        self.float_mode: Callable[[], int] = ctypes.CFUNCTYPE(ctypes.c_int64)(float_mode)
        place = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_place) if cores.openmp_may_bind() else None
        ready = functools.partial(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(reset), place)
        ready()
        process.after_each_fork(ready)

    def runner(self, cycles: int) -> Run:
        """Return `opkiln_pool_run` for a plan of so many cycles. Ctrl-C stops a long one."""
        return self._run if cycles < _WATCHED_CYCLES else self._run_long

    def _run_long(self, plan: int, buffers: bytes, arena: int | None, openmp: int | None) -> int:
        handles_signals = threading.get_ident() == threading.main_thread().ident
        return (self._run_watched if handles_signals else self._run)(plan, buffers, arena, openmp)


shared = functools.cache(Pool)


def _place(worker: int) -> None:
    """Give a worker all the usable cores: it has inherited the one that OpenMP bound us to."""
    usable = cores.usable_cores()
    size = _MASK_BITS // 8 * (max(usable) // _MASK_BITS + 1)
    mask = sum(1 << core for core in usable).to_bytes(size, "little")
    ctypes.CDLL(None).pthread_setaffinity_np(ctypes.c_void_p(worker), ctypes.c_size_t(size), mask)


def _read(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text()
