"""Conditions. One on indices is `e >= 0` or `e == 0`, and is decided where the bounds allow."""

import math
from collections.abc import Iterable

from opkiln.dsl.ir import index
from opkiln.dsl.ir.bounds import bounds, least
from opkiln.dsl.ir.expr import FALSE, TRUE, Expr, from_terms, node, terms
from opkiln.dsl.ir.index import Index
from opkiln.dsl.ir.ops import Op

# An index from data is held to this. No tensor is longer, and a range check cannot overflow.
FARTHEST = 2**48


def not_negative(e: Expr) -> Expr:
    low, high = bounds(e)
    if low >= 0 or high < 0:
        return TRUE if low >= 0 else FALSE
    coefficients, constant = terms(e)
    g = math.gcd(*coefficients.values())
    coefficients, constant = {a: c // g for a, c in coefficients.items()}, constant // g
    quotients = [a for a in coefficients if a.op is Op.FLOORDIV and a.args[1].op is Op.CONST]
    if len(quotients) == 1 and abs(coefficients[quotients[0]]) == 1:
        # Clearing the quotient leaves an affine condition, which loops can be split on.
        sign = coefficients[quotients[0]]
        dividend, divisor = quotients[0].args[0], quotients[0].args[1].data
        rest = from_terms({**coefficients, quotients[0]: 0}, constant)
        if not _may_overflow(rest, divisor):
            slack = 0 if sign > 0 else divisor - 1
            return not_negative(index.linear([(dividend, sign), (rest, divisor)], slack))
    return node(Op.GE0, "bool", (from_terms(coefficients, constant),))


def _may_overflow(e: Expr, scale: int) -> bool:
    """Return whether `scale * e` may wrap around, through the data in it."""
    sizes = (
        abs(c) * min(max(map(abs, bounds(atom))), FARTHEST)
        for atom, c in terms(e)[0].items()
        if atom.reads
    )
    return scale * sum(sizes) >= 2**62


def is_zero(e: Expr) -> Expr:
    low, high = bounds(e)
    if low > 0 or high < 0 or low == high:
        return TRUE if low == high == 0 else FALSE
    coefficients, constant = terms(e)
    g = math.gcd(*coefficients.values()) * (1 if next(iter(coefficients.values())) > 0 else -1)
    if constant % g:
        return FALSE
    reduced = from_terms({a: c // g for a, c in coefficients.items()}, constant // g)
    return node(Op.EQ0, "bool", (reduced,))


def below(a: Index, b: Index) -> Expr:
    return not_negative(index.add(index.subtract(b, a), -1))


def within(position: Expr, extent: Index) -> Expr:
    return all_of([not_negative(position), below(position, extent)])


def negate(condition: Expr) -> Expr:
    if condition.op is Op.CONST:
        return FALSE if condition.data else TRUE
    if condition.op is Op.NOT:
        return condition.args[0]
    if condition.op is Op.GE0:
        return below(condition.args[0], 0)
    if condition.op is Op.OR:
        return all_of(negate(arg) for arg in condition.args)
    return node(Op.NOT, "bool", (condition,))


def all_of(conditions: Iterable[Expr]) -> Expr:
    return _junction(Op.AND, conditions, TRUE, FALSE)


def any_of(conditions: Iterable[Expr]) -> Expr:
    return _junction(Op.OR, conditions, FALSE, TRUE)


def _junction(op: Op, conditions: Iterable[Expr], neutral: Expr, decisive: Expr) -> Expr:
    parts = dict.fromkeys(p for c in conditions for p in (c.args if c.op == op else (c,)))
    parts.pop(neutral, None)
    if decisive in parts or any(p.op is Op.NOT and p.args[0] in parts for p in parts):
        return decisive
    if len(parts) < 2:
        return next(iter(parts), neutral)
    return node(op, "bool", tuple(parts))


def conjuncts(condition: Expr) -> tuple[Expr, ...]:
    if condition is TRUE:
        return ()
    return condition.args if condition.op is Op.AND else (condition,)


def implies(fact: Expr, condition: Expr) -> bool:
    """Return whether `condition` is known to hold wherever `fact` does."""
    facts = conjuncts(fact)
    margins = [f.args[0] for f in facts if f.op in (Op.GE0, Op.EQ0)]
    margins += [index.multiply(f.args[0], -1) for f in facts if f.op is Op.EQ0]
    return fact is FALSE or all(
        goal in facts
        or (goal.op is Op.GE0 and any(least(index.subtract(goal.args[0], m)) >= 0 for m in margins))
        for goal in conjuncts(condition)
    )
