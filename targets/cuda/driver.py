"""A real GPU, through the CUDA driver's library."""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from opkiln.dsl.errors import ArgumentError, ExecutionError
from opkiln.targets.cuda import compilers
from opkiln.targets.cuda.code import Code
from opkiln.targets.cuda.device import Module, Span, argument_table
from opkiln.targets.memory import AllocationError

SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorString": (c_int, POINTER(c_char_p)),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuCtxSynchronize": (),
    "cuModuleLoadData": (POINTER(c_void_p), c_char_p),
    "cuModuleUnload": (c_void_p,),
    "cuModuleGetFunction": (POINTER(c_void_p), c_void_p, c_char_p),
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), POINTER(c_void_p)),
    "cuMemAllocAsync": (POINTER(c_uint64), c_size_t, c_void_p),
    "cuMemFreeAsync": (c_uint64, c_void_p),
    "cuMemcpyHtoDAsync_v2": (c_uint64, c_void_p, c_size_t, c_void_p),
    "cuMemcpyDtoHAsync_v2": (c_void_p, c_uint64, c_size_t, c_void_p),
    "cuStreamSynchronize": (c_void_p,),
}
CONSTANTS = {
    "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT": 16,
    "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR": 75,
    "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR": 76,
    "CUDA_ERROR_OUT_OF_MEMORY": 2,
}

_INSTEAD = 'build for target="cuda-emu" to run the same CUDA on this CPU'


@functools.cache
def _library() -> ctypes.CDLL | ExecutionError:
    """Return the driver's library, or the reason why it cannot be used."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
        for name, arguments in SIGNATURES.items():
            getattr(library, name).argtypes = arguments
    except (OSError, AttributeError) as error:
        return ExecutionError(f"there is no usable CUDA driver ({error})")
    if code := library.cuInit(0):
        return ExecutionError(f"the CUDA driver finds no usable GPU ({_meaning(library, code)})")
    return library


def _meaning(library: ctypes.CDLL, code: int) -> str:
    text = c_char_p()
    library.cuGetErrorString(code, byref(text))
    return (text.value or b"error %d" % code).decode()


def _call(name: str, *arguments: Any) -> None:
    if isinstance(library := _library(), ExecutionError):
        raise ExecutionError(f"{library}; {_INSTEAD}")
    if code := getattr(library, name)(*arguments):
        kind = AllocationError if code == CONSTANTS["CUDA_ERROR_OUT_OF_MEMORY"] else ExecutionError
        raise kind(f"{name} failed: {_meaning(library, code)}")


def _get(kind: Any, name: str, *arguments: Any) -> Any:
    """Call a function of the driver, and return what it writes to its first argument."""
    result = kind()
    _call(name, byref(result), *arguments)
    return result.value


def is_present() -> bool:
    return not isinstance(_library(), ExecutionError)


@functools.cache
def gpu(ordinal: int) -> "RealGpu":
    count = _get(c_int, "cuDeviceGetCount")
    if not isinstance(ordinal, int) or not 0 <= ordinal < count:
        raise ArgumentError(f"the device is {ordinal!r}; this machine has GPUs 0 to {count - 1}")
    return RealGpu(ordinal)


class RealGpu:
    def __init__(self, ordinal: int) -> None:
        self._device = _get(c_int, "cuDeviceGet", ordinal)
        self.multiprocessors, major, minor = (
            _get(c_int, "cuDeviceGetAttribute", value, self._device)
            for name, value in CONSTANTS.items()
            if name.startswith("CU_DEVICE_ATTRIBUTE")
        )
        self.architecture = f"sm_{major}{minor}"

    @functools.cached_property
    def _context(self) -> int:
        """The primary context, which PyTorch, CuPy and the CUDA runtime also use."""
        return _get(c_void_p, "cuDevicePrimaryCtxRetain", self._device)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        _call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            _get(c_void_p, "cuCtxPopCurrent_v2")

    def load(self, code: Code) -> Module:
        binary = code.binaries.get(self.architecture)
        binary = binary or compilers.compile_for(code.source, self.architecture).data
        module = _get(c_void_p, "cuModuleLoadData", binary)
        functions = {
            name: _get(c_void_p, "cuModuleGetFunction", module, name.encode())
            for name in code.launches
        }

        def launch(
            name: str, blocks: int, threads: int, spans: list[Span], sizes: list[int], stream: int
        ) -> None:
            grid, block, table = (blocks, 1, 1), (threads, 1, 1), argument_table(spans, sizes)
            _call("cuLaunchKernel", functions[name], *grid, *block, 0, stream, table, None)

        weakref.finalize(launch, self._unload, module).atexit = False
        return launch

    def _unload(self, module: int) -> None:
        with contextlib.suppress(ExecutionError), self.current():
            self.synchronize()  # its kernels may still be queued
            _call("cuModuleUnload", module)

    def allocate(self, size: int, stream: int) -> int:
        return _get(c_uint64, "cuMemAllocAsync", size, stream)

    def free(self, address: int, stream: int) -> None:
        _call("cuMemFreeAsync", address, stream)

    def upload(self, span: Span, host: int, stream: int) -> None:
        _call("cuMemcpyHtoDAsync_v2", span[0], host, span[1], stream)
        _call("cuStreamSynchronize", stream)

    def download(self, host: int, span: Span, stream: int) -> None:
        _call("cuMemcpyDtoHAsync_v2", host, *span, stream)
        _call("cuStreamSynchronize", stream)

    def synchronize(self) -> None:
        _call("cuCtxSynchronize")
