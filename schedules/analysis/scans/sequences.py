"""The axes along which a recurrence falls apart into sequences that never meet."""

from collections.abc import Sequence
from dataclasses import dataclass

from opkiln.dsl.ir.expr import ONE, ZERO, Expr, Tensor, find, variable
from opkiln.dsl.ir.graph import Stage
from opkiln.dsl.ir.ops import Op
from opkiln.dsl.ir.recurrences import Recurrence
from opkiln.schedules.analysis.costs import outer_reductions
from opkiln.schedules.analysis.stores import Store


@dataclass(frozen=True, eq=False)
class SequenceAxis:
    variable: Expr
    dims: dict[Tensor, int]  # in each tensor of the recurrence


def sequence_axes(stages: Sequence[Stage]) -> list[SequenceAxis]:
    """Return the axes at which each of `stages` reads the others only at its own position."""
    first = stages[0]
    found = (
        SequenceAxis(variable(axis.data.name, axis.extent), dims)
        for dim, axis in enumerate(first.axes)
        if dim and axis.extent is not ONE and (dims := _spread(stages, dim))
    )
    return list(found)


def is_pointwise(recurrence: Recurrence) -> bool:
    """Return whether one point of a step needs no other point of that step."""
    own, shape = set(recurrence.tensors), recurrence.tensors[0].shape
    for stage in recurrence.stages:
        store, folded = Store.of(stage), outer_reductions(stage.values)
        for e in (e for e in find(Op.LOAD, *store.values) if e.data in own):
            if (lag := store.indices[0] - e.args[0]) is ZERO:
                if e.args != store.indices or any(e.data in r.reads for r in folded):
                    return False
            elif lag.op is not Op.CONST:
                return False
    return all(tensor.shape == shape for tensor in own)


def _spread(stages: Sequence[Stage], dim: int) -> dict[Tensor, int] | None:
    """Follow the first stage's axis `dim` through every read, in both directions."""
    writers = {tensor: stage for stage in stages for tensor in stage.outputs}
    reads = [(s, e) for s in stages for e in find(Op.LOAD, *s.values) if e.data in writers]
    dims, extent = {stages[0]: dim}, stages[0].axes[dim].extent
    for _ in stages:
        for stage, read in reads:
            writer = writers[read.data]
            if stage in dims and writer not in dims and stage.axes[dims[stage]] in read.args:
                dims[writer] = read.args.index(stage.axes[dims[stage]])
            elif writer in dims and stage not in dims and read.args[dims[writer]] in stage.axes:
                dims[stage] = stage.axes.index(read.args[dims[writer]])
    if len(dims) < len(stages) or not all(dims.values()):
        return None
    is_whole = all(stage.axes[own].extent is extent for stage, own in dims.items())
    if not is_whole or any(e.args[dims[writers[e.data]]] is not s.axes[dims[s]] for s, e in reads):
        return None
    return {tensor: dims[stage] for tensor, stage in writers.items()}
