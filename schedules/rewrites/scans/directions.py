"""Storing each recurrence in the order in which its neighbours go through time."""

from collections.abc import Sequence
from dataclasses import replace

from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import ONE, find, terms
from opkiln.dsl.ir.graph import Graph, Stage
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.recurrences import Recurrence, recurrences_of, reversed_in_time
from opkiln.schedules.rewrites.inlining import with_inlined


def align_recurrences(graph: Graph) -> Graph:
    """Undo the flips by which `te.scan`, which only goes forward, runs in reverse."""
    stages = list(graph.stages)
    for place in range(len(recurrences_of(stages))):
        recurrence = recurrences_of(stages)[place]
        if recurrence.length is not ONE and _is_read_backwards(recurrence, stages):
            flipped, views = reversed_in_time(recurrence)
            renewed = dict(zip(recurrence.stages, flipped.stages, strict=True))
            stages = [renewed.get(stage) or _through(stage, views) for stage in stages]
    return replace(graph, stages=tuple(stages))


def _through(stage: Stage, views: Sequence[Stage]) -> Stage:
    for view in views:
        stage = with_inlined(stage, view) if view.outputs[0] in stage.reads else stage
    return stage


def _is_read_backwards(recurrence: Recurrence, stages: Sequence[Stage]) -> bool:
    """Return whether more reads between it and other stages fall with time than rise with it."""
    own, total = set(recurrence.tensors), 0
    for stage in stages:
        for e in find(Op.LOAD, *stage.values):
            if stage in recurrence.stages and e.data not in own:
                slopes = [index.coefficient(i, stage.axes[0]) for i in e.args]
                total += sum(s.data in (1, -1) and s.data for s in slopes if s and s.op is Op.CONST)
            elif stage not in recurrence.stages and e.data in own:
                total += sum(
                    c for a, c in terms(e.args[0])[0].items() if a.op is Op.VAR and abs(c) == 1
                )
    return total < 0
