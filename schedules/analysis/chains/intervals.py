"""Bounds on floating-point values, as formulas of the greatest magnitudes that they are made of."""

import functools
import math
from collections.abc import Sequence, Set
from typing import NamedTuple

import numpy as np

from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import INDEX, Expr, Tensor, find, node, symbol, variable, walk
from opkiln.dsl.ir.numeric import Assume, evaluate, is_evaluable, typical_point, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.rewrite import rebuild, transform
from opkiln.dsl.ir.values import cast, const
from opkiln.schedules.analysis.chains.sinks import Domain
from opkiln.schedules.analysis.costs import elements

# These never fall as an operand rises, even when they are rounded.
_RISING = (
    *(Op.ADD, Op.MAX, Op.MIN, Op.CAST, Op.ROUNDED, Op.SQRT, Op.LOG, Op.LOG1P),
    *(Op.EXP, Op.EXP2, Op.EXP10, Op.TANH, Op.SIGMOID, Op.ERF),
)


class Interval(NamedTuple):
    low: Expr
    high: Expr

    @classmethod
    def hull(cls, values: Sequence[Expr]) -> "Interval":
        distinct = list(dict.fromkeys(values))
        return cls(functools.reduce(Op.MIN, distinct), functools.reduce(Op.MAX, distinct))

    def times(self, other: "Interval") -> "Interval":
        return Interval.hull([a * b for a in self for b in other])


class Intervals:
    """Bounds that hold at all points of a domain, provided that `assumptions` do.

    What is read from the tensors in `exact` is not bounded, and stands for itself.
    """

    def __init__(self, domain: Domain, exact: Set[Tensor]) -> None:
        self._domain, self._exact = domain, exact
        self._known: dict[Expr, Interval | None] = {}
        self._symbols: dict[Expr, Expr] = {}
        self._finite: list[Expr] = []

    def of(self, e: Expr) -> Interval | None:
        if e not in self._known:
            self._known[e] = self._derive(e)
        return self._known[e]

    def assumptions(self, condition: Expr) -> Expr:
        """Return the condition that the magnitudes under `condition` are finite."""
        parts = set(walk(condition))
        return logic.all_of(Op.LT(e, math.inf) for e in self._finite if e in parts)

    def magnitudes(self, condition: Expr) -> dict[Expr, Expr]:
        """Return each symbol in `condition`, with the value whose greatest magnitude it is."""
        used = set(find(Op.SYMBOL, condition))
        return {s: e for e, s in self._symbols.items() if s in used}

    def is_likely(self, condition: Expr) -> bool:
        """Return whether `condition` holds for data of magnitude 1."""

        def ordinary(e: Expr) -> Expr | None:
            if e.op in (Op.SYMBOL, Op.LOAD):
                return const(1, e.dtype)
            return e.args[0] if e.op is Op.ROUNDED else None

        (sample,) = transform([condition], ordinary)
        return is_evaluable(sample) and bool(np.all(evaluate(sample, typical_point(sample))))

    def _derive(self, e: Expr) -> Interval | None:
        is_exact = not e.reads.isdisjoint(self._exact)
        if not (e.free or e.reads) or (e.reads and e.reads <= self._exact):
            return Interval(e, e)
        if e.op is Op.CAST and e.args[0].dtype == INDEX and not e.reads:
            first, last = (index.extreme(e.args[0], e.free, upper=up) for up in (False, True))
            return Interval(cast(first, e.dtype), cast(last, e.dtype)) if first and last else None
        if e.op is Op.CAST and e.args[0].dtype == "bool":
            return Interval(const(0, e.dtype), const(1, e.dtype))
        if (sides := self._domain.factors(e)) and (found := self._all(sides)):
            low, high = found[0].times(found[1])
            # Twice the exact bound leaves room for the roundings of a sum.
            count = cast(Reduction.of(e).axes[0].extent * 2, e.dtype)
            return self._within(Op.MAX(-low, high) * count)
        if e.op is Op.DIV and e.args[1].op is not Op.CONST:
            found = self._all(e.args[:1])
            inverse = None if is_exact else self._measured(1 / e.args[1])
            return found[0].times(inverse) if found and inverse else None
        operands = e.args[1:] if e.op is Op.SELECT else e.args
        is_known = e.op in (*_RISING, Op.SUB, Op.MUL, Op.DIV, Op.SELECT, Op.FABS)
        if not is_known or any(arg.dtype not in ("float32", "float64") for arg in operands):
            return None if is_exact else self._measured(e)
        return _combined(e, found) if (found := self._all(operands)) else None

    def _all(self, operands: Sequence[Expr]) -> list[Interval]:
        found = [interval for interval in map(self.of, operands) if interval is not None]
        return found if len(found) == len(operands) else []

    def _measured(self, e: Expr) -> Interval | None:
        """Bound `e` by its greatest magnitude, unless finding that would mean a whole sweep."""
        if e.dtype not in FLOATS or self._domain.products([e]):
            return None
        if e not in self._symbols:
            self._symbols[e] = symbol("magnitude", e.dtype)
        return self._within(self._symbols[e])

    def _within(self, magnitude: Expr) -> Interval:
        self._finite.append(magnitude)
        return Interval(-magnitude, magnitude)


def _combined(e: Expr, operands: Sequence[Interval]) -> Interval:
    if e.op in _RISING:
        return Interval(*(rebuild(e, ends) for ends in zip(*operands, strict=True)))
    if e.op is Op.FABS:
        return Interval(const(0, e.dtype), Op.MAX(*map(Op.FABS, operands[0])))
    a, b = operands
    if e.op is Op.SUB:
        return Interval(a.low - b.high, a.high - b.low)
    return Interval.hull([*a, *b] if e.op is Op.SELECT else [e.op(x, y) for x in a for y in b])


def spread_out(e: Expr) -> tuple[Expr, list[Expr]]:
    """Return a value and axes that cover all values of `e`: its whole tensor, if that is less."""
    axes = [axis for axis in find(Op.VAR, e) if e.uses(axis)]
    read = e.args[0] if e.op is Op.CAST else e
    if read.op is Op.LOAD and elements(read.data, Assume.LONG) <= volume(axes, Assume.LONG):
        axes = [variable(f"i{i}", size) for i, size in enumerate(read.data.shape)]
        e = cast(node(Op.LOAD, read.dtype, tuple(axes), read.data), e.dtype)
    return e, axes
