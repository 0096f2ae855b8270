"""Taking the scales off a half operand, so that a matrix unit can multiply it as it lies.

Attention's backward pass has one: the head, divided by each row's total. A scale that is constant
along a sum moves out of it, and any other goes over to the sum's other factor.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

from opkiln.dsl.dtypes import HALVES
from opkiln.dsl.ir.bounds import least
from opkiln.dsl.ir.expr import TRUE, Expr, Tensor, tokens
from opkiln.dsl.ir.factors import Product
from opkiln.dsl.ir.graph import Graph, Stage, needed_stages
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.values import load
from opkiln.schedules.analysis.costs import outer_reductions
from opkiln.schedules.analysis.narrowing import narrowed


def unscale_halves(graph: Graph, among: Callable[[Expr], bool] = lambda total: True) -> Graph:
    maps = {t: s for s in graph.stages if not outer_reductions(s.values) for t in s.outputs}
    changed = {stage: _unscaled(stage, maps) for stage in graph.stages if among(stage.values[0])}
    stages = [new for stage in graph.stages for new in changed.get(stage) or [stage]]
    return replace(graph, stages=needed_stages(stages, graph.results))


def _unscaled(stage: Stage, maps: Mapping[Tensor, Stage]) -> list[Stage] | None:
    if len(stage.values) > 1 or stage.values[0].op is not Op.RESULT:
        return None
    total = Reduction.of(stage.values[0])
    source, is_sum = total.sources[0], total.reducer.kind is Op.ADD and total.reducer.reorderable
    if not is_sum or source.op is not Op.MUL or total.where is not TRUE:
        return None
    for own, other in (source.args, source.args[::-1]):
        product = Product.of(_traced(own, maps))
        whole, scale = _apart(product, own)
        if len(whole.factors) != 1 or not scale.factors or product.where is not TRUE:
            continue
        half, varies = _traced(whole.factors[0].value, maps), scale.value.free
        if whole.factors[0].divides or not _is_half(half):
            continue
        is_other_half = _is_half(_traced(other, maps))
        if not is_other_half and varies <= other.free:
            moved = replace(total, sources=(scale.scaling(other) * half,))
            return [replace(stage, values=moved.results())]
        has_terms = all(least(axis.extent) >= 1 for axis in total.axes)
        if is_other_half and has_terms and varies.isdisjoint(tokens(total.axes)):
            plain = Tensor(stage.label, stage.outputs[0].shape, source.dtype)
            first = Stage((plain,), stage.axes, replace(total, sources=(half * other,)).results())
            return [first, replace(stage, values=(scale.scaling(load(plain, stage.axes)),))]
    return None


def _apart(product: Product, element: Expr) -> tuple[Product, Product]:
    """Return the factors that vary as `element` does, and then the scales."""
    return product.partition(lambda e: e.free == element.free)


def _traced(e: Expr, maps: Mapping[Tensor, Stage]) -> Expr:
    """Return the formula of an element, through the stages that only move it."""
    while e.op is Op.LOAD and e.data in maps:
        e = maps[e.data].value_at(e.data, e.args)
    return e


def _is_half(e: Expr) -> bool:
    return any(narrowed(e, half) is not None for half in HALVES)
