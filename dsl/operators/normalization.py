"""Softmax and layer normalisation."""

import math
from numbers import Real

from tvm import te, tirx

from opkiln.dsl import marks
from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.errors import ArgumentError
from opkiln.dsl.operators import arguments
from opkiln.dsl.operators.arguments import Ints
from opkiln.dsl.operators.reductions import mean, reduce, without
from opkiln.dsl.operators.sizes import Requirements, shape_of, show


def softmax(x: te.Tensor, axis: Ints = -1) -> te.Tensor:
    """Return exp(x) over its sum along `axis`."""
    arguments.dtype_of("x", x, FLOATS)
    axes = arguments.axes(axis, x.ndim)
    # The shift only keeps exp in range: the result does not depend on it.
    peak = marks.stop_gradient(reduce(te.max, x, axes, False, "peak"))
    powers = te.compute(x.shape, lambda *i: te.exp(x(*i) - peak(*without(i, axes))), name="exp")
    total = reduce(te.sum, powers, axes, False, "total")
    # One division for each row, not for each element.
    return te.compute(
        x.shape, lambda *i: powers(*i) * (1 / total(*without(i, axes))), name="softmax"
    )


def layer_norm(x: te.Tensor, gamma: te.Tensor, beta: te.Tensor, eps: float = 1e-5) -> te.Tensor:
    """Return (x - mean) / sqrt(variance + eps) * gamma + beta, over the trailing axes of gamma."""
    dtype = arguments.common_dtype(FLOATS, x=x, gamma=gamma, beta=beta)
    if not (isinstance(eps, Real) and math.isfinite(eps) and eps >= 0):
        raise ArgumentError(f"eps is {eps!r}; it must be a finite number, at least 0")
    if not 1 <= gamma.ndim <= x.ndim:
        raise ArgumentError(
            f"gamma has shape {show(shape_of(gamma))}; it must be one or more trailing axes of x, "
            f"which has shape {show(shape_of(x))}"
        )
    lead, requirements = x.ndim - gamma.ndim, Requirements()
    requirements.add_shape("gamma", gamma, shape_of(x)[lead:], "the trailing axes of x")
    requirements.add_shape("beta", beta, shape_of(x)[lead:], "as gamma is")
    axes = range(lead, x.ndim)

    centre = mean(x, axes)
    centred = te.compute(x.shape, lambda *i: x(*i) - centre(*i[:lead]), name="centred")
    variance = mean(te.compute(x.shape, lambda *i: centred(*i) * centred(*i), name="squared"), axes)
    scale = te.compute(
        variance.shape,
        lambda *i: te.rsqrt(variance(*i) + tirx.const(float(eps), dtype)),
        name="scale",
    )

    def normalised(*i: tirx.Expr) -> tirx.Expr:
        return centred(*i) * scale(*i[:lead]) * gamma(*i[lead:]) + beta(*i[lead:])

    return requirements.guard(te.compute(x.shape, normalised, name="layer_norm"))
