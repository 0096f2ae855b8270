"""A large window that only sums, or only takes a maximum, is folded one axis at a time."""

from dataclasses import replace

from opkiln.dsl.ir.expr import ONE, ZERO, Tensor
from opkiln.dsl.ir.graph import Graph, Stage
from opkiln.dsl.ir.numeric import volume
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.rewrite import replace as replace_nodes
from opkiln.dsl.ir.values import load, select
from opkiln.schedules.analysis.costs import outer_reductions
from opkiln.schedules.analysis.windows import region_of

# These figures are rough estimates.
# What writing and reading the rows' results costs, in terms of the window.
_OVERHEAD = 4
_WORTH_IT = 0.75  # of the unseparated window's cost


def separate_windows(graph: Graph) -> Graph:
    return replace(
        graph, stages=tuple(part for stage in graph.stages for part in _separated(stage))
    )


def _separated(stage: Stage) -> list[Stage]:
    nodes = outer_reductions(stage.values)
    if len(nodes) != 1:
        return [stage]
    reduction = Reduction.of(nodes[0])
    is_free = reduction.reducer.kind is not None and reduction.reducer.reorderable
    if not is_free or len(reduction.axes) < 2 or any(k.extent.free for k in reduction.axes):
        return [stage]
    term = select(reduction.where, reduction.sources[0], reduction.reducer.identity[0])
    for place, axis in enumerate(stage.axes):
        for tap in reduction.axes if term.uses(axis) else ():
            region = region_of(term, [axis, tap])
            others = [k for k in reduction.axes if k is not tap]
            after = volume(region.axes) * (volume(others) + _OVERHEAD) + volume([axis, tap])
            pays = after <= _WORTH_IT * volume([axis, *reduction.axes])
            if len(region.axes) > 1 or not term.uses(tap) or not pays:
                continue
            axes = (*stage.axes[:place], *region.axes, *stage.axes[place + 1 :])
            rows = Tensor(
                f"{stage.outputs[0].name}_rows", tuple(a.extent for a in axes), term.dtype
            )
            first = Stage((rows,), axes, reduction.over(others, [region.value]).results())
            here = [
                region.positions[0] if a in region.axes else ZERO if a.extent is ONE else a
                for a in axes
            ]
            total = reduction.over([tap], [load(rows, here)]).results()
            values = replace_nodes(stage.values, {reduction.results()[0]: total[0]})
            return [*_separated(first), replace(stage, values=tuple(values))]
    return [stage]
