"""The conditions under which a point adds nothing to any sink, and their truth over a tile."""

import functools
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import FALSE, TRUE, ZERO, Expr, Tensor, Token, find
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.rewrite import replace as replace_nodes
from opkiln.dsl.ir.values import const
from opkiln.schedules.analysis.chains.intervals import Intervals
from opkiln.schedules.analysis.chains.sinks import Domain, Sink
from opkiln.schedules.analysis.extremes import extreme_kind

_MOST_CANDIDATES = 16


@dataclass(frozen=True)
class Mask:
    """A point where one of `conditions` fails may be left out, provided that `is_safe` holds.

    Such a term is rarely the constant 0. It is exp(-1e9 - m), or 0 times an operand, and so it is
    0 only for data that is finite and not vast.
    """

    conditions: tuple[Expr, ...]
    is_safe: Expr  # of the symbols in `magnitudes`, and of the rows' results
    magnitudes: Mapping[Expr, Expr]  # each stands for the greatest magnitude of a value

    @property
    def keeps(self) -> Expr:
        return logic.all_of(self.conditions)

    def dropped_from(self, roots: Sequence[Expr]) -> list[Expr]:
        """Return `roots` as they are at a point that is kept."""
        return _assuming(roots, dict.fromkeys(self.conditions, True))


def mask_of(domain: Domain, sinks: Sequence[Sink]) -> Mask | None:
    own = {tensor for sink in sinks for tensor in sink.stage.outputs}
    # A test of the results comes last, and only what belongs to some rows can be done again.
    may_test_results = all(sink.kept is not domain.columns for sink in sinks)
    intervals, conditions, safety = Intervals(domain, own), list[Expr](), []
    for candidate in list(dict.fromkeys(_candidates(domain, sinks, own)))[:_MOST_CANDIDATES]:
        for kept in (candidate, logic.negate(candidate)):
            hidden = {candidate: kept is not candidate}
            if logic.implies(logic.all_of(conditions), kept):
                break
            is_idle = logic.all_of(_adds_nothing(sink, hidden, intervals) for sink in sinks)
            if (may_test_results or is_idle.reads.isdisjoint(own)) and intervals.is_likely(is_idle):
                conditions += logic.conjuncts(kept)
                safety.append(is_idle)
                break
    if not conditions:
        return None
    is_safe = logic.all_of(safety)
    is_safe = logic.all_of([intervals.assumptions(is_safe), is_safe])
    return Mask(tuple(dict.fromkeys(conditions)), is_safe, intervals.magnitudes(is_safe))


def _candidates(domain: Domain, sinks: Sequence[Sink], own: Set[Tensor]) -> Iterator[Expr]:
    for sink in sinks:
        selects = find(Op.SELECT, *sink.parts, skip=(Op.RESULT, Op.LOAD))
        for test in (sink.where, *(e.args[0] for e in selects)):
            for e in (test, *logic.conjuncts(test)):
                is_known = e.reads.isdisjoint(own) and not find(Op.RESULT, e)
                if is_known and (e.uses(domain.columns) or e.uses(domain.rows)):
                    yield e


def _assuming(roots: Sequence[Expr], truths: Mapping[Expr, bool]) -> list[Expr]:
    known = {}
    for condition, holds in truths.items():
        known[condition] = const(holds, "bool")
        known[logic.negate(condition)] = const(not holds, "bool")
        for part in logic.conjuncts(condition if holds else logic.negate(condition)):
            known[part], known[logic.negate(part)] = TRUE, FALSE
    return replace_nodes(roots, known)


def _adds_nothing(sink: Sink, hidden: Mapping[Expr, bool], intervals: Intervals) -> Expr:
    """Return a condition under which no point with these truths changes what `sink` gives."""
    where, term, *_ = _assuming(sink.parts, hidden)
    kept = logic.all_of(logic.negate(e) if holds else e for e, holds in hidden.items())
    if where is FALSE or logic.implies(where, kept):
        return TRUE
    bound = intervals.of(term) if term.dtype in FLOATS else None
    if bound is not None and sink.operand is not None:
        operand = intervals.of(sink.operand)
        bound = operand and bound.times(operand)
    if bound is None or (sink.reduction is None and len(sink.terms) > 1):
        return FALSE
    if sink.reduction is None or sink.reduction.reducer.kind is Op.ADD:
        return logic.all_of(Op.EQ(end, 0) for end in bound)
    reducer = sink.reduction.reducer
    result = next((e for e, place in sink.results.items() if place == 0), None)
    if (kind := extreme_kind(reducer)) is None or result is None:
        return FALSE
    best = bound.high if kind is Op.MAX else bound.low
    if reducer.arity == 1 and best is reducer.identity[0]:
        return TRUE
    # With a position beside the value, even a tie could change the result.
    loses = Op.LE if reducer.arity == 1 else Op.LT
    return loses(best, result) if kind is Op.MAX else loses(result, best)


class Truth(NamedTuple):
    """A condition over a tile. `always` implies it at all points; any point implies `sometimes`."""

    always: Expr
    sometimes: Expr
    is_tight: bool  # else only looking at each point can tell more


def truth_over(condition: Expr, inner: Set[Token]) -> Truth:
    """Bound `condition` over all values of the variables `inner`."""
    if condition.free.isdisjoint(inner):
        return Truth(condition, condition, True)
    if condition.op in (Op.AND, Op.OR):
        always, sometimes, tight = zip(*(truth_over(e, inner) for e in condition.args), strict=True)
        return Truth(condition.op(*always), condition.op(*sometimes), all(tight))
    if condition.op is Op.NOT:
        opposite = truth_over(condition.args[0], inner)
        return Truth(Op.NOT(opposite.sometimes), Op.NOT(opposite.always), opposite.is_tight)
    if condition.op in (Op.GE0, Op.EQ0) and not _reads_along(condition, inner):
        low, high = (index.extreme(condition.args[0], inner, upper=up) for up in (False, True))
        if low is not None and high is not None and condition.op is Op.GE0:
            return Truth(Op.GE0(low), Op.GE0(high), True)
        if low is not None and high is not None:
            return Truth(
                Op.AND(Op.GE0(low), Op.GE0(-high)), Op.AND(Op.GE0(high), Op.GE0(-low)), True
            )
    return Truth(FALSE, TRUE, False)


def span_along(condition: Expr, axis: Expr, inner: Set[Token]) -> tuple[Expr, Expr]:
    """Return a start and a stop of `axis`, outside which `condition` fails for all of `inner`."""
    if condition.op in (Op.AND, Op.OR):
        starts, stops = zip(*(span_along(e, axis, inner) for e in condition.args), strict=True)
        first, last = index.minimum, index.maximum
        if condition.op is Op.AND:
            first, last = last, first
        return functools.reduce(first, starts), functools.reduce(last, stops)
    if condition.op is Op.GE0 and not _reads_along(condition, {*inner, axis.data}):
        slope = index.coefficient(condition.args[0], axis)
        if slope is not None and slope.op is Op.CONST and slope is not ZERO:
            rest = index.extreme(condition.args[0] - slope * axis, inner, upper=True)
            if rest is not None and not rest.uses(axis):
                if slope.data > 0:
                    return index.maximum(index.ceildiv(-rest, slope), 0), axis.extent
                return ZERO, index.minimum(rest // -slope + 1, axis.extent)
    return ZERO, axis.extent


def _reads_along(e: Expr, variables: Set[Token]) -> bool:
    """Return whether `e` holds data or a floating-point number that varies with `variables`."""
    return any(not part.free.isdisjoint(variables) for part in find(Op.CAST, e))
