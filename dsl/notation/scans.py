"""Running sums, products and extremes."""

from typing import Any

from tvm import te

from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.notation.operands import dtype_name
from opkiln.dsl.notation.reductions import Extremes
from opkiln.dsl.notation.stages import cast, dtype_of, require_floating
from opkiln.dsl.notation.table import define
from opkiln.dsl.operators import scans


@define("cumsum")
def cumsum(x: te.Tensor, dim: int, *, dtype: Any = None) -> te.Tensor:
    return scans.cumsum(_accumulated(x, dtype), dim)


@define("cumprod")
def cumprod(x: te.Tensor, dim: int, *, dtype: Any = None) -> te.Tensor:
    return scans.cumprod(_accumulated(x, dtype), dim)


@define("logcumsumexp")
def logcumsumexp(x: te.Tensor, dim: int) -> te.Tensor:
    require_floating(x)
    return scans.logcumsumexp(x, dim)


@define("cummax")
def cummax(x: te.Tensor, dim: int) -> Extremes:
    return _extremes(x, dim, largest=True)


@define("cummin")
def cummin(x: te.Tensor, dim: int) -> Extremes:
    return _extremes(x, dim, largest=False)


def _accumulated(x: te.Tensor, dtype: Any) -> te.Tensor:
    return cast(x, dtype_name(dtype) if dtype else None if dtype_of(x) in FLOATS else "int64")


def _extremes(x: te.Tensor, dim: int, *, largest: bool) -> Extremes:
    numbers = cast(x, "int32") if dtype_of(x) == "bool" else x
    values, indices = scans.running_extreme(numbers, dim, largest=largest)
    return Extremes(cast(values, dtype_of(x)), indices)
