"""Copies of stages that read and write other tensors, as one layer of a model is of another."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from opkiln.dsl.ir.expr import INDEX, Expr, Tensor, node, variable
from opkiln.dsl.ir.graph import Graph, Stage
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.rewrite import rebuild

_VAR, _LOAD = Op.VAR, Op.LOAD
_ORDERED = (INDEX, "bool")  # the types whose canonical forms sort their operands
_BINDERS = (Op.REDUCE, Op.RESULT)


def original_of(stage: Stage) -> Stage:
    """Return what `stage` is a copy of, or itself. One analysis of their form serves both."""
    return stage.memo.get(original_of, stage)


def renaming_of(stage: Stage) -> Mapping[Any, Any]:
    """Return the tensors and the variables' tokens of a copy, by those of its original."""
    return stage.memo[renaming_of]


def each_stage(graph: Graph, rewrite: Callable[[Stage], list[Stage]]) -> Graph:
    """Replace each stage with its `rewrite`. Copies of one that stays as it is are not tried."""
    stages, kept = list[Stage](), set[Stage]()
    for stage in graph.stages:
        stages += (made := [stage] if original_of(stage) in kept else rewrite(stage))
        if made == [stage]:
            kept.add(original_of(stage))
    return replace(graph, stages=tuple(stages))


@dataclass(frozen=True)
class Copied:
    stages: list[Stage]
    renaming: Mapping[Any, Any]  # its tensors and tokens, by the original's
    nodes: dict[Expr, Expr]  # likewise, for those that differ


class Copier:
    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages = stages
        found: set[Expr] = set()
        pending = [e for stage in stages for e in (*stage.axes, *stage.values)]
        while pending:
            if (e := pending.pop()) not in found and (e.free or e.reads or e.op in _BINDERS):
                found.add(e)
                pending += e.args
        # Canonical forms are sorted by age, so the copies are made in the same order.
        self._nodes = sorted(found, key=lambda e: e.serial)

    def copy(self, tensors: Mapping[Tensor, Tensor], texts: Mapping[str, str]) -> Copied:
        """Return the stages with `tensors` replaced. Variables and the other outputs are new.

        No two may be replaced by one. `texts` replaces names and notes.
        """
        renamed: dict[Any, Any] = dict(tensors)
        for old in (t for stage in self.stages for t in stage.outputs if t not in renamed):
            name = texts.get(old.name, old.name)
            renamed[old] = Tensor(name, old.shape, old.dtype, declared=old.declared)
        nodes: dict[Expr, Expr] = {}
        for e in self._nodes:
            args = tuple(map(nodes.get, e.args, e.args))
            if e.op is _VAR:
                nodes[e] = variable(e.data.name, args[0])
                renamed[e.data] = nodes[e].data
            elif e.op is _LOAD:
                nodes[e] = node(_LOAD, e.dtype, args, renamed.get(e.data, e.data))
            elif e.dtype in _ORDERED:
                nodes[e] = rebuild(e, args)
            else:
                nodes[e] = node(e.op, e.dtype, args, e.data)
        stages = [
            Stage(
                tuple(map(renamed.__getitem__, stage.outputs)),
                tuple(map(nodes.__getitem__, stage.axes)),
                tuple(map(nodes.get, stage.values, stage.values)),
                tuple(map(texts.get, stage.notes, stage.notes)),
            )
            for stage in self.stages
        ]
        for copy, original in zip(stages, self.stages, strict=True):
            copy.memo.update({original_of: original, renaming_of: renamed})
        return Copied(stages, renamed, nodes)
