"""The element types that a tensor may have."""

import numpy as np

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
SUPPORTED = (*FLOATS, *INTEGERS, "bool")

_NUMPY_DTYPES = {name: np.dtype(name) for name in SUPPORTED if name != "bfloat16"}


def numpy_dtype(name: str) -> np.dtype:
    """Return the NumPy dtype, in native byte order, that stores elements of type `name`."""
    if name == "bfloat16" and name not in _NUMPY_DTYPES:
        import ml_dtypes  # the runtime does without it, until it meets such an array

        _NUMPY_DTYPES[name] = np.dtype(ml_dtypes.bfloat16)
    return _NUMPY_DTYPES[name]


def itemsize(name: str) -> int:
    """Return the size of one element in bytes."""
    return 2 if name == "bfloat16" else _NUMPY_DTYPES[name].itemsize
