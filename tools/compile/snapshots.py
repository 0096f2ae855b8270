"""The arrays that are given with a declaration, checked and copied."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opkiln.dsl.dtypes import numpy_dtype
from opkiln.dsl.errors import ArgumentError, ArgumentTypeError
from opkiln.dsl.ir.expr import Tensor
from opkiln.dsl.te.trace import Declaration, Shape
from opkiln.targets import memory
from opkiln.tools.runtime.libraries import library_of
from opkiln.tools.runtime.shapes import match

# Quantisers keep weights to these on request, for CPUs whose 8-bit products would saturate.
_REDUCED_RANGES = {"int8": (-64, 64), "uint8": (0, 128)}


def reduced_ranges(
    inputs: Sequence[Tensor], constants: Mapping[int, np.ndarray]
) -> dict[Tensor, tuple[int, int]]:
    """Return the bounds of each constant of bytes that uses only half of its type's range."""
    found = {}
    for position, values in constants.items():
        bounds = _REDUCED_RANGES.get(inputs[position].dtype)
        if bounds and values.size and bounds[0] <= values.min() and values.max() <= bounds[1]:
            found[inputs[position]] = bounds
    return found


def snapshot_constants(
    constants: Any, declaration: Declaration, shapes: Sequence[Shape]
) -> dict[int, np.ndarray]:
    """Return dense copies of the constants, so that changing an array later changes no kernel."""
    if constants is not None and not isinstance(constants, Mapping):
        raise ArgumentTypeError(
            f"constants is a {type(constants).__name__}; it must be a dict from positions to arrays"
        )
    copies = {}
    for position, value in (constants or {}).items():
        if not isinstance(position, numbers.Integral) or not 0 <= int(position) < len(shapes):
            raise ArgumentError(
                f"constants has the key {position!r}; allowed are 0 to {len(shapes) - 1}"
            )
        index = int(position)
        name, shape = f"constants[{index}]", shapes[index]
        if any(isinstance(extent, str) for extent in shape):
            raise ArgumentError(f"{name} has the shape {shape}; a constant's extents are numbers")
        copies[index] = snapshot(value, name, shape, str(declaration.inputs[index].dtype))
    return copies


def snapshot(value: Any, name: str, shape: Shape, dtype: str) -> np.ndarray:
    library = library_of([value])
    dense = library.dense(value, name, dtype, "cpu")
    match([(name, shape)], [dense.shape])
    return memory.copy(library.address(dense), tuple(dense.shape), numpy_dtype(dtype))
