"""Operators on constants and on shapes, computed at import.

The rest need no entry here: a kernel computes all that follows from constants when it is built.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opkiln.dsl.dtypes import FLOATS, numpy_dtype
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import Expr, constant_of, integer
from opkiln.dsl.notation import sizes
from opkiln.tools.models.onnx import reading, values
from opkiln.tools.models.onnx.table import Fixed, Value, fold

# A result that is larger than this, and than its inputs, stays a formula.
_SMALL = 256


def _is_open(*arrays: Any) -> bool:
    return any(array.dtype == object for array in arrays)


def _are_numbers(*parts: Any) -> bool:
    return all(isinstance(v, int | float) for part in parts for v in sizes.listed(part or ()))


def _grows(*arrays: Any) -> bool:
    size = math.prod(np.broadcast_shapes(*(array.shape for array in arrays)))
    return size > max(_SMALL, *(array.size for array in arrays))


def _quotient(a: Expr, b: Expr) -> Any:
    """Divide sizes. ONNX rounds towards zero, which is down as long as neither is negative."""
    left, right = sizes.from_index(a), sizes.from_index(b)
    if isinstance(left, int) and isinstance(right, int):
        return int(_divide(np.array(left), np.array(right)))
    if isinstance(right, int) and right < 0:
        return -_quotient(a, -b)
    if not isinstance(left, int) and sizes.is_usually_negative(left):
        return -_quotient(-a, b)
    sizes.require(left >= 0, "a size that is divided must not be negative")
    sizes.require(right >= 0, "a size that divides must not be negative")
    return sizes.as_index(sizes.quotient(left, right))


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.name in FLOATS else (a - np.fmod(a, b)) // b


def _elementwise(name: str, of_numbers: Callable[..., Any], of_sizes: Any = None) -> None:
    def pair(*arrays: Any) -> Any:
        if not _is_open(*arrays):
            return of_numbers(*arrays)
        each = np.frompyfunc(lambda *v: of_sizes(*map(integer, v)), len(arrays), 1)
        return np.array(each(*arrays), object)

    @fold(name)
    def form(*arrays: Value) -> Any:
        if _grows(*arrays) or (of_sizes is None and _is_open(*arrays)):
            return NotImplemented
        return functools.reduce(pair, arrays) if name in ("Min", "Max") else pair(*arrays)


def _comparison(name: str, of_numbers: Callable[..., Any], of_sizes: Callable[..., Expr]) -> None:
    @fold(name)
    def form(a: Value, b: Value) -> Any:
        if not _is_open(a, b):
            return NotImplemented if _grows(a, b) else of_numbers(a, b)
        each = np.frompyfunc(lambda p, q: constant_of(of_sizes(integer(p), integer(q))), 2, 1)
        answers = np.array(each(a, b), object)
        return NotImplemented if None in list(answers.flat) else answers.astype(bool)


_elementwise("Add", np.add, index.add)
_elementwise("Sub", np.subtract, index.subtract)
_elementwise("Mul", np.multiply, index.multiply)
_elementwise("Div", _divide, _quotient)
_elementwise("Min", np.minimum, index.minimum)
_elementwise("Max", np.maximum, index.maximum)
_elementwise("Neg", np.negative, lambda a: -a)
_elementwise("Abs", np.abs, lambda a: index.maximum(a, -a))
_elementwise("Pow", lambda a, b: np.power(a, b).astype(a.dtype))
for _name in ("Sqrt", "Floor", "Ceil", "Reciprocal"):
    _elementwise(_name, getattr(np, _name.lower()))
for _name in ("Not", "And", "Or"):
    _elementwise(_name, getattr(np, f"logical_{_name.lower()}"))
_comparison("Equal", np.equal, lambda a, b: logic.is_zero(a - b))
_comparison("Less", np.less, logic.below)
_comparison("Greater", np.greater, lambda a, b: logic.below(b, a))
_comparison("LessOrEqual", np.less_equal, lambda a, b: logic.below(a, b + 1))
_comparison("GreaterOrEqual", np.greater_equal, lambda a, b: logic.below(b, a + 1))


@fold("Mod")
def mod(a: Value, b: Value, *, fmod: int = 0) -> Any:
    if _grows(a, b) or (fmod and _is_open(a, b)):
        return NotImplemented
    if _is_open(a, b):
        return np.frompyfunc(index.floormod, 2, 1)(a, b)
    return np.fmod(a, b) if fmod else np.mod(a, b)


@fold("Where")
def where(condition: Value, a: Value, b: Value) -> Any:
    return NotImplemented if _grows(condition, a, b) else np.where(condition, a, b)


@fold("Cast")
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Any:
    dtype = reading.dtype_of(to)
    if x.size > _SMALL and x.itemsize < numpy_dtype(dtype).itemsize:
        return NotImplemented  # so that weights can stay narrow
    if not _is_open(x):
        return x.astype(numpy_dtype(dtype), copy=False)
    return values.Sizes(x, dtype) if dtype in ("int32", "int64") else NotImplemented


@fold("ReduceProd")
def product(
    x: Value, axes: Fixed = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Any:
    if x.ndim != 1 or noop_with_empty_axes or not (_is_open(x) or x.dtype == np.int64):
        return NotImplemented
    return np.array(math.prod(x.tolist()), x.dtype).reshape([1] * keepdims)


@fold("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Any:
    is_large = x.size * indices.size > max(_SMALL, x.size) * x.shape[axis]
    return NotImplemented if is_large or _is_open(indices) else np.take(x, indices, axis)


@fold("Concat")
def concat(*parts: Value, axis: int) -> Any:
    return np.concatenate(parts, axis)


@fold("Unsqueeze")
def unsqueeze(x: Value, axes: Fixed) -> Any:
    return np.expand_dims(x, axes)


@fold("Squeeze")
def squeeze(x: Value, axes: Fixed = None) -> Any:
    return np.squeeze(x, axes)


@fold("Transpose")
def transpose(x: Value, *, perm: Any = None) -> Any:
    return np.transpose(x, perm) if x.size <= _SMALL else NotImplemented  # packing does it freely


@fold("Reshape")
def reshape(x: Value, shape: Fixed, *, allowzero: int = 0) -> Any:
    if not _are_numbers(shape):
        return NotImplemented
    return x.reshape([n or (0 if allowzero else x.shape[i]) for i, n in enumerate(shape)])


@fold("Slice")
def sliced(x: Value, starts: Fixed, ends: Fixed, axes: Fixed = None, steps: Fixed = None) -> Any:
    if not _are_numbers(starts, ends, steps):
        return NotImplemented
    key, axes = [slice(None)] * x.ndim, axes or range(len(starts))
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(axes), strict=True):
        key[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(key)]


@fold("Expand")
def expand(x: Value, shape: Fixed) -> Any:
    if not _are_numbers(shape) or math.prod(full := np.broadcast_shapes(x.shape, shape)) > _SMALL:
        return NotImplemented
    return np.broadcast_to(x, full).copy()


@fold("ConstantOfShape")
def filled(shape: Fixed, *, value: Any = None) -> Any:
    return expand(np.zeros((), "float32") if value is None else value.reshape(()), shape)


@fold("OneHot")
def one_hot(indices: Value, depth: Fixed, pair: Value, *, axis: int = -1) -> Any:
    """PyTorch's older exporter makes the counts of a `repeat_interleave` so."""
    (count,) = sizes.listed(depth)
    if _is_open(indices) or not _are_numbers(depth) or not 0 < indices.size * count <= _SMALL:
        return NotImplemented
    places = np.arange(int(count))
    is_on = np.isin(indices.astype(np.int64)[..., None] - places, (0, -len(places)))
    return np.moveaxis(pair[is_on.astype(np.intp)], -1, axis)


@fold("Range")
def arange(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Any:
    if _is_open(start, limit, delta) or start.dtype.kind != "i":
        return NotImplemented
    steps = range(start.item(), limit.item(), delta.item())
    return np.array(steps, start.dtype) if len(steps) <= 8 else NotImplemented  # it may be axes
