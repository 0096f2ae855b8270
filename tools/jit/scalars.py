"""Decide which numbers in a call of an op are run-time scalars, and which are attributes.

A Python number is an attribute unless the declaration works only if it is a tensor. A NumPy float
is a scalar unless the declaration works only if it is a number. A number for a parameter that has
a default is always an attribute.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opkiln.dsl.dtypes import FLOATS
from opkiln.tools.runtime.arrays import as_numpy, dtype_name, is_number

Slot = int | str  # the position or keyword of an argument


def candidates(fn: Callable[..., Any], arguments: Mapping[Slot, Any]) -> list[tuple[Slot, ...]]:
    """Return the sets of arguments that might be the scalars, likeliest first."""
    parameters = inspect.signature(fn).parameters.values()
    optional: set[Slot] = set()
    for position, parameter in enumerate(parameters):
        if parameter.default is not parameter.empty:
            optional.add(parameter.name)
            if parameter.kind is not parameter.KEYWORD_ONLY:
                optional.add(position)
    numbers = {s: v for s, v in arguments.items() if is_number(v) and s not in optional}
    kinds = (np.floating, (), (float, np.floating), object)
    slots = (tuple(s for s, v in numbers.items() if isinstance(v, kind)) for kind in kinds)
    return list(dict.fromkeys(slots))


def declared_dtype(number: Any, tensors: Sequence[Any]) -> str:
    """Return a number's dtype. As in NumPy, a float takes that of the arrays that it meets."""
    if isinstance(number, (bool, np.bool_)):
        return "bool"
    if isinstance(number, (int, np.integer)):
        return "int64"
    floats = [name for name in map(dtype_name, tensors) if name in FLOATS]
    return floats[0] if floats else "float32"


def scalar_dtype(number: Any, tensors: Sequence[Any]) -> str:
    """Return the dtype that carries a number to the kernel: the widest that it computes in."""
    if (declared := declared_dtype(number, tensors)) not in FLOATS:
        return declared
    return "float64" if "float64" in [dtype_name(tensor) for tensor in tensors] else "float32"


def as_array(number: Any, tensors: Sequence[Any]) -> np.ndarray:
    return as_numpy(number, "a scalar", scalar_dtype(number, tensors))
