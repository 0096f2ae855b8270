"""The circular functions and their inverses.

Each table holds p for the function f(x) = x + x**3 * p(x**2). They are minimax fits, or series.
"""

import math
from fractions import Fraction

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir.expr import Expr
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.values import cast, const, reinterpret, select
from opkiln.schedules.cpu.emit.vector_math.polynomials import (
    clamp,
    fma,
    odd_polynomial,
    polynomial,
    rounder,
)
from opkiln.schedules.lowering.arithmetic import bits_of

MODERATE = 2.0**16  # the largest angle that the `moderate_` functions take

# fmt: off
_SIN = {  # up to pi / 2, where it gives exactly 1
    "float32": (-0.166666672, 0.00833333097, -0.000198408656, 2.75252546e-06, -2.3747363e-08),
    "float64": tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(1, 11)),
}
_TAN = {  # up to 0.8
    "float32": (0.33333105, 0.1334016, 0.05329796, 0.024835858, 0.002468171, 0.009771241),
    "float64": (
        0.3333333333333232, 0.13333333333476055, 0.053968253897889513, 0.021869490285547258,
        0.00886320981422214, 0.003592371859583634, 0.0014542642934430592, 0.0005971047426878965,
        0.00021646816218738935, 0.00014850223026612015, -4.299790649147469e-05,
        0.00010448048772309961, -5.286430463614738e-05, 2.2755023906913065e-05,
    ),
}
_ASIN = {  # up to 0.5
    "float32": (0.16666752, 0.0749531, 0.04546902, 0.024185503, 0.042157013),
    "float64": (
        0.16666666666665408, 0.0750000000033707, 0.04464285682830869, 0.03038195913713921,
        0.022371758055984268, 0.017359704581360002, 0.013885237949195503, 0.012169192061659824,
        0.006528070322689189, 0.01952798434554676, -0.01622378842308574, 0.031911939806389684,
    ),
}
_ATAN = {  # up to 1
    "float32": (
        -0.33333153, 0.19993767, -0.14211005, 0.106657974, -0.075517625, 0.043206457, -0.01636458,
        0.0029198523,
    ),
    "float64": (
        -0.33333333333333065, 0.1999999999995106, -0.14285714282556158, 0.11111111006554808,
        -0.0909090699572562, 0.07692279763517865, -0.06666403493581394, 0.058805247111540886,
        -0.052535056194327766, 0.04722280721799018, -0.04219075392838646, 0.036639889688442735,
        -0.029900772723680066, 0.021981186608945415, -0.013897207299573352, 0.007194191310336399,
        -0.0028837563541598927, 0.0008309201761121811, -0.00015207554650647985,
        1.3216682439591903e-05,
    ),
}
# fmt: on
# The binary digits of 1 / (2 pi), in pieces so short that float64 holds a float32 times each.
_TURNS = [
    (0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10 >> 176 - end & 2**29 - 1) / 2**end
    for end in range(29, 176, 29)
]
_RIGHT_ANGLE = Fraction("3.14159265358979323846264338327950288419716939937511") / 2


def _right_angle_in(count: int) -> list[float]:
    """Return pi / 2 in pieces. All but the last have exact products with a number of 16 bits."""
    heads = [Fraction(round(_RIGHT_ANGLE * 2 ** (36 * n)), 2 ** (36 * n)) for n in range(1, count)]
    ends = [Fraction(0), *heads, _RIGHT_ANGLE]
    return [float(ends[n + 1] - ends[n]) for n in range(count)]


def _less_right_angles(x: Expr, count: Expr) -> Expr:
    rest = cast(x, "float64")
    for piece in _right_angle_in(2 if x.dtype == "float32" else 3):
        rest = fma(cast(count, "float64"), -piece, rest)
    return cast(rest, x.dtype)


def _small_sine(r: Expr) -> Expr:
    return clamp(odd_polynomial(r, _SIN[r.dtype]), -1, 1)


def _keeping_zero(x: Expr, odd: Expr) -> Expr:
    return select(Op.EQ(x, 0), x, odd)


def _sine(x: Expr, lead: float) -> Expr:
    """Return the sine of a float32 plus `lead` turns. Whole turns drop out exactly, for any `x`."""
    products = [cast(x, "float64") * piece for piece in _TURNS]
    first, *others = (product - Op.ROUND(product) for product in products)
    turns = sum(others, first)
    halves = Op.ROUND(fma(turns, 2, 2 * lead))
    size = _small_sine(cast((turns + fma(halves, -0.5, lead)) * (2 * math.pi), "float32"))
    half = cast(halves, "float32") * 0.5
    return select(Op.EQ(Op.FLOOR(half), half), size, -size)


def huge_sin(x: Expr) -> Expr:
    return _sine(x, 0)


def huge_cos(x: Expr) -> Expr:
    return _sine(x, 0.25)


def _moderate_sine(x: Expr, lead: int) -> Expr:
    """Return the sine of `x` plus `lead` right angles."""
    halves = fma(x, 1 / math.pi, lead / 2) + rounder(x.dtype)
    size = _small_sine(_less_right_angles(x, fma(halves - rounder(x.dtype), 2, -lead)))
    sign = Op.SHIFT_LEFT(bits_of(halves), 8 * itemsize(x.dtype) - 1)
    return reinterpret(Op.BITXOR(bits_of(size), sign), x.dtype)


def moderate_sin(x: Expr) -> Expr:
    return _keeping_zero(x, _moderate_sine(x, 0))


def moderate_cos(x: Expr) -> Expr:
    return _moderate_sine(x, 1)


def moderate_tan(x: Expr) -> Expr:
    quarters = fma(x, 2 / math.pi, rounder(x.dtype))
    slope = odd_polynomial(_less_right_angles(x, quarters - rounder(x.dtype)), _TAN[x.dtype])
    is_even = Op.EQ(Op.BITAND(bits_of(quarters), 1), 0)
    return _keeping_zero(x, select(is_even, slope, -1 / slope))


def _near_asin(x: Expr) -> tuple[Expr, Expr]:
    """Return whether |x| is over a half, and then acos(|x|) / 2, or else asin(|x|)."""
    size = Op.FABS(x)
    is_far = Op.LT(0.5, size)
    square = select(is_far, fma(size, -0.5, 0.5), x * x)
    root = select(is_far, Op.SQRT(square), size)
    return is_far, fma(root * square, polynomial(square, _ASIN[x.dtype]), root)


def asin(x: Expr) -> Expr:
    is_far, angle = _near_asin(x)
    return Op.COPYSIGN(select(is_far, fma(angle, -2, math.pi / 2), angle), x)


def acos(x: Expr) -> Expr:
    is_far, angle = _near_asin(x)
    far = select(Op.LT(x, 0), fma(angle, -2, math.pi), angle + angle)
    return select(is_far, far, math.pi / 2 - Op.COPYSIGN(angle, x))


def _first_quadrant(y: Expr, x: Expr, otherwise: Expr | float) -> Expr:
    """Return the angle of a point whose coordinates are not negative.

    `otherwise` stands for their ratio where both are 0, or both infinite.
    """
    is_steep = Op.LT(x, y)
    ratio = select(Op.EQ(x, y), otherwise, select(is_steep, x, y) / select(is_steep, y, x))
    angle = odd_polynomial(ratio, _ATAN[y.dtype])
    return select(is_steep, math.pi / 2 - angle, angle)


def atan(x: Expr) -> Expr:
    return Op.COPYSIGN(_first_quadrant(Op.FABS(x), const(1, x.dtype), 1), x)


def atan2(y: Expr, x: Expr) -> Expr:
    angle = _first_quadrant(Op.FABS(y), Op.FABS(x), select(Op.EQ(y, 0), const(0, y.dtype), 1))
    return Op.COPYSIGN(select(Op.LT(bits_of(x), 0), math.pi - angle, angle), y)
