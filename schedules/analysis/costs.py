"""Rough costs, in simple operations on one element."""

import math
from collections.abc import Iterator, Sequence

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir.expr import INDEX, Expr, Tensor, find, walk
from opkiln.dsl.ir.graph import Graph
from opkiln.dsl.ir.numeric import Assume, typical, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction


def own_cost(e: Expr) -> int:
    """Return the cost of one node. Index arithmetic mostly leaves the inner loop, and is free."""
    if not e.reads and e.dtype in (INDEX, "bool"):
        return 0
    if e.op is Op.SELECT and not e.args[0].reads:
        return 0
    return e.op.row.cost


def occurrences(
    roots: Sequence[Expr], within: tuple[Expr, ...] = ()
) -> Iterator[tuple[Expr, tuple[Expr, ...]]]:
    """Yield every node, with the axes of the enclosing reductions that make it run again."""
    for e in walk(*roots, skip=(Op.REDUCE,)):
        last = max((i for i, axis in enumerate(within) if e.uses(axis)), default=-1)
        yield e, within[: last + 1]
        if e.op is Op.REDUCE:
            reduction = Reduction.of(e)
            inner = (*within[: last + 1], *reduction.axes)
            yield from occurrences([reduction.where, *reduction.sources], inner)


def cost(roots: Sequence[Expr], dimension: Assume = Assume.TYPICAL) -> int:
    """Estimate the cost of computing `roots` once."""
    total = 0
    for e, within in occurrences(roots):
        if e.op is Op.REDUCE:
            reduction = Reduction.of(e)
            folding = sum(
                max(own_cost(part), 1) for part in walk(*reduction.reducer.results) if part.args
            )
            total += folding * volume([*within, *reduction.axes], dimension)
        elif own_cost(e):
            total += own_cost(e) * volume(within, dimension)
    return total


def elements(tensor: Tensor, dimension: Assume = Assume.TYPICAL) -> int:
    return math.prod(max(typical(size, dimension), 0) for size in tensor.shape)


def size_in_bytes(tensor: Tensor, dimension: Assume = Assume.TYPICAL) -> int:
    return elements(tensor, dimension) * itemsize(tensor.dtype)


def bytes_at_ends(graph: Graph) -> int:
    return sum(size_in_bytes(tensor, Assume.STORED) for tensor in (*graph.inputs, *graph.outputs))


def outer_reductions(roots: Sequence[Expr]) -> list[Expr]:
    """Return the reduce nodes that are inside no other."""
    return find(Op.REDUCE, *roots, skip=(Op.REDUCE,))


def reduced_axes(roots: Sequence[Expr]) -> list[Expr]:
    """Return the axes of all the reductions in `roots`."""
    return [axis for e in find(Op.REDUCE, *roots) for axis in Reduction.of(e).axes]


def is_ragged(axes: Sequence[Expr]) -> bool:
    """Return whether the extent of one of `axes` depends on a variable or on data."""
    return any(axis.extent.free or axis.extent.reads for axis in axes)
