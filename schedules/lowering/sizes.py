"""From index expressions of the run-time dimensions to the plain data that a launcher evaluates."""

import functools
from collections.abc import Iterable

from opkiln.dsl.ir.expr import Expr, terms
from opkiln.dsl.ir.ops import Op
from opkiln.schedules.interface.formula import Formula

_OPERATORS = {
    Op.PRODUCT: "*",
    Op.AND: "*",
    Op.OR: "max",
    Op.FLOORDIV: "//",
    Op.FLOORMOD: "%",
    Op.MIN: "min",
    Op.MAX: "max",
}


def to_formula(e: Expr) -> Formula:
    if e.op in (Op.CONST, Op.DIM):
        return e.data if e.op is Op.DIM else int(e.data)
    if e.op is Op.SUM:
        coefficients, constant = terms(e)
        parts = [
            to_formula(a) if c == 1 else ("*", c, to_formula(a)) for a, c in coefficients.items()
        ]
        return _fold("+", [*parts, constant] if constant else parts)
    args = [to_formula(arg) for arg in e.args]
    if e.op in (Op.GE0, Op.EQ0, Op.NOT):
        return (">=" if e.op is Op.GE0 else "==", args[0], 0)
    return ("select", *args) if e.op is Op.SELECT else _fold(_OPERATORS[e.op], args)


def _fold(operator: str, operands: Iterable[Formula]) -> Formula:
    return functools.reduce(lambda a, b: (operator, a, b), operands)
