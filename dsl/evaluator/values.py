"""Arithmetic on arrays that carry a bound on their error, and the bad reads that they rest on."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from opkiln.dsl.dtypes import FLOATS, HALVES, numpy_dtype
from opkiln.dsl.evaluator.functions import Function


class Estimate(NamedTuple):
    """A tensor's elements, and how far a correct kernel may be from each before it stores them."""

    values: np.ndarray
    error: np.ndarray  # infinite where rounding can change the result beyond recognition


@dataclass(frozen=True, eq=False)
class Read:
    """One load, at every point of a block."""

    tensor: str
    shape: tuple[int, ...]
    index: Sequence[Any]


@dataclass(frozen=True, eq=False)
class Value:
    data: Any
    error: Any = None  # None when exact; above 0 on a truth value that could go either way
    # Where the value rests on a read outside a tensor. A guard that discards it clears the mask.
    faults: Mapping[Read, Any] = field(default_factory=dict)

    @property
    def slack(self) -> Any:
        return 0.0 if self.error is None else self.error


def held_as(dtype: str) -> np.dtype:
    return np.dtype(np.float64) if dtype in FLOATS else numpy_dtype(dtype)


def working_type(dtype: str) -> str:
    """The type in which a kernel does arithmetic on `dtype`."""
    return "float32" if dtype in HALVES else dtype


def rounding_error(data: Any, dtype: str, roundings: float = 1) -> Any:
    """How far `roundings` roundings to `dtype` can move `data`."""
    limits = ml_dtypes.finfo(numpy_dtype(dtype))
    size = np.abs(data)
    error = roundings * float(limits.eps) * np.maximum(size / 2, float(limits.smallest_normal))
    error = np.where(size > float(limits.max), np.inf, error)
    return np.where(np.isfinite(data) & (size > 0), error, 0.0)


def distance(a: Any, b: Any) -> Any:
    """|a - b|, which is 0 between two NaNs and infinite between a NaN and a number."""
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        gap = np.abs(a - b)
    if np.isnan(gap).any():
        same = (a == b) | (np.isnan(a) & np.isnan(b))
        return np.where(same, 0.0, np.where(np.isnan(gap), np.inf, gap))
    return gap


def faults_of(*operands: Value) -> dict[Read, Any]:
    merged: dict[Read, Any] = {}
    for operand in operands:
        for read, mask in operand.faults.items():
            merged[read] = merged[read] | mask if read in merged else mask
    return merged


def only_where(value: Value, used: Any) -> Value:
    """`value`, less its faults at the points where it is not used."""
    masks = {read: mask & used for read, mask in value.faults.items()}
    return Value(value.data, value.error, {r: mask for r, mask in masks.items() if mask.any()})


def select(condition: Value, a: Value, b: Value) -> Value:
    chosen = condition.data.astype(bool)
    error = None
    if a.error is not None or b.error is not None:
        error = np.where(chosen, a.slack, b.slack)
    if condition.error is not None:
        either = distance(a.data, b.data) + a.slack + b.slack
        error = np.where(condition.error > 0, either, 0.0 if error is None else error)
    faults = faults_of(condition, only_where(a, chosen), only_where(b, ~chosen))
    return Value(np.where(chosen, a.data, b.data), error, faults)


def connect(decisive: bool, a: Value, b: Value) -> Value:
    """`a or b` if `decisive` is True, else `a and b`. Either operand may guard the other."""
    settled = Value(np.bool_(decisive))
    result = select(a, settled, b) if decisive else select(a, b, settled)
    if not result.faults:
        return result
    b_is_open = functools.reduce(np.logical_or, b.faults.values(), b.data != decisive)
    return only_where(result, b_is_open)


def compare(test: Callable[..., Any], a: Value, b: Value) -> Value:
    error = None
    if a.error is not None or b.error is not None:
        slack = a.slack + b.slack
        error = _unless_zero(((slack > 0) & (distance(a.data, b.data) <= slack)).astype(float))
    return Value(test(a.data, b.data), error, faults_of(a, b))


def apply(function: Function, dtype: str, bounded: bool, *operands: Value) -> Value:
    """`function` of `operands`. Its error is found by moving each operand to its two bounds."""
    arrays = [operand.data for operand in operands]
    data = function.compute(*arrays)
    if not bounded:
        return Value(data, None, faults_of(*operands))
    errors = [
        _sensitivity(function, arrays, position, operand.error, data)
        for position, operand in enumerate(operands)
        if operand.error is not None
    ]
    if dtype in FLOATS and function.roundings:
        errors.append(rounding_error(data, working_type(dtype), function.roundings))
    error = _unless_zero(functools.reduce(np.add, errors)) if errors else None
    return Value(data, error, faults_of(*operands))


def cast(source: str, dtype: str, rounding: bool, bounded: bool, operand: Value) -> Value:
    # Only a cast from one floating type to a narrower one rounds to a half type.
    narrows = source in FLOATS and dtype in FLOATS and dtype not in (source, "float64")
    if dtype in FLOATS and not narrows:
        widen = Function(lambda a: a.astype(np.float64), 0 if source in FLOATS else 1)
        return apply(widen, dtype, bounded, operand)
    if narrows and not rounding:
        return operand
    convert = Function(lambda a: a.astype(numpy_dtype(dtype)).astype(held_as(dtype)), 0)
    return apply(convert, dtype, bounded, operand)


def _sensitivity(
    function: Function, arrays: list[Any], position: int, error: Any, data: Any
) -> Any:
    def reach(moved: Any) -> Any:
        return distance(function.compute(*arrays[:position], moved, *arrays[position + 1 :]), data)

    operand = arrays[position]
    if operand.dtype.kind == "b":
        return reach(operand ^ (error > 0))
    if operand.dtype.kind != "f":
        return np.where(error > 0, np.inf, 0.0)
    # A move below float64's own resolution would be lost, so it is made larger and scaled back.
    move = np.where(error > 0, np.fmax(error, rounding_error(operand, "float64", 8)), 0.0)
    change = np.maximum(reach(operand - move), reach(operand + move))
    if function.roundings:  # the others may jump, and a jump does not scale
        change = np.where(move > error, change * (error / move), change)
    return np.where(np.isinf(error), np.inf, change)


def _unless_zero(error: Any) -> Any:
    return error if np.any(error) else None
