"""Contractions: any reducer over any expression of two sides, each of which ignores some axes.

out[batch, row, column] = epilogue(reduce over depth of f(left[batch, row, depth],
                                                          right[batch, depth, column]))
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.copying import original_of
from opkiln.dsl.ir.expr import ONE, ZERO, Expr, find, terms, tokens, variable
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.numeric import assumed_sizes, volume
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.rewrite import substitute, transform
from opkiln.schedules.analysis.costs import outer_reductions
from opkiln.schedules.analysis.gaps import without_gaps
from opkiln.schedules.analysis.matching import Declined
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.analysis.strides import period

_LEAST_DEPTH = 8  # terms; this and the next are rough estimates
_LEAST_SIDE = 2  # rows, and columns


@dataclass(frozen=True)
class Contraction:
    store: Store  # over batch, rows and columns
    node: Expr  # the reduce node in it
    batch: tuple[Expr, ...]
    rows: tuple[Expr, ...]
    columns: tuple[Expr, ...]
    # The store as it was declared, if `store` leaves out terms in which one factor is 0.
    with_gaps: Store | None = None
    has_phases: bool = False  # of a stride, among the batch

    @property
    def reduction(self) -> Reduction:
        return Reduction.of(self.node)

    @property
    def axes(self) -> tuple[Expr, ...]:
        return (*self.batch, *self.rows, *self.columns)

    def transposed(self) -> "Contraction":
        return replace(self, rows=self.columns, columns=self.rows)

    def finished(self, totals: Sequence[Expr]) -> Store:
        """Return the store, given the results of its reduction."""
        return self.store.with_results(self.reduction, totals)

    def factors(self) -> tuple[Expr, Expr] | None:
        """Return the left and right side, if this is a floating-point sum of their products."""
        return self.any_factors() if self.node.dtype in FLOATS else None

    def any_factors(self) -> tuple[Expr, Expr] | None:
        """Return the left and right side, if this is a sum of their products in any dtype."""
        source = self.reduction.sources[0]
        if self.reduction.reducer.kind is Op.ADD and source.op is Op.MUL:
            for left, right in (source.args, source.args[::-1]):
                if not uses_any(left, self.columns) and not uses_any(right, self.rows):
                    return left, right
        return None


def uses_any(e: Expr, axes: Sequence[Expr]) -> bool:
    return not e.free.isdisjoint(tokens(axes))


def operands(roots: Sequence[Expr], own: Sequence[Expr], other: Sequence[Expr]) -> list[Expr]:
    """Return the largest parts of `roots` that use some of the axes `own` and none of `other`."""

    def search(e: Expr, seen: set[Expr]) -> Iterator[Expr]:
        if e not in seen and uses_any(e, own):
            seen.add(e)
            if uses_any(e, other):
                for arg in e.args:
                    yield from search(arg, seen)
            else:
                yield e

    seen: set[Expr] = set()
    return [part for root in roots for part in search(root, seen)]


def readings(axes: Sequence[Expr], store: Store) -> list[Contraction] | Declined:
    """Return `match`, and where that has phases, the same with the phases among the columns."""
    if isinstance(apart := match(axes, store), Declined):
        return apart
    joined = match(axes, store, joins_phases=True) if apart.has_phases else apart
    return [apart] if isinstance(joined, Declined) or joined.has_phases else [apart, joined]


def match(axes: Sequence[Expr], store: Store, joins_phases: bool = False) -> Contraction | Declined:
    """Return the contraction that `store` computes over `axes`, or why it is none.

    Under the gradient of a stride, each phase is a contraction of its own, over its own taps. If
    `joins_phases`, all read the same elements, and a tap that a phase lacks is left out.
    """
    # An axis of extent 1 gets no loop, so nothing may go on using it.
    store = store.at({axis: ZERO for axis in axes if axis.extent is ONE})
    nodes = [
        e for e in outer_reductions(store.values) if volume(Reduction.of(e).axes) >= _LEAST_DEPTH
    ]
    if len(nodes) != 1:
        return Declined(f"it does not have just one reduction of {_LEAST_DEPTH} or more terms")
    node, depth = nodes[0], Reduction.of(nodes[0]).axes
    if any(k.extent.reads or uses_any(k.extent, [*axes, *depth]) for k in depth):
        return Declined("the range of its reduction varies")
    axes = [axis for axis in axes if axis.extent is not ONE]
    phases = []
    for axis in list(axes):
        step = period([node], axis)
        if step > 1 and volume([axis]) >= step and not _is_resampled(node, axis):
            shift = _shift(node, axis) % step if joins_phases else 0
            parts, store, node = _split_by_period(store, node, axis, step, shift)
            axes[axes.index(axis) : axes.index(axis) + 1] = parts
            phases.append(parts[-1])
    reduction, with_gaps = Reduction.of(node), None
    if (dense := without_gaps(reduction)) is not None:
        store, with_gaps = store.with_results(reduction, dense.results()), store
        reduction, node = dense, dense.node
    loads = find(Op.LOAD, *reduction.sources)
    users = {axis: frozenset(load for load in loads if load.uses(axis)) for axis in axes}
    for phase in () if joins_phases else filter(reduction.where.uses, phases):
        users[phase] = frozenset(loads)
    sides = []
    for group in dict.fromkeys(users.values()):
        columns = tuple(axis for axis in axes if users[axis] == group)
        rows = tuple(axis for axis in axes if users[axis] and users[axis].isdisjoint(group))
        if group and min(volume(rows), volume(columns)) >= _LEAST_SIDE:
            sides.append((rows, columns))
    if not sides:
        return Declined("its operands do not each ignore an axis that the other uses")
    rows, columns = max(sides, key=lambda pair: math.prod(map(volume, pair)))
    for part in (*logic.conjuncts(reduction.where), *find(Op.REDUCE, *reduction.sources)):
        if uses_any(part, rows) and uses_any(part, columns):
            return Declined("a condition or an inner reduction ties its two sides together")
    for side, other in ((rows, columns), (columns, rows)):
        if any(part.dtype == "index" for part in operands(reduction.sources, side, other)):
            return Declined("it computes with the positions of both sides")
    batch = tuple(axis for axis in axes if axis not in rows + columns)
    return Contraction(
        store, node, batch, rows, columns, with_gaps, any(p in batch for p in phases)
    )


def _is_resampled(node: Expr, axis: Expr) -> bool:
    """Return whether `axis` is divided only after a window's step is added, and with no gaps.

    So it is under an image that is scaled up. Every phase then has the same taps.
    """
    reduction = Reduction.of(node)
    quotients = [e for e in find(Op.FLOORDIV, node) if e.uses(axis)]
    return all(uses_any(e, reduction.axes) for e in quotients) and not without_gaps(reduction)


def _shift(node: Expr, axis: Expr) -> int:
    """Return the constant that is added to `axis` before it is divided."""
    dividends = (terms(e.args[0]) for e in find(Op.FLOORDIV, node) if e.dtype == "index")
    return next((shift for steps, shift in dividends if steps == {axis: 1}), 0)


def _split_by_period(
    store: Store, node: Expr, axis: Expr, step: int, shift: int
) -> tuple[list[Expr], Store, Expr]:
    """Split `axis + shift` into quotient and remainder, whose roles differ in a group or stride."""
    whole = variable(axis.data.name, index.ceildiv(axis.extent + shift, step))
    phase = variable(f"{axis.data.name}_phase", step)
    position = (ZERO if whole.extent is ONE else whole) * step + phase - shift

    def in_whole_steps(e: Expr) -> Expr | None:
        """Drop the phase from a condition that holds in all phases or in none."""
        quotient = e.args[0] // step if e.op is Op.GE0 and e.uses(phase) else phase
        return None if quotient.uses(phase) else logic.not_negative(quotient)

    store = store.at({axis: position}).only_where(logic.within(position, axis.extent))
    node, *values = transform([substitute(node, {axis: position}), *store.values], in_whole_steps)
    parts = [part for part in (whole, phase) if part.extent is not ONE]
    return parts, store.with_values(values), node


def match_stage(stage: Stage) -> Contraction | Declined:
    if (key := (match, assumed_sizes())) not in stage.memo:  # several passes ask
        stage.memo[key] = match(stage.axes, Store.of(stage))
    return stage.memo[key]


def is_contraction(stage: Stage) -> bool:
    return isinstance(match_stage(original_of(stage)), Contraction)
