"""How many copies of a nest's body are jammed together, and along which axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from opkiln.dsl.ir.expr import ZERO, Expr, find, walk
from opkiln.dsl.ir.numeric import typical
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.rewrite import substitute_all
from opkiln.schedules.analysis.costs import occurrences, outer_reductions, own_cost, reduced_axes
from opkiln.schedules.analysis.quantised import unpacks
from opkiln.schedules.analysis.strides import period, stride
from opkiln.schedules.cpu.rules.context import LINE, Context
from opkiln.schedules.cpu.rules.vectorise.lanes import CACHE_WAY, TRANSPOSED_SIDE, can_vectorise

# These thresholds, and those in the functions, are rough estimates.
HIDES_LATENCY = 4  # independent accumulators
_LONGEST_UNROLLED_PERIOD = 8
_LARGEST_BODY = 900  # nodes, with all unrolled copies
_LONGEST_WHOLE = 8  # steps of an axis that is fully unrolled
_PER_ROW = 8  # registers for each copy of a row
_LONG_ROW = 4096  # elements
_COSTLY = 8  # operations that are worth sharing between copies


@dataclass(frozen=True)
class NestConfig:
    vector_rank: int = 0  # 0 takes the axis with the least estimated cost, 1 the next
    vectors: int = 0  # side by side along that axis; 0 leaves it to the heuristic
    width: int = 1  # registers that each operation takes; more keep a long chain of them flowing
    rows: int = 0  # copies along the axis that shares the most loads; 0 likewise


def copies_by_axis(
    context: Context,
    axes: Sequence[Expr],
    writes: Sequence[Expr],
    required: dict[Expr, int],
    vector: Expr | None,
    lanes: int,
    config: NestConfig,
) -> dict[Expr, int]:
    """Unroll to fix stride phases, to share loads and arithmetic, and to keep accumulators busy."""
    loops = outer_reductions(writes)
    room = _LARGEST_BODY // sum(1 for _ in walk(*writes))
    if loops:
        totals = sum(Reduction.of(e).reducer.arity for e in loops)
        # A stored integer stays in a register until its last field is taken.
        totals += any(unpacks(k, loops) for k in reduced_axes(loops))
        room = min(room, (context.machine.vector_registers - 4) // totals)
    others = (axis for axis in axes if axis is not vector and typical(axis.extent) > 1)
    free = [axis for axis in others if can_vectorise(axis, axes, writes)]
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
    # Copies that share whole vectors save loads, but break up a stream from memory.
    is_sliding = vector is None or _shared_loads(vector, writes) > 0
    is_cached = context.is_cached({t for write in writes for t in (*write.data, *write.reads)})
    savings = {axis: _shared_loads(axis, writes) for axis in reversed(free) if axis not in unroll}
    for rank, axis in enumerate(sorted(savings, key=lambda a: -savings[a])[:2]):
        extent, left = typical(axis.extent), room // math.prod(unroll.values())
        if rank == 0 and config.rows:
            take(axis, min(config.rows, extent))
        elif savings[axis] >= 0.2 and (loops or (rank == 0 and is_sliding)):
            most = min(left, _LONGEST_WHOLE if loops else 5)
            is_whole = extent <= most and axis.extent.op is Op.CONST
            spare = context.machine.vector_registers // _PER_ROW if savings[axis] > 0.5 else 2
            take(axis, extent if is_whole else _even(min(left, 4 if loops else spare), extent))
        elif savings[axis] > 0.5 and rank == 0 and is_cached:
            take(axis, _even(min(left, 4), extent))
        elif savings[axis] > 0.5 and rank == 0 and _waits_for_loads(vector, lanes, writes):
            take(axis, _even(min(left, 2), extent))
    if vector is not None:
        # Then each copy picks its lanes in the same pattern at every step.
        if (step := math.lcm(period(writes, vector), lanes) // lanes) <= _LONGEST_UNROLLED_PERIOD:
            take(vector, step)
        wanted = math.ceil(2 * HIDES_LATENCY / math.prod(unroll.values())) if loops else 1
        wanted = config.vectors or wanted
        fits = room // math.prod(unroll.values())
        take(vector, min(wanted, fits, HIDES_LATENCY, math.ceil(typical(vector.extent) / lanes)))
    return unroll


def _waits_for_loads(vector: Expr | None, lanes: int, writes: Sequence[Expr]) -> bool:
    """Return whether each load is a whole line, and they are a window's or from beyond L1."""
    tensors = [e.data for e in find(Op.FETCH, *writes)]
    is_long = vector is not None and typical(vector.extent) >= _LONG_ROW
    return lanes >= LINE and (is_long or len(set(tensors)) < len(tensors))


def _even(most: int, extent: int) -> int:
    """Return the fewest copies that take no more steps than `most` would."""
    return math.ceil(extent / math.ceil(extent / most)) if most else 0


def _shared_work(axis: Expr, vector: Expr, writes: Sequence[Expr]) -> int:
    """Return the cost of the arithmetic that varies along `vector` but not along `axis`."""
    shared = (e for e in walk(*writes) if e.uses(vector) and not e.uses(axis))
    return sum(own_cost(e) for e in shared if e.op is not Op.FETCH)


def _shared_loads(axis: Expr, writes: Sequence[Expr]) -> float:
    """Return the share of the innermost loads that the next step along `axis` makes too."""
    reads = [(e, len(within)) for e, within in occurrences(writes) if e.op is Op.FETCH]
    depth = max((depth for _, depth in reads), default=0)
    here = {(e.data, e.args[0]) for e, d in reads if d == depth and (depth or e.free)}
    offsets = substitute_all([offset for _, offset in here], {axis: axis + 1})
    following = {(tensor, offset) for (tensor, _), offset in zip(here, offsets, strict=True)}
    return len(here & following) / len(here) if len(here) > (0 if depth else 4) else 0.0


def transposed_copies(axis: Expr, vector: Expr, writes: Sequence[Expr]) -> int:
    """Unroll by a cache line if the body is small, as far rows may evict each other.

    Where only the rows that are written would, fewer are taken at a time.
    """

    def clashes(op: Op, along: Expr) -> bool:
        steps = (stride(e.args[0], along) for e in find(op, *writes))
        return any(step and step % CACHE_WAY == 0 for step in steps)

    if clashes(Op.WRITE, axis) and not clashes(Op.FETCH, vector):
        return TRANSPOSED_SIDE
    size = sum(1 for _ in walk(*writes))
    is_small = not find(Op.REDUCE, *writes) and size * LINE <= _LARGEST_BODY // 2
    return LINE if is_small and axis.extent % LINE is ZERO else TRANSPOSED_SIDE
