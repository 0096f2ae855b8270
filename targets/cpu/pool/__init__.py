"""One pool of threads for all the kernels of a process. `native.py` is its code."""

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from opkiln.dsl import process
from opkiln.dsl.process import cached_property
from opkiln.targets import memory
from opkiln.targets.cpu import cores
from opkiln.targets.cpu.jit import Code
from opkiln.targets.cpu.pool import arrays, native
from opkiln.targets.cpu.pool.translator import translate
from opkiln.targets.cpu.processor import this_processor

# Of the plan, the buffers, the arena and OpenMP's entry points.
Run = Callable[[int, bytes, int | None, int | None], int]

# By the estimate of their cycles: a shorter call is not watched for signals, and a longer claim
# is cut into several.
_WATCHED_CYCLES = 1 << 20
_CLAIM_CYCLES = 1 << 24
_MASK_BITS = 1024  # of a cpu_set_t

_METH_O = 8
_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def step(function: int, tasks: int, threads: int, start: int, cycles: int) -> ctypes.Structure:
    claim = tasks * _CLAIM_CYCLES // max(cycles, _CLAIM_CYCLES)
    return native.Step(function, tasks, threads, start, max(claim, 1))


def is_short(cycles: int) -> bool:
    return cycles < _WATCHED_CYCLES


def _loaded(module: ModuleType, names: Sequence[str]) -> list[int]:
    """Return the addresses of some of a module's functions, as machine code."""
    ir = translate(module, names, this_processor().machine.architecture)
    code = Code(ir.replace("define hidden", "define internal"), [f"opkiln_{n}" for n in names])
    # Workers may still be spinning in this code while the interpreter frees its modules.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(code))
    return list(code.addresses.values())


class Pool:
    """The pool's code in this process. A run releases the GIL."""

    def __init__(self) -> None:
        names = ("pool_run", "pool_run_watched", "pool_reset", "float_mode")
        run, run_watched, reset, float_mode = _loaded(native, names)
        self._run_address = run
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
        return self._run if is_short(cycles) else self._run_long

    def on_arrays(
        self,
        plan: int,
        table: Sequence[tuple[int, int]],
        inputs: Sequence[np.ndarray],
        allocators: Sequence[Callable[[], np.ndarray]],
        kept: np.ndarray | None,
        *,
        makes_arena: bool,
    ) -> Callable[[tuple[Any, ...]], tuple[np.ndarray, ...]]:
        """Return `arrays.call_on_arrays` for a short plan, and for arrays just like `inputs`.

        Its arena is `kept`, or if it `makes_arena` comes from the last of the allocators.
        """
        forms = [n for a in inputs for n in (id(type(a)), id(a.dtype), a.ndim, *a.shape)]
        words = np.array([len(inputs), *forms], np.int64), np.array(table, np.int64)
        pointers = map(memory.address, words)
        arena = 0 if kept is None else memory.address(kept)
        call = arrays.Call(plan, self._run_address, *pointers, len(table), arena, 0, makes_arena)
        pointed_at = call, words, kept, [array.dtype for array in inputs]
        state = ctypes.addressof(call), tuple(allocators), pointed_at
        return _new_builtin(ctypes.addressof(self._on_arrays), state, None)

    @cached_property
    def _on_arrays(self) -> ctypes.Structure:
        """The definition of a built-in function, which is quicker to call than one of ctypes."""
        (address,) = _loaded(arrays, ["call_on_arrays"])
        method = _MethodDef(b"call_on_arrays", address, _METH_O)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(method))  # the functions read it when freed
        return method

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
