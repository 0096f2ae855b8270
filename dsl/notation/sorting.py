"""The largest or smallest elements in order. Each is found by one pass, after the one before it.

That suits routers and detection heads, which take a few of many, and sorts of short rows.
"""

from typing import Any

from tvm import te, tirx

from opkiln.dsl import marks
from opkiln.dsl.dtypes import FLOATS, itemsize
from opkiln.dsl.notation import sizes
from opkiln.dsl.notation.operands import literal
from opkiln.dsl.notation.reductions import Extremes
from opkiln.dsl.notation.stages import cast, choose, dtype_of, lifted, stage
from opkiln.dsl.notation.table import define
from opkiln.dsl.operators.selection import is_nan
from opkiln.dsl.operators.sizes import Size, shape_of, show, wide
from opkiln.dsl.te.writer import scan_from_nothing

_MOST_PASSES = 4096


@define("topk")
def topk(x: Any, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True) -> Extremes:
    """Return the `k` extremes in order. NaN is largest, and equal ones keep their order."""
    if not x.ndim:
        values, indices = topk(x.reshape(1), k, dim, largest)
        return Extremes(values.reshape(()), indices.reshape(()))
    axis = sizes.axis_of(dim, x.ndim)
    length = shape_of(x)[axis]
    sizes.require(k >= 0, f"k is {show(k)}; it must not be negative")
    sizes.require(k <= length, f"k is {show(k)}, and axis {axis} has {show(length)} elements")
    sizes.require(
        k <= _MOST_PASSES,
        f"it puts {show(k)} elements in order, with a pass for each; the limit is {_MOST_PASSES}",
    )
    sizes.require(
        length < 2**31, f"axis {axis} has {show(length)} elements; the limit is 2**31 - 1"
    )
    indices = _positions(_keys(x.movedim(axis, -1), largest), k).movedim(0, axis)
    return Extremes(x.gather(axis, indices), indices)


@define("sort")
def sort(x: Any, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Any:
    return topk(x, _length(x, dim), dim, descending)


@define("argsort")
def argsort(x: Any, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Any:
    return sort(x, dim, descending).indices


define("msort")(lambda x: sort(x, 0).values)


@define("kthvalue")
def kthvalue(x: Any, k: Size, dim: int = -1, keepdim: bool = False) -> Extremes:
    sizes.require(k >= 1, f"k is {show(k)}; it counts from 1")
    lowest = topk(x, k, dim, largest=False)
    lasts = [each.narrow(dim, k - 1, 1) if x.ndim else each for each in lowest]
    return Extremes(*(each if keepdim else each.squeeze(dim) for each in lasts))


def _length(x: te.Tensor, dim: int) -> Size:
    return shape_of(x)[sizes.axis_of(dim, x.ndim)] if x.ndim else 1


def _keys(x: Any, largest: bool) -> te.Tensor:
    """Return integers that are largest for the elements that come first."""
    dtype = dtype_of(x)
    whole, real = ("int64", "float64") if dtype == "float64" else ("int32", "float32")

    def of_float(v: Any) -> Any:
        bits = tirx.reinterpret(whole, literal(v, real))
        magnitude = bits & te.max_value(whole)
        return choose(is_nan(v), te.max_value(whole), choose(bits < 0, -magnitude, magnitude))

    if dtype in FLOATS:
        keys = lifted("key", of_float, [marks.stop_gradient(x)])
    else:
        keys = cast(x, whole) if itemsize(dtype) < 4 else x
    return keys if largest else ~keys


def _positions(keys: te.Tensor, count: Size) -> Any:
    """Return where the `count` largest keys of each row lie, with their rank as the first axis."""
    *rows, length = shape_of(keys)
    shape = [wide(size) for size in (count, *rows)]
    states = [te.placeholder(shape, dtype, "topk") for dtype in (keys.dtype, "int32")]

    def candidate(t: Any, *i: Any) -> tuple[Any, ...]:
        """Return an axis along a row, its key and place, and whether no earlier pass took it."""
        j = te.reduce_axis((0, length), "j")
        key, place = keys(*i, j.var), j.var.astype("int32")
        bound = tirx.Select(t >= 1, states[0](t - 1, *i), te.max_value(keys.dtype))
        after = tirx.Select(t >= 1, states[1](t - 1, *i), -1)
        return j, key, place, tirx.Or(key < bound, tirx.And(key.equal(bound), place > after))

    def largest(*at: Any) -> Any:
        j, key, _, is_left = candidate(*at)
        return te.max(key, axis=j, where=is_left)

    # Two plain reductions are several times faster than one of pairs.
    def first(*at: Any) -> Any:
        j, key, place, is_left = candidate(*at)
        return te.min(place, axis=j, where=tirx.And(is_left, key.equal(best(*at))))

    best = stage("topk", shape, largest)
    places = scan_from_nothing("topk", [best, stage("topk", shape, first)], states).output(1)
    return cast(places, "int64")
