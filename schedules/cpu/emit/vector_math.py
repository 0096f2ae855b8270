"""Math functions as arithmetic, so that they vectorise. The rest call the C library.

Each polynomial stands for the function named beside it, lowest degree first. Those for float32 are
minimax fits, and those for float64 are series.
"""

import math
from collections.abc import Callable, Sequence
from decimal import Decimal

from opkiln.dsl.ir import logic
from opkiln.dsl.ir.expr import Expr, node
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.values import cast, const, is_nan, reinterpret, select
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
# (tanh(x) / x - 1) / x**2, in x**2, for x <= 0.625
_TANH = (-0.333332837, 0.133314908, -0.0537434965, 0.0206505861, -0.0057170447)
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
# (sin(r) / r - 1) / r**2, in r**2, for |r| <= pi / 2, where it gives a sine of exactly 1
_SIN = (-0.166666672, 0.00833333097, -0.000198408656, 2.75252546e-06, -2.3747363e-08)

# The binary digits of 1 / (2 pi), in pieces so short that float64 holds a float32 times each.
_TURNS = [
    (0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10 >> 176 - end & 2**29 - 1) / 2**end
    for end in range(29, 176, 29)
]
_MODERATE = 2.0**16
_PI_HIGH = round(math.pi * 2**32) / 2**32  # so short that its product with half-turns is exact
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)  # the sine is what float64's pi lacks
_LN2 = math.log(2)
_LN2_HIGH = 355 / 512  # so short that its product with an exponent is exact
_LN2_LOW = float(Decimal(2).ln() - Decimal(_LN2_HIGH))
_LG2_HIGH = 1233 / 4096  # likewise, for base 10
_LG2_LOW = float(Decimal(2).log10() - Decimal(_LG2_HIGH))
# The bits of the fraction, and the bias of the exponent.
_FORMATS = {"float32": (23, 127), "float64": (52, 1023)}


def _fma(a: Expr, b: Expr | float, c: Expr | float) -> Expr:
    return Op.MULADD(a, b, c)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = _fma(total, x, coefficient)
    return total


def _clamp(x: Expr, low: float, high: float) -> Expr:
    """Clamp `x`, letting NaN pass through."""
    return Op.LESSER(high, Op.GREATER(low, x))


def _small_expm1(r: Expr) -> Expr:
    return _fma(r * r, _polynomial(r, _EXP[r.dtype]), r)


def _power_of_two(biased: Expr, dtype: str) -> Expr:
    """Return the power of two whose biased exponent is in the low bits of `biased`."""
    return reinterpret(Op.SHIFT_LEFT(biased, _FORMATS[dtype][0]), dtype)


def _scaled_exp(r: Expr, biased: Expr) -> Expr:
    """Return exp(r) * 2**n, where the low bits of `biased` are n plus twice the bias.

    Scaling in two steps gives subnormal results and overflow by itself.
    """
    half = Op.SHIFT_RIGHT(biased, 1)
    first, second = (_power_of_two(k, r.dtype) for k in (half, biased - half))
    return _fma(_small_expm1(r), first, first) * second


def _nearest_power(x: Expr, bias: int) -> tuple[Expr, Expr]:
    """Return the whole n that is nearest to x / log(2), and bits that end in n + `bias`."""
    rounder = 1.5 * 2 ** _FORMATS[x.dtype][0] + bias  # adding it rounds to a whole number
    rounded = _fma(x, 1 / _LN2, rounder)
    return rounded - rounder, bits_of(rounded)


def _reduced(x: Expr, bias: int) -> tuple[Expr, Expr]:
    """Reduce `x` to r + n * log(2). Return r, and bits that end in n + `bias`."""
    n, biased = _nearest_power(x, bias)
    return _fma(n, -_LN2_LOW, _fma(n, -_LN2_HIGH, x)), biased


def _exp(x: Expr) -> Expr:
    fraction, bias = _FORMATS[x.dtype]
    within = _clamp(x, -(bias + fraction + 1) * _LN2, (bias + 2) * _LN2)
    return _scaled_exp(*_reduced(within, 2 * bias))


def _moderate_exp(x: Expr, plus: float, shift: int = 0) -> Expr:
    """Return exp(x) * 2**`shift` + `plus`, where that product is known to be a normal number."""
    r, biased = _reduced(x, _FORMATS[x.dtype][1] + shift)
    scale = _power_of_two(biased, x.dtype)
    return _fma(_small_expm1(r), scale, scale + plus)


def _exp2(z: Expr) -> Expr:
    """Return 2**z as a float32, for a float32 or float64 `z`."""
    z = _clamp(z, -151, 129)
    n = Op.ROUND(z)
    whole = node(Op.CONVERT, "int32", (Op.GREATER(n, -151),))
    return _scaled_exp(cast(z - n, "float32") * _LN2, whole + 254)


def _split(x: Expr) -> tuple[Expr, Expr]:
    """Return m and e such that x = m * 2**e, with m between sqrt(1/2) and sqrt(2)."""
    fraction, bias = _FORMATS[x.dtype]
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
        return _fma(s, _fma(s * s, _polynomial(s * s, _ATANH), -f), f)
    return _fma(f * f, _fma(f, _polynomial(f, _LOG), -0.5), f)


def _log(x: Expr) -> Expr:
    mantissa, exponent = _split(x)
    low = _fma(exponent, _LN2_LOW, _log_of_mantissa(mantissa))
    return _at_log_edges(x, _fma(exponent, _LN2_HIGH, low))


def _log2(x: Expr) -> Expr:
    mantissa, exponent = _split(x)
    return _at_log_edges(x, _fma(_log_of_mantissa(mantissa), 1 / _LN2, exponent))


def _log10(x: Expr) -> Expr:
    """Return log10(x). The exponent's part is exact, so a power of ten gives a whole number."""
    mantissa, exponent = _split(x)
    low = _fma(_log_of_mantissa(mantissa), math.log10(math.e), exponent * _LG2_LOW)
    return _at_log_edges(x, _fma(exponent, _LG2_HIGH, low))


def _log1p(x: Expr) -> Expr:
    u = x + 1
    lost = (x - (u - 1)) / u  # what rounding u cost
    return select(Op.EQ(u, 1), x, _log(u) + select(is_nan(lost), 0, lost))


def _tanh(x: Expr) -> Expr:
    size, square = Op.FABS(x), x * x
    if x.dtype == "float64":
        grown = _moderate_exp(Op.LESSER(40, size + size), plus=-1)
        return Op.COPYSIGN(grown / (grown + 2), x)
    near = _fma(size * square, _polynomial(square, _TANH), size)
    far = 1 - 2 / _moderate_exp(Op.LESSER(20, size + size), plus=1)
    return Op.COPYSIGN(select(Op.LE(0.625, size), far, near), x)


def _sigmoid(x: Expr) -> Expr:
    """Return 1 / (1 + exp(-x)), with both sides scaled down so that exp(-x) cannot overflow."""
    one = 2.0**-32
    return one / _moderate_exp(_clamp(-x, -20, 105), plus=one, shift=-32)


def _erf(x: Expr) -> Expr:
    """Return erf(x) as -expm1(log(erfc(x))), which keeps its digits near 0 too."""
    size = Op.LESSER(4, Op.FABS(x))
    logarithm = _fma(_polynomial(size, _ERFC), size, -size)
    n, biased = _nearest_power(logarithm, 127)
    # Where one product with log(2) is too rough, erfc(x) is too small for that to show.
    r, scale = _fma(n, -_LN2, logarithm), _power_of_two(biased, x.dtype)
    return Op.COPYSIGN(_fma(_small_expm1(r), scale, scale - 1), x)


def _power(x: Expr, y: Expr) -> Expr:
    """Return x**y. The logarithm is taken in float64, as `y` magnifies its error."""
    size = Op.FABS(x)
    mantissa, exponent = (cast(part, "float64") for part in _split(size))
    s = (mantissa - 1) / (mantissa + 1)
    series = _polynomial(s * s, [2 / _LN2 / odd for odd in range(1, 13, 2)])
    logarithm = _at_log_edges(cast(size, "float64"), _fma(s, series, exponent))
    is_one = logic.any_of([Op.EQ(y, 0), logic.all_of([Op.EQ(size, 1), logic.negate(is_nan(y))])])
    result = select(is_one, 1, _exp2(logarithm * cast(y, "float64")))
    is_whole = Op.EQ(Op.FLOOR(y), y)
    is_odd = logic.all_of([is_whole, logic.negate(Op.EQ(Op.FLOOR(y * 0.5), y * 0.5))])
    has_no_root = logic.all_of([Op.LT(x, 0), Op.LT(-math.inf, x), logic.negate(is_whole)])
    signed = select(is_odd, Op.COPYSIGN(result, x), result)
    return select(Op.EQ(x, 1), 1, select(has_no_root, math.nan, signed))


def _sine(x: Expr, lead: float) -> Expr:
    """Return the sine of `x` plus `lead` turns. Whole turns drop out exactly, for any `x`."""
    products = [cast(x, "float64") * piece for piece in _TURNS]
    first, *others = (product - Op.ROUND(product) for product in products)
    turns = sum(others, first)
    halves = Op.ROUND(_fma(turns, 2, 2 * lead))
    r = cast((turns + _fma(halves, -0.5, lead)) * (2 * math.pi), "float32")
    half = cast(halves, "float32") * 0.5
    return select(Op.EQ(Op.FLOOR(half), half), _small_sine(r), -_small_sine(r))


def _small_sine(r: Expr) -> Expr:
    return _clamp(_fma(r * (r * r), _polynomial(r * r, _SIN), r), -1, 1)


def _moderate_sine(x: Expr, lead: float) -> Expr:
    """Return `_sine(x, lead)` in a third of the operations, for an `x` up to `_MODERATE`."""
    rounder = 1.5 * 2**23  # adding it rounds to a whole number
    rounded = _fma(x, 1 / math.pi, 2 * lead) + rounder
    halves = cast(rounded - rounder - 2 * lead, "float64")
    r = _fma(halves, -_PI_LOW, _fma(halves, -_PI_HIGH, cast(x, "float64")))
    sign = Op.SHIFT_LEFT(reinterpret(rounded, "uint32"), 31)
    size = reinterpret(_small_sine(cast(r, "float32")), "uint32")
    return reinterpret(Op.BITXOR(size, sign), "float32")


_FUNCTIONS: dict[Op, Callable[..., Expr]] = {
    Op.EXP: _exp,
    Op.EXP2: _exp2,
    Op.LOG: _log,
    Op.LOG2: _log2,
    Op.LOG10: _log10,
    Op.LOG1P: _log1p,
    Op.SIN: lambda x: _sine(x, 0),
    Op.COS: lambda x: _sine(x, 0.25),
    Op.TANH: _tanh,
    Op.SIGMOID: _sigmoid,
    Op.ERF: _erf,
    Op.POW: _power,
}
_IN_FLOAT64 = (Op.EXP, Op.LOG, Op.LOG2, Op.LOG10, Op.LOG1P, Op.TANH)


def shortcut(e: Expr) -> tuple[Expr, Expr] | None:
    """Return a quicker form of `e`, and the condition under which it will not do."""
    if e.dtype != "float32" or e.op not in (Op.SIN, Op.COS):
        return None
    (x,) = e.args
    quick = (
        _moderate_sine(x, 0.25) if e.op is Op.COS else select(Op.EQ(x, 0), x, _moderate_sine(x, 0))
    )
    return quick, Op.LT(_MODERATE, Op.FABS(x))


def expand(e: Expr) -> Expr | None:
    if e.op is Op.ACCUMULATE and e.args[1].op is Op.EXP:  # which ends in a product, to be fused
        return Op.ACCUMULATE(e.args[0], _exp(*e.args[1].args))
    known = {"float32": _FUNCTIONS, "float64": _IN_FLOAT64}.get(e.dtype, ())
    return _FUNCTIONS[e.op](*e.args) if e.op in known else None
