"""Split a call's arguments into its tensors and a hashable template of all the rest.

torch.compile traces `freeze`, so it keeps to plain Python.
"""

import math
from collections.abc import Iterator
from typing import Any

from tvm import te

from opkiln.tools.arrays import is_array

Template = tuple[Any, ...]

_PLAIN = (int, str, bool, float)  # asking whether these are tensors would take longer than the rest


def freeze(value: Any, tensors: list[Any]) -> Template:
    """The template of `value`. The tensors in it, at any depth, are appended to `tensors`."""
    kind = type(value)
    if kind is tuple or kind is list:
        return ("tuple" if kind is tuple else "list", *[freeze(item, tensors) for item in value])
    if kind is dict:
        return ("dict", *[(key, freeze(item, tensors)) for key, item in value.items()])
    if kind not in _PLAIN and (is_array(value) or isinstance(value, te.Tensor)):
        tensors.append(value)
        return ("tensor",)
    # Python holds 1, 1.0 and True equal, and 0.0 and -0.0, but they declare different things.
    return ("value", value, kind.__name__, math.copysign(1, value) if kind is float else 0)


def thaw(template: Template, tensors: Iterator[Any]) -> Any:
    """The value that `template` was made of, with the next of `tensors` in each place for one."""
    kind, *parts = template
    if kind == "tensor":
        return next(tensors)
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
