"""float32 math functions as arithmetic, so that they vectorise. The rest call the C library.

Each polynomial is a minimax fit of the function named beside it, lowest degree first.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from opkiln.dsl.ir import logic
from opkiln.dsl.ir.expr import Expr, node
from opkiln.dsl.ir.values import apply, cast, const, is_nan, reinterpret, select
from opkiln.schedules.rewrites.arithmetic import bits_of

# (exp(r) - 1 - r) / r**2, for |r| <= log(2) / 2
_EXP = (0.49999994, 0.166665196, 0.0416683927, 0.00836878084, 0.00138144672)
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
# erf(x) / x - 1, in x**2, for x <= 1
_ERF_NEAR = (
    0.128379166,
    -0.37612626,
    0.112835854,
    -0.0268538129,
    0.00518832775,
    -0.000801019371,
    7.85386073e-05,
)
# log(erfc(x)), in x - 1, for 1 <= x <= 4
_ERF_FAR = (
    -1.84960556,
    -2.6389668,
    -0.843119621,
    -0.0414946899,
    0.00987925567,
    -0.001816476,
    0.000182737422,
)
# (sin(r) / r - 1) / r**2, in r**2, for |r| <= pi / 2
_SIN = (-0.166666672, 0.00833333097, -0.000198408656, 2.75252546e-06, -2.38865869e-08)

# The binary digits of 1 / (2 pi), in pieces so short that float64 holds a float32 times each.
_TURNS = [
    (0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10 >> 176 - end & 2**29 - 1) / 2**end
    for end in range(29, 176, 29)
]
_LN2 = math.log(2)
_LN2_HIGH = 355 / 512  # so short that its product with an exponent is exact
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in the low bits
_SQRT_HALF_BITS = int(np.float32(0.5**0.5).view(np.int32))


def _fma(a: Expr, b: Expr | float, c: Expr | float) -> Expr:
    return apply("fma", a, b, c)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = _fma(total, x, coefficient)
    return total


def _clamp(x: Expr, low: float, high: float) -> Expr:
    """NaN passes through."""
    return apply("lesser", high, apply("greater", low, x))


def _small_expm1(r: Expr) -> Expr:
    return _fma(r * r, _polynomial(r, _EXP), r)


def _scaled_exp(r: Expr, biased: Expr) -> Expr:
    """exp(r) * 2**n, where the low bits of `biased` are n + 254.

    Scaling in two steps gives subnormal results and overflow by itself.
    """
    half = apply("shift_right", biased, 1)
    first, second = (
        reinterpret(apply("shift_left", k, 23), "float32") for k in (half, biased - half)
    )
    return _fma(_small_expm1(r), first, first) * second


def _reduced(x: Expr, bias: int) -> tuple[Expr, Expr]:
    """A small r, and bits that end in n + bias, such that x = r + n * log(2)."""
    rounded = _fma(x, 1 / _LN2, _ROUNDER + bias)
    n = rounded - (_ROUNDER + bias)
    return _fma(n, _LN2_HIGH - _LN2, _fma(n, -_LN2_HIGH, x)), bits_of(rounded)


def _exp(x: Expr) -> Expr:
    return _scaled_exp(*_reduced(_clamp(x, -104, 89), 254))


def _moderate_exp(x: Expr) -> Expr:
    """Where the result is known to be a normal number."""
    r, biased = _reduced(x, 127)
    scale = reinterpret(apply("shift_left", biased, 23), "float32")
    return _fma(_small_expm1(r), scale, scale)


def _exp2(z: Expr) -> Expr:
    """Of a float32 or float64, as a float32."""
    z = _clamp(z, -151, 129)
    n = apply("round", z)
    whole = node("convert", "int32", (apply("greater", n, -151),))
    return _scaled_exp(cast(z - n, "float32") * _LN2, whole + 254)


def _split(x: Expr) -> tuple[Expr, Expr]:
    """m and e such that x = m * 2**e, with m within a factor of the square root of 2 from 1."""
    is_subnormal = apply("lt", x, 2.0**-126)
    shifted = bits_of(select(is_subnormal, x * 2.0**23, x)) - _SQRT_HALF_BITS
    mantissa = reinterpret(apply("bitand", shifted, 2**23 - 1) + _SQRT_HALF_BITS, "float32")
    exponent = cast(apply("shift_right", shifted, 23), "float32")
    return mantissa, exponent - select(is_subnormal, const(23, "float32"), 0)


def _at_log_edges(x: Expr, ordinary: Expr) -> Expr:
    at_or_below_zero = select(apply("eq", x, 0), const(-math.inf, x.dtype), math.nan)
    return select(
        apply("lt", 0, x), select(apply("lt", x, math.inf), ordinary, x), at_or_below_zero
    )


def _log_of_mantissa(mantissa: Expr) -> Expr:
    f = mantissa - 1
    return _fma(f * f, _fma(f, _polynomial(f, _LOG), -0.5), f)


def _log(x: Expr) -> Expr:
    mantissa, exponent = _split(x)
    low = _fma(exponent, _LN2 - _LN2_HIGH, _log_of_mantissa(mantissa))
    return _at_log_edges(x, _fma(exponent, _LN2_HIGH, low))


def _log2(x: Expr) -> Expr:
    mantissa, exponent = _split(x)
    return _at_log_edges(x, _fma(_log_of_mantissa(mantissa), 1 / _LN2, exponent))


def _log1p(x: Expr) -> Expr:
    u = x + 1
    lost = (x - (u - 1)) / u  # what rounding u cost
    return select(apply("eq", u, 1), x, _log(u) + select(is_nan(lost), 0, lost))


def _tanh(x: Expr) -> Expr:
    size, square = apply("fabs", x), x * x
    near = _fma(size * square, _polynomial(square, _TANH), size)
    far = 1 - 2 / (_moderate_exp(apply("lesser", 20, size + size)) + 1)
    return apply("copysign", select(apply("le", 0.625, size), far, near), x)


def _erf(x: Expr) -> Expr:
    size = apply("lesser", 4, apply("fabs", x))
    near = _fma(size, _polynomial(size * size, _ERF_NEAR), size)
    far = 1 - _moderate_exp(_polynomial(size - 1, _ERF_FAR))
    return apply("copysign", select(apply("le", 1, size), far, near), x)


def _power(x: Expr, y: Expr) -> Expr:
    """The logarithm is taken in float64, as `y` magnifies its error."""
    size = apply("fabs", x)
    mantissa, exponent = (cast(part, "float64") for part in _split(size))
    s = (mantissa - 1) / (mantissa + 1)
    series = _polynomial(s * s, [2 / _LN2 / odd for odd in range(1, 13, 2)])
    logarithm = _at_log_edges(cast(size, "float64"), _fma(s, series, exponent))
    is_one = logic.any_of(
        [apply("eq", y, 0), logic.all_of([apply("eq", size, 1), logic.negate(is_nan(y))])]
    )
    result = select(is_one, 1, _exp2(logarithm * cast(y, "float64")))
    is_whole = apply("eq", apply("floor", y), y)
    is_odd = logic.all_of([is_whole, logic.negate(apply("eq", apply("floor", y * 0.5), y * 0.5))])
    has_no_root = logic.all_of(
        [apply("lt", x, 0), apply("lt", -math.inf, x), logic.negate(is_whole)]
    )
    signed = select(is_odd, apply("copysign", result, x), result)
    return select(apply("eq", x, 1), 1, select(has_no_root, math.nan, signed))


def _sine(x: Expr, lead: float) -> Expr:
    """Of `x` plus `lead` turns. Whole turns drop out exactly, however large `x` is."""
    products = [cast(x, "float64") * piece for piece in _TURNS]
    first, *others = (product - apply("round", product) for product in products)
    turns = sum(others, first)
    halves = apply("round", _fma(turns, 2, 2 * lead))
    r = cast((turns + _fma(halves, -0.5, lead)) * (2 * math.pi), "float32")
    size = _fma(r * (r * r), _polynomial(r * r, _SIN), r)
    half = cast(halves, "float32") * 0.5
    return select(apply("eq", apply("floor", half), half), size, -size)


_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "exp": _exp,
    "exp2": _exp2,
    "log": _log,
    "log2": _log2,
    "log10": lambda x: _log(x) * (1 / math.log(10)),
    "log1p": _log1p,
    "sin": lambda x: select(apply("eq", x, 0), x, _sine(x, 0)),
    "cos": lambda x: _sine(x, 0.25),
    "tanh": _tanh,
    "erf": _erf,
    "pow": _power,
}


def expand(e: Expr) -> Expr | None:
    return _FUNCTIONS[e.op](*e.args) if e.op in _FUNCTIONS and e.dtype == "float32" else None
