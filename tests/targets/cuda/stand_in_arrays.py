"""PyTorch's and CuPy's arrays in the memory of the stand-in driver.

A CPU tensor in that memory passes for a GPU's. What the libraries would queue on a stream is queued
there, and their allocator hands a dropped block to the next request on the same stream.
"""

import collections
import contextlib
import functools
import importlib.machinery
import importlib.util
import math
import sys
import types
import weakref

import numpy as np
import torch


class Libraries:
    def __init__(self, driver):
        self.driver, self.device, self.streams = driver, 0, {0: 0, 1: 0}
        self.allocations = []  # the device, stream and size of each
        self._idle = collections.defaultdict(list)
        self._patch_torch()
        self._patch_streams()
        sys.modules["cupy"] = self.cupy = self._cupy()

    @contextlib.contextmanager
    def on_stream(self, device, handle):
        before, self.streams[device] = self.streams[device], handle
        try:
            yield
        finally:
            self.streams[device] = before

    def queue(self, device, work):
        self.driver.stream(self.streams[device], device).add(work)
        if not self.driver.is_lazy:
            self.driver.synchronize()

    def allocate(self, device, size):
        key = device, self.streams[device], max(size, 1)
        self.allocations.append(key)
        block = self._idle[key].pop() if self._idle[key] else self.driver.allocate(device, key[2])
        lease = np.frombuffer(memoryview(block), np.uint8)
        if self.driver.stream(key[1], device).graph is None:  # a graph keeps what it allocates
            weakref.finalize(lease, self._idle[key].append, block)
        return lease

    def _patch_torch(self):
        empty, full, copy = torch.empty, torch.full, torch.Tensor.copy_

        def place(tensor):
            with contextlib.suppress(RuntimeError):
                return self.driver.place_of(tensor.untyped_storage().data_ptr())

        def gpu_of(device):
            device = torch.device(device or "cpu")
            return (device.index or 0) if device.type == "cuda" else None

        def new_empty(*shape, dtype=torch.float32, device=None, **options):
            if (gpu := gpu_of(device)) is None:
                return empty(*shape, dtype=dtype, device=device, **options)
            count = math.prod(shape[0])
            block = torch.from_numpy(self.allocate(gpu, max(count, 1) * dtype.itemsize))
            return block.view(dtype)[:count].view(tuple(shape[0]))

        def new_full(shape, value, *, dtype=None, device=None, **options):
            if (gpu := gpu_of(device)) is None:
                return full(shape, value, dtype=dtype, device=device, **options)
            tensor = new_empty(shape, dtype=dtype, device=device)
            self.queue(gpu, functools.partial(tensor.detach().fill_, value))
            return tensor

        def queued_copy(to, source):
            if not to.is_cuda:
                return copy(to, source)
            self.queue(to.device.index, functools.partial(copy, to.detach(), source.detach()))
            return to

        def moved(tensor, *arguments, to=torch.Tensor.to, **options):
            if not (arguments and isinstance(arguments[0], torch.device | str)):
                return to(tensor, *arguments, **options)
            if (gpu := gpu_of(arguments[0])) is None:
                self.driver.synchronize()
                return tensor.clone()
            stream = self.driver.stream(self.streams[gpu], gpu)
            assert stream.graph is None, "a copy from the host is forbidden in a capture"
            stream.run()
            return copy(new_empty(tensor.shape, dtype=tensor.dtype, device=arguments[0]), tensor)

        torch.empty, torch.full = new_empty, new_full
        torch.Tensor.copy_, torch.Tensor.to = queued_copy, moved
        torch.Tensor.is_cuda = property(lambda t: place(t) is not None)
        torch.Tensor.is_cpu = property(lambda t: place(t) is None)
        torch.Tensor.device = property(
            lambda t: torch.device("cuda", found[0]) if (found := place(t)) else torch.device("cpu")
        )
        torch.cuda.current_stream = lambda device=0: types.SimpleNamespace(
            cuda_stream=self.streams[gpu_of(device) if isinstance(device, torch.device) else device]
        )

    def _patch_streams(self):
        @contextlib.contextmanager
        def graph(captured):
            with self.on_stream(0, handle := self.driver.new_stream(0)):
                with self.driver.capture(0, handle) as replay:
                    yield
                captured.replay = lambda: (replay(), self.driver.synchronize())

        def from_dlpack(array):
            return torch.from_numpy(array.values)

        cuda, torch.from_dlpack = torch.cuda, from_dlpack
        cuda.Stream, cuda.stream = (
            lambda: self.driver.new_stream(0),
            functools.partial(self.on_stream, 0),
        )
        cuda.CUDAGraph, cuda.graph = types.SimpleNamespace, graph
        cuda.synchronize, cuda.get_device_name = self.driver.synchronize, lambda device: "stand-in"
        cuda.set_device = torch.set_default_device = lambda device: None

    def _cupy(self):
        libraries = self

        class Device:
            def __init__(self, ordinal):
                self.id, self._before = ordinal, []

            def __enter__(self):
                self._before.append(libraries.device)
                libraries.device = self.id

            def __exit__(self, *exception):
                libraries.device = self._before.pop()

        class ndarray:
            def __init__(self, values):
                self.values, self.data = values, types.SimpleNamespace(ptr=values.ctypes.data)
                self.device = Device(libraries.driver.place_of(self.data.ptr)[0])
                for name in ("shape", "dtype", "strides", "itemsize", "flags", "ndim"):
                    setattr(self, name, getattr(values, name))

            def __dlpack__(self):
                raise BufferError("the values are on a GPU")

            def __dlpack_device__(self):
                return 2, self.device.id

            def __getitem__(self, where):
                return ndarray(self.values[where])

            def __setitem__(self, where, source):
                assert libraries.device == self.device.id, "CuPy works on the current device"
                source = getattr(source, "values", source)
                libraries.queue(self.device.id, lambda: self.values.__setitem__(where, source))

            def copy(self, order):
                return full(self.shape, self, self.dtype)

        def empty(shape, dtype):
            size = math.prod(shape) * np.dtype(dtype).itemsize
            return ndarray(np.ndarray(shape, dtype, libraries.allocate(libraries.device, size)))

        def full(shape, value, dtype):
            array = empty(shape, dtype)
            array[...] = value
            return array

        cupy = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("cupy", None))
        cupy.ndarray, cupy.empty, cupy.full = ndarray, empty, full
        cupy.from_dlpack = lambda tensor: ndarray(tensor.numpy())
        cupy.may_share_memory = lambda a, b: np.may_share_memory(a.values, b.values)
        cupy.cuda = types.SimpleNamespace(
            Device=Device,
            get_current_stream=lambda: types.SimpleNamespace(ptr=self.streams[self.device]),
        )
        return cupy
