"""Rewrites that make recurrences, turn them round, cut them into chunks, or leave them alone."""

from collections.abc import Callable
from dataclasses import replace

from opkiln.dsl.ir.graph import Graph
from opkiln.dsl.ir.recurrences import cycles_of, flattened, in_units
from opkiln.dsl.ir.verify import verified
from opkiln.schedules.analysis.scans.units import Scan
from opkiln.schedules.interface.choices import Choices


def outside_scans(graph: Graph, *rewrites: Callable[[Graph], Graph]) -> Graph:
    """Apply rewrites that know nothing of time to the stages that are in no recurrence."""
    for rewrite in rewrites:
        graph = verified(_outside(graph, rewrite), rewrite.__name__)
    return graph


def if_chosen(
    graph: Graph, rewrite: Callable[[Graph], Graph], choices: Choices, rule: str, field: str
) -> Graph:
    """Apply a rewrite, which is a decision if it changes anything."""
    changed = outside_scans(graph, rewrite)
    is_taken = set(changed.stages) != set(graph.stages) and choices.switch(rule, field)
    return changed if is_taken else graph


def _outside(graph: Graph, rewrite: Callable[[Graph], Graph]) -> Graph:
    hidden = [stage for cycle in cycles_of(graph.stages) for stage in cycle]
    hidden += [stage for stage in graph.stages if isinstance(stage, Scan)]
    if not hidden:
        return rewrite(graph)
    others = tuple(stage for stage in graph.stages if stage not in hidden)
    made = tuple(tensor for stage in hidden for tensor in stage.outputs)
    read = [t for stage in others for t in stage.outputs if any(t in s.reads for s in hidden)]
    ends = tuple(dict.fromkeys([*graph.outputs, *read]))
    rest = rewrite(replace(graph, inputs=graph.inputs + made, outputs=ends, stages=others))
    return replace(graph, stages=flattened(in_units([*rest.stages, *hidden])))
