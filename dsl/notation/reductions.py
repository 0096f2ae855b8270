"""Sums, extremes, variances and norms. As in PyTorch, `dim=None` and `dim=()` reduce every axis."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tvm import te, tirx

from opkiln.dsl import marks
from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.errors import ArgumentError
from opkiln.dsl.notation import sizes
from opkiln.dsl.notation.operands import dtype_name, literal
from opkiln.dsl.notation.stages import (
    cast,
    choose,
    dtype_of,
    floating_dtype,
    pointwise,
    require_floating,
)
from opkiln.dsl.notation.table import define, refuse
from opkiln.dsl.operators.reductions import reduce, without
from opkiln.dsl.operators.selection import selector
from opkiln.dsl.operators.sizes import Size, is_known, larger, row_major, shape_of, show, wide
from opkiln.dsl.te.trace import call_declaring

PRODUCT = te.comm_reducer(lambda a, b: a * b, lambda dtype: tirx.const(1, dtype), name="prod")


class Extremes(NamedTuple):
    values: te.Tensor
    indices: te.Tensor


class Bounds(NamedTuple):
    min: te.Tensor
    max: te.Tensor


def reduced_axes(x: te.Tensor, dim: Any) -> list[int]:
    return list(range(x.ndim)) if dim in (None, ()) else sorted(sizes.axes_of(dim, x.ndim))


def shifted_total(x: te.Tensor, axes: Sequence[int], *, finite: bool = False) -> tuple[Any, ...]:
    """Return the maximum over `axes`, exp(x - maximum) and its sum, all with the axes kept.

    If `finite`, 0 stands in for an infinite maximum.
    """
    peak = marks.stop_gradient(reduce(te.max, x, axes, True, "peak"))
    if finite:
        peak = pointwise("peak", lambda p: choose(tirx.abs(p) < math.inf, p, 0), peak)
    powers = pointwise("exp", lambda v, p: tirx.exp(v - p), x, peak)
    return peak, powers, reduce(te.sum, powers, axes, True, "total")


def _count(x: te.Tensor, axes: Sequence[int]) -> Size:
    return sizes.count([shape_of(x)[axis] for axis in axes])


def _accumulated(x: te.Tensor, dtype: Any) -> te.Tensor:
    """Return `x` in the dtype of its sum."""
    return cast(x, dtype_name(dtype) if dtype else None if dtype_of(x) in FLOATS else "int64")


def _occupied(x: te.Tensor, dim: Any) -> list[int]:
    axes, shape = reduced_axes(x, dim), shape_of(x)
    for axis in axes:
        sizes.require(shape[axis] >= 1, f"axis {axis} of shape {show(shape)} must not be empty")
    return axes


def _dropped(kept: Any, axes: Sequence[int], keepdim: bool) -> te.Tensor:
    return kept if keepdim else kept.reshape(without(shape_of(kept), axes))


@define("sum")
def total(x: te.Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return reduce(te.sum, _accumulated(x, dtype), reduced_axes(x, dim), keepdim, "sum")


@define("Tensor.sum_to_size")
def sum_to_size(x: Any, *given: Any, size: Any = None) -> Any:
    shape = sizes.spread(given, size)
    sizes.require(len(shape) <= x.ndim, f"the shape {show(shape)} must broadcast to the input's")
    padded, own = (*[1] * (x.ndim - len(shape)), *shape), shape_of(x)
    axes = [a for a in range(x.ndim) if not sizes.is_same(padded[a], own[a])]
    axes = [a for a in axes if is_known(padded[a], 1)]
    summed = total(x, tuple(axes), True) if axes else x
    sizes.require_shape("the sum", shape_of(summed), padded)
    return summed.reshape(shape)


@define("prod")
def prod(x: te.Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return reduce(PRODUCT, _accumulated(x, dtype), reduced_axes(x, dim), keepdim, "prod")


@define("mean")
def mean(x: te.Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    x = cast(x, dtype and dtype_name(dtype))
    require_floating(x)
    return pointwise("mean", tirx.Div, total(x, dim, keepdim), _count(x, reduced_axes(x, dim)))


@define("nansum")
def nansum(x: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return total(x.masked_fill(x.isnan(), 0), dim, keepdim, dtype=dtype)


@define("nanmean")
def nanmean(x: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return nansum(x, dim, keepdim, dtype=dtype) / total(~x.isnan(), dim, keepdim)


@define("count_nonzero")
def count_nonzero(x: te.Tensor, dim: Any = None) -> Any:
    return total(cast(x, "bool"), dim)


def _truths(name: str, reducer: Callable[..., Any]) -> None:
    @define(name)
    def form(x: te.Tensor, dim: Any = None, keepdim: bool = False) -> Any:
        axes = [] if dim == () else reduced_axes(x, dim)
        found = reduce(reducer, cast(cast(x, "bool"), "int32"), axes, keepdim, name) > 0
        return cast(found, "uint8") if dtype_of(x) == "uint8" else found


_truths("any", te.max)
_truths("all", te.min)


def _extreme(x: Any, dim: Any, keepdim: bool, *, largest: bool) -> te.Tensor:
    """Return the maximum or the minimum. Ties share its gradient equally."""
    if dtype_of(x) == "bool":
        return cast(_extreme(cast(x, "int32"), dim, keepdim, largest=largest), "bool")
    axes = _occupied(x, dim)
    peak = reduce(te.max if largest else te.min, x, axes, keepdim, "amax" if largest else "amin")
    if dtype_of(x) not in FLOATS:
        return peak

    x = x.op.output(x.value_index)  # another object, which no in-place method will change

    def shares(head: Any) -> te.Tensor:
        kept = [1 if axis in axes else size for axis, size in enumerate(shape_of(x))]
        is_peak = (x == peak.reshape(kept)) | x.isnan()
        return (head.reshape(kept) / is_peak.sum(tuple(axes), True)).where(is_peak, 0)

    return marks.with_gradient([x], [peak], lambda heads: [call_declaring(shares, heads, {})])[0]


def _with_index(x: te.Tensor, dim: Any, keepdim: bool, *, largest: bool) -> Extremes:
    if dtype_of(x) == "bool":
        values, indices = _with_index(cast(x, "int32"), dim, keepdim, largest=largest)
        return Extremes(cast(values, "bool"), indices)
    if not (axes := _occupied(x, dim)):
        return Extremes(x, pointwise("index", lambda v: 0, x, dtype="int64"))
    extents = [shape_of(x)[axis] for axis in axes]

    def reducer(value: Any, axis: list[Any]) -> Any:
        position = wide(row_major([k.var for k in axis], extents))
        return selector(largest=largest)((value, position), axis=axis)

    return Extremes(*reduce(reducer, x, axes, keepdim, "max" if largest else "min"))


def _extremes(name: str, *, largest: bool) -> None:
    @define(f"a{name}")
    def values(x: te.Tensor, dim: Any = (), keepdim: bool = False) -> te.Tensor:
        return _extreme(x, dim, keepdim, largest=largest)

    @define(f"arg{name}")
    def indices(x: te.Tensor, dim: int | None = None, keepdim: bool = False) -> te.Tensor:
        return _with_index(x, dim, keepdim, largest=largest).indices

    @define(name)
    def either(x: Any, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
        if other is not None or not isinstance(dim, int | tuple | None):
            return (x.maximum if largest else x.minimum)(dim if other is None else other)
        if dim is None:
            return _extreme(x, None, keepdim, largest=largest)
        return _with_index(x, sizes.axis_of(dim, x.ndim), keepdim, largest=largest)


_extremes("max", largest=True)
_extremes("min", largest=False)


@define("aminmax")
def aminmax(x: te.Tensor, *, dim: int | None = None, keepdim: bool = False) -> Bounds:
    return Bounds(*(_extreme(x, dim, keepdim, largest=side) for side in (False, True)))


@define("logsumexp special.logsumexp")
def logsumexp(x: te.Tensor, dim: Any = None, keepdim: bool = False) -> te.Tensor:
    axes = reduced_axes(x, dim)
    peak, _, summed = shifted_total(cast(x, floating_dtype(x)), axes, finite=True)
    kept = pointwise("logsumexp", lambda p, t: p + tirx.log(t), peak, summed)
    return _dropped(kept, axes, keepdim)


def root(x: Any, degree: float = 2) -> Any:
    """Return a root whose gradient is 0 at 0, as that of a norm is."""

    def formula(v: Any) -> Any:
        taken = tirx.sqrt(v) if degree == 2 else tirx.power(v, literal(1 / degree, dtype_of(v)))
        return choose(v.equal(0), 0, taken) if degree > 0 else taken

    return pointwise("root", formula, x)


def _moments(name: str, finish: Callable[[Any, Any], Any]) -> None:
    @define(name)
    def form(
        x: Any,
        dim: Any = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Any:
        if isinstance(dim, bool):
            dim, unbiased = None, dim
        if correction is None:
            correction = int(unbiased is None or unbiased)
        axes, centre = reduced_axes(x, dim), mean(x, dim, True)
        freedom = larger(_count(x, axes) - correction, 0)
        variance = total((x - centre).square(), dim, keepdim) / freedom
        return finish(variance, _dropped(centre, axes, keepdim))


_moments("var", lambda variance, centre: variance)
_moments("std", lambda variance, centre: root(variance))
_moments("torch.var_mean", lambda variance, centre: (variance, centre))
_moments("torch.std_mean", lambda variance, centre: (root(variance), centre))


@define("linalg.vector_norm")
def vector_norm(
    x: Any, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    x = cast(x, dtype and dtype_name(dtype))
    own = require_floating(x)
    if not isinstance(ord, int | float):
        raise ArgumentError(f"the order is {ord!r}; it must be a number")
    if ord == 0:
        return total(x != 0, dim, keepdim, dtype=own)
    if math.isinf(ord):
        return _extreme(x.abs(), dim, keepdim, largest=ord > 0)
    if ord == 1:
        return total(x.abs(), dim, keepdim)
    powers = x.square() if ord == 2 else x.abs() ** ord
    if ord < 1:  # the slope at 0 is infinite, and PyTorch takes it as 0
        powers = powers.masked_fill(x == 0, 0 if ord > 0 else math.inf)
    return root(total(powers, dim, keepdim), ord)


@define("linalg.matrix_norm")
def matrix_norm(
    x: Any, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False, *, dtype: Any = None
) -> Any:
    rows, columns = axes = sizes.axes_of(dim, x.ndim)
    if ord == "fro":
        return vector_norm(x, 2, dim, keepdim, dtype=dtype)
    if ord not in (1, -1, math.inf, -math.inf):
        refuse(f"the matrix norm {ord!r}, which needs singular values,", "use 'fro', 1 or inf")
    summed, compared = (rows, columns) if abs(ord) == 1 else (columns, rows)
    sums = vector_norm(x, 1, summed, True, dtype=dtype)
    return _dropped(_extreme(sums, compared, True, largest=ord > 0), axes, keepdim)


@define("linalg.norm")
def linalg_norm(
    x: Any, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    if ord is not None and (x.ndim if dim is None else len(sizes.listed(dim))) == 2:
        return matrix_norm(x, ord, (0, 1) if dim is None else dim, keepdim, dtype=dtype)
    return vector_norm(x, 2 if ord is None else ord, dim, keepdim, dtype=dtype)


@define("norm")
def norm(x: Any, p: Any = "fro", dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if p == "nuc":
        refuse("the nuclear norm, which needs singular values,", "use 'fro' or a number")
    return vector_norm(x, 2 if p in ("fro", None) else p, dim, keepdim, dtype=dtype)


define("dist")(lambda x, other, p=2: vector_norm(x - other, p))
define("trace")(lambda x: total(x.diagonal()))
