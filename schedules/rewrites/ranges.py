"""Short reductions whose length varies, as an adaptive pool's do, all get one length."""

from dataclasses import replace

from opkiln.dsl.ir import logic
from opkiln.dsl.ir.expr import Expr
from opkiln.dsl.ir.graph import Graph
from opkiln.dsl.ir.numeric import tight_bounds
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.rewrite import transform, with_extent

_ALWAYS_WORTH_PADDING = 8  # terms; like the 1.5 below, a rough estimate


def pad_short_ranges(graph: Graph) -> Graph:
    stages = (replace(s, values=tuple(transform(s.values, _fixed))) for s in graph.stages)
    return replace(graph, stages=tuple(stages))


def _fixed(e: Expr) -> Expr | None:
    if e.op is not Op.RESULT:
        return None
    reduction = Reduction.of(e)
    for place in range(len(reduction.axes)):
        axis = reduction.axes[place]
        if not axis.extent.free or axis.extent.reads:
            continue
        shortest, longest = tight_bounds(axis.extent)
        if longest <= max(_ALWAYS_WORTH_PADDING, 1.5 * shortest):
            fixed = with_extent(axis, int(longest))
            reduction = reduction.at({axis: fixed}, reduction.axes)
            if shortest < longest:
                where = logic.all_of([reduction.where, logic.below(fixed, axis.extent)])
                reduction = replace(reduction, where=where)
    return reduction.results()[e.data]
