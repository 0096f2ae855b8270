"""The rule for any contraction: which way round to take it, and whether to sum it in parts."""

from collections.abc import Sequence
from dataclasses import dataclass

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import (
    Expr,
    Tensor,
)
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.numeric import volume
from opkiln.dsl.ir.values import is_nan, load
from opkiln.schedules.analysis import contractions
from opkiln.schedules.analysis.contractions import Contraction
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.cpu.rules import tiling
from opkiln.schedules.cpu.rules.context import Context
from opkiln.schedules.cpu.rules.contraction import blocking, task
from opkiln.schedules.cpu.rules.contraction.blocking import Sides
from opkiln.schedules.cpu.rules.vectorise import nest
from opkiln.schedules.cpu.statements import Nest, Statement, When, fetch, flatten, loops
from opkiln.schedules.lowering import reductions

_DEEP = 2048  # a depth that is worth dividing among tasks, if the output is small
_SMALL_OUTPUT = 1 << 18
_FINISHING_TILE = 1 << 13


@dataclass(frozen=True)
class LayoutConfig:
    swapped: bool  # pack the operand that the estimate would broadcast
    depth_parts: int  # summed by separate tasks


def rule(context: Context, axes: Sequence[Expr], store: Store) -> list[Statement] | str:
    readings = contractions.readings(axes, store)
    if isinstance(readings, str):
        return readings
    if context.is_frugal:
        return "its packed panels would pass the workspace limit"
    if any(not value.reads.isdisjoint(store.tensors) for value in store.values):
        return "it adds to its own output, and a tile may write a row twice"
    estimates = [blocking.estimate(context, reading) for reading in readings]
    cycles, declared, unguarded, (sides, other) = min(estimates, key=lambda each: each.cycles)
    is_whole = context.is_whole(declared.store.values, declared.axes)
    if unguarded.hazards and not is_whole:
        return "it is guarded, and only a tile of it is computed"
    if nest.cycles(context, readings[0].axes, readings[0].store) < cycles:
        return "a plain nest of loops is estimated to be faster"
    can_split = (
        is_whole
        and declared.reduction.reducer.reorderable
        and store.tensors[0] not in context.constants
    )
    can_split = can_split and volume(sides.depth) >= _DEEP // 8
    layout = context.choices.pick(
        "layout",
        LayoutConfig(False, _depth_parts(sides) if can_split else 1),
        swapped=(True,),
        depth_parts=(1, 2, 4, 8) if can_split else (),
    )
    sides = other if layout.swapped else sides
    is_hazardous = _flag(context, unguarded.hazards)
    if layout.depth_parts > 1:
        finishing = _sum_in_parts(context, sides, layout.depth_parts)
        cuts = tiling.cut_box(finishing.in_memory_order(declared.axes), _FINISHING_TILE)
        body: list[Statement] = [
            nest.plan(context, tiling.inner_axes(cuts), finishing.at(tiling.positions(cuts)))
        ]
    else:
        cuts, body = task.plan(context, sides)
    if is_hazardous is not None:
        exact = flatten((declared.with_gaps or declared.store).at(tiling.positions(cuts)))
        writes = reductions.rewrite(exact, reductions.blocked)
        repair = Nest(tuple(tiling.inner_axes(cuts)), tuple(writes), splits_borders=False)
        body.append(When(is_hazardous, (repair,), "if an operand is not finite"))
    return loops(tiling.outer_axes(cuts), body, parallel=True)


def _flag(context: Context, hazards: Sequence[Expr]) -> Expr | None:
    if not hazards:
        return None
    context.remarks.append(
        "terms that its condition leaves out are taken as 0, unless an operand is not finite"
    )
    flags = []
    for hazard in hazards:
        total = Tensor("finiteness", (), hazard.dtype)
        context.constants.update([total] if context.is_constant(hazard) else [])
        context.add_stage(context, Stage((total,), (), (hazard,)))
        flags.append(is_nan(fetch(total, ())))
    return logic.any_of(flags)


def _depth_parts(sides: Sides) -> int:
    depth, contraction = volume(sides.depth), sides.contraction
    longest = max(volume(contraction.rows), volume(contraction.columns))
    outputs = volume(contraction.axes)
    if depth < max(_DEEP, 2 * longest) or outputs > _SMALL_OUTPUT:
        return 1
    return 4 if outputs > _SMALL_OUTPUT // 4 else 8


def _sum_in_parts(context: Context, sides: Sides, count: int) -> Store:
    """Adds a step that sums parts of the depth. Gives the store that folds the parts."""
    contraction, reduction = sides.contraction, sides.contraction.reduction
    cuts = tiling.cut_box(sides.depth, volume(sides.depth) // count)
    outer, part = (
        tiling.outer_axes(cuts),
        reduction.at(tiling.positions(cuts), tiling.inner_axes(cuts)),
    )
    axes = (*contraction.batch, *outer, *contraction.rows, *contraction.columns)
    shape = [index.upper_bound(axis.extent) or axis.extent for axis in axes]
    parts = tuple(Tensor("parts", tuple(shape), source.dtype) for source in part.sources)
    inner = Contraction(
        Store(parts, axes, part.results()),
        part.node,
        (*contraction.batch, *outer),
        contraction.rows,
        contraction.columns,
    )
    task_cuts, body = task.plan(context, Sides(context, inner))
    context.add_step(loops(tiling.outer_axes(task_cuts), body, parallel=True))
    whole = reduction.over(outer, [load(tensor, axes) for tensor in parts])
    return contraction.finished(whole.results())
