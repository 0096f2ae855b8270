"""Reductions along axes, running sums, the top few, and softmax."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.notation import call, sizes
from opkiln.dsl.notation.sizes import axes_of, axis_of, listed
from opkiln.dsl.operators.sizes import is_known, shape_of
from opkiln.tools.models.onnx import values
from opkiln.tools.models.onnx.table import Fixed, Tensor, define


def _extreme(key: str, sign: int) -> Callable[..., Any]:
    def reduce(x: Any, axes: Any, keep: bool) -> Any:
        if not any(is_known(shape_of(x)[axis], 0) for axis in axes):
            return call(key, x, axes, keep)
        dtype = values.dtype(x)
        worst: Any = sign < 0 if dtype == "bool" else -sign * math.inf
        if dtype not in (*FLOATS, "bool"):
            worst = np.iinfo(dtype).min if sign > 0 else np.iinfo(dtype).max
        return call("torch.full_like", x.sum(axes, keep), worst, dtype=dtype)

    return reduce


def _real(x: Any) -> Any:
    return x if values.dtype(x) in FLOATS else x.double()


_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "Sum": lambda x, *how: x.sum(*how),
    "Mean": lambda x, *how: _real(x).mean(*how),
    "Prod": lambda x, *how: x.prod(*how),
    "Max": _extreme("amax", 1),
    "Min": _extreme("amin", -1),
    "L1": lambda x, *how: x.abs().sum(*how),
    "L2": lambda x, *how: _real(x).square().sum(*how).sqrt(),
    "SumSquare": lambda x, *how: x.square().sum(*how),
    "LogSum": lambda x, *how: _real(x).sum(*how).log(),
    "LogSumExp": lambda x, *how: _real(x).logsumexp(*how),
}


def _reduction(name: str, reduce: Callable[..., Any]) -> None:
    @define(f"Reduce{name}")
    def form(
        x: Tensor, axes: Fixed = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Any:
        if axes in (None, ()) and noop_with_empty_axes:
            return reduce(x.unsqueeze(0), (0,), False).to(values.dtype(x))
        chosen = range(x.ndim) if axes in (None, ()) else axes_of(axes, x.ndim)
        return reduce(x, tuple(chosen), bool(keepdims)).to(values.dtype(x))


def _position(name: str) -> None:
    @define(name)
    def form(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
        if not select_last_index:
            return call(name.lower(), x, axis, bool(keepdims))
        from_end = call(name.lower(), x.flip(axis), axis, bool(keepdims))
        return call("torch.rsub", from_end, shape_of(x)[axis] - 1)


@define("TopK")
def top(x: Tensor, k: Fixed, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    return list(call("topk", x, listed(k)[0], axis, bool(largest)))


def _running(name: str, start: int) -> None:
    @define(name)
    def form(x: Tensor, axis: Fixed, *, exclusive: int = 0, reverse: int = 0) -> Any:
        own = axis_of(listed(axis)[0], x.ndim)
        y = x.flip(own) if reverse else x
        if exclusive:
            y = call("F.pad", y, [0, 0] * (x.ndim - 1 - own) + [1, -1], value=start)
        y = call(name.lower(), y, own).to(values.dtype(x))
        return y.flip(own) if reverse else y


def _along_an_axis(name: str, function: Callable[[Any, int], Any]) -> None:
    @define(name)
    def form(x: Tensor, *, axis: int | None = None, opset: int) -> Any:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        first = axis_of(1 if axis is None else axis, x.ndim)  # and all the axes after it
        return function(x.flatten(first), -1).reshape(shape_of(x))


def _log_softmax(x: Any, axis: int) -> Any:
    """Leave the largest term, 1, out of the sum, so that a result near 0 keeps its digits."""
    shifted = x.sub(x.amax(axis, True))
    is_below = shifted.ne(0)
    rest = shifted.exp().where(is_below, 0).sum(axis, True)
    ties = is_below.logical_not().sum(axis, True, dtype="int32").sub(1)
    return shifted.sub(rest.add(ties).log1p())


def _hardmax(x: Any, axis: int) -> Any:
    hot = call("F.one_hot", x.argmax(axis), sizes.simplest(shape_of(x)[axis]))
    return hot.movedim(-1, axis).to(values.dtype(x))


for _name, _reduce in _REDUCTIONS.items():
    _reduction(_name, _reduce)
_position("ArgMax")
_position("ArgMin")
_running("CumSum", 0)
_running("CumProd", 1)
_along_an_axis("Softmax", lambda x, axis: x.softmax(axis))
_along_an_axis("LogSoftmax", _log_softmax)
_along_an_axis("Hardmax", _hardmax)
