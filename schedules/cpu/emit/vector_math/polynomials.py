"""The arithmetic that all the functions are made of."""

from collections.abc import Sequence

from opkiln.dsl.ir.expr import Expr
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.values import const

# The bits of the fraction, and the bias of the exponent.
FORMATS = {"float32": (23, 127), "float64": (52, 1023)}


def fma(a: Expr, b: Expr | float, c: Expr | float) -> Expr:
    return Op.MULADD(a, b, c)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Return the polynomial whose lowest degree comes first."""
    total = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def odd_polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Return x + x**3 * p(x**2)."""
    return fma(x * (x * x), polynomial(x * x, coefficients), x)


def clamp(x: Expr, low: float, high: float) -> Expr:
    """Clamp `x`, letting NaN pass through."""
    return Op.LESSER(high, Op.GREATER(low, x))


def rounder(dtype: str) -> float:
    """Return the number whose addition rounds to a whole one, which is then in the low bits."""
    return 1.5 * 2 ** FORMATS[dtype][0]
