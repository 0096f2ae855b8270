"""Quantised weights: an axis of the sum for each group and field, and scales outside the sum."""

import math
from collections.abc import Sequence
from dataclasses import replace

from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import Expr, find, terms, variable
from opkiln.dsl.ir.graph import Graph, Stage
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction, Values
from opkiln.schedules.analysis.chains.sinks import Domain
from opkiln.schedules.analysis.quantised import is_quantised, without_scales
from opkiln.schedules.lowering import reductions


def factor_quantised_sums(graph: Graph, domains: Sequence[Domain]) -> Graph:
    """Rewrite each quantised sum, except in the sinks of `domains`, which keep their form."""

    def rewritten(stage: Stage) -> Stage:
        if any(domain.holds(stage) for domain in domains):
            return stage
        values = tuple(reductions.rewrite(stage.values, _factored))
        return stage if values == stage.values else replace(stage, values=values)

    return replace(graph, stages=tuple(map(rewritten, graph.stages)))


def _factored(reduction: Reduction) -> Values:
    if not is_quantised(reduction):
        return reduction.results()
    for axis in reduction.axes:
        reduction = _split(reduction, axis)
    rest, scale = without_scales(reduction, reduction.axes)
    return (scale.scaling(rest.results()[0]),)


def _split(reduction: Reduction, axis: Expr) -> Reduction:
    """Split `axis` so that its quotients by constants need no division."""
    if axis.extent.op is not Op.CONST or any(k.extent.uses(axis) for k in reduction.axes):
        return reduction
    divisors = {
        e.args[1].data
        for e in find(Op.FLOORDIV, reduction.node)
        if e.dtype == "index" and e.args[1].op is Op.CONST and terms(e.args[0])[0].get(axis) == 1
    }
    sizes = list[int]()
    for divisor in sorted(divisors):
        if axis.extent.data % divisor == 0 and divisor % math.prod(sizes) == 0:
            sizes.insert(0, divisor // math.prod(sizes))
    if not sizes:
        return reduction
    sizes.insert(0, axis.extent.data // math.prod(sizes))
    parts = [variable(axis.data.name, size) for size in sizes]
    place = reduction.axes.index(axis)
    axes = [*reduction.axes[:place], *parts, *reduction.axes[place + 1 :]]
    return reduction.at({axis: index.row_major(parts, sizes)}, axes)
