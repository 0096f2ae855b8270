"""Split a call's arguments into its tensors and a hashable template of all the rest.

torch.compile traces `freeze`, so it keeps to plain Python.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from tvm import te

from opkiln.dsl.marks import declared_as
from opkiln.tools.jit.captures.watching import fields_of
from opkiln.tools.runtime.arrays import is_array, is_torch

Template = tuple[Any, ...]

_PLAIN = (int, str, bool, float)  # asking whether these are tensors would take longer than the rest
_NUMBERS = (float, complex, bool, np.generic)
_COLLECTIONS = (tuple, list, set, frozenset)
_DEEPEST_FIELD = 32


class Scalar:
    """A run-time scalar that the declaration sees as `dtype`, though its `tensor` is wider."""

    def __init__(self, tensor: Any, dtype: str) -> None:
        self.tensor, self.dtype = tensor, dtype


def freeze(value: Any, tensors: list[Any]) -> Template:
    """Return the template of `value`. Its tensors, at any depth, are appended to `tensors`."""
    kind = type(value)
    if kind is tuple or kind is list:
        return ("tuple" if kind is tuple else "list", *[freeze(item, tensors) for item in value])
    if kind is dict:
        return ("dict", *[(key, freeze(item, tensors)) for key, item in value.items()])
    if kind is Scalar:
        tensors.append(value.tensor)
        return ("scalar", value.dtype)
    if kind not in _PLAIN and (is_array(value) or isinstance(value, te.Tensor)):
        tensors.append(value)
        return ("tensor",)
    # Python holds 1, 1.0 and True equal, and 0.0 and -0.0, but they declare different things.
    return ("value", value, kind.__name__, math.copysign(1, value) if kind is float else 0)


def freeze_call(args: Sequence[Any], kwargs: Mapping[str, Any], tensors: list[Any]) -> Template:
    """Return `freeze((args, kwargs), tensors)`, in fewer steps for the usual call."""
    positional: list[Any] = ["tuple"]
    for value in args:
        if type(value) is np.ndarray or is_torch(value):
            tensors.append(value)
            positional.append(("tensor",))
        else:
            positional.append(freeze(value, tensors))
    return "tuple", tuple(positional), freeze(kwargs, tensors) if kwargs else ("dict",)


def paths_to_objects(template: Template) -> list[tuple[int, ...]]:
    """Return the paths to values that `==` may confuse with ones that declare something else."""
    kind, *parts = template
    if kind == "value":
        is_exact = type(parts[0]) in _PLAIN or _equals_only_itself(parts[0])
        return [] if is_exact else [(1,)]
    if kind == "dict":
        keys = [(i, 0) for i, (key, _) in enumerate(parts, 1) if type(key) is not str]
        inner = [(i, 1, *p) for i, (_, item) in enumerate(parts, 1) for p in paths_to_objects(item)]
        return [*keys, *inner]
    items = parts if kind in ("tuple", "list") else []
    return [(i, *path) for i, item in enumerate(items, 1) for path in paths_to_objects(item)]


def _equals_only_itself(value: Any) -> bool:
    kind: Any = type(value)
    return kind.__eq__ is object.__eq__


def part_at(template: Any, path: Sequence[int]) -> Any:
    for step in path:
        template = template[step]
    return template


def exact_key(value: Any, depth: int = _DEEPEST_FIELD) -> Any:
    """Return a key that is equal only for values whose parts have the same types and digits."""
    kind = type(value)
    if kind is str or kind is int or value is None:
        return value
    if isinstance(value, _NUMBERS):
        return kind, repr(value)
    if isinstance(value, _COLLECTIONS):
        parts: Any = value
    elif _equals_only_itself(value) or not depth:
        return id(value)
    else:
        parts = value.items() if isinstance(value, dict) else fields_of(value).values()
    return kind, *[exact_key(part, depth - 1) for part in parts]


def thaw(template: Template, tensors: Iterator[Any]) -> Any:
    """Undo `freeze`, with the next of `tensors` in each place for a tensor."""
    kind, *parts = template
    if kind == "tensor":
        return next(tensors)
    if kind == "scalar":
        scalar = next(tensors)
        return declared_as(scalar, parts[0]) if isinstance(scalar, te.Tensor) else scalar
    if kind == "value":
        return parts[0]
    if kind == "dict":
        return {key: thaw(item, tensors) for key, item in parts}
    items = [thaw(item, tensors) for item in parts]
    return tuple(items) if kind == "tuple" else items


def tensors_in(value: Any) -> list[Any]:
    tensors: list[Any] = []
    freeze(value, tensors)
    return tensors
