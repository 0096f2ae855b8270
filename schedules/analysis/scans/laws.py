"""The laws that let the steps of a recurrence be regrouped: associativity, and linearity."""

from dataclasses import dataclass, replace

from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.ir import logic
from opkiln.dsl.ir.expr import TRUE, Expr, find, symbol, variable, walk
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.numeric import evaluate, is_evaluable
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.recurrences import Recurrence
from opkiln.dsl.ir.reductions import Reducer, Values, builtin
from opkiln.dsl.ir.rewrite import replace as replace_nodes
from opkiln.dsl.ir.rewrite import substitute
from opkiln.dsl.ir.values import const, load, select
from opkiln.dsl.te.reader.reducers import builtin_kind, is_log_sum_exp
from opkiln.schedules.analysis.stores import Store


@dataclass(frozen=True)
class Step:
    """A recurrence of one tensor, in which each element follows from its own last value."""

    stage: Stage
    back: int  # from a step to the one before it
    previous: Expr  # the load of that
    first: Expr  # the value of the first step
    later: Expr  # and of any other

    @classmethod
    def of(cls, recurrence: Recurrence) -> "Step | None":
        if len(recurrence.tensors) > 1:
            return None
        (stage,), (state,), is_reverse = (
            recurrence.stages,
            recurrence.tensors,
            recurrence.is_reverse,
        )
        store, time, back = Store.of(stage), stage.axes[0], 1 if is_reverse else -1
        previous, (value,) = load(state, [time + back, *store.indices[1:]]), store.values
        inner, skipped = variable("t", time.extent - 1), int(not is_reverse)
        later = substitute(substitute(value, {time: inner + skipped}), {inner: time - skipped})
        first = substitute(value, {time: time.extent - 1 if is_reverse else 0})
        if time.extent.op is not Op.CONST:  # a first step is only taken if there is one
            (first,) = replace_nodes([first], {logic.below(0, time.extent): TRUE})
        reads = [e for e in find(Op.LOAD, later) if e.data is state]
        is_plain = reads == [previous] and state not in first.reads and not find(Op.REDUCE, later)
        return cls(stage, back, previous, first, later) if is_plain else None

    @property
    def is_first(self) -> Expr:
        time = self.stage.axes[0]
        return logic.negate(logic.within(time + self.back, time.extent))

    def as_fold(self) -> tuple[Reducer, Expr] | None:
        """Return an associative reducer and a term, if each step folds the term into the state."""
        later, state = self.later, self.previous.data
        parts = {a for e in walk(later) if state in e.reads and e.op is not Op.LOAD for a in e.args}
        terms = [e for e in parts if state not in e.reads and (e.free or e.reads)]
        if len(terms) != 1 or terms[0].dtype != later.dtype:
            return None
        a, b = symbol("a", later.dtype), symbol("b", later.dtype)
        (result,) = replace_nodes([later], {self.previous: a, terms[0]: b})
        if result.reads or result.free != a.free | b.free:
            return None
        reducer = Reducer(None, (a,), (b,), (result,), (const(0, a.dtype),), reorderable=True)
        (lowest,) = builtin(Op.MAX, a.dtype).identity
        if kind := builtin_kind(reducer, 0):
            reducer = builtin(kind, a.dtype)
        elif is_log_sum_exp(reducer) and _is_idempotent(reducer, lowest):
            reducer = replace(reducer, identity=(lowest,))
        else:
            return None
        return reducer, select(self.is_first, self.first, terms[0])

    def slope(self) -> Expr | None:
        """Return the factor of the last state, if a step is that times the state plus something."""
        found = _slope(self.later, self.previous) if self.later.dtype in FLOATS else None
        return found and select(self.is_first, 0, found)

    def as_prefixes(self) -> tuple[Reducer, Values] | None:
        """Return a reducer and terms such that a state is the last result over the steps so far."""
        if found := self.as_fold():
            return found[0], found[1:]
        if (slope := self.slope()) is None:
            return None
        a, b, c, d = (symbol(name, slope.dtype) for name in "abcd")
        zero, results = const(0, slope.dtype), (a * c, scaled(b, c) + d)
        (offset,) = replace_nodes([self.later], {self.previous: zero})
        reducer = Reducer(None, (a, b), (c, d), results, (zero + 1, zero), reorderable=False)
        return reducer, (slope, select(self.is_first, self.first, offset))


def scaled(state: Expr, factor: Expr) -> Expr:
    """Return the product. That of many steps' factors may overflow where a state of 0 does not."""
    return select(Op.EQ(state, 0), state, state * factor)


def _is_idempotent(reducer: Reducer, value: Expr) -> bool:
    """Return whether two of `value` give it again, as a careless log-sum-exp of -inf does not."""
    (result,), operands = reducer.results, (*reducer.left, *reducer.right)
    point = {operand.data: value.data for operand in operands}
    return is_evaluable(result) and bool(evaluate(result, point) == value.data)


def _slope(e: Expr, state: Expr) -> Expr | None:
    """Return the factor of `state` in `e`, if `e` is that times `state` plus something."""
    if e is state or state.data not in e.reads:
        return const(e is state, e.dtype)
    if e.op is Op.SELECT and state.data not in e.args[0].reads:
        a, b = (_slope(side, state) for side in e.args[1:])
        return a and b and select(e.args[0], a, b)
    if e.op not in (Op.ADD, Op.SUB, Op.MUL, Op.DIV):
        return None
    (a, b), has = e.args, [state.data in side.reads for side in e.args]
    first, second = _slope(a, state), _slope(b, state)
    if first is None or second is None:
        return None
    if e.op in (Op.ADD, Op.SUB):
        return e.op(first, second) if has[1] else first
    if not has[1]:
        return e.op(first, b)
    return a * second if e.op is Op.MUL and not has[0] else None
