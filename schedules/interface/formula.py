"""Integer formulas of the run-time dimensions, as plain data that JSON can hold."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

# A number, a dimension's name, or (operator, operand, ...).
Formula: TypeAlias = int | str | Sequence[Any]

OPERATORS: dict[str, Callable[..., int]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": lambda a, b: a // b if b else 0,
    "%": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
    ">=": operator.ge,
    "==": operator.eq,
    "select": lambda condition, a, b: a if condition else b,
}


def evaluate(formula: Formula, dimensions: Mapping[str, int]) -> int:
    """Return the value of `formula`. Comparisons give 1 or 0."""
    if isinstance(formula, int):
        return formula
    if isinstance(formula, str):
        return dimensions[formula]
    name, operands = formula[0], formula[1:]
    return int(OPERATORS[name](*(evaluate(operand, dimensions) for operand in operands)))
