"""A scatter that is added to a like sum, as a loss's labels are to its weights' gradient."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from opkiln.dsl.ir import logic
from opkiln.dsl.ir.bounds import least
from opkiln.dsl.ir.expr import TRUE, Expr, Tensor
from opkiln.dsl.ir.factors import Product
from opkiln.dsl.ir.graph import Graph, Stage, needed_stages
from opkiln.dsl.ir.numeric import Assume, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.values import select
from opkiln.schedules.analysis import scatters
from opkiln.schedules.analysis.stores import Store

# With fewer places than this for each element, the two sums are small beside the product.
_LEAST_PLACES = 2


def merge_scatters(graph: Graph) -> Graph:
    """Rewrite sum(a * x) + sum(b * x where c) as one sum, so that neither is stored."""
    if not any(_is_conditional_sum(stage.values[0]) for stage in graph.stages):
        return graph
    uses = Counter(tensor for stage in graph.stages for tensor in stage.reads)
    sums = {
        stage.outputs[0]: stage
        for stage in graph.stages
        if uses[stage.outputs[0]] == 1 and stage.values[0].op is Op.RESULT
        if Reduction.of(stage.values[0]).reducer.kind is Op.ADD
    }
    stages = [_merged(stage, sums) or stage for stage in graph.stages]
    if tuple(stages) == graph.stages:
        return graph
    return replace(graph, stages=needed_stages(stages, graph.results))


def _is_conditional_sum(e: Expr) -> bool:
    return e.op is Op.RESULT and Reduction.of(e).where is not TRUE


def _merged(stage: Stage, sums: Mapping[Tensor, Stage]) -> Stage | None:
    value, *others = stage.values
    if others or value.op is not Op.ADD or not value.reads <= sums.keys():
        return None
    here = Store.of(stage).indices
    if not all(e.op is Op.LOAD and e.args == here for e in value.args):
        return None
    elements = [sums[e.data].value_at(e.data, here) for e in value.args]
    if any(e.op is not Op.RESULT for e in elements):
        return None
    dense, sparse = sorted(map(Reduction.of, elements), key=lambda each: each.where is not TRUE)
    scatter = scatters.term_of(sparse.node, stage.axes)
    if dense.where is not TRUE or scatter is None or len(dense.axes) != len(sparse.axes):
        return None
    pairs = dict(zip(sparse.axes, dense.axes, strict=True))
    if any(own.extent.free or least(whole.extent - own.extent) < 0 for own, whole in pairs.items()):
        return None
    if volume(scatter.positions, Assume.STORED) < _LEAST_PLACES * volume(dense.axes, Assume.STORED):
        return None
    sparse = sparse.at(pairs, dense.axes)
    where = [*(logic.below(whole, own.extent) for own, whole in pairs.items()), sparse.where]
    first, second = Product.of(dense.sources[0]), Product.of(sparse.sources[0])
    shared = [f.value for f in first.factors if f in second.factors and not f.divides]
    once = [e for e in shared if [f.value for f in first.factors + second.factors].count(e) == 2]
    (common, a), (_, b) = (each.partition(once.__contains__) for each in (first, second))
    if not once or first.where is not TRUE:
        return None
    source = (a.value + select(logic.all_of(where), b.value, 0)) * common.value
    return replace(stage, values=replace(dense, sources=(source,)).results())
