"""The hyperbolic functions and their inverses."""

import math

from opkiln.dsl.ir.expr import Expr
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.values import const, select
from opkiln.schedules.cpu.emit.vector_math.exponential import exp, log1p, moderate_exp
from opkiln.schedules.cpu.emit.vector_math.polynomials import fma, odd_polynomial

# Each is p for the function f(x) = x + x**3 * p(x**2).
_TANH = (-0.333332837, 0.133314908, -0.0537434965, 0.0206505861, -0.0057170447)  # up to 0.625
_SINH = {  # up to 1
    dtype: tuple(1 / math.factorial(2 * n + 3) for n in range(terms))
    for dtype, terms in (("float32", 5), ("float64", 9))
}
_LARGE = 2.0**28  # beside whose square 1 is lost


def sinh(x: Expr) -> Expr:
    size = Op.FABS(x)
    half = exp(size, shift=-1)
    near = odd_polynomial(size, _SINH[x.dtype])
    return Op.COPYSIGN(select(Op.LT(size, 1), near, half - 0.25 / half), x)


def cosh(x: Expr) -> Expr:
    half = exp(Op.FABS(x), shift=-1)
    return half + 0.25 / half


def tanh(x: Expr) -> Expr:
    size = Op.FABS(x)
    if x.dtype == "float64":
        grown = moderate_exp(Op.LESSER(40, size + size), plus=-1)
        return Op.COPYSIGN(grown / (grown + 2), x)
    far = 1 - 2 / moderate_exp(Op.LESSER(20, size + size), plus=1)
    return Op.COPYSIGN(select(Op.LE(0.625, size), far, odd_polynomial(size, _TANH)), x)


def _log_of_sum(size: Expr, less_one: Expr) -> Expr:
    """Return log(`size` + a root near it), given that sum less 1, which may have overflowed."""
    is_large = Op.LT(_LARGE, size)
    doubling = select(is_large, const(math.log(2), size.dtype), 0)
    return log1p(select(is_large, size - 1, less_one)) + doubling


def asinh(x: Expr) -> Expr:
    size = Op.FABS(x)
    return Op.COPYSIGN(_log_of_sum(size, size + x * x / (1 + Op.SQRT(fma(x, x, 1)))), x)


def acosh(x: Expr) -> Expr:
    over = x - 1
    return select(
        Op.LT(x, 1), math.nan, _log_of_sum(x, over + Op.SQRT(fma(over, over, over + over)))
    )


def atanh(x: Expr) -> Expr:
    size = Op.FABS(x)
    return Op.COPYSIGN(log1p((size + size) / (1 - size)) * 0.5, x)
