"""The rule for scatters. Each task owns some outputs, so there are no races and the order is fixed.

Tasks divide the axes that no position touches. Where those give too few, each task also takes a
range of the first scattered axis, looks at every element, and keeps those that fall in its range.
"""

from collections.abc import Sequence

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import ONE, ZERO, Expr, terms, variable
from opkiln.dsl.ir.numeric import Assume, typical, volume
from opkiln.dsl.ir.rewrite import substitute_all
from opkiln.dsl.ir.values import load
from opkiln.schedules.analysis import scatters
from opkiln.schedules.analysis.matching import Declined
from opkiln.schedules.analysis.scatters import Scatter, Term
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.cpu.rules import tiling
from opkiln.schedules.cpu.rules.context import Builder, Context
from opkiln.schedules.cpu.rules.tiling import Cut
from opkiln.schedules.cpu.rules.vectorise import nest
from opkiln.schedules.cpu.rules.vectorise.lanes import can_vectorise
from opkiln.schedules.cpu.statements import Nest, Statement, loops
from opkiln.schedules.lowering import reductions
from opkiln.schedules.lowering.memory import flatten, with_fetches

_LEAST_VECTOR = 4  # elements of a row that is worth vectorising; a rough estimate
_SPARSE = 8  # outputs for each element, from which clearing them is most of the work; likewise
_TASKS_PER_THREAD = 2  # to even out the load; a rough estimate


def match(context: Context, axes: Sequence[Expr], store: Store) -> Scatter | Declined:
    return scatters.match(axes, store.values)


def apply(builder: Builder, axes: Sequence[Expr], store: Store, found: Scatter) -> list[Statement]:
    context, axes = builder.context, [axis for axis in axes if axis.extent is not ONE]
    touched = [axis for axis in axes if any(axis in term.positions for term in found.terms)]
    row = (
        axes[-1] if axes[-1] not in touched and typical(axes[-1].extent) >= _LEAST_VECTOR else None
    )
    divided = [axis for axis in axes if axis not in touched and axis is not row]
    wanted = _TASKS_PER_THREAD * context.machine.threads
    cuts = tiling.cut_box(divided, max(min(volume(divided) // wanted, 16), 1), Assume.SMALL)
    # Asking of each single element whose it is would take longer than folding it.
    elements = sum(volume(term.reduction.axes, Assume.LONG) for term in found.terms)
    is_dense = row is None and elements * _SPARSE >= volume(touched, Assume.LONG)
    is_shared = volume(divided) < context.machine.threads and not is_dense
    owners = variable("owner", context.machine.threads if is_shared else 1)
    share = index.ceildiv(touched[0].extent, owners.extent)
    first = share * (ZERO if owners.extent is ONE else owners)
    owned = variable(touched[0].data.name, index.minimum(share, touched[0].extent - first))
    moved, finish = tiling.positions(cuts), list[Statement]()
    if (
        row is None
        and owners.extent is ONE
        and _is_worth_transposing(context, cuts, found, touched)
    ):
        store, finish = _channels_last(builder, axes, store, cuts)
        row = cuts[-1].inner
    inner = {cut.axis: cut.inner for cut in cuts} | {touched[0]: owned}
    start = store.with_values(found.start).at(moved | {touched[0]: first + owned})
    within = [a for a in (inner.get(a, a) for a in axes) if a is not ZERO]
    body: list[Statement] = [nest.plan(context, start.in_memory_order(within), start)]
    for reduced, members in _by_range(found.terms):
        stores = []
        for term in members:
            is_mine = logic.within(term.positions.get(touched[0], touched[0]) - first, owned.extent)
            stores.append(_update(store, term).only_where(is_mine).at(moved))
        rest = [axis for axis in axes if axis not in members[0].positions and axis not in moved]
        ranges = substitute_all(reduced, moved)
        body.append(_updates(context, tiling.inner_axes(cuts), ranges, rest, row, stores))
    return loops([*tiling.outer_axes(cuts), owners], [*body, *finish], parallel=True)


def _is_worth_transposing(
    context: Context, cuts: Sequence[Cut], scatter: Scatter, touched: Sequence[Expr]
) -> bool:
    """Return whether many elements go to the same place in all planes of a task, as in channels."""
    if context.is_frugal or not cuts or typical(cuts[-1].length) < _LEAST_VECTOR:
        return False
    places = [e for t in scatter.terms for e in (*t.positions.values(), *t.reduction.axes)]
    elements = sum(volume(term.reduction.axes) for term in scatter.terms)
    return elements >= volume(touched) and not any(e.uses(cuts[-1].axis) for e in places)


def _channels_last(
    builder: Builder, axes: Sequence[Expr], store: Store, cuts: Sequence[Cut]
) -> tuple[Store, list[Statement]]:
    """Return a store into scratch with the last cut innermost, and the nest that copies it out."""
    by_axis, last = {cut.axis: cut for cut in cuts}, cuts[-1].axis
    order = [*(axis for axis in axes if axis is not last), last]
    sizes = [by_axis[axis].size if axis in by_axis else axis.extent for axis in order]
    shape = [index.upper_bound(size) or size for size in sizes]
    place = tuple(axis - by_axis[axis].origin if axis in by_axis else axis for axis in order)
    totals = tuple(builder.new_scratch("totals", shape, t.dtype) for t in store.tensors)
    copy = store.with_values([load(total, place) for total in totals]).at(tiling.positions(cuts))
    within = [by_axis[axis].inner if axis in by_axis else axis for axis in axes]
    finish = nest.plan(builder.context, [axis for axis in within if axis is not ZERO], copy)
    return Store(totals, place, store.values), [finish]


def _by_range(
    all_terms: Sequence[Term],
) -> list[tuple[tuple[Expr, ...], list[Term]]]:
    """Group the terms that can share their loops, as the four corners of an interpolation do."""
    groups: dict[object, tuple[tuple[Expr, ...], list[Term]]] = {}
    for term in all_terms:
        own = term.reduction.axes
        shared, members = groups.setdefault(
            (*(k.extent for k in own), frozenset(term.positions)), (own, [])
        )
        renamed = dict(zip(own, shared, strict=True))
        positions = dict(
            zip(term.positions, substitute_all(term.positions.values(), renamed), strict=True)
        )
        members.append(Term(term.reduction.at(renamed, shared), positions))
    return list(groups.values())


def _update(store: Store, term: Term) -> Store:
    """Return the store that folds one element into its output."""
    element = term.destination(store)
    old = [load(tensor, element.indices) for tensor in store.tensors]
    return element.with_values(term.reduction.reducer.combine(old, element.values))


def _updates(
    context: Context,
    divided: Sequence[Expr],
    reduced: Sequence[Expr],
    rest: Sequence[Expr],
    row: Expr | None,
    stores: Sequence[Store],
) -> Nest:
    """Return the nest of updates. No position uses the vector axis, so lanes never collide."""
    writes = reductions.rewrite(flatten(*stores), reductions.in_order)
    # An axis that the positions ignore goes inside, where they are computed once for all of it.
    outside = [
        axis
        for axis in (*divided, *rest)
        if any(k.uses(axis) for k in reduced)
        or (axis is not row and any(_moves(e.args[0], axis) for e in writes))
    ]
    order = with_fetches([*outside, *reduced, *(a for a in (*divided, *rest) if a not in outside)])
    if row is None or not can_vectorise(row, order, writes):
        return Nest(tuple(order), tuple(writes))
    lane = variable("lane", context.lanes(stores[0].values[0].dtype))
    return Nest(tuple(order), tuple(writes), lane, row)


def _moves(offset: Expr, axis: Expr) -> bool:
    return any(atom.reads and atom.uses(axis) for atom in terms(offset)[0])
