"""A long scattered sum cannot be taken in blocks, so it is taken in float64."""

from dataclasses import replace

from opkiln.dsl.ir.expr import Tensor
from opkiln.dsl.ir.graph import Graph, Stage
from opkiln.dsl.ir.numeric import Assume, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction, reduce
from opkiln.dsl.ir.values import cast, load
from opkiln.schedules.analysis.scatters import has_scatter
from opkiln.schedules.analysis.stores import Store

# These thresholds are rough estimates.
_MANY_TERMS = 1 << 14
# Beyond this many outputs, clearing and converting them would cost more than the sum.
_MOST_OUTPUTS = 1 << 21


def widen_long_scatters(graph: Graph) -> Graph:
    return replace(graph, stages=tuple(part for stage in graph.stages for part in _widened(stage)))


def _widened(stage: Stage) -> list[Stage]:
    value = stage.values[0]
    is_result = value.op is Op.RESULT and value.dtype == "float32"
    if not is_result or not has_scatter(stage.axes, [value]):
        return [stage]
    reduction = Reduction.of(value)
    is_long = volume(reduction.axes, Assume.LONGEST) >= _MANY_TERMS
    if reduction.reducer.kind is not Op.ADD or not is_long or volume(stage.axes) > _MOST_OUTPUTS:
        return [stage]
    wide = Tensor(stage.label, stage.outputs[0].shape, "float64")
    total = reduce(Op.ADD, cast(reduction.sources[0], wide.dtype), reduction.axes, reduction.where)
    narrowed = cast(load(wide, Store.of(stage).indices), value.dtype)
    return [Stage((wide,), stage.axes, (total,)), replace(stage, values=(narrowed,))]
