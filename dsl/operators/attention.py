"""Attention, as the plain stages that anyone would write."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

from tvm import te, tirx

from opkiln.dsl import marks
from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.errors import ArgumentError, ArgumentTypeError
from opkiln.dsl.ir.values import working_dtype
from opkiln.dsl.operators import arguments
from opkiln.dsl.operators.matmul import matmul
from opkiln.dsl.operators.reductions import reduce
from opkiln.dsl.operators.sizes import (
    Requirements,
    as_float,
    equal,
    is_static,
    larger,
    shape_of,
    show,
)


def attention(
    q: te.Tensor,
    k: te.Tensor,
    v: te.Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    mask: Callable[..., Any] | None = None,
    score: Callable[..., Any] | None = None,
) -> te.Tensor:
    """Return softmax(scale * q @ k.T) @ v, for tensors of shape (batch, heads, length, width).

    `k` and `v` may have fewer heads, each shared by a run of query heads. `score(s, b, h, i, j)`
    changes a scaled score, and `mask(b, h, i, j)` is true for the keys `j` that query `i` sees.
    A query that sees none gives zeros.
    """
    dtype = arguments.common_dtype(FLOATS, q=q, k=k, v=v)
    wide, causal = working_dtype(dtype), arguments.flag("causal", causal)
    requirements = _requirements(q, k, v, scale, mask=mask, score=score)
    (batch, heads, length, width), keys = shape_of(q), shape_of(k)[2]
    q, k, v = (_with_heads(x, heads, wide) for x in (q, k, v))
    if scale is not None:
        factor = tirx.const(float(scale), wide)
    elif is_static(width):
        factor = tirx.const(max(width, 1) ** -0.5, wide)
    else:
        factor = te.rsqrt(as_float(larger(width, 1), wide))
    d, hidden = te.reduce_axis((0, width), "d"), tirx.const(-math.inf, wide)
    products = te.compute(
        (batch, heads, length, keys),
        lambda b, h, i, j: te.sum(q[b, h, i, d] * k[b, h, j, d], axis=d),
        name="products",
    )

    def scored(b: tirx.Expr, h: tirx.Expr, i: tirx.Expr, j: tirx.Expr) -> tirx.Expr:
        s = products(b, h, i, j) * factor
        if score is not None:
            s = _expression("score", score(s, b, h, i, j)).astype(wide)
        tests = [j <= i] if causal else []
        tests += [_condition(mask(b, h, i, j))] if mask is not None else []
        return te.if_then_else(te.all(*tests), s, hidden) if tests else s

    scores = te.compute(products.shape, scored, name="scores")
    y = weighted_mean(scores, v)
    return requirements.guard(te.compute(y.shape, lambda *i: y(*i).astype(dtype), name="attention"))


def weighted_mean(scores: te.Tensor, values: te.Tensor) -> te.Tensor:
    """Return `softmax(scores) @ values`, with zeros for a row whose scores are all -inf."""
    last, dtype = [scores.ndim - 1], str(scores.dtype)
    hidden, zero = tirx.const(-math.inf, dtype), tirx.const(0, dtype)
    peak = reduce(te.max, scores, last, False, "peak")
    shift = te.compute(
        peak.shape, lambda *i: te.if_then_else(peak(*i).equal(hidden), zero, peak(*i)), name="shift"
    )
    # The shift only keeps exp in range: the result does not depend on it.
    shift = marks.stop_gradient(shift)
    powers = te.compute(scores.shape, lambda *i: te.exp(scores(*i) - shift(*i[:-1])), name="powers")
    total, mixed = reduce(te.sum, powers, last, False, "total"), matmul(powers, values)

    def mean(*i: tirx.Expr) -> tirx.Expr:
        own = total(*i[:-1])
        return mixed(*i) / (own + own.equal(zero).astype(dtype))

    return te.compute(mixed.shape, mean, name="mean")


def _requirements(
    q: te.Tensor, k: te.Tensor, v: te.Tensor, scale: Any, **functions: Any
) -> Requirements:
    for name, x in {"q": q, "k": k, "v": v}.items():
        if x.ndim != 4:
            raise ArgumentError(
                f"{name} has shape {show(shape_of(x))}; it must be (batch, heads, length, width)"
            )
    if not (scale is None or (isinstance(scale, Real) and math.isfinite(scale))):
        raise ArgumentError(f"scale is {scale!r}; it must be a finite number, or None")
    for name, function in functions.items():
        if not (function is None or callable(function)):
            raise ArgumentTypeError(
                f"{name} is {function!r}; it must be a function of indices, or None. It may read "
                "tensors, as in mask=lambda b, h, i, j: keep[i, j]"
            )
    (batch, heads, _, width), (_, shared, keys, _) = shape_of(q), shape_of(k)
    requirements = Requirements()
    requirements.add_shape("k", k, (batch, shared, keys, width), "with the batch and width of q")
    requirements.add_shape("v", v, (batch, shared, keys, shape_of(v)[3]), "a value for each key")
    message = f"k has {show(shared)} heads; that must divide the {show(heads)} of q"
    requirements.add(shared >= 1, message)
    requirements.add(equal(heads % shared, 0), message)
    return requirements


def _with_heads(x: te.Tensor, heads: Any, dtype: str) -> te.Tensor:
    """Return `x` in `dtype`, with each head repeated to make `heads`."""
    batch, own, length, width = shape_of(x)
    is_same = (
        own == heads if is_static(own, heads) else own is heads or tirx.convert(own).same_as(heads)
    )
    if is_same and str(x.dtype) == dtype:
        return x
    return te.compute(
        (batch, heads, length, width),
        lambda b, h, i, d: x(b, h if is_same else h // (heads // own), i, d).astype(dtype),
        name=x.op.name,
    )


def _expression(name: str, value: Any) -> tirx.Expr:
    if isinstance(value, te.Tensor) or value is None:
        raise ArgumentTypeError(f"{name} returned {value!r}; it must return one te expression")
    return tirx.convert(value)


def _condition(value: Any) -> tirx.Expr:
    test = _expression("mask", value)
    if str(test.ty.dtype) != "bool":
        raise ArgumentTypeError(f"mask returned {test.ty.dtype}; it must return a condition")
    return test
