"""The derivative of every floating-point operation. One that is not listed is refused."""

import math
from collections.abc import Callable
from functools import partial

from opkiln.dsl.errors import UnsupportedError
from opkiln.dsl.ir import logic
from opkiln.dsl.ir.expr import TRUE, Expr
from opkiln.dsl.ir.values import apply, cast, const, select

# What an operand receives: nothing, a value, or a value where a condition holds and exactly 0
# elsewhere.
Share = None | Expr | tuple[Expr, Expr]

exp, log, sqrt, rsqrt, power, sin, cos, sinh, cosh, trunc, less, equal = (
    partial(apply, name)
    for name in [
        "exp",
        "log",
        "sqrt",
        "rsqrt",
        "pow",
        "sin",
        "cos",
        "sinh",
        "cosh",
        "trunc",
        "lt",
        "eq",
    ]
)


def _sign(x: Expr) -> Expr:
    return select(less(0, x), 1, select(less(x, 0), -1, x))


def _extreme(op: str, g: Expr, a: Expr, b: Expr) -> tuple[Share, Share]:
    """A tie with a constant gives nothing, as in ReLU. Two tensors take half each.

    In a reducer the first operand takes all.
    """
    if op == "min":  # so that from here on the greater wins
        a, b = -a, -b
    if a.reads and b.reads:
        share = select(equal(a, b), g * 0.5, g)
        return (logic.negate(less(a, b)), share), (logic.negate(less(b, a)), share)
    is_combiner = a.free and b.free and not (a.reads or b.reads)
    a_loses = less(a, b) if is_combiner else apply("le", a, b)
    return (logic.negate(a_loses), g), (logic.negate(apply("le", b, a)), g)


def _power(g: Expr, y: Expr, a: Expr, b: Expr) -> tuple[Share, Share]:
    is_flat = logic.all_of([equal(a, 0), apply("le", 0, b)])
    return (logic.negate(equal(b, 0)), g * (b * power(a, b - 1))), (
        logic.negate(is_flat),
        g * y * log(a),
    )


def _atan2(g: Expr, y: Expr, a: Expr, b: Expr) -> tuple[Share, Share]:
    """Scaled, so that the squares neither underflow nor overflow. 0 at the origin."""
    scale = apply("max", apply("fabs", a), apply("fabs", b))
    p, q = a / scale, b / scale
    has_slope = logic.negate(logic.any_of([equal(scale, 0), equal(scale, math.inf)]))
    slopes = q / (p * p + q * q) / scale, -p / (p * p + q * q) / scale
    return (has_slope, g * slopes[0]), (has_slope, g * slopes[1])


def _hypot(g: Expr, y: Expr, a: Expr, b: Expr) -> tuple[Share, Share]:
    """0 at the origin, as for `abs`."""
    has_slope = logic.negate(equal(y, 0))
    return (has_slope, g * (a / y)), (has_slope, g * (b / y))


def _inverse_root(x: Expr, square: Expr) -> Expr:
    """1 / sqrt(square), where `square` is x * x give or take 1, and so may overflow."""
    is_large = less(2.0**40, apply("fabs", x))
    return select(is_large, 1 / apply("fabs", x), rsqrt(square))


def _constant_almost_everywhere(g: Expr, y: Expr, *operands: Expr) -> tuple[Share, ...]:
    return (None,) * len(operands)


# From the gradient g of the result y, and the operands, to each operand's share.
RULES: dict[str, Callable[..., tuple[Share, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -(g / b * y)),
    "fmod": lambda g, y, a, b: (g, -g * trunc(a / b)),
    "fma": lambda g, y, a, b, c: (g * b, g * a, g),
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), _constant_almost_everywhere),
    "max": lambda g, y, a, b: _extreme("max", g, a, b),
    "min": lambda g, y, a, b: _extreme("min", g, a, b),
    "select": lambda g, y, c, a, b: (None, (c, g), (logic.negate(c), g)),
    "cast": lambda g, y, x: (cast(g, x.dtype) if x.dtype in ("float32", "float64") else g,),
    # Of integers. The pass refuses bits that come from a value with a gradient.
    "reinterpret": _constant_almost_everywhere,
    "rounded": lambda g, y, x: (g,),
    "fabs": lambda g, y, x: (g * _sign(x),),
    "copysign": lambda g, y, a, b: (g * _sign(a) * apply("copysign", const(1, b.dtype), b), None),
    "nextafter": lambda g, y, a, b: (g, None),
    "pow": _power,
    "sqrt": lambda g, y, x: (g / (y * 2),),
    "rsqrt": lambda g, y, x: (g * (y * y * y * -0.5),),
    "hypot": _hypot,
    "exp": lambda g, y, x: (g * y,),
    "exp2": lambda g, y, x: (g * y * math.log(2),),
    "exp10": lambda g, y, x: (g * y * math.log(10),),
    "log": lambda g, y, x: (g / x,),
    "log2": lambda g, y, x: (g / (x * math.log(2)),),
    "log10": lambda g, y, x: (g / (x * math.log(10)),),
    "log1p": lambda g, y, x: (g / (x + 1),),
    "sin": lambda g, y, x: (g * cos(x),),
    "cos": lambda g, y, x: (-g * sin(x),),
    "tan": lambda g, y, x: (g * (1 + y * y),),
    "asin": lambda g, y, x: (g * rsqrt((1 - x) * (1 + x)),),
    "acos": lambda g, y, x: (-g * rsqrt((1 - x) * (1 + x)),),
    "atan": lambda g, y, x: (g / (1 + x * x),),
    "atan2": _atan2,
    "sinh": lambda g, y, x: (g * cosh(x),),
    "cosh": lambda g, y, x: (g * sinh(x),),
    "tanh": lambda g, y, x: (g * (1 - y * y),),
    "asinh": lambda g, y, x: (g * _inverse_root(x, x * x + 1),),
    "acosh": lambda g, y, x: (g * _inverse_root(x, (x - 1) * (x + 1)),),
    "atanh": lambda g, y, x: (g / ((1 - x) * (1 + x)),),
    "sigmoid": lambda g, y, x: (g * (y * (1 - y)),),
    "erf": lambda g, y, x: (g * (exp(-(x * x)) * (2 / math.sqrt(math.pi))),),
}


def shares(e: Expr, gradient: Expr, result: Expr) -> list[tuple[Expr, Expr, Expr]]:
    """(operand, condition, value) for each operand of `e` that has a gradient."""
    if e.op not in RULES:
        raise UnsupportedError(
            f"the gradient passes through {e.op}, which has no derivative here; put its operand "
            "behind ops.stop_gradient, or give the operator a defvjp"
        )
    return [
        (operand, *(share if isinstance(share, tuple) else (TRUE, share)))
        for operand, share in zip(e.args, RULES[e.op](gradient, result, *e.args), strict=True)
        if share is not None
    ]
