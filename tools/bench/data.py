"""The arrays of a row, as they pass between processes, and the check of a result against them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opkiln.dsl.dtypes import numpy_dtype
from opkiln.dsl.errors import ExecutionError
from opkiln.tools.bench.rows import Row

# The error allowed, as a part of an element's size plus the typical size in its array.
_TOLERANCES = {"bfloat16": 3.2e-2, "float16": 4e-3, "float32": 1e-4}
# The part of the elements that may lie across a discontinuity from the float64 reference.
_KINKED = 1e-3
_CACHE_LINE = 64


def save(path: Path, arrays: Sequence[np.ndarray]) -> None:
    np.savez(path, *arrays)


def load(path: Path) -> list[np.ndarray]:
    """Return the arrays, aligned as PyTorch aligns its own, so that every side gets the same."""
    arrays = []
    with np.load(path) as file:
        for stored in file.values():
            # The file has no name for bfloat16, and calls it two bytes.
            typed = stored.view(numpy_dtype("bfloat16")) if stored.dtype.kind == "V" else stored
            arrays.append(aligned_empty(typed.shape, typed.dtype))
            arrays[-1][...] = typed
    return arrays


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    memory = np.empty(int(np.prod(shape)) * dtype.itemsize + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _CACHE_LINE)


def tolerance_of(row: Row) -> float:
    return max(_TOLERANCES.get(dtype, 0) for dtype in row.input_dtypes)


def check(
    row: Row, results: Sequence[Any], expected: Sequence[np.ndarray], tolerance: float | None = None
) -> None:
    if len(results) != len(expected):
        raise ExecutionError(f"wrong result: {len(results)} outputs, not {len(expected)}")
    for position, wanted in enumerate(expected):
        result = results[position]
        result = np.asarray(result.float() if str(result.dtype) == "torch.bfloat16" else result)
        if result.shape != wanted.shape:
            raise ExecutionError(f"wrong result: output {position} has shape {result.shape}")
        if wanted.dtype.kind == "f":
            part = tolerance or tolerance_of(row)
            allowed = part * (np.abs(wanted) + np.sqrt(np.mean(np.square(wanted))))
            wrong = result.size - np.count_nonzero(np.abs(result - wanted) <= allowed)
        else:
            wrong = np.count_nonzero(result != wanted)
        if wrong > (_KINKED * result.size if row.kinks else 0):
            raise ExecutionError(
                f"wrong result: {wrong} of {result.size} elements of output {position} differ"
            )
