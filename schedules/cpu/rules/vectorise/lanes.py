"""Which axis the lanes of a vector should run along, by what it costs to load and store them."""

import math
from collections.abc import Sequence

from opkiln.dsl.ir.expr import Expr
from opkiln.dsl.ir.numeric import typical, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.schedules.analysis.costs import occurrences, own_cost, reduced_axes
from opkiln.schedules.analysis.strides import stride

# Costs in simple operations, here and in the formulas, are rough estimates.
_TRANSPOSED_LOAD = 2.5
_FOLD_ACROSS_LANES = 8
_UNKNOWN_ROW = 24  # to find the vectors and the tail of a row whose length is not known now
TRANSPOSED_SIDE = 4  # of the squares that the emitter transposes
CACHE_WAYS, CACHE_WAY = 8, 1024  # of a 32 KiB L1, assumed everywhere; a way in float32 elements


def can_vectorise(axis: Expr, axes: Sequence[Expr], roots: Sequence[Expr]) -> bool:
    """Return whether no loop's extent depends on `axis`, so that all its lanes loop alike."""
    return not any(other.extent.uses(axis) for other in (*axes, *reduced_axes(roots)))


def transposing_axis(read: Expr, vector: Expr, axes: Sequence[Expr]) -> Expr | None:
    """Return an axis whose unrolling turns a strided read into row reads and a transposition."""
    is_across_rows = read.op is Op.FETCH and 4 < stride(read.args[0], vector) < math.inf
    if not is_across_rows:
        return None
    along_rows = (a for a in axes if a is not vector and stride(read.args[0], a) == 1)
    if read.args[1].uses(vector):  # rows that are off are read at the tensor's start instead
        along_rows = (a for a in along_rows if not read.args[1].uses(a))
    return next((a for a in along_rows if typical(a.extent) >= TRANSPOSED_SIDE), None)


def cost_with(
    vector: Expr | None, lanes: int, axes: Sequence[Expr], roots: Sequence[Expr]
) -> float:
    """Estimate the cost of `roots` at one point of `axes`, with lanes along any axis `vector`."""
    extent = max(typical(vector.extent), 1) if vector else 1
    filled = extent / math.ceil(extent / lanes)
    total = 0.0
    for e, within in occurrences(roots):
        each: float = max(own_cost(e), e.op is Op.WRITE)
        runs = volume(within)
        if e.op is Op.REDUCE:
            reduction = Reduction.of(e)
            each, runs = 2 * reduction.reducer.arity - 1, runs * volume(reduction.axes)
            if vector and vector in reduction.axes:
                total += _FOLD_ACROSS_LANES * each * volume(within)
                total += _UNKNOWN_ROW * runs / extent * (vector.extent.op is not Op.CONST)
        if vector in axes or vector in within or (e.op is Op.REDUCE and vector in e.args):
            assert vector is not None
            if e.op in (Op.FETCH, Op.WRITE):
                each = _access_cost(e, vector, lanes, filled, axes)
            each /= filled if e.uses(vector) or e.op is Op.REDUCE or within else extent
        total += each * runs
    return total


def _access_cost(e: Expr, vector: Expr, lanes: int, filled: float, axes: Sequence[Expr]) -> float:
    step = stride(e.args[0], vector)
    if step in (0, 1):
        return 1
    if e.op is Op.WRITE:
        is_thrashing = filled >= CACHE_WAYS and step % CACHE_WAY == 0
        return (8 if is_thrashing else 2) * filled
    if step * filled <= 4 * lanes:
        return 2 * math.ceil(step * filled / lanes) + 1
    return _TRANSPOSED_LOAD if transposing_axis(e, vector, axes) else 1.5 * filled


def sums_far_rows(writes: Sequence[Expr]) -> bool:
    """Return whether a sum's rows evict each other's cache lines before those are used up."""
    return any(
        e.op is Op.FETCH
        and volume(within) > CACHE_WAYS
        and all(stride(e.args[0], k) % CACHE_WAY == 0 for k in within)
        for e, within in occurrences(writes)
        if within and all(map(e.uses, within))
    )
