"""A large operand times a few columns, as dot products: the lanes run along the sum.

Nothing large is packed, and the operand is read once, in whole lines. Broadcasting its elements
one by one would take longer than they do to arrive.
"""

import math
from collections.abc import Sequence

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import ONE, TRUE, Expr, Tensor, find, integer, variable
from opkiln.dsl.ir.numeric import Assume, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction, Values
from opkiln.dsl.ir.rewrite import replace, substitute
from opkiln.dsl.ir.values import load
from opkiln.schedules.analysis.costs import cost, size_in_bytes
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.analysis.strides import flat_offset, stride
from opkiln.schedules.cpu.rules import tiling
from opkiln.schedules.cpu.rules.context import Builder, Context
from opkiln.schedules.cpu.rules.contraction.sides import LARGE_MATRIX, Sides
from opkiln.schedules.cpu.rules.vectorise import accumulation, nest
from opkiln.schedules.cpu.statements import Nest, Prefetch, Statement, loops, when
from opkiln.schedules.interface.program import ALIGNMENT
from opkiln.schedules.lowering import reductions
from opkiln.schedules.lowering.memory import fetch_at, flatten

# These figures are from a Zen 5.
_MOST_COLUMNS = 16  # that a tuner may try
_FEW_COLUMNS = 12  # up to which this beats a register tile, with vectors of a whole line
_LEAST_ROWS, _LEAST_VECTORS = 64, 8  # the second along the sum, to pay for folding the lanes
_LIGHT = 4  # the cost of an element of the rows, which each tile of columns computes again
_SIDE = 4  # of a tile of totals
_TASK_ELEMENTS, _TASK_ROWS = 1 << 15, (16, 64)
_AHEAD = 1024  # bytes


def fit(sides: Sides) -> bool:
    """Return whether many rows lie along one long sum, and may meet only a few columns."""
    context, contraction, (axis, *others) = sides.context, sides.contraction, sides.depth
    reducer, loads = contraction.reduction.reducer, find(Op.LOAD, *sides.left)
    rows, depth = volume(contraction.rows, Assume.SINGLE), volume([axis], Assume.SINGLE)
    return (
        not others
        and sides.is_on_vectors
        and reducer.reorderable
        and reducer.arity == 1
        and volume(contraction.columns, Assume.SINGLE) <= _MOST_COLUMNS
        and rows >= _LEAST_ROWS
        and depth >= _LEAST_VECTORS * context.lanes(sides.dtype)
        and (count(sides).op is Op.CONST or rows * depth >= LARGE_MATRIX)
        and all(stride(flat_offset(e), axis) == 1 for e in loads if e.uses(axis))
        and cost(sides.left) <= _LIGHT
        and not context.is_constant(*sides.left)  # packed once, that makes the better columns
    )


def count(sides: Sides) -> Expr:
    return index.product(axis.extent for axis in sides.contraction.columns)


def most_columns(context: Context) -> int:
    """Return up to how many columns dot products are the faster."""
    return _FEW_COLUMNS if context.machine.vector_bytes >= ALIGNMENT else 1


def plan(builder: Builder, sides: Sides) -> list[Statement]:
    """Return the step. A run-time number of columns must be at most `most_columns`."""
    context, contraction, columns = builder.context, sides.contraction, count(sides)
    most = columns.data if columns.op is Op.CONST else most_columns(context)
    column = variable("column", index.minimum(columns, most))
    extents = [axis.extent for axis in contraction.columns]
    at_column = dict(zip(contraction.columns, index.unravel(column, extents), strict=True))
    rows, whole = _rows_of_a_task(sides), contraction.reduction
    reads = {e: _dense(builder, sides, substitute(e, at_column), column) for e in sides.right}
    where, *sources = replace([whole.where, *whole.sources], reads)
    total = Reduction(whole.reducer, whole.axes, tuple(sources), where)
    total = total.at(tiling.positions(rows), total.axes)
    shape = [index.round_up(n, _SIDE) for n in (integer(most), tiling.capacity(rows))]
    totals = builder.new_scratch("totals", shape, sources[0].dtype)

    def multiply(width: int) -> Nest:
        return _tiles(sides, total, totals, rows, column, width)

    is_single = logic.below(columns, 2) if most > 1 else TRUE
    width = math.ceil(most / math.ceil(most / _SIDE))
    store = contraction.finished([load(totals, [column, tiling.flat_position(rows)])])
    store = store.at(tiling.positions(rows) | at_column)
    body = [
        *when(is_single, [multiply(1)], "if there is one column"),
        *when(logic.negate(is_single), [multiply(width)], "if there are more"),
        nest.plan(context, store.in_memory_order([column, *tiling.inner_axes(rows)]), store),
    ]
    return loops([*contraction.batch, *tiling.outer_axes(rows)], body, parallel=True)


def _rows_of_a_task(sides: Sides) -> list[tiling.Cut]:
    axes, (least, most) = sides.contraction.rows, _TASK_ROWS
    points = min(max(_TASK_ELEMENTS // volume(sides.depth), least), most)
    sizes = tiling.box_sizes(axes, points, [*[1] * len(axes[1:]), _SIDE])
    return [tiling.Cut.of(axis, size) for axis, size in zip(axes, sizes, strict=True)]


def _dense(builder: Builder, sides: Sides, operand: Expr, column: Expr) -> Expr:
    """Return the columns' operand as a plain read along the sum, from a copy if it is none."""
    is_plain = operand.op is Op.LOAD and stride(flat_offset(operand), sides.depth[0]) <= 1
    if is_plain or not operand.reads:
        return operand
    batch, axes = (list(filter(operand.uses, a)) for a in (sides.contraction.batch, sides.depth))
    axes = [*batch, column, *axes]
    copy = builder.new_shared("columns", [axis.extent for axis in axes], operand)
    store = Store.single(copy, axes, operand)
    fill = nest.plan(builder.context, axes[len(batch) :], store, tiles=batch)
    builder.add_step(loops(batch, [fill], parallel=True))
    return fetch_at(copy, axes)


def _tiles(
    sides: Sides,
    total: Reduction,
    totals: Tensor,
    rows: Sequence[tiling.Cut],
    column: Expr,
    width: int,
) -> Nest:
    """Return the nest of tiles of `width` columns. Past the end, they repeat a row or column."""
    context, points = sides.context, tiling.points(rows)
    registers = context.machine.vector_registers - 2 - sides.temporaries
    height = _SIDE if _SIDE * (width + 1) <= registers else _SIDE // 2
    down = variable("row", index.round_up(points, height))
    across = variable("column", index.round_up(column.extent, width) if width > 1 else ONE)
    moved = tiling.unravelled(rows, index.minimum(down, points - 1))
    moved[column] = index.minimum(across, column.extent - 1) if width > 1 else across
    lane = variable("lane", context.lanes(sides.dtype))

    def along_lanes(reduction: Reduction) -> Values:
        fused = reductions.fusing(reduction)
        return accumulation.along_lanes(fused, fused.axes[0], lane, 1 if width > 1 else 2)

    store = Store((totals,), (across, down), total.at(moved, total.axes).results())
    read = dict.fromkeys(e.data for e in find(Op.LOAD, *sides.left))
    far = [tensor for tensor in read if size_in_bytes(tensor) > context.machine.l2_bytes]
    hints = [Prefetch(t, t, integer(_AHEAD // itemsize(t.dtype)), into_l1=True) for t in far]
    hints = hints if width > 1 else []  # one column is quick enough for the hardware to follow
    writes, unroll = reductions.rewrite(flatten(store), along_lanes), {down: height, across: width}
    return Nest((down, across), tuple(writes), lane, None, unroll, tuple(hints))
