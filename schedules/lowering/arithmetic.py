"""Operations whose edge cases hardware gets wrong or traps on, in terms of those it gets right."""

from collections.abc import Callable

import numpy as np

from opkiln.dsl.dtypes import FLOATS, HALVES, itemsize
from opkiln.dsl.ir import logic
from opkiln.dsl.ir.expr import INDEX, Expr, constant_of, node
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.values import apply, cast, const, is_nan, reinterpret, select


def within_reach(value: Expr) -> Expr:
    """Clamp an integer from data, so that positions computed from it cannot overflow."""
    if value.dtype in ("int64", "uint64"):
        value = Op.LESSER(value, logic.FARTHEST)
    return Op.GREATER(value, -logic.FARTHEST) if value.dtype == "int64" else value


def bits_of(value: Expr) -> Expr:
    return reinterpret(value, f"int{8 * itemsize(value.dtype)}")


def _extreme(e: Expr) -> Expr:
    a, b = e.args if e.args[1].op is not Op.CONST else e.args[::-1]
    # `a` is the running value of a reduction, so the test for NaN is kept off its path.
    plain = Op.GREATER if e.op is Op.MAX else Op.LESSER
    if e.dtype not in FLOATS or (a.op is Op.CONST and a.data == a.data):
        return apply(plain, a, b)
    result = bits_of(apply(plain, b, a))
    return reinterpret(Op.BITOR(result, select(is_nan(b), const(-1, result.dtype), 0)), e.dtype)


def _division(e: Expr) -> Expr:
    a, b = e.args
    is_signed = not e.dtype.startswith("u")
    by_zero, by_minus_one = Op.EQ(b, 0), Op.EQ(b, -1) if is_signed else const(0, "bool")
    divisor = select(logic.any_of([by_zero, by_minus_one]), 1, b)
    quotient, remainder = Op.DIVIDE(a, divisor), Op.REMAINDER(a, divisor)
    if e.op in (Op.FLOORDIV, Op.FLOORMOD) and is_signed:
        signs_differ = Op.LT(Op.BITXOR(remainder, divisor), 0)
        is_above = logic.all_of([logic.negate(Op.EQ(remainder, 0)), signs_differ])
        quotient = select(is_above, quotient - 1, quotient)
        remainder = select(is_above, remainder + divisor, remainder)
    if e.op in (Op.FLOORMOD, Op.TRUNCMOD):
        return remainder
    return select(by_zero, 0, select(by_minus_one, 0 - a, quotient))


def _shift(e: Expr) -> Expr:
    a, amount = e.args
    width = 8 * itemsize(e.dtype)
    fits = logic.all_of([Op.LE(0, amount), Op.LT(amount, width)])
    shifted = apply(
        Op.SHIFT_LEFT if e.op is Op.SHL else Op.SHIFT_RIGHT, a, select(fits, amount, width - 1)
    )
    return shifted if e.op is Op.SHR and e.dtype.startswith("int") else select(fits, shifted, 0)


def _cast(e: Expr) -> Expr | None:
    (value,) = e.args
    if value.dtype == "bfloat16":
        return reinterpret(
            Op.SHIFT_LEFT(cast(reinterpret(value, "uint16"), "uint32"), 16), "float32"
        )
    if e.dtype in HALVES and value.op is Op.ROUNDED and value.data == e.dtype:
        return cast(value.args[0], e.dtype)
    if e.dtype == "bfloat16":
        bits = reinterpret(select(is_nan(value), float("nan"), value), "uint32")
        to_even = Op.BITAND(Op.SHIFT_RIGHT(bits, 16), 1) + 0x7FFF
        return reinterpret(cast(Op.SHIFT_RIGHT(bits + to_even, 16), "uint16"), e.dtype)
    if value.dtype in FLOATS and e.dtype not in FLOATS:
        return _to_integer(value, e.dtype)
    return None


def _to_integer(value: Expr, dtype: str) -> Expr:
    """Convert with a clamp: out of range, a bare conversion is undefined and cannot be checked."""
    needs_64_bits = dtype in ("int64", "uint32", INDEX)
    wide = dtype if dtype == "uint64" else "int64" if needs_64_bits else "int32"
    limits, scalar = np.iinfo(wide), np.dtype(value.dtype).type
    highest = float(np.nextafter(scalar(limits.max + 1), scalar(0)))
    clamped = Op.LESSER(Op.GREATER(value, float(limits.min)), highest)
    return cast(node(Op.CONVERT, wide, (clamped,)), dtype)


def _sigmoid(e: Expr) -> Expr:
    """Return the sigmoid in a form whose exponential cannot overflow."""
    small = Op.EXP(-Op.FABS(e.args[0]))
    return select(Op.LT(e.args[0], 0), small, 1) / (small + 1)


def _fused(total: Expr, term: Expr) -> Expr | None:
    """Return `total + term` in one rounding, if `term` is a product, perhaps negated or masked."""
    if term.op is Op.MUL:
        a, b = term.args
        if constant_of(b) == -1 and a.op is Op.MUL:
            a, b = -a.args[0], a.args[1]
        return Op.MULADD(a, b, total)
    # A masked term rounds as it does where its mask is known to hold.
    if term.op is Op.SELECT and constant_of(term.args[2]) == 0:
        return (fused := _fused(total, term.args[1])) and select(term.args[0], fused, total)
    return None


def _accumulate(e: Expr) -> Expr:
    """Expand a sum's addition, the one place where a product is not rounded first."""
    a, b = e.args
    return _fused(a, b) or _fused(b, a) or a + b


_EXPANSIONS: dict[Op, Callable[[Expr], Expr | None]] = {
    **dict.fromkeys((Op.MIN, Op.MAX), _extreme),
    **dict.fromkeys((Op.FLOORDIV, Op.FLOORMOD, Op.TRUNCDIV, Op.TRUNCMOD), _division),
    **dict.fromkeys((Op.SHL, Op.SHR), _shift),
    Op.ACCUMULATE: _accumulate,
    Op.SIGMOID: _sigmoid,
    Op.ROUNDED: lambda e: node(Op.CAST, e.dtype, (cast(e.args[0], e.data),)),
    Op.RSQRT: lambda e: 1 / Op.SQRT(e.args[0]),
}


def expand(e: Expr) -> Expr | None:
    """Return `e` with its top operation rewritten, or None if that needs no care."""
    if e.op is Op.CAST:
        return _cast(e)
    return _EXPANSIONS[e.op](e) if e.op in _EXPANSIONS and e.dtype != INDEX else None
