"""Hoisting a contraction's `where` out of its inner loop."""

from dataclasses import dataclass, replace

from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import TRUE, Expr, tokens
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction, reduce
from opkiln.dsl.ir.rewrite import with_extent
from opkiln.dsl.ir.values import select
from opkiln.schedules.analysis.contractions import Contraction, uses_any
from opkiln.schedules.analysis.windows import region_of


@dataclass(frozen=True)
class Unguarded:
    contraction: Contraction
    # A term that is left out has become 0 times the other side. These scalars are NaN if that
    # side holds a NaN or an infinity, and the result must then be computed as it was declared.
    hazards: tuple[Expr, ...]


def unguard(contraction: Contraction) -> Unguarded:
    """Move each condition into a range, onto the result or into a factor, where possible."""
    reduction = contraction.reduction
    spatial = (*contraction.rows, *contraction.columns)
    on_result = [c for c in logic.conjuncts(reduction.where) if not uses_any(c, reduction.axes)]
    reduction = replace(reduction, where=_without(reduction.where, on_result))
    for place in range(len(reduction.axes)):
        reduction = _shortened(reduction, reduction.axes[place], spatial)
    hazards: list[Expr] = []
    shortened = replace(contraction, node=reduction.node)
    factors = shortened.any_factors()
    if factors and (reduction.where is not TRUE or contraction.with_gaps):
        guards = side_guards(shortened)
        left, right = (select(guard, side, 0) for guard, side in zip(guards, factors, strict=True))
        for guard, other, own in zip(
            guards, (right, left), (contraction.columns, contraction.rows), strict=True
        ):
            axes = [
                axis for axis in (*contraction.batch, *own, *reduction.axes) if other.uses(axis)
            ]
            if other.dtype in FLOATS and (guard is not TRUE or contraction.with_gaps):
                region = region_of(other, axes)
                is_box = all(axis.extent.free.isdisjoint(tokens(axes)) for axis in axes)
                value, over = (region.value, region.axes) if is_box else (other, axes)
                hazards.append(reduce(Op.ADD, value * 0, over))
        reduction = replace(reduction, sources=(left * right,), where=TRUE)
    results = zip(reduction.results(), reduction.reducer.identity, strict=True)
    store = contraction.finished([select(logic.all_of(on_result), *pair) for pair in results])
    return Unguarded(replace(contraction, store=store, node=reduction.node), tuple(hazards))


def side_guards(contraction: Contraction) -> tuple[Expr, Expr]:
    """Divide the reduction's `where` into a condition for its left side and one for its right."""
    where = contraction.reduction.where
    on_right = [c for c in logic.conjuncts(where) if uses_any(c, contraction.columns)]
    return _without(where, on_right), logic.all_of(on_right)


def _without(where: Expr, conditions: list[Expr]) -> Expr:
    return logic.all_of(c for c in logic.conjuncts(where) if c not in conditions)


def _shortened(reduction: Reduction, axis: Expr, spatial: tuple[Expr, ...]) -> Reduction:
    """End `axis` where a condition on it and the batch alone says, as in a phase of a stride."""
    others = tokens([*spatial, *reduction.axes]) - {axis.data}
    extent, used = axis.extent, []
    for condition in logic.conjuncts(reduction.where):
        if condition.op is Op.GE0 and condition.free.isdisjoint(others) and not condition.reads:
            slope = index.coefficient(condition.args[0], axis)
            if slope is not None and slope.op is Op.CONST and slope.data < 0:
                extent = index.minimum(extent, (condition.args[0] - slope * axis) // -slope + 1)
                used.append(condition)
    if not used or not extent.free:
        return reduction
    shorter = {axis: with_extent(axis, index.maximum(extent, 0))}
    return replace(reduction, where=_without(reduction.where, used)).at(shorter, reduction.axes)
