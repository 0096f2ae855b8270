"""Merging stages of one shape, so that they share a launch and what they read."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from opkiln.dsl.ir.expr import Expr, Tensor, find
from opkiln.dsl.ir.graph import Graph, Stage
from opkiln.dsl.ir.numeric import volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.rewrite import substitute_all
from opkiln.schedules.analysis.costs import cost, elements, occurrences, outer_reductions
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.rewrites.inlining import with_inlined

# These figures are rough estimates.
_MOST_OUTPUTS, _MOST_NODES = 6, 400
_BRIEF = 1 << 22  # operations, which take less time than a launch
_REACH = 32  # stages


def merge(graph: Graph, stands_alone: Callable[[Stage], bool]) -> Graph:
    """Move each stage up into an earlier one, or that one down into it, where both gain."""
    stages: list[Stage] = []
    for stage in graph.stages:
        stages.append(stage)
        if not graph.statuses.keys().isdisjoint(stage.outputs) or stands_alone(stage):
            continue
        for place in reversed(range(max(len(stages) - _REACH, 0), len(stages) - 1)):
            earlier, between = stages[place], stages[place + 1 : -1]
            if not graph.statuses.keys().isdisjoint(earlier.outputs):
                break  # nothing may run before a check that it relies on
            may_rise = all(stage.reads.isdisjoint(other.outputs) for other in between)
            may_sink = all(other.reads.isdisjoint(earlier.outputs) for other in between)
            if not (may_rise or may_sink) or stands_alone(earlier):
                continue
            if (both := _merged(earlier, stage)) is not None and not stands_alone(both):
                stages[place:] = [both, *between] if may_rise else [*between, both]
                break
    if len(stages) == len(graph.stages):
        return graph
    needed, old = set(graph.results).union(*(stage.reads for stage in stages)), set(graph.stages)
    return replace(graph, stages=tuple(s if s in old else s.only(needed) for s in stages))


def _merged(first: Stage, second: Stage) -> Stage | None:
    if [axis.extent for axis in first.axes] != [axis.extent for axis in second.axes]:
        return None
    values = substitute_all(second.values, dict(zip(second.axes, first.axes, strict=True)))
    second = replace(second, axes=first.axes, values=tuple(values))
    if any(not k.extent.reads.isdisjoint(first.outputs) for k in find(Op.VAR, *values)):
        return None
    own = Store.of(first).indices
    reads = [e for e in find(Op.LOAD, *values) if e.data in first.outputs]
    if any(e.args not in (own, first.axes) for e in reads):
        return None
    is_nested = any(not e.reads.isdisjoint(first.outputs) for e in outer_reductions(values))
    if is_nested or not _gains(first, second, bool(reads)):
        return None
    second = with_inlined(second, first)
    both = Stage(first.outputs + second.outputs, first.axes, first.values + second.values)
    is_small = (
        len(both.outputs) <= _MOST_OUTPUTS and len([*occurrences(both.values)]) <= _MOST_NODES
    )
    return replace(both, notes=second.notes) if is_small else None


def _gains(first: Stage, second: Stage, is_dependent: bool) -> bool:
    loops = [_loops(first.values), _loops(second.values)]
    if loops[1] and loops[0] != loops[1]:
        return False
    is_brief = all(volume(s.axes) * cost(s.values) <= _BRIEF for s in (first, second))
    shared = _largest(first) & _largest(second)
    return is_dependent or (loops[0] == loops[1] and (is_brief or bool(shared)))


def _loops(values: Sequence[Expr]) -> set[tuple[Expr, ...]]:
    return {tuple(k.extent for k in Reduction.of(e).axes) for e in outer_reductions(values)}


def _largest(stage: Stage) -> set[Tensor]:
    most = max(map(elements, stage.reads), default=0)
    return {tensor for tensor in stage.reads if 4 * elements(tensor) > most}
