"""Reductions over any axes. `axis=None` reduces them all, and `axis=()` none."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import te, tirx

from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.operators import arguments
from opkiln.dsl.operators.arguments import NUMERIC, Axes
from opkiln.dsl.operators.selection import selector
from opkiln.dsl.operators.sizes import (
    Requirements,
    Shape,
    as_float,
    row_major,
    shape_of,
    show,
    wide,
)


def sum(x: te.Tensor, axis: Axes = None, keepdims: bool = False) -> te.Tensor:
    """Return the sum over `axis`, in the dtype of `x`."""
    arguments.dtype_of("x", x, NUMERIC)
    return reduce(te.sum, x, arguments.axes(axis, x.ndim), keepdims, "sum")


def mean(x: te.Tensor, axis: Axes = None, keepdims: bool = False) -> te.Tensor:
    """Return the mean over `axis`; NaN where there is nothing to average."""
    dtype = arguments.dtype_of("x", x, FLOATS)
    axes = arguments.axes(axis, x.ndim)
    total = reduce(te.sum, x, axes, keepdims, "sum")
    count = as_float(math.prod(shape_of(x)[i] for i in axes), dtype)
    return te.compute(total.shape, lambda *i: total(*i) / count, name="mean")


def max(x: te.Tensor, axis: Axes = None, keepdims: bool = False) -> te.Tensor:
    """Return the maximum over `axis`. NaN wins."""
    axes, requirements = _occupied_axes(x, axis)
    return requirements.guard(reduce(te.max, x, axes, keepdims, "max"))


def min(x: te.Tensor, axis: Axes = None, keepdims: bool = False) -> te.Tensor:
    """Return the minimum over `axis`. NaN wins."""
    axes, requirements = _occupied_axes(x, axis)
    return requirements.guard(reduce(te.min, x, axes, keepdims, "min"))


def argmax(x: te.Tensor, axis: Axes = None, keepdims: bool = False) -> te.Tensor:
    """Return the int64 index of the first maximum, in row-major order over the reduced axes."""
    return _index_of(selector(largest=True), x, axis, keepdims, "argmax")


def argmin(x: te.Tensor, axis: Axes = None, keepdims: bool = False) -> te.Tensor:
    """Return the int64 index of the first minimum, in row-major order over the reduced axes."""
    return _index_of(selector(largest=False), x, axis, keepdims, "argmin")


def reduce(
    reducer: Callable[..., Any], x: te.Tensor, axes: Sequence[int], keepdims: bool, name: str
) -> Any:
    """Apply `reducer` to `x` over `axes`, which are in ascending order."""
    keepdims = arguments.flag("keepdims", keepdims)
    shape = shape_of(x)
    if not axes:
        return te.compute(shape, lambda *i: x(*i), name=name)
    out_axes = [i for i in range(x.ndim) if keepdims or i not in axes]

    def body(*out: tirx.Expr) -> Any:
        reduced = {i: te.reduce_axis((0, shape[i]), f"k{i}") for i in axes}
        index = dict(zip(out_axes, out, strict=True)) | {i: k.var for i, k in reduced.items()}
        return reducer(x(*(index[i] for i in range(x.ndim))), axis=list(reduced.values()))

    return te.compute([1 if i in axes else shape[i] for i in out_axes], body, name=name)


def without(index: Shape, axes: Sequence[int]) -> Shape:
    """Return an index into a tensor, less the axes that were reduced."""
    return tuple(value for i, value in enumerate(index) if i not in axes)


def _index_of(
    select: Callable[..., Any], x: te.Tensor, axis: Axes, keepdims: bool, name: str
) -> te.Tensor:
    axes, requirements = _occupied_axes(x, axis)
    if not axes:
        return te.compute(x.shape, lambda *i: wide(0), name=name)
    extents = [shape_of(x)[i] for i in axes]

    def with_index(value: tirx.Expr, axis: list[tirx.IterVar]) -> Any:
        return select((value, wide(row_major([k.var for k in axis], extents))), axis=axis)

    return requirements.guard(reduce(with_index, x, axes, keepdims, name)[1])


def _occupied_axes(x: te.Tensor, axis: Axes) -> tuple[tuple[int, ...], Requirements]:
    """Return the axes of a reduction, with the requirement that none is empty."""
    arguments.dtype_of("x", x, NUMERIC)
    axes, shape, requirements = arguments.axes(axis, x.ndim), shape_of(x), Requirements()
    for i in axes:
        requirements.add(
            shape[i] >= 1,
            f"x has shape {show(shape)}; axis {i} is reduced to its extreme and must not be empty",
        )
    return axes, requirements
