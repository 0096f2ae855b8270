"""Summing under an extreme that is still being found.

An exponential turns a sum into a product: exp(c (x - a)) = exp(c (x - b)) exp(c (b - a)). So a sum
of terms with such a factor may be taken against the extreme so far, and be rescaled, or
*repaired*, whenever that moves. No exponent is then positive, so nothing overflows on the way.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from opkiln.dsl.ir import logic
from opkiln.dsl.ir.expr import Expr, constant_of, find, walk
from opkiln.dsl.ir.factors import Factor, Product
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.rewrite import replace as replace_nodes
from opkiln.dsl.ir.values import const, select

_EXPONENTIALS = (Op.EXP, Op.EXP2, Op.EXP10)


@dataclass(frozen=True)
class Extreme:
    """`result` is the maximum or minimum of `source`, over the points where `where` holds."""

    kind: Op
    source: Expr
    where: Expr
    result: Expr

    def forms(self) -> list["Extreme"]:
        """Return this extreme, and the same with a mask in its source taken for a condition."""
        if self.source.op is Op.SELECT:
            condition, a, b = self.source.args
            for test, value, other in ((condition, a, b), (logic.negate(condition), b, a)):
                if constant_of(other) == self._identity:
                    where = logic.all_of([self.where, test])
                    return [self, *replace(self, source=value, where=where).forms()]
        return [self]

    @property
    def shift(self) -> Expr:
        """Return the result, or 0 where it is infinite, as that minus itself would be NaN."""
        reached = select(Op.EQ(self.result, -self._identity), 0, self.result)
        return select(Op.EQ(self.result, self._identity), 0, reached)

    @property
    def _identity(self) -> float:
        return -math.inf if self.kind is Op.MAX else math.inf


def shifted(
    term: Product, where: Expr, axis: Expr, extremes: Sequence[Extreme]
) -> tuple[Product, Product]:
    """Return `term` with each exponential taken against one of `extremes`, where a law allows.

    Also return the factors, constant along `axis`, that make its sum what it was.
    """
    path = logic.all_of([where, term.where])
    forms = [f for extreme in extremes for f in extreme.forms() if logic.implies(path, f.where)]
    inside, outside = [], []
    for factor in term.factors:
        e = factor.value
        for form in forms if e.op in _EXPONENTIALS and not factor.divides else ():
            slope = _slope(e.args[0], form.source, axis)
            if slope and math.isfinite(slope) and (slope > 0) == (form.kind is Op.MAX):
                factor = Factor(e.op((form.source - form.shift) * slope))
                outside.append(Factor(replace_nodes([e], {form.source: form.result})[0]))
                break
        inside.append(factor)
    return replace(term, factors=tuple(inside)), Product(term.dtype, tuple(outside))


def repair(term: Expr, before: Mapping[Expr, Expr]) -> Expr:
    """Return the factor that brings a sum of `term`, as `shifted` made it, up to date.

    `before` has, for each extreme's result, the value that the sum was taken against.
    """
    total = const(1, term.dtype)
    tensors = {result.data for result in before}
    for e, _ in Product.of(term, lambda e: not e.reads.isdisjoint(tensors)).factors:
        if not e.reads.isdisjoint(tensors):
            exponent = e.args[0]
            difference = exponent if exponent.op is Op.SUB else exponent.args[0]
            shift = difference.args[1]
            (old,) = (before[load] for load in find(Op.LOAD, shift) if load in before)
            total = total * replace_nodes([e], {difference: old - shift})[0]
    return total


def _slope(e: Expr, x: Expr, axis: Expr) -> float | None:
    """Return the number c for which `e - c * x` is constant along `axis`, if there is one."""
    slopes: dict[Expr, float | None] = {x: 1.0}
    for part in walk(e, skip=(Op.LOAD, Op.RESULT)):
        if part not in slopes:
            slopes[part] = _linear(part, slopes) if part.uses(axis) else 0.0
    return slopes[e] if x.uses(axis) else None


def _linear(e: Expr, slopes: Mapping[Expr, float | None]) -> float | None:
    if e.op not in (Op.ADD, Op.SUB, Op.MUL, Op.DIV):
        return None
    a, b = (slopes[arg] for arg in e.args)
    first, second = map(constant_of, e.args)
    if a is None or b is None:
        return None
    if e.op in (Op.ADD, Op.SUB):
        # Two uses of an infinite x could cancel to NaN.
        return None if a and b else a + b if e.op is Op.ADD else a - b
    if second:
        return a * second if e.op is Op.MUL else a / second
    return b * first if first and e.op is Op.MUL else None
