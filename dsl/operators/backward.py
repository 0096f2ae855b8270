"""Gradients under AKG's names and signatures. Each is derived from its forward declaration."""

from collections.abc import Sequence

from tvm import te, tirx

from opkiln.dsl.autodiff import differentiate
from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.operators import arguments
from opkiln.dsl.operators.arguments import Axes, Ints
from opkiln.dsl.operators.pooling import Pool, max_pool
from opkiln.dsl.operators.reductions import mean
from opkiln.dsl.operators.selection import is_nan
from opkiln.dsl.operators.sizes import Requirements, is_known, shape_of
from opkiln.dsl.operators.windows import Padding, from_sides


def maxpool_grad(
    x: te.Tensor,
    y: te.Tensor,
    dy: te.Tensor,
    kernel: Ints,
    stride: Ints,
    pad: Padding,
    behaviour: int = 0,
) -> te.Tensor:
    """Return the gradient of `y = max_pool2d(x)` in NC1HWC0. `pad` may be AKG's four sides.

    With `behaviour=0` the first maximum of a window takes `dy`; with 1, every maximum takes it.
    """
    arguments.common_dtype(FLOATS, x=x, y=y, dy=dy)
    padding = from_sides(pad)
    pool = Pool.over(x, 2, kernel, stride, padding, 1, False, "NC1HWC0")
    pool.requirements.add_shape("y", y, pool.shape, "the shape of the pooled x")
    pool.requirements.add_shape("dy", dy, pool.shape, "the shape of the pooled x")

    def sum_of_maxima(*out: tirx.Expr) -> tirx.Expr:
        taps, cell, real = pool.window(out)
        value, peak = x(*cell), y(*out)
        is_peak = tirx.any(value.equal(peak), is_nan(value))
        zero = tirx.const(0, str(x.dtype))
        return te.sum(tirx.Select(is_peak, value, zero), axis=taps, where=real)

    if arguments.choice("behaviour", behaviour, (0, 1)) == 0:
        forward = max_pool(2, x, kernel, stride, padding, layout="NC1HWC0")
    else:
        forward = te.compute(pool.shape, sum_of_maxima, name="sum_of_maxima")
    head = te.compute(forward.shape, lambda *i: dy(*i), name="dy")
    return pool.requirements.guard(differentiate(forward, [x], head)[0])


def mean_ad(head: te.Tensor, input_shape: Sequence[int], axis: Axes, keepdims: bool) -> te.Tensor:
    """Return the gradient of `mean(x, axis, keepdims)` for an `x` of `input_shape`."""
    dtype = arguments.dtype_of("head", head, FLOATS)
    x = te.placeholder(arguments.shape("input_shape", input_shape), dtype, "x")
    y, requirements = mean(x, axis, keepdims), Requirements()
    # AKG has no 0-d tensors, and gives the mean of everything the shape (1,).
    if y.ndim == 0 and head.ndim == 1 and is_known(shape_of(head)[0], 1):
        dy = te.compute((), lambda: head(0), name="head")
    else:
        requirements.add_shape("head", head, shape_of(y), "the shape of the mean")
        dy = te.compute(y.shape, lambda *i: head(*i), name="head")
    return requirements.guard(differentiate(y, [x], dy)[0])
