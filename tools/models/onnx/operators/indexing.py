"""Gathers and scatters. An index counts from the end if it is negative."""

from typing import Any

import numpy as np
from tvm import te

from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.notation import call, sizes
from opkiln.dsl.notation.indexing import folded
from opkiln.dsl.notation.reductions import PRODUCT
from opkiln.dsl.notation.sizes import axis_of, listed
from opkiln.dsl.notation.table import refuse
from opkiln.dsl.operators.sizes import Size, shape_of
from opkiln.tools.models.onnx import values
from opkiln.tools.models.onnx.table import Fixed, Tensor, Value, define

_REDUCERS = {
    "add": (te.sum, "add"),
    "mul": (PRODUCT, "mul"),
    "max": (te.max, "maximum"),
    "min": (te.min, "minimum"),
}


def _from_front(indices: Any, size: Size) -> Any:
    return indices.long().where(indices.ge(0), indices.long().add(size))


@define("Gather")
def gather(x: Tensor, indices: Value, *, axis: int = 0) -> Any:
    before = [slice(None)] * axis_of(axis, x.ndim)
    if isinstance(indices, np.ndarray | values.Sizes) and values.is_single(indices):
        position = values.fixed(indices)
        while isinstance(position, tuple):
            (position,) = position
        key = (*before, *[None] * len(values.shape(indices)), position)
        return call("Tensor.__getitem__", x, key)
    return call("Tensor.__getitem__", x, (*before, values.tensor(indices)))


@define("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Any:
    return x.gather(axis, _from_front(indices, shape_of(x)[axis]))


@define("GatherND")
def gather_tuples(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Any:
    rank, batch = indices.ndim - 1, shape_of(x)[:batch_dims]
    sizes.require_shape("the batch of the indices", shape_of(indices)[:batch_dims], batch)
    own = [call("torch.arange", n).reshape(-1, *[1] * (rank - 1 - a)) for a, n in enumerate(batch)]
    return call("Tensor.__getitem__", x, (*own, *indices.unbind(-1)))


@define("ScatterElements Scatter")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Any:
    indices = _from_front(indices, shape_of(x)[axis])
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    if reduction == "mean":
        counts = x.new_ones(shape_of(x)).scatter_add(
            axis, indices, call("torch.ones_like", updates)
        )
        rounding = None if values.dtype(x) in FLOATS else "floor"
        return x.scatter_add(axis, indices, updates).div(counts, rounding_mode=rounding)
    if reduction not in _REDUCERS:
        refuse(f"the reduction {reduction!r}", f"use none, mean, {', '.join(_REDUCERS)}")
    sizes.require_shape("updates", shape_of(updates), shape_of(indices))
    reducer, combine = _REDUCERS[reduction]
    return call(combine, x, folded(reducer, x, axis, indices, updates))


@define("ScatterND")
def scatter_tuples(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Any:
    numbered = call("torch.arange", sizes.count(shape_of(x))).reshape(shape_of(x))
    places = call("Tensor.__getitem__", numbered, indices.unbind(-1)).expand(shape_of(updates))
    flat = scatter_elements(x.flatten(), places.flatten(), updates.flatten(), reduction=reduction)
    return flat.reshape(shape_of(x))


@define("OneHot")
def one_hot(indices: Tensor, depth: Fixed, pair: Tensor, *, axis: int = -1) -> Any:
    (count,) = listed(depth)
    count = int(count) if isinstance(count, float) else count
    is_on = _from_front(indices.long(), count).unsqueeze(-1).eq(call("torch.arange", count))
    return call("torch.where", is_on, pair.select(0, 1), pair.select(0, 0)).movedim(-1, axis)
