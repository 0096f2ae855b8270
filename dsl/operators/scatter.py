"""Scatter, declared as the gather that it equals."""

from collections.abc import Sequence

from tvm import te, tirx

from opkiln.dsl import marks
from opkiln.dsl.dtypes import INTEGERS
from opkiln.dsl.errors import ArgumentError
from opkiln.dsl.operators import arguments
from opkiln.dsl.operators.arguments import NUMERIC
from opkiln.dsl.operators.sizes import Requirements, equal, shape_of, show

_REDUCERS = {"sum": te.sum, "max": te.max, "min": te.min}


def scatter(
    values: te.Tensor, indices: te.Tensor, shape: Sequence[int], reduce: str = "sum"
) -> te.Tensor:
    """Compute `out[indices[i], ...] += values[i, ...]`, or the max or min, in `shape`.

    A row that no index names holds the reducer's identity. An index out of range raises.
    """
    arguments.dtype_of("values", values, NUMERIC)
    arguments.dtype_of("indices", indices, INTEGERS)
    reducer = _REDUCERS[arguments.choice("reduce", reduce, list(_REDUCERS))]
    out_shape, requirements = arguments.shape("shape", shape), Requirements()
    if not out_shape:
        raise ArgumentError(f"shape is {shape!r}; it must have rank 1 or more")
    if indices.ndim == 0:
        raise ArgumentError("indices has shape (); it must have rank 1 or more")
    requirements.add_shape(
        "values",
        values,
        (*shape_of(indices), *out_shape[1:]),
        f"the shape of indices and then the trailing axes of shape {show(out_shape)}",
    )

    def gather(*out: tirx.Expr) -> tirx.Expr:
        axes = [te.reduce_axis((0, size), f"k{i}") for i, size in enumerate(shape_of(indices))]
        source = [axis.var for axis in axes]
        return reducer(values(*source, *out[1:]), axis=axes, where=equal(indices(*source), out[0]))

    return requirements.guard(
        te.compute(out_shape, gather, name="scatter", attrs={marks.SCATTER: 0})
    )
