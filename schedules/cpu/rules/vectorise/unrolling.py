"""How many copies of a nest's body are jammed together, and along which axes."""

import math
from collections.abc import Sequence

from opkiln.dsl.ir.expr import ZERO, Expr, find, walk
from opkiln.dsl.ir.numeric import typical
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.rewrite import substitute_all
from opkiln.schedules.analysis.costs import occurrences, outer_reductions, own_cost
from opkiln.schedules.analysis.strides import period
from opkiln.schedules.cpu.rules.context import Context
from opkiln.schedules.cpu.rules.vectorise.lanes import TURNED_SIDE, can_vectorise

HIDES_LATENCY = 4  # independent accumulators
_LONGEST_UNROLLED_PERIOD = 8
_LARGEST_BODY = 900  # nodes, with all unrolled copies
_LONGEST_WHOLE = 8
_PER_ROW = 8  # registers
_COSTLY = 8  # operations
_LINE = 16  # elements of a cache line


def copies_by_axis(
    context: Context,
    axes: Sequence[Expr],
    writes: Sequence[Expr],
    required: dict[Expr, int],
    vector: Expr | None,
    lanes: int,
    *,
    rows: int,
    vectors: int,
) -> dict[Expr, int]:
    """To settle stride phases, to share loads and arithmetic, and to keep accumulators busy.

    `rows` and `vectors` overrule the heuristic, unless they are 0.
    """
    loops = outer_reductions(writes)
    room = _LARGEST_BODY // sum(1 for _ in walk(*writes))
    if loops:
        totals = sum(Reduction.of(e).reducer.arity for e in loops)
        room = min(room, (context.machine.vector_registers - 4) // totals)
    free = [
        a
        for a in axes
        if a is not vector and can_vectorise(a, axes, writes) and typical(a.extent) > 1
    ]
    unroll: dict[Expr, int] = {}

    def take(axis: Expr, copies: int) -> None:
        if axis not in unroll and 1 < copies * math.prod(unroll.values()) <= room and copies > 1:
            unroll[axis] = copies

    for axis in reversed(free):
        if (step := period(writes, axis)) <= _LONGEST_UNROLLED_PERIOD:
            take(axis, step)
        take(axis, required.get(axis, 1))
        if vector is not None and not loops and _shared_work(axis, vector, writes) >= _COSTLY:
            take(axis, min(typical(axis.extent), 4))
    # Whole, aligned vectors are as quick to load again as to keep.
    is_sliding = vector is None or _shared_loads(vector, writes) > 0
    savings = {axis: _shared_loads(axis, writes) for axis in reversed(free) if axis not in unroll}
    for rank, axis in enumerate(sorted(savings, key=lambda a: -savings[a])[:2]):
        extent, left = typical(axis.extent), room // math.prod(unroll.values())
        if rank == 0 and rows:
            take(axis, min(rows, extent))
        elif savings[axis] >= 0.2 and (loops or (rank == 0 and is_sliding)):
            is_whole = (
                extent <= min(left, _LONGEST_WHOLE if loops else 5) and axis.extent.op is Op.CONST
            )
            spare = context.machine.vector_registers // _PER_ROW if savings[axis] > 0.5 else 2
            take(axis, extent if is_whole else _even(min(left, 4 if loops else spare), extent))
    if vector is not None:
        # Then each copy picks its lanes in the same pattern at every step.
        if (step := math.lcm(period(writes, vector), lanes) // lanes) <= _LONGEST_UNROLLED_PERIOD:
            take(vector, step)
        wanted = vectors or (
            math.ceil(2 * HIDES_LATENCY / math.prod(unroll.values())) if loops else 1
        )
        fits = room // math.prod(unroll.values())
        take(vector, min(wanted, fits, HIDES_LATENCY, math.ceil(typical(vector.extent) / lanes)))
    return unroll


def _even(most: int, extent: int) -> int:
    """The fewest copies that take no more steps than `most` would."""
    return math.ceil(extent / math.ceil(extent / most)) if most else 0


def _shared_work(axis: Expr, vector: Expr, writes: Sequence[Expr]) -> int:
    """The arithmetic that is the same at each step of `axis`, yet tied to the loop inside it."""
    shared = (e for e in walk(*writes) if e.uses(vector) and not e.uses(axis))
    return sum(own_cost(e) for e in shared if e.op is not Op.FETCH)


def _shared_loads(axis: Expr, writes: Sequence[Expr]) -> float:
    """The share of the innermost loads that the next step along `axis` makes too."""
    reads = [(e, len(within)) for e, within in occurrences(writes) if e.op is Op.FETCH]
    depth = max((depth for _, depth in reads), default=0)
    here = {(e.data, e.args[0]) for e, d in reads if d == depth and (depth or e.free)}
    offsets = substitute_all([offset for _, offset in here], {axis: axis + 1})
    following = {(tensor, offset) for (tensor, _), offset in zip(here, offsets, strict=True)}
    return len(here & following) / len(here) if len(here) > (0 if depth else 4) else 0.0


def turned_copies(axis: Expr, writes: Sequence[Expr]) -> int:
    """A whole cache line if the body is small: far rows may push each other out of the cache."""
    is_small = (
        not find(Op.REDUCE, *writes) and sum(1 for _ in walk(*writes)) * _LINE <= _LARGEST_BODY // 2
    )
    return _LINE if is_small and axis.extent % _LINE is ZERO else TURNED_SIDE
