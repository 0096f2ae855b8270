"""Measure what this machine can do at best: floating-point operations, and bytes, a second."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm.script import tirx as T

from opkiln.schedules.interface.program import Buffer, Interface, Program, Step, emitting
from opkiln.targets.cpu.processor import this_processor
from opkiln.targets.interface.target import Compiled
from opkiln.targets.registry import resolve
from opkiln.tools.bench.data import aligned_empty
from opkiln.tools.bench.results import Roofline
from opkiln.tools.measure.timing import call_times
from opkiln.tools.runtime.kernel import Kernel, kernel_of

_FOOTPRINTS = [mebibytes << 20 for mebibytes in (1, 4, 16, 24, 32, 64, 256)]
_TASK_FLOATS = 4096
# Two multiply-add units with a latency of up to five cycles need ten sums under way.
_CHAINS = 12
_CHAIN_LENGTH = 4096
_SECONDS = 0.1


def measure() -> Roofline:
    lanes = this_processor().machine.lanes(4)
    multiply_add, read, copy = (_probe(kind, lanes) for kind in ("multiply_add", "read", "copy"))
    x, y = _arrays(1 << 20)
    operations = len(x) * 2 * _CHAINS * _CHAIN_LENGTH * lanes
    peak = operations / _best(functools.partial(multiply_add, x, out=y), 3 * _SECONDS)
    bandwidths = {}
    for footprint in _FOOTPRINTS:
        x, y = _arrays(footprint)
        half = len(x) // 2
        calls = [functools.partial(read, x, out=y), functools.partial(copy, x[:half], out=y[:half])]
        bandwidths[footprint] = footprint / min(_best(call, _SECONDS) for call in calls)
    return Roofline(peak_flops=peak, bandwidths=bandwidths)


def _arrays(size: int) -> tuple[np.ndarray, np.ndarray]:
    x, y = (aligned_empty((size // 4 // _TASK_FLOATS, _TASK_FLOATS), np.dtype("f4")) for _ in "xy")
    x[...] = y[...] = 0.5
    return x, y


def _best(call: Callable[[], Any], seconds: float) -> float:
    return min(min(call_times(call, seconds / 3)) for _ in range(3))


def _probe(kind: str, lanes: int) -> Kernel:
    """Return a kernel that is written by hand, so that the roofline owes nothing to the rules."""
    shape = ("n", _TASK_FLOATS)
    buffers = (Buffer("x", "input", "float32", shape), Buffer("y", "output", "float32", shape))
    interface = Interface(("n",), buffers, (), (), (Step("probe", "n", 2**40, 0),), 0, (0, 1))
    emit = emitting({"probe": _function(kind, lanes)})
    program = Program(emit, interface, "{}", kind, {}, reproducible=True)
    target = resolve("llvm")
    return kernel_of(target, Compiled(target.compile(program), {}, True, lambda: program))


def _function(kind: str, lanes: int) -> Any:
    copies, reads = kind == "copy", kind == "read"
    chains = 4 if copies or reads else _CHAINS
    rounds = _TASK_FLOATS // (chains * lanes) if copies or reads else _CHAIN_LENGTH

    def piece(task: Any, i: Any, chain: Any) -> Any:
        return T.ramp(task * _TASK_FLOATS + (i * chains + chain) * lanes, 1, lanes)

    @T.prim_func
    def probe(b: T.handle, d: T.handle, scratch: T.handle, begin: T.int64, end: T.int64) -> None:
        T.func_attr({"global_symbol": "probe"})
        buffers = T.decl_buffer((2,), "uint64", data=b)
        x = T.decl_buffer((2**40,), "float32", data=T.reinterpret("handle", buffers[0]))
        y = T.decl_buffer((2**40,), "float32", data=T.reinterpret("handle", buffers[1]))
        sums = T.alloc_buffer((chains,), f"float32x{lanes}")
        for task in range(begin, end):
            for chain in range(chains):
                sums[chain] = x[piece(task, 0, chain)]
            for i, chain in T.grid(rounds, chains):
                if copies:
                    y[piece(task, i, chain)] = x[piece(task, i, chain)]
                elif reads:
                    sums[chain] = sums[chain] + x[piece(task, i, chain)]
                else:
                    sums[chain] = sums[chain] * T.float32(0.75) + T.float32(0.75)
            for chain in range(chains):
                y[piece(task, 0, chain)] = sums[chain]

    return probe
