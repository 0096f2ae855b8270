"""Math functions as arithmetic, so that they vectorise. The rest call the C library."""

import math
from collections.abc import Callable
from typing import NamedTuple

from opkiln.dsl.ir import logic
from opkiln.dsl.ir.expr import Expr
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.values import select
from opkiln.schedules.cpu.emit.vector_math import circular, exponential, hyperbolic
from opkiln.schedules.cpu.emit.vector_math.polynomials import FORMATS, fma


class Shortcut(NamedTuple):
    """A form of a function that holds for all but rare arguments."""

    value: Expr
    fails: Expr


_IN_BOTH: dict[Op, Callable[..., Expr]] = {
    Op.EXP: exponential.exp,
    Op.EXP2: exponential.exp2,
    Op.LOG: exponential.log,
    Op.LOG2: exponential.log2,
    Op.LOG10: exponential.log10,
    Op.LOG1P: exponential.log1p,
    Op.ASIN: circular.asin,
    Op.ACOS: circular.acos,
    Op.ATAN: circular.atan,
    Op.ATAN2: circular.atan2,
    Op.SINH: hyperbolic.sinh,
    Op.COSH: hyperbolic.cosh,
    Op.TANH: hyperbolic.tanh,
    Op.ASINH: hyperbolic.asinh,
    Op.ACOSH: hyperbolic.acosh,
    Op.ATANH: hyperbolic.atanh,
}
_FUNCTIONS: dict[str, dict[Op, Callable[..., Expr]]] = {
    "float32": {
        **_IN_BOTH,
        Op.SIN: circular.huge_sin,
        Op.COS: circular.huge_cos,
        Op.SIGMOID: exponential.sigmoid,
        Op.ERF: exponential.erf,
        Op.POW: exponential.power,
    },
    "float64": _IN_BOTH,
}
_OF_MODERATE_ANGLES = {
    Op.SIN: circular.moderate_sin,
    Op.COS: circular.moderate_cos,
    Op.TAN: circular.moderate_tan,
}


def expand(e: Expr) -> Expr | None:
    """Return `e` as arithmetic, for the arguments that its shortcut, if any, leaves."""
    if e.op is Op.ACCUMULATE and e.args[1].op is Op.EXP:  # which ends in a product, to be fused
        return Op.ACCUMULATE(e.args[0], exponential.exp(e.args[1].args[0]))
    function = _FUNCTIONS.get(e.dtype, {}).get(e.op)
    return function(*e.args) if function else None


def shortcut(e: Expr) -> Shortcut | None:
    if e.op in _OF_MODERATE_ANGLES:
        is_huge = Op.LT(circular.MODERATE, Op.FABS(*e.args))
        return Shortcut(_OF_MODERATE_ANGLES[e.op](*e.args), is_huge)
    if e.op is Op.FMOD:
        return _fmod(*e.args)
    return _hypot(*e.args) if e.op is Op.HYPOT else None


def _fmod(x: Expr, y: Expr) -> Shortcut:
    """Return the exact remainder. A rounded quotient may be one too large, but never too small."""
    size, divisor = Op.FABS(x), Op.FABS(y)
    quotient = Op.TRUNC(size / divisor)
    rest = Op.FMA(-quotient, divisor, size)
    holds = logic.all_of([Op.LT(quotient, 2.0 ** FORMATS[x.dtype][0]), Op.LT(divisor, math.inf)])
    rest = select(Op.LT(rest, 0), rest + divisor, rest)
    return Shortcut(Op.COPYSIGN(rest, x), logic.negate(holds))


def _hypot(x: Expr, y: Expr) -> Shortcut:
    """Return the plain root, which holds unless the squares overflow or lose digits."""
    square, (fraction, bias) = fma(x, x, y * y), FORMATS[x.dtype]
    is_zero = logic.all_of([Op.EQ(x, 0), Op.EQ(y, 0)])
    has_digits = logic.any_of([Op.LT(2.0 ** (fraction - bias), square), is_zero])
    holds = logic.all_of([has_digits, Op.LT(square, math.inf)])
    return Shortcut(Op.SQRT(square), logic.negate(holds))
