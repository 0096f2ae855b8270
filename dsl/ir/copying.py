"""Copies of stages that read and write other tensors, as one layer of a model is of another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from opkiln.dsl.ir.expr import Expr, Tensor, node, variable
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.rewrite import rebuild

_VAR, _LOAD = Op.VAR, Op.LOAD
_BINDERS = (Op.REDUCE, Op.RESULT)


def original_of(stage: Stage) -> Stage:
    """Return what `stage` is a copy of, or itself. One analysis of their form serves both."""
    return stage.memo.get(original_of, stage)


@dataclass(frozen=True)
class Copied:
    stages: list[Stage]
    tensors: dict[Tensor, Tensor]  # by the original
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
        renamed = dict(tensors)
        for old in (t for stage in self.stages for t in stage.outputs if t not in renamed):
            name = texts.get(old.name, old.name)
            renamed[old] = Tensor(name, old.shape, old.dtype, declared=old.declared)
        nodes: dict[Expr, Expr] = {}
        for e in self._nodes:
            args = tuple([nodes.get(arg, arg) for arg in e.args])
            if e.op is _VAR:
                nodes[e] = variable(e.data.name, args[0])
            elif e.op is _LOAD:
                nodes[e] = node(_LOAD, e.dtype, args, renamed.get(e.data, e.data))
            else:
                nodes[e] = rebuild(e, args)
        stages = [
            Stage(
                tuple([renamed[tensor] for tensor in stage.outputs]),
                tuple([nodes[axis] for axis in stage.axes]),
                tuple([nodes.get(value, value) for value in stage.values]),
                tuple([texts.get(note, note) for note in stage.notes]),
            )
            for stage in self.stages
        ]
        for copy, original in zip(stages, self.stages, strict=True):
            copy.memo[original_of] = original
        return Copied(stages, renamed, nodes)
