"""Contractions: any reducer over any expression of two sides, each of which ignores some axes.

out[batch, row, column] = epilogue(reduce over depth of f(left[batch, row, depth],
                                                          right[batch, depth, column]))
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import ONE, ZERO, Expr, find, tokens, variable
from opkiln.dsl.ir.numeric import volume
from opkiln.dsl.ir.reductions import Reduction
from opkiln.dsl.ir.rewrite import replace as replace_nodes
from opkiln.dsl.ir.rewrite import substitute_all
from opkiln.schedules.analysis.costs import outer_reductions
from opkiln.schedules.analysis.gaps import without_gaps
from opkiln.schedules.analysis.strides import period
from opkiln.schedules.stores import Store

_LEAST_DEPTH = 8
_LEAST_SIDE = 2


@dataclass(frozen=True)
class Contraction:
    store: Store  # over batch, rows and columns
    node: Expr  # the reduce node in it
    batch: tuple[Expr, ...]
    rows: tuple[Expr, ...]
    columns: tuple[Expr, ...]
    # The store as it was declared, if `store` leaves out terms in which one factor is 0.
    with_gaps: Store | None = None

    @property
    def reduction(self) -> Reduction:
        return Reduction.of(self.node)

    @property
    def axes(self) -> tuple[Expr, ...]:
        return (*self.batch, *self.rows, *self.columns)

    def transposed(self) -> "Contraction":
        return replace(self, rows=self.columns, columns=self.rows)

    def finished(self, totals: Sequence[Expr]) -> Store:
        """The store, given the results of its reduction."""
        results = dict(zip(self.reduction.results(), totals, strict=True))
        return self.store.with_values(replace_nodes(self.store.values, results))

    def factors(self) -> tuple[Expr, Expr] | None:
        """The left and right side, if this is a floating-point sum of their products."""
        source = self.reduction.sources[0]
        if self.reduction.reducer.kind == "add" and source.op == "mul" and source.dtype in FLOATS:
            for left, right in (source.args, source.args[::-1]):
                if not uses_any(left, self.columns) and not uses_any(right, self.rows):
                    return left, right
        return None


def uses_any(e: Expr, axes: Sequence[Expr]) -> bool:
    return not e.free.isdisjoint(tokens(axes))


def operands(roots: Sequence[Expr], own: Sequence[Expr], other: Sequence[Expr]) -> list[Expr]:
    """The largest parts of `roots` that use some of the axes `own` and none of `other`."""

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


def match(axes: Sequence[Expr], store: Store) -> Contraction | str:
    """The contraction that `store` computes over `axes`, or why it is none."""
    nodes = [
        e for e in outer_reductions(store.values) if volume(Reduction.of(e).axes) >= _LEAST_DEPTH
    ]
    if len(nodes) != 1:
        return f"it does not have just one reduction of {_LEAST_DEPTH} or more terms"
    if any(
        axis.extent.reads or uses_any(axis.extent, [*axes, *Reduction.of(nodes[0]).axes])
        for axis in Reduction.of(nodes[0]).axes
    ):
        return "the range of its reduction varies"
    node = nodes[0]
    axes = [axis for axis in axes if axis.extent is not ONE]
    for axis in list(axes):
        if (step := period([node], axis)) > 1 and volume([axis]) >= step:
            axes, store, node = _split_by_period(axes, store, node, axis, step)
    reduction, with_gaps = Reduction.of(node), None
    if (dense := without_gaps(reduction)) is not None:
        results = dict(zip(reduction.results(), dense.results(), strict=True))
        store, with_gaps = store.with_values(replace_nodes(store.values, results)), store
        reduction, node = dense, dense.node
    loads = find("load", *reduction.sources)
    users = {axis: frozenset(load for load in loads if load.uses(axis)) for axis in axes}
    sides = []
    for group in dict.fromkeys(users.values()):
        columns = tuple(axis for axis in axes if users[axis] == group)
        rows = tuple(axis for axis in axes if users[axis] and users[axis].isdisjoint(group))
        if group and min(volume(rows), volume(columns)) >= _LEAST_SIDE:
            sides.append((rows, columns))
    if not sides:
        return "its operands do not each ignore an axis that the other uses"
    rows, columns = max(sides, key=lambda pair: math.prod(map(volume, pair)))
    for part in (*logic.conjuncts(reduction.where), *find("reduce", *reduction.sources)):
        if uses_any(part, rows) and uses_any(part, columns):
            return "a condition or an inner reduction ties its two sides together"
    for side, other in ((rows, columns), (columns, rows)):
        if any(part.dtype == "index" for part in operands(reduction.sources, side, other)):
            return "it computes with the positions of both sides"
    batch = tuple(axis for axis in axes if axis not in rows + columns)
    return Contraction(store, node, batch, rows, columns, with_gaps)


def _split_by_period(
    axes: list[Expr], store: Store, node: Expr, axis: Expr, step: int
) -> tuple[list[Expr], Store, Expr]:
    """An axis as quotient and remainder, whose roles differ in a group or under a stride."""
    whole = variable(axis.data.name, index.ceildiv(axis.extent, step))
    phase = variable(f"{axis.data.name}_phase", step)
    position = (ZERO if whole.extent is ONE else whole) * step + phase
    place = axes.index(axis)
    new = [part for part in (whole, phase) if part.extent is not ONE]
    store = store.at({axis: position}).only_where(logic.below(position, axis.extent))
    return (
        [*axes[:place], *new, *axes[place + 1 :]],
        store,
        substitute_all([node], {axis: position})[0],
    )
