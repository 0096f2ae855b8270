"""Small pieces of TVM's low-level IR, made with raw constructors so that nothing is folded."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from tvm import tirx

from opkiln.dsl.ir.expr import INDEX
from opkiln.schedules.lowering.tir import Value, sequence

# The shape of a buffer of one element, and its index.
_SINGLE, _FIRST = ([tirx.const(n, "int32")] for n in (1, 0))
_REGISTER_TYPES = {INDEX: "int64", "bfloat16": "uint16"}


def type_name(dtype: str, lanes: int = 1) -> str:
    scalar = _REGISTER_TYPES.get(dtype, dtype)
    return scalar if lanes == 1 else f"{scalar}x{lanes}"


def memory_type(dtype: str) -> str:
    return "uint8" if dtype == "bool" else type_name(dtype)


def lanes_of(value: Value) -> int:
    return value.ty.dtype.lanes


def element_type(value: Value) -> str:
    return str(value.ty.dtype).partition("x")[0]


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
    target = type_name(dtype, lanes_of(value))
    return value if str(value.ty.dtype) == target else tirx.Cast(target, value)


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

    def __init__(self, like: Value) -> None:
        # TVM stores a vector of booleans wrongly, so they are kept as numbers.
        self.lanes, self.is_boolean = lanes_of(like), element_type(like) == "bool"
        dtype = type_name("int32", self.lanes) if self.is_boolean else like.ty.dtype
        self.buffer = tirx.decl_buffer(_SINGLE, dtype, "v", layout=None)

    def read(self) -> Value:
        held = tirx.BufferLoad(self.buffer, _FIRST)
        return tirx.NE(held, number(0, "int32", self.lanes)) if self.is_boolean else held

    def write(self, value: Value) -> Any:
        return tirx.BufferStore(
            self.buffer, convert(value, "int32") if self.is_boolean else value, _FIRST
        )
