"""Operations whose edge cases hardware gets wrong or traps on, in terms of those it gets right.

The operations that come out and do not occur in a stage graph:

    muladd(a, b, c)     a * b + c, rounded once if the machine can, else twice
    greater(a, b)       a if a > b else b, so b if either is NaN; `lesser` likewise
    divide, remainder   of integers, towards zero, by a divisor that cannot trap
    shift_left, shift_right     by less than the width
    convert             a floating-point number, known to be in range, to an integer
"""

from collections.abc import Callable

import numpy as np

from opkiln.dsl.dtypes import FLOATS, HALVES, itemsize
from opkiln.dsl.ir import logic
from opkiln.dsl.ir.expr import INDEX, Expr, constant_of, node
from opkiln.dsl.ir.values import apply, cast, const, is_nan, reinterpret, select


def within_reach(value: Expr) -> Expr:
    """An integer from data, made safe to compute positions with."""
    if value.dtype in ("int64", "uint64"):
        value = apply("lesser", value, logic.FARTHEST)
    return apply("greater", value, -logic.FARTHEST) if value.dtype == "int64" else value


def bits_of(value: Expr) -> Expr:
    return reinterpret(value, f"int{8 * itemsize(value.dtype)}")


def _extreme(e: Expr) -> Expr:
    a, b = e.args if e.args[1].op != "const" else e.args[::-1]
    # `a` is the running value of a reduction, so the test for NaN is kept off its path.
    plain = "greater" if e.op == "max" else "lesser"
    if e.dtype not in FLOATS or (a.op == "const" and a.data == a.data):
        return apply(plain, a, b)
    result = bits_of(apply(plain, b, a))
    return reinterpret(
        apply("bitor", result, select(is_nan(b), const(-1, result.dtype), 0)), e.dtype
    )


def _division(e: Expr) -> Expr:
    a, b = e.args
    is_signed = not e.dtype.startswith("u")
    by_zero, by_minus_one = apply("eq", b, 0), apply("eq", b, -1) if is_signed else const(0, "bool")
    divisor = select(logic.any_of([by_zero, by_minus_one]), 1, b)
    quotient, remainder = apply("divide", a, divisor), apply("remainder", a, divisor)
    if e.op.startswith("floor") and is_signed:
        signs_differ = apply("lt", apply("bitxor", remainder, divisor), 0)
        is_above = logic.all_of([logic.negate(apply("eq", remainder, 0)), signs_differ])
        quotient, remainder = (
            select(is_above, quotient - 1, quotient),
            select(is_above, remainder + divisor, remainder),
        )
    return (
        remainder
        if e.op.endswith("mod")
        else select(by_zero, 0, select(by_minus_one, 0 - a, quotient))
    )


def _shift(e: Expr) -> Expr:
    a, amount = e.args
    width = 8 * itemsize(e.dtype)
    fits = logic.all_of([apply("le", 0, amount), apply("lt", amount, width)])
    shifted = apply(
        "shift_left" if e.op == "shl" else "shift_right", a, select(fits, amount, width - 1)
    )
    return shifted if e.op == "shr" and e.dtype.startswith("int") else select(fits, shifted, 0)


def _cast(e: Expr) -> Expr | None:
    (value,) = e.args
    if value.dtype == "bfloat16":
        return reinterpret(
            apply("shift_left", cast(reinterpret(value, "uint16"), "uint32"), 16), "float32"
        )
    if e.dtype in HALVES and value.op == "rounded" and value.data == e.dtype:
        return cast(value.args[0], e.dtype)
    if e.dtype == "bfloat16":
        bits = reinterpret(select(is_nan(value), float("nan"), value), "uint32")
        to_even = apply("bitand", apply("shift_right", bits, 16), 1) + 0x7FFF
        return reinterpret(cast(apply("shift_right", bits + to_even, 16), "uint16"), e.dtype)
    if value.dtype in FLOATS and e.dtype not in FLOATS:
        return _to_integer(value, e.dtype)
    return None


def _to_integer(value: Expr, dtype: str) -> Expr:
    """Out of range, a bare conversion is undefined, and an index from it could not be checked."""
    wide = (
        dtype
        if dtype in ("int64", "uint64")
        else "int64"
        if dtype in (INDEX, "uint32")
        else "int32"
    )
    limits, scalar = np.iinfo(wide), np.dtype(value.dtype).type
    highest = float(np.nextafter(scalar(limits.max + 1), scalar(0)))
    clamped = apply("lesser", apply("greater", value, float(limits.min)), highest)
    return cast(node("convert", wide, (clamped,)), dtype)


def _sigmoid(e: Expr) -> Expr:
    """In a form whose exponential cannot overflow."""
    small = apply("exp", -apply("fabs", e.args[0]))
    return select(apply("lt", e.args[0], 0), small, 1) / (small + 1)


def _fused(total: Expr, term: Expr) -> Expr | None:
    """`total + term` in one rounding, if `term` is a product, perhaps negated or masked."""
    if term.op == "mul":
        a, b = term.args
        if constant_of(b) == -1 and a.op == "mul":
            a, b = -a.args[0], a.args[1]
        return apply("muladd", a, b, total)
    # A masked term rounds as it does where its mask is known to hold.
    if term.op == "select" and constant_of(term.args[2]) == 0:
        return (fused := _fused(total, term.args[1])) and select(term.args[0], fused, total)
    return None


def _accumulate(e: Expr) -> Expr:
    """The addition of a sum reduction, the one place where a product is not rounded first."""
    a, b = e.args
    return _fused(a, b) or _fused(b, a) or a + b


_EXPANSIONS: dict[str, Callable[[Expr], Expr | None]] = {
    **dict.fromkeys(("min", "max"), _extreme),
    **dict.fromkeys(("floordiv", "floormod", "truncdiv", "truncmod"), _division),
    **dict.fromkeys(("shl", "shr"), _shift),
    "accumulate": _accumulate,
    "sigmoid": _sigmoid,
    "rounded": lambda e: node("cast", e.dtype, (cast(e.args[0], e.data),)),
    "rsqrt": lambda e: 1 / apply("sqrt", e.args[0]),
}


def expand(e: Expr) -> Expr | None:
    """`e` with its top operation rewritten, or None if that needs no care."""
    if e.op == "cast":
        return _cast(e)
    return _EXPANSIONS[e.op](e) if e.op in _EXPANSIONS and e.dtype != INDEX else None
