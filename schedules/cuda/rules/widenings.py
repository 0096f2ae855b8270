"""A copy of a narrow tensor in a wider type is not stored, so that tensor cores see the narrow."""

from dataclasses import dataclass, replace

from opkiln.dsl.dtypes import itemsize
from opkiln.dsl.ir.expr import find
from opkiln.dsl.ir.graph import Graph, Stage, needed_stages
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.recurrences import recurrences_of
from opkiln.schedules.analysis.costs import outer_reductions
from opkiln.schedules.analysis.narrowing import narrowed
from opkiln.schedules.interface.choices import Choices
from opkiln.schedules.rewrites.inlining import with_inlined


@dataclass(frozen=True)
class WideningConfig:
    inlined: bool


def inline_widenings(graph: Graph, choices: Choices) -> Graph:
    steps = {tensor for each in recurrences_of(graph.stages) for tensor in each.tensors}
    stages, changes = list(graph.stages), 0
    for position, stage in enumerate(stages):
        if _is_widening(stage) and stage.outputs[0] not in steps and steps.isdisjoint(stage.reads):
            for later, reader in enumerate(stages[position + 1 :], position + 1):
                if stage.outputs[0] in reader.reads and outer_reductions(reader.values):
                    stages[later], changes = with_inlined(reader, stage), changes + 1
    usual = WideningConfig(not choices.omits("widenings"))
    if not changes or not choices.pick("widenings", usual, inlined=(False, True)).inlined:
        return graph
    return replace(graph, stages=needed_stages(stages, graph.results))


def _is_widening(stage: Stage) -> bool:
    (value, *others), loads = stage.values, find(Op.LOAD, *stage.values)
    if others or len(loads) != 1 or outer_reductions([value]):
        return False
    dtype = loads[0].dtype
    return itemsize(dtype) < itemsize(value.dtype) and narrowed(value, dtype) is not None
