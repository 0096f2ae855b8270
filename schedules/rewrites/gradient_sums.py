"""Taking factors out of a gradient's sums, and sharing the sums that are left.

The chain rule gives a normalisation five sums, each scaled in its own way, and one of them waits
for another. Without their factors they are three, which one pass computes.
"""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import TRUE, Expr, Tensor, find, terms, tokens, variable
from opkiln.dsl.ir.factors import Product
from opkiln.dsl.ir.graph import Graph, Stage
from opkiln.dsl.ir.numeric import volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction, gradient_sum, reduce
from opkiln.dsl.ir.rewrite import replace as replace_nodes
from opkiln.dsl.ir.rewrite import substitute, substitute_all, transform
from opkiln.dsl.ir.values import load, select
from opkiln.schedules.analysis.chains.sinks import Domain
from opkiln.schedules.analysis.contractions import is_contraction, uses_any
from opkiln.schedules.analysis.costs import is_ragged, outer_reductions
from opkiln.schedules.analysis.scatters import has_scatter

# Terms, as rough estimates: of a sum that is worth storing, and of a part of one.
_LONG, _LONG_PART = 16, 128

_Named = Callable[[str, Expr], Expr]  # the one variable of a name and an extent


class _Sum(NamedTuple):
    """A sum as a function of its indices, in a form that is the same wherever it is met."""

    term: Product
    axes: tuple[Expr, ...]
    summed: tuple[Expr, ...]
    indices: tuple[Expr, ...]  # what `axes` stand for here

    @property
    def key(self) -> Hashable:
        factors = sorted(self.term.factors, key=lambda f: (f.value.serial, f.divides))
        return tuple(factors), self.axes, self.summed


class _Split(NamedTuple):
    """The sum over `outer` of `scale` times `inner`."""

    outer: tuple[Expr, ...]
    scale: Product
    inner: _Sum


def factor_gradient_sums(graph: Graph, domains: Sequence[Domain] = ()) -> Graph:
    """Factor the sums that can then share a pass. A lone one keeps its factors and its range."""
    named = functools.cache(variable)
    options = {
        (stage, e): splits
        for stage in graph.stages
        for e in outer_reductions(stage.values)
        if _is_free(stage, Reduction.of(e), domains) and (splits := _splits(e, named))
    }
    shared = _worth_storing(list(options.values()))
    stages, stored = list[Stage](), dict[Hashable, Tensor]()
    for stage in graph.stages:
        changes = {}
        for e in outer_reductions(stage.values) if options else ():
            splits, whole = options.get((stage, e), []), Reduction.of(e)
            if not (split := next((s for s in splits[::-1] if s.inner.key in shared), None)):
                continue
            if split.inner.key not in stored:
                stages.append(_stage_of(split.inner, stage.outputs[0].name))
                stored[split.inner.key] = stages[-1].outputs[0]
            total = load(stored[split.inner.key], split.inner.indices)
            # An empty sum is 0, even if its factor is NaN.
            has_terms = logic.all_of(logic.not_negative(k.extent - 1) for k in split.inner.summed)
            scaled = select(has_terms, split.scale.scaling(total), 0)
            changes[whole.results()[0]] = reduce(Op.ADD, scaled, split.outer)
        values = tuple(replace_nodes(stage.values, changes)) if changes else None
        stages.append(replace(stage, values=values) if values else stage)
    return replace(graph, stages=tuple(stages))


def _is_costly(scale: Product) -> bool:
    return any(factor.value.op is not Op.CONST for factor in scale.factors)


def _worth_storing(options: Sequence[Sequence[_Split]]) -> set[Hashable]:
    """Return the keys of the sums that are needed twice, or can join another once factored."""

    def streams(inner: _Sum) -> list[Expr]:
        return [e for e in find(Op.LOAD, inner.term.value) if uses_any(e, inner.summed)]

    needs = Counter(split.inner.key for own in options for split in own)
    splits = [min(own, key=lambda split: len(split.inner.term.factors)) for own in options]
    readers = Counter(e for split in splits for e in streams(split.inner))
    return {
        inner.key
        for _, scale, inner in splits
        if needs[inner.key] > 1
        or (_is_costly(scale) and any(readers[e] > 1 for e in streams(inner)))
    }


def _is_free(stage: Stage, reduction: Reduction, domains: Sequence[Domain]) -> bool:
    """Return whether the reduction is a plain sum of a gradient's, which no other rule wants."""
    (source, *_), axes = reduction.sources, reduction.axes
    return (
        reduction.reducer.is_factorable
        and source.dtype in FLOATS
        and reduction.where is TRUE
        and volume(axes) >= _LONG
        and not (is_ragged(axes) or outer_reductions([source]) or is_contraction(stage))
        and not any(domain.holds(stage) for domain in domains)
        and not has_scatter(stage.axes, stage.values)
    )


def _splits(e: Expr, named: _Named) -> list[_Split]:
    """Return the ways to write a sum as one of inner sums, the longest of those first."""
    axes = Reduction.of(e).axes
    cuts = (k for k in range(len(axes)) if not k or volume(axes[k:]) >= _LONG_PART)
    return [split for cut in cuts if (split := _split(e, cut, named))]


def _split(e: Expr, cut: int, named: _Named) -> _Split | None:
    """Move out what does not vary along the axes from `cut` on."""
    reduction = Reduction.of(e)
    outer, summed = reduction.axes[:cut], reduction.axes[cut:]
    (source,) = transform(reduction.sources, _doubled)
    whole = Product.of(source, lambda part: uses_any(part, summed))
    term, scale = whole.partition(lambda part: uses_any(part, summed))
    loads = [each for each in find(Op.LOAD, term.value) if all(map(each.uses, summed))]
    for model in sorted(loads, key=lambda each: len(each.args)) if whole.where is TRUE else ():
        if inner := _indexed_like(model, term, summed, named):
            return _Split(outer, scale, inner)
    return None


def _indexed_like(model: Expr, term: Product, summed: Sequence[Expr], named: _Named) -> _Sum | None:
    """Return the sum over the other indices of a load: group and member become a channel."""
    renamed = {k: named(f"k{i}", k.extent) for i, k in enumerate(summed)}
    own, axes, indices = tuple(renamed.values()), list[Expr](), list[Expr]()
    for position, size in zip(model.args, model.data.shape, strict=True):
        if position.free and not uses_any(position, summed):
            axes.append(named(f"i{len(axes)}", size))
            indices.append(position)
            if (digits := _digits(position, axes[-1])) is None or renamed.keys() & digits:
                return None
            renamed |= digits
    if not term.value.free <= tokens(renamed):
        return None
    values = substitute_all([factor.value for factor in term.factors], renamed)
    factors = tuple(f._replace(value=v) for f, v in zip(term.factors, values, strict=True))
    return _Sum(replace(term, factors=factors), tuple(axes), own, tuple(indices))


def _doubled(e: Expr) -> Expr | None:
    """Write `a + a`, as the gradient of a square has it, as a product."""
    is_double = e.op is Op.ADD and e.dtype in FLOATS and e.args[0] is e.args[1]
    return e.args[0] * 2 if is_double else None


def _digits(position: Expr, axis: Expr) -> dict[Expr, Expr] | None:
    """Return the variables of `position` in terms of `axis`, if it counts through all of that."""
    coefficients, _ = terms(position)
    parts = sorted(coefficients, key=lambda atom: -coefficients[atom])
    if any(part.op is not Op.VAR for part in parts):
        return None
    extents = [part.extent for part in parts]
    if index.row_major(parts, extents) is not position or index.product(extents) is not axis.extent:
        return None
    return dict(zip(parts, index.unravel(axis, extents), strict=True))


def _stage_of(inner: _Sum, name: str) -> Stage:
    """Return the stage of a sum, with variables of its own."""
    own = {v: variable(v.data.name, v.extent) for v in (*inner.axes, *inner.summed)}
    term, summed = substitute(inner.term.value, own), tuple(own[k] for k in inner.summed)
    (value,) = Reduction(gradient_sum(term.dtype), summed, (term,)).results()
    tensor = Tensor(name, tuple(axis.extent for axis in inner.axes), value.dtype)
    return Stage((tensor,), tuple(own[axis] for axis in inner.axes), (value,))
