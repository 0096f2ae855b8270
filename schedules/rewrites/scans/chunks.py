"""Cutting a long recurrence with little beside it into chunks that run side by side.

A first pass sums up each chunk, a short recurrence carries those along, and a last pass takes each
chunk's steps from the right start. That needs a step that is associative, or linear in its state.
"""

from dataclasses import replace

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import Expr, Tensor, symbol, variable
from opkiln.dsl.ir.graph import Graph, Stage
from opkiln.dsl.ir.numeric import Assume, typical, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.recurrences import Recurrence, flattened, in_units
from opkiln.dsl.ir.reductions import Reduction, reduce
from opkiln.dsl.ir.rewrite import replace as replace_nodes
from opkiln.dsl.ir.rewrite import substitute
from opkiln.dsl.ir.values import const, load, select
from opkiln.schedules.analysis.scans.laws import Step, scaled
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.rewrites.inlining import with_inlined

_LEAST_CHUNKS = 4


def cut_into_chunks(graph: Graph, enough: int, length: int) -> Graph:
    """Cut into chunks of `length` each recurrence that has fewer than `enough` sequences."""
    stages, views = list[Stage](), list[Stage]()
    for unit in in_units(graph.stages):
        own = list(flattened([unit]))
        for view in views:
            own = [with_inlined(s, view) if view.outputs[0] in s.reads else s for s in own]
        step = Step.of(Recurrence(tuple(own))) if isinstance(unit, Recurrence) else None
        is_long = step and typical(own[0].axes[0].extent, Assume.LONGEST) >= _LEAST_CHUNKS * length
        is_alone = is_long and volume(own[0].axes[1:]) < enough
        if step and is_alone and (made := _Chunks(step, length).stages()):
            *own, view = made
            views.append(view)
            own += [view] if view.outputs[0] in graph.results else []
        stages += own
    return replace(graph, stages=tuple(stages)) if views else graph


class _Chunks:
    def __init__(self, step: Step, length: int) -> None:
        self.step, self.time, self.length = step, step.stage.axes[0], length
        self.others, self.here = step.stage.axes[1:], Store.of(step.stage).indices[1:]
        self.chunk = variable("chunk", index.ceildiv(self.time.extent, length))
        self.inner = variable(self.time.data.name, length)
        position = self.chunk * length + self.inner
        self.moved, self.is_real = {self.time: position}, logic.below(position, self.time.extent)

    def stages(self) -> list[Stage]:
        """Return the new stages and then a view for the old one; or none, if no law holds."""
        if not (made := self._associative() or self._linear()):
            return []
        carried, (state,) = made[-1].outputs[0], self.step.stage.outputs
        start = load(carried, [self.chunk + self.step.back, *self.here])
        has_start = logic.within(self.chunk + self.step.back, self.chunk.extent)
        steps = self._steps(select(has_start, start, 0))
        place = [self.time % self.length, self.time // self.length, *self.here]
        view = Stage((state,), self.step.stage.axes, (load(steps.outputs[0], place),))
        return [*made, steps, view]

    def _stage(self, lead: list[Expr], value: Expr) -> Stage:
        axes = (*lead, *self.others)
        tensor = Tensor(self.step.stage.label, tuple(axis.extent for axis in axes), value.dtype)
        return Stage((tensor,), axes, (value,))

    def _steps(self, start: Expr) -> Stage:
        """Return the recurrence within each chunk, from `start`. Past the end it stands still."""
        blank = self._stage([self.inner, self.chunk], self.step.later)
        earlier = self.inner + self.step.back
        own = load(blank.outputs[0], [earlier, self.chunk, *self.here])
        held = symbol("held", own.dtype)
        later = replace_nodes([self.step.later], {self.step.previous: held})[0]
        value = substitute(select(self.step.is_first, self.step.first, later), self.moved)
        previous = select(logic.within(earlier, self.length), own, start)
        return replace(blank, values=(substitute(value, {held: previous}),))

    def _carried(self, combine: Expr, held: Expr, start: Expr) -> Stage:
        blank = self._stage([self.chunk], combine)
        earlier = self.chunk + self.step.back
        own = load(blank.outputs[0], [earlier, *self.here])
        previous = select(logic.within(earlier, self.chunk.extent), own, start)
        return replace(blank, values=(substitute(combine, {held: previous}),))

    def _associative(self) -> list[Stage]:
        if (found := self.step.as_fold()) is None:
            return []
        reducer, term = found[0], substitute(found[1], self.moved)
        (a,) = reducer.left
        (total,) = Reduction(reducer, (self.inner,), (term,), self.is_real).results()
        totals = self._stage([self.chunk], total)
        (combine,) = reducer.combine([a], [load(totals.outputs[0], [self.chunk, *self.here])])
        return [totals, self._carried(combine, a, reducer.identity[0])]

    def _linear(self) -> list[Stage]:
        later = self.step.later
        if (slope := self.step.slope()) is None:
            return []
        factor = substitute(slope, self.moved)
        factors = self._stage([self.chunk], reduce(Op.MUL, factor, [self.inner], self.is_real))
        from_zero = self._steps(const(0, later.dtype))
        end = 0 if self.step.back > 0 else self.length - 1
        ends = self._stage([self.chunk], load(from_zero.outputs[0], [end, self.chunk, *self.here]))
        held = symbol("held", later.dtype)
        scale, rest = (
            load(stage.outputs[0], [self.chunk, *self.here]) for stage in (factors, ends)
        )
        combine = scaled(held, scale) + rest
        return [factors, from_zero, ends, self._carried(combine, held, const(0, later.dtype))]
