"""The threads that share a reduction: they fold their own terms, and then each other's totals."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import ONE, TRUE, Expr, integer, node, tokens, variable
from opkiln.dsl.ir.numeric import Assume, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction, Values
from opkiln.dsl.ir.rewrite import replace as replace_nodes
from opkiln.schedules.analysis.costs import outer_reductions
from opkiln.schedules.analysis.strides import by_stride, leading_offset
from opkiln.schedules.cuda.kernels import Barrier, Do, Kernel, Statement
from opkiln.schedules.cuda.rules import maps
from opkiln.schedules.cuda.rules.threads import positions, serial, size_of
from opkiln.schedules.interface.gpu import WARP
from opkiln.schedules.lowering.memory import fetch, guarded, write

# These figures are rough estimates.
LEAST_TERMS = 32
_MOST_STEPS = 8  # whose loads are all under way at once


def shareable(values: Sequence[Expr]) -> list[Reduction]:
    """Return the long reductions whose terms may be dealt out in any order."""
    return [r for r in map(Reduction.of, outer_reductions(values)) if _is_shareable(r)]


def _is_shareable(reduction: Reduction) -> bool:
    is_box = all(k.extent.free.isdisjoint(tokens(reduction.axes)) for k in reduction.axes)
    is_long = volume(reduction.axes, Assume.SHARED) >= LEAST_TERMS
    return reduction.reducer.reorderable and is_box and is_long


class Lanes:
    """The threads of one row. Between two of them lie those of `apart - 1` other rows."""

    def __init__(self, kernel: Kernel, lane: Expr, apart: int = 1) -> None:
        self.kernel, self.lane, self.count, self.apart = kernel, lane, lane.extent.data, apart
        self.body: list[Statement] = []

    def hold(self, values: Sequence[Expr]) -> Values:
        """Compute `values` now in every thread, and return reads of them."""
        tensors = [self.kernel.new_private("held", 1, value.dtype) for value in values]
        self.body.append(serial([write(t, 0, v) for t, v in zip(tensors, values, strict=True)]))
        return tuple(fetch(tensor, 0) for tensor in tensors)

    def share(self, values: Sequence[Expr]) -> list[Expr]:
        """Return `values`, with each long reduction carried out by all the row's threads."""
        reductions = shareable(values) if self.count > 1 else []
        if not reductions:
            return list(values)
        results = [e for reduction in reductions for e in reduction.results()]
        totals = self._across_lanes(reductions, [e for r in reductions for e in self._own_terms(r)])
        return replace_nodes(values, dict(zip(results, totals, strict=True)))

    def _across_lanes(self, reductions: Sequence[Reduction], own: Sequence[Expr]) -> Values:
        def combine(a: Sequence[Expr], b: Sequence[Expr]) -> Values:
            totals = list[Expr]()
            for reducer in (reduction.reducer for reduction in reductions):
                part = slice(len(totals), len(totals) + reducer.arity)
                totals += reducer.combine(a[part], b[part])
            return tuple(totals)

        totals, near = self.hold(own), min(self.count, max(WARP // self.apart, 1))
        for bit in range(near.bit_length() - 1):
            others = [node(Op.SHUFFLE, t.dtype, (t, integer(self.apart << bit))) for t in totals]
            totals = self.hold(combine(totals, others))
        if (warps := self.count // near) == 1:
            return totals
        row, is_first = self.kernel.thread % self.apart, logic.is_zero(self.lane % near)
        exchanges = [self.kernel.new_shared("warps", warps * self.apart, t.dtype) for t in totals]
        place, pairs = self.lane // near * self.apart + row, zip(exchanges, totals, strict=True)
        self.body += [Do([write(each, place, t, is_first) for each, t in pairs]), Barrier()]
        parts = [
            tuple(fetch(each, n * self.apart + row) for each in exchanges) for n in range(warps)
        ]
        return self.hold(functools.reduce(combine, parts))

    def _own_terms(self, reduction: Reduction) -> Values:
        axes = by_stride(reduction.axes, leading_offset(reduction))
        roots = [reduction.where, *reduction.sources]
        width = maps.vector_widths(axes, roots, only_dense=True)[-1] if self.apart == 1 else 1
        vectors = size_of(axes) // width
        steps = index.ceildiv(vectors, self.count)
        is_brief = steps.op is Op.CONST and steps.data <= _MOST_STEPS
        step = variable(
            "step", steps if is_brief else index.ceildiv(vectors - self.lane, self.count)
        )
        element, place = variable("element", width), step * self.count + self.lane
        if is_brief:
            is_real = logic.below(place, vectors)
            where, *sources = guarded(roots, is_real)
            reduction = replace(
                reduction, where=logic.all_of([is_real, where]), sources=(*sources,)
            )
        own = reduction.at(positions(place * width + element, axes), [step, element])
        if step.extent is ONE or width == 1:
            return own.results()
        vector = replace(own, axes=(element,)).results()
        return replace(own, axes=(step,), sources=vector, where=TRUE).results()
