"""Scatters that fold their elements by a reduction that is named."""

from typing import Any

from tvm import te

from opkiln.dsl import marks
from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.errors import ArgumentError
from opkiln.dsl.notation import views
from opkiln.dsl.notation.indexing import folded, require_source
from opkiln.dsl.notation.operands import literal
from opkiln.dsl.notation.reductions import PRODUCT
from opkiln.dsl.notation.sizes import axis_of, replaced, require_shape
from opkiln.dsl.notation.stages import cast, dtype_of
from opkiln.dsl.notation.table import define
from opkiln.dsl.operators.sizes import shape_of
from opkiln.dsl.te.trace import call_declaring

# The reducer of the elements, and the function that joins their result to the tensor's own value.
_REDUCTIONS = {
    "sum": (te.sum, "add"),
    "mean": (te.sum, "add"),
    "prod": (PRODUCT, "mul"),
    "amax": (te.max, "maximum"),
    "amin": (te.min, "minimum"),
}


@define("scatter_reduce")
def scatter_reduce(
    x: Any, dim: int, index: Any, src: Any, reduce: str, *, include_self: bool = True
) -> Any:
    if reduce not in _REDUCTIONS:
        raise ArgumentError(f"reduce is {reduce!r}; use one of {', '.join(_REDUCTIONS)}")
    dtype = dtype_of(x)
    if x.ndim == 0 or dtype == "bool":
        own, values = (t.int() if dtype == "bool" else t for t in (x, src))
        own, places, values = (views.at_least(t, 1) for t in (own, index, values))
        result = scatter_reduce(own, dim, places, values, reduce, include_self=include_self)
        return cast(result, dtype).view_as(x)
    require_source(src, index)
    src = cast(src, dtype)[tuple(map(slice, shape_of(index)))]
    reducer, joining = _REDUCTIONS[reduce]
    counts = folded(te.sum, x, dim, index, lambda *_: literal(1, "int64"))
    others = folded(reducer, x, dim, index, src)
    keeps_own = x.new_ones((), dtype="bool") if include_self else counts.eq(0)
    result = getattr(x, joining)(others).where(keeps_own, others)
    if reduce == "mean":
        rounding = None if dtype in FLOATS else "floor"
        return cast(result.div(counts + keeps_own.long(), rounding_mode=rounding), dtype)
    if reduce in ("sum", "prod") or dtype not in FLOATS:
        return result
    x = x.op.output(x.value_index)  # another object, which no in-place method will change

    def shares(head: Any) -> list[Any]:
        """Ties share the gradient equally."""
        own_wins, wins = x.eq(result) & keeps_own, src.eq(result.gather(dim, index))
        share = head / own_wins.int().scatter_add(dim, index, wins.int())
        return [share.where(own_wins, 0), share.gather(dim, index).where(wins, 0)]

    (y,) = marks.with_gradient([x, src], [result], lambda heads: call_declaring(shares, heads, {}))
    return y


@define("index_reduce")
def index_reduce(
    x: Any, dim: int, index: Any, source: Any, reduce: str, *, include_self: bool = True
) -> Any:
    rows, source, axis = views.at_least(x, 1), views.at_least(source, 1), axis_of(dim, x.ndim)
    (count,) = shape_of(index := views.at_least(index, 1))
    require_shape("source", shape_of(source), replaced(shape_of(rows), axis, count))
    places = index[(..., *[None] * (rows.ndim - axis - 1))].expand_as(source)
    return scatter_reduce(rows, axis, places, source, reduce, include_self=include_self).view_as(x)
