"""Pass Python objects out of code that torch.compile traces, in ways that 2.6 and later take."""

import ctypes
import enum
import operator
import types
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from opkiln.tools.runtime.identity import HeldById

Constant = tuple[Any, ...]
_Function = TypeVar("_Function", bound=Callable[..., Any])

# Dynamo guards these by value, and passes them on as they are.
_LITERALS = (
    *(bool, str, bytes, complex, range, type, enum.Enum, types.BuiltinFunctionType),
    *(np.dtype, torch.dtype, torch.device),
)
_TRACES_CELLS = torch.__version__ >= "2.13"


def untraced(function: _Function) -> _Function:
    """Have Dynamo call `function` on constants as it traces, and keep the result.

    This is `torch.compiler.assume_constant_result` without the seconds that importing Dynamo takes.
    """
    function.__dict__["_dynamo_marked_constant"] = True
    return function


@torch._disable_dynamo
def outside_the_graph(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Break the graph, and make the call eagerly."""
    return function(*args, **kwargs)


def as_constant(value: Any) -> Constant | None:
    """Return a constant that stands for `value`, and make the compiled code depend on it.

    A tensor leaves only its dtype. None means that Dynamo could not notice a change in `value`.
    """
    if isinstance(value, torch.Tensor):
        return "tensor", value.dtype
    if value is None or isinstance(value, _LITERALS):
        return "literal", value
    if isinstance(value, int):
        return "literal", operator.index(value)
    if isinstance(value, float):
        return "literal", next(iter({value: None}))  # a key cannot stay symbolic
    if isinstance(value, types.FunctionType):
        return ("literal", value) if _guard_closure(value) else None
    if isinstance(value, HeldById):
        return "id", id(value)
    if isinstance(value, slice):
        items = [value.start, value.stop, value.step]
    elif type(value) is dict:
        items = list(value.items())
    elif isinstance(value, tuple) or type(value) in (list, set, frozenset):
        items = list(value)
    else:
        return None
    parts = [as_constant(item) for item in items]
    if any([part is None for part in parts]):  # noqa: C419
        return None
    return "collection", type(value), *parts


def _guard_closure(function: types.FunctionType) -> bool:
    """Guard the variables that `function` encloses, as Dynamo guards only its code."""
    if not function.__code__.co_freevars:
        return True
    if not _TRACES_CELLS or not hasattr(function, "__closure__"):  # one made in traced code
        return False
    contents = [cell.cell_contents for cell in function.__closure__ or ()]
    return as_constant([item for item in contents if item is not function]) is not None


def from_constant(constant: Any) -> Any:
    """Undo `as_constant`. Call it only from an `untraced` function, while the objects are held."""
    match constant:
        case ("literal", value):
            return value
        case ("id", address):
            return ctypes.cast(address, ctypes.py_object).value
        case ("collection", kind, *parts):
            items = list(map(from_constant, parts))
            return slice(*items) if kind is slice else getattr(kind, "_make", kind)(items)
    return torch.empty(0, dtype=constant[1], device="cpu")
