"""Putting the readers of a product over common variables: a batch, the rows and the columns."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import ONE, ZERO, Expr, Tensor, find, variable, walk
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.numeric import Assume, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.rewrite import substitute_all, transform
from opkiln.schedules.analysis.chains.sinks import Domain
from opkiln.schedules.analysis.contractions import uses_any
from opkiln.schedules.analysis.costs import cost, is_ragged, outer_reductions, size_in_bytes
from opkiln.schedules.analysis.matching import Declined
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.analysis.strides import by_stride, flat_offset, period
from opkiln.schedules.rewrites.chains.conditions import on_indices
from opkiln.schedules.rewrites.chains.products import LEAST_SIDE, as_product, factors_of

# These thresholds are rough estimates.
_CHEAP = 8  # operations; a costlier tensor that the batch shares is stored, unless it is large
_LARGE_BYTES = 32 << 20
_LARGEST_EXPRESSION = 2000  # nodes


@dataclass(frozen=True)
class Reader:
    """A stage over variables that are still its own, each as an index of the product needs it."""

    stage: Stage
    spatial: Mapping[Expr, Expr]  # the variables for its axes, each as a formula of those
    reduction: Reduction | None
    parts: tuple[Expr, ...]  # the condition and sources of the reduction, or else the values

    @property
    def reduced(self) -> tuple[Expr, ...]:
        return self.reduction.axes if self.reduction else ()

    def at(self, positions: Mapping[Expr, Expr], new: Sequence[Expr] = ()) -> "Reader":
        """Substitute `positions` in the parts. `new` takes the place of a reduced variable."""
        reduction = self.reduction
        if reduction is not None:
            axes = [k for axis in reduction.axes for k in (new if axis in positions else [axis])]
            reduction = replace(reduction, axes=tuple(axes))
        parts = tuple(substitute_all(self.parts, positions))
        return replace(self, reduction=reduction, parts=parts)


@dataclass(frozen=True)
class Placed:
    """A reader whose `parts` are over a domain, and over axes of its own."""

    reader: Reader
    domain: Domain
    variables: Mapping[Expr, Sequence[Expr]]  # the reader's that make up each of the domain's
    parts: tuple[Expr, ...]


def place_readers(
    stages: Sequence[Stage], product: Stage, graph: Sequence[Stage]
) -> dict[Stage, Placed] | Declined:
    """Give one domain to the stages that go through the elements of `product` in the same way."""
    writers = {tensor: stage for stage in graph for tensor in stage.outputs}
    common = functools.cache(lambda place, extent: variable("batch", extent))
    groups: dict[Expr, list[tuple[Reader, list[Expr]]]] = defaultdict(list)
    for stage in stages:
        if isinstance(reader := _reader(stage, product), Declined):
            return reader
        (point,) = _points(reader, product)
        used = [axis for axis in (*reader.spatial, *reader.reduced) if point.uses(axis)]
        if volume(used, Assume.STORED) >= 2 * volume(product.axes, Assume.STORED):
            return Declined(f"{stage.label} reads each element several times")
        own = by_stride(used, flat_offset(point))
        renamed = {axis: common(place, axis.extent) for place, axis in enumerate(own)}
        groups[substitute_all([point], renamed)[0]].append((reader, own))
    placed = dict[Stage, Placed]()
    for members in groups.values():
        if isinstance(found := _placed(members, product, writers), Declined):
            return found
        placed |= {each.reader.stage: each for each in found}
    return placed


def _points(reader: Reader, product: Stage) -> list[Expr]:
    return [e for e in find(Op.LOAD, *reader.parts) if e.data in product.outputs]


def _reader(stage: Stage, product: Stage) -> Reader | Declined:
    values, reduction = Store.of(stage).values, None
    if nodes := [e for e in outer_reductions(values) if product.outputs[0] in e.reads]:
        if len(nodes) > 1 or any(value.op is not Op.RESULT for value in values):
            return Declined(f"{stage.label} computes more than a reduction")
        reduction = Reduction.of(nodes[0])
        values = (reduction.where, *reduction.sources)
    reader = Reader(stage, {a: a for a in stage.axes if a.extent is not ONE}, reduction, values)
    if len(_points(reader, product)) != 1:
        return Declined(f"{stage.label} reads it at several places")
    for axis in reader.reduced:
        reader = _over_whole_axis(reader, axis, product)
    if is_ragged(reader.reduced) or any(i.reads for e in _points(reader, product) for i in e.args):
        return Declined(f"{stage.label} reads it at places that vary")
    for axis in (*reader.spatial, *reader.reduced):
        reader = _split_by_period(reader, axis, product)
    return reader if len(_points(reader, product)) == 1 else Declined(f"{stage.label} is empty")


def _over_whole_axis(reader: Reader, axis: Expr, product: Stage) -> Reader:
    """Turn a range that moves with the other axes, such as (0, i + 1), into a condition."""
    (point,) = _points(reader, product)
    users = [(i, n) for i, n in zip(point.args, point.data.shape, strict=True) if i.uses(axis)]
    if len(users) != 1 or index.coefficient(users[0][0], axis) is not ONE:
        return reader
    start, whole = users[0][0] - axis, variable(axis.data.name, users[0][1])
    elsewhere = [i for i in point.args if not i.uses(axis)]
    slides = any(not i.free.isdisjoint(start.free) for i in elsewhere) or start.reads
    if not (slides or is_ragged([axis])) or any(k.extent.uses(axis) for k in reader.reduced):
        return reader
    where, *sources = (moved := reader.at({axis: whole - start}, [whole])).parts
    where = logic.all_of([logic.within(whole - start, axis.extent), where])
    return replace(moved, parts=(where, *sources))


def _split_by_period(reader: Reader, axis: Expr, product: Stage) -> Reader:
    """Split an axis whose quotient an operand uses, as a group of heads shares its keys."""
    elements = [product.value_at(e.data, e.args) for e in _points(reader, product)]
    step = period(elements, axis)
    if step == 1 or axis.extent % step is not ZERO or axis.extent // step is ONE:
        return reader
    whole, phase = variable(axis.data.name, axis.extent // step), variable(axis.data.name, step)
    spatial = dict(reader.spatial)
    if spatial.pop(axis, None) is not None:
        spatial |= {whole: axis // step, phase: axis % step}
    return replace(reader.at({axis: whole * step + phase}, [whole, phase]), spatial=spatial)


def _placed(
    members: Sequence[tuple[Reader, list[Expr]]], product: Stage, writers: Mapping[Tensor, Stage]
) -> list[Placed] | Declined:
    axes = [variable(axis.data.name, axis.extent) for axis in members[0][1]]
    renamed = [
        replace(
            reader, parts=tuple(substitute_all(reader.parts, dict(zip(own, axes, strict=True))))
        )
        for reader, own in members
    ]
    (point,) = _points(renamed[0], product)
    element = product.value_at(point.data, point.args)
    if element.op is not Op.RESULT or len(factors := factors_of(element)) != 2:
        return Declined("a reader takes too little of it")
    a, b = factors
    sides = [[v for v in axes if x.uses(v) and not y.uses(v)] for x, y in ((a, b), (b, a))]
    expand = _expander(sides, volume(axes, Assume.STORED), writers)
    parts = [on_indices(expand(reader.parts)) for reader in renamed]
    if any(sum(1 for _ in walk(*own)) > _LARGEST_EXPRESSION for own in parts):
        return Declined("too much is computed from each of its elements")
    folded = [
        {axis for axis, mine in zip(axes, own, strict=True) if mine in reader.reduced}
        for reader, own in members
    ]
    across = [
        e
        for e in walk(*(part for own in parts for part in own), skip=(Op.RESULT,))
        if e.op in (Op.LOAD, Op.GE0, Op.EQ0) and all(uses_any(e, side) for side in sides)
    ]
    merged = [_merged_axes(side, folded, across) for side in sides]
    if not all(merged):
        return Declined("a reader takes only one of its rows or columns")
    flat = [variable(side[-1].data.name, index.product(a.extent for a in side)) for side in merged]
    batch = tuple(axis for axis in axes if not any(axis in side for side in merged))
    made_of = {axis: [axis] for axis in batch} | dict(zip(flat, merged, strict=True))
    positions = {
        axis: position
        for whole, side in zip(flat, merged, strict=True)
        for axis, position in zip(side, index.unravel(whole, [a.extent for a in side]), strict=True)
    }
    domain = Domain(batch, *flat)
    return [
        Placed(
            reader,
            domain,
            {whole: [own[axes.index(axis)] for axis in each] for whole, each in made_of.items()},
            tuple(substitute_all(own_parts, positions)),
        )
        for (reader, own), own_parts in zip(members, parts, strict=True)
    ]


def _merged_axes(
    side: Sequence[Expr], folded: Sequence[set[Expr]], across: Sequence[Expr]
) -> Sequence[Expr]:
    """Return the last axes of a side, which act as one. The others join the batch."""
    options = [
        side[first:]
        for first in range(len(side))
        if all(own.issuperset(side[first:]) or own.isdisjoint(side[first:]) for own in folded)
    ]
    # A mask or a bias that used only some of them would have to divide at every point.
    plain = (axes for axes in options if all(e.uses(axis) for e in across for axis in axes))
    long = (axes for axes in plain if volume(axes, Assume.STORED) >= LEAST_SIDE)
    return next(long, options[0] if options else [])


def _expander(
    sides: Sequence[Sequence[Expr]], points: int, writers: Mapping[Tensor, Stage]
) -> Callable[[Sequence[Expr]], list[Expr]]:
    """Return a function that inlines what varies along both sides, and what masks are made of."""

    def spans(e: Expr) -> bool:
        return all(uses_any(e, side) for side in sides)

    @functools.cache
    def expanded(e: Expr) -> Expr | None:
        if e.op is not Op.LOAD or (stage := writers.get(e.data)) is None:
            return None
        if spans(e) and (product := as_product(stage)) is not None:
            element = product.value_at(e.data, e.args)
            is_alike = element.op is Op.RESULT and not any(map(spans, factors_of(element)))
            return element if is_alike else None
        if outer_reductions(stage.values):
            return None
        (value,) = on_indices(transform([stage.value_at(e.data, e.args)], expanded))
        is_gather = any(i.reads for read in find(Op.LOAD, value) for i in read.args)
        is_cheap = not is_gather and cost([value]) <= _CHEAP
        if not spans(e):
            is_choice = value.op is Op.SELECT and not any(side.free for side in value.args[1:])
            return (
                value
                if is_cheap and (is_choice or not value.reads or e.dtype not in FLOATS)
                else None
            )
        is_shared = 2 * volume(stage.axes, Assume.STORED) <= points
        is_kept = is_shared and size_in_bytes(e.data, Assume.STORED) < _LARGE_BYTES
        return value if is_cheap or not is_kept else None

    return lambda roots: transform(roots, expanded)
