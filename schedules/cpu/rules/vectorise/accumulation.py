"""A reduction on a CPU: its axes in memory's order, or along the lanes of a vector."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from math import inf

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import ZERO, Expr, variable
from opkiln.dsl.ir.numeric import volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction, Values
from opkiln.dsl.ir.rewrite import substitute_all
from opkiln.schedules.analysis import quantised
from opkiln.schedules.analysis.strides import by_stride, leading_offset, stride
from opkiln.schedules.cpu.rules.vectorise.merging import merge_axes
from opkiln.schedules.lowering import reductions
from opkiln.schedules.lowering.memory import guarded
from opkiln.schedules.lowering.reductions import blocked, in_order, is_short, rewrite_inner

_LEAST_GROUP = 16  # terms that are worth a sum of their own; a rough estimate


def normalised(reduction: Reduction) -> Reduction:
    """Sort the axes into memory order and merge them, if the reducer allows, at every depth."""
    reduction = rewrite_inner(reduction, lambda inner: normalised(inner).results())
    axes = reduction.axes
    is_box = not any(k.extent.uses(j) for k in axes for j in axes)
    if is_box and reduction.reducer.reorderable:
        axes = tuple(by_stride(axes, leading_offset(reduction)))
    return merged(replace(reduction, axes=axes))


def merged(reduction: Reduction) -> Reduction:
    """Merge neighbouring axes, and let a floating-point sum fuse its products."""
    axes, (where, *sources) = merge_axes(reduction.axes, [reduction.where, *reduction.sources])
    return Reduction(reductions.fusing(reduction).reducer, tuple(axes), tuple(sources), where)


def in_register_tile(reduction: Reduction) -> Values:
    """Reduce in the given order. A group's scale multiplies its sum, and not each of its terms."""
    for place in range(1, len(reduction.axes)):
        outer, inner = reduction.axes[:place], reduction.axes[place:]
        rest, scale = quantised.without_scales(reduction, inner)
        if scale.factors and volume(inner) >= _LEAST_GROUP:
            (group,) = merged(replace(rest, axes=inner)).results()
            return merged(reduction.over(outer, [scale.scaling(group)])).results()
    return merged(reduction).results()


def across_outputs(reduction: Reduction, vector: Expr, axes: Sequence[Expr]) -> Values:
    """Reduce with lanes along the output's axis `vector`. A large window goes column by column.

    Down a column, jammed rows of `axes` load the same vectors. Along a row of the window each load
    would be new, and cross a cache line.
    """
    offset, taps = leading_offset(reduction), reduction.axes

    def slides(tap: Expr, axis: Expr) -> bool:
        return tap.extent.op is Op.CONST and 0 < stride(offset, tap) == stride(offset, axis) < inf

    down = [k for k in taps[:-1] if any(slides(k, a) for a in axes if a is not vector)][-1:]
    column = replace(reduction, axes=tuple(down))
    is_window = down and reduction.reducer.reorderable and slides(taps[-1], vector)
    has_short_columns = is_window and is_short(column) and not is_short(reduction)
    if not has_short_columns or reduction.reducer.when_rising:
        return in_order(reduction)
    others = [k for k in taps if k not in down]
    return blocked(reduction.over(others, rewrite_inner(column, in_order).unrolled()))


def along_lanes(reduction: Reduction, axis: Expr, lane: Expr, accumulators: int) -> Values:
    """Reduce with `axis` spread over the lanes and several accumulators, which are folded last."""
    reducer, width = reduction.reducer, lane.extent.data
    fields = [k for k in reduction.axes if quantised.unpacks(k, reduction.sources)]
    fields = fields if reducer.reorderable and axis not in fields else []
    row = rewrite_inner(replace(reduction, axes=(axis, *fields)), in_order)
    row, scale = quantised.without_scales(row, row.axes)
    extent = index.maximum(axis.extent, 0)
    count = extent // width
    if count.op is Op.CONST and count.data < 2 * accumulators:
        accumulators = 1
    rounds = variable(axis.data.name, count // accumulators)
    spare = variable(axis.data.name, count % accumulators)
    # The copies keep the same axes, and so come to share their loops.
    copy = variable("copy", accumulators)
    main = blocked(
        reductions.for_rising_order(
            row.at({axis: (rounds * accumulators + copy) * width + lane}, [rounds, *fields])
        )
    )
    parts = [tuple(substitute_all(main, {copy: i})) for i in range(accumulators)]
    last = {axis: (count - spare.extent + spare) * width + lane}
    parts.append(row.at(last, [spare, *fields]).results())
    if extent % width is not ZERO:
        parts.append(_masked(row, axis, count * width + lane))
    totals = functools.reduce(reducer.combine, [p for p in parts if p != reducer.identity] or parts)
    totals = (scale.scaling(totals[0]),) if scale.factors else totals
    rows = reduction.over([k for k in reduction.axes if k not in row.axes], totals)
    return reduction.over([lane], blocked(rows)).results()


def in_few_vectors(row: Reduction, lane: Expr, count: int) -> Values:
    """Reduce a row of at most `count` vectors with no loop. All rows then share their masks."""
    parts = (_masked(row, row.axes[0], lane.extent * i + lane) for i in range(count))
    return row.over([lane], functools.reduce(row.reducer.combine, parts)).results()


def _masked(row: Reduction, axis: Expr, position: Expr) -> Values:
    is_real = logic.below(position, index.maximum(axis.extent, 0))
    where, *sources = guarded([row.where, *row.sources], is_real, axis)
    tail = Reduction(row.reducer, row.axes, tuple(sources), logic.all_of([is_real, where]))
    return tail.at({axis: position}).results()
