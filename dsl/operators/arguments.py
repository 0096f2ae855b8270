"""Checks of operators' arguments. Each error names the argument, its value and what is allowed."""

from collections.abc import Collection, Sequence
from numbers import Integral
from typing import Any, TypeAlias, TypeVar

import numpy as np
from tvm import ir, te, tirx

from opkiln.dsl.dtypes import FLOATS, INTEGERS
from opkiln.dsl.errors import ArgumentError, ArgumentTypeError
from opkiln.dsl.operators.sizes import Shape

Ints: TypeAlias = int | Sequence[int]
Axes: TypeAlias = Ints | None
Choice = TypeVar("Choice")

NUMERIC = FLOATS + INTEGERS


def dtype_of(name: str, tensor: te.Tensor, allowed: Sequence[str]) -> str:
    """Return the dtype of `tensor`, which must be one of `allowed`."""
    if not isinstance(tensor, te.Tensor):
        raise ArgumentTypeError(f"{name} is {tensor!r}; it must be an array or a te.Tensor")
    dtype = str(tensor.dtype)
    if dtype not in allowed:
        raise ArgumentTypeError(f"{name} has dtype {dtype}; it must be {alternatives(allowed)}")
    return dtype


def common_dtype(allowed: Sequence[str], **tensors: te.Tensor) -> str:
    """Return the one dtype that all of `tensors` must have."""
    (first, dtype), *others = ((name, dtype_of(name, t, allowed)) for name, t in tensors.items())
    for name, other in others:
        if other != dtype:
            raise ArgumentTypeError(f"{name} has dtype {other}; it must be {dtype}, as {first} is")
    return dtype


def alternatives(options: Collection[Any]) -> str:
    *most, last = map(str, options)
    return f"{', '.join(most)} or {last}" if most else last


def choice(name: str, value: Choice, options: Sequence[Choice]) -> Choice:
    if not isinstance(value, str | Integral) or value not in options:
        legal = alternatives([repr(option) for option in options])
        raise ArgumentError(f"{name} is {value!r}; it must be {legal}")
    return value


def flag(name: str, value: Any) -> bool:
    if not (isinstance(value, Integral | np.bool_) and value in (0, 1)):
        raise ArgumentTypeError(f"{name} is {value!r}; it must be True or False")
    return bool(value)


def is_integer(value: Any) -> bool:
    return isinstance(value, Integral | tirx.IntImm) and not isinstance(value, bool)


def is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def positive(name: str, value: Any) -> int:
    if not is_integer(value):
        raise ArgumentTypeError(f"{name} is {value!r}; it must be an integer")
    if int(value) < 1:
        raise ArgumentError(f"{name} is {value!r}; it must be at least 1")
    return int(value)


def per_axis(name: str, value: Any, rank: int) -> tuple[int, ...]:
    """Return a positive integer for each of `rank` axes, from one for all or one for each."""
    values = list(value) if is_sequence(value) else [value]
    allowed = f"it must be an integer, or {rank} of them (one per spatial axis)"
    if not all(map(is_integer, values)):
        raise ArgumentTypeError(f"{name} is {value!r}; {allowed}")
    if len(values) not in (1, rank):
        raise ArgumentError(f"{name} is {value!r}; {allowed}")
    if min(map(int, values)) < 1:
        raise ArgumentError(f"{name} is {value!r}; it must be at least 1 on every axis")
    return tuple(map(int, values)) * (rank // len(values))


def axes(axis: Axes, rank: int) -> tuple[int, ...]:
    """Return the axes that `axis` names, in ascending order. None names them all."""
    if axis is None:
        return tuple(range(rank))
    values = list(axis) if isinstance(axis, Sequence) else [axis]
    if not all(map(is_integer, values)):
        raise ArgumentTypeError(f"axis is {axis!r}; it must be an integer, several, or None")
    # As in PyTorch, a 0-d tensor answers to the axes 0 and -1.
    count = max(rank, 1)
    if not all(-count <= int(value) < count for value in values):
        raise ArgumentError(
            f"axis is {axis!r}, out of range for rank {rank}; "
            f"it must be from {-count} to {count - 1}"
        )
    distinct = {int(value) % count for value in values}
    if len(distinct) < len(values):
        raise ArgumentError(f"axis is {axis!r}, with an axis repeated; each may appear once")
    return tuple(sorted(distinct)) if rank else ()


def shape(name: str, value: Any) -> Shape:
    """Return a shape given as an attribute. Its sizes may come from another tensor's shape."""
    sizes = list(value) if is_sequence(value) else [value]
    if not all(is_integer(size) or ir.is_prim_expr(size) for size in sizes):
        raise ArgumentTypeError(f"{name} is {value!r}; it must be a sequence of integers")
    if any(is_integer(size) and int(size) < 0 for size in sizes):
        raise ArgumentError(f"{name} is {value!r}; no size may be negative")
    return tuple(int(size) if is_integer(size) else size for size in sizes)
