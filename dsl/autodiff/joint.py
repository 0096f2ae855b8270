"""The forward and backward passes as one graph, to be cut apart at the tensors that are saved."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tvm import te

from opkiln.dsl import marks
from opkiln.dsl.autodiff.hoisting import hoisted
from opkiln.dsl.autodiff.reverse import ReversePass
from opkiln.dsl.ir.expr import ONE, ZERO, Expr, Tensor
from opkiln.dsl.ir.graph import Stage, needed_stages
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.recurrences import in_units, stages_of
from opkiln.dsl.ir.values import load
from opkiln.dsl.te.writer import Writer


class Label(NamedTuple):
    """Names a forward tensor, alike in every trace of a function that has the same stages."""

    kind: tuple[Any, ...]  # its stage's name, its rank and dtype, and the reducer if there is one
    place: int  # among those of its kind
    count: int  # type: ignore[assignment]
    aid: int | None = None  # if it is one of the tensors that only that one's gradient needs


class JointPass(ReversePass):
    """`labels` has the forward tensors that may be saved, and grows as `gradients` runs."""

    def __init__(self, outputs: list[te.Tensor], inputs: list[te.Tensor]) -> None:
        self._replaced: dict[Tensor, Stage] = {}
        self._aids = Counter[Tensor]()
        super().__init__(outputs, inputs)
        # Reads are checked in the forward pass, so the backward one need not keep its stages.
        self.writer.sources = []
        kinds = {t: _kind(s, t) for s in self.forward if not self._is_view(s) for t in s.outputs}
        counts, seen = Counter(kinds.values()), Counter[Any]()
        self.labels: dict[Tensor, Label] = {}
        for tensor, kind in kinds.items():
            self.labels[tensor] = Label(kind, seen[kind], counts[kind])
            seen[kind] += 1

    @property
    def stages(self) -> list[Stage]:
        """Return every stage that has been read, in an order in which they can run."""
        done, ordered = set[Stage](), []
        writers = {t: stage for stage in self.reader.stages for t in stage.outputs}
        for stage in self.reader.stages:
            own = self._replaced.get(stage.outputs[0], stage)
            sums = [writers[t] for t in own.reads if own is not stage and t in self._sums]
            ordered += [each for each in (*sums, own) if each not in done]
            done.update(sums)
        return ordered

    def declared(
        self, wanted: Sequence[Tensor], given: Mapping[Tensor, te.Tensor]
    ) -> list[te.Tensor]:
        """Declare `wanted`, reading `given` in place of computing those."""
        given = {t: marks.standing_for(saved, t.declared) for t, saved in given.items()}
        writer = Writer({**self.writer.tensors, **given}, self.writer.dimensions, [])
        open_stages = [s for s in self.stages if not given.keys() >= set(s.outputs)]
        changed = set(given) | self._replaced.keys()
        for unit in in_units(needed_stages(open_stages, wanted)):
            outputs = {tensor for stage in stages_of(unit) for tensor in stage.outputs}
            touched = outputs.union(*(stage.reads for stage in stages_of(unit)))
            if not changed.isdisjoint(touched) or not writer.tensors.keys() >= outputs:
                writer.write(unit)
                writer.tensors |= given
                changed |= outputs
        return [writer.tensors[tensor] for tensor in wanted]

    def _forward_stages(self) -> list[Stage]:
        stages, read = list[Stage](), list(self.reader.stages)
        writers = {tensor: stage for stage in read for tensor in stage.outputs}
        self._sums = set[Tensor]()
        for stage in read:
            is_known = all(tensor in self.writer.tensors for tensor in stage.outputs)
            if not is_known:
                self.writer.write(stage)  # a part of a te operation
            may_move = is_known and stage not in self.reader.scans
            if may_move and (found := hoisted(stage, writers, self._is_plain)):
                name, here = (
                    f"{stage.label}_sum",
                    [ZERO if a.extent is ONE else a for a in stage.axes],
                )
                (written,) = self._add_stage(name, stage.axes, found[:1], ())
                (total,) = self.reader.read([self.writer.tensors[written]])
                stages += [s for s in self.reader.stages if total in s.outputs]
                stage = replace(stage, values=(found[1].scaling(load(total, here)),))
                self._replaced[stage.outputs[0]] = stage
                self._sums.add(total)
            stages.append(stage)
        return stages

    def _store(
        self, stage: Stage, values: Sequence[Expr], more_axes: Sequence[Expr] = (), *notes: str
    ) -> list[Expr]:
        loads, parent = super()._store(stage, values, more_axes, *notes), stage.outputs[0]
        for e in loads:
            (tensor,) = self.reader.read([self.writer.tensors[e.data]])
            if parent in self.labels:
                self.labels[tensor] = self.labels[parent]._replace(aid=self._aids[parent])
                self._aids[parent] += 1
        return loads

    def _is_plain(self, stage: Stage) -> bool:
        keys = (marks.STOP_GRADIENT, marks.CUSTOM_GRADIENT)
        is_marked = any(self.reader.mark(stage, key) is not None for key in keys)
        return not is_marked and stage not in self.reader.scans

    def _is_view(self, stage: Stage) -> bool:
        """Return whether the stage only moves elements. Such stages come and go with the sizes."""
        return stage.values[0].op is Op.LOAD and self.reader.extern_of(stage) is None


def _kind(stage: Stage, tensor: Tensor) -> tuple[Any, ...]:
    value = stage.values[stage.outputs.index(tensor)]
    reducer = (str(value.args[0].data.kind), value.data) if value.op is Op.RESULT else None
    return tensor.name, len(tensor.shape), tensor.dtype, reducer
