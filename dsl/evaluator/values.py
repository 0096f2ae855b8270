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
    # The result of each step in the declared dtype, if some element is in doubt or may overflow.
    stepwise: np.ndarray | None = None


@dataclass(frozen=True)
class Mode:
    """How a run does its arithmetic. Values are held in float64 in every mode."""

    bounded: bool = False  # track errors
    # Without it every floating type is float64, and an error is never taken to flip a branch.
    declared: bool = True
    stepwise: bool = False  # round each result, as a kernel does
    # A float32 sum of products may be off by this part of its stage's largest element as well.
    spread: float = 0.0
    rounds_factors: bool = False  # of a sum of products, if they are declared as a half type

    def working_type(self, dtype: str) -> str:
        return working_type(dtype) if self.declared else "float64"

    def rounded(self, data: Any, dtype: str) -> Any:
        """Return `data` as the result of a step in `dtype`."""
        return converted(data, working_type(dtype)) if self.stepwise and dtype in FLOATS else data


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
    """Return the type in which a kernel does arithmetic on `dtype`."""
    return "float32" if dtype in HALVES else dtype


def converted(data: Any, dtype: str) -> Any:
    """Return `data` converted to `dtype`. A half type is reached by way of float32."""
    return data.astype(working_type(dtype)).astype(numpy_dtype(dtype)).astype(held_as(dtype))


def rounding_error(data: Any, dtype: str, roundings: float = 1) -> Any:
    """Return how far `roundings` roundings to `dtype` can move `data`."""
    limits = ml_dtypes.finfo(numpy_dtype(dtype))
    size = np.abs(data)
    error = roundings * float(limits.eps) * np.maximum(size / 2, float(limits.smallest_normal))
    error = np.where(size > float(limits.max), np.inf, error)
    return np.where(np.isfinite(data) & (size > 0), error, 0.0)


def distance(a: Any, b: Any) -> Any:
    """Return |a - b|, which is 0 between two NaNs and infinite between a NaN and a number."""
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        gap = np.abs(a - b)
    if np.isnan(gap).any():
        same = (a == b) | (np.isnan(a) & np.isnan(b))
        return np.where(same, 0.0, np.where(np.isnan(gap), np.inf, gap))
    return gap


def may_not_be_finite(estimate: Estimate, dtype: str) -> bool:
    """Return whether the bound of some element reaches beyond the finite numbers of `dtype`."""
    if dtype not in FLOATS:
        return False
    largest = float(ml_dtypes.finfo(numpy_dtype(dtype)).max)
    with np.errstate(over="ignore"):
        return not np.all(np.abs(estimate.values) + estimate.error < largest / 4)


def with_stepwise(estimate: Estimate, stepwise: np.ndarray) -> Estimate:
    """Return `estimate` with `stepwise`. Where that alone is finite, no bound holds."""
    is_lost = np.isfinite(stepwise) & ~np.isfinite(estimate.values)
    return Estimate(estimate.values, np.where(is_lost, np.inf, estimate.error), stepwise)


def faults_of(*operands: Value) -> dict[Read, Any]:
    merged: dict[Read, Any] = {}
    for operand in operands:
        for read, mask in operand.faults.items():
            merged[read] = merged[read] | mask if read in merged else mask
    return merged


def only_where(value: Value, used: Any) -> Value:
    """Return `value`, less its faults at the points where it is not used."""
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
    """Return `a or b` if `decisive`, else `a and b`. Either operand may guard the other."""
    settled = Value(np.bool_(decisive))
    result = select(a, settled, b) if decisive else select(a, b, settled)
    if not result.faults:
        return result
    b_is_open = functools.reduce(np.logical_or, b.faults.values(), b.data != decisive)
    return only_where(result, b_is_open)


def compare(test: Callable[..., Any], mode: Mode, a: Value, b: Value) -> Value:
    error = None
    if mode.declared and (a.error is not None or b.error is not None):
        slack = a.slack + b.slack
        error = _unless_zero(((slack > 0) & (distance(a.data, b.data) <= slack)).astype(float))
    return Value(test(a.data, b.data), error, faults_of(a, b))


def apply(function: Function, dtype: str, mode: Mode, *operands: Value) -> Value:
    """Apply `function`. Its error is found by moving each operand to its two bounds."""
    arrays = [operand.data for operand in operands]
    data = mode.rounded(function.compute(*arrays), dtype)
    if not mode.bounded or not (mode.declared or dtype in FLOATS):
        return Value(data, None, faults_of(*operands))
    errors = [
        _sensitivity(function, arrays, position, operand.error, data)
        if mode.declared or function.roundings
        else np.broadcast_to(operand.error, np.shape(data))  # between its jumps, its slope is 1
        for position, operand in enumerate(operands)
        if operand.error is not None
    ]
    if function.swing and errors:
        errors = [np.maximum(errors[0], np.where(operands[0].slack > 1, function.swing, 0))]
    if dtype in FLOATS and function.roundings:
        errors.append(rounding_error(data, mode.working_type(dtype), function.roundings))
    error = _unless_zero(functools.reduce(np.add, errors)) if errors else None
    return Value(data, error, faults_of(*operands))


def cast(source: str, dtype: str, rounds: bool, mode: Mode, operand: Value) -> Value:
    """Return `operand` in `dtype`. Unless the cast `rounds`, a half type stands for float32."""
    stored = dtype if rounds else working_type(dtype)
    if dtype in FLOATS:
        narrows = stored in HALVES or (source, stored) == ("float64", "float32")
        if not (narrows and mode.declared):
            widen = Function(lambda a: a.astype(np.float64), 0 if source in FLOATS else 1)
            return apply(widen, dtype, mode, operand)
    return apply(Function(lambda a: converted(a, stored), 0), dtype, mode, operand)


def reinterpret(source: str, dtype: str, operand: Value) -> Value:
    """Return the bits of `operand` as `dtype`. No bound holds for those of an inexact number."""
    bits = np.asarray(converted(operand.data, source)).astype(numpy_dtype(source))
    error = None if operand.error is None else np.where(operand.error > 0, np.inf, 0.0)
    return Value(bits.view(numpy_dtype(dtype)).astype(held_as(dtype)), error, operand.faults)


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
