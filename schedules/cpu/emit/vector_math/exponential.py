"""Exponentials, logarithms, and the functions that are made of one or both.

Each polynomial stands for the function named beside it, lowest degree first. Those for float32 are
minimax fits, and those for float64 are series.
"""

import math
from decimal import Decimal

from opkiln.dsl.ir import logic
from opkiln.dsl.ir.expr import Expr, node
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.values import cast, const, is_nan, reinterpret, select
from opkiln.schedules.cpu.emit.vector_math.polynomials import (
    FORMATS,
    clamp,
    fma,
    polynomial,
    rounder,
)
from opkiln.schedules.lowering.arithmetic import bits_of

# (exp(r) - 1 - r) / r**2, for |r| <= log(2) / 2
_EXP = {
    "float32": (0.49999994, 0.166665196, 0.0416683927, 0.00836878084, 0.00138144672),
    "float64": tuple(1 / math.factorial(n) for n in range(2, 14)),
}
# (2 atanh(s) / s - 2) / s**2, in s**2, for |s| <= 0.18
_ATANH = tuple(2 / odd for odd in range(3, 23, 2))
# (log(1 + f) - f + f**2 / 2) / f**3, for -0.30 <= f <= 0.42
_LOG = (
    0.333333313,
    -0.250008196,
    0.200012267,
    -0.166233569,
    0.142017588,
    -0.131601825,
    0.12761575,
    -0.0763449296,
)
# log(erfc(x)) / x + 1, for 0 <= x <= 4
_ERFC = (
    -0.128379166,
    -0.636619568,
    -0.102776304,
    0.0191478226,
    0.000169503095,
    -0.00167567271,
    0.000637359335,
    -0.000118859425,
    9.38764697e-06,
)
_LN2 = math.log(2)
_LN2_HIGH = 355 / 512  # so short that its product with an exponent is exact
_LN2_LOW = float(Decimal(2).ln() - Decimal(_LN2_HIGH))
_LG2_HIGH = 1233 / 4096  # likewise, for base 10
_LG2_LOW = float(Decimal(2).log10() - Decimal(_LG2_HIGH))


def _small_expm1(r: Expr) -> Expr:
    return fma(r * r, polynomial(r, _EXP[r.dtype]), r)


def _power_of_two(biased: Expr, dtype: str) -> Expr:
    """Return the power of two whose biased exponent is in the low bits of `biased`."""
    return reinterpret(Op.SHIFT_LEFT(biased, FORMATS[dtype][0]), dtype)


def _scaled_exp(r: Expr, biased: Expr) -> Expr:
    """Return exp(r) * 2**n, where the low bits of `biased` are n plus twice the bias.

    Scaling in two steps gives subnormal results and overflow by itself.
    """
    half = Op.SHIFT_RIGHT(biased, 1)
    first, second = (_power_of_two(k, r.dtype) for k in (half, biased - half))
    return fma(_small_expm1(r), first, first) * second


def _nearest_power(x: Expr, bias: int) -> tuple[Expr, Expr]:
    """Return the whole n that is nearest to x / log(2), and bits that end in n + `bias`."""
    offset = rounder(x.dtype) + bias
    rounded = fma(x, 1 / _LN2, offset)
    return rounded - offset, bits_of(rounded)


def _reduced(x: Expr, bias: int) -> tuple[Expr, Expr]:
    """Reduce `x` to r + n * log(2). Return r, and bits that end in n + `bias`."""
    n, biased = _nearest_power(x, bias)
    return fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x)), biased


def exp(x: Expr, shift: int = 0) -> Expr:
    """Return exp(x) * 2**`shift`, for a `shift` of 0 or -1."""
    return _scaled_exp(*_reduced(_within_range(x, shift), 2 * FORMATS[x.dtype][1] + shift))


def unscaled_exp(x: Expr) -> tuple[Expr, Expr]:
    """Return a number, and the whole power of two by which it falls short of exp(x)."""
    within, bias = _within_range(x, 0), 2 * FORMATS[x.dtype][1]
    return _small_expm1(_reduced(within, bias)[0]) + 1, _nearest_power(within, bias)[0]


def _within_range(x: Expr, shift: int) -> Expr:
    fraction, bias = FORMATS[x.dtype]
    return clamp(x, -(bias + fraction + 1) * _LN2, (bias + 2 - shift) * _LN2)


def moderate_exp(x: Expr, plus: float, shift: int = 0) -> Expr:
    """Return exp(x) * 2**`shift` + `plus`, where that product is known to be a normal number."""
    r, biased = _reduced(x, FORMATS[x.dtype][1] + shift)
    scale = _power_of_two(biased, x.dtype)
    return fma(_small_expm1(r), scale, scale + plus)


def exp2(z: Expr, dtype: str | None = None) -> Expr:
    """Return 2**z, as `dtype` if that is given."""
    dtype = dtype or z.dtype
    fraction, bias = FORMATS[dtype]
    least = -(bias + fraction + 1)
    z = clamp(z, least, bias + 2)
    n = Op.ROUND(z)
    biased = node(Op.CONVERT, "int32", (Op.GREATER(n, least),)) + 2 * bias
    rest = cast(z - n, dtype) * _LN2
    return _scaled_exp(rest, cast(biased, bits_of(rest).dtype))


def _split(x: Expr) -> tuple[Expr, Expr]:
    """Return m and e such that x = m * 2**e, with m between sqrt(1/2) and sqrt(2)."""
    fraction, bias = FORMATS[x.dtype]
    root = (bias - 1 << fraction) + round((2**0.5 - 1) * 2**fraction)  # the bits of sqrt(1 / 2)
    is_subnormal = Op.LT(x, 2.0 ** (1 - bias))
    shifted = bits_of(select(is_subnormal, x * 2.0**fraction, x)) - root
    mantissa = reinterpret(Op.BITAND(shifted, 2**fraction - 1) + root, x.dtype)
    exponent = cast(cast(Op.SHIFT_RIGHT(shifted, fraction), "int32"), x.dtype)
    return mantissa, exponent - select(is_subnormal, const(fraction, x.dtype), 0)


def _at_log_edges(x: Expr, ordinary: Expr) -> Expr:
    at_or_below_zero = select(Op.EQ(x, 0), const(-math.inf, x.dtype), math.nan)
    return select(Op.LT(0, x), select(Op.LT(x, math.inf), ordinary, x), at_or_below_zero)


def _log_of_mantissa(mantissa: Expr) -> Expr:
    f = mantissa - 1
    if f.dtype == "float64":
        s = f / (f + 2)
        return fma(s, fma(s * s, polynomial(s * s, _ATANH), -f), f)
    return fma(f * f, fma(f, polynomial(f, _LOG), -0.5), f)


def log(x: Expr) -> Expr:
    mantissa, exponent = _split(x)
    low = fma(exponent, _LN2_LOW, _log_of_mantissa(mantissa))
    return _at_log_edges(x, fma(exponent, _LN2_HIGH, low))


def log2(x: Expr) -> Expr:
    mantissa, exponent = _split(x)
    return _at_log_edges(x, fma(_log_of_mantissa(mantissa), 1 / _LN2, exponent))


def log10(x: Expr) -> Expr:
    """Return log10(x). The exponent's part is exact, so a power of ten gives a whole number."""
    mantissa, exponent = _split(x)
    low = fma(_log_of_mantissa(mantissa), math.log10(math.e), exponent * _LG2_LOW)
    return _at_log_edges(x, fma(exponent, _LG2_HIGH, low))


def log1p(x: Expr) -> Expr:
    u = x + 1
    lost = (x - (u - 1)) / u  # what rounding u cost
    return select(Op.EQ(u, 1), x, log(u) + select(is_nan(lost), 0, lost))


def sigmoid(x: Expr) -> Expr:
    """Return 1 / (1 + exp(-x)), with both sides scaled down so that exp(-x) cannot overflow."""
    one = 2.0**-32
    return one / moderate_exp(clamp(-x, -20, 105), plus=one, shift=-32)


def erf(x: Expr) -> Expr:
    """Return erf(x) as -expm1(log(erfc(x))), which keeps its digits near 0 too."""
    size = Op.LESSER(4, Op.FABS(x))
    logarithm = fma(polynomial(size, _ERFC), size, -size)
    n, biased = _nearest_power(logarithm, 127)
    # Where one product with log(2) is too rough, erfc(x) is too small for that to show.
    r, scale = fma(n, -_LN2, logarithm), _power_of_two(biased, x.dtype)
    return Op.COPYSIGN(fma(_small_expm1(r), scale, scale - 1), x)


def power(x: Expr, y: Expr) -> Expr:
    """Return x**y. The logarithm is taken in float64, as `y` magnifies its error."""
    size = Op.FABS(x)
    mantissa, exponent = (cast(part, "float64") for part in _split(size))
    s = (mantissa - 1) / (mantissa + 1)
    series = polynomial(s * s, [2 / _LN2 / odd for odd in range(1, 13, 2)])
    logarithm = _at_log_edges(cast(size, "float64"), fma(s, series, exponent))
    is_one = logic.any_of([Op.EQ(y, 0), logic.all_of([Op.EQ(size, 1), logic.negate(is_nan(y))])])
    result = select(is_one, 1, exp2(logarithm * cast(y, "float64"), "float32"))
    is_whole = Op.EQ(Op.FLOOR(y), y)
    is_odd = logic.all_of([is_whole, logic.negate(Op.EQ(Op.FLOOR(y * 0.5), y * 0.5))])
    has_no_root = logic.all_of([Op.LT(x, 0), Op.LT(-math.inf, x), logic.negate(is_whole)])
    signed = select(is_odd, Op.COPYSIGN(result, x), result)
    return select(Op.EQ(x, 1), 1, select(has_no_root, math.nan, signed))
