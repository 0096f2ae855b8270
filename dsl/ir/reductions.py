"""Reducers, and reductions as expressions."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.bounds import greatest
from opkiln.dsl.ir.expr import FALSE, ONE, TRUE, Expr, node, symbol, variable
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.rewrite import substitute_all
from opkiln.dsl.ir.values import apply, const, is_nan, select

Values = tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Reducer:
    kind: Op | None  # ADD, MUL, MAX or MIN; None for any other
    left: Values  # symbols for what has been folded so far
    right: Values  # symbols for the next element
    results: Values
    identity: Values
    reorderable: bool  # else elements are folded one by one in row-major order
    # The same in fewer operations, if the last value is known to grow from `left` to `right`.
    when_rising: "Reducer | None" = None
    is_factorable: bool = False  # no user wrote this sum, so a factor may move out of it

    @property
    def arity(self) -> int:
        return len(self.results)

    def combine(self, a: Sequence[Expr], b: Sequence[Expr]) -> Values:
        operands = dict(zip((*self.left, *self.right), (*a, *b), strict=True))
        return tuple(substitute_all(self.results, operands))

    def fold(self, total: Sequence[Expr], element: Sequence[Expr], where: Expr) -> Values:
        """Combine `total` with `element` where `where` holds."""
        if self.kind is not None:
            return self.combine(total, [select(where, element[0], self.identity[0])])
        combined = self.combine(total, element)
        return tuple(select(where, new, old) for new, old in zip(combined, total, strict=True))


def _worst(kind: Op, dtype: str) -> Expr:
    if dtype in FLOATS:
        return const(-math.inf if kind is Op.MAX else math.inf, dtype)
    if dtype == "bool":
        return const(kind is Op.MIN, dtype)
    return const(np.iinfo(dtype).min if kind is Op.MAX else np.iinfo(dtype).max, dtype)


@functools.cache
def builtin(kind: Op, dtype: str) -> Reducer:
    a, b = symbol("a", dtype), symbol("b", dtype)
    identity = _worst(kind, dtype) if kind in (Op.MAX, Op.MIN) else const(kind is Op.MUL, dtype)
    if dtype == "bool":
        result = (logic.any_of if kind in (Op.MAX, Op.ADD) else logic.all_of)([a, b])
    else:
        result = apply(kind, a, b)
    return Reducer(kind, (a,), (b,), (result,), (identity,), reorderable=True)


@functools.cache
def gradient_sum(dtype: str) -> Reducer:
    return replace(builtin(Op.ADD, dtype), is_factorable=True)


def is_factorable(e: Expr) -> bool:
    return e.op in (Op.RESULT, Op.REDUCE) and Reduction.of(e).reducer.is_factorable


@functools.cache
def first_extreme(kind: Op, dtype: str, position_dtype: str) -> Reducer:
    """Return the reducer of (value, position) that finds the first extreme. NaN comes first."""
    a, i, b, j = (symbol(n, t) for n, t in zip("aibj", [dtype, position_dtype] * 2, strict=True))
    is_earlier = Op.LT(i, j)
    wins = logic.any_of(
        [
            Op.LT(b, a) if kind is Op.MAX else Op.LT(a, b),
            logic.all_of([Op.EQ(a, b), is_earlier]),
            logic.all_of([is_nan(a), logic.any_of([logic.negate(is_nan(b)), is_earlier])]),
        ]
    )
    identity = (_worst(kind, dtype), _worst(Op.MIN, position_dtype))
    results = (select(wins, a, b), select(wins, i, j))
    general = Reducer(None, (a, i), (b, j), results, identity, reorderable=True)
    is_as_good = Op.LE(b, a) if kind is Op.MAX else Op.LE(a, b)
    loses = logic.all_of([logic.negate(is_as_good), logic.negate(is_nan(a))])
    # The identity has the greatest position, and so gives way on a tie.
    rising = (select(loses, b, a), select(loses, j, Op.MIN(i, j)))
    return replace(general, when_rising=replace(general, results=rising))


@dataclass(frozen=True)
class Reduction:
    """The parts of a reduce node. An axis's extent may depend on the axes before it."""

    reducer: Reducer
    axes: Values
    sources: Values
    where: Expr = TRUE

    @classmethod
    def of(cls, e: Expr) -> "Reduction":
        """Take apart a reduce node, or the one that a result belongs to."""
        e = e.args[0] if e.op is Op.RESULT else e
        split = 1 + e.data.arity
        return cls(e.data, e.args[split:], e.args[1:split], e.args[0])

    @property
    def node(self) -> Expr:
        args = (self.where, *self.sources, *self.axes)
        return node(Op.REDUCE, self.sources[0].dtype, args, self.reducer)

    def results(self) -> Values:
        identity = self.reducer.identity
        if self.where is FALSE or any(greatest(axis.extent) <= 0 for axis in self.axes):
            return identity
        if unit := {axis: 0 for axis in self.axes if axis.extent is ONE}:
            return self.at(unit).results()
        if self.axes:
            whole = self.node
            return tuple(node(Op.RESULT, s.dtype, (whole,), i) for i, s in enumerate(self.sources))
        if self.reducer.kind is None:
            return self.reducer.fold(identity, self.sources, self.where)
        return (select(self.where, self.sources[0], identity[0]),)

    def at(
        self, positions: Mapping[Expr, Expr | int], axes: Sequence[Expr] | None = None
    ) -> "Reduction":
        """Substitute `positions`, and reduce over `axes`: by default, those that are left."""
        if axes is None:
            axes = [axis for axis in self.axes if axis not in positions]
        where, *parts = substitute_all([self.where, *self.sources, *axes], positions)
        arity = self.reducer.arity
        return Reduction(self.reducer, tuple(parts[arity:]), tuple(parts[:arity]), where)

    def over(self, axes: Sequence[Expr], sources: Sequence[Expr]) -> "Reduction":
        """Return a reduction by the same reducer of other sources over other axes."""
        return Reduction(self.reducer, tuple(axes), tuple(sources))

    def unrolled(self) -> Values:
        """Return the results with every term written out. The extents must be constant."""
        if not self.axes:
            return self.results()
        if not self.reducer.reorderable:
            total = self.reducer.identity
            for point in itertools.product(*(range(axis.extent.data) for axis in self.axes)):
                element = self.at(dict(zip(self.axes, point, strict=True)))
                total = self.reducer.fold(total, element.sources, element.where)
            return total
        # Axis by axis, so that neighbouring windows share their rows' partial results.
        first = self.axes[0]
        outer = [c for c in logic.conjuncts(self.where) if not any(map(c.uses, self.axes[1:]))]
        inner = logic.all_of(c for c in logic.conjuncts(self.where) if c not in outer)
        parts = []
        for position in range(first.extent.data):
            (where,) = substitute_all([logic.all_of(outer)], {first: position})
            if where is not FALSE:
                part = replace(self, where=inner).at({first: position}).unrolled()
                pairs = zip(part, self.reducer.identity, strict=True)
                parts.append(tuple(select(where, value, identity) for value, identity in pairs))
        return functools.reduce(self.reducer.combine, parts) if parts else self.reducer.identity

    def split(self, axis: Expr, factor: int) -> tuple[Expr, Expr, "Reduction", "Reduction"]:
        """Split `axis` by `factor`. Return the outer and inner axes, blocks and remainder."""
        name, place = axis.data.name, self.axes.index(axis)
        before, after = self.axes[:place], self.axes[place + 1 :]
        outer = variable(f"{name}_block", index.floordiv(axis.extent, factor))
        inner = variable(name, factor)
        rest = variable(name, index.floormod(index.maximum(axis.extent, 0), factor))
        blocks = self.at({axis: outer * factor + inner}, [*before, outer, inner, *after])
        remainder = self.at({axis: outer.extent * factor + rest}, [*before, rest, *after])
        return outer, inner, blocks, remainder


def reduce(kind: Op, source: Expr, axes: Sequence[Expr], where: Expr = TRUE) -> Expr:
    return Reduction(builtin(kind, source.dtype), tuple(axes), (source,), where).results()[0]
