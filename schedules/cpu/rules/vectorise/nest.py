"""The fallback for any store: one loop nest, with vectors along the axis that suits it best.

It serves maps, windows and reductions alike, and never declines.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from opkiln.dsl.dtypes import FLOATS, itemsize
from opkiln.dsl.ir import logic
from opkiln.dsl.ir.bounds import greatest
from opkiln.dsl.ir.expr import ONE, ZERO, Expr, find, variable, walk
from opkiln.dsl.ir.numeric import typical, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction, Values
from opkiln.schedules.analysis.costs import cost, outer_reductions, own_cost, reduced_axes
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.cpu.rules.context import Context
from opkiln.schedules.cpu.rules.vectorise import accumulation, phases, unrolling
from opkiln.schedules.cpu.rules.vectorise.lanes import (
    can_vectorise,
    cost_with,
    sums_far_rows,
    transposing_axis,
)
from opkiln.schedules.cpu.rules.vectorise.merging import merge_axes
from opkiln.schedules.cpu.rules.vectorise.unrolling import NestConfig
from opkiln.schedules.cpu.statements import Nest
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.lowering import reductions
from opkiln.schedules.lowering.memory import flatten

# These figures are rough estimates.
_OPERATIONS_PER_CYCLE = 3
_LONG_CHAIN = 14  # the cost of exp, the cheapest operation that expands into a long chain
_FITS_FOUR_TIMES = 40  # the cost of a term whose copies still fit in registers
_TINY_WORK = 10_000  # operations
_LIGHT = 6  # operations in a body that is worth unrolling over rows
_FEW_VECTORS = 4  # in a row that is quicker with masks than with loops
_SHORT_ROW = 64  # elements, for which narrow vectors may be twice as many


def cycles(context: Context, axes: Sequence[Expr], store: Store) -> float:
    """Estimate the cycles of a plain nest, for another rule to compare itself with."""
    merged, writes, lane = _flattened(context, axes, [store])
    least = min(_costs(merged, writes, lane.extent.data).values())
    return least * volume(axes) / _OPERATIONS_PER_CYCLE


def _flattened(
    context: Context, axes: Sequence[Expr], stores: Sequence[Store]
) -> tuple[list[Expr], list[Expr], Expr]:
    """Return merged axes, the writes over them, and a lane variable for their widest type."""
    stores = [store.at({axis: 0 for axis in axes if axis.extent is ONE}) for store in stores]
    writes = reductions.rewrite(flatten(*stores), lambda r: accumulation.normalised(r).results())
    merged, writes = merge_axes([axis for axis in axes if axis.extent is not ONE], writes)
    busiest = walk(*(outer_reductions(writes) or writes))
    widest = max([4, *(itemsize(e.dtype) for e in busiest if e.dtype in FLOATS)])
    return merged, writes, variable("lane", context.machine.lanes(widest))


def plan(
    context: Context,
    axes: Sequence[Expr],
    *stores: Store,
    tiles: Sequence[Expr] = (),
    choices: Choices | None = None,
) -> Nest:
    """Return the nest for `stores`, inside loops over `tiles`. With `choices` it can be tuned."""
    axes, writes, lane = _flattened(context, axes, stores)
    costs = _costs(axes, writes, lane.extent.data)
    ranked = sorted(costs, key=costs.__getitem__)
    if _is_tiny([*tiles, *axes], writes):
        vector = next((axis for axis in ranked if axis is not None), None)
        order = (*(axis for axis in axes if axis is not vector), *filter(None, [vector]))
        writes = reductions.rewrite(writes, _as_loops)
        return Nest(order, tuple(writes), lane if vector else None, vector, splits_borders=False)
    is_long = ranked[0] is not None and typical(ranked[0].extent) >= 8 * lane.extent.data
    is_even = ranked[0] is not None and ranked[0].extent % (2 * lane.extent) is ZERO
    is_wide = (is_long or is_even) if has_long_chain(writes) else is_long and sums_far_rows(writes)
    config = NestConfig(width=2 if is_wide else 1)
    if ranked[0] is None and (terms := _long_chains_in_rows(writes, lane.extent.data)):
        # Accumulators of their own would be emitted one after another, and wait for their chains.
        config = NestConfig(width=4 if cost(terms) <= _FITS_FOUR_TIMES else 2, vectors=1)
    if choices is not None:
        config = choices.pick(
            "nest",
            config,
            vector_rank=range(min(len(ranked), 2)),
            vectors=(0, 1, 2, 4),
            rows=(1, 2, 3, 4),
            width=(1, 2, 4) if ranked[0] is None else (1, 2),
        )
    vector, lane = ranked[config.vector_rank], variable("lane", lane.extent * config.width)
    if vector not in axes:
        return _reducing_along_lanes(context, axes, writes, lane, config)
    assert vector is not None
    if vector.extent * 2 is lane.extent:  # a masked vector would reach into the next cache line
        lane = variable("lane", vector.extent)
    width = lane.extent.data
    others, required = [axis for axis in axes if axis is not vector], {}
    if by_phase := phases.split(vector, width, writes):
        vector, phase, writes = by_phase
        required[phase] = phase.extent.data
        others.append(phase)
    order = (*others, vector)
    transposed = {transposing_axis(e, vector, order) for e in find(Op.FETCH, *writes)}
    writes = reductions.rewrite(writes, lambda r: accumulation.across_outputs(r, vector, order))
    required |= {
        axis: unrolling.transposed_copies(axis, vector, writes)
        for axis in transposed
        if axis is not None
    }
    unroll = unrolling.copies_by_axis(context, order, writes, required, vector, width, config)
    return Nest(order, tuple(writes), lane, vector, unroll)


def has_long_chain(values: Sequence[Expr]) -> bool:
    """Return whether a math function is applied to data, as a long chain of operations."""
    return any(own_cost(e) >= _LONG_CHAIN and e.reads for e in walk(*values))


def _long_chains_in_rows(writes: Sequence[Expr], lanes: int) -> list[Expr]:
    """Return the reductions' terms, if they hold a long chain and each runs along a long row."""
    found = [Reduction.of(e) for e in outer_reductions(writes)]
    terms = [e for reduction in found for e in reduction.sources]
    along = (_best_reduced_axis(reduction, lanes)[1] for reduction in found)
    is_long = (axis is not None and typical(axis.extent) >= 8 * lanes for axis in along)
    return terms if has_long_chain(terms) and not find(Op.REDUCE, *terms) and all(is_long) else []


def _is_tiny(axes: Sequence[Expr], writes: Sequence[Expr]) -> bool:
    """Return whether all tiles together take less time than a call, so that small code is best."""
    reduced = reduced_axes(writes)
    around = [
        axis for axis in dict.fromkeys([*axes, *find(Op.VAR, *writes)]) if axis not in reduced
    ]
    is_known = not any(greatest(axis) > _TINY_WORK for axis in (*around, *reduced))
    return is_known and volume(around) * cost(writes) <= _TINY_WORK


def _as_loops(reduction: Reduction) -> Values:
    return reductions.blocked(reductions.rewrite_inner(reduction, _as_loops))


def _reducible_axes(reduction: Reduction) -> list[Expr]:
    if not reduction.reducer.reorderable:
        return []
    parts = [reduction.where, *reduction.sources]
    return [k for k in reduction.axes if can_vectorise(k, reduction.axes, parts)]


def _costs(axes: Sequence[Expr], writes: Sequence[Expr], lanes: int) -> dict[Expr | None, float]:
    """Return the cost of each choice of vector axis. None stands for the reductions' own axes."""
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
    """Return the least cost and its vector axis, among those of `reduction` and its inner ones."""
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
    unroll = unrolling.copies_by_axis(context, axes, writes, required, None, 1, config)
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
        return reductions.blocked(reductions.rewrite_inner(reduction, carry_out))

    whole = Nest(tuple(axes), tuple(reductions.rewrite(writes, carry_out)), lane, None, unroll)
    return replace(whole, shortcut=_for_short_rows(whole, writes, lane) if required else None)


def _for_short_rows(nest: Nest, writes: Sequence[Expr], lane: Expr) -> tuple[Expr, Nest] | None:
    """Return the shortcut for many rows whose one length, given at run time, turns out short."""
    row, *others = map(Reduction.of, find(Op.REDUCE, *writes))
    length = row.axes[0].extent
    if others or len(row.axes) > 1 or length.free or length.reads or row.reducer.arity > 1:
        return None

    def in_vectors(count: int, shorter: tuple[Expr, Nest] | None) -> tuple[Expr, Nest]:
        short = reductions.rewrite(writes, lambda r: accumulation.in_few_vectors(r, lane, count))
        masked = replace(nest, writes=tuple(short), splits_borders=False, shortcut=shorter)
        return logic.below(length, count * lane.extent.data + 1), masked

    shortest = in_vectors(_FEW_VECTORS, None)
    is_narrow = _FEW_VECTORS * lane.extent.data < _SHORT_ROW
    return in_vectors(2 * _FEW_VECTORS, shortest) if is_narrow else shortest
