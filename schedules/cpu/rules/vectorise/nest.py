"""The rule for any store: one nest of loops, with vectors along the axis that suits it best.

It serves maps, windows and reductions alike, and never declines.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from opkiln.dsl.dtypes import FLOATS, itemsize
from opkiln.dsl.ir.bounds import greatest
from opkiln.dsl.ir.expr import ONE, Expr, find, variable, walk
from opkiln.dsl.ir.numeric import typical, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction, Values
from opkiln.schedules.analysis.costs import cost, occurrences, outer_reductions, own_cost
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.analysis.strides import stride
from opkiln.schedules.cpu.rules.context import Context
from opkiln.schedules.cpu.rules.vectorise import accumulation, unrolling
from opkiln.schedules.cpu.rules.vectorise.lanes import (
    CACHE_WAY,
    CACHE_WAYS,
    can_vectorise,
    cost_with,
    turning_axis,
)
from opkiln.schedules.cpu.rules.vectorise.merging import merge_axes
from opkiln.schedules.cpu.statements import Nest, flatten
from opkiln.schedules.lowering import reductions

_OPERATIONS_PER_CYCLE = 3
_LONG_CHAIN = 14  # the cost of an operation that expands into one
_SLIGHT_WORK = 10_000  # operations
_LIGHT = 6  # operations


@dataclass(frozen=True)
class NestConfig:
    vector_rank: int = 0  # 0 takes the axis with the least estimated cost, 1 the next
    vectors: int = 0  # side by side along that axis; 0 leaves it to the heuristic
    width: int = 1  # registers that each operation takes; two keep a long chain of them flowing
    rows: int = 0  # copies along the axis that shares the most loads; 0 likewise


def cycles(context: Context, axes: Sequence[Expr], store: Store) -> float:
    """A guess at what this rule's loops would take, for another rule to compare itself with."""
    merged, writes, lane = _flattened(context, axes, [store])
    return (
        min(_costs(merged, writes, lane.extent.data).values())
        * volume(axes)
        / _OPERATIONS_PER_CYCLE
    )


def _flattened(
    context: Context, axes: Sequence[Expr], stores: Sequence[Store]
) -> tuple[list[Expr], list[Expr], Expr]:
    """Merged axes, the writes over them, and a lane variable for their widest type."""
    stores = [store.at({axis: 0 for axis in axes if axis.extent is ONE}) for store in stores]
    writes = reductions.rewrite(flatten(*stores), lambda r: accumulation.tidy(r).results())
    merged, writes = merge_axes([axis for axis in axes if axis.extent is not ONE], writes)
    widest = max([4, *(itemsize(e.dtype) for e in walk(*writes) if e.dtype in FLOATS)])
    return merged, writes, variable("lane", context.machine.lanes(widest))


def plan(
    context: Context,
    axes: Sequence[Expr],
    *stores: Store,
    tiles: Sequence[Expr] = (),
    is_tunable: bool = False,
) -> Nest:
    """`tiles` are the axes of the loops around it."""
    axes, writes, lane = _flattened(context, axes, stores)
    costs = _costs(axes, writes, lane.extent.data)
    ranked = sorted(costs, key=costs.__getitem__)
    if _is_slight([*tiles, *axes], writes):
        vector = next((axis for axis in ranked if axis is not None), None)
        order = (*(axis for axis in axes if axis is not vector), *filter(None, [vector]))
        writes = reductions.rewrite(writes, _as_loops)
        return Nest(order, tuple(writes), lane if vector else None, vector, splits_borders=False)
    is_chain = any(own_cost(e) >= _LONG_CHAIN and e.reads for e in walk(*writes))
    is_long = ranked[0] is not None and typical(ranked[0].extent) >= 8 * lane.extent.data
    config = NestConfig(width=2 if is_long and (is_chain or _sums_far_rows(writes)) else 1)
    if is_tunable:
        config = context.choices.pick(
            "nest",
            config,
            vector_rank=range(min(len(ranked), 2)),
            vectors=(1, 2, 4),
            rows=(1, 2, 3, 4),
            width=(1, 2),
        )
    vector, lane = ranked[config.vector_rank], variable("lane", lane.extent * config.width)
    if vector not in axes:
        return _reducing_along_lanes(context, axes, writes, lane, config)
    assert vector is not None
    order = (*(axis for axis in axes if axis is not vector), vector)
    turned = {turning_axis(e, vector, axes) for e in find(Op.FETCH, *writes)}
    writes = reductions.rewrite(writes, lambda r: accumulation.across_outputs(r, vector, axes))
    required = {axis: unrolling.turned_copies(axis, writes) for axis in turned if axis is not None}
    unroll = unrolling.copies_by_axis(
        context,
        order,
        writes,
        required,
        vector,
        lane.extent.data,
        rows=config.rows,
        vectors=config.vectors,
    )
    return Nest(order, tuple(writes), lane, vector, unroll)


def _is_slight(axes: Sequence[Expr], writes: Sequence[Expr]) -> bool:
    """Whether it takes less time in all its tiles than a call does, so that small code is best."""
    reduced = [k for e in find(Op.REDUCE, *writes) for k in Reduction.of(e).axes]
    around = [
        axis for axis in dict.fromkeys([*axes, *find(Op.VAR, *writes)]) if axis not in reduced
    ]
    is_known = not any(greatest(axis) > _SLIGHT_WORK for axis in (*around, *reduced))
    return is_known and volume(around) * cost(writes) <= _SLIGHT_WORK


def _sums_far_rows(writes: Sequence[Expr]) -> bool:
    """So many and so far apart that a cache line is gone before its second half is wanted."""
    return any(
        e.op is Op.FETCH
        and volume(within) > CACHE_WAYS
        and all(stride(e.args[0], k) % CACHE_WAY == 0 for k in within)
        for e, within in occurrences(writes)
        if within and all(map(e.uses, within))
    )


def _as_loops(reduction: Reduction) -> Values:
    return reductions.blocked(reductions.inside(reduction, _as_loops))


def _reducible_axes(reduction: Reduction) -> list[Expr]:
    if not reduction.reducer.reorderable:
        return []
    parts = [reduction.where, *reduction.sources]
    return [k for k in reduction.axes if can_vectorise(k, reduction.axes, parts)]


def _costs(axes: Sequence[Expr], writes: Sequence[Expr], lanes: int) -> dict[Expr | None, float]:
    """By the axis that the lanes run along. None stands for the reductions' own axes."""
    costs: dict[Expr | None, float] = {
        axis: cost_with(axis, lanes, axes, writes)
        for axis in reversed(axes)
        if can_vectorise(axis, axes, writes)
    }
    costs[None] = cost_with(None, lanes, axes, writes)
    for e in outer_reductions(writes):
        costs[None] -= (
            cost_with(None, lanes, (), [e]) - _best_reduced_axis(Reduction.of(e), lanes)[0]
        )
    return costs


def _best_reduced_axis(reduction: Reduction, lanes: int) -> tuple[float, Expr | None]:
    """The least cost, and the axis for it: this reduction's, or one of a reduction inside it."""
    inner = [k for e in find(Op.REDUCE, reduction.node) for k in _reducible_axes(Reduction.of(e))]
    options = [(cost_with(k, lanes, (), [reduction.node]), k) for k in (None, *reversed(inner))]
    return min(options, key=lambda option: option[0])


def _reducing_along_lanes(
    context: Context, axes: Sequence[Expr], writes: Sequence[Expr], lane: Expr, config: NestConfig
) -> Nest:
    along = [
        _best_reduced_axis(Reduction.of(e), lane.extent.data)[1] for e in outer_reductions(writes)
    ]
    # Rows of unknown length may be short, so several share the cost of starting their loops.
    is_unknown = any(axis and axis.extent.op is not Op.CONST for axis in along)
    is_light = sum(1 for e in walk(*writes) if own_cost(e)) <= _LIGHT
    required = dict.fromkeys(axes[-1:] if is_unknown and is_light else (), unrolling.HIDES_LATENCY)
    unroll = unrolling.copies_by_axis(
        context, axes, writes, required, None, 1, rows=config.rows, vectors=0
    )
    least = 2 if unroll.keys() & required.keys() else 1  # for the rows that are left over
    accumulators = config.vectors or max(
        unrolling.HIDES_LATENCY // math.prod(unroll.values()), least
    )

    def carry_out(reduction: Reduction) -> Values:
        _, axis = _best_reduced_axis(reduction, lane.extent.data)
        if axis in reduction.axes:
            assert axis is not None
            return accumulation.along_lanes(reduction, axis, lane, accumulators)
        if axis is None:
            return reductions.in_order(reduction)
        return reductions.blocked(reductions.inside(reduction, carry_out))

    return Nest(tuple(axes), tuple(reductions.rewrite(writes, carry_out)), lane, None, unroll)
