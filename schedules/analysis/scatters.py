"""Scatters: reductions whose condition says which output each element belongs to.

    out[x] = reduce over k of value(k) where position(k) == x

Run as written, that costs the elements times the outputs. Run from the elements' side it costs
only the elements.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import Expr, Tensor, tokens
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.numeric import volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reducer, Reduction
from opkiln.dsl.ir.rewrite import substitute, substitute_all
from opkiln.dsl.ir.values import const
from opkiln.schedules.analysis.costs import outer_reductions
from opkiln.schedules.analysis.matching import Declined
from opkiln.schedules.analysis.stores import Store

# With fewer outputs than this to choose among, trying them all is about as quick (an estimate).
_LEAST_TARGETS = 5


@dataclass(frozen=True)
class Term:
    """One reduction, as the positions that its elements go to."""

    reduction: Reduction  # with the positions put in for the axes that they stand for
    positions: dict[Expr, Expr]  # by output axis

    def destination(self, store: Store) -> Store:
        """Return the store of one element at the output that it belongs to, if there is one."""
        in_range = [logic.within(at, axis.extent) for axis, at in self.positions.items()]
        indices = tuple(substitute_all(store.indices, self.positions))
        where = logic.all_of([self.reduction.where, *in_range])
        return Store(store.tensors, indices, self.reduction.sources, where)


@dataclass(frozen=True)
class Scatter:
    reducer: Reducer
    start: tuple[Expr, ...]  # what each output holds before any element arrives
    terms: tuple[Term, ...]


def term_of(node: Expr, axes: Sequence[Expr]) -> Term | None:
    reduction, positions = Reduction.of(node), dict[Expr, Expr]()
    for condition in logic.conjuncts(reduction.where):
        if condition.op is not Op.EQ0 or condition.free.isdisjoint(tokens(reduction.axes)):
            continue
        equation = substitute(condition.args[0], positions)
        for axis in axes:
            factor = index.coefficient(equation, axis)
            is_free = axis not in positions and not any(k.uses(axis) for k in reduction.axes)
            if is_free and factor is not None and factor.op is Op.CONST and abs(factor.data) == 1:
                position = axis - equation * factor
                positions = {a: substitute(p, {axis: position}) for a, p in positions.items()}
                positions[axis] = position
                break
    if volume(list(positions)) < _LEAST_TARGETS:
        return None
    return Term(reduction.at(positions, reduction.axes), positions)


def has_scatter(axes: Sequence[Expr], values: Sequence[Expr]) -> bool:
    return any(term_of(node, axes) for node in outer_reductions(values))


def with_all_results(stage: Stage) -> Stage:
    """Give a scatter an output for every result of its reducer: it accumulates in its outputs."""
    is_result = stage.values and stage.values[0].op is Op.RESULT
    if not is_result or not has_scatter(stage.axes, stage.values):
        return stage
    results = Reduction.of(stage.values[0]).results()
    own = dict(zip(stage.values, stage.outputs, strict=True))
    if len(own) < len(stage.values) or not set(own) <= set(results):
        return stage
    first = stage.outputs[0]
    outputs = tuple(own.get(e) or Tensor(first.name, first.shape, e.dtype) for e in results)
    return replace(stage, outputs=outputs, values=results)


def match(axes: Sequence[Expr], values: Sequence[Expr]) -> Scatter | Declined:
    """Match `values` as one scatter's results, or as a sum of scatters."""
    found = {node: term for node in outer_reductions(values) if (term := term_of(node, axes))}
    if not found:
        return Declined("no condition of a reduction names the output that an element belongs to")
    first = next(iter(found.values()))
    reducer = first.reduction.reducer
    if tuple(values) == Reduction.of(next(iter(found))).results():
        return Scatter(reducer, reducer.identity, (first,))
    addends = _addends(values[0]) if len(values) == 1 else []
    scattered = [found[e.args[0]] for e in addends if e.op is Op.RESULT and e.args[0] in found]
    rest = [e for e in addends if e.op is not Op.RESULT or e.args[0] not in found]
    are_sums = all(term.reduction.reducer.kind is Op.ADD for term in scattered)
    if not scattered or not are_sums or has_scatter(axes, rest):
        return Declined("more is computed from a scatter than a sum")
    start = sum(rest[1:], rest[0]) if rest else const(0, values[0].dtype)
    return Scatter(scattered[0].reduction.reducer, (start,), tuple(scattered))


def _addends(e: Expr) -> list[Expr]:
    if e.op is Op.ADD and outer_reductions([e]):
        return [*_addends(e.args[0]), *_addends(e.args[1])]
    return [e]
