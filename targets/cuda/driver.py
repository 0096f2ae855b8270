"""A real GPU, through the CUDA driver."""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from ctypes import byref, c_float, c_int, c_uint64, c_void_p
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opkiln.dsl.errors import ArgumentError
from opkiln.dsl.process import cached_property
from opkiln.schedules.interface.program import NO_FAULT
from opkiln.targets import memory
from opkiln.targets.cuda import compilers
from opkiln.targets.cuda.bindings import Constant, call, get
from opkiln.targets.cuda.code import LATCH, Code
from opkiln.targets.cuda.device import POOL_KEEPS_BYTES, Span, argument_table
from opkiln.targets.memory import AllocationError


@functools.cache
def gpu(ordinal: int) -> "RealGpu":
    count = get(c_int, "cuDeviceGetCount")
    if not isinstance(ordinal, int) or not 0 <= ordinal < count:
        raise ArgumentError(f"the device is {ordinal!r}; this machine has GPUs 0 to {count - 1}")
    return RealGpu(ordinal)


@dataclass(eq=False)
class _Holdings:
    """What a kernel holds on a GPU, which outlives it until its queued work has ended."""

    module: int
    constants: dict[int, int] = field(default_factory=dict)
    events: dict[int, int] = field(default_factory=dict)  # after its latest call on each stream
    is_captured: bool = False  # a graph may then run it at any time


class RealGpu:
    def __init__(self, ordinal: int) -> None:
        self._device = get(c_int, "cuDeviceGet", ordinal)
        self.multiprocessors = self._attribute(Constant.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
        self.cache_bytes = self._attribute(Constant.CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)
        major = self._attribute(Constant.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        minor = self._attribute(Constant.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
        self.architecture = f"sm_{major}{minor}"
        self._dropped: list[_Holdings] = []

    def _attribute(self, which: Constant) -> int:
        return get(c_int, "cuDeviceGetAttribute", which, self._device)

    @cached_property
    def _context(self) -> int:
        """The primary context, which PyTorch, CuPy and the CUDA runtime also use."""
        return get(c_void_p, "cuDevicePrimaryCtxRetain", self._device)

    @cached_property
    def _own_stream(self) -> int:
        """A stream that waits for no other, and that no graph captures."""
        return get(c_void_p, "cuStreamCreate", Constant.CU_STREAM_NON_BLOCKING)

    @cached_property
    def _pool(self) -> int | None:
        """A pool that keeps its memory. The default one gives it back at each synchronisation."""
        if not self._attribute(Constant.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED):
            return None
        kinds = Constant.CU_MEM_ALLOCATION_TYPE_PINNED, 0, Constant.CU_MEM_LOCATION_TYPE_DEVICE
        with _outside_capture():
            pool = get(c_void_p, "cuMemPoolCreate", (c_int * 22)(*kinds, self._device))
            threshold = Constant.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            call("cuMemPoolSetAttribute", pool, threshold, byref(c_uint64(POOL_KEEPS_BYTES)))
        return pool

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            get(c_void_p, "cuCtxPopCurrent_v2")

    def load(self, code: Code, constants: Mapping[int, np.ndarray]) -> "_Loaded":
        binary = code.binaries.get(self.architecture)
        binary = binary or compilers.compile_for(code.source, self.architecture).data
        with _outside_capture():
            self._release_dropped()
            holdings = _Holdings(get(c_void_p, "cuModuleLoadData", binary))
            loaded = _Loaded(code, holdings)
            # A collection may come at any time, even during a capture, so it calls no driver.
            weakref.finalize(loaded, self._dropped.append, holdings).atexit = False
            for i, array in constants.items():
                if array.nbytes:
                    address = holdings.constants[i] = self.allocate(array.nbytes, self._own_stream)
                    self.upload((address, array.nbytes), memory.address(array), self._own_stream)
        return loaded

    def _release_dropped(self) -> None:
        for holdings in self._dropped[:]:
            events = holdings.events.values()
            if holdings.is_captured or not all(call("cuEventQuery", event) for event in events):
                continue
            try:
                self._dropped.remove(holdings)
            except ValueError:  # another thread was quicker
                continue
            for event in events:
                call("cuEventDestroy_v2", event)
            for address in holdings.constants.values():
                self.free(address, self._own_stream)
            call("cuModuleUnload", holdings.module)

    def allocate(self, size: int, stream: int) -> int:
        try:
            return self._allocate(size, stream)
        except AllocationError:
            with _outside_capture():
                self._release_dropped()
            return self._allocate(size, stream)

    def _allocate(self, size: int, stream: int) -> int:
        if self._pool is None:
            return get(c_uint64, "cuMemAlloc_v2", size)
        return get(c_uint64, "cuMemAllocFromPoolAsync", size, self._pool, stream)

    def free(self, address: int, stream: int) -> None:
        if self._pool is None:
            call("cuStreamSynchronize", stream)
            call("cuMemFree_v2", address)
        else:
            call("cuMemFreeAsync", address, stream)

    def upload(self, span: Span, host: int, stream: int) -> None:
        call("cuMemcpyHtoDAsync_v2", span[0], host, span[1], stream)
        call("cuStreamSynchronize", stream)

    def download(self, host: int, span: Span, stream: int) -> None:
        call("cuMemcpyDtoHAsync_v2", host, *span, stream)
        call("cuStreamSynchronize", stream)

    def is_capturing(self, stream: int) -> bool:
        status = c_int()
        call("cuStreamIsCapturing", stream, byref(status))
        return bool(status.value)

    def clear(self, span: Span, stream: int) -> None:
        call("cuMemsetD8Async", span[0], 0, span[1], stream)

    def seconds(self, work: Callable[[], Any], stream: int) -> float:
        """Return the time that the GPU takes for what `work` queues on `stream`."""
        start, end = (get(c_void_p, "cuEventCreate", 0) for _ in range(2))
        try:
            call("cuEventRecord", start, stream)
            work()
            call("cuEventRecord", end, stream)
            call("cuEventSynchronize", end)
            return get(c_float, "cuEventElapsedTime", start, end) / 1000
        finally:
            call("cuEventDestroy_v2", start)
            call("cuEventDestroy_v2", end)


class _Loaded:
    def __init__(self, code: Code, holdings: _Holdings) -> None:
        self._holdings, self.constants = holdings, holdings.constants
        self._functions = {
            name: get(c_void_p, "cuModuleGetFunction", holdings.module, name.encode())
            for name in code.functions
        }
        self._latches: dict[int, ctypes.c_int64] = {}
        self._dynamic_bytes = {name: each.dynamic_bytes for name, each in code.launches.items()}
        for name, size in self._dynamic_bytes.items():
            if size:
                most = Constant.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                call("cuFuncSetAttribute", self._functions[name], most, size)

    def launch(
        self, name: str, blocks: int, threads: int, spans: list[Span], sizes: list[int], stream: int
    ) -> None:
        grid, block, table = (blocks, 1, 1), (threads, 1, 1), argument_table(spans, sizes)
        shared = self._dynamic_bytes.get(name, 0)
        call("cuLaunchKernel", self._functions[name], *grid, *block, shared, stream, table, None)

    def latch(self, check: int, status: Span, stream: int) -> None:
        if check not in self._latches:
            with _outside_capture():  # never freed, as the graph writes to it
                kept = ctypes.c_int64.from_address(get(c_void_p, "cuMemAllocHost_v2", 8))
            kept.value = NO_FAULT
            self._latches.setdefault(check, kept)
        self.launch(LATCH, 1, 1, [status, (ctypes.addressof(self._latches[check]), 8)], [], stream)

    def take_fault(self) -> tuple[int, int] | None:
        for check, kept in list(self._latches.items()):
            if (value := kept.value) != NO_FAULT:
                kept.value = NO_FAULT
                return check, value
        return None

    def mark(self, stream: int, is_captured: bool) -> None:
        events = self._holdings.events
        if is_captured:
            self._holdings.is_captured = True
            return
        if stream not in events:
            events[stream] = get(c_void_p, "cuEventCreate", Constant.CU_EVENT_DISABLE_TIMING)
        call("cuEventRecord", events[stream], stream)


@contextlib.contextmanager
def _outside_capture() -> Iterator[None]:
    """Allow this thread the calls that a capture, on any stream, would otherwise forbid."""
    mode = c_int(Constant.CU_STREAM_CAPTURE_MODE_RELAXED)
    call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", byref(mode))
