"""A tensor's shape, and a slice of it, that compare and join as tuples of numbers do."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tvm_ffi


class _Sizes:
    """Comparison by value. TVM's arrays compare by structure, so `x.shape == (2, 3)` is false."""

    def __eq__(self: Any, other: Any) -> Any:
        if not isinstance(other, tuple | list | tvm_ffi.Array):
            return NotImplemented
        return len(self) == len(other) and all(a == b for a, b in zip(self, other, strict=True))

    def __ne__(self, other: Any) -> Any:
        is_equal = self.__eq__(other)
        return is_equal if is_equal is NotImplemented else not is_equal

    def numel(self: Any) -> Any:
        return math.prod(self)

    def __contains__(self: Any, size: Any) -> bool:
        return any(own == size for own in self)

    def __hash__(self: Any) -> int:
        return hash(tuple(self))

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)  # type: ignore[misc]
        return ShapeSlice(found) if isinstance(index, slice) else found


class Shape(_Sizes, tvm_ffi.Array):
    pass


class ShapeSlice(_Sizes, list):  # type: ignore[misc]
    """A list, as TVM gives, that also joins with tuples."""

    def __add__(self, other: Sequence[Any]) -> "ShapeSlice":
        return ShapeSlice([*self, *other])

    def __radd__(self, other: Sequence[Any]) -> "ShapeSlice":
        return ShapeSlice([*other, *self])


def shape_of(original: Callable[..., Any], tensor: Any) -> Shape:
    return Shape(original(tensor))
