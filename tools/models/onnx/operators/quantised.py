"""Quantised tensors. A product of two is a sum in int32, with the scales applied after it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.notation import call
from opkiln.dsl.notation.table import refuse
from opkiln.dsl.operators.sizes import Size
from opkiln.tools.models.onnx import reading, values
from opkiln.tools.models.onnx.table import Tensor, Value, define
from opkiln.tools.models.onnx.values import Quantised, along, centred, tensor

_BYTES = ("int8", "uint8")
_MOST_TERMS = 2**31 // 255**2  # that surely fit an int32


def of(x: Value, scale: Value, zero: Value, axis: int, dtype: str | None = None) -> Quantised:
    is_zero = isinstance(zero, np.ndarray) and not zero.any()
    return Quantised(x, scale, None if is_zero else zero, axis, dtype or values.dtype(scale))


def are_integers(a: Value, b: Value, columns: int, terms: Size) -> bool:
    """Return whether a product's scales leave its sum: `b` may have one for each of `columns`."""
    if not (isinstance(a, Quantised) and isinstance(b, Quantised)):
        return False
    is_by_column = len(values.shape(b.scale)) == 1 and b.axis % len(values.shape(b)) == columns
    return (
        all(values.dtype(x.values) in _BYTES for x in (a, b))
        and values.is_single(a.scale)
        and (values.is_single(b.scale) or is_by_column)
        and isinstance(terms, int)
        and terms <= _MOST_TERMS
    )


def weights(b: Quantised) -> Any:
    w = tensor(b.values)
    return centred(w, along(b.zero, b.axis, w.ndim))


def product(multiply: Callable[[Any, Any], Any], a: Quantised, b: Quantised) -> Any:
    """Return a matrix product of integers, each less its zero point."""
    x = tensor(a.values)
    return multiply(centred(x, along(a.zero, a.axis, x.ndim)), weights(b))


def rescaled(sums: Any, a: Quantised, b: Quantised, axis: int) -> Any:
    """Return the real value of a product's sums, whose columns lie along `axis`."""
    scale = along(a.scale, 0, 1).float().mul(along(b.scale, axis, sums.ndim).float())
    return sums.float().mul(scale).to(a.dtype)


def _spread(x: Any, parameter: Any, axis: int, block_size: int) -> Any:
    """Return a scale or a zero point that has one value a block, for each element of `x`."""
    if parameter is None or not block_size:
        return parameter
    size = values.shape(x)[axis]
    return tensor(parameter).repeat_interleave(block_size, axis).narrow(axis, 0, size)


@define("DequantizeLinear")
def dequantise(
    x: Value,
    scale: Value,
    zero: Value = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Any:
    if values.dtype(x) in FLOATS:
        refuse(f"the dtype {values.dtype(x)}", "quantise to integers, or to 8 bits or fewer")
    x, scale, zero = map(values.decoded, (x, scale, zero))
    found = of(x, scale, zero, axis, reading.dtype_of(output_dtype) if output_dtype else None)
    if not block_size:
        return found
    scale, zero = (_spread(x, v, axis, block_size) for v in (found.scale, found.zero))
    return replace(found, scale=scale, zero=zero).real


@define("QuantizeLinear")
def quantise(
    x: Tensor,
    scale: Value,
    zero: Value = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Any:
    dtype = reading.dtype_of(output_dtype) if output_dtype else "uint8"
    dtype = dtype if zero is None else values.dtype(zero)
    if dtype not in (*_BYTES, "int16", "uint16"):
        refuse(f"the dtype {dtype}", "quantise to integers of 8 or 16 bits")
    working = reading.dtype_of(precision) if precision else values.dtype(scale)
    scale, zero = (along(_spread(x, v, axis, block_size), axis, x.ndim) for v in (scale, zero))
    steps = x.to(working).div(scale.to(working)).float().round()
    steps = steps if zero is None else steps.add(zero.float())
    return steps.clamp(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)).to(dtype)


@define("MatMulInteger")
def integer_matmul(a: Value, b: Value, a_zero: Value = None, b_zero: Value = None) -> Any:
    left, right = of(a, None, a_zero, -2, "int32"), of(b, None, b_zero, -1, "int32")
    return product(lambda x, w: call("matmul", x, w), left, right)


@define("QLinearMatMul")
def quantised_matmul(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Any:
    sums = integer_matmul(a, b, a_zero, b_zero)
    factor = along(a_scale, -2, sums.ndim).float().mul(along(b_scale, -1, sums.ndim).float())
    return quantise(sums.float().mul(factor), tensor(scale).float(), zero, axis=-2)
