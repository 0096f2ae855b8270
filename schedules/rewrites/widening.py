"""A long scattered sum cannot be taken in blocks, so it is taken in float64."""

from dataclasses import replace

from opkiln.dsl.ir.expr import Tensor
from opkiln.dsl.ir.graph import Graph, Stage
from opkiln.dsl.ir.numeric import volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction, reduce
from opkiln.dsl.ir.values import cast, load
from opkiln.schedules.analysis.scatters import has_scatter
from opkiln.schedules.analysis.stores import Store

_MANY_TERMS = 1 << 14
# Beyond this many outputs, clearing and converting them would cost more than the sum.
_MOST_OUTPUTS = 1 << 21


def widen_long_scatters(graph: Graph) -> Graph:
    return replace(graph, stages=tuple(part for stage in graph.stages for part in _widened(stage)))


def _widened(stage: Stage) -> list[Stage]:
    value = stage.values[0]
    if (
        value.op is not Op.RESULT
        or value.dtype != "float32"
        or not has_scatter(stage.axes, [value])
    ):
        return [stage]
    reduction = Reduction.of(value)
    is_long = volume(reduction.axes, _MANY_TERMS) >= _MANY_TERMS
    if reduction.reducer.kind is not Op.ADD or not is_long or volume(stage.axes) > _MOST_OUTPUTS:
        return [stage]
    wide = Tensor(stage.label, stage.outputs[0].shape, "float64")
    total = reduce(Op.ADD, cast(reduction.sources[0], wide.dtype), reduction.axes, reduction.where)
    narrowed = cast(load(wide, Store.of(stage).indices), value.dtype)
    return [Stage((wide,), stage.axes, (total,)), replace(stage, values=(narrowed,))]
