"""The element types that a tensor may have."""

import ml_dtypes
import numpy as np

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
SUPPORTED = (*FLOATS, *INTEGERS, "bool")

_NUMPY_DTYPES = {
    name: np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name) for name in SUPPORTED
}


def numpy_dtype(name: str) -> np.dtype:
    """Return the NumPy dtype, in native byte order, that stores elements of type `name`."""
    return _NUMPY_DTYPES[name]


def itemsize(name: str) -> int:
    """Return the size of one element in bytes."""
    return _NUMPY_DTYPES[name].itemsize
