"""Extents that are either numbers or formulas of run-time dimensions, and conditions on them."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from tvm import sym, te, tirx

from opkiln.dsl import marks
from opkiln.dsl.errors import ArgumentError

# An int where it is known at build time, else an integer expression.
Size: TypeAlias = Any
Shape: TypeAlias = tuple[Size, ...]


def shape_of(tensor: te.Tensor) -> Shape:
    return tuple(int(size) if isinstance(size, tirx.IntImm) else size for size in tensor.shape)


def is_static(*sizes: Size) -> bool:
    return all(isinstance(size, int) for size in sizes)


def is_known(size: Size, value: int) -> bool:
    """Return whether `size` is `value` whatever the run-time dimensions are."""
    return isinstance(size, int) and size == value


def smaller(a: Size, b: Size) -> Size:
    return min(a, b) if is_static(a, b) else te.min(a, b)


def larger(a: Size, b: Size) -> Size:
    return max(a, b) if is_static(a, b) else te.max(a, b)


def ceil_div(a: Size, b: Size) -> Size:
    return (a + (b - 1)) // b


def equal(a: Size, b: Size) -> Any:
    """Compare two sizes, giving a bool if both are fixed and otherwise a condition."""
    return a == b if is_static(a, b) else wide(a).equal(wide(b))


def wide(size: Size) -> tirx.Expr:
    """Return `size` as an int64 expression."""
    return tirx.const(size, "int64") if isinstance(size, int) else size.astype("int64")


def as_float(count: Size, dtype: Any) -> tirx.Expr:
    """Cast `count` to a floating type. A float16 literal above 65,504 would be refused."""
    return tirx.Cast(dtype, wide(count))


def row_major(position: Sequence[Size], extents: Sequence[Size]) -> Size:
    """Return the offset of `position` in an array of shape `extents`."""
    offset: Size = 0
    for index, extent in zip(position, extents, strict=True):
        offset = offset * extent + index
    return offset


def show(size: Size) -> str:
    """Format a size or a shape for a message."""
    if isinstance(size, tuple | list):
        return f"({', '.join(map(show, size))}{',' if len(size) == 1 else ''})"
    return size.name if isinstance(size, tirx.Var) else str(size)


class Requirements:
    """Conditions on sizes: each is checked now if it can be, else whenever the kernel runs."""

    def __init__(self) -> None:
        self._deferred: list[tuple[tirx.Expr, str]] = []

    def add(self, condition: Any, message: str) -> None:
        if isinstance(condition, bool | tirx.IntImm):
            if not condition:
                raise ArgumentError(message)
        elif not sym.Analyzer().can_prove(condition):
            self._deferred.append((condition, message))

    def add_shape(self, name: str, tensor: te.Tensor, expected: Shape, reason: str) -> None:
        actual = shape_of(tensor)
        message = f"{name} has shape {show(actual)}; it must be {show(expected)}, {reason}"
        self.add(len(actual) == len(expected), message)
        for size, expected_size in zip(actual, expected, strict=True):
            self.add(equal(size, expected_size), message)

    def guard(self, tensor: te.Tensor) -> te.Tensor:
        """Return `tensor`, carrying the conditions that are left for run time."""
        for condition, message in self._deferred:
            tensor = marks.require(tensor, condition, message)
        return tensor
