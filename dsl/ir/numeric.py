"""The values of expressions that read no tensor, at given points."""

import contextlib
import enum
import functools
import math
import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np

from opkiln.dsl.ir import index
from opkiln.dsl.ir.bounds import bounds
from opkiln.dsl.ir.expr import INDEX, Expr, Token, find, walk
from opkiln.dsl.ir.ops import Op

_ENUMERATED_POINTS = 4096
_least_sizes = ContextVar("least_sizes", default=frozenset[tuple[str, int]]())


class Assume(enum.IntEnum):
    """What a run-time dimension is taken to be in an estimate. No figure here was measured.

    There are several because a wrong guess costs more in one direction, which varies by decision.
    """

    SINGLE = 1  # to count a product's tasks: a batch of one must keep the threads busy
    SMALL = 8  # to count other tasks
    TYPICAL = 64  # to compare costs, and for any count that comes from data
    TILED = 128  # to size the tiles of a group, and to decide which stages join it
    SHARED = 1024  # to share a reduction among threads, which costs little if it turns out short
    STORED = 2048  # to judge whether a tensor is too large to store
    LONG = 4096  # to block a sum, split off a border or prefetch: cheap, and missed if needed
    LONGEST = 1 << 14  # to give a sum a second pass on a GPU, or a scatter float64 totals


@contextlib.contextmanager
def assuming_at_least(sizes: Mapping[str, int]) -> Iterator[None]:
    """Within a block, let no estimate take these dimensions to be smaller."""
    token = _least_sizes.set(frozenset(sizes.items()))
    try:
        yield
    finally:
        _least_sizes.reset(token)


def assumed_sizes() -> Hashable:
    """Return what `assuming_at_least` has in force, as a key for cached estimates."""
    return _least_sizes.get()


def is_evaluable(e: Expr) -> bool:
    leaves = (Op.CONST, Op.DIM, Op.VAR, Op.SYMBOL, Op.SUM, Op.CAST)
    return all(part.op in leaves or part.op.row.numpy for part in walk(e))


def evaluate(e: Expr, point: Mapping[Token | str, Any]) -> Any:
    """Evaluate `e`, given numbers or arrays for its variables' tokens and dimensions' names."""
    known: dict[Expr, Any] = {}
    with np.errstate(all="ignore"):
        for part in walk(e):
            args = [] if part.op is Op.VAR else [known[arg] for arg in part.args]
            if part.op is Op.CONST:
                known[part] = part.data
            elif part.op in (Op.DIM, Op.VAR, Op.SYMBOL):
                known[part] = point[part.data]
            elif part.op is Op.SUM:
                known[part] = sum(map(operator.mul, args, part.data[0]), part.data[1])
            elif part.op is Op.CAST:
                known[part] = np.asarray(args[0]).astype(
                    np.int64 if part.dtype == INDEX else part.dtype
                )
            else:
                assert part.op.row.numpy is not None
                known[part] = part.op.row.numpy(*args)
    return known[e]


def typical_point(e: Expr, dimension: Assume = Assume.TYPICAL) -> dict[Token | str, int]:
    """Return the point with each variable in mid-range, and each dimension at `dimension`."""
    least = dict(_least_sizes.get())
    point = {d.data: max(int(dimension), least.get(d.data, 0)) for d in find(Op.DIM, e)}
    for v in find(Op.VAR, e):
        point[v.data] = typical(v.extent, dimension) // 2
    return point


def typical(e: Expr, dimension: Assume = Assume.TYPICAL) -> int:
    """Estimate the value of an index expression."""
    return e.data if e.op is Op.CONST else _typical(e, dimension, _least_sizes.get())


@functools.lru_cache(1024)
def _typical(e: Expr, dimension: Assume, least_sizes: object) -> int:
    """Estimate a value that is no constant. `least_sizes` only keeps the cached ones apart."""
    if e.reads or not is_evaluable(e):
        return int(Assume.TYPICAL)
    point = typical_point(e, dimension)
    if e.op is Op.SUM:  # in Python's integers, as a guess may be vast
        return sum(
            (c * typical(a, dimension) for a, c in zip(e.args, e.data[0], strict=True)), e.data[1]
        )
    return int(evaluate(e, point))


def volume(axes: Iterable[Expr], dimension: Assume = Assume.TYPICAL) -> int:
    """Estimate the number of points that `axes` span."""
    return math.prod(max(typical(axis.extent, dimension), 0) for axis in axes)


def tight_bounds(e: Expr) -> tuple[float, float]:
    """Return `bounds`, made exact where there are few enough points to try them all."""
    axes = find(Op.VAR, e)
    size = index.product(axis.extent for axis in axes)
    if (
        e.reads
        or find(Op.DIM, e)
        or size.op is not Op.CONST
        or not 0 < size.data <= _ENUMERATED_POINTS
    ):
        return bounds(e)
    grid = np.indices([axis.extent.data for axis in axes], sparse=True)
    results = evaluate(e, {axis.data: line for axis, line in zip(axes, grid, strict=True)})
    return int(np.min(results)), int(np.max(results))
