"""A floating-point value as a product, for the rewrites that move a factor across a sum."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from opkiln.dsl.ir import logic
from opkiln.dsl.ir.expr import TRUE, Expr, constant_of
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.values import const, select

_MOST_LEVELS = 8  # of nested products; a value that is squared again and again has vastly many


class Factor(NamedTuple):
    value: Expr
    divides: bool = False


@dataclass(frozen=True)
class Product:
    """The product of `factors` where `where` holds, and 0 elsewhere."""

    dtype: str
    factors: tuple[Factor, ...]
    where: Expr = TRUE

    @classmethod
    def of(cls, e: Expr, is_open: Callable[[Expr], bool] = lambda e: True) -> "Product":
        """Take `e` apart. A part for which `is_open` is false stays one factor."""
        factors, conditions = list[Factor](), list[Expr]()

        def visit(part: Expr, divides: bool, levels: int) -> None:
            if levels and part.op in (Op.MUL, Op.DIV) and is_open(part):
                visit(part.args[0], divides, levels - 1)
                visit(part.args[1], divides != (part.op is Op.DIV), levels - 1)
            else:
                factors.append(Factor(part, divides))

        # Only a mask around the whole counts: 0 times another factor may be NaN.
        while is_open(e) and (masked := _masked(e)):
            conditions.append(masked[0])
            e = masked[1]
        visit(e, False, _MOST_LEVELS)
        return cls(e.dtype, tuple(factors), logic.all_of(conditions))

    @property
    def value(self) -> Expr:
        return select(self.where, self.scaling(const(1, self.dtype)), 0)

    def scaling(self, e: Expr) -> Expr:
        """Return `e` times the factors, with the divisions last."""
        ordered = sorted(self.factors, key=lambda factor: factor.divides)
        return functools.reduce(lambda a, f: a / f.value if f.divides else a * f.value, ordered, e)

    def partition(self, test: Callable[[Expr], bool]) -> tuple["Product", "Product"]:
        """Return the factors that pass `test`, and then the others, which keep the condition."""
        passed = tuple(factor for factor in self.factors if test(factor.value))
        others = tuple(factor for factor in self.factors if not test(factor.value))
        return Product(self.dtype, passed), Product(self.dtype, others, self.where)


def _masked(e: Expr) -> tuple[Expr, Expr] | None:
    """Return the condition and the value of a select that is otherwise 0."""
    if e.op is not Op.SELECT:
        return None
    condition, a, b = e.args
    if constant_of(b) == 0:
        return condition, a
    return (logic.negate(condition), b) if constant_of(a) == 0 else None
