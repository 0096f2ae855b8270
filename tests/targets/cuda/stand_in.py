"""A stand-in for the CUDA driver, with two GPUs whose memory is the host's.

`build` compiles a libcuda.so.1 against the real header, whose functions call the methods of
`Driver`. Streams run only when something waits for them, so work that is queued on the wrong one,
or memory that is given back too soon, shows. The emulator runs the kernels from their text.
"""

import collections
import contextlib
import ctypes
import importlib.util
import itertools
import re
import shutil
import subprocess
import threading
import traceback
from ctypes import c_char_p, c_float, c_int, c_uint64, c_void_p
from pathlib import Path

import numpy as np

INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT, INVALID_HANDLE = 1, 2, 201, 400
NOT_READY, ILLEGAL_ADDRESS, NOT_SUPPORTED, FORBIDDEN_IN_CAPTURE = 600, 700, 801, 900
RELAXED = 2
NEED_NO_CONTEXT = ("cuInit", "cuGet", "cuDriver", "cuDevice", "cuCtx", "cuThread")
UNSAFE_IN_CAPTURE = (
    *("cuMemAlloc", "cuMemFree", "cuMemAllocHost", "cuMemPoolCreate", "cuModuleLoadData"),
    *("cuModuleUnload", "cuStreamSynchronize", "cuEventQuery", "cuEventSynchronize"),
)


def cuda_headers():
    """Of the `cuda` extra, or else of the toolkit."""
    spec = importlib.util.find_spec("nvidia")
    folders = [Path(f, "cu13/include") for f in (spec.submodule_search_locations if spec else ())]
    if shutil.which("nvcc"):
        plan = subprocess.run(["nvcc", "--dryrun", "-c", "x.cu"], capture_output=True, text=True)
        folders += map(Path, re.findall(r'INCLUDES="-I([^"]+)"', plan.stderr))
    return next(folder for folder in folders if (folder / "cuda.h").exists())


def build(folder, without=()):
    headers = cuda_headers()
    text = (headers / "cuda.h").read_text()
    lines = ["#include <cuda.h>", "#undef cuEventElapsedTime"]
    lines.append("int (*handler)(const char *, const unsigned long *);")
    for name in (name for name in vars(Driver) if re.match("cu[A-Z]", name)):
        parameters = re.search(rf"CUresult CUDAAPI {name}\((.*?)\);", text, re.DOTALL)[1]
        values = ", ".join(
            f"(unsigned long){p}" for p in re.findall(r"(\w+)\s*(?:,|$)", parameters)
        )
        body = f'return handler("{name}", (unsigned long[]){{{values}}});'
        lines += [] if name in without else [f"CUresult {name}({parameters}) {{ {body} }}"]
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{headers}"]
    command = ["cc", *flags, "-o", "libcuda.so.1", "-x", "c", "-"]
    subprocess.run(command, input="\n".join(lines), text=True, cwd=folder, check=True)


class Refusal(Exception):
    pass


def put(kind, address, value):
    kind.from_address(address).value = value


class Stream:
    def __init__(self, device):
        self.device, self.queue, self.graph = device, collections.deque(), None

    def add(self, work):
        (self.queue if self.graph is None else self.graph).append(work)

    def run(self):
        while self.queue:
            self.queue.popleft()()


class Driver:
    def __init__(self, folder):
        self.library = ctypes.CDLL(str(Path(folder, "libcuda.so.1")))
        self._handler = ctypes.CFUNCTYPE(c_int, c_char_p, ctypes.POINTER(c_uint64))(self._handle)
        c_void_p.in_dll(self.library, "handler").value = ctypes.cast(self._handler, c_void_p).value
        self.calls, self.launches = [], []  # names; and each kernel's name, device and stream
        self.refusals = {}  # by function, the code that it returns
        self.has_pools, self.version, self.is_lazy, self.clock = [True, False], 13010, True, 0.0
        self.blocks, self.modules, self.pools = {}, {}, {}
        self._streams = {(device, 0): Stream(device) for device in (0, 1)}
        self._functions, self._events, self._handles = {}, {}, itertools.count(0x100)
        self._thread, self._dynamic_bytes = threading.local(), {}

    def _handle(self, name, values):
        self.calls.append(name := name.decode())
        try:
            if name in self.refusals:
                return self.refusals[name]
            if not (name.startswith(NEED_NO_CONTEXT) or self._contexts[-1]):
                return INVALID_CONTEXT
            is_capturing = any(s.graph is not None for s in self._streams.values())
            is_relaxed = getattr(self._thread, "mode", 0) == RELAXED
            if name in UNSAFE_IN_CAPTURE and is_capturing and not is_relaxed:
                return FORBIDDEN_IN_CAPTURE
            method = getattr(self, name)
            code = method(*values[: method.__code__.co_argcount - 1]) or 0
            if not self.is_lazy:
                self.synchronize()
            return code
        except Refusal as refusal:
            return refusal.args[0]
        except Exception:
            traceback.print_exc()
            return ILLEGAL_ADDRESS

    @property
    def _contexts(self):
        return vars(self._thread).setdefault("contexts", [0])

    @property
    def device(self):
        return self._contexts[-1] - 1

    def new_stream(self, device):
        self._streams[device, handle := next(self._handles)] = Stream(device)
        return handle

    def stream(self, handle, device=None):
        if (key := (self.device if device is None else device, handle)) not in self._streams:
            raise Refusal(INVALID_HANDLE)
        return self._streams[key]

    def synchronize(self):
        """Run all streams, in turns."""
        while busy := [stream for stream in self._streams.values() if stream.queue]:
            for stream in busy:
                stream.queue.popleft()()

    @contextlib.contextmanager
    def capture(self, device, handle):
        """Yield a function that replays the work that the block puts on this stream."""
        stream = self.stream(handle, device)
        graph = stream.graph = []
        try:
            yield lambda: stream.queue.extend(graph)
        finally:
            stream.graph = None

    def allocate(self, device, size):
        """Return bytes of a GPU's memory, or with a `device` of None, of pinned memory."""
        block = np.empty(size + 256, np.uint8)
        block[: 1 << 20] = 0xFF
        block = block[-block.ctypes.data % 256 :][:size]
        self.blocks[block.ctypes.data] = device, block
        return block

    def place_of(self, address):
        """Return the GPU of an address and the bytes from it to its block's end, or None."""
        for start, (device, block) in list(self.blocks.items()):
            if start <= address < start + block.size:
                return device, start + block.size - address
        return None

    def _room(self, address, device):
        where, room = self.place_of(address) or (-1, 0)
        assert where in (device, None) or not address, f"{address:#x} is not on GPU {device}"
        return room

    def cuInit(self, flags):
        return 0

    def cuDriverGetVersion(self, version):
        put(c_int, version, self.version)

    def cuGetErrorString(self, code, text):
        self._text = ctypes.create_string_buffer(b"error %d" % code)
        put(c_void_p, text, ctypes.addressof(self._text))

    def cuDeviceGetCount(self, count):
        put(c_int, count, 2)

    def cuDeviceGet(self, device, ordinal):
        put(c_int, device, ordinal)

    def cuDeviceGetAttribute(self, value, which, device):
        put(c_int, value, {16: 132, 38: 1 << 20, 75: 9, 76: 0, 115: self.has_pools[device]}[which])

    def cuDevicePrimaryCtxRetain(self, context, device):
        put(c_void_p, context, device + 1)

    def cuCtxPushCurrent(self, context):
        self._contexts.append(context)

    def cuCtxPopCurrent(self, context):
        put(c_void_p, context, self._contexts.pop())

    def cuCtxGetCurrent(self, context):
        put(c_void_p, context, self._contexts[-1])

    def cuCtxSetCurrent(self, context):
        self._contexts[-1] = context

    def cuCtxGetId(self, context, number):
        put(c_uint64, number, context)

    def cuCtxGetDevice(self, device):
        put(c_int, device, self.device)

    def cuModuleLoadData(self, module, image):
        self.modules[handle := next(self._handles)] = self.device, ctypes.string_at(image)
        put(c_void_p, module, handle)

    def cuModuleUnload(self, module):
        del self.modules[module]

    def cuModuleGetFunction(self, function, module, name):
        self._functions[handle := next(self._handles)] = module, ctypes.string_at(name).decode()
        put(c_void_p, function, handle)

    def cuFuncSetAttribute(self, function, which, value):
        self._dynamic_bytes[self._functions[function]] = value
        return 0 if which == 8 and value <= 227 << 10 else INVALID_VALUE

    def cuLaunchKernel(
        self, function, blocks, gy, gz, threads, by, bz, shared, stream, table, more
    ):
        (module, name), device = self._functions[function], self.device
        is_allowed = shared <= self._dynamic_bytes.get((module, name), 48 << 10)
        if not blocks or gy * gz * by * bz != 1 or not is_allowed or more:
            return INVALID_VALUE
        if self.modules[module][0] != device:
            return INVALID_HANDLE
        source = self.modules[module][1].decode()
        body = source.partition(f" {name}(")[2].partition("__global__")[0]
        arrays = re.findall(r"OPKILN_SHARED\((\d+), (\d+)\)", body)
        if any(int(offset) + int(size) > shared for offset, size in arrays):
            return ILLEGAL_ADDRESS
        parameters = re.search(rf" {name}\((.*)\) {{", source)[1].split(",")
        places = (c_void_p * len(parameters)).from_address(table)
        values = [c_uint64.from_address(place).value for place in places]
        pointers = sum("*" in parameter for parameter in parameters)

        def run():
            assert module in self.modules, "its module was unloaded"
            spans = [(address, self._room(address, device)) for address in values[:pointers]]
            self.execute(source, name, blocks, threads, spans, values[pointers:])
            self.clock += 1

        self.launches.append((name, device, stream))
        return self.stream(stream).add(run)

    def execute(self, source, name, *arguments):
        from opkiln.targets.cuda.emulator.device import load

        names = re.findall(r"__global__ .*?(kernel\d+|opkiln_latch)\(", source)
        load(source, tuple(names))(name, *arguments, 0)

    def cuMemPoolCreate(self, pool, properties):
        fields = list((c_int * 22).from_address(properties))
        if not self.has_pools[self.device]:
            return NOT_SUPPORTED
        self.pools[handle := next(self._handles)] = {"device": fields[3], "keeps": 0}
        put(c_void_p, pool, handle)
        return 0 if fields[:3] == [1, 0, 1] and not any(fields[4:]) else INVALID_VALUE

    def cuMemPoolSetAttribute(self, pool, which, value):
        self.pools[pool][{4: "keeps"}[which]] = c_uint64.from_address(value).value

    def cuMemAllocFromPoolAsync(self, address, size, pool, stream):
        self.stream(stream)
        put(c_uint64, address, self.allocate(self.pools[pool]["device"], size).ctypes.data)

    def cuMemFreeAsync(self, address, stream):
        if self.stream(stream).graph is None:  # a graph owns the memory that it allocates
            self.stream(stream).add(lambda: self.blocks.pop(address))

    def cuMemAlloc(self, address, size):
        put(c_uint64, address, self.allocate(self.device, size).ctypes.data)

    def cuMemFree(self, address):
        del self.blocks[address]

    def cuMemAllocHost(self, address, size):
        put(c_uint64, address, self.allocate(None, size).ctypes.data)

    def cuMemcpyHtoDAsync(self, to, source, size, stream):
        assert self._room(to, self.device) >= size
        self.stream(stream).add(lambda: ctypes.memmove(to, source, size))

    def cuMemcpyDtoHAsync(self, to, source, size, stream):
        assert self._room(source, self.device) >= size
        self.stream(stream).add(lambda: ctypes.memmove(to, source, size))

    def cuMemsetD8Async(self, address, value, size, stream):
        assert self._room(address, self.device) >= size
        self.stream(stream).add(lambda: ctypes.memset(address, value, min(size, 4096)))

    def cuStreamCreate(self, stream, flags):
        put(c_void_p, stream, self.new_stream(self.device))

    def cuStreamSynchronize(self, stream):
        if self.stream(stream).graph is not None:
            return FORBIDDEN_IN_CAPTURE
        return self.stream(stream).run()

    def cuStreamIsCapturing(self, stream, status):
        put(c_int, status, self.stream(stream).graph is not None)

    def cuThreadExchangeStreamCaptureMode(self, mode):
        old, self._thread.mode = getattr(self._thread, "mode", 0), c_int.from_address(mode).value
        put(c_int, mode, old)

    def cuEventCreate(self, event, flags):
        put(c_void_p, event, next(self._handles))

    def cuEventRecord(self, event, stream):
        reached = []
        self._events[event] = self.stream(stream), reached
        self.stream(stream).add(lambda: reached.append(self.clock))

    def cuEventQuery(self, event):
        return 0 if self._events[event][1] else NOT_READY

    def cuEventSynchronize(self, event):
        self._events[event][0].run()

    def cuEventElapsedTime(self, milliseconds, start, end):
        """Each kernel takes a millisecond."""
        put(c_float, milliseconds, self._events[end][1][0] - self._events[start][1][0])

    def cuEventDestroy(self, event):
        del self._events[event]
