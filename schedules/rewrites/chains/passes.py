"""Splitting each reader of a product into a sink and a stage that finishes it, in few sweeps.

A sum that needs a sweep's results can still be part of that sweep, by two laws. A factor that is
constant along the sum moves out of it, and an exponential may be taken against a running extreme.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import FALSE, TRUE, Expr, Tensor, variable
from opkiln.dsl.ir.factors import Product
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reducer, Reduction, builtin
from opkiln.dsl.ir.rewrite import substitute_all
from opkiln.dsl.ir.values import cast, const, load, select, working_dtype
from opkiln.dsl.te.reader.reducers import is_log_sum_exp, is_neutral
from opkiln.schedules.analysis.chains.repairs import Extreme, shifted
from opkiln.schedules.analysis.chains.sinks import Domain
from opkiln.schedules.analysis.contractions import uses_any
from opkiln.schedules.analysis.extremes import extreme_kind
from opkiln.schedules.analysis.matching import Declined
from opkiln.schedules.rewrites.chains.domains import Placed


@dataclass(eq=False)
class _Sweep:
    common: Domain  # the one that its readers were placed over
    own: Domain
    needs: set["_Sweep"] = field(default_factory=set)
    extremes: dict[Expr, list[Extreme]] = field(default_factory=dict)  # by the side that is folded


class _Fold(NamedTuple):
    """A reduction along `side`. A sum is that of `terms[0] * operand`, times `outside`."""

    reducer: Reducer
    side: Expr
    where: Expr
    terms: tuple[Expr, ...]
    operand: Expr | None = None
    outside: Product | None = None
    is_masked_by: Expr = TRUE  # if this holds nowhere, `outside` is no factor of anything

    @property
    def reduction(self) -> Reduction:
        sources = self.terms if self.operand is None else (self.terms[0] * self.operand,)
        return Reduction(self.reducer, (self.side,), sources, self.where)


class Passes:
    """A graph that is built stage by stage, in order, with the sweeps that its sinks fall into."""

    def __init__(self) -> None:
        self.stages: list[Stage] = []
        self._sweeps: list[_Sweep] = []
        self._after: dict[Tensor, set[_Sweep]] = {}
        self._known: dict[tuple[tuple[Expr, ...], tuple[Expr, ...]], list[Expr]] = {}
        self._feature = functools.cache(lambda extent: variable("feature", extent))

    @property
    def domains(self) -> list[Domain]:
        return [sweep.own for sweep in self._sweeps]

    def keep(self, stage: Stage) -> None:
        self.stages.append(stage)
        if not self._after.keys().isdisjoint(stage.reads):
            self._after |= dict.fromkeys(stage.outputs, self._awaited(stage.values))

    def split(self, placed: Placed) -> Declined | None:
        reader, domain, label = placed.reader, placed.domain, placed.reader.stage.label
        taken = {axis for own in placed.variables.values() for axis in own}
        # A reduced axis of the reader's own is kept by the sink, and folded afterwards.
        extra = [a for a in reader.reduced if a not in taken]
        extra[:0] = [
            a for a in reader.spatial if a not in taken and any(p.uses(a) for p in placed.parts)
        ]
        sides = [
            s for s in (domain.columns, domain.rows) if placed.variables[s][0] in reader.reduced
        ]
        if extra and not sides:
            return Declined(f"{label} has an axis that is neither its own nor an operand's")
        variables, parts, features = dict(placed.variables), placed.parts, []
        if extra:
            features.append(self._feature(index.product(axis.extent for axis in extra)))
            flat = index.unravel(features[0], [axis.extent for axis in extra])
            parts = tuple(substitute_all(parts, dict(zip(extra, flat, strict=True))))
            variables[features[0]] = extra
        if reader.reduction is None:
            values = self._add_map(placed, parts)
        elif not _may_be_split(reader.reduction.reducer) or parts[0] is FALSE:
            return Declined(f"{label} must be folded in order")
        elif not sides:
            values = self._add_map(placed, parts if parts[0] is not TRUE else parts[1:])
        else:
            folds = (_fold(reader.reduction.reducer, s, domain, parts, features) for s in sides)
            if (fold := next(filter(None, folds), None)) is None:
                return Declined(f"{label} is no sum of products with an operand of one side")
            values = self._add_fold(placed, fold, features)
            sides = [fold.side]
        flat_positions = {
            whole: index.row_major(own, [axis.extent for axis in own])
            for whole, own in variables.items()
        }
        values = substitute_all(values, flat_positions)
        if reader.reduction is not None:
            rest = [k for k in reader.reduced if not any(k in variables[side] for side in sides)]
            where = values.pop(0) if len(values) > reader.reduction.reducer.arity else TRUE
            folded = Reduction(reader.reduction.reducer, tuple(rest), tuple(values), where)
            totals = folded.results() if rest or not sides else values
            values = [totals[value.data] for value in reader.stage.values]
        pairs = zip(substitute_all(values, reader.spatial), reader.stage.outputs, strict=True)
        self.keep(replace(reader.stage, values=tuple(cast(e, to.dtype) for e, to in pairs)))
        return None

    def _awaited(self, roots: Iterable[Expr]) -> set[_Sweep]:
        """Return the sweeps that must end before `roots` can be computed."""
        found = {
            sweep for e in roots for tensor in e.reads for sweep in self._after.get(tensor, ())
        }
        pending = list(found)
        while pending:
            more = pending.pop().needs - found
            found |= more
            pending += more
        return found

    def _open_sweeps(self, domain: Domain) -> Iterable[_Sweep]:
        """Yield the sweeps over `domain`, and then a new one."""
        yield from [sweep for sweep in self._sweeps if sweep.common is domain]
        *batch, rows, columns = (
            variable(axis.data.name, axis.extent)
            for axis in (*domain.batch, domain.rows, domain.columns)
        )
        self._sweeps.append(_Sweep(domain, Domain(tuple(batch), rows, columns)))
        yield self._sweeps[-1]

    def _add_map(self, placed: Placed, values: Sequence[Expr]) -> list[Expr]:
        domain, awaited = placed.domain, self._awaited(values)
        sweep = next(sweep for sweep in self._open_sweeps(domain) if sweep not in awaited)
        axes = _in_readers_order(placed, [*domain.batch, domain.rows, domain.columns], ())
        # A half type is rounded to by the stage that finishes the sink.
        wide = [cast(value, working_dtype(value.dtype)) for value in values]
        return self._add_sink(sweep, placed.reader.stage.label, axes, wide)

    def _add_fold(self, placed: Placed, declared: _Fold, features: Sequence[Expr]) -> list[Expr]:
        domain, name = placed.domain, placed.reader.stage.label
        sweep, fold = next(
            (sweep, fold)
            for sweep in self._open_sweeps(domain)
            if (fold := self._within(sweep, declared)) is not None
        )
        kept = [*domain.batch, domain.rows if fold.side is domain.columns else domain.columns]
        axes = _in_readers_order(placed, kept, features)
        totals = self._add_sink(sweep, name, axes, fold.reduction.results())
        if kind := extreme_kind(fold.reducer):
            found = Extreme(kind, fold.terms[0], fold.where, totals[0])
            sweep.extremes.setdefault(fold.side, []).append(found)
        if fold.outside is None or not fold.outside.factors:
            return totals
        has_terms = TRUE
        if fold.is_masked_by is not TRUE:
            marks = _Fold(
                builtin(Op.MAX, "int32"), fold.side, fold.is_masked_by, (const(1, "int32"),)
            )
            (mark,) = self._add_sink(sweep, f"{name}_has_terms", kept, marks.reduction.results())
            has_terms = Op.LT(0, mark)
        return [select(has_terms, fold.outside.scaling(totals[0]), totals[0])]

    def _within(self, sweep: _Sweep, fold: _Fold) -> _Fold | None:
        """Return `fold` in a form that needs no finished result of `sweep`, if there is one."""

        def waits(e: Expr) -> bool:
            return sweep in self._awaited([e])

        if not waits(fold.reduction.node):
            return fold
        if fold.reducer.kind is not Op.ADD or not fold.terms[0].dtype.startswith("float"):
            return None
        constant, varying = Product.of(fold.terms[0], waits).partition(
            lambda e: waits(e) and not e.uses(fold.side)
        )
        late, early = varying.partition(waits)
        extremes = sweep.extremes.get(fold.side, [])
        late, repairs = shifted(replace(late, where=early.where), fold.where, fold.side, extremes)
        others = [fold.where, early.value, *filter(None, [fold.operand])]
        if len(repairs.factors) < len(late.factors) or any(map(waits, others)):
            return None
        earlier = fold.outside.factors if fold.outside else ()
        return fold._replace(
            terms=(replace(early, factors=late.factors + early.factors).value,),
            outside=replace(repairs, factors=repairs.factors + constant.factors + earlier),
            is_masked_by=logic.all_of([fold.where, early.where]),
        )

    def _add_sink(
        self, sweep: _Sweep, name: str, axes: Sequence[Expr], values: Sequence[Expr]
    ) -> list[Expr]:
        """Return a load of each of `values`, from a new sink unless there is one for them."""
        key = tuple(axes), tuple(values)
        if key not in self._known:
            common, own = ((*d.batch, d.rows, d.columns) for d in (sweep.common, sweep.own))
            names = dict(zip(common, own, strict=True))
            shape = tuple(axis.extent for axis in axes)
            outputs = tuple(Tensor(name, shape, value.dtype) for value in values)
            own_axes = tuple(names.get(axis, axis) for axis in axes)
            own_values = [renamed(value, names) for value in values]
            self.stages.append(Stage(outputs, own_axes, tuple(own_values)))
            sweep.needs |= self._awaited(values) - {sweep}
            self._after |= {tensor: {sweep} for tensor in outputs}
            self._known[key] = [load(tensor, axes) for tensor in outputs]
        return self._known[key]


def _may_be_split(reducer: Reducer) -> bool:
    """Return whether parts may be folded by themselves, and then with each other."""
    start = reducer.identity[0]
    return reducer.reorderable or (
        is_log_sum_exp(reducer) and is_neutral(start, Op.MAX, start.dtype)
    )


def _fold(
    reducer: Reducer, side: Expr, domain: Domain, parts: Sequence[Expr], features: Sequence[Expr]
) -> _Fold | None:
    where, *sources = parts
    if not features:
        return _Fold(reducer, side, where, tuple(sources))
    if reducer.kind is not Op.ADD or not sources[0].dtype.startswith("float"):
        return None
    along, weight = Product.of(sources[0], lambda e: uses_any(e, features)).partition(
        lambda e: uses_any(e, features)
    )
    operand, outside = along.partition(lambda e: e.uses(side))
    where = logic.all_of([where, weight.where])
    if uses_any(where, features) or not operand.factors or domain.spans(operand.value):
        return None
    term = replace(weight, where=TRUE).value
    return _Fold(reducer, side, where, (term,), operand.value, outside, where)


def _in_readers_order(placed: Placed, axes: Sequence[Expr], features: Sequence[Expr]) -> list[Expr]:
    """Order a sink's axes as its reader has them, so that it can often be written in its place."""
    reader = placed.reader
    taken = {axis for own in placed.variables.values() for axis in own}

    def place(own: Sequence[Expr]) -> int:
        formulas = [reader.spatial[axis] for axis in own if axis in reader.spatial]
        used = (i for i, axis in enumerate(reader.stage.axes) for e in formulas if e.uses(axis))
        return max(used, default=-1)

    places = {axis: place(placed.variables[axis]) for axis in axes}
    places |= dict.fromkeys(features, place([a for a in reader.spatial if a not in taken]))
    return sorted(places, key=places.__getitem__)


def renamed(value: Expr, variables: dict[Expr, Expr]) -> Expr:
    """Rename the variables of a sink's value, and the one that it folds as well."""
    if value.op is Op.RESULT and (reduction := Reduction.of(value)).axes[0] in variables:
        return reduction.at(variables, [variables[reduction.axes[0]]]).results()[value.data]
    return substitute_all([value], variables)[0]
