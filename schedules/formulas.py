"""From index expressions of the run-time dimensions to the plain data that a launcher evaluates."""

import functools
from collections.abc import Iterable

from opkiln.dsl.formula import Formula
from opkiln.dsl.ir.expr import Expr, terms

_OPERATORS = {
    "product": "*",
    "and": "*",
    "or": "max",
    "floordiv": "//",
    "floormod": "%",
    "min": "min",
    "max": "max",
}


def to_formula(e: Expr) -> Formula:
    if e.op in ("const", "dim"):
        return e.data if e.op == "dim" else int(e.data)
    if e.op == "sum":
        coefficients, constant = terms(e)
        parts = [
            to_formula(a) if c == 1 else ("*", c, to_formula(a)) for a, c in coefficients.items()
        ]
        return _fold("+", [*parts, constant] if constant else parts)
    args = [to_formula(arg) for arg in e.args]
    if e.op in ("ge0", "eq0", "not"):
        return (">=" if e.op == "ge0" else "==", args[0], 0)
    return ("select", *args) if e.op == "select" else _fold(_OPERATORS[e.op], args)


def _fold(operator: str, operands: Iterable[Formula]) -> Formula:
    return functools.reduce(lambda a, b: (operator, a, b), operands)
