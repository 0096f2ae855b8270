"""Small pieces of TVM's low-level IR, made with raw constructors so that nothing is folded."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from tvm import tirx

from opkiln.dsl.ir.expr import INDEX
from opkiln.schedules.lowering.tir import Value, sequence

# The shape of a buffer of one element, and its index.
_SINGLE, _FIRST = ([tirx.const(n, "int32")] for n in (1, 0))
_KEPT_SLOTS = 8192
_REGISTER_TYPES = {INDEX: "int64", "bfloat16": "uint16"}


def type_name(dtype: str, lanes: int = 1) -> str:
    scalar = _REGISTER_TYPES.get(dtype, dtype)
    return scalar if lanes == 1 else f"{scalar}x{lanes}"


def memory_type(dtype: str) -> str:
    return "uint8" if dtype == "bool" else type_name(dtype)


def dtype_of(value: Value) -> str:
    return str(value.ty.dtype)


def lanes_of(value: Value) -> int:
    return int(dtype_of(value).partition("x")[2] or 1)


def element_type(value: Value) -> str:
    return dtype_of(value).partition("x")[0]


def number(value: Any, dtype: str = INDEX, lanes: int = 1) -> Value:
    return _number(value, repr(value), type_name(dtype), lanes)


@functools.lru_cache(4096)
def _number(value: Any, spelling: str, dtype: str, lanes: int) -> Value:
    """Return a cached constant. `spelling` keeps -0.0 apart from 0.0."""
    return spread(tirx.const(value, dtype), lanes)


def numbers(values: Sequence[Any], dtype: str) -> Value:
    """Return a constant vector."""
    if dtype == "bool":
        return tirx.NE(numbers([int(v) for v in values], "int32"), number(0, "int32", len(values)))
    return shuffle([number(value, dtype) for value in values], range(len(values)))


def spread(value: Value, lanes: int) -> Value:
    return value if lanes_of(value) == lanes else tirx.Broadcast(value, lanes)


def convert(value: Value, dtype: str) -> Value:
    (old, x, lanes), new = dtype_of(value).partition("x"), type_name(dtype)
    return value if old == new else tirx.Cast(new + x + lanes, value)


def shuffle(vectors: Sequence[Value], picks: Iterable[Any]) -> Value:
    """Pick elements from the concatenation of `vectors`."""
    return tirx.Shuffle(list(vectors), [number(int(pick), "int32") for pick in picks])


def ramp(start: Value, lanes: int) -> Value:
    return start if lanes == 1 else tirx.Ramp(start, number(1), lanes)


def loop(counter: Value, start: Value, count: Value, body: Sequence[Any]) -> Any:
    return tirx.For(counter, start, count, tirx.ForKind.SERIAL, sequence(body))


def branch(condition: Value, body: Sequence[Any], otherwise: Sequence[Any] = ()) -> Any:
    return tirx.IfThenElse(condition, sequence(body), sequence(otherwise) if otherwise else None)


class Slot:
    """A variable on the stack."""

    def __init__(self, dtype: str) -> None:
        scalar, _, lanes = dtype.partition("x")
        # TVM stores a vector of booleans wrongly, so they are kept as numbers.
        self._zero = number(0, "int32", int(lanes or 1)) if scalar == "bool" else None
        held = dtype if self._zero is None else self._zero.ty.dtype
        self._buffer = tirx.decl_buffer(_SINGLE, held, "v", layout=None)
        self.allocation = tirx.AllocBuffer(self._buffer)
        self.value = tirx.BufferLoad(self._buffer, _FIRST)
        if self._zero is not None:
            self.value = tirx.NE(self.value, self._zero)

    def write(self, value: Value) -> Any:
        held = value if self._zero is None else convert(value, "int32")
        return tirx.BufferStore(self._buffer, held, _FIRST)


@functools.lru_cache(_KEPT_SLOTS)
def slot(dtype: str, count: int) -> Slot:
    """Return a function's slot number `count` of a dtype. One is slow to make, so all share it."""
    return Slot(dtype)
