"""The functions of the CUDA driver's library."""

import ctypes
import enum
import functools
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from opkiln.dsl.errors import ExecutionError
from opkiln.targets.memory import AllocationError

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorString": (c_int, POINTER(c_char_p)),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuModuleLoadData": (POINTER(c_void_p), c_char_p),
    "cuModuleUnload": (c_void_p,),
    "cuModuleGetFunction": (POINTER(c_void_p), c_void_p, c_char_p),
    "cuFuncSetAttribute": (c_void_p, c_int, c_int),
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), POINTER(c_void_p)),
    "cuMemPoolCreate": (POINTER(c_void_p), c_void_p),
    "cuMemPoolSetAttribute": (c_void_p, c_int, c_void_p),
    "cuMemAllocFromPoolAsync": (POINTER(c_uint64), c_size_t, c_void_p, c_void_p),
    "cuMemFreeAsync": (c_uint64, c_void_p),
    "cuMemAlloc_v2": (POINTER(c_uint64), c_size_t),
    "cuMemFree_v2": (c_uint64,),
    "cuMemAllocHost_v2": (POINTER(c_void_p), c_size_t),
    "cuMemcpyHtoDAsync_v2": (c_uint64, c_void_p, c_size_t, c_void_p),
    "cuMemcpyDtoHAsync_v2": (c_void_p, c_uint64, c_size_t, c_void_p),
    "cuMemsetD8Async": (c_uint64, ctypes.c_ubyte, c_size_t, c_void_p),
    "cuStreamCreate": (POINTER(c_void_p), c_uint),
    "cuStreamSynchronize": (c_void_p,),
    "cuStreamIsCapturing": (c_void_p, POINTER(c_int)),
    "cuThreadExchangeStreamCaptureMode": (POINTER(c_int),),
    "cuEventCreate": (POINTER(c_void_p), c_uint),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuEventQuery": (c_void_p,),
    "cuEventSynchronize": (c_void_p,),
    "cuEventElapsedTime": (POINTER(c_float), c_void_p, c_void_p),
    "cuEventDestroy_v2": (c_void_p,),
}


class Constant(enum.IntEnum):
    """Values from `cuda.h`. Those that are equal become aliases, which does no harm."""

    CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16
    CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE = 38
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
    CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED = 115
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
    CU_MEM_ALLOCATION_TYPE_PINNED = 1
    CU_MEM_LOCATION_TYPE_DEVICE = 1
    CU_MEMPOOL_ATTR_RELEASE_THRESHOLD = 4
    CU_STREAM_NON_BLOCKING = 1
    CU_STREAM_CAPTURE_MODE_RELAXED = 2
    CU_EVENT_DISABLE_TIMING = 2
    CUDA_ERROR_OUT_OF_MEMORY = 2
    CUDA_ERROR_NOT_READY = 600


_INSTEAD = 'build for target="cuda-emu" to run the same CUDA on this CPU'


@functools.cache
def _library() -> ctypes.CDLL | ExecutionError:
    """Return the driver's library, or the reason why it cannot be used."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
        for name, arguments in _SIGNATURES.items():
            getattr(library, name).argtypes = arguments
    except OSError as error:
        return ExecutionError(f"there is no usable CUDA driver ({error})")
    except AttributeError as error:
        return ExecutionError(f"the CUDA driver is too old ({error})")
    if code := library.cuInit(0):
        return ExecutionError(f"the CUDA driver finds no usable GPU ({_meaning(library, code)})")
    return library


def _meaning(library: ctypes.CDLL, code: int) -> str:
    text = c_char_p()
    library.cuGetErrorString(code, byref(text))
    return (text.value or b"error %d" % code).decode()


def is_present() -> bool:
    return not isinstance(_library(), ExecutionError)


def call(name: str, *arguments: Any) -> bool:
    """Call a function of the driver. Return False if it says that queued work has not ended."""
    if isinstance(library := _library(), ExecutionError):
        raise ExecutionError(f"{library}; {_INSTEAD}")
    code = getattr(library, name)(*arguments)
    if code and code != Constant.CUDA_ERROR_NOT_READY:
        kind = AllocationError if code == Constant.CUDA_ERROR_OUT_OF_MEMORY else ExecutionError
        raise kind(f"{name} failed: {_meaning(library, code)}")
    return not code


def get(kind: Any, name: str, *arguments: Any) -> Any:
    """Call a function of the driver, and return what it writes to its first argument."""
    result = kind()
    call(name, byref(result), *arguments)
    return result.value
