"""The values of expressions that read no tensor, at given points."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from opkiln.dsl.ir import index
from opkiln.dsl.ir.bounds import bounds
from opkiln.dsl.ir.expr import INDEX, Expr, Token, find, walk

# What a run-time dimension, or a count that comes from data, is taken to be when costs are guessed.
TYPICAL_SIZE = 64
_ENUMERATED_POINTS = 4096

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "floordiv": np.floor_divide,
    "floormod": np.mod,
    "min": np.minimum,
    "max": np.maximum,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "not": np.logical_not,
    "select": np.where,
    "exp": np.exp,
    "log": np.log,
    "log1p": np.log1p,
    "fabs": np.abs,
    "sqrt": np.sqrt,
    "tanh": np.tanh,
    "pow": np.power,
    "ge0": lambda a: np.greater_equal(a, 0),
    "eq0": lambda a: np.equal(a, 0),
    "product": lambda *args: math.prod(args),
    "and": lambda *args: functools.reduce(np.logical_and, args),
    "or": lambda *args: functools.reduce(np.logical_or, args),
}


def is_evaluable(e: Expr) -> bool:
    leaves = ("const", "dim", "var", "symbol", "sum", "cast")
    return all(part.op in leaves or part.op in _OPERATIONS for part in walk(e))


def evaluate(e: Expr, point: Mapping[Token | str, Any]) -> Any:
    """`e`, given numbers or arrays for its variables' tokens and its dimensions' names."""
    known: dict[Expr, Any] = {}
    with np.errstate(all="ignore"):
        for part in walk(e):
            args = [] if part.op == "var" else [known[arg] for arg in part.args]
            if part.op == "const":
                known[part] = part.data
            elif part.op in ("dim", "var", "symbol"):
                known[part] = point[part.data]
            elif part.op == "sum":
                known[part] = sum(map(operator.mul, args, part.data[0]), part.data[1])
            elif part.op == "cast":
                known[part] = np.asarray(args[0]).astype(
                    np.int64 if part.dtype == INDEX else part.dtype
                )
            else:
                known[part] = _OPERATIONS[part.op](*args)
    return known[e]


def typical_point(e: Expr, dimension: int = TYPICAL_SIZE) -> dict[Token | str, int]:
    """Every variable of `e` in the middle of its range, and every dimension at `dimension`."""
    point: dict[Token | str, int] = {d.data: dimension for d in find("dim", e)}
    for v in find("var", e):
        point[v.data] = typical(v.extent, dimension) // 2
    return point


@functools.lru_cache(1024)
def typical(e: Expr, dimension: int = TYPICAL_SIZE) -> int:
    """A guess at the value of an index expression."""
    if e.op == "const":
        return e.data
    if e.reads or not is_evaluable(e):
        return TYPICAL_SIZE
    point = typical_point(e, dimension)
    if e.op == "sum":  # in Python's integers, as a guess may be vast
        return sum(
            (c * typical(a, dimension) for a, c in zip(e.args, e.data[0], strict=True)), e.data[1]
        )
    return int(evaluate(e, point))


def volume(axes: Iterable[Expr], dimension: int = TYPICAL_SIZE) -> int:
    """A guess at the number of points that `axes` span."""
    return math.prod(max(typical(axis.extent, dimension), 0) for axis in axes)


def tight_bounds(e: Expr) -> tuple[float, float]:
    """`bounds`, made exact where there are few enough points to try them all."""
    axes = find("var", e)
    size = index.product(axis.extent for axis in axes)
    if e.reads or find("dim", e) or size.op != "const" or not 0 < size.data <= _ENUMERATED_POINTS:
        return bounds(e)
    grid = np.indices([axis.extent.data for axis in axes], sparse=True)
    results = evaluate(e, {axis.data: line for axis, line in zip(axes, grid, strict=True)})
    return int(np.min(results)), int(np.max(results))
