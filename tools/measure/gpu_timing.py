"""Time work on a GPU: between events, on data that is there already, and with L2 flushed."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opkiln.dsl.dtypes import itemsize
from opkiln.targets.cuda import driver
from opkiln.targets.cuda.device import HOST_DEVICE, Stream
from opkiln.targets.cuda.transfers import allocated
from opkiln.targets.memory import address
from opkiln.tools.runtime.caller import Caller, prepared_for

# Clearing this much also keeps the GPU busy while the host queues what is to be timed.
_CLEARED_BYTES = 1 << 30


def event_times(
    calls: Sequence[Callable[[], Any]], stream: Stream, seconds: float, rounds: int = 3
) -> list[list[float]]:
    """Return each call's time on `stream` in each round, for at least `rounds` and `seconds`.

    The calls alternate, after one run that is not timed.
    """
    gpu, times = driver.gpu(stream.device), [list[float]() for _ in calls]
    size, turns = (
        max(2 * gpu.cache_bytes, _CLEARED_BYTES // 8),
        list(zip(calls, times, strict=True)),
    )
    with gpu.current(), allocated(gpu, stream, size) as flushed:
        for call in calls:
            call()
        end = time.perf_counter() + seconds
        while len(times[0]) < rounds or time.perf_counter() < end:
            for call, own in turns:
                for _ in range(-(-_CLEARED_BYTES // size)):
                    gpu.clear((flushed, size), stream.handle)
                own.append(gpu.seconds(call, stream.handle))
            turns.reverse()
    return times


def take_turns_on_gpu(
    kernels: Sequence[Caller], inputs: Sequence[np.ndarray], seconds: float
) -> list[list[float]]:
    """Return `event_times` of kernels that have the same outputs, on one copy of `inputs`."""
    stream, shapes = Stream(HOST_DEVICE.get(), 0), tuple(array.shape for array in inputs)
    gpu, results = driver.gpu(stream.device), prepared_for(kernels[0], shapes)[1]
    sizes = [array.nbytes for array in inputs]
    sizes += [math.prod(shape) * itemsize(dtype) for shape, dtype in results]
    with gpu.current(), contextlib.ExitStack() as stack:
        starts = [stack.enter_context(allocated(gpu, stream, size)) for size in sizes]
        for start, array in zip(starts, map(np.ascontiguousarray, inputs), strict=False):
            if array.nbytes:
                gpu.upload((start, array.nbytes), address(array), stream.handle)
        runs = [prepared_for(kernel, shapes)[0].run for kernel in kernels]
        return event_times(
            [functools.partial(run, starts, stream) for run in runs], stream, seconds
        )
