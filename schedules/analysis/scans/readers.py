"""The stages that can read a recurrence's steps as they are made, so that those are not stored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from opkiln.dsl.ir import index, logic
from opkiln.dsl.ir.expr import ONE, Expr, Tensor, find, variable
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.reductions import Reduction, Values
from opkiln.schedules.analysis.costs import is_ragged, outer_reductions
from opkiln.schedules.analysis.scans.sequences import SequenceAxis
from opkiln.schedules.analysis.scatters import has_scatter
from opkiln.schedules.analysis.stores import Store
from opkiln.schedules.analysis.strides import period

MOST_LAG = 16  # steps that are kept beyond a block


@dataclass(frozen=True, eq=False)
class Reader:
    """A stage whose variable `time` is at step `time - shift`, or else that reads step `shift`."""

    stage: Stage
    axes: tuple[Expr, ...]
    store: Store
    reduction: Reduction | None  # over time or over sequences, if there is one
    time: Expr | None
    shift: Expr
    sequences: tuple[Expr, ...]  # its variable for each sequence axis
    reach: Mapping[Tensor, int]  # how many steps earlier than its own it reads each tensor

    def declared_results(self) -> Values:
        """Return the results of `reduction` as the stage has them, over its own axes."""
        assert self.reduction is not None
        found = map(Reduction.of, outer_reductions(Store.of(self.stage).values))
        return next(each for each in found if each.axes == self.reduction.axes).results()


def reader_of(
    stage: Stage, directions: Mapping[Tensor, int], sequences: Sequence[SequenceAxis]
) -> Reader | None:
    """Return `stage` as a reader of tensors made in `directions`, 1 or -1, if it is one."""
    store, axes = Store.of(stage), [axis for axis in stage.axes if axis.extent is not ONE]
    reads = [e for e in find(Op.LOAD, *store.values) if e.data in directions]
    for axis in list(axes):  # a long scan has been cut into chunks
        if (length := period([e.args[0] for e in reads], axis)) > 1:
            chunk, step = (
                variable("chunk", index.ceildiv(axis.extent, length)),
                variable("t", length),
            )
            store = store.at({axis: chunk * length + step})
            store = store.only_where(logic.below(chunk * length + step, axis.extent))
            axes[axes.index(axis) : axes.index(axis) + 1] = chunk, step
            reads = [e for e in find(Op.LOAD, *store.values) if e.data in directions]
    own = [{e.args[axis.dims[e.data]] for e in reads} for axis in sequences]
    places = [place for found in own for place in found]
    moving = [*places, *(e.args[0] for e in reads)]
    across = [
        each
        for each in map(Reduction.of, outer_reductions(store.values))
        if any(position.uses(k) for position in moving for k in each.axes)
    ]
    reduction = across[0] if across else None
    if reduction and (across[1:] or is_ragged(reduction.axes) or not reduction.reducer.reorderable):
        return None
    variables = [*axes, *(reduction.axes if reduction else ())]
    if not reads or has_scatter(stage.axes, stage.values) or len(set(places)) != len(sequences):
        return None
    if len(places) > len(sequences) or not all(place in variables for place in places):
        return None
    if any(p.extent is not axis.variable.extent for p, axis in zip(places, sequences, strict=True)):
        return None
    found = _timing(reads, [v for v in variables if v not in places], directions)
    return found and Reader(
        stage, tuple(axes), store, reduction, *found[:2], tuple(places), found[2]
    )


def _timing(
    reads: Sequence[Expr], variables: Sequence[Expr], directions: Mapping[Tensor, int]
) -> tuple[Expr | None, Expr, dict[Tensor, int]] | None:
    steps = {e.args[0] for e in reads}
    if len(steps) == 1 and not ((step := next(iter(steps))).free or step.reads):
        return None, step, {}
    if any(step.reads for step in steps):
        return None
    time = next((v for v in variables if all((step - v).op is Op.CONST for step in steps)), None)
    if time is None:
        return None
    offsets = [(e.data, (e.args[0] - time).data) for e in reads]
    forward, backward = ([o for t, o in offsets if directions[t] == d] for d in (1, -1))
    own = min([max([0, *forward]), *backward])
    if any(abs(own - offset) > MOST_LAG for _, offset in offsets):
        own = offsets[0][1]
    reach: dict[Tensor, int] = {}
    for tensor, offset in offsets:
        if not 0 <= (lag := (own - offset) * directions[tensor]) <= MOST_LAG:
            return None
        reach[tensor] = max(reach.get(tensor, 0), lag)
    return time, index.integer(-own), reach
