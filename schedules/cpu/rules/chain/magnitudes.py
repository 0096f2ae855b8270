"""The step before a sweep that finds how large its operands are, to tell what may be left out."""

import functools

from opkiln.dsl.ir import index
from opkiln.dsl.ir.expr import Expr, Tensor, variable
from opkiln.dsl.ir.numeric import Assume, typical
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import reduce
from opkiln.dsl.ir.rewrite import substitute
from opkiln.dsl.ir.values import load
from opkiln.schedules.analysis.chains.intervals import spread_out
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.analysis.strides import by_stride, principal_offset
from opkiln.schedules.cpu.rules.chain.frame import Frame
from opkiln.schedules.cpu.rules.grouping import ENOUGH_TILES
from opkiln.schedules.cpu.statements import Statement, loops


class Magnitudes:
    def __init__(self, frame: Frame) -> None:
        self._frame, self._part = frame, variable("part", ENOUGH_TILES)
        self._known: dict[Expr, Expr] = {}
        self._nests: list[Statement] = []

    def greatest(self, e: Expr) -> Expr:
        """Return the greatest magnitude of `e` over its variables, or NaN if it ever is one."""
        if e not in self._known:
            value, axes = spread_out(e)
            axes = by_stride(axes, principal_offset(value))
            long = (a for a in axes if typical(a.extent, Assume.SMALL) >= ENOUGH_TILES)
            if (cut := next(long, axes[-1] if axes else None)) is not None:
                size = index.ceildiv(cut.extent, ENOUGH_TILES)
                own = variable(cut.data.name, index.minimum(size, cut.extent - self._part * size))
                value = substitute(value, {cut: self._part * size + own})
                axes[axes.index(cut)] = own
            parts = Tensor("magnitude", (self._part.extent,), e.dtype)
            store = Store.single(parts, [self._part], reduce(Op.MAX, Op.FABS(value), axes))
            self._nests.append(self._frame.nest([], store))
            each = [load(parts, [part]) for part in range(ENOUGH_TILES)]
            self._known[e] = functools.reduce(Op.MAX, each)
        return self._known[e]

    def add_step(self) -> None:
        if self._nests:
            self._frame.builder.add_step(loops([self._part], self._nests, parallel=True))
